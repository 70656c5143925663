import type { ReactNode } from "react";

import { type Schemas, api } from "@/api/client";
import { useRead } from "@/api/queries";
import { mebibytes, moment } from "@/format";
import { LIFETIMES } from "@/pages/sandboxes/CreateSandbox";
import { labelsOf, sizeOf } from "@/pages/sandboxes/SandboxesPage";
import { useMay } from "@/session/context";
import { Choice } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { Log } from "@/ui/Log";
import { Card, Facts } from "@/ui/Page";
import { Loaded } from "@/ui/states";
import { Block, Chips, Text } from "@/ui/Text";

type Props = { sandbox: Schemas["Sandbox"] };

export function DetailsTab({ sandbox }: Props): ReactNode {
  const running = sandbox.state === "running";
  const mounts = sandbox.volumes.map(
    ({ name, path, read_only }) => `${name} at ${path}${read_only ? ", read-only" : ""}`,
  );
  const listed = (words: string[]): ReactNode => (words.length ? <Chips words={words} /> : "None");
  const facts: [string, ReactNode][] = [
    ["ID", <Text mono>{sandbox.id}</Text>],
    ["Template", <Text>{sandbox.template_name ?? sandbox.template}</Text>],
    ["Isolation", sandbox.isolation],
    ["Started from", sandbox.started_from ?? "–"],
    ["Size", `${sizeOf(sandbox)} · ${mebibytes(sandbox.disk_mib)} of disk`],
    ["Started", moment(sandbox.created_at)],
    [sandbox.end ? "Ended" : "Deadline", moment(sandbox.end?.at ?? sandbox.expires_at)],
    ["Labels", listed(labelsOf(sandbox))],
    ["Volumes", listed(mounts)],
  ];
  return (
    <>
      <div className="columns">
        <Card title="Sandbox" actions={running && <MoveDeadline sandbox={sandbox} />}>
          <div className="padded">
            <Facts facts={facts} />
          </div>
        </Card>
        {!sandbox.end && <Network sandbox={sandbox} />}
      </div>
      {running && <HostLog sandbox={sandbox} />}
    </>
  );
}

function MoveDeadline({ sandbox }: Props): ReactNode {
  const params = { path: { sandbox: sandbox.id } };
  return (
    useMay()("sandboxes") && (
      <FormButton
        label="Move the deadline"
        title="Move the deadline"
        submit="Move it"
        act={(values) =>
          api.PUT("/sandboxes/{sandbox}/timeout", {
            params,
            body: { timeout_seconds: Number(values.text("lifetime")) },
          })
        }
      >
        <Choice label="From now" name="lifetime" options={LIFETIMES} defaultValue="3600" />
      </FormButton>
    )
  );
}

function Network({ sandbox }: Props): ReactNode {
  const params = { path: { sandbox: sandbox.id } };
  const network = useRead(["network", sandbox.id], () =>
    api.GET("/sandboxes/{sandbox}/network", { params }),
  );
  return (
    <Card title="What it asked of the network">
      <div className="padded">
        <Loaded query={network}>
          {(request) =>
            Object.keys(request).length === 0 ? (
              <span className="muted">Nothing, so it has the team&apos;s default hosts.</span>
            ) : (
              <Block label="Network request">{JSON.stringify(request, null, 2)}</Block>
            )
          }
        </Loaded>
      </div>
    </Card>
  );
}

function HostLog({ sandbox }: Props): ReactNode {
  const params = { path: { sandbox: sandbox.id } };
  const log = useRead(["log", sandbox.id], () => api.GET("/sandboxes/{sandbox}/logs", { params }));
  return (
    <Card title="Log">
      <Loaded query={log}>{({ items }) => <Log lines={items} />}</Loaded>
    </Card>
  );
}
