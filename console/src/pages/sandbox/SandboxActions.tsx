import { Camera, GitFork, OctagonX, Pause, Play } from "lucide-react";
import type { ReactNode } from "react";
import { useNavigate } from "react-router";

import { type Schemas, answer, api } from "@/api/client";
import { useMay } from "@/session/context";
import { ActionButton } from "@/ui/ActionButton";
import { Field, Tick, type Values } from "@/ui/fields";
import { FormButton } from "@/ui/FormButton";
import { sandboxPath } from "@/ui/SandboxLink";
import { toast } from "@/ui/Toasts";

const DEFAULT_LIFE_SECONDS = 300;

interface Props {
  sandbox: Schemas["Sandbox"];
  /** For a row of the list. */
  compact?: boolean;
}

export function SandboxActions({ sandbox, compact }: Props): ReactNode {
  const may = useMay();
  const navigate = useNavigate();
  if (!may("sandboxes") || sandbox.state === "ended") return null;

  const name = sandbox.name ?? sandbox.id;
  const params = { path: { sandbox: sandbox.id } };
  // The server's default of five minutes would end it sooner than its owner expects.
  const lastLife = (Date.parse(sandbox.expires_at) - Date.parse(sandbox.created_at)) / 1000;
  const life = {
    timeout_seconds: lastLife > DEFAULT_LIFE_SECONDS ? Math.floor(lastLife) : undefined,
  };
  const running = sandbox.state === "running";
  const button = (verb: string): { label: string; look?: "icon" } =>
    compact ? { label: `${verb} ${name}`, look: "icon" } : { label: verb };
  const fork = async (): Promise<void> => {
    const forks = await answer(api.POST("/sandboxes/{sandbox}/fork", { params, body: life }));
    await navigate(sandboxPath(forks.sandboxes[0]?.id ?? sandbox.id));
    toast(`This is a fork of ${name}.`);
  };
  const snapshot = async (values: Values): Promise<void> => {
    const body = { name: values.optional("name"), files_only: values.ticked("files_only") };
    const { id } = await answer(api.POST("/sandboxes/{sandbox}/snapshots", { params, body }));
    toast(`Stored the snapshot ${id}.`);
  };
  return (
    <>
      {running && (
        <ActionButton
          {...button("Pause")}
          Icon={Pause}
          act={() => api.POST("/sandboxes/{sandbox}/pause", { params, body: {} })}
        />
      )}
      {sandbox.state === "paused" && (
        <ActionButton
          {...button("Resume")}
          Icon={Play}
          act={() => api.POST("/sandboxes/{sandbox}/resume", { params, body: life })}
        />
      )}
      {running && !compact && <ActionButton label="Fork" Icon={GitFork} act={fork} />}
      {running && !compact && may("templates") && (
        <FormButton
          label="Snapshot"
          Icon={Camera}
          title={`Take a snapshot of ${name}`}
          submit="Take it"
          act={snapshot}
        >
          <Field
            label="Name"
            name="name"
            placeholder="Optional"
            hint="A name that is in use moves to the new snapshot."
          />
          <Tick label="Only its files, without memory and processes" name="files_only" />
        </FormButton>
      )}
      <FormButton
        look="danger"
        {...button("Kill")}
        Icon={OctagonX}
        title={`Kill ${name}?`}
        submit="Kill"
        destroys
        act={() => api.DELETE("/sandboxes/{sandbox}", { params })}
      >
        <p className="muted">Its processes end and its files are lost. Its timeline stays.</p>
      </FormButton>
    </>
  );
}
