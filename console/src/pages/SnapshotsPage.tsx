import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { useList } from "@/api/queries";
import { bytes } from "@/format";
import { useMay } from "@/session/context";
import { RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { SandboxLink } from "@/ui/SandboxLink";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { CreateSandbox } from "./sandboxes/CreateSandbox";

export function SnapshotsPage(): ReactNode {
  const may = useMay();
  const snapshots = useList(["snapshots"], (cursor) =>
    api.GET("/snapshots", { params: { query: { cursor } } }),
  );
  const columns: Column<Schemas["Snapshot"]>[] = [
    { head: "Snapshot", cell: ({ id }) => <Text mono>{id}</Text> },
    { head: "Of", kind: "minor", cell: ({ sandbox }) => sandbox && <SandboxLink id={sandbox} /> },
    {
      head: "Holds",
      kind: "minor",
      cell: (one) => (one.has_memory ? "Files and memory" : "Files"),
    },
    { head: "Taken", kind: "minor", cell: (one) => <Time at={one.created_at} /> },
    { head: "Stored", kind: "number", cell: (one) => bytes(one.bytes_stored) },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ id }) => (
        <>
          <CreateSandbox from={id} />
          {may("templates") && (
            <RemoveButton
              name={id}
              act={() =>
                api.DELETE("/snapshots/{snapshot}", { params: { path: { snapshot: id } } })
              }
            >
              No sandbox can start from it again. Those that did are untouched.
            </RemoveButton>
          )}
        </>
      ),
    },
  ];
  const empty = <Empty title="No snapshots">Take one on the page of a running sandbox.</Empty>;
  return (
    <Page title="Snapshots" about="Sandboxes as they were, to start new ones from.">
      <div className="card">
        <Table list={snapshots} columns={columns} rowKey={({ id }) => id} empty={empty} />
      </div>
    </Page>
  );
}
