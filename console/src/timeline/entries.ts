/** Folds a sandbox's audit rows into the entries of its timeline. No row is dropped. */

import { type Description, describe } from "@/trail/describe";
import { type Row, field } from "@/trail/detail";
import { type Tone, toneOf } from "@/ui/Badge";

export type Lane =
  "lifecycle" | "commands" | "files" | "network" | "tools" | "secrets" | "approvals";

export interface Entry extends Description {
  /** The row that it is named after. */
  row: Row;
  /** That one, and all that were folded into it. */
  rows: Row[];
  lane: Lane;
  start: number;
  /** For a command that has exited, and a held request that has been decided. */
  end?: number;
  closedBy?: Row;
  status: string;
  tone: Tone;
  /** How many times in a row it happened. */
  count: number;
}

const LANES_BY_FAMILY = new Map<string, Lane>([
  ["command", "commands"],
  ["terminal", "commands"],
  ["file", "files"],
  ["changes", "files"],
  ["egress", "network"],
  ["port", "network"],
  ["mcp", "tools"],
  ["secret", "secrets"],
  ["approval", "approvals"],
]);
const OPENING = ["command.start", "terminal.start", "mcp.call", "approval.request"];
const CLOSING = ["command.exit", "mcp.result", "approval.decide"];
const UNREMARKABLE = ["ok", "allowed"];

/** Oldest first. */
export function entriesOf(rows: Row[]): Entry[] {
  // Hosts ship their rows a moment late, so the trail's order is not quite that of time.
  const ordered = rows.toSorted((a, b) => Date.parse(a.time) - Date.parse(b.time) || a.seq - b.seq);
  return mergeRepeats(foldPreludes(joinPairs(ordered.map(entryOf))));
}

function entryOf(row: Row): Entry {
  const description = describe(row);
  return {
    ...description,
    verb: description.verb || row.kind,
    row,
    rows: [row],
    lane: LANES_BY_FAMILY.get(row.kind.split(".")[0] ?? "") ?? "lifecycle",
    start: Date.parse(row.time),
    status: UNREMARKABLE.includes(row.outcome) ? "" : row.outcome,
    tone: toneOf(row.outcome),
    count: 1,
  };
}

/** One entry for a command and its exit, a call and its answer, a hold and its decision. */
function joinPairs(entries: Entry[]): Entry[] {
  const pairId = ({ row }: Entry): string => field(row, "call") || field(row, "approval");
  const opening = entries.filter((entry) => OPENING.includes(entry.row.kind) && pairId(entry));
  const open = new Map(opening.map((entry) => [pairId(entry), entry]));
  return entries.filter((entry) => {
    const first = CLOSING.includes(entry.row.kind) ? open.get(pairId(entry)) : undefined;
    if (first) {
      first.rows.push(entry.row);
      first.closedBy = entry.row;
      first.end = entry.start;
      first.status = entry.row.kind === "command.exit" ? exitStatus(entry.row) : entry.status;
      first.tone = entry.tone;
    }
    return !first;
  });
}

function exitStatus(exit: Row): string {
  if (field(exit, "timed_out")) return "timed out";
  if (field(exit, "out_of_memory")) return "out of memory";
  return field(exit, "signal") ? `signal ${field(exit, "signal")}` : `exit ${field(exit, "code")}`;
}

/** A look-up goes into the connection that follows it, and a hold into its approval. */
function foldPreludes(entries: Entry[]): Entry[] {
  const next = new Map<string, Entry>();
  const kept = entries.toReversed().filter((entry) => {
    const { row } = entry;
    const [host, rule] = [`host ${field(row, "host")}`, `rule ${field(row, "rule")}`];
    if (row.kind === "approval.request") {
      next.set(rule, entry);
      next.set(`host ${URL.parse(field(row, "url"))?.hostname ?? ""}`, entry);
    } else if (row.kind === "egress.request" || row.kind === "egress.connect") {
      next.set(host, entry);
    }
    const leadsTo = { "egress.dns": host, "egress.hold": rule }[row.kind];
    const follower = leadsTo === undefined ? undefined : next.get(leadsTo);
    // A denial must not vanish into something that went well.
    if (!follower || (entry.tone === "bad" && follower.tone !== "bad")) return true;
    follower.rows.unshift(row);
    return false;
  });
  return kept.reverse();
}

function mergeRepeats(entries: Entry[]): Entry[] {
  const sameness = ({ row, verb, subject, status }: Entry): string =>
    JSON.stringify([row.kind, row.actor, field(row, "reason"), verb, subject, status]);
  const merged: Entry[] = [];
  for (const entry of entries) {
    const last = merged.at(-1);
    if (last && !OPENING.includes(entry.row.kind) && sameness(last) === sameness(entry)) {
      last.rows.push(...entry.rows);
      last.count += 1;
    } else {
      merged.push(entry);
    }
  }
  return merged;
}

export function needsAttention(entry: Entry): boolean {
  return entry.tone === "bad" || entry.tone === "warn";
}
