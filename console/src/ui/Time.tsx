import { type ReactNode, useSyncExternalStore } from "react";

import { duration, moment } from "@/format";

const TICK_MS = 1000;
const listeners = new Set<() => void>();
let now = Date.now();

setInterval(() => {
  now = Date.now();
  listeners.forEach((listener) => listener());
}, TICK_MS);

function subscribe(listener: () => void): () => void {
  listeners.add(listener);
  return () => listeners.delete(listener);
}

/** Renders again only when what is read from the clock has changed. */
export function useClock<T extends string | number>(read: (now: number) => T): T {
  return useSyncExternalStore(subscribe, () => read(now));
}

/** Such as "3 min ago" or "in 20 s". */
export function Time({ at }: { at: string }): ReactNode {
  const text = useClock((present) => {
    const seconds = Math.round((Date.parse(at) - present) / 1000);
    const length = duration(Math.abs(seconds) * 1000);
    return Math.abs(seconds) < 3 ? "now" : seconds < 0 ? `${length} ago` : `in ${length}`;
  });
  return (
    <time dateTime={at} title={moment(at)}>
      {text}
    </time>
  );
}
