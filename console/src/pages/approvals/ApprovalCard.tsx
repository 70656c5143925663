import { type ReactNode, useEffect, useRef, useState } from "react";

import { type Schemas, api } from "@/api/client";
import { useAction, useRead } from "@/api/queries";
import { useMay } from "@/session/context";
import { Button } from "@/ui/ActionButton";
import { Actor } from "@/ui/Actor";
import { Badge } from "@/ui/Badge";
import { Tick } from "@/ui/fields";
import { SandboxName } from "@/ui/SandboxLink";
import { Loaded } from "@/ui/states";
import { Block, Text } from "@/ui/Text";
import { Time } from "@/ui/Time";
import { toastError } from "@/ui/Toasts";

type Approval = Schemas["Approval"];

/** Requests come and go by themselves, so one that has just moved under a finger takes no click. */
const SETTLE_MS = 600;
const WATCH_MS = 50;

export function ApprovalById({ id }: { id: string }): ReactNode {
  const params = { path: { approval: id } };
  const approval = useRead(["approval", id], () => api.GET("/approvals/{approval}", { params }));
  return <Loaded query={approval}>{(found) => <ApprovalCard approval={found} />}</Loaded>;
}

/** A held request as it will be sent. Nothing is reformatted. */
export function ApprovalCard({ approval }: { approval: Approval }): ReactNode {
  const { tool, method, url, headers, body_start: body, state, decided_by: decider } = approval;
  const waiting = state === "waiting";
  return (
    <article className="approval card">
      <div className="request">
        <b className="chip">{tool ? "Tool" : method}</b>
        <Text mono>{tool ? `${tool.name} of ${tool.server}` : url}</Text>
      </div>
      <div className="about">
        <Badge>{state}</Badge>
        {waiting && (
          <span>
            Expires <Time at={approval.expires_at} />
          </span>
        )}
        {decider && <Actor actor={decider} />}
        <span>
          From <SandboxName id={approval.sandbox} />
        </span>
        <span>
          Started by <Actor actor={approval.started_by} />
        </span>
        <span>
          Rule <Text mono>{approval.rule}</Text>
        </span>
      </div>
      {!tool && <Block label="Headers">{headers.map((pair) => pair.join(": ")).join("\n")}</Block>}
      {body && <Block label={tool ? "Arguments" : "Body"}>{body}</Block>}
      {approval.body_continues && (
        <p className="note warn">The body goes on beyond this. The rest is sent unseen.</p>
      )}
      {waiting && <Decision id={approval.id} />}
    </article>
  );
}

function Decision({ id }: { id: string }): ReactNode {
  const may = useMay();
  const [always, setAlways] = useState(false);
  const bar = useRef<HTMLDivElement>(null);
  const settled = useSettled(bar);
  const params = { path: { approval: id } };
  const body = { scope: always ? "sandbox" : "once" };
  const decide = useAction(
    (approves: boolean) =>
      approves
        ? api.POST("/approvals/{approval}/approve", { params, body })
        : api.POST("/approvals/{approval}/deny", { params }),
    toastError,
  );
  if (!may("approve")) {
    return <p className="muted">Deciding takes an approver or an administrator.</p>;
  }
  const busy = decide.isPending || decide.isSuccess;
  return (
    <div ref={bar} className="decision">
      <Tick
        label="Also approve whatever else this rule holds for this sandbox"
        checked={always}
        onChange={(event) => setAlways(event.target.checked)}
      />
      <Button label="Deny" look="danger" disabled={busy} onClick={() => decide.mutate(false)} />
      <Button
        label="Approve"
        look="primary"
        disabled={busy || !settled}
        onClick={() => decide.mutate(true)}
      />
    </div>
  );
}

/** Whether an element has kept its place in the page for a moment. */
function useSettled(element: { current: HTMLElement | null }): boolean {
  const [settled, setSettled] = useState(false);
  useEffect(() => {
    let place: number | undefined;
    let since = performance.now();
    const watch = setInterval(() => {
      if (element.current?.offsetTop !== place) {
        place = element.current?.offsetTop;
        since = performance.now();
      }
      setSettled(performance.now() - since >= SETTLE_MS);
    }, WATCH_MS);
    return () => clearInterval(watch);
  }, [element]);
  return settled;
}
