import type { ReactNode } from "react";
import { Link } from "react-router";

import { type Schemas, api } from "@/api/client";
import { POLLED, useRead } from "@/api/queries";
import { duration, number, plural } from "@/format";
import { TrailCard } from "@/pages/audit/TrailTable";
import { CreateSandbox } from "@/pages/sandboxes/CreateSandbox";
import { QuotaCard } from "@/pages/team/QuotaCard";
import type { Tone } from "@/ui/Badge";
import { Chart, type ChartShape } from "@/ui/Chart";
import { Card, Page } from "@/ui/Page";
import { Loaded } from "@/ui/states";

import { FirstSandbox } from "./FirstSandbox";

const ACTIVITY: ChartShape = {
  series: [
    { label: "Starts", colour: "accent" },
    { label: "Denials", colour: "bad-mark" },
  ],
  format: (count) => (Number.isInteger(count) ? number(count) : ""),
  barSeconds: 3600,
};

export function OverviewPage(): ReactNode {
  const overview = useRead(["overview"], () => api.GET("/overview"), POLLED);
  return (
    <Page title="Overview" actions={<CreateSandbox />}>
      <Loaded query={overview}>{(figures) => <Figures figures={figures} />}</Loaded>
    </Page>
  );
}

function Figures({ figures }: { figures: Schemas["Overview"] }): ReactNode {
  const { running, starting, paused, waiting_approvals: waiting, hours } = figures;
  const { start_ms_median: median, start_ms_p95: p95 } = figures;
  const total = (name: "starts" | "pool_hits" | "denials"): number =>
    hours.reduce((sum, hour) => sum + hour[name], 0);
  const [starts, denials] = [total("starts"), total("denials")];
  if (running + starting + paused + starts + denials === 0) {
    return <FirstSandbox />;
  }
  return (
    <>
      <div className="figures">
        <Figure to="/sandboxes?state=running" name="Running" value={number(running)}>
          {starting > 0 ? `${number(starting)} more starting` : "sandboxes"}
        </Figure>
        <Figure to="/sandboxes?state=paused" name="Paused" value={number(paused)}>
          sandboxes
        </Figure>
        <Figure
          to="/approvals"
          name="Waiting"
          value={number(waiting)}
          tone={waiting ? "warn" : undefined}
        >
          for approval
        </Figure>
        <Figure to="/audit?outcome=denied" name="Denials" value={number(denials)}>
          in 24 hours
        </Figure>
        <Figure
          to="/audit?kind=sandbox.create"
          name="Median start"
          value={median == null ? "–" : duration(median)}
        >
          {p95 == null ? "none in 24 hours" : `95% within ${duration(p95)}`}
        </Figure>
        <Figure
          to="/templates"
          name="Pool hits"
          value={starts ? `${number((100 * total("pool_hits")) / starts)}%` : "–"}
        >
          {`of ${plural(starts, "start")}`}
        </Figure>
      </div>
      <div className="columns">
        <Card title="The last 24 hours">
          <Chart
            label={`${plural(starts, "start")} and ${plural(denials, "denial")}, by hour`}
            shape={ACTIVITY}
            times={hours.map((hour) => hour.start)}
            values={[hours.map((hour) => hour.starts), hours.map((hour) => hour.denials)]}
          />
        </Card>
        <QuotaCard />
      </div>
      <TrailCard title="Recent denials" filter={{ outcome: "denied" }} none="Nothing was denied" />
    </>
  );
}

interface FigureProps {
  to: string;
  name: string;
  value: string;
  tone?: Tone;
  children: string;
}

function Figure({ to, name, value, tone = "plain", children }: FigureProps): ReactNode {
  return (
    <Link className={`figure card is-${tone}`} to={to}>
      <span>{name}</span>
      <b>{value}</b>
      <small>{children}</small>
    </Link>
  );
}
