import type RFB from "@novnc/novnc";
import { type KeyboardEvent, type ReactNode, useEffect, useRef, useState } from "react";

import type { Schemas } from "@/api/client";
import { Failure } from "@/ui/states";

import { openScreen, shareScreen } from "./screen";

const EDITOR_PORT = 49998;

export default function DesktopTab({ sandbox }: { sandbox: Schemas["Sandbox"] }): ReactNode {
  const [attempt, setAttempt] = useState(0);
  return (
    <div className="stack">
      <Screen key={attempt} sandbox={sandbox.id} retry={() => setAttempt(attempt + 1)} />
      <small>
        For VS Code, run{" "}
        <code>
          berth forward {sandbox.name ?? sandbox.id} {EDITOR_PORT}
        </code>{" "}
        and open the address that it prints.
      </small>
    </div>
  );
}

function Screen({ sandbox, retry }: { sandbox: string; retry: () => void }): ReactNode {
  const frame = useRef<HTMLDivElement>(null);
  const toggle = useRef<HTMLButtonElement>(null);
  const screen = useRef<RFB>(null);
  const [state, setState] = useState<"starting" | "watching" | "controlling" | Error>("starting");

  useEffect(() => {
    const closed = new AbortController();
    const { signal } = closed;
    const connect = (password: string): void => {
      if (signal.aborted || !frame.current) return;
      const lost = new Error("the connection to the desktop was lost");
      screen.current = openScreen(frame.current, sandbox, password);
      screen.current.addEventListener("connect", () => setState("watching"), { signal });
      screen.current.addEventListener("disconnect", () => setState(lost), { signal });
    };
    shareScreen(sandbox).then(connect).catch(setState);
    return () => {
      closed.abort();
      screen.current?.disconnect();
    };
  }, [sandbox]);

  const control = (wanted: boolean): void => {
    if (!screen.current) return;
    screen.current.viewOnly = !wanted;
    (wanted ? screen : toggle).current?.focus({ preventScroll: true });
    setState(wanted ? "controlling" : "watching");
  };
  const inControl = state === "controlling";
  const leaveOnShiftEscape = (event: KeyboardEvent): void => {
    if (inControl && event.shiftKey && event.key === "Escape") {
      event.preventDefault();
      event.stopPropagation();
      control(false);
    }
  };

  if (state instanceof Error) {
    return <Failure error={state} retry={retry} />;
  }
  return (
    <>
      <div className="note plain">
        <span role="status">
          {state === "starting" && "Starting the desktop…"}
          {state === "watching" && "You are watching. Your mouse and keyboard do not reach it."}
          {inControl && (
            <>
              You have the mouse and keyboard. <kbd>Shift</kbd> <kbd>Esc</kbd> gives them back.
            </>
          )}
        </span>
        <button ref={toggle} disabled={state === "starting"} onClick={() => control(!inControl)}>
          {inControl ? "Stop controlling" : "Take over"}
        </button>
      </div>
      <div
        ref={frame}
        className={inControl ? "desktop-frame controlled" : "desktop-frame"}
        role="application"
        aria-label="The sandbox's screen"
        onKeyDownCapture={leaveOnShiftEscape}
      />
    </>
  );
}
