import type { ReactNode } from "react";

import { type Schemas, address, api } from "@/api/client";
import { useList } from "@/api/queries";
import { clock, day, number } from "@/format";
import { Chart, type ChartShape } from "@/ui/Chart";
import { ExportButton } from "@/ui/ExportButton";
import { Segments, useParameter } from "@/ui/filters";
import { Card, Page } from "@/ui/Page";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { useClock } from "@/ui/Time";

import { QuotaCard } from "./QuotaCard";

type Usage = Schemas["Usage"];

const amount = (value: number): string => number(value, 2);
const series = [{ label: "Sandbox hours", colour: "accent" }];
const DAYS = {
  step: "day",
  count: 30,
  shape: { series, format: amount, barSeconds: 86_400 } satisfies ChartShape,
};
const HOURS = {
  step: "hour",
  count: 48,
  shape: { series, format: amount, barSeconds: 3600 } satisfies ChartShape,
};
const RANGES: [string, string][] = [
  ["", "30 days"],
  ["hours", "48 hours"],
];

export function UsagePage(): ReactNode {
  const [range] = useParameter("range");
  const { step, count, shape } = range ? HOURS : DAYS;
  const length = shape.barSeconds * 1000;
  const first = useClock((now) => (Math.floor(now / length) - count + 1) * length);
  const query = { step, since: new Date(first).toISOString() };
  const usage = useList(["usage", query], () => api.GET("/usage", { params: { query } }), {
    refetchInterval: 60_000,
  });
  // Periods without use are left out of the answer, but not of the chart.
  const starts = Array.from({ length: count }, (_, index) => first + index * length);
  const hours = new Map(usage.data?.map((one) => [Date.parse(one.start), one.sandbox_hours]));
  const columns: Column<Usage>[] = [
    {
      head: range ? "Hour" : "Day, in UTC",
      cell: ({ start }) =>
        range ? `${day(start)} ${clock(start).slice(0, 5)}` : day(start, "UTC"),
    },
    { head: "Created", kind: "number", cell: (one) => number(one.sandboxes_created) },
    { head: "Sandbox hours", kind: "number", cell: (one) => amount(one.sandbox_hours) },
    { head: "CPU hours", kind: "minor number", cell: (one) => amount(one.cpu_hours) },
    { head: "Memory GiB hours", kind: "minor number", cell: (one) => amount(one.memory_gib_hours) },
    { head: "Stored GiB hours", kind: "minor number", cell: (one) => amount(one.stored_gib_hours) },
  ];
  const actions = (
    <>
      <Segments parameter="range" label="Range" options={RANGES} />
      <ExportButton label="CSV" href={address("/usage/export", query)} file="usage.csv" />
    </>
  );
  return (
    <Page title="Usage" about="Sizes as they were asked for, over time." actions={actions}>
      <div className="columns">
        <Card title="Sandbox hours">
          <Chart
            label={`Sandbox hours by ${step}`}
            shape={shape}
            top={1}
            times={starts.map((start) => new Date(start).toISOString())}
            values={[starts.map((start) => hours.get(start) ?? 0)]}
          />
        </Card>
        <QuotaCard />
      </div>
      <div className="card">
        <Table
          list={{ ...usage, data: usage.data?.toReversed() }}
          columns={columns}
          rowKey={({ start }) => start}
          empty={<Empty title="No use in this time" />}
        />
      </div>
    </Page>
  );
}
