import type { ReactNode } from "react";

import { visible } from "@/format";

/** Text that somebody else chose. It cannot hide anything or reorder what is around it. */
export function Text({ children, mono }: { children: string; mono?: boolean }): ReactNode {
  return <bdi className={mono ? "text mono" : "text"}>{visible(children)}</bdi>;
}

/** The same, for several lines. */
export function Block({ children, label }: { children: string; label: string }): ReactNode {
  return (
    <pre className="block" role="group" aria-label={label} tabIndex={0}>
      {visible(children.replaceAll("\r\n", "\n"), "\n\t")}
    </pre>
  );
}

export function Chips({ words }: { words: string[] }): ReactNode {
  return (
    <span className="chips">
      {words.map((word) => (
        <span key={word} className="chip" title={visible(word)}>
          {visible(word)}
        </span>
      ))}
    </span>
  );
}
