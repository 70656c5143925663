/** Live updates. Whatever happens is audited, so one long poll of the trail serves every view. */

import { useEffect, useState } from "react";

import { answer, api } from "./client";
import { queryClient } from "./queries";

const WAIT_SECONDS = 25;
/** However busy the team, views are read no more often than this. */
const REST_MS = 1000;
const RETRY_MS = 3000;

/** Says whether the server answers. */
export function useLiveUpdates(): boolean {
  const [connected, setConnected] = useState(true);
  useEffect(() => {
    let following = new AbortController();
    // A browser has six connections to a server, and hidden tabs must not hold them.
    const restart = (): void => {
      following.abort();
      following = new AbortController();
      if (!document.hidden) {
        void follow(following.signal, setConnected);
      }
    };
    restart();
    document.addEventListener("visibilitychange", restart);
    return () => {
      document.removeEventListener("visibilitychange", restart);
      following.abort();
    };
  }, []);
  return connected;
}

async function follow(signal: AbortSignal, report: (connected: boolean) => void): Promise<void> {
  let seen: number | undefined;
  while (!signal.aborted) {
    try {
      const query = { newest_first: true, limit: 1 };
      const newest = await answer(api.GET("/audit", { params: { query }, signal }));
      const cursor = newest.items[0]?.seq ?? 0;
      report(true);
      if (cursor !== seen) {
        seen = cursor;
        const predicate = (query: { meta?: object }): boolean => "live" in (query.meta ?? {});
        await queryClient.invalidateQueries({ predicate });
        await sleep(REST_MS);
      }
      const next = { cursor, limit: 1, wait_seconds: WAIT_SECONDS };
      await api.GET("/audit", { params: { query: next }, signal });
    } catch (error) {
      if (error instanceof DOMException && error.name === "AbortError") {
        return;
      }
      report(false);
      await sleep(RETRY_MS);
    }
  }
}

function sleep(milliseconds: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
