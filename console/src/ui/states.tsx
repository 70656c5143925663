/** What a view shows while it loads, when it is empty, and when it has failed. */

import type { ReactNode } from "react";

import { sentence } from "@/format";

import { Text } from "./Text";

interface Props<T> {
  query: { data: T | undefined; error: Error | null; refetch: () => unknown };
  children: (data: T) => ReactNode;
}

/** After a failure, what was read before stays in view below the error. */
export function Loaded<T>({ query, children }: Props<T>): ReactNode {
  const { data, error, refetch } = query;
  return (
    <>
      {error && <Failure error={error} retry={refetch} />}
      {data === undefined ? !error && <Loading /> : children(data)}
    </>
  );
}

export function Loading(): ReactNode {
  return (
    <div className="loading" role="status" aria-label="Loading">
      <i />
      <i />
      <i />
    </div>
  );
}

export function Failure({ error, retry }: { error: Error; retry?: () => unknown }): ReactNode {
  return (
    <div className="note bad" role="alert">
      <Text>{sentence(error.message)}</Text>
      {retry && <button onClick={() => void retry()}>Try again</button>}
    </div>
  );
}

export function Empty({ title, children }: { title: string; children?: ReactNode }): ReactNode {
  return (
    <div className="empty">
      <strong>{title}</strong>
      {children && <div>{children}</div>}
    </div>
  );
}
