import type { ReactNode } from "react";

import { visible } from "@/format";

export type Tone = "plain" | "good" | "warn" | "bad";

const WORDS: [Tone, string[]][] = [
  ["good", ["running", "ready", "approved", "allow", "delivered", "added"]],
  ["warn", ["starting", "waiting", "held", "ask", "building", "pending", "draining", "silent"]],
  ["bad", ["denied", "deny", "failed", "error", "expired", "lost", "deleted"]],
];

export function toneOf(word: string): Tone {
  return WORDS.find(([, words]) => words.includes(word))?.[0] ?? "plain";
}

/** A state or an outcome. Without a tone it takes the word's own. */
export function Badge({ children, tone }: { children: string; tone?: Tone }): ReactNode {
  return <span className={`badge ${tone ?? toneOf(children)}`}>{visible(children)}</span>;
}
