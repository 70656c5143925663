/** An audit row in a few words. A kind that is not known here still shows, with its detail. */

import { bytes, commandLine, mebibytes, moment, plural } from "@/format";

import { type Row, argvOf, asText, detailOf, endpointOf, field } from "./detail";

export interface Description {
  verb: string;
  /** What it was done to. Hostile. */
  subject: string;
  /** Whether the subject is a sentence, and not a command, path or address. */
  prose?: boolean;
}

type Describe = (row: Row) => Description;

const about =
  (verb: string, name: string): Describe =>
  (row) => ({ verb, subject: field(row, name) });
const prose = (verb: string, subject: string): Description => ({ verb, subject, prose: true });
const stored = (row: Row): string => {
  const size = field(row, "bytes_stored");
  return size && `${bytes(Number(size))} stored`;
};
const process = (row: Row): string => `process ${field(row, "pid") || field(row, "tag")}`;
const held: Describe = (row) => {
  const url = field(row, "url");
  const call = /^mcp:\/\/(.*?)\/(.*)/.exec(url)?.slice(1).join(" ");
  return {
    verb: "Hold",
    subject: call ?? `${field(row, "method")} ${url.replace(/^https:\/\//, "")}`,
  };
};
const tool = (row: Row): string => `${field(row, "server")} ${field(row, "tool")}`;

const KINDS = new Map(
  Object.entries<Describe>({
    "sandbox.create": (row) => {
      const cpus = Number(field(row, "cpus"));
      const size = cpus
        ? `, ${plural(cpus, "CPU")}, ${mebibytes(Number(field(row, "memory_mib")))}`
        : "";
      return prose("Create", `from ${field(row, "template")}${size}`);
    },
    "sandbox.pause": (row) => prose("Pause", stored(row)),
    "sandbox.resume": () => prose("Resume", ""),
    "sandbox.fork": (row) => prose("Fork", plural(Number(field(row, "count")), "copy", "copies")),
    "sandbox.kill": (row) => prose("Kill", field(row, "reason")),
    "sandbox.expire": (row) => prose("Expire", field(row, "reason")),
    "sandbox.end": (row) => prose("End", field(row, "reason")),
    "sandbox.timeout": (row) => prose("Deadline", `moved to ${moment(field(row, "deadline"))}`),
    "snapshot.create": (row) => prose("Snapshot", stored(row)),
    "command.start": (row) => ({ verb: "Run", subject: commandLine(argvOf(row)) }),
    "terminal.start": (row) => ({ verb: "Terminal", subject: commandLine(argvOf(row)) }),
    "command.exit": (row) => prose("Exit", `${process(row)} with status ${field(row, "code")}`),
    "command.attach": (row) => prose("Attach", `to ${process(row)}`),
    "command.signal": (row) => prose("Signal", `${field(row, "signal")} to ${process(row)}`),
    "command.input": about("Type", "input"),
    "file.read": about("Download", "path"),
    "file.write": about("Upload", "path"),
    "file.remove": about("Remove", "path"),
    "file.mkdir": about("New folder", "path"),
    "file.move": (row) => ({
      verb: "Move",
      subject: `${field(row, "path")} → ${field(row, "destination")}`,
    }),
    "changes.read": () => prose("Review", "the changes to its workspace"),
    "changes.take": () => prose("Take", "the changes to its workspace"),
    "changes.apply": () => prose("Apply", "the changes, on the user's machine"),
    "port.connect": (row) => prose("Incoming", `connection to port ${field(row, "port")}`),
    "egress.dns": about("Look up", "host"),
    "egress.connect": (row) => ({ verb: "Connect", subject: endpointOf(row) }),
    "egress.request": (row) => ({
      verb: field(row, "method"),
      subject:
        (field(row, "protocol") === "http" ? "http://" : "") + endpointOf(row) + field(row, "path"),
    }),
    "egress.hold": about("Hold", "rule"),
    "secret.use": (row) => ({
      verb: "Inject",
      subject: `${field(row, "secret") || field(row, "identity_token")} → ${endpointOf(row)}`,
    }),
    "mcp.call": (row) => ({ verb: "Call", subject: `${tool(row)} ${field(row, "arguments")}` }),
    "mcp.result": (row) => ({ verb: "Answer", subject: tool(row) }),
    "approval.request": held,
    "approval.decide": held,
    "policy.apply": (row) => prose("Apply", `version ${field(row, "version")} of the policy`),
  }),
);

export function describe(row: Row): Description {
  const known = KINDS.get(row.kind);
  // A refusal of someone's rights is recorded before there is anything else to say.
  const bare = Object.keys(detailOf(row)).every((name) => ["reason", "permission"].includes(name));
  if (known && !(bare && row.outcome === "denied")) {
    return known(row);
  }
  const pairs = Object.entries(detailOf(row)).filter(([, value]) => value != null);
  return { verb: "", subject: pairs.map(([name, value]) => `${name}=${asText(value)}`).join(" ") };
}
