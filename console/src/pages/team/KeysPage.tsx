import { Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, answer, api } from "@/api/client";
import { useList } from "@/api/queries";
import { Actor } from "@/ui/Actor";
import { Choice, Field, Ticks, type Values } from "@/ui/fields";
import { Credential, FormButton, RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Chips, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

const SCOPES = ["sandboxes", "templates", "volumes", "secrets"];
const LIVES: [string, string][] = [
  ["", "Never"],
  ["86400", "In a day"],
  ["2592000", "In 30 days"],
  ["31536000", "In a year"],
];

const orNever = (at?: string | null): ReactNode => (at ? <Time at={at} /> : "Never");

const COLUMNS: Column<Schemas["Key"]>[] = [
  { head: "Name", cell: ({ name }) => <Text>{name}</Text> },
  { head: "Key", cell: ({ hint }) => <Text mono>{`…${hint}`}</Text> },
  { head: "Scopes", kind: "minor", cell: ({ scopes }) => <Chips words={scopes} /> },
  { head: "By", kind: "minor", cell: (key) => <Actor actor={key.created_by} /> },
  { head: "Last used", kind: "minor", cell: (key) => orNever(key.last_used_at) },
  { head: "Expires", kind: "minor", cell: (key) => orNever(key.expires_at) },
  {
    head: "Actions",
    kind: "actions",
    cell: ({ id, name }) => (
      <RemoveButton
        verb="Revoke"
        name={name}
        act={() => api.DELETE("/keys/{key}", { params: { path: { key: id } } })}
      >
        Every program that uses it is refused from now on.
      </RemoveButton>
    ),
  },
];

export function KeysPage(): ReactNode {
  const keys = useList(["keys"], (cursor) => api.GET("/keys", { params: { query: { cursor } } }));
  const create = async (values: Values): Promise<Credential> => {
    const body = {
      name: values.optional("name"),
      scopes: ["read", ...values.all("scopes")],
      expires_in_seconds: values.number("life"),
    };
    const { key } = await answer(api.POST("/keys", { body }));
    return new Credential(key, "Use it as E2B_API_KEY or BERTH_TOKEN. It is shown only now.");
  };
  const actions = (
    <FormButton
      look="primary"
      Icon={Plus}
      label="New key"
      title="New key"
      submit="Create"
      act={create}
    >
      <div className="pair">
        <Field label="Name" name="name" placeholder="Optional" />
        <Choice label="Expires" name="life" options={LIVES} />
      </div>
      <Ticks
        label="It may change"
        name="scopes"
        options={SCOPES}
        ticked
        hint="Every key can read. No key can approve or administer."
      />
    </FormButton>
  );
  return (
    <Page title="Keys" about="What the team's programs sign in with." actions={actions}>
      <div className="card">
        <Table
          list={keys}
          columns={COLUMNS}
          rowKey={({ id }) => id}
          empty={<Empty title="No keys" />}
        />
      </div>
    </Page>
  );
}
