import { type ReactNode, useEffect, useRef } from "react";
import Plot from "uplot";

import { clock, day } from "@/format";
import { themeColour, useTheme } from "@/shell/theme";
import "uplot/dist/uPlot.min.css";

const HEIGHT = 170;
const DAY_SECONDS = 86_400;

/** What stays the same while the values change. Give a constant, since a new one draws anew. */
export interface ChartShape {
  /** Colours are the theme's names. */
  series: { label: string; colour: string }[];
  format: (value: number) => string;
  /** Draws bars, each this many seconds wide. */
  barSeconds?: number;
  /** Puts the grid at powers of two. */
  binary?: boolean;
}

interface Props {
  label: string;
  shape: ChartShape;
  times: string[];
  values: number[][];
  /** The least top of the scale. */
  top?: number;
}

export function Chart({ label, shape, times, values, top = 4 }: Props): ReactNode {
  const frame = useRef<HTMLDivElement>(null);
  const plot = useRef<Plot>(null);
  const theme = useTheme();
  useEffect(() => {
    const element = frame.current;
    if (!element) return;
    const drawn = new Plot(options(shape, top, element.clientWidth), undefined, element);
    const resizes = new ResizeObserver(() => {
      drawn.setSize({ width: element.clientWidth, height: HEIGHT });
    });
    resizes.observe(element);
    plot.current = drawn;
    return () => {
      resizes.disconnect();
      drawn.destroy();
    };
  }, [shape, top, theme]);
  const seconds = times.map((time) => Date.parse(time) / 1000);
  useEffect(() => plot.current?.setData([seconds, ...values]));
  return <div ref={frame} className="chart" role="img" aria-label={label} />;
}

function options(shape: ChartShape, top: number, width: number): Plot.Options {
  const { series, format, barSeconds = 0, binary } = shape;
  const daily = barSeconds >= DAY_SECONDS;
  const time = (seconds: number): string =>
    daily ? day(seconds * 1000, "UTC") : clock(seconds * 1000).slice(0, barSeconds ? 5 : 8);
  const axis = { stroke: themeColour("muted"), font: "11px Inter", ticks: { show: false } };
  const margin = barSeconds * 0.6;
  return {
    width,
    height: HEIGHT,
    tzDate: daily ? (seconds) => Plot.tzDate(new Date(seconds * 1000), "UTC") : undefined,
    padding: [10, 28, 0, 0],
    cursor: { y: false, drag: { x: false }, points: { show: !barSeconds } },
    scales: {
      x: { range: (_, first, last) => [first - margin, last + margin] },
      y: { range: (_, __, most) => [0, Math.max(most * 1.1, top)] },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: 80,
        grid: { show: false },
        values: (_, ticks) => ticks.map(time),
      },
      {
        ...axis,
        size: binary ? 62 : 44,
        grid: { stroke: themeColour("line"), width: 1 },
        incrs: binary ? Array.from({ length: 44 }, (_, power) => 2 ** power) : undefined,
        values: (_, ticks) => ticks.map((tick) => format(tick)),
      },
    ],
    series: [
      { label: "At", value: (_, at: number | null) => (at === null ? "" : time(at)) },
      ...series.map(({ label, colour }, index): Plot.Series => {
        const stroke = themeColour(colour);
        // Two series stand side by side.
        const align = series.length === 1 ? 0 : index === 0 ? -1 : 1;
        const size: [number, number] = [0.7 / series.length, 28];
        const drawing = barSeconds
          ? { width: 0, fill: stroke, paths: Plot.paths.bars?.({ size, align, radius: 0.15 }) }
          : { width: 1.5, fill: `${stroke}22` };
        const value = (_: Plot, y: number | null): string => (y === null ? "" : format(y));
        return { label, stroke, value, points: { show: false }, ...drawing };
      }),
    ],
  };
}
