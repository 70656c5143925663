import { Download } from "lucide-react";
import type { ReactNode } from "react";

import { answer, api } from "@/api/client";
import { useMe } from "@/session/context";

import { ActionButton, type ButtonProps } from "./ActionButton";

/** A download cannot name its team as other calls do, so this checks the session's first. */
export function ExportButton(props: ButtonProps & { href: string; file: string }): ReactNode {
  const { team } = useMe();
  const save = async (): Promise<void> => {
    const { me } = await answer(api.GET("/session"));
    if (me.team.id !== team.id) {
      throw new Error(`another tab has moved to the team ${me.team.name}, so nothing was exported`);
    }
    Object.assign(document.createElement("a"), { href: props.href, download: props.file }).click();
  };
  return <ActionButton {...props} Icon={Download} act={save} />;
}
