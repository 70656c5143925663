/** Every page, with real data. `SCREENSHOTS=FOLDER` also keeps a picture of each in every look. */

import { join } from "node:path";

import { expect } from "@playwright/test";

import { expectAccessible, test } from "./support/fixtures";
import { setScene } from "./support/scene";

const DESKTOP = { width: 1360, height: 860 };
const PHONE = { width: 390, height: 800 };
const CHECKED = [
  ["light", DESKTOP],
  ["dark", PHONE],
] as const;
const ONLY_PICTURED = [
  ["dark", DESKTOP],
  ["light", PHONE],
] as const;

test("every page is accessible, and fits a phone", async ({ page }) => {
  // A loaded machine takes half a minute for each view.
  test.slow();
  const { team, build, approval } = await setScene();
  await team.call("PUT", "/operators/ada");
  await team.signIn(page, "administrator", "ada");
  await page.getByLabel("Team").selectOption(team.name);
  // Each view, and something that it shows only once it has its data.
  const views = {
    "": "fixtures.tar",
    sandboxes: "fix-checkout",
    "sandboxes/fix-checkout": '2.4.1"}',
    "sandboxes/fix-checkout/terminal": "user@",
    "sandboxes/fix-checkout/files": "test_cart.py",
    "sandboxes/fix-checkout/resources": "of its limit",
    "sandboxes/fix-checkout/details": "issue=1482",
    "sandboxes/refactor/changes": "return sum(prices)",
    "sandboxes/refactor/processes": "http.server",
    "sandboxes/refactor/ports": "8000",
    approvals: "2.4.1",
    [`approvals/${approval}`]: "2.4.1",
    policy: "every deployment",
    secrets: "DEPLOY_TOKEN",
    mcp: "In its caller",
    "mcp/servers/browser": "mcp-browser",
    audit: "command.start",
    templates: "reviewer",
    [`templates/builds/${build}`]: "Python 3",
    snapshots: "before-review",
    volumes: "model-cache",
    "volumes/model-cache": "weights.bin",
    usage: "of 20",
    people: "administrator",
    keys: "agent",
    webhooks: "No webhooks",
    hosts: "pooled",
    teams: "current",
  };
  const folder = process.env.SCREENSHOTS;
  for (const [view, content] of Object.entries(views)) {
    await page.goto(`/console/${view}`);
    await expect(page.getByRole("main")).toContainText(content);
    await expect(page.getByLabel("Loading")).toHaveCount(0);
    for (const look of folder ? [...CHECKED, ...ONLY_PICTURED] : CHECKED) {
      const [colorScheme, size] = look;
      await page.setViewportSize(size);
      await page.emulateMedia({ colorScheme });
      await expect(page.locator("html")).toHaveAttribute("data-theme", colorScheme);
      const width = (): Promise<number> =>
        page.evaluate(() => document.documentElement.scrollWidth);
      await expect.poll(width, `the width of ${view}`).toBe(size.width);
      if (CHECKED.some((checked) => checked === look)) await expectAccessible(page);
      if (folder) {
        const name = view.replace(/[\da-f-]{36}/, "one").replaceAll("/", "-") || "overview";
        await page.screenshot({ path: join(folder, `${name}-${colorScheme}-${size.width}.png`) });
      }
    }
  }
  for (const name of ["fix-checkout", "refactor"]) await team.call("DELETE", `/sandboxes/${name}`);
});
