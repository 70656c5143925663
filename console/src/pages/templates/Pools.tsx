import type { ReactNode } from "react";

import { api } from "@/api/client";
import { POLLED, useList } from "@/api/queries";
import { useMay } from "@/session/context";
import { Field, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { Card } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { Table } from "@/ui/Table";
import { Text } from "@/ui/Text";

export function Pools(): ReactNode {
  const pools = useList(["pools"], () => api.GET("/pools"), POLLED);
  const resize = (values: Values): Promise<unknown> =>
    api.PUT("/pools/{template}", {
      params: { path: { template: values.text("template") } },
      body: { target: Number(values.text("target")) },
    });
  const actions = useMay()("administer") && (
    <FormButton label="Set a size" title="Size a pool" submit="Save" act={resize}>
      <div className="pair">
        <Field label="Template" name="template" defaultValue="base" required />
        <Field label="Ready on each host" name="target" type="number" min={0} required />
      </div>
    </FormButton>
  );
  return (
    <Card title="Warm pools" actions={actions}>
      <Table
        list={pools}
        rowKey={({ template }) => template}
        empty={<Empty title="No pools" />}
        columns={[
          { head: "Template", cell: ({ template }) => <Text>{template}</Text> },
          { head: "Ready", kind: "number", cell: ({ ready }) => ready },
          { head: "Target per host", kind: "number", cell: ({ target }) => target },
        ]}
      />
    </Card>
  );
}
