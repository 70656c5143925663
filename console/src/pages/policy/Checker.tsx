import { type ReactNode, useState } from "react";

import { type Schemas, api } from "@/api/client";
import { useRead } from "@/api/queries";
import { Badge } from "@/ui/Badge";
import { Choice, Field, Values } from "@/ui/fields";
import { Card } from "@/ui/Page";
import { Loaded } from "@/ui/states";
import { Text } from "@/ui/Text";

const METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"];

export function Checker(): ReactNode {
  const [question, setQuestion] = useState<Schemas["CheckPolicy"]>();
  return (
    <Card title="Check a request">
      <form
        className="stack padded"
        onSubmit={(event) => {
          event.preventDefault();
          const values = new Values(event.currentTarget);
          setQuestion({
            url: values.text("url"),
            method: values.text("method"),
            sandbox: values.optional("sandbox"),
          });
        }}
      >
        <Field label="URL" name="url" placeholder="https://api.example.com/deploy" required />
        <div className="pair">
          <Choice label="Method" name="method" options={METHODS} />
          <Field label="Sandbox" name="sandbox" placeholder="Optional" />
        </div>
        <div className="row">
          <button>Check</button>
          <small>Against the policy in force. Nothing is sent.</small>
        </div>
        <div role="status">{question && <Verdict body={question} />}</div>
      </form>
    </Card>
  );
}

function Verdict({ body }: { body: Schemas["CheckPolicy"] }): ReactNode {
  const decision = useRead(["check", body], () => api.POST("/policy/check", { body }), {});
  return (
    <Loaded query={decision}>
      {({ action, reason }) => (
        <p className="verdict">
          <Badge>{action}</Badge> <Text>{reason}</Text>
        </p>
      )}
    </Loaded>
  );
}
