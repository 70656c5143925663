import type { ReactNode } from "react";

import { clock, day, duration, number, visible } from "@/format";
import { useParameter } from "@/ui/filters";

import type { Entry } from "./entries";
import { LANES } from "./lanes";
import { scaleOf } from "./scale";

const DAY_MS = 86_400_000;
const TOOLTIP_CHARS = 120;
/** More would only be noise. */
const MAX_BREAKS = 30;

interface Props {
  entries: Entry[];
  /** The others are dimmed. */
  matching: Set<Entry>;
  opened?: Entry;
  onPick: (entry: Entry) => void;
}

const percent = (share: number): string => `${100 * Math.max(share, 0)}%`;

/** The whole timeline at a glance: a lane for each kind of activity, and a mark for each entry. */
export function Strip({ entries, matching, opened, onPick }: Props): ReactNode {
  const [chosen, choose] = useParameter("lane");
  const { place, breaks, first, last } = scaleOf(
    entries.flatMap(({ start, end }) => [start, end ?? start]),
  );
  const stamp = (time: number): string => (last - first > DAY_MS ? day(time) : clock(time));
  const longest = breaks.toSorted((a, b) => b.length - a.length).slice(0, MAX_BREAKS);
  const mark = (entry: Entry): ReactNode => {
    const { start, end = start, verb, subject } = entry;
    return (
      <i
        key={entry.row.seq}
        className={`is-${entry.tone}`}
        data-dimmed={!matching.has(entry)}
        data-opened={entry === opened}
        title={visible(`${clock(start)} ${verb} ${subject.slice(0, TOOLTIP_CHARS)}`)}
        style={{ left: percent(place(start)), width: percent(place(end) - place(start)) }}
        onClick={() => onPick(entry)}
      />
    );
  };
  return (
    <div className="strip card" role="group" aria-label="Kinds of activity">
      {Object.entries(LANES).map(([lane, { label, Icon }]) => {
        const inLane = entries.filter((entry) => entry.lane === lane);
        return (
          <div key={lane} className={`lane ${lane}`}>
            <button
              aria-pressed={lane === chosen}
              onClick={() => choose(lane === chosen ? "" : lane)}
            >
              <Icon />
              {label}
              <span>{number(inLane.reduce((sum, { count }) => sum + count, 0))}</span>
            </button>
            {/* A shortcut for the mouse: the list below has every entry. */}
            <div className="track" aria-hidden>
              {inLane.map(mark)}
              {longest.map((cut) => (
                <s
                  key={cut.place}
                  style={{ left: percent(cut.place) }}
                  title={`${duration(cut.length)} passed`}
                />
              ))}
            </div>
          </div>
        );
      })}
      <div className="axis">
        <span>{stamp(first)}</span>
        <span>
          {duration(last - first)}
          {breaks.length > 0 && <span className="minor">, with silences cut short</span>}
        </span>
        <span>{stamp(last)}</span>
      </div>
    </div>
  );
}
