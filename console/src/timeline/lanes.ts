import { Box, File, Globe, Hand, KeyRound, type LucideIcon, SquareTerminal } from "lucide-react";

import type { Lane } from "./entries";

export const LANES: Record<Lane, { label: string; Icon: LucideIcon }> = {
  lifecycle: { label: "Lifecycle", Icon: Box },
  commands: { label: "Commands", Icon: SquareTerminal },
  files: { label: "Files", Icon: File },
  network: { label: "Network", Icon: Globe },
  secrets: { label: "Credentials", Icon: KeyRound },
  approvals: { label: "Approvals", Icon: Hand },
};
