/** OAuth with a remote server: this tab goes there, and hands in the code when it comes back. */

import { LogIn } from "lucide-react";
import type { ReactNode } from "react";
import { Navigate, useLocation } from "react-router";

import { type Call, answer, api } from "@/api/client";
import { ON_DEMAND, useRead } from "@/api/queries";
import { BASE } from "@/session/location";
import { Field, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { Page } from "@/ui/Page";
import { Loaded } from "@/ui/states";

import type { Server } from "./server";

export const RETURN_PATH = "/mcp/authorized";
const STORED = "berth.mcp-authorization";

interface Begun {
  server: string;
  attempt: string;
}

export function Authorize({ server }: { server: Server }): ReactNode {
  const returnTo = window.location.origin + BASE + RETURN_PATH;
  const begin = async (values: Values): Promise<void> => {
    const params = { path: { server: server.name } };
    const body = {
      redirect_uri: returnTo,
      scope: values.optional("scope"),
      client_id: values.optional("client"),
      client_secret: values.optional("secret"),
    };
    const { url, attempt } = await answer(
      api.POST("/mcp/servers/{server}/authorization", { params, body }),
    );
    const begun: Begun = { server: server.name, attempt };
    sessionStorage.setItem(STORED, JSON.stringify(begun));
    window.location.assign(url);
  };
  return (
    <FormButton
      Icon={LogIn}
      label={server.authorized_by ? "Authorize again" : "Authorize"}
      title={`Authorize ${server.name}`}
      submit="Continue"
      act={begin}
    >
      <p className="muted">
        Every sandbox of the team that is given this server will act there as you, within the
        policy. None of them sees a token.
      </p>
      <Field label="Scopes" name="scope" placeholder="What the server asks for" />
      <Field
        label="Client ID"
        name="client"
        placeholder="Optional"
        hint={`For a server that registers no client by itself. The redirect URI is ${returnTo}`}
      />
      <Field label="Client secret" name="secret" type="password" autoComplete="new-password" />
    </FormButton>
  );
}

export function AuthorizedPage(): ReactNode {
  const { search } = useLocation();
  const finished = useRead(["mcp-authorized"], () => finish(search), ON_DEMAND);
  return (
    <Page title="Authorizing">
      <Loaded query={finished}>
        {({ name }) => <Navigate to={`/mcp/servers/${name}`} replace />}
      </Loaded>
    </Page>
  );
}

function finish(query: string): Call<Server> {
  const stored = sessionStorage.getItem(STORED);
  if (!stored) throw new Error("this tab began no authorization");
  const { server, attempt } = JSON.parse(stored) as Begun;
  const request = { params: { path: { server } }, body: { attempt, query } };
  return api.PUT("/mcp/servers/{server}/authorization", request);
}
