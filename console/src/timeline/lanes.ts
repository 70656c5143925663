import {
  Box,
  File,
  Globe,
  Hand,
  KeyRound,
  type LucideIcon,
  SquareTerminal,
  Wrench,
} from "lucide-react";

import type { Lane } from "./entries";

export const LANES: Record<Lane, { label: string; Icon: LucideIcon }> = {
  lifecycle: { label: "Lifecycle", Icon: Box },
  commands: { label: "Commands", Icon: SquareTerminal },
  files: { label: "Files", Icon: File },
  network: { label: "Network", Icon: Globe },
  tools: { label: "Tools", Icon: Wrench },
  secrets: { label: "Credentials", Icon: KeyRound },
  approvals: { label: "Approvals", Icon: Hand },
};
