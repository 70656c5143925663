import { spawnSync } from "node:child_process";

import { expect, test } from "@playwright/test";

test("the client is generated from the server's own OpenAPI document", () => {
  const check = process.env.UPDATE_CLIENT ? [] : ["--", "--check"];
  const { status, stderr } = spawnSync("npm", ["run", "generate", ...check], { encoding: "utf8" });
  expect(status, `the API has changed, so run \`make console-client\`\n${stderr}`).toBe(0);
});
