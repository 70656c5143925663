import { Link2, ShieldAlert, ShieldCheck } from "lucide-react";
import type { ReactNode } from "react";

import { api } from "@/api/client";
import { ON_DEMAND, useRead } from "@/api/queries";
import { clock, number } from "@/format";
import { Button } from "@/ui/ActionButton";
import { Failure } from "@/ui/states";
import { Text } from "@/ui/Text";

/** Verifying reads the whole trail, so it waits to be asked. */
export function Chain(): ReactNode {
  const check = useRead(["verify"], () => api.POST("/audit/verify"), {
    ...ON_DEMAND,
    enabled: false,
  });
  const { data: found, error, isFetching } = check;
  const verify = (): void => void check.refetch();
  if (error) return <Failure error={error} retry={verify} />;
  const [tone, Icon] = !found
    ? ["plain", Link2]
    : found.intact
      ? ["good", ShieldCheck]
      : ["bad", ShieldAlert];
  return (
    <div className={`note ${tone}`} role="status">
      <Icon />
      <div>
        {!found &&
          "Verify the chain to find any row that was changed, removed or cut from the end."}
        {found && (
          <>
            <b>The chain is {found.intact ? "intact" : "broken"}.</b> At{" "}
            {clock(check.dataUpdatedAt)} it held rows {number(found.pruned_through + 1)} to{" "}
            {number(found.last_seq)}, under a signed checkpoint up to{" "}
            {number(found.checkpointed_through)}.
          </>
        )}
        {found?.faults.map((fault) => (
          <p key={fault}>
            <Text>{fault}</Text>
          </p>
        ))}
      </div>
      <Button label={isFetching ? "Verifying…" : "Verify"} disabled={isFetching} onClick={verify} />
    </div>
  );
}
