/** The change of policy that would have allowed a denied action. */

import { type Row, argvOf, endpointOf, field } from "./detail";

export type Remedy =
  /** `berth policy allow HOST` does it. */
  | { kind: "allow"; host: string; toml: string }
  /** An administrator must place it in the file. */
  | { kind: "edit"; advice: string; toml: string };

// The sandbox chose these. None may widen the rule, as a wildcard or a preset would.
const PLAIN_HOST = /^[a-z0-9_][a-z0-9._-]*(:\d+)?$/i;
const PLAIN_PATH = /^\/[\w./~%@:+=,-]*$/;
const PLAIN_WORD = /^[\w./+-]+$/;

export function remedyFor(row: Row): Remedy | null {
  if (row.outcome !== "denied") return null;
  if (row.kind.startsWith("egress.")) return egressRemedy(row);
  if (row.kind === "mcp.call") return toolRemedy(row);
  const unlisted = /^"(.*)" is not on the team's command allowlist/.exec(field(row, "reason"));
  const program = unlisted?.[1] ?? "";
  return argvOf(row).length > 0 && PLAIN_WORD.test(program)
    ? {
        kind: "edit",
        advice: "Add it to the allowlist",
        toml: listed("sandbox", "commands", program),
      }
    : null;
}

function egressRemedy(row: Row): Remedy | null {
  const [host, reason, rule] = [endpointOf(row), field(row, "reason"), field(row, "rule")];
  if (!PLAIN_HOST.test(host)) return null;
  if (rule.startsWith("deny ") && reason.includes("team's policy")) return exception(row, rule);
  if (reason.includes("above the team's egress ceiling")) {
    return { kind: "edit", advice: "Raise the ceiling", toml: listed("egress", "ceiling", host) };
  }
  const unlisted = reason.includes(`\`berth policy allow ${host}\``) || row.kind === "egress.dns";
  return unlisted ? { kind: "allow", host, toml: listed("egress", "default", host) } : null;
}

function exception(row: Row, rule: string): Remedy | null {
  const [method, path] = [field(row, "method"), field(row, "path")];
  if (!PLAIN_WORD.test(method) || !PLAIN_PATH.test(path)) return null;
  const lines = [
    "[[egress.rules]]",
    `host = "${endpointOf(row)}"`,
    `methods = ["${method}"]`,
    `path = "${path}"`,
    'action = "allow"',
  ];
  return { kind: "edit", advice: `Put this before the rule “${rule}”`, toml: lines.join("\n") };
}

function toolRemedy(row: Row): Remedy | null {
  const [server, tool, rule] = [field(row, "server"), field(row, "tool"), field(row, "rule")];
  const byTeam = rule.startsWith("deny ") && field(row, "reason").includes("team's policy");
  if (!byTeam || !PLAIN_WORD.test(server) || !PLAIN_WORD.test(tool)) return null;
  const lines = ["[[mcp.rules]]", `server = "${server}"`, `tool = "${tool}"`, 'action = "allow"'];
  return { kind: "edit", advice: `Put this before the rule “${rule}”`, toml: lines.join("\n") };
}

function listed(table: string, key: string, entry: string): string {
  return `[${table}]\n${key} = […, "${entry}"]`;
}
