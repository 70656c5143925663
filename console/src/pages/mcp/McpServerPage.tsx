import { ListChecks } from "lucide-react";
import { type ReactNode, useState } from "react";
import { Link, useParams } from "react-router";

import { api } from "@/api/client";
import { ON_DEMAND, useList, useRead } from "@/api/queries";
import { commandLine } from "@/format";
import { useMay } from "@/session/context";
import { Button } from "@/ui/ActionButton";
import { Badge } from "@/ui/Badge";
import { Code } from "@/ui/Code";
import { Card, Facts, Page } from "@/ui/Page";
import { Empty, Loaded } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Chips, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { Authorize } from "./Authorize";
import { Credentials, type Server, placeOf } from "./server";

const DESCRIPTION_CHARS = 300;

export function McpServerPage(): ReactNode {
  const { server: name = "" } = useParams();
  const may = useMay();
  const found = useRead(["mcp", name], () =>
    api.GET("/mcp/servers/{server}", { params: { path: { server: name } } }),
  );
  return (
    <Loaded query={found}>
      {(server) => (
        <Page
          title={server.name}
          about={<Link to="/mcp">MCP servers</Link>}
          actions={server.remote && may("administer") && <Authorize server={server} />}
        >
          <Card title="Server">
            <div className="padded">
              <Facts facts={factsOf(server)} />
            </div>
          </Card>
          {may("sandboxes") && <Tools key={server.name} server={server} />}
        </Page>
      )}
    </Loaded>
  );
}

function factsOf(server: Server): [string, ReactNode][] {
  const { name, stdio, remote, created_at: added } = server;
  const mounts = stdio?.volumes?.map((mount) => `${mount.name}:${mount.path}`) ?? [];
  const ownSandbox = stdio && !stdio.in_caller;
  const facts: [string, ReactNode][] = [
    ["Runs", placeOf(server)],
    ["URL", remote && <Text mono>{remote.url}</Text>],
    ["Command", stdio && <Text mono>{commandLine(stdio.command)}</Text>],
    ["Template", ownSandbox && <Text mono>{stdio.template ?? "base"}</Text>],
    ["Hosts", ownSandbox && (stdio.allow_out?.length ? <Chips words={stdio.allow_out} /> : "None")],
    ["Volumes", mounts.length > 0 && <Chips words={mounts} />],
    ["Credentials", <Credentials server={server} />],
    ["Added", added ? <Time at={added} /> : "Built in"],
    ["For an agent", <Code text={`berth run claude --mcp ${name}`} />],
    ["In a sandbox", <Code text={`http://mcp.berth.internal/${name}`} />],
  ];
  return facts.filter(([, value]) => Boolean(value));
}

/** Only on request, since a stdio server has to be started for it. */
function Tools({ server }: { server: Server }): ReactNode {
  const [asked, setAsked] = useState(false);
  const params = { path: { server: server.name } };
  const tools = useList(
    ["mcp", server.name, "tools", server.authorized_by],
    () => api.POST("/mcp/servers/{server}/inspect", { params }),
    { ...ON_DEMAND, enabled: asked },
  );
  const ask = (): void => (asked ? void tools.refetch() : setAsked(true));
  return (
    <Card title="Tools" actions={<Button Icon={ListChecks} label="List tools" onClick={ask} />}>
      {asked ? (
        <Table
          list={tools}
          rowKey={({ name }) => name}
          empty={<Empty title="It has no tools" />}
          columns={[
            { head: "Tool", cell: ({ name }) => <Text mono>{name}</Text> },
            { head: "Policy", cell: ({ action }) => <Badge>{action}</Badge> },
            { head: "Rule", kind: "minor", cell: ({ rule }) => <Text mono>{rule ?? ""}</Text> },
            {
              head: "As the server describes it",
              kind: "minor",
              cell: ({ description }) => (
                <Text>{description.replace(/\s+/g, " ").slice(0, DESCRIPTION_CHARS)}</Text>
              ),
            },
          ]}
        />
      ) : (
        <Empty title="Not listed yet">
          Listing them {server.stdio ? "starts the server in a sandbox" : "calls the server"}, and
          shows what the <Link to="/policy">policy</Link> makes of each.
        </Empty>
      )}
    </Card>
  );
}
