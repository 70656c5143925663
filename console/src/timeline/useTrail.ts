/** A sandbox's audit rows. After the first read, only newer ones are fetched. */

import { useQuery } from "@tanstack/react-query";

import { answer, api } from "@/api/client";
import { LIVE, type Listing, queryClient } from "@/api/queries";
import type { Row } from "@/trail/detail";
import { toastError } from "@/ui/Toasts";

const PAGE_ROWS = 500;
/** A page that is left open drops its oldest rows beyond these, and offers them again. */
const KEPT_ROWS = 2000;

interface Trail {
  /** In the trail's order. */
  rows: Row[];
  hasEarlier: boolean;
}

export function useTrail(sandbox: string): Listing<Row> {
  const queryKey = ["timeline", sandbox];
  const known = (): Trail | undefined => queryClient.getQueryData(queryKey);
  const { data, error, refetch } = useQuery({
    queryKey,
    queryFn: async () => {
      const newer = await rowsAfter(sandbox, known()?.rows.at(-1)?.seq);
      const trail = known();
      return newer && trail ? extend(trail, newer) : pageBefore(sandbox);
    },
    ...LIVE,
  });
  const readEarlier = async (): Promise<void> => {
    const first = known()?.rows[0]?.seq;
    const earlier = await pageBefore(sandbox, first);
    const rows = known()?.rows;
    if (rows && rows[0]?.seq === first) {
      queryClient.setQueryData(queryKey, { ...earlier, rows: [...earlier.rows, ...rows] });
    }
  };
  const more = data?.hasEarlier ? () => void readEarlier().catch(toastError) : undefined;
  return { data: data?.rows, error, refetch, more };
}

async function pageBefore(sandbox: string, cursor?: number): Promise<Trail> {
  const query = { sandbox, cursor, newest_first: true, limit: PAGE_ROWS };
  const page = await answer(api.GET("/audit", { params: { query } }));
  return { rows: page.items.reverse(), hasEarlier: !!page.next_cursor };
}

/** Null if there is nothing to continue from, or too much to catch up with. */
async function rowsAfter(sandbox: string, cursor: number | undefined): Promise<Row[] | null> {
  if (cursor === undefined) return null;
  const query = { sandbox, cursor, limit: PAGE_ROWS };
  const page = await answer(api.GET("/audit", { params: { query } }));
  return page.next_cursor ? null : page.items;
}

function extend(trail: Trail, newer: Row[]): Trail {
  const last = trail.rows.at(-1)?.seq ?? 0;
  const rows = [...trail.rows, ...newer.filter((row) => row.seq > last)];
  const kept = rows.slice(-Math.max(KEPT_ROWS, trail.rows.length));
  return { rows: kept, hasEarlier: trail.hasEarlier || kept.length < rows.length };
}
