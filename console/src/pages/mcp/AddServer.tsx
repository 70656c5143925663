import { Plus } from "lucide-react";
import { type ReactNode, useState } from "react";
import { useNavigate } from "react-router";

import { type Schemas, answer, api } from "@/api/client";
import { useList } from "@/api/queries";
import { Choice, Field, Ticks, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";

const KINDS: [string, string][] = [
  ["stdio", "A command"],
  ["remote", "A URL"],
];

export function AddServer(): ReactNode {
  const navigate = useNavigate();
  const add = async (values: Values): Promise<void> => {
    const how =
      values.text("kind") === "remote" ? { remote: remote(values) } : { stdio: program(values) };
    const body = { name: values.text("name"), ...how };
    const { name } = await answer(api.POST("/mcp/servers", { body }));
    await navigate(`/mcp/servers/${name}`);
  };
  return (
    <FormButton
      look="primary"
      Icon={Plus}
      label="New server"
      title="New MCP server"
      submit="Add"
      act={add}
    >
      <Fields />
    </FormButton>
  );
}

function program(values: Values): Schemas["McpProgram"] {
  const line = values.text("command");
  // What needs no shell is kept as words, which the command allowlist can read.
  const isPlain = /^[\w@%+:,./ -]+$/.test(line);
  return {
    command: isPlain ? line.split(/ +/) : ["bash", "-c", line],
    template: values.text("template"),
    allow_out: values.words("hosts"),
    secrets: values.all("secrets"),
  };
}

function remote(values: Values): Schemas["McpRemote"] {
  const secret = values.optional("bearer");
  const headers = secret ? { Authorization: `Bearer \${e2b.secrets.${secret}}` } : undefined;
  return { url: values.text("url"), headers };
}

function Fields(): ReactNode {
  const [kind, setKind] = useState("stdio");
  const templates = useList(["templates"], () => api.GET("/templates"));
  const secrets = useList(["secrets", "names"], () => api.GET("/secrets"));
  const templateNames = new Set(["base", ...(templates.data ?? []).map(({ id }) => id)]);
  const secretNames = (secrets.data ?? []).map(({ name }) => name);
  return (
    <>
      <div className="pair">
        <Field label="Name" name="name" placeholder="files" required />
        <Choice
          label="It is"
          name="kind"
          options={KINDS}
          value={kind}
          onChange={(event) => setKind(event.target.value)}
        />
      </div>
      {kind === "remote" ? (
        <div key="remote" className="stack">
          <Field label="URL" name="url" placeholder="https://mcp.example.com/mcp" required />
          <Choice
            label="Bearer token"
            name="bearer"
            options={[["", "None, or OAuth later"], ...secretNames]}
            hint="A secret. No sandbox ever sees it."
          />
        </div>
      ) : (
        <div key="stdio" className="stack">
          <Field
            label="Command"
            name="command"
            placeholder="npx -y @modelcontextprotocol/server-filesystem /home/user"
            required
            hint="It runs in a sandbox of its own, one for each sandbox that calls it."
          />
          <Choice label="Template" name="template" options={[...templateNames]} />
          <Field
            label="Hosts"
            name="hosts"
            defaultValue="@registries"
            hint="All that it may reach. npx needs @registries."
          />
          {secretNames.length > 0 && (
            <Ticks
              label="Secrets"
              name="secrets"
              options={secretNames}
              hint="It gets placeholders, never the values."
            />
          )}
        </div>
      )}
    </>
  );
}
