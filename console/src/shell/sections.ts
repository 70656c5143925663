/** The console's sections, for both the sidebar and the router. */

import {
  Box,
  Building2,
  Camera,
  ChartColumn,
  Gauge,
  HardDrive,
  Inbox,
  KeyRound,
  Layers,
  Lock,
  type LucideIcon,
  Plug,
  ScrollText,
  Server,
  Shield,
  Users,
  Webhook,
} from "lucide-react";
import type { ComponentType } from "react";

import { HostsPage } from "@/pages/HostsPage";
import { SecretsPage } from "@/pages/SecretsPage";
import { SnapshotsPage } from "@/pages/SnapshotsPage";
import { ApprovalsPage } from "@/pages/approvals/ApprovalsPage";
import { AuditPage } from "@/pages/audit/AuditPage";
import { McpPage } from "@/pages/mcp/McpPage";
import { OverviewPage } from "@/pages/overview/OverviewPage";
import { PolicyPage } from "@/pages/policy/PolicyPage";
import { SandboxesPage } from "@/pages/sandboxes/SandboxesPage";
import { KeysPage } from "@/pages/team/KeysPage";
import { PeoplePage } from "@/pages/team/PeoplePage";
import { TeamsPage } from "@/pages/team/TeamsPage";
import { UsagePage } from "@/pages/team/UsagePage";
import { WebhooksPage } from "@/pages/team/WebhooksPage";
import { TemplatesPage } from "@/pages/templates/TemplatesPage";
import { VolumesPage } from "@/pages/volumes/VolumesPage";
import type { Permission } from "@/session/context";

interface Section {
  path: string;
  label: string;
  Icon: LucideIcon;
  View: ComponentType;
  needs?: Permission;
}

export const SECTIONS: { heading?: string; sections: Section[] }[] = [
  {
    sections: [
      { path: "/", label: "Overview", Icon: Gauge, View: OverviewPage },
      { path: "/sandboxes", label: "Sandboxes", Icon: Box, View: SandboxesPage },
      { path: "/approvals", label: "Approvals", Icon: Inbox, View: ApprovalsPage },
    ],
  },
  {
    heading: "Govern",
    sections: [
      { path: "/policy", label: "Policy", Icon: Shield, View: PolicyPage },
      { path: "/secrets", label: "Secrets", Icon: Lock, View: SecretsPage },
      { path: "/mcp", label: "MCP servers", Icon: Plug, View: McpPage },
      { path: "/audit", label: "Audit", Icon: ScrollText, View: AuditPage },
    ],
  },
  {
    heading: "Store",
    sections: [
      { path: "/templates", label: "Templates", Icon: Layers, View: TemplatesPage },
      { path: "/snapshots", label: "Snapshots", Icon: Camera, View: SnapshotsPage },
      { path: "/volumes", label: "Volumes", Icon: HardDrive, View: VolumesPage },
    ],
  },
  {
    heading: "Team",
    sections: [
      { path: "/usage", label: "Usage", Icon: ChartColumn, View: UsagePage },
      { path: "/people", label: "People", Icon: Users, View: PeoplePage, needs: "administer" },
      { path: "/keys", label: "Keys", Icon: KeyRound, View: KeysPage, needs: "administer" },
      {
        path: "/webhooks",
        label: "Webhooks",
        Icon: Webhook,
        View: WebhooksPage,
        needs: "administer",
      },
    ],
  },
  {
    heading: "Installation",
    sections: [
      { path: "/hosts", label: "Hosts", Icon: Server, View: HostsPage, needs: "operate" },
      { path: "/teams", label: "Teams", Icon: Building2, View: TeamsPage, needs: "operate" },
    ],
  },
];
