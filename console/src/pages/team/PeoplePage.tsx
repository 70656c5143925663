import { Link2, Pencil, Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, answer, api } from "@/api/client";
import { useList } from "@/api/queries";
import { moment } from "@/format";
import { useMay } from "@/session/context";
import { Choice, Field, type Values } from "@/ui/fields";
import { Credential, FormButton, RemoveButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

type Person = Schemas["Person"];

const ROLES: [string, string][] = [
  ["viewer", "Viewer: reads"],
  ["member", "Member: also runs sandboxes"],
  ["approver", "Approver: also decides held requests"],
  ["administrator", "Administrator: also policy, keys and people"],
];

export function PeoplePage(): ReactNode {
  const may = useMay();
  const people = useList(["people"], (cursor) =>
    api.GET("/people", { params: { query: { cursor } } }),
  );
  const columns: Column<Person>[] = [
    { head: "Name", cell: ({ name }) => <Text>{name}</Text> },
    { head: "Role", cell: ({ role }) => role },
    {
      head: "From",
      kind: "minor",
      cell: ({ source }) => (source === "oidc" ? "Single sign-on" : "Added here"),
    },
    { head: "Joined", kind: "minor", cell: (person) => <Time at={person.created_at} /> },
    {
      head: "Actions",
      kind: "actions",
      cell: (person) => (
        <>
          {may("operate") && <SignInLink person={person.name} />}
          <PersonForm person={person} />
          <RemoveButton
            name={person.name}
            act={() =>
              api.DELETE("/people/{person}", { params: { path: { person: person.name } } })
            }
          >
            They lose this team at once. Their sandboxes run on.
          </RemoveButton>
        </>
      ),
    },
  ];
  return (
    <Page
      title="People"
      about="Who belongs to the team, and what each may do."
      actions={<PersonForm />}
    >
      <div className="card">
        <Table
          list={people}
          columns={columns}
          rowKey={({ name }) => name}
          empty={<Empty title="Nobody yet" />}
        />
      </div>
    </Page>
  );
}

function PersonForm({ person }: { person?: Person }): ReactNode {
  const save = (values: Values): Promise<unknown> =>
    api.PUT("/people/{person}", {
      params: { path: { person: person?.name ?? values.text("name") } },
      body: { role: values.text("role") },
    });
  const label = person ? `Change the role of ${person.name}` : "Add a person";
  return (
    <FormButton
      look={person ? "icon" : "primary"}
      Icon={person ? Pencil : Plus}
      label={label}
      title={label}
      submit="Save"
      act={save}
    >
      {!person && <Field label="Name" name="name" placeholder="ada@example.com" required />}
      <Choice label="Role" name="role" options={ROLES} defaultValue={person?.role ?? "member"} />
    </FormButton>
  );
}

export function SignInLink({ person }: { person: string }): ReactNode {
  const make = async (): Promise<Credential> => {
    const { url, expires_at } = await answer(api.POST("/sign-in-links", { body: { person } }));
    return new Credential(url, `It works once, until ${moment(expires_at)}.`);
  };
  const label = `Sign-in link for ${person}`;
  return (
    <FormButton
      look="icon"
      Icon={Link2}
      label={label}
      title={label}
      submit="Make the link"
      act={make}
    >
      <p className="muted">Whoever opens it is signed in as this person.</p>
    </FormButton>
  );
}
