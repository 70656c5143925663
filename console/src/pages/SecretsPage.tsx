import { Pencil, Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, api, hasCode } from "@/api/client";
import { useList } from "@/api/queries";
import { useMay } from "@/session/context";
import { Badge } from "@/ui/Badge";
import { Field, type Values } from "@/ui/fields";
import { FormButton, RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Chips, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { TrailCard } from "./audit/TrailTable";

type Secret = Schemas["Secret"];

export function SecretsPage(): ReactNode {
  const mayChange = useMay()("secrets");
  const secrets = useList(["secrets"], (cursor) =>
    api.GET("/secrets", { params: { query: { cursor } } }),
  );
  const columns: Column<Secret>[] = [
    { head: "Name", cell: ({ name }) => <Text mono>{name}</Text> },
    {
      head: "Sent to",
      cell: ({ hosts }) =>
        hosts.length ? <Chips words={hosts} /> : <Badge tone="warn">any host</Badge>,
    },
    { head: "Version", kind: "minor", cell: ({ version }) => version },
    { head: "Updated", kind: "minor", cell: (secret) => <Time at={secret.updated_at} /> },
    {
      head: "Expires",
      kind: "minor",
      cell: ({ expires_at: at }) => (at ? <Time at={at} /> : "Never"),
    },
    {
      head: "Actions",
      kind: "actions",
      cell: (secret) =>
        mayChange && (
          <>
            <SecretForm secret={secret} />
            <RemoveButton
              name={secret.name}
              act={() =>
                api.DELETE("/secrets/{secret}", { params: { path: { secret: secret.id } } })
              }
            >
              Running sandboxes lose it at once, and its value cannot be brought back.
            </RemoveButton>
          </>
        ),
    },
  ];
  const empty = <Empty title="No secrets">Add one, and name it when you create a sandbox.</Empty>;
  return (
    <Page
      title="Secrets"
      about="The gateway adds them to requests. No sandbox, and no page, ever gets a value."
      actions={mayChange && <SecretForm />}
    >
      <div className="card">
        <Table list={secrets} columns={columns} rowKey={({ id }) => id} empty={empty} />
      </div>
      <TrailCard title="Recent uses" filter={{ kind: "secret.use" }} none="None yet" />
    </Page>
  );
}

function SecretForm({ secret }: { secret?: Secret }): ReactNode {
  const mayBind = useMay()("administer");
  const save = async (values: Values): Promise<void> => {
    const params = { path: { secret: secret?.name ?? values.text("name") } };
    if (!secret && (await exists(params.path.secret))) {
      throw new Error("a secret has this name already; change that one instead");
    }
    const hosts = mayBind ? values.words("hosts") : undefined;
    await api.PUT("/secrets/{secret}", {
      params,
      body: { value: values.raw("value") || undefined, hosts },
    });
  };
  const label = secret ? `Change ${secret.name}` : "New secret";
  return (
    <FormButton
      look={secret ? "icon" : "primary"}
      Icon={secret ? Pencil : Plus}
      label={label}
      title={label}
      submit="Save"
      act={save}
    >
      {!secret && <Field label="Name" name="name" placeholder="GITHUB_TOKEN" required />}
      <Field
        label="Value"
        name="value"
        type="password"
        autoComplete="new-password"
        required={!secret}
        hint={secret && "Leave it empty to keep the present one."}
      />
      <Field
        label="Hosts"
        name="hosts"
        placeholder="api.github.com"
        defaultValue={secret?.hosts.join(", ")}
        disabled={!mayBind}
        hint="Only these receive it. With none, any key of the team can in effect read it. An administrator sets them."
      />
    </FormButton>
  );
}

async function exists(secret: string): Promise<boolean> {
  try {
    await api.GET("/secrets/{secret}", { params: { path: { secret } } });
    return true;
  } catch (error) {
    if (hasCode(error, "not_found")) return false;
    throw error;
  }
}
