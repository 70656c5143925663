import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { useRead } from "@/api/queries";
import { mebibytes, number } from "@/format";
import { useMay, useMe } from "@/session/context";
import { Field, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { Meter } from "@/ui/Meter";
import { Card } from "@/ui/Page";
import { Loaded } from "@/ui/states";

const LIMITS = [
  ["sandboxes", "Running sandboxes"],
  ["cpus", "CPUs"],
  ["memory_mib", "Memory in MiB"],
  ["stored_mib", "Storage in MiB"],
  ["requests_per_second", "Requests a second"],
] as const;

export function QuotaCard(): ReactNode {
  const may = useMay();
  const quota = useRead(["quota"], () => api.GET("/quota"));
  return (
    <Card
      title="Quota"
      actions={may("operate") && quota.data && <EditQuota limits={quota.data.limits} />}
    >
      <Loaded query={quota}>
        {({ limits, in_use: used }) => (
          <div className="stack padded">
            <Meter label="Sandboxes" used={used.sandboxes} limit={limits.sandboxes} />
            <Meter label="CPUs" used={used.cpus} limit={limits.cpus} />
            <Meter
              label="Memory"
              used={used.memory_mib}
              limit={limits.memory_mib}
              format={mebibytes}
            />
            <Meter
              label="Storage"
              used={used.stored_mib}
              limit={limits.stored_mib}
              format={mebibytes}
            />
            {limits.requests_per_second != null && (
              <small>At most {number(limits.requests_per_second)} requests a second.</small>
            )}
          </div>
        )}
      </Loaded>
    </Card>
  );
}

function EditQuota({ limits }: { limits: Schemas["QuotaLimits"] }): ReactNode {
  const { team } = useMe();
  const save = (values: Values): Promise<unknown> =>
    api.PUT("/quota", {
      body: Object.fromEntries(LIMITS.map(([name]) => [name, values.number(name)])),
    });
  return (
    <FormButton label="Edit" title={`The quota of ${team.name}`} submit="Save" act={save}>
      <div className="pair">
        {LIMITS.map(([name, label]) => (
          <Field
            key={name}
            name={name}
            label={label}
            type="number"
            min={0}
            placeholder="No limit"
            defaultValue={limits[name] ?? ""}
          />
        ))}
      </div>
    </FormButton>
  );
}
