import { expect } from "@playwright/test";

import { button, entry, expectAccessible, link, submit, test } from "./support/fixtures";
import { NOTES, callTool } from "./support/mcp";
import { POLICY } from "./support/team";

test("a held tool call is approved as it is shown, and is on the timeline", async ({
  page,
  team,
}) => {
  const rules = `[mcp]
rules = [
  { server = "notes", tool = "erase", action = "deny" },
  { server = "notes", tool = "note", action = "ask" },
]`;
  await team.call("PUT", "/policy", { text: POLICY + rules });
  await team.call("POST", "/mcp/servers", { name: "notes", stdio: { command: NOTES } });
  await team.sandbox("agent", { mcp: ["notes"] });
  await team.signIn(page, "administrator");

  await callTool(team, "agent", "erase", {});
  const noted = callTool(team, "agent", "note", { text: "<b>ship</b>" });
  await page.goto("/console/approvals");
  await expect(page.getByRole("article")).toContainText("note of notes");
  await expect(page.getByLabel("Arguments")).toHaveText('{ "text": "<b>ship</b>" }');
  await button(page, "Approve").click();
  expect(await noted).not.toContain("isError");

  await page.goto("/console/sandboxes/agent");
  await expect(entry(page, "Call notes note")).toContainText("<b>ship</b>");
  await expect(entry(page, "Hold notes note")).toContainText("approved");
  await button(entry(page, "Call notes erase"), "How to allow it").click();
  await expect(entry(page, "Call notes erase")).toContainText('tool = "erase"');

  await link(page, "MCP servers").click();
  await link(page, "notes").click();
  await button(page, "List tools").click();
  await expect(page.getByRole("row", { name: "erase" })).toContainText("deny");
  await expectAccessible(page);
  await team.call("DELETE", "/sandboxes/agent");
});

test("an administrator adds and removes a server, and a member only looks", async ({
  page,
  team,
}) => {
  await team.signIn(page, "administrator");
  await link(page, "MCP servers").click();
  await submit(page, "New server", { Name: "a b", Command: "npx -y some-server" }, "Add");
  await expect(page.getByRole("alert")).toContainText("must start with a letter");
  await page.getByLabel("Name").fill("Some");
  await button(page, "Add").click();
  await expect(page.getByRole("main")).toContainText("mcp.berth.internal/some");

  await page.goto("/console/mcp");
  await submit(page, "Remove some", {}, "Remove");
  await expect(link(page, "some")).toHaveCount(0);

  await page.context().clearCookies();
  await team.signIn(page, "member");
  await link(page, "MCP servers").click();
  await expect(link(page, "browser")).toBeVisible();
  await expect(button(page, "New server")).toHaveCount(0);
});
