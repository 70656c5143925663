import { type ReactNode, useEffect, useRef, useState } from "react";

import { Text } from "@/ui/Text";

import { openTerminal } from "./terminal";

export default function TerminalTab({ sandbox }: { sandbox: string }): ReactNode {
  const screen = useRef<HTMLDivElement>(null);
  const [attempt, setAttempt] = useState(0);
  const [ending, setEnding] = useState<string>();
  useEffect(
    () => (screen.current ? openTerminal(screen.current, sandbox, setEnding) : undefined),
    [sandbox, attempt],
  );
  const restart = (): void => {
    setEnding(undefined);
    setAttempt(attempt + 1);
  };
  return (
    <div className="stack">
      {ending && (
        <div className="note plain" role="status">
          <Text>{ending}</Text>
          <button onClick={restart}>New shell</button>
        </div>
      )}
      <div className="terminal-frame">
        <div ref={screen} />
      </div>
      <small>
        The shell, and all that it started, ends when you leave this sandbox's page.{" "}
        <kbd>Shift</kbd> <kbd>Esc</kbd> takes the keyboard out of the terminal.
      </small>
    </div>
  );
}
