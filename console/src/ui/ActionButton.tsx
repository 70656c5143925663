import type { LucideIcon } from "lucide-react";
import type { ReactNode } from "react";

import { useAction } from "@/api/queries";
import { visible } from "@/format";

import { toastError } from "./Toasts";

export interface ButtonProps {
  label: string;
  Icon?: LucideIcon;
  /** With `icon`, the label is only a tooltip. */
  look?: "primary" | "danger" | "quiet" | "icon";
  disabled?: boolean;
}

export function Button(props: ButtonProps & { onClick: () => void }): ReactNode {
  const { label, Icon, look, disabled, onClick } = props;
  const tooltip = look === "icon" ? visible(label) : undefined;
  return (
    <button
      type="button"
      className={look === "icon" ? "quiet icon" : look}
      aria-label={tooltip}
      title={tooltip}
      disabled={disabled}
      onClick={onClick}
    >
      {Icon && <Icon />}
      {!tooltip && visible(label)}
    </button>
  );
}

/** Acts at once, so it is for what destroys nothing. */
export function ActionButton(props: ButtonProps & { act: () => Promise<unknown> }): ReactNode {
  const { mutate, isPending } = useAction(props.act, toastError);
  return <Button {...props} disabled={isPending || props.disabled} onClick={() => mutate()} />;
}
