import { ArrowDownUp } from "lucide-react";
import { Fragment, type ReactNode, useMemo } from "react";

import { address } from "@/api/client";
import { day, duration } from "@/format";
import type { Row } from "@/trail/detail";
import { Button } from "@/ui/ActionButton";
import { ExportButton } from "@/ui/ExportButton";
import { SearchBox, Segments, useParameter } from "@/ui/filters";
import { Empty, Loaded } from "@/ui/states";
import { More } from "@/ui/Table";

import { type Entry, entriesOf, needsAttention } from "./entries";
import { EntryItem } from "./EntryItem";
import { Strip } from "./Strip";
import { useTrail } from "./useTrail";

/** A silence this long gets a line of its own. */
const GAP_MS = 60_000;

export function Timeline({ sandbox }: { sandbox: string }): ReactNode {
  const trail = useTrail(sandbox);
  return (
    <Loaded query={trail}>
      {(rows) =>
        rows.length === 0 ? (
          <Empty title="Nothing is recorded of this sandbox" />
        ) : (
          <Entries sandbox={sandbox} rows={rows} more={trail.more} />
        )
      }
    </Loaded>
  );
}

function Entries(props: { sandbox: string; rows: Row[]; more?: () => void }): ReactNode {
  const { sandbox, rows, more } = props;
  const [search] = useParameter("search");
  const [lane] = useParameter("lane");
  const [show] = useParameter("show");
  const [order, setOrder] = useParameter("order");
  const [seq, setSeq] = useParameter("row");
  const entries = useMemo(() => entriesOf(rows), [rows]);
  const matching = entries.filter(
    (entry) =>
      (!lane || entry.lane === lane) &&
      (!show || needsAttention(entry)) &&
      (!search || mentions(entry, search)),
  );
  const oldestFirst = order === "oldest";
  const shown = oldestFirst ? matching : matching.toReversed();
  const opened = entries.find((entry) => entry.rows.some((row) => String(row.seq) === seq));
  const toggle = (entry: Entry): void => setSeq(entry === opened ? "" : String(entry.row.seq));
  const earlier = <More more={more} label="Show earlier" />;
  const problems = entries.filter(needsAttention).length;
  return (
    <>
      <Strip entries={entries} matching={new Set(matching)} opened={opened} onPick={toggle} />
      <div className="toolbar">
        <SearchBox label="Search the timeline" />
        <Segments
          parameter="show"
          label="Show"
          options={[
            ["", "Everything"],
            ["attention", `Needs attention · ${problems}`],
          ]}
        />
        <span className="spacer" />
        <Button
          look="quiet"
          Icon={ArrowDownUp}
          label={oldestFirst ? "Oldest first" : "Newest first"}
          onClick={() => setOrder(oldestFirst ? "" : "oldest")}
        />
        <ExportButton
          look="quiet"
          label="Export"
          href={address("/audit/export", { sandbox })}
          file={`${sandbox}.jsonl`}
        />
      </div>
      <div className="card">
        {oldestFirst && earlier}
        {shown.length === 0 && <Empty title="Nothing matches" />}
        <ol className="timeline" aria-label="Timeline">
          {shown.map((entry, index) => (
            <Fragment key={entry.row.seq}>
              <Gap before={shown[index - 1]} after={entry} />
              <EntryItem entry={entry} open={entry === opened} onToggle={() => toggle(entry)} />
            </Fragment>
          ))}
        </ol>
        {!oldestFirst && earlier}
      </div>
    </>
  );
}

function mentions({ verb, subject, status, rows }: Entry, search: string): boolean {
  const words = [verb, subject, status, ...rows.flatMap((row) => [row.actor, row.kind])];
  return words.join(" ").toLowerCase().includes(search.toLowerCase());
}

function Gap({ before, after }: { before?: Entry; after: Entry }): ReactNode {
  const newDay = day(before?.start ?? Date.now()) !== day(after.start);
  const length = before ? after.start - before.start : 0;
  if (!newDay && Math.abs(length) < GAP_MS) return null;
  const distance = `${duration(Math.abs(length))} ${length > 0 ? "later" : "earlier"}`;
  return <li className="gap">{newDay ? day(after.start) : distance}</li>;
}
