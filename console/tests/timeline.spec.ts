/** How rows fold into entries, and which rule a denial is offered. These need no browser. */

import { expect, test } from "@playwright/test";

import { entriesOf } from "@/timeline/entries";
import { scaleOf } from "@/timeline/scale";
import type { Row } from "@/trail/detail";
import { remedyFor } from "@/trail/remedy";

let seq = 0;

function row(kind: string, outcome: string, detail: unknown): Row {
  seq += 1;
  const time = new Date(seq * 1000).toISOString();
  return { seq, time, kind, outcome, actor: "system", detail: detail as Row["detail"] };
}

function lines(rows: Row[]): string[] {
  const entries = entriesOf(rows);
  expect(
    entries.flatMap((entry) => entry.rows),
    "no row is dropped",
  ).toHaveLength(rows.length);
  return entries.map(({ verb, subject, status, count }) =>
    `${count} ${verb} ${subject} ${status}`.trim(),
  );
}

test("each exit joins its own command, whichever ends first", () => {
  const rows = [
    row("command.start", "allowed", {
      call: "a",
      program: "/bin/bash",
      args: ["-l", "-c", "make"],
    }),
    row("command.start", "allowed", { call: "b", program: "echo", args: ["two words"] }),
    row("command.exit", "ok", { call: "b", pid: 8, code: 0 }),
    row("command.exit", "failed", { call: "a", pid: 7, code: -1, signal: 9, timed_out: true }),
    row("command.exit", "ok", { call: "earlier", pid: 3, code: 0 }),
  ];
  expect(lines(rows.reverse())).toEqual([
    "1 Run make timed out",
    "1 Run echo 'two words' exit 0",
    "1 Exit process 3 with status 0",
  ]);
});

test("look-ups and repeats fold away, but no denial hides in what went well", () => {
  const request = { host: "a.test", port: 443, method: "GET", path: "/x" };
  const rows = [
    row("egress.dns", "denied", { host: "a.test" }),
    row("egress.dns", "allowed", { host: "a.test" }),
    row("egress.request", "allowed", request),
    row("egress.request", "allowed", request),
    row("egress.dns", "denied", { host: "smuggled.b.test" }),
    row("not.known", "ok", null),
  ];
  expect(lines(rows)).toEqual([
    "1 Look up a.test denied",
    "2 GET a.test/x",
    "1 Look up smuggled.b.test denied",
    "1 not.known",
  ]);
});

test("a sandbox cannot word its request so that the offered rule is wider", () => {
  const rule = "deny a.test";
  const reason = `rule 1 of the team's policy (${rule}) forbids it`;
  const denied = (more: object): Row =>
    row("egress.request", "denied", {
      host: "a.test",
      method: "GET",
      path: "/x",
      rule,
      reason,
      ...more,
    });
  expect(remedyFor(denied({}))?.toml).toContain('path = "/x"');
  for (const more of [{ path: "/**" }, { path: '/"\n[egress]' }, { method: 'GET","PUT' }]) {
    expect(remedyFor(denied(more))).toBeNull();
  }
  for (const host of ["*", "*.test", "@git", "0.0.0.0/0", "a.test:*"]) {
    expect(remedyFor(row("egress.dns", "denied", { host }))).toBeNull();
  }
});

test("an hour of silence does not squeeze the bursts around it out of sight", () => {
  const hour = 3_600_000;
  const { place, breaks } = scaleOf([hour + 2000, 0, 500, 1000, hour + 1000, hour + 1500]);
  expect([0, 1000, hour + 1000, hour + 2000].map(place)).toEqual([0, 1 / 6, 5 / 6, 1]);
  expect(breaks).toEqual([{ place: 0.5, length: hour }]);
  expect(scaleOf([7]).place(7)).toBe(0);
});
