import { type ReactNode, useEffect, useRef } from "react";
import { Link } from "react-router";

import { clock, duration, moment, plural, visible } from "@/format";
import { ApprovalById } from "@/pages/approvals/ApprovalCard";
import { field } from "@/trail/detail";
import { RemedyOffer } from "@/trail/RemedyOffer";
import { RowFacts } from "@/trail/RowFacts";
import { Actor } from "@/ui/Actor";
import { Badge } from "@/ui/Badge";

import type { Entry } from "./entries";
import { LANES } from "./lanes";

const SHOWN_ROWS = 20;
const SUBJECT_CHARS = 400;

interface Props {
  entry: Entry;
  open: boolean;
  onToggle: () => void;
}

export function EntryItem({ entry, open, onToggle }: Props): ReactNode {
  const { row, lane, tone, status, start, end, count } = entry;
  const { Icon } = LANES[lane];
  const item = useRef<HTMLLIElement>(null);
  useEffect(() => {
    if (open) item.current?.scrollIntoView({ block: "nearest" });
  }, [open]);
  // Who decided matters more than that the sandbox asked.
  const { actor } = lane === "approvals" ? (entry.closedBy ?? row) : row;
  return (
    <li ref={item} className={`entry ${lane} is-${tone}`}>
      <button className="line" aria-expanded={open} onClick={onToggle}>
        <time dateTime={row.time} title={moment(start)}>
          {clock(start)}
        </time>
        <span className="node">
          <Icon />
        </span>
        <span className="what">
          <b>{visible(entry.verb)}</b>{" "}
          <bdi className={entry.prose ? "muted" : "mono"}>
            {visible(entry.subject.slice(0, SUBJECT_CHARS))}
          </bdi>
        </span>
        <span className="result">
          {count > 1 && <span className="muted">×{count}</span>}
          {end !== undefined && <span className="muted">{duration(Math.max(end - start, 0))}</span>}
          {status && <Badge tone={tone}>{status}</Badge>}
        </span>
        <span className="who">{!actor.startsWith("sandbox:") && <Actor actor={actor} />}</span>
      </button>
      <div className="below">
        {tone === "bad" && !entry.prose && field(row, "reason") && <RemedyOffer row={row} />}
        {status === "waiting" && <ApprovalById id={field(row, "approval")} />}
        {open && <Records entry={entry} />}
      </div>
    </li>
  );
}

function Records({ entry }: { entry: Entry }): ReactNode {
  const { row, rows } = entry;
  const approval = field(row, "approval");
  return (
    <div className="records">
      {rows.slice(0, SHOWN_ROWS).map((each) => (
        <RowFacts key={each.seq} row={each} />
      ))}
      {rows.length > SHOWN_ROWS && (
        <Link to={`/audit?sandbox=${row.sandbox ?? ""}`}>
          {plural(rows.length - SHOWN_ROWS, "more row")} in the audit trail
        </Link>
      )}
      {approval && <Link to={`/approvals/${encodeURIComponent(approval)}`}>Show the request</Link>}
    </div>
  );
}
