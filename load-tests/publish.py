"""Rewrites the tables in docs/performance.md, and its chart, from the JSON of `make bench`.

Usage: publish.py BENCH.json...

A benchmark in a later file replaces that of an earlier one, so a part can be measured again.
"""

import json
import re
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

Json = dict[str, Any]

DOCS = Path(__file__).resolve().parent.parent / "docs"
FORMAT_VERSION = 1
RELATIONS = {"at_most": "at most", "under": "under", "at_least": "at least"}

WIDTH, ROW_HEIGHT, TOP = 920, 24, 56
BARS_LEFT, TARGET_WIDTH, LONGEST_BAR = 470, 170, 2.0
MET, MISSED, INK = "#2b7a78", "#c0432b", "#222"


@dataclass
class Goal:
    """A figure that has a target."""

    label: str
    figure: Json

    @property
    def share(self) -> float:
        """How much of what the target allows is used. Over 1 is a miss."""
        [(relation, bound)] = self.figure["target"].items()
        value = self.figure["value"] or 0
        used, allowed = (bound, value) if relation == "at_least" else (value, bound)
        if allowed == 0:
            return LONGEST_BAR if used else 0
        return float(min(max(used / allowed, 0), LONGEST_BAR))


def number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def amount(value: float | None, unit: str) -> str:
    if unit == "x":
        return f"{number(value)}\N{MULTIPLICATION SIGN}"
    return number(value) + ("" if unit.startswith("%") else " ") + unit


def target(figure: Json) -> str:
    [(relation, bound)] = figure["target"].items()
    return f"{RELATIONS[relation]} {amount(bound, figure['unit'])}"


def row(benchmark: str, figure: Json) -> str:
    name = re.sub(r"^(bash -l -c 'echo hi'|/bin/true)", r"`\1`", figure["name"])
    name = name.replace("|", r"\|")
    value = figure.get("skipped") or amount(figure["value"], figure["unit"])
    histogram = figure.get("histogram")
    tail = f"{amount(histogram['p99_ms'], 'ms')} of {histogram['count']}" if histogram else ""
    verdict = ""
    if figure["target"]:
        verdict = f"{target(figure)}: {'met' if figure['met'] else '**missed**'}"
    return f"| {benchmark} | {name} | {value} | {tail} | {verdict} |"


def tables(run: Json, benchmarks: list[Json]) -> str:
    memory_gib = int(run["memory"].split()[0]) / (1 << 20)
    build = "a release build" if run["optimised"] else "an **unoptimised** build"
    driver = f" under `{run['isolation']}`" if run["isolation"] else ""
    lines = [
        f"Measured with {build}{driver}, on {run['cpus']} cores of an "
        f"{run['cpu']} with {memory_gib:.0f} GiB and Linux {run['kernel']}.",
        "",
        "| Benchmark | Figure | Value (of times, the median) | p99 | Target |",
        "|---|---|---|---|---|",
    ]
    for benchmark in benchmarks:
        name = f"`{benchmark['name']}`"
        if benchmark["error"]:
            lines.append(f"| {name} | It did not finish | | | |")
        for place, figure in enumerate(benchmark["figures"]):
            lines.append(row("" if place else name, figure))
    return "\n".join(lines)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(goals: list[Goal]) -> str:
    height = TOP + ROW_HEIGHT * len(goals) + 12
    line = BARS_LEFT + TARGET_WIDTH
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(12, 22, "Each figure as a share of what its target allows. Shorter is better."),
        text(line, TOP - 12, "target", "middle"),
    ]
    for place, goal in enumerate(goals):
        top, width = TOP + place * ROW_HEIGHT, max(goal.share * TARGET_WIDTH, 1)
        colour = MET if goal.figure["met"] else MISSED
        value = amount(goal.figure["value"], goal.figure["unit"])
        parts += [
            text(BARS_LEFT - 8, top + 13, goal.label, "end"),
            f'<rect x="{BARS_LEFT}" y="{top}" width="{width:.0f}" height="17" fill="{colour}"/>',
            text(max(BARS_LEFT + width, line) + 8, top + 13, value),
        ]
    parts.append(f'<path d="M{line} {TOP - 6}V{height - 12}" stroke="{INK}"/>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    runs = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    if not runs or any(run.get("version") != FORMAT_VERSION or run["api_url"] for run in runs):
        sys.exit("publish.py takes the JSON files that `make bench` wrote, without --api-url")
    by_name = {each["name"]: each for run in runs for each in run["benchmarks"]}
    benchmarks = list(by_name.values())
    goals = [
        Goal(f"{benchmark['name']}: {figure['name']}", figure)
        for benchmark in benchmarks
        for figure in benchmark["figures"]
        if figure["target"]
    ]
    # Only benchmarks that look at a machine learn which driver ran it.
    described = next((run for run in runs if run["isolation"]), runs[0])
    page = DOCS / "performance.md"
    begin, end = "<!-- figures: load-tests/publish.py writes these -->", "<!-- end of figures -->"
    before, rest = page.read_text().split(begin)
    after = rest.split(end)[1]
    page.write_text(f"{before}{begin}\n{tables(described, benchmarks)}\n{end}{after}")
    (DOCS / "performance.svg").write_text(chart(goals))
    print(f"wrote {page} and its chart, with {len(goals)} targets")


main()
