/** How a server is described wherever it is shown. */

import type { ReactNode } from "react";

import type { Schemas } from "@/api/client";
import { commandLine } from "@/format";
import { Chips } from "@/ui/Text";

export type Server = Schemas["McpServer"];

const TARGET_CHARS = 120;

export function placeOf({ stdio }: Server): string {
  if (!stdio) return "Remote";
  return stdio.in_caller ? "In its caller" : "In its own sandbox";
}

/** The start of its command or URL. */
export function targetOf({ stdio, remote }: Server): string {
  const target = remote?.url ?? commandLine(stdio?.command ?? []);
  return target.length > TARGET_CHARS ? `${target.slice(0, TARGET_CHARS)}…` : target;
}

export function Credentials({ server }: { server: Server }): ReactNode {
  const headers = Object.values(server.remote?.headers ?? {}).join(" ");
  const inHeaders = [...headers.matchAll(/\$\{e2b\.secrets\.(.*?)\}/g)].map(([, name]) => name);
  const names = [
    ...(server.stdio?.secrets ?? []),
    ...inHeaders,
    server.authorized_by && `OAuth of ${server.authorized_by.replace("person:", "")}`,
  ];
  const words = [...new Set(names)].filter((name): name is string => !!name);
  return words.length ? <Chips words={words} /> : <span className="muted">None</span>;
}
