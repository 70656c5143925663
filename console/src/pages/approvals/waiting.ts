import { type Schemas, api } from "@/api/client";
import { type Listing, useList } from "@/api/queries";

export function useWaiting(): Listing<Schemas["Approval"]> {
  return useList(["approvals"], (cursor) =>
    api.GET("/approvals", { params: { query: { cursor, limit: 25 } } }),
  );
}

/** Such as "3" or "25+", and empty if none waits. */
export function useWaitingCount(): string {
  const { data = [], more } = useWaiting();
  return data.length === 0 ? "" : `${data.length}${more ? "+" : ""}`;
}
