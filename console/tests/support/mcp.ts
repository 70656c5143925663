/** The MCP server of the end-to-end tests, and calls to it from inside a sandbox. */

import { readFileSync } from "node:fs";

import type { Team } from "./team";

const SOURCE = new URL("../../../cli/tests/e2e/mcp/notes.py", import.meta.url);

export const NOTES = ["python3", "-c", readFileSync(SOURCE, "utf8")];

export function callTool(
  team: Team,
  sandbox: string,
  name: string,
  given: object,
): Promise<string> {
  const request = { id: 1, method: "tools/call", params: { name, arguments: given } };
  return team.run(sandbox, `curl mcp.berth.internal/notes -d '${JSON.stringify(request)}'`);
}
