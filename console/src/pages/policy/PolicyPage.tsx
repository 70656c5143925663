import type { ReactNode } from "react";

import { api } from "@/api/client";
import { useRead } from "@/api/queries";
import { TrailCard } from "@/pages/audit/TrailTable";
import { useMay } from "@/session/context";
import { Segments, useParameter } from "@/ui/filters";
import { Page } from "@/ui/Page";
import { Loaded } from "@/ui/states";

import { Checker } from "./Checker";
import { PolicyEditor } from "./PolicyEditor";

const LEVELS: [string, string][] = [
  ["", "Team"],
  ["organisation", "Organisation"],
];

export function PolicyPage(): ReactNode {
  const may = useMay();
  const [level] = useParameter("level");
  const [route, right] = level
    ? (["/organisation/policy", "operate"] as const)
    : (["/policy", "administer"] as const);
  const policy = useRead(["policy", route], () => api.GET(route));
  return (
    <Page
      title="Policy"
      about={
        level
          ? "The bounds within which every team writes its own."
          : "What sandboxes may reach and do. A change reaches those that run."
      }
      actions={<Segments parameter="level" label="Whose policy" options={LEVELS} />}
    >
      <div className="columns">
        <div>
          <Loaded query={policy}>
            {(current) => (
              <PolicyEditor
                key={route}
                policy={current}
                apply={may(right) ? (text) => api.PUT(route, { body: { text } }) : undefined}
              />
            )}
          </Loaded>
        </div>
        <Checker />
      </div>
      <TrailCard title="History" filter={{ kind: "policy.apply" }} none="It has never changed" />
    </Page>
  );
}
