import { Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { useList } from "@/api/queries";
import { useMe } from "@/session/context";
import { useTeamSwitch } from "@/shell/Account";
import { Button } from "@/ui/ActionButton";
import { Badge } from "@/ui/Badge";
import { Field } from "@/ui/fields";
import { FormButton, RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { Operators } from "./Operators";

export function TeamsPage(): ReactNode {
  const me = useMe();
  const switchTo = useTeamSwitch();
  const teams = useList(["teams"], (cursor) =>
    api.GET("/teams", { params: { query: { cursor } } }),
  );
  const columns: Column<Schemas["Team"]>[] = [
    { head: "Name", cell: ({ name }) => <Text>{name}</Text> },
    { head: "Your role", kind: "minor", cell: ({ role }) => role ?? "–" },
    { head: "Created", kind: "minor", cell: (team) => <Time at={team.created_at} /> },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ id, name }) =>
        id === me.team.id ? (
          <Badge>current</Badge>
        ) : (
          <>
            <Button label="Open" onClick={() => switchTo(name)} />
            <RemoveButton
              name={name}
              act={() => api.DELETE("/teams/{team}", { params: { path: { team: name } } })}
            >
              Its keys, roles, secrets and webhooks are lost for good. Its trail stays.
            </RemoveButton>
          </>
        ),
    },
  ];
  const actions = (
    <FormButton
      look="primary"
      Icon={Plus}
      label="New team"
      title="New team"
      submit="Create"
      act={(values) => api.POST("/teams", { body: { name: values.text("name") } })}
    >
      <Field label="Name" name="name" required />
    </FormButton>
  );
  return (
    <Page
      title="Teams"
      about="Each has its own sandboxes, policy, secrets, quota and trail."
      actions={actions}
    >
      <div className="columns">
        <div className="card">
          <Table
            list={teams}
            columns={columns}
            rowKey={({ id }) => id}
            empty={<Empty title="No teams" />}
          />
        </div>
        <Operators />
      </div>
    </Page>
  );
}
