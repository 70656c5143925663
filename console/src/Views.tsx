import type { ReactNode } from "react";
import { Route, Routes } from "react-router";

import { ApprovalPage } from "@/pages/approvals/ApprovalPage";
import { AuthorizedPage, RETURN_PATH } from "@/pages/mcp/Authorize";
import { McpServerPage } from "@/pages/mcp/McpServerPage";
import { SandboxPage } from "@/pages/sandbox/SandboxPage";
import { BuildPage } from "@/pages/templates/BuildPage";
import { VolumePage } from "@/pages/volumes/VolumePage";
import { useMay } from "@/session/context";
import { SECTIONS } from "@/shell/sections";
import { Shell } from "@/shell/Shell";
import { Page } from "@/ui/Page";
import { Empty } from "@/ui/states";

export function Views(): ReactNode {
  const may = useMay();
  const sections = SECTIONS.flatMap((group) => group.sections);
  return (
    <Routes>
      <Route element={<Shell />}>
        {sections.map(({ path, label, needs, View }) => (
          <Route
            key={path}
            path={path}
            element={
              may(needs) ? <View /> : <Closed title={label}>Your role does not allow this.</Closed>
            }
          />
        ))}
        <Route path="/sandboxes/:sandbox/:tab?" element={<SandboxPage />} />
        <Route path="/approvals/:approval" element={<ApprovalPage />} />
        <Route path="/mcp/servers/:server" element={<McpServerPage />} />
        <Route path={RETURN_PATH} element={<AuthorizedPage />} />
        <Route path="/templates/builds/:build" element={<BuildPage />} />
        <Route path="/volumes/:volume" element={<VolumePage />} />
        <Route path="*" element={<Closed title="Not found">No page has this address.</Closed>} />
      </Route>
    </Routes>
  );
}

function Closed({ title, children }: { title: string; children: string }): ReactNode {
  return (
    <Page title={title}>
      <Empty title={children} />
    </Page>
  );
}
