import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { POLLED, useList } from "@/api/queries";
import { visible } from "@/format";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";

/** These always need a token, which a link cannot carry. */
const TOKEN_PORTS = { first: 49990, last: 49999 };

export function PortsTab({ sandbox: { id: sandbox } }: { sandbox: Schemas["Sandbox"] }): ReactNode {
  const ports = useList(
    ["ports", sandbox],
    () => api.GET("/sandboxes/{sandbox}/ports", { params: { path: { sandbox } } }),
    POLLED,
  );
  const columns: Column<Schemas["Port"]>[] = [
    { head: "Port", cell: ({ port }) => <b className="mono">{port}</b> },
    {
      head: "Bound to",
      kind: "minor",
      cell: ({ address }) => <span className="mono">{visible(address)}</span>,
    },
    {
      head: "Address",
      kind: "wide",
      cell: ({ port, host }) => {
        if (port >= TOKEN_PORTS.first && port <= TOKEN_PORTS.last) {
          return <code>{`berth forward ${sandbox} ${port}`}</code>;
        }
        const name = host ?? localName(`${port}-${sandbox}`);
        return name ? (
          <a className="mono" href={`//${name}/`} target="_blank" rel="noreferrer">
            {name}
          </a>
        ) : (
          <span className="muted">None, since the installation has no sandbox domain</span>
        );
      },
    },
  ];
  const empty = (
    <Empty title="Nothing is listening">A server in the sandbox shows here once it starts.</Empty>
  );
  return (
    <div className="card">
      <Table
        list={ports}
        columns={columns}
        rowKey={({ address, port }) => `${address}:${port}`}
        empty={empty}
      />
    </div>
  );
}

/** Browsers take every name under `localhost` to be their own machine. */
function localName(label: string): string | null {
  const { hostname, port } = window.location;
  return ["localhost", "127.0.0.1"].includes(hostname)
    ? `${label}.localhost${port && ":"}${port}`
    : null;
}
