import type { ReactNode } from "react";
import { Link } from "react-router";

import { type Schemas, api } from "@/api/client";
import { POLLED, useList } from "@/api/queries";
import { CreateSandbox } from "@/pages/sandboxes/CreateSandbox";
import { sizeOf } from "@/pages/sandboxes/SandboxesPage";
import { useMay } from "@/session/context";
import { Badge } from "@/ui/Badge";
import { RemoveButton } from "@/ui/FormButton";
import { Card, Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { Pools } from "./Pools";
import { StartBuild, buildPath } from "./StartBuild";

const BUILD_COLUMNS: Column<Schemas["Build"]>[] = [
  {
    head: "Template",
    cell: ({ id, name }) => (
      <Link className="name" to={buildPath(id)}>
        <Text>{name}</Text>
      </Link>
    ),
  },
  { head: "Status", cell: ({ status }) => <Badge>{status}</Badge> },
  { head: "Started", cell: (build) => <Time at={build.created_at} /> },
];

export function TemplatesPage(): ReactNode {
  const mayChange = useMay()("templates");
  const templates = useList(["templates"], () => api.GET("/templates"));
  const builds = useList(["builds"], () => api.GET("/builds"), POLLED);
  const columns: Column<Schemas["Template"]>[] = [
    { head: "Template", cell: ({ id }) => <Text mono>{id}</Text> },
    { head: "Size", kind: "minor", cell: sizeOf },
    { head: "Built", kind: "minor", cell: (template) => <Time at={template.created_at} /> },
    { head: "Build", cell: ({ build }) => build && <Link to={buildPath(build)}>Log</Link> },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ id }) => (
        <>
          <CreateSandbox from={id} />
          {mayChange && (
            <RemoveButton
              name={id}
              act={() =>
                api.DELETE("/templates/{template}", { params: { path: { template: id } } })
              }
            >
              No sandbox can start from it again. Those that did are untouched.
            </RemoveButton>
          )}
        </>
      ),
    },
  ];
  // The rest are snapshots, which have a page of their own.
  const built = { ...templates, data: templates.data?.filter(({ build }) => build) };
  const empty = (
    <Empty title="No templates of your own">
      Sandboxes start from <code>base</code>. <code>code-interpreter-v1</code>, <code>desktop</code>{" "}
      and <code>docker</code> are built on first use.
    </Empty>
  );
  return (
    <Page
      title="Templates"
      about="What sandboxes start from."
      actions={mayChange && <StartBuild />}
    >
      <div className="card">
        <Table list={built} columns={columns} rowKey={({ id }) => id} empty={empty} />
      </div>
      <div className="columns">
        <Card title="Builds">
          <Table
            list={builds}
            columns={BUILD_COLUMNS}
            rowKey={({ id }) => id}
            empty={<Empty title="None yet" />}
          />
        </Card>
        <Pools />
      </div>
    </Page>
  );
}
