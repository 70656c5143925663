import { type ReactNode, useEffect, useId, useRef } from "react";
import { createPortal } from "react-dom";

import { visible } from "@/format";

import { Code } from "./Code";

interface Props {
  title: string;
  onClose: () => void;
  children: ReactNode;
}

/** The browser's own modal dialog, which traps focus and closes on Escape. */
export function Dialog({ title, onClose, children }: Props): ReactNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useEffect(() => {
    const opener = document.activeElement;
    dialog.current?.showModal();
    return () => {
      if (opener instanceof HTMLElement) {
        opener.focus();
      }
    };
  }, []);
  return createPortal(
    <dialog ref={dialog} aria-labelledby={titleId} onClose={onClose}>
      <h2 id={titleId}>{visible(title)}</h2>
      {children}
    </dialog>,
    document.body,
  );
}

/** A credential that the server will not give again. */
export function ShownOnce(props: Props & { text: string }): ReactNode {
  return (
    <Dialog {...props}>
      <div className="stack">
        <p className="muted">{props.children}</p>
        <Code text={props.text} />
        <div className="row end">
          <button onClick={props.onClose}>Done</button>
        </div>
      </div>
    </Dialog>
  );
}
