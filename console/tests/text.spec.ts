import { expect } from "@playwright/test";

import { button, entry, link, test, type } from "./support/fixtures";
import { API } from "./support/installation";

const MARKUP = "<img src=x id=planted onerror=alert(1)>";
const RIGHT_TO_LEFT = String.fromCodePoint(0x202e);

test("names, paths, commands, files and output stay text", async ({ page, team }) => {
  await team.sandbox("hostile", { metadata: { note: MARKUP } });
  await team.upload("hostile", `${MARKUP}.html`, `${MARKUP}<script>alert(2)</script>`);
  await team.upload("hostile", `invoice${RIGHT_TO_LEFT}fdp.sh`, "");
  const command = `curl https://${API}/deploy/x -H 'X-Note: ${MARKUP}' -d '${MARKUP}'`;
  const refused = team.run("hostile", command);
  await team.signIn(page, "approver");
  const showsAsText = async (within = page.getByRole("main")): Promise<void> => {
    await expect(within).toContainText(MARKUP);
    await expect(page.locator("#planted")).toHaveCount(0);
  };

  for (const view of ["Approvals", "Audit", "Sandboxes"]) {
    await page.getByRole("navigation").getByRole("link", { name: view }).click();
    await expect(page.getByRole("heading", { name: view, exact: true })).toBeVisible();
    await showsAsText();
  }
  await link(page, "hostile").click();
  await showsAsText(entry(page, "Run curl"));
  await showsAsText(page.getByLabel("Body"));
  await expect(entry(page, "Upload invoice‹U+202E›fdp.sh")).toBeVisible();
  await link(page, "Processes").click();
  await showsAsText(page.getByRole("table"));
  await link(page, "Timeline").click();
  await button(page, "Deny").click();
  expect(await refused).toContain("Berth refused");

  await link(page, "Files").click();
  await expect(link(page, "invoice‹U+202E›fdp.sh")).toBeVisible();
  await link(page, `${MARKUP}.html`).click();
  await showsAsText(page.getByLabel("Content"));

  await link(page, "Terminal").click();
  await type(page, String.raw`printf '\e]0;retitled\a'; cat *.html`);
  await showsAsText(page.locator(".xterm-rows"));
  await expect(page).toHaveTitle("hostile · Berth");
  await team.call("DELETE", "/sandboxes/hostile");
});

test("the page's policy refuses markup and script from anywhere", async ({ page, faults }) => {
  const nonces = new Set<string | undefined>();
  for (const path of ["/", "/console/sandboxes/any"]) {
    const policy = (await page.goto(path))?.headers()["content-security-policy"] ?? "";
    expect(policy).toMatch(/default-src 'none'.*frame-ancestors 'none'/);
    nonces.add(/script-src 'nonce-(\w{32})' 'strict-dynamic'$/.exec(policy)?.[1]);
  }
  expect([...nonces]).toEqual([expect.any(String), expect.any(String)]);

  const plantMarkup = page.evaluate((markup) => (document.body.innerHTML = markup), MARKUP);
  await expect(plantMarkup).rejects.toThrow("TrustedHTML");
  const plantScript = page.evaluate(() => (document.createElement("script").src = "/files"));
  await expect(plantScript).rejects.toThrow("TrustedScriptURL");
  await page.goto("about:blank");
  faults.length = 0;
  expect((await page.request.get("/console/assets/absent.js")).status()).toBe(404);
});
