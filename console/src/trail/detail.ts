/** Reading an audit row's detail, of which nothing is certain. */

import type { Schemas } from "@/api/client";

export type Row = Schemas["AuditRow"];

export function detailOf(row: Row): Record<string, unknown> {
  const detail: unknown = row.detail;
  return typeof detail === "object" && detail !== null ? { ...detail } : {};
}

export function asText(value: unknown): string {
  return value == null ? "" : typeof value === "string" ? value : JSON.stringify(value);
}

/** Empty if the row has no such field. */
export function field(row: Row, name: string): string {
  return asText(detailOf(row)[name]);
}

export function argvOf(row: Row): string[] {
  const { program, args } = detailOf(row);
  return [program, args ?? []].flat().map(asText);
}

/** The host, with its port unless that is the web's. */
export function endpointOf(row: Row): string {
  const port = field(row, "port");
  return field(row, "host") + (["", "80", "443"].includes(port) ? "" : `:${port}`);
}
