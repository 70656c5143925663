import { Box, Cog, KeyRound, type LucideIcon, Plug, Ticket, User } from "lucide-react";
import type { ReactNode } from "react";

import { visible } from "@/format";

const ICONS = new Map<string, LucideIcon>([
  ["person", User],
  ["key", KeyRound],
  ["token", Ticket],
  ["sandbox", Box],
  ["mcp", Plug],
]);

/** An actor as the audit trail names one, such as `person:ada`. */
export function Actor({ actor }: { actor: string }): ReactNode {
  const [kind = "", ...rest] = actor.split(":");
  const Icon = ICONS.get(kind) ?? Cog;
  const name = ["person", "key", "mcp"].includes(kind) ? rest.join(":") : kind;
  return (
    <span className="actor" title={visible(actor)}>
      <Icon role="img" aria-label={kind} aria-hidden={false} />
      <bdi>{visible(name)}</bdi>
    </span>
  );
}
