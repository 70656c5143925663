import { Play, Plus } from "lucide-react";
import type { ReactNode } from "react";
import { useNavigate } from "react-router";

import { answer, api } from "@/api/client";
import { useList } from "@/api/queries";
import { useMay } from "@/session/context";
import { Choice, Field, Ticks, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { sandboxPath } from "@/ui/SandboxLink";

export const LIFETIMES: [string, string][] = [
  ["300", "5 minutes"],
  ["3600", "1 hour"],
  ["28800", "8 hours"],
  ["86400", "1 day"],
];
const ENDINGS: [string, string][] = [
  ["kill", "Kill it"],
  ["pause", "Pause it"],
];

/** With `from`, a small button for a row of templates or snapshots. */
export function CreateSandbox({ from }: { from?: string }): ReactNode {
  const may = useMay();
  const navigate = useNavigate();
  const create = async (values: Values): Promise<void> => {
    const body = {
      name: values.optional("name"),
      template: values.optional("template"),
      timeout_seconds: values.number("lifetime"),
      on_timeout: values.text("ending"),
      secrets: values.all("secrets"),
      mcp: values.all("mcp"),
      network: { allowOut: values.words("hosts") },
    };
    const { id } = await answer(api.POST("/sandboxes", { body }));
    await navigate(sandboxPath(id));
  };
  return (
    may("sandboxes") && (
      <FormButton
        look={from ? "icon" : "primary"}
        Icon={from ? Play : Plus}
        label={from ? `Create a sandbox from ${from}` : "New sandbox"}
        title="New sandbox"
        submit="Create"
        act={create}
      >
        <Fields template={from ?? "base"} />
      </FormButton>
    )
  );
}

function Fields({ template }: { template: string }): ReactNode {
  const templates = useList(["templates"], () => api.GET("/templates"));
  const secrets = useList(["secrets", "names"], () => api.GET("/secrets"));
  const servers = useList(["mcp"], () => api.GET("/mcp/servers"));
  const names = new Set([template, "base", ...(templates.data ?? []).map(({ id }) => id)]);
  return (
    <>
      <div className="pair">
        <Field label="Name" name="name" placeholder="Optional" />
        <Choice label="Template" name="template" options={[...names]} />
        <Choice label="Lifetime" name="lifetime" options={LIFETIMES} defaultValue="3600" />
        <Choice label="Then" name="ending" options={ENDINGS} />
      </div>
      <Field
        label="More hosts"
        name="hosts"
        placeholder="api.example.com"
        hint="Beside those that the policy gives every sandbox."
      />
      {!!secrets.data?.length && (
        <Ticks
          label="Secrets"
          name="secrets"
          options={secrets.data.map(({ name }) => name)}
          hint="It gets placeholders, never the values."
        />
      )}
      {servers.data && (
        <Ticks label="MCP servers" name="mcp" options={servers.data.map(({ name }) => name)} />
      )}
    </>
  );
}
