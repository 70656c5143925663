import { type ReactNode, Suspense, lazy, useState } from "react";
import { Link, useParams } from "react-router";

import { type Schemas, api, hasCode } from "@/api/client";
import { useRead } from "@/api/queries";
import { sandboxDisk } from "@/pages/files/disks";
import { FileBrowser } from "@/pages/files/FileBrowser";
import { sizeOf } from "@/pages/sandboxes/SandboxesPage";
import { useMay } from "@/session/context";
import { Timeline } from "@/timeline/Timeline";
import { Actor } from "@/ui/Actor";
import { Badge } from "@/ui/Badge";
import { Page } from "@/ui/Page";
import { sandboxPath } from "@/ui/SandboxLink";
import { Empty, Loaded, Loading } from "@/ui/states";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

import { ChangesTab } from "./ChangesTab";
import { DetailsTab } from "./DetailsTab";
import { PortsTab } from "./PortsTab";
import { ProcessesTab } from "./ProcessesTab";
import { ResourcesTab } from "./ResourcesTab";
import { SandboxActions } from "./SandboxActions";

type Sandbox = Schemas["Sandbox"];

const DesktopTab = lazy(() => import("./DesktopTab"));
const TerminalTab = lazy(() => import("./TerminalTab"));

interface Tab {
  label: string;
  View: (props: { sandbox: Sandbox }) => ReactNode;
  /** `entry` is the right to act inside, and a sandbox that runs. */
  needs?: "running" | "entry";
  /** For a view that only some sandboxes have. */
  suits?: (sandbox: Sandbox) => boolean;
}

const TABS: Record<string, Tab> = {
  timeline: { label: "Timeline", View: ({ sandbox }) => <Timeline sandbox={sandbox.id} /> },
  // `Tabs` draws it, so that the shell lives on while another tab shows.
  terminal: { label: "Terminal", View: () => null, needs: "entry" },
  desktop: {
    label: "Desktop",
    View: ({ sandbox }) => (
      <Suspense fallback={<Loading />}>
        <DesktopTab sandbox={sandbox} />
      </Suspense>
    ),
    needs: "entry",
    suits: ({ template_name: name }) => name?.includes("desktop") ?? false,
  },
  files: {
    label: "Files",
    View: ({ sandbox }) => <FileBrowser disk={sandboxDisk(sandbox.id)} />,
    needs: "entry",
  },
  changes: {
    label: "Changes",
    View: ChangesTab,
    needs: "entry",
    suits: ({ metadata }) => "berth.agent" in metadata,
  },
  processes: { label: "Processes", View: ProcessesTab, needs: "entry" },
  ports: { label: "Ports", View: PortsTab, needs: "entry" },
  resources: { label: "Resources", View: ResourcesTab, needs: "running" },
  details: { label: "Details", View: DetailsTab },
};

export function SandboxPage(): ReactNode {
  const { sandbox: id = "", tab = "timeline" } = useParams();
  const params = { path: { sandbox: id }, query: { include_ended: true } };
  const found = useRead(["sandbox", id], () => api.GET("/sandboxes/{sandbox}", { params }));
  if (hasCode(found.error, "not_found")) {
    return (
      <Page title={id} about="This team has no such sandbox now. The trail keeps what it did.">
        <Timeline sandbox={id} />
      </Page>
    );
  }
  return (
    <Loaded query={found}>
      {(sandbox) => (
        <Page
          key={sandbox.id}
          title={sandbox.name ?? sandbox.id}
          badge={<Badge>{sandbox.state}</Badge>}
          about={<About sandbox={sandbox} />}
          actions={<SandboxActions sandbox={sandbox} />}
        >
          <Tabs sandbox={sandbox} base={sandboxPath(id)} chosen={tab} />
        </Page>
      )}
    </Loaded>
  );
}

function About({ sandbox }: { sandbox: Sandbox }): ReactNode {
  const { end, state } = sandbox;
  return (
    <>
      {sandbox.name && <span className="mono">{sandbox.id}</span>}
      <Text>{sandbox.template_name ?? sandbox.template}</Text>
      <span>{sandbox.isolation}</span>
      <span>{sizeOf(sandbox)}</span>
      <Actor actor={sandbox.created_by} />
      {state === "running" && (
        <span>
          Ends <Time at={sandbox.expires_at} />
        </span>
      )}
      {end && (
        <span>
          Ended <Time at={end.at} />: <Text>{end.reason}</Text>
        </span>
      )}
    </>
  );
}

function Tabs(props: { sandbox: Sandbox; base: string; chosen: string }): ReactNode {
  const { sandbox, base, chosen } = props;
  const mayEnter = useMay()("sandboxes");
  const running = sandbox.state === "running";
  const offered = Object.entries(TABS).filter(
    ([, { needs, suits }]) => (needs !== "entry" || mayEnter) && (suits?.(sandbox) ?? true),
  );
  const tab = offered.find(([name]) => name === chosen)?.[1];
  const [hasTerminal, setHasTerminal] = useState(false);
  const wantsTerminal = running && mayEnter && (hasTerminal || chosen === "terminal");
  if (wantsTerminal !== hasTerminal) {
    setHasTerminal(wantsTerminal);
  }
  return (
    <>
      <nav className="tabs" aria-label="Views of the sandbox">
        {offered.map(([name, { label }]) => (
          <Link
            key={name}
            to={`${base}/${name}`}
            aria-current={name === chosen ? "page" : undefined}
          >
            {label}
          </Link>
        ))}
      </nav>
      {!tab ? (
        <Empty title="There is no such view, or your role does not allow it" />
      ) : tab.needs && !running ? (
        <Empty title={`This needs a running sandbox, and it is ${sandbox.state}`} />
      ) : (
        <tab.View sandbox={sandbox} />
      )}
      {hasTerminal && (
        <div hidden={chosen !== "terminal"}>
          <Suspense fallback={<Loading />}>
            <TerminalTab sandbox={sandbox.id} />
          </Suspense>
        </div>
      )}
    </>
  );
}
