import { Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, answer, api } from "@/api/client";
import { useList } from "@/api/queries";
import { Badge } from "@/ui/Badge";
import { Field, Ticks, type Values } from "@/ui/fields";
import { Credential, FormButton, RemoveButton } from "@/ui/FormButton";
import { Card, Page } from "@/ui/Page";
import { SandboxLink } from "@/ui/SandboxLink";
import { Empty, Loaded } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Chips, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

const EVENTS = ["sandbox.started", "sandbox.paused", "sandbox.resumed", "sandbox.ended"];
const PAGE_ROWS = 5;

const COLUMNS: Column<Schemas["WebhookDelivery"]>[] = [
  { head: "Event", cell: ({ event }) => event },
  { head: "Sandbox", kind: "minor", cell: ({ sandbox }) => <SandboxLink id={sandbox} /> },
  { head: "When", kind: "minor", cell: (one) => <Time at={one.created_at} /> },
  { head: "Attempts", kind: "minor", cell: ({ attempts }) => attempts },
  { head: "Last result", kind: "minor", cell: (one) => <Text>{one.last_result ?? ""}</Text> },
  { head: "State", cell: ({ state }) => <Badge>{state}</Badge> },
];

export function WebhooksPage(): ReactNode {
  const webhooks = useList(["webhooks"], () => api.GET("/webhooks"));
  const add = async (values: Values): Promise<Credential> => {
    const body = { url: values.text("url"), events: values.all("events") };
    const { secret } = await answer(api.POST("/webhooks", { body }));
    return new Credential(
      secret ?? "",
      "This secret verifies its deliveries. It is shown only now.",
    );
  };
  const actions = (
    <FormButton
      look="primary"
      Icon={Plus}
      label="New webhook"
      title="New webhook"
      submit="Add"
      act={add}
    >
      <Field
        label="URL"
        name="url"
        type="url"
        placeholder="https://example.com/hooks/berth"
        required
      />
      <Ticks
        label="Events"
        name="events"
        options={EVENTS}
        hint="With none ticked, it gets them all."
      />
    </FormButton>
  );
  return (
    <Page
      title="Webhooks"
      about="Signed calls to your own services when a sandbox starts, pauses or ends."
      actions={actions}
    >
      <Loaded query={webhooks}>
        {(all) =>
          all.length === 0 ? (
            <div className="card">
              <Empty title="No webhooks" />
            </div>
          ) : (
            all.map((webhook) => <WebhookCard key={webhook.id} webhook={webhook} />)
          )
        }
      </Loaded>
    </Page>
  );
}

function WebhookCard({ webhook }: { webhook: Schemas["Webhook"] }): ReactNode {
  const path = { webhook: webhook.id };
  const deliveries = useList(["deliveries", webhook.id], (cursor) =>
    api.GET("/webhooks/{webhook}/deliveries", {
      params: { path, query: { cursor, limit: PAGE_ROWS } },
    }),
  );
  const actions = (
    <>
      <Chips words={webhook.events} />
      <RemoveButton
        name="this webhook"
        act={() => api.DELETE("/webhooks/{webhook}", { params: { path } })}
      >
        <Text mono>{webhook.url}</Text>
        What is still pending is dropped.
      </RemoveButton>
    </>
  );
  return (
    <Card title={webhook.url} actions={actions}>
      <Table
        list={deliveries}
        columns={COLUMNS}
        rowKey={({ id }) => id}
        empty={<Empty title="No deliveries yet" />}
      />
    </Card>
  );
}
