/** Every test's page is watched for script errors, breaches of its policy, and outside requests. */

import { AxeBuilder } from "@axe-core/playwright";
import { type Locator, type Page, test as base, expect } from "@playwright/test";

import { servePages } from "./pages";
import { Team, variable } from "./team";

export const test = base.extend<{ team: Team; faults: string[] }>({
  // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from the pattern.
  baseURL: ({}, provide) => provide(variable("BERTH_URL")),
  // eslint-disable-next-line no-empty-pattern -- As above.
  team: async ({}, provide) => provide(await Team.create()),
  faults: [
    async ({ page }, provide) => {
      if (process.env.PAGES) await servePages(page.context(), process.env.PAGES);
      const faults: string[] = [];
      page.on("pageerror", (error) => faults.push(error.message));
      page.on("dialog", (dialog) => {
        faults.push(`a dialog said: ${dialog.message()}`);
        void dialog.dismiss();
      });
      page.on("console", (message) => {
        if (/Content Security Policy|Trusted/.test(message.text())) faults.push(message.text());
      });
      page.on("request", (request) => {
        if (!request.url().startsWith(variable("BERTH_URL"))) faults.push(request.url());
      });
      await provide(faults);
      expect(faults).toEqual([]);
    },
    { auto: true },
  ],
});

export function button(within: Page | Locator, name: string): Locator {
  return within.getByRole("button", { name, exact: true });
}

export function link(within: Page | Locator, name: string): Locator {
  return within.getByRole("link", { name, exact: true });
}

export function entry(page: Page, text: string): Locator {
  return page
    .getByRole("list", { name: "Timeline" })
    .getByRole("listitem")
    .filter({ hasText: text });
}

/** Opens a dialog, fills its fields by their labels, and submits it. */
export async function submit(
  page: Page,
  opener: string,
  fields: Record<string, string>,
  action: string,
): Promise<void> {
  await button(page, opener).click();
  const dialog = page.getByRole("dialog");
  for (const [label, value] of Object.entries(fields)) {
    await dialog.getByLabel(label, { exact: true }).fill(value);
  }
  await button(dialog, action).click();
}

export async function type(page: Page, line: string): Promise<void> {
  await expect(page.locator(".xterm-rows")).toContainText("$");
  await page.locator(".xterm-screen").click();
  await page.keyboard.insertText(line);
  await page.keyboard.press("Enter");
}

export async function expectAccessible(page: Page): Promise<void> {
  // One frame, so the cheaper way to run will do.
  const { violations } = await new AxeBuilder({ page })
    .setLegacyMode()
    .options({ resultTypes: ["violations"] })
    .analyze();
  const serious = violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .map(({ id, nodes }) => `${id}: ${nodes.map(({ html }) => html).join(" ")}`);
  expect.soft(serious, page.url()).toEqual([]);
}
