import { useQuery } from "@tanstack/react-query";
import { type ReactNode, useRef, useState } from "react";

import { type Schemas, actAs, answer, api, hasCode } from "@/api/client";
import { SESSION_KEY, queryClient } from "@/api/queries";
import { Loaded } from "@/ui/states";
import { toast } from "@/ui/Toasts";

import { MeContext } from "./context";
import { SignIn, SwitchOffer } from "./SignIn";

type Session = Schemas["Session"];

interface Props {
  /** From a sign-in link. */
  code: string | null;
  children: ReactNode;
}

export function SessionGate({ code, children }: Props): ReactNode {
  const unspent = useRef(code);
  const [offered, setOffered] = useState(false);
  const [linkRefused, setLinkRefused] = useState(false);
  const dropLink = (): void => {
    unspent.current = null;
    setOffered(false);
  };
  const spendLink = async (): Promise<Session | null> => {
    const body = { code: unspent.current ?? "" };
    const started = await unlessRefused(answer(api.POST("/session", { body })));
    dropLink();
    setLinkRefused(!started);
    if (started) {
      toast(`Signed in as ${started.me.actor}, in the team ${started.me.team.name}.`);
    }
    return started;
  };
  const session = useQuery({
    queryKey: SESSION_KEY,
    queryFn: async () => {
      let current = await unlessRefused(answer(api.GET("/session")));
      if (unspent.current && current) {
        // Any site can send a browser to a link of its own, and then read what is stored there.
        setOffered(true);
      } else if (unspent.current) {
        current = await spendLink();
      }
      adopt(current);
      return current;
    },
  });
  const replaceSession = async (): Promise<void> => {
    if (!(await spendLink())) throw new Error("that link has been used or has expired");
    await session.refetch();
  };
  return (
    <Loaded query={session}>
      {(current) =>
        !current ? (
          <SignIn linkRefused={linkRefused} />
        ) : offered ? (
          <SwitchOffer actor={current.me.actor} accept={replaceSession} decline={dropLink} />
        ) : (
          <MeContext key={identity(current)} value={current.me}>
            {children}
          </MeContext>
        )
      }
    </Loaded>
  );
}

async function unlessRefused(call: Promise<Session>): Promise<Session | null> {
  try {
    return await call;
  } catch (error) {
    if (hasCode(error, "unauthenticated")) return null;
    throw error;
  }
}

function adopt(session: Session | null): void {
  actAs(session);
  if (identity(session) !== identity(queryClient.getQueryData(SESSION_KEY))) {
    // One team's data must not show under another's name.
    queryClient.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== SESSION_KEY[0] });
  }
}

function identity(session: Session | null | undefined): string {
  return session ? `${session.me.actor} ${session.me.team.id}` : "";
}
