import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { POLLED, useRead } from "@/api/queries";
import { MIB, bytes, number } from "@/format";
import { Chart, type ChartShape } from "@/ui/Chart";
import { Card } from "@/ui/Page";
import { Empty, Loaded } from "@/ui/states";

const percent = (value: number): string => `${number(value)}%`;
const CPU: ChartShape = { series: [{ label: "Used", colour: "accent" }], format: percent };
const MEMORY: ChartShape = {
  series: [{ label: "Used", colour: "commands" }],
  format: bytes,
  binary: true,
};
const DISK: ChartShape = {
  series: [{ label: "Used", colour: "files" }],
  format: bytes,
  binary: true,
};

export function ResourcesTab({ sandbox }: { sandbox: Schemas["Sandbox"] }): ReactNode {
  const params = { path: { sandbox: sandbox.id } };
  const metrics = useRead(
    ["metrics", sandbox.id],
    () => api.GET("/sandboxes/{sandbox}/metrics", { params }),
    POLLED,
  );
  const charts = [
    { title: "CPU", shape: CPU, field: "cpu_percent", limit: 100 },
    { title: "Memory", shape: MEMORY, field: "memory_used_bytes", limit: sandbox.memory_mib * MIB },
    { title: "Disk", shape: DISK, field: "disk_used_bytes", limit: sandbox.disk_mib * MIB },
  ] as const;
  return (
    <Loaded query={metrics}>
      {({ items: samples }) =>
        samples.length < 2 ? (
          <Empty title="No samples yet">The first come within seconds.</Empty>
        ) : (
          charts.map(({ title, shape, field, limit }) => {
            const values = samples.map((sample) => sample[field]);
            const whole = shape === CPU ? "its limit" : shape.format(limit);
            const now = `${shape.format(values.at(-1) ?? 0)} of ${whole}`;
            return (
              <Card key={title} title={title} actions={<span className="muted">{now}</span>}>
                <Chart
                  label={`${title}: ${now}`}
                  shape={shape}
                  top={limit}
                  times={samples.map(({ time }) => time)}
                  values={[values]}
                />
              </Card>
            );
          })
        )
      }
    </Loaded>
  );
}
