import type { ReactNode } from "react";
import { Link } from "react-router";

import { type Schemas, api } from "@/api/client";
import { LIVE, POLLED, useList } from "@/api/queries";
import { mebibytes, plural } from "@/format";
import { SandboxActions } from "@/pages/sandbox/SandboxActions";
import { Actor } from "@/ui/Actor";
import { Badge } from "@/ui/Badge";
import { SearchBox, Segments, useParameter } from "@/ui/filters";
import { Page } from "@/ui/Page";
import { sandboxPath } from "@/ui/SandboxLink";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Chips, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { CreateSandbox } from "./CreateSandbox";

type Sandbox = Schemas["Sandbox"];

const PAGE_ROWS = 25;
const SHOWN_LABELS = 2;
const STATES: [string, string][] = [
  ["", "Live"],
  ["running", "Running"],
  ["paused", "Paused"],
  ["ended", "Ended"],
];

export function labelsOf(sandbox: Sandbox): string[] {
  return Object.entries(sandbox.metadata).map((pair) => pair.join("="));
}

export function sizeOf({ cpus, memory_mib }: { cpus: number; memory_mib: number }): string {
  return `${plural(cpus, "CPU")} · ${mebibytes(memory_mib)}`;
}

const COLUMNS: Column<Sandbox>[] = [
  {
    head: "Sandbox",
    cell: ({ id, name }) => (
      <Link className="name" to={sandboxPath(id)}>
        <Text mono={!name}>{name ?? id}</Text>
      </Link>
    ),
  },
  { head: "State", cell: ({ state }) => <Badge>{state}</Badge> },
  { head: "Template", kind: "minor", cell: ({ template }) => <Text>{template}</Text> },
  { head: "Size", kind: "minor", cell: sizeOf },
  {
    head: "Labels",
    kind: "minor",
    cell: (one) => <Chips words={labelsOf(one).slice(0, SHOWN_LABELS)} />,
  },
  { head: "By", kind: "minor", cell: (one) => <Actor actor={one.created_by} /> },
  { head: "Started", kind: "minor", cell: (one) => <Time at={one.created_at} /> },
  {
    head: "Ends",
    kind: "minor",
    cell: ({ state, end, expires_at }) => state !== "paused" && <Time at={end?.at ?? expires_at} />,
  },
  { head: "Actions", kind: "actions", cell: (one) => <SandboxActions sandbox={one} compact /> },
];

export function SandboxesPage(): ReactNode {
  const [search] = useParameter("search");
  const [state] = useParameter("state");
  const query = { search: search || undefined, state: state || undefined, limit: PAGE_ROWS };
  const sandboxes = useList(
    ["sandboxes", query],
    (cursor) => api.GET("/sandboxes", { params: { query: { ...query, cursor } } }),
    // The end of a start leaves no audit row to notice.
    { ...LIVE, ...POLLED },
  );
  const empty =
    search || state ? (
      <Empty title="No sandbox matches">
        An ended sandbox is listed for a day. Its timeline stays.
      </Empty>
    ) : (
      <Empty title="No sandboxes">Create one here, with an E2B SDK or with the command line.</Empty>
    );
  return (
    <Page title="Sandboxes" actions={<CreateSandbox />}>
      <div className="toolbar">
        <SearchBox label="Search names, IDs and labels" />
        <Segments parameter="state" label="State" options={STATES} />
      </div>
      <div className="card">
        <Table list={sandboxes} columns={COLUMNS} rowKey={({ id }) => id} empty={empty} />
      </div>
    </Page>
  );
}
