import type { ReactNode } from "react";

import { api } from "@/api/client";
import { useList } from "@/api/queries";
import { Field, type Values } from "@/ui/fields";
import { FormButton, RemoveButton } from "@/ui/FormButton";
import { Card } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Text } from "@/ui/Text";

import { SignInLink } from "./PeoplePage";

export function Operators(): ReactNode {
  const operators = useList(["operators"], (cursor) =>
    api.GET("/operators", { params: { query: { cursor } } }),
  );
  const add = (values: Values): Promise<unknown> =>
    api.PUT("/operators/{person}", { params: { path: { person: values.text("name") } } });
  const actions = (
    <FormButton label="Add" title="Add an operator" submit="Add" act={add}>
      <Field
        label="Name"
        name="name"
        hint="An operator may do everything, in every team."
        required
      />
    </FormButton>
  );
  return (
    <Card title="Operators" actions={actions}>
      <Table
        list={operators}
        rowKey={({ name }) => name}
        empty={<Empty title="No operators" />}
        columns={[
          { head: "Name", cell: ({ name }) => <Text>{name}</Text> },
          {
            head: "Actions",
            kind: "actions",
            cell: ({ name }) => (
              <>
                <SignInLink person={name} />
                <RemoveButton
                  name={name}
                  act={() =>
                    api.DELETE("/operators/{person}", { params: { path: { person: name } } })
                  }
                >
                  They keep only the roles that teams have given them.
                </RemoveButton>
              </>
            ),
          },
        ]}
      />
    </Card>
  );
}
