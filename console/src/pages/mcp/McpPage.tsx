import type { ReactNode } from "react";
import { Link } from "react-router";

import { api } from "@/api/client";
import { useList } from "@/api/queries";
import { TrailCard } from "@/pages/audit/TrailTable";
import { useMay } from "@/session/context";
import { RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";

import { AddServer } from "./AddServer";
import { Credentials, type Server, placeOf, targetOf } from "./server";

export function McpPage(): ReactNode {
  const mayChange = useMay()("administer");
  const servers = useList(["mcp"], () => api.GET("/mcp/servers"));
  const columns: Column<Server>[] = [
    { head: "Name", cell: ({ name }) => <Link to={`/mcp/servers/${name}`}>{name}</Link> },
    { head: "Runs", cell: placeOf },
    { head: "Server", kind: "minor", cell: (server) => <Text mono>{targetOf(server)}</Text> },
    { head: "Credentials", kind: "minor", cell: (server) => <Credentials server={server} /> },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ name, created_at }) =>
        mayChange &&
        created_at && (
          <RemoveButton
            name={name}
            act={() => api.DELETE("/mcp/servers/{server}", { params: { path: { server: name } } })}
          >
            Running sandboxes lose it at once. Its own sandboxes end, and its OAuth tokens are
            erased.
          </RemoveButton>
        ),
    },
  ];
  return (
    <Page
      title="MCP servers"
      about="A sandbox calls only those that it was given. Each call passes the policy, and is recorded."
      actions={mayChange && <AddServer />}
    >
      <div className="card">
        <Table
          list={servers}
          columns={columns}
          rowKey={({ name }) => name}
          empty={<Empty title="No servers" />}
        />
      </div>
      <TrailCard title="Recent calls" filter={{ kind: "mcp.call" }} none="None yet" />
    </Page>
  );
}
