import { expect } from "@playwright/test";

import { button, expectAccessible, link, test } from "./support/fixtures";
import { variable } from "./support/team";

test("the link that berth up prints signs in, once", async ({ page, context }) => {
  await page.goto(variable("PRINTED_LINK"));
  await expect(page.getByText("Sandbox.create()")).toBeVisible();
  expect(page.url()).toBe(`${variable("BERTH_URL")}/console/`);
  expect(await context.cookies()).toMatchObject([{ httpOnly: true, sameSite: "Strict" }]);
  await expectAccessible(page);

  const forged = await page.request.post("/berth/v1/sandboxes");
  expect(forged.status(), "a cookie without the CSRF token").toBe(403);

  await button(page, "Sign out").click();
  await expect(page.getByRole("heading", { name: "Sign in to Berth" })).toBeVisible();
  await page.goto(variable("PRINTED_LINK"));
  await expect(page.getByRole("alert")).toContainText("has been used");
  await expectAccessible(page);
});

test("a viewer is offered nothing that would be refused", async ({ page, team }) => {
  await team.sandbox("watched");
  await team.signIn(page, "viewer");
  await expect(link(page, "Audit")).toBeVisible();
  for (const hidden of [link(page, "Keys"), link(page, "Hosts"), button(page, "New sandbox")]) {
    await expect(hidden).toHaveCount(0);
  }
  await page.goto("/console/sandboxes/watched/terminal");
  await expect(page.getByText("your role does not allow it")).toBeVisible();
  await expect(button(page, "Kill")).toHaveCount(0);
  await link(page, "Policy").click();
  await expect(page.getByRole("textbox", { name: "Policy" })).not.toBeEditable();
  await team.call("DELETE", "/sandboxes/watched");
});

test("after a change of team, nothing of the first one shows", async ({ page, team }) => {
  await team.call("PUT", "/secrets/ONLY_HERE", { value: "a value of some length" });
  await team.call("PUT", "/operators/switcher");
  await team.signIn(page, "member", "switcher");
  await page.getByLabel("Team").selectOption(team.name);
  await link(page, "Secrets").click();
  await expect(page.getByText("ONLY_HERE")).toBeVisible();
  await page.getByLabel("Team").selectOption("default");
  await expect(page.getByText("Sandbox.create()")).toBeVisible();
  await link(page, "Secrets").click();
  await expect(page.getByText("No secrets")).toBeVisible();
  await team.call("DELETE", "/operators/switcher");
});

test("somebody else's link does not replace a session unasked", async ({ page, team }) => {
  await team.signIn(page, "viewer");
  const person = `other@${team.name}.test`;
  await team.call("PUT", `/people/${person}`, { role: "member" });
  const { url } = await team.call<{ url: string }>("POST", "/sign-in-links", { person });
  await page.goto(url);
  await button(page, "Stay as I am").click();
  await expect(page.getByRole("banner")).toContainText("viewer@");
  await page.goto(url);
  await button(page, "Use the link").click();
  await expect(page.getByRole("banner")).toContainText(person);
});
