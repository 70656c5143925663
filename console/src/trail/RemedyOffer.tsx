import { ShieldCheck } from "lucide-react";
import { type ReactNode, useState } from "react";
import { Link } from "react-router";

import { api } from "@/api/client";
import { useRead } from "@/api/queries";
import { sentence } from "@/format";
import { useMay } from "@/session/context";
import { Badge } from "@/ui/Badge";
import { Code } from "@/ui/Code";
import { FormButton } from "@/ui/FormButton";
import { Block, Text } from "@/ui/Text";

import { type Row, field } from "./detail";
import { type Remedy, remedyFor } from "./remedy";

/** Why something was denied, and the rule that would allow it. */
export function RemedyOffer({ row }: { row: Row }): ReactNode {
  const remedy = remedyFor(row);
  const reason = field(row, "reason");
  // What follows the semicolon is advice for the command line, which the offer replaces.
  const cause = remedy ? (reason.split("; ")[0] ?? "") : reason;
  return (
    <div className="remedy">
      <Text>{sentence(cause)}</Text>
      {remedy?.kind === "allow" && <Allow {...remedy} />}
      {remedy?.kind === "edit" && <Edit {...remedy} />}
    </div>
  );
}

function Edit({ advice, toml }: Extract<Remedy, { kind: "edit" }>): ReactNode {
  const [shown, setShown] = useState(false);
  return (
    <>
      <button aria-expanded={shown} onClick={() => setShown(!shown)}>
        <ShieldCheck />
        How to allow it
      </button>
      {shown && (
        <div className="stack">
          <span>
            <Text>{advice}</Text> in the <Link to="/policy">policy</Link>:
          </span>
          <Code text={toml} />
        </div>
      )}
    </>
  );
}

function Allow({ host, toml }: Extract<Remedy, { kind: "allow" }>): ReactNode {
  const may = useMay();
  const url = `https://${host}/`;
  const check = useRead(["check", url], () => api.POST("/policy/check", { body: { url } }), {});
  if (check.data && check.data.action !== "deny") {
    return <Badge tone="good">The policy allows it now</Badge>;
  }
  if (!may("administer")) {
    return <code>berth policy allow {host}</code>;
  }
  return (
    <FormButton
      Icon={ShieldCheck}
      label={`Allow ${host}`}
      title={`Allow ${host}?`}
      submit="Change the policy"
      act={() => api.POST("/policy/allow", { body: { host } })}
    >
      <p className="muted">
        Every sandbox of the team can then send data to this host, those that run now included. A
        rule that denies the whole host is removed.
      </p>
      <Block label="The change">{toml}</Block>
    </FormButton>
  );
}
