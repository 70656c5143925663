import { useQuery } from "@tanstack/react-query";
import type { ReactNode } from "react";
import { useParams } from "react-router";

import { type Schemas, answer, api } from "@/api/client";
import { queryClient } from "@/api/queries";
import { Badge } from "@/ui/Badge";
import { Log } from "@/ui/Log";
import { Page } from "@/ui/Page";
import { Failure, Loaded } from "@/ui/states";
import { Chips } from "@/ui/Text";
import { Time } from "@/ui/Time";

const POLL_MS = 700;

/** `done` once it has finished and no line is left to read. */
type Followed = Schemas["Build"] & { done: boolean };

export function BuildPage(): ReactNode {
  const { build: id = "" } = useParams();
  const queryKey = ["build", id];
  const followed = useQuery({
    queryKey,
    queryFn: async (): Promise<Followed> => {
      const known = queryClient.getQueryData<Followed>(queryKey)?.log ?? [];
      const params = { path: { build: id }, query: { skip: known.length } };
      const build = await answer(api.GET("/builds/{build}", { params }));
      const done = ["ready", "error"].includes(build.status) && build.log.length === 0;
      return { ...build, log: [...known, ...build.log], done };
    },
    refetchInterval: ({ state }) => (state.data?.done === false ? POLL_MS : false),
  });
  return (
    <Loaded query={followed}>
      {({ name, status, tags, created_at, error, log }) => (
        <Page
          title={`Build of ${name}`}
          badge={<Badge>{status}</Badge>}
          about={
            <>
              <Chips words={tags} />
              <span>
                Started <Time at={created_at} />
              </span>
            </>
          }
        >
          {error && <Failure error={new Error(error)} />}
          <div className="card">
            <Log lines={log} />
          </div>
        </Page>
      )}
    </Loaded>
  );
}
