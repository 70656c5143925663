import type { ReactNode } from "react";

import { address, api } from "@/api/client";
import { useRead } from "@/api/queries";
import logo from "@/shell/logo.svg";
import { ActionButton, Button } from "@/ui/ActionButton";
import { Actor } from "@/ui/Actor";
import { Code } from "@/ui/Code";

export function SignIn({ linkRefused }: { linkRefused: boolean }): ReactNode {
  const ways = useRead(["sign-in"], () => api.GET("/sign-in"), {});
  const here = window.location.pathname + window.location.search;
  return (
    <main className="sign-in card">
      <title>Sign in · Berth</title>
      <img src={logo} alt="" width={36} height={36} />
      <h1>Sign in to Berth</h1>
      {linkRefused && (
        <p className="note bad" role="alert">
          That link has been used or has expired. Each one works once.
        </p>
      )}
      {ways.data?.oidc && (
        <a className="button primary" href={address("/oidc/start", { return_to: here })}>
          Continue with single sign-on
        </a>
      )}
      <p className="muted">
        {ways.data?.oidc ? "Or open" : "Open"} the link that this command prints, or ask an operator
        for one.
      </p>
      <Code text="berth console" />
    </main>
  );
}

interface OfferProps {
  actor: string;
  accept: () => Promise<void>;
  decline: () => void;
}

/** For a sign-in link that is opened during a session. */
export function SwitchOffer({ actor, accept, decline }: OfferProps): ReactNode {
  return (
    <main className="sign-in card">
      <title>Sign in · Berth</title>
      <h1>Use this sign-in link?</h1>
      <p className="muted">
        You are signed in as <Actor actor={actor} />. The link may sign you in as somebody else, so
        use it only if you asked for it.
      </p>
      <div className="row end">
        <ActionButton label="Use the link" act={accept} />
        <Button label="Stay as I am" look="primary" onClick={decline} />
      </div>
    </main>
  );
}
