import { createContext, use } from "react";

import type { Schemas } from "@/api/client";

export type Permission =
  "read" | "sandboxes" | "templates" | "volumes" | "secrets" | "approve" | "administer" | "operate";

export const MeContext = createContext<Schemas["Me"] | null>(null);

export function useMe(): Schemas["Me"] {
  const me = use(MeContext);
  if (!me) {
    throw new Error("a view was shown outside the session");
  }
  return me;
}

/** Only hides what the server would refuse. */
export function useMay(): (permission?: Permission) => boolean {
  const { permissions } = useMe();
  return (permission = "read") => permissions.includes(permission);
}
