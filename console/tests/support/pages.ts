import { readFileSync } from "node:fs";
import { basename, join } from "node:path";

import type { BrowserContext } from "@playwright/test";

/** Uses a `dist` folder in place of the embedded pages, which spares building the server again. */
export async function servePages(context: BrowserContext, folder: string): Promise<void> {
  // Chromium takes a page that no server sent for a public one, which may not reach loopback.
  await context.grantPermissions(["local-network-access"]);
  const isPage = ({ pathname }: URL): boolean => /^\/($|console|sign-in)/.test(pathname);
  await context.route(isPage, async (route) => {
    const { pathname } = new URL(route.request().url());
    if (route.request().resourceType() !== "document") {
      return route.fulfill({ path: join(folder, "assets", basename(pathname)) });
    }
    const response = await route.fetch();
    const nonce = /nonce="(\w+)"/.exec(await response.text())?.[1] ?? "";
    const body = readFileSync(join(folder, "index.html"), "utf8").replaceAll("BERTH_NONCE", nonce);
    return route.fulfill({ response, body });
  });
}
