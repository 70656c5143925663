import { Plus } from "lucide-react";
import type { ReactNode } from "react";
import { Link } from "react-router";

import { type Schemas, api } from "@/api/client";
import { useList } from "@/api/queries";
import { mebibytes } from "@/format";
import { useMay } from "@/session/context";
import { Field, type Values } from "@/ui/fields";
import { FormButton, RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

export function VolumesPage(): ReactNode {
  const mayChange = useMay()("volumes");
  const volumes = useList(["volumes"], () => api.GET("/volumes"));
  const create = (values: Values): Promise<unknown> =>
    api.POST("/volumes", { body: { name: values.text("name"), size_mib: values.number("size") } });
  const columns: Column<Schemas["Volume"]>[] = [
    {
      head: "Name",
      cell: ({ id, name }) =>
        mayChange ? (
          <Link className="name" to={`/volumes/${id}`}>
            <Text>{name}</Text>
          </Link>
        ) : (
          <Text>{name}</Text>
        ),
    },
    { head: "ID", kind: "minor", cell: ({ id }) => <Text mono>{id}</Text> },
    { head: "Created", kind: "minor", cell: (volume) => <Time at={volume.created_at} /> },
    { head: "Capacity", kind: "number", cell: (volume) => mebibytes(volume.size_mib) },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ id, name }) =>
        mayChange && (
          <RemoveButton
            name={name}
            act={() => api.DELETE("/volumes/{volume}", { params: { path: { volume: id } } })}
          >
            Every file in it is lost for good.
          </RemoveButton>
        ),
    },
  ];
  const actions = mayChange && (
    <FormButton
      look="primary"
      Icon={Plus}
      label="New volume"
      title="New volume"
      submit="Create"
      act={create}
    >
      <div className="pair">
        <Field label="Name" name="name" required />
        <Field label="Capacity in MiB" name="size" type="number" min={1} placeholder="10240" />
      </div>
    </FormButton>
  );
  const empty = (
    <Empty title="No volumes">Create one, and mount it when you create a sandbox.</Empty>
  );
  return (
    <Page
      title="Volumes"
      about="Folders that outlive the sandboxes that mount them."
      actions={actions}
    >
      <div className="card">
        <Table list={volumes} columns={columns} rowKey={({ id }) => id} empty={empty} />
      </div>
    </Page>
  );
}
