/** The real desktop takes minutes to build, so a small VNC server stands in for it here. */

import { readFileSync } from "node:fs";

import { expect } from "@playwright/test";

import { button, expectAccessible, link, test } from "./support/fixtures";

const SERVER = readFileSync(new URL("support/vnc_server.py", import.meta.url), "utf8");

test("watch a desktop, take it over and give it back", async ({ page, team }) => {
  await team.sandbox("plain");
  await team.upload("plain", "/usr/local/bin/desktop", SERVER);
  await team.run("plain", "chmod +x /usr/local/bin/desktop");
  await team.call("POST", "/sandboxes/plain/snapshots", { name: "my-desktop", files_only: true });
  await team.sandbox("screen", { template: "my-desktop" });

  await team.signIn(page, "administrator");
  await page.goto("/console/sandboxes/plain");
  await expect(link(page, "Terminal")).toBeVisible();
  await expect(link(page, "Desktop")).toBeHidden();

  await page.goto("/console/sandboxes/screen");
  await link(page, "Desktop").click();
  const canvas = page.getByRole("application").locator("canvas");
  const corner = (): Promise<string | undefined> =>
    canvas.evaluate((it: HTMLCanvasElement) =>
      it.getContext("2d")?.getImageData(0, 0, 1, 1).data.join(),
    );
  await expect.poll(corner).toBe("10,120,200,255");
  await expectAccessible(page);

  await canvas.click();
  await page.keyboard.press("a");
  await button(page, "Take over").click();
  await page.keyboard.press("b");
  await canvas.click();
  await expect.poll(() => team.run("screen", "cat input")).toBe("key b\nclick\n");
  await page.keyboard.press("Shift+Escape");
  await expect(button(page, "Take over")).toBeFocused();

  await team.run("screen", "pkill --full bin/[d]esktop");
  await expect(page.getByRole("alert")).toContainText("The connection to the desktop was lost");
  await button(page, "Try again").click();
  await expect(page.getByText("You are watching")).toBeVisible();
});
