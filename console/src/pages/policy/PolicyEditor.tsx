import { type ReactNode, useEffect, useState } from "react";

import type { Schemas } from "@/api/client";
import { useAction } from "@/api/queries";
import { Button } from "@/ui/ActionButton";
import { Card } from "@/ui/Page";
import { Failure } from "@/ui/states";
import { toast } from "@/ui/Toasts";

import { TomlEditor } from "./TomlEditor";

interface Props {
  policy: Schemas["Policy"];
  /** Absent for whoever may only read. */
  apply?: (text: string) => Promise<unknown>;
}

export function PolicyEditor({ policy, apply }: Props): ReactNode {
  const [draft, setDraft] = useState<{ text: string; basedOn: number }>();
  const text = draft?.text ?? policy.text;
  const changed = text !== policy.text;
  const save = useAction(async () => {
    await apply?.(text);
    toast("The policy is in force.");
  });
  // The draft shows until the server's text has caught up with it.
  if (draft && !changed) setDraft(undefined);
  useEffect(() => {
    const warn = (event: Event): void => (changed ? event.preventDefault() : undefined);
    window.addEventListener("beforeunload", warn);
    return () => window.removeEventListener("beforeunload", warn);
  }, [changed]);
  const discard = (): void => {
    setDraft(undefined);
    save.reset();
  };
  const faultyLine = /\bline (\d+)/.exec(save.error?.message ?? "")?.[1];
  const actions = apply && (
    <>
      {changed && <Button look="quiet" label="Discard" onClick={discard} />}
      <Button
        look="primary"
        label="Apply"
        disabled={!changed || save.isPending}
        onClick={() => save.mutate()}
      />
    </>
  );
  return (
    <Card
      title={policy.version === 0 ? "The built-in policy" : `Version ${policy.version}`}
      actions={actions}
    >
      {save.error && <Failure error={save.error} />}
      {draft && draft.basedOn !== policy.version && (
        <p className="note warn" role="alert">
          The policy has changed since you began to edit. Applying this undoes that change.
        </p>
      )}
      <TomlEditor
        label="Policy"
        text={text}
        faultyLine={Number(faultyLine)}
        onChange={
          apply && ((edited) => setDraft({ basedOn: policy.version, ...draft, text: edited }))
        }
      />
    </Card>
  );
}
