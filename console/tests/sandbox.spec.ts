import { readFileSync } from "node:fs";

import { expect } from "@playwright/test";

import { button, entry, expectAccessible, link, submit, test, type } from "./support/fixtures";
import { API, OTHER } from "./support/installation";

test("create, type, approve, and find it all on the timeline", async ({ page, team }) => {
  await team.signIn(page, "administrator");
  await submit(page, "New sandbox", { Name: "journey" }, "Create");
  await expect(page.getByRole("heading", { name: "journey" })).toBeVisible();

  await link(page, "Terminal").click();
  const screen = page.locator(".xterm-rows");
  await type(page, `echo $((6 * 7)); curl https://${API}/deploy/web -d version=7`);
  await expect(screen).toContainText("42");

  const inbox = await page.context().newPage();
  await inbox.setViewportSize({ width: 390, height: 800 });
  await inbox.goto("/console/approvals");
  const held = inbox.getByRole("article");
  await expect(held).toContainText(`POSThttps://${API}/deploy/web`);
  await expect(held.getByLabel("Body")).toHaveText("version=7");
  await expect(screen).not.toContainText("the mock got");
  await button(held, "Approve").click();
  await expect(inbox.getByText("Nothing is waiting")).toBeVisible();
  await inbox.close();
  await expect(screen).toContainText("the mock got POST /deploy/web");

  await link(page, "Timeline").click();
  await expect(entry(page, "Create from base")).toContainText("administrator@");
  await expect(entry(page, "Terminal /bin/bash -l")).toBeVisible();
  await expect(entry(page, `POST ${API}/deploy/web`).filter({ hasText: "approved" })).toBeVisible();

  // These come while the page is open.
  await team.run("journey", `curl https://${OTHER}/logo.png; exit 3`);
  await expect(entry(page, "Run curl")).toContainText("exit 3");
  const denial = entry(page, `GET ${OTHER}/logo.png`);
  await expect(denial).toContainText("not allowed by the team's egress policy");
  await expectAccessible(page);
  await submit(page, `Allow ${OTHER}`, {}, "Change the policy");
  await expect(denial).toContainText("The policy allows it now");
  expect(await team.run("journey", `curl https://${OTHER}/logo.png`)).toContain("the mock got");

  await link(page, "Terminal").click();
  await expect(screen, "the shell outlives a visit to another tab").toContainText("42");
  await type(page, "exit 5");
  await expect(page.getByText("The shell exited with status 5.")).toBeVisible();

  await button(page, "Pause").click();
  await button(page, "Resume").click();
  await button(page, "Fork").click();
  await expect(page.getByText("This is a fork of journey.")).toBeVisible();
  await submit(page, "Kill", {}, "Kill");
  await expect(entry(page, "Kill")).toBeVisible();

  await link(page, "Sandboxes").click();
  await page.getByRole("searchbox").fill("no such name");
  await expect(page.getByText("No sandbox matches")).toBeVisible();
  await page.getByRole("searchbox").fill("OURN");
  await submit(page, "Kill journey", {}, "Cancel");
  await submit(page, "Kill journey", {}, "Kill");
  await expect(link(page, "journey")).toHaveCount(0);
  await button(page, "Ended").click();
  await link(page, "journey").click();
  await expect(entry(page, "Pause")).toBeVisible();
});

test("files go up and come down unchanged, and none is replaced unasked", async ({
  page,
  team,
}) => {
  await team.sandbox("files");
  await team.signIn(page, "member");
  await page.goto("/console/sandboxes/files/files");
  const buffer = Buffer.from(Array.from({ length: 300_000 }, (_, index) => index % 256));
  const file = { name: "données #1.bin", mimeType: "text/html", buffer };
  await page.locator("[type=file]").setInputFiles(file);
  await expect(link(page, file.name)).toBeVisible();
  await page.locator("[type=file]").setInputFiles({ ...file, buffer: Buffer.from("other") });
  await button(page.getByRole("dialog", { name: "Replace 1 file?" }), "Cancel").click();

  const download = page.waitForEvent("download");
  await link(page, `Download ${file.name}`).click();
  expect(readFileSync(await (await download).path()).equals(buffer)).toBe(true);
  await submit(page, `Remove ${file.name}`, {}, "Remove");
  await expect(link(page, file.name)).toHaveCount(0);
  await team.call("DELETE", "/sandboxes/files");
});

test("the terminal follows resizes, names a bad message, and ends its shell", async ({
  page,
  team,
}) => {
  await team.sandbox("socket");
  await team.signIn(page, "member");
  const converse = (query: string, texts: string[], input: string): Promise<string> =>
    page.evaluate(
      ([query, texts, input]) =>
        new Promise((resolve) => {
          const socket = new WebSocket(`/berth/v1/sandboxes/socket/terminal?${query}`);
          socket.binaryType = "arraybuffer";
          let heard = "";
          socket.onopen = () =>
            [...texts, new TextEncoder().encode(input)].forEach((message) => socket.send(message));
          socket.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) => {
            heard += typeof data === "string" ? data : new TextDecoder().decode(data);
          };
          socket.onclose = () => resolve(heard);
        }),
      [query, texts, input] as const,
    );
  const resize = (cols: number): string => JSON.stringify({ type: "resize", cols, rows: 33 });
  expect(await converse("", [resize(111)], "stty size; exit 4\n")).toMatch(
    /33 111[^]*"exit_code":4/,
  );
  expect(await converse("", [resize(0)], "")).toContain("the terminal's width");
  expect(await converse("", ["{"], "")).toContain("malformed message");
  expect(await converse("user=nobody-at-all", [], "")).toContain("nobody-at-all");
  const running = async (): Promise<unknown[]> =>
    (await team.call<{ items: unknown[] }>("GET", "/sandboxes/socket/processes")).items;
  await expect.poll(running).toEqual([]);

  await page.goto("/console/sandboxes/socket/terminal");
  await type(page, "echo $((6 * 7))");
  await expect(page.locator(".xterm-rows")).toContainText("42");
  await team.call("DELETE", `/people/member@${team.name}.test`);
  await expect.poll(running, "a person who is removed loses their terminal").toEqual([]);
  await team.call("DELETE", "/sandboxes/socket");
});
