import type { ReactNode } from "react";

import { number } from "@/format";

const NEARLY_FULL = 0.85;

interface Props {
  label: string;
  used: number;
  limit: number | null | undefined;
  format?: (value: number) => string;
}

export function Meter({ label, used, limit, format = number }: Props): ReactNode {
  const share = limit == null ? 0 : used >= limit ? 1 : used / limit;
  return (
    <div className="meter">
      <span>{label}</span>
      <span>
        {format(used)}
        <span className="muted">{limit == null ? " · no limit" : ` of ${format(limit)}`}</span>
      </span>
      <div className={share >= NEARLY_FULL ? "full" : undefined}>
        <i style={{ width: `${share * 100}%` }} />
      </div>
    </div>
  );
}
