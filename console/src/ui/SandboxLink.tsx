import type { ReactNode } from "react";
import { Link } from "react-router";

import { api } from "@/api/client";
import { useRead } from "@/api/queries";
import { visible } from "@/format";

export function sandboxPath(id: string): string {
  return `/sandboxes/${encodeURIComponent(id)}`;
}

/** To a sandbox's timeline, and with `seq` to one row of it. */
export function SandboxLink({ id, seq }: { id: string; seq?: number }): ReactNode {
  return (
    <Link className="mono" title={id} to={sandboxPath(id) + (seq ? `?row=${seq}` : "")}>
      {id.slice(0, 8)}
    </Link>
  );
}

/** Costs a request, so it is not for long lists. */
export function SandboxName({ id }: { id: string }): ReactNode {
  const params = { path: { sandbox: id }, query: { include_ended: true } };
  const found = useRead(["sandbox", id], () => api.GET("/sandboxes/{sandbox}", { params }), {});
  const name = found.data?.name;
  return name ? <Link to={sandboxPath(id)}>{visible(name)}</Link> : <SandboxLink id={id} />;
}
