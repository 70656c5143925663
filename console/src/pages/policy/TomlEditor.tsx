import type { ReactNode } from "react";

/** A comment, a string or a table's heading. */
const TOKENS = /(#.*|"(?:[^"\\]|\\.)*"|^\s*\[+[\w.]+\]+)/;

interface Props {
  label: string;
  text: string;
  faultyLine: number;
  onChange?: (text: string) => void;
}

/** A plain text area, whose letters are drawn in colour behind it. */
export function TomlEditor({ label, text, faultyLine, onChange }: Props): ReactNode {
  return (
    <div className="editor">
      <div aria-hidden>
        {text.split(/\r?\n/).map((line, index) => (
          <p key={index} className={index + 1 === faultyLine ? "faulty" : undefined}>
            {line.split(TOKENS).map((part, place) => (
              <span key={place} data-token={place % 2 === 1 ? part.trim().charAt(0) : undefined}>
                {part}
              </span>
            ))}
          </p>
        ))}
      </div>
      <textarea
        aria-label={label}
        value={text}
        readOnly={!onChange}
        spellCheck={false}
        autoCapitalize="none"
        onChange={(event) => onChange?.(event.target.value)}
      />
    </div>
  );
}
