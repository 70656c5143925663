import type { ReactNode } from "react";

import { TrailCard } from "@/pages/audit/TrailTable";
import { Page } from "@/ui/Page";
import { Empty, Loaded } from "@/ui/states";
import { More } from "@/ui/Table";

import { ApprovalCard } from "./ApprovalCard";
import { useWaiting } from "./waiting";

export function ApprovalsPage(): ReactNode {
  const waiting = useWaiting();
  return (
    <Page title="Approvals" about="Requests that wait at the gateway until a person decides.">
      <Loaded query={waiting}>
        {(approvals) =>
          approvals.length === 0 ? (
            <div className="card">
              <Empty title="Nothing is waiting">
                A request that matches an <code>ask</code> rule of the policy shows here at once.
              </Empty>
            </div>
          ) : (
            approvals.map((approval) => <ApprovalCard key={approval.id} approval={approval} />)
          )
        }
      </Loaded>
      <More more={waiting.more} />
      <TrailCard title="Recent decisions" filter={{ kind: "approval.decide" }} none="None yet" />
    </Page>
  );
}
