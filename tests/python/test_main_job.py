"""The example in the README, run as a newcomer would."""

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "main_job.py"


def test_the_example_runs_a_projects_tests_and_prints_their_result() -> None:
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert "Ran 2 tests" in printed
    assert printed.endswith("OK\n")
