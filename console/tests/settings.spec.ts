import { readFileSync } from "node:fs";

import { expect } from "@playwright/test";

import { button, link, submit, test } from "./support/fixtures";
import { API } from "./support/installation";
import { POLICY, Team } from "./support/team";

test("a faulty policy is refused with its line, and a good one decides", async ({ page, team }) => {
  await team.signIn(page, "administrator");
  await link(page, "Policy").click();
  const editor = page.getByRole("textbox", { name: "Policy" });
  await editor.fill("[egress]\ndefualt = []\n");
  await button(page, "Apply").click();
  await expect(page.getByRole("alert")).toContainText("defualt");
  await expect(page.locator(".faulty")).toHaveText("defualt = []");

  await editor.fill(POLICY.replace('"ask"', '"deny"'));
  await button(page, "Apply").click();
  await expect(page.getByRole("heading", { name: "Version 2" })).toBeVisible();
  await page.getByLabel("URL").fill(`https://${API}/deploy/web`);
  await page.getByLabel("Method").selectOption("POST");
  await button(page, "Check").click();
  await expect(page.locator(".verdict")).toContainText("deny rule 1");

  await link(page, "Audit").click();
  await page.getByLabel("Kind").fill("policy");
  await button(page, "Filter").click();
  await expect(page.getByRole("row")).toHaveCount(3);
  const download = page.waitForEvent("download");
  await button(page, "CSV").click();
  expect(readFileSync(await (await download).path(), "utf8")).toContain("policy.apply");
  await button(page, "Verify").click();
  await expect(page.getByText("The chain is intact.")).toBeVisible();
});

test("a secret is never shown, and a key only once", async ({ page, team }) => {
  await team.signIn(page, "administrator");
  await link(page, "Secrets").click();
  const secret = { Name: "TOKEN", Value: "never-to-be-seen", Hosts: API };
  await submit(page, "New secret", secret, "Save");
  await expect(page.getByRole("row", { name: "TOKEN" })).toContainText(API);
  expect(await page.content()).not.toContain(secret.Value);
  await submit(page, "New secret", secret, "Save");
  await expect(page.getByRole("alert")).toContainText("has this name already");
  await page.keyboard.press("Escape");
  await expect(button(page, "New secret")).toBeFocused();

  await link(page, "Keys").click();
  await submit(page, "New key", { Name: "ci" }, "Create");
  const key = await page.getByLabel("Text to copy").innerText();
  await button(page, "Done").click();
  expect(await page.content()).not.toContain(key);
  const program = new Team(team.name, key);
  expect(await program.call("GET", "/me")).toMatchObject({ actor: "key:ci" });
  await submit(page, "Revoke ci", {}, "Revoke");
  await expect(page.getByText("No keys")).toBeVisible();
  await expect(program.call("GET", "/me")).rejects.toThrow("unauthenticated");
});
