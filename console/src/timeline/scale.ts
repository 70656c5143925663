/** Where a time lies along the strip. Agents work in bursts, so long silences are shortened. */

/** A silence is drawn no longer than this, or than this many times the usual one. */
const SILENCE_MS = 2000;
const USUAL_SILENCES = 8;

export interface Scale {
  /** From 0 to 1, for one of the times that it was made from. */
  place: (time: number) => number;
  /** The silences that were shortened. */
  breaks: { place: number; length: number }[];
  first: number;
  last: number;
}

export function scaleOf(unordered: number[]): Scale {
  const times = [...new Set(unordered)].sort((a, b) => a - b);
  const silences = times.map((time, index) => time - (times[index - 1] ?? time));
  const usual = silences.toSorted((a, b) => a - b)[Math.floor((silences.length - 1) / 2)] ?? 0;
  const longest = Math.max(SILENCE_MS, usual * USUAL_SILENCES);
  const total = silences.reduce((sum, length) => sum + Math.min(length, longest), 0) || 1;
  const places = new Map<number, number>();
  const breaks: Scale["breaks"] = [];
  let drawn = 0;
  silences.forEach((length, index) => {
    if (length > longest) breaks.push({ place: (drawn + longest / 2) / total, length });
    drawn += Math.min(length, longest);
    places.set(times[index] ?? 0, drawn / total);
  });
  return {
    place: (time) => places.get(time) ?? 0,
    breaks,
    first: times[0] ?? 0,
    last: times.at(-1) ?? 0,
  };
}
