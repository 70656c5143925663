import { Plus } from "lucide-react";
import type { ReactNode } from "react";

import { type Schemas, answer, api } from "@/api/client";
import { POLLED, useList } from "@/api/queries";
import { mebibytes, plural } from "@/format";
import { ActionButton } from "@/ui/ActionButton";
import { Badge } from "@/ui/Badge";
import { Tick } from "@/ui/fields";
import { Credential, FormButton, RemoveButton } from "@/ui/FormButton";
import { Meter } from "@/ui/Meter";
import { Card, Page } from "@/ui/Page";
import { Empty, Loaded } from "@/ui/states";
import { Text } from "@/ui/Text";
import { Time } from "@/ui/Time";

type Host = Schemas["Host"];

export function HostsPage(): ReactNode {
  const hosts = useList(["hosts"], () => api.GET("/hosts"), POLLED);
  const invite = async (): Promise<Credential> => {
    const { token } = await answer(api.POST("/join-tokens", { body: {} }));
    return new Credential(token, "Give this to `berth host --join-token`. It is shown only now.");
  };
  const actions = (
    <FormButton
      look="primary"
      Icon={Plus}
      label="Add a host"
      title="Add a host"
      submit="Make a token"
      act={invite}
    >
      <p className="muted">A machine that joins with the token runs every team's sandboxes.</p>
    </FormButton>
  );
  return (
    <Page title="Hosts" about="The machines that run sandboxes, for every team." actions={actions}>
      <Loaded query={hosts}>
        {(all) =>
          all.length === 0 ? (
            <Empty title="No host has joined" />
          ) : (
            <div className="tiles">
              {all.map((host) => (
                <HostCard key={host.id} host={host} />
              ))}
            </div>
          )
        }
      </Loaded>
    </Page>
  );
}

function HostCard({ host }: { host: Host }): ReactNode {
  return (
    <Card title={host.name} actions={<HostActions host={host} />}>
      <div className="stack padded">
        <div className="about">
          <Badge>{host.state}</Badge>
          {host.draining && <Badge>{host.sandboxes > 0 ? "draining" : "drained"}</Badge>}
          {host.isolation && <Text>{`${host.isolation} ${host.runtime_version}`}</Text>}
          <span>{host.pooled} pooled</span>
          {host.seen_at && (
            <span>
              Seen <Time at={host.seen_at} />
            </span>
          )}
        </div>
        <Meter label="Sandboxes" used={host.sandboxes} limit={host.max_sandboxes} />
        <Meter
          label="Memory"
          used={host.memory_claimed_mib}
          limit={host.memory_mib}
          format={mebibytes}
        />
        <small>
          <Text mono>{host.address}</Text>
        </small>
      </div>
    </Card>
  );
}

function HostActions({ host }: { host: Host }): ReactNode {
  const path = { host: host.id };
  return (
    <>
      {host.draining ? (
        <ActionButton
          label="Undrain"
          act={() => api.POST("/hosts/{host}/undrain", { params: { path } })}
        />
      ) : (
        <FormButton
          label="Drain"
          title={`Drain ${host.name}?`}
          submit="Drain"
          destroys
          act={() => api.POST("/hosts/{host}/drain", { params: { path } })}
        >
          <p className="muted">
            It takes no new sandbox, and has {plural(host.sandboxes, "sandbox", "sandboxes")} to
            move to other hosts. Their open connections are cut.
          </p>
        </FormButton>
      )}
      <RemoveButton
        name={host.name}
        act={(values) =>
          api.DELETE("/hosts/{host}", {
            params: { path, query: { force: values.ticked("force") } },
          })
        }
      >
        It needs a new token to join again.
        <Tick label="Even if sandboxes are on it, which are then lost" name="force" />
      </RemoveButton>
    </>
  );
}
