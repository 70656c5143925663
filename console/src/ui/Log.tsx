import { type ReactNode, useEffect, useRef } from "react";

import { clock, visible } from "@/format";

import { Empty } from "./states";

const FOLLOW_PIXELS = 40;
// eslint-disable-next-line no-control-regex -- Colours are noise here; other escapes are spelt out.
const COLOURS = /\x1b\[[\d;]*m/g;

/** Follows new lines, unless the reader has scrolled up. */
export function Log({
  lines,
}: {
  lines: { time: string; level: string; message: string }[];
}): ReactNode {
  const box = useRef<HTMLDivElement>(null);
  const following = useRef(true);
  useEffect(() => {
    if (following.current) box.current?.scrollTo(0, box.current.scrollHeight);
  }, [lines]);
  if (lines.length === 0) return <Empty title="No lines yet" />;
  return (
    <div
      ref={box}
      className="log"
      role="log"
      aria-label="Log"
      tabIndex={0}
      onScroll={({ currentTarget: { scrollHeight, scrollTop, clientHeight } }) => {
        following.current = scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS;
      }}
    >
      {lines.map(({ time, level, message }, index) => (
        <p key={index} data-level={level}>
          <time dateTime={time}>{clock(time)}</time>
          <span>{visible(message.replace(COLOURS, "").trimEnd(), "\n\t")}</span>
        </p>
      ))}
    </div>
  );
}
