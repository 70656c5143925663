import { useQuery } from "@tanstack/react-query";
import { type ReactNode, useRef, useState } from "react";

import { type Schemas, actAs, answer, api, hasCode } from "@/api/client";
import { SESSION_KEY, queryClient } from "@/api/queries";
import { Loaded } from "@/ui/states";

import { MeContext } from "./context";
import { SignIn } from "./SignIn";

interface Props {
  /** From a sign-in link. */
  code: string | null;
  children: ReactNode;
}

export function SessionGate({ code, children }: Props): ReactNode {
  const unspent = useRef(code);
  const [linkRefused, setLinkRefused] = useState(false);
  const session = useQuery({
    queryKey: SESSION_KEY,
    queryFn: async () => {
      if (unspent.current) {
        const body = { code: unspent.current };
        setLinkRefused(!(await unlessRefused(answer(api.POST("/session", { body })))));
        unspent.current = null;
      }
      const current = await unlessRefused(answer(api.GET("/session")));
      actAs(current);
      if (identity(current) !== identity(queryClient.getQueryData(SESSION_KEY))) {
        // One team's data must not show under another's name.
        queryClient.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== SESSION_KEY[0] });
      }
      return current;
    },
  });
  return (
    <Loaded query={session}>
      {(current) =>
        current ? (
          <MeContext key={identity(current)} value={current.me}>
            {children}
          </MeContext>
        ) : (
          <SignIn linkRefused={linkRefused} />
        )
      }
    </Loaded>
  );
}

async function unlessRefused(
  call: Promise<Schemas["Session"]>,
): Promise<Schemas["Session"] | null> {
  try {
    return await call;
  } catch (error) {
    if (hasCode(error, "unauthenticated")) {
      return null;
    }
    throw error;
  }
}

function identity(session: Schemas["Session"] | null | undefined): string {
  return session ? `${session.me.actor} ${session.me.team.id}` : "";
}
