"""An IPython extension: the rich results that E2B's clients read, and a kernel fit for copying."""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from PIL import Image

# Larger tables and collections are still shown as text.
MAX_VALUES = 1_000_000


def chart_of(value: object) -> object:
    figures = sys.modules.get("matplotlib.figure")
    if figures is None or not isinstance(value, figures.Figure):
        return None
    from e2b_charts.main import chart_figure_to_dict

    return json.loads(json.dumps(chart_figure_to_dict(value), default=plain)) or None


def plain(value: Any) -> object:  # noqa: ANN401
    """Spells numpy's values and dates for JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def columns_of(value: Any) -> object:  # noqa: ANN401
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame) or value.size > MAX_VALUES:
        return None
    rows = json.loads(value.to_json(orient="values", date_format="iso", double_precision=15))
    return {str(name): [row[at] for row in rows] for at, name in enumerate(value.columns)}


def json_of(value: object) -> object:
    if not isinstance(value, dict | list) or len(value) > MAX_VALUES:
        return None
    return json.loads(json.dumps(value, allow_nan=False))


class Extractor(BaseFormatter):
    """Adds one form to a result. It has no table of types, since matplotlib clears those."""

    extract: Callable[[object], object]

    def __call__(self, value: object) -> object:
        try:
            return self.extract(value)
        except Exception:
            # The result's other forms are still worth having.
            return None


def show_saved_images() -> None:
    save = Image.Image.save

    def save_and_show(image: Image.Image, target: Any, *rest: Any, **options: Any) -> None:  # noqa: ANN401
        save(image, target, *rest, **options)
        # Showing an image saves it to memory, which must not show it again.
        if isinstance(target, str | os.PathLike):
            display(image)

    setattr(Image.Image, "save", save_and_show)  # noqa: B010


def run_through_pipes(command: str) -> int:
    """Runs a `!command`. IPython's own way, a terminal, loses a quick one's output under gVisor."""
    with subprocess.Popen(
        ["bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        for line in child.stdout or ():
            print(line, end="", flush=True)
    return child.returncode


def warm_up() -> None:
    """Loads what most cells need, so that the snapshot holds it."""
    import io

    import e2b_charts.main  # noqa: F401
    import pandas
    from matplotlib import pyplot

    figure, axes = pyplot.subplots()
    axes.plot([0, 1])
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)
    pandas.DataFrame({"a": [1]}).to_html()


def reseed() -> None:
    """Sandboxes made from one snapshot would otherwise all draw the same numbers."""
    random.seed()
    setattr(tempfile, "_name_sequence", None)  # noqa: B010
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def load_ipython_extension(shell: InteractiveShell) -> None:
    shell.colors = "nocolor"
    formatter: Any = shell.display_formatter
    for name, extract in [("chart", chart_of), ("data", columns_of), ("json", json_of)]:
        extractor = Extractor(parent=formatter)
        extractor.extract = extract
        formatter.formatters[f"application/vnd.berth.{name}+json"] = extractor
    show_saved_images()

    def system(command: str) -> None:
        shell.user_ns["_exit_code"] = run_through_pipes(shell.var_expand(command, depth=1))

    setattr(shell, "system", system)  # noqa: B010
