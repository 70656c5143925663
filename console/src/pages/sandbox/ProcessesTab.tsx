import { OctagonX } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { LIVE, POLLED, useList } from "@/api/queries";
import { commandLine } from "@/format";
import { Choice } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { Empty } from "@/ui/states";
import { type Column, Table } from "@/ui/Table";
import { Block, Text } from "@/ui/Text";

const SHOWN_CHARS = 1000;
const SIGNALS: [string, string][] = [
  ["15", "SIGTERM: ask it to end"],
  ["2", "SIGINT: interrupt it"],
  ["9", "SIGKILL: end it and all that it started"],
];

export function ProcessesTab({
  sandbox: { id: sandbox },
}: {
  sandbox: Schemas["Sandbox"];
}): ReactNode {
  const processes = useList(
    ["processes", sandbox],
    () => api.GET("/sandboxes/{sandbox}/processes", { params: { path: { sandbox } } }),
    { ...LIVE, ...POLLED },
  );
  const line = (argv: string[]): string => commandLine(argv).slice(0, SHOWN_CHARS);
  const columns: Column<Schemas["Process"]>[] = [
    { head: "PID", cell: ({ pid }) => <span className="mono">{pid}</span> },
    { head: "Command", kind: "wide", cell: ({ argv }) => <Text mono>{line(argv)}</Text> },
    {
      head: "Actions",
      kind: "actions",
      cell: ({ pid, argv }) => (
        <FormButton
          look="icon"
          Icon={OctagonX}
          label={`Stop process ${pid}`}
          title={`Stop process ${pid}?`}
          submit="Send"
          destroys
          act={(values) =>
            api.POST("/sandboxes/{sandbox}/processes/{pid}/signal", {
              params: { path: { sandbox, pid } },
              body: { signal: Number(values.text("signal")) },
            })
          }
        >
          <Block label="Command">{line(argv)}</Block>
          <Choice label="Signal" name="signal" options={SIGNALS} />
        </FormButton>
      ),
    },
  ];
  const empty = (
    <Empty title="No command is running">These are the commands started through Berth.</Empty>
  );
  return (
    <div className="card">
      <Table list={processes} columns={columns} rowKey={({ pid }) => pid} empty={empty} />
    </div>
  );
}
