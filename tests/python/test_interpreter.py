"""E2B's code interpreter SDK, on the template that Berth builds for it."""

import os
from collections.abc import Iterator

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from e2b_code_interpreter.charts import BarChart

from support import BUILD_SECONDS, once_built

DRAW = "import random, numpy; f'{random.random()} {numpy.random.rand()}'"

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("BERTH_TEST_TEMPLATES"),
        reason="builds code-interpreter-v1, which takes minutes; run `make test-templates`",
    ),
    pytest.mark.timeout(BUILD_SECONDS),
]


@pytest.fixture(scope="module")
def interpreter() -> Iterator[Sandbox]:
    with once_built(lambda: Sandbox.create(envs={"WHO": "the sandbox"}, timeout=900)) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.environ['WHO'])"),
        ("js", "console.log(process.env.WHO)"),
        ("ts", "console.log(process.env.WHO as string)"),
        ("bash", 'echo "$WHO"'),
    ],
)
def test_a_cells_variables_last_for_that_cell(
    interpreter: Sandbox, language: str, code: str
) -> None:
    for envs, expected in [({"WHO": "it's $(me)"}, "it's $(me)\n"), (None, "the sandbox\n")]:
        execution = interpreter.run_code(code, language=language, envs=envs)
        assert execution.logs.stdout == [expected]


def test_a_quick_shell_commands_output_is_kept(interpreter: Sandbox) -> None:
    execution = interpreter.run_code("word = 'here'\n!echo {word} $(pwd)")
    assert "".join(execution.logs.stdout) == "here /home/user\n"


def test_no_result_of_javascript_is_lost(interpreter: Sandbox) -> None:
    answers = [interpreter.run_code(f"{n} + 1", language="js").text for n in range(100)]
    assert answers == [str(n + 1) for n in range(100)]


def test_tables_and_charts_come_with_their_data(interpreter: Sandbox) -> None:
    code = """
import pandas
table = pandas.DataFrame({"fruit": ["fig", "plum"], "sold": [3, None]})
table.plot.bar(x="fruit", title="Sales")
table
"""
    results = interpreter.run_code(code).results
    assert [result.data for result in results if result.data] == [
        {"fruit": ["fig", "plum"], "sold": [3, None]}
    ]
    [figure] = [result for result in results if result.png]
    assert isinstance(figure.chart, BarChart)
    assert figure.chart.title == "Sales"


def test_state_outlasts_a_pause_and_an_abandoned_cell(interpreter: Sandbox) -> None:
    interpreter.run_code("kept = 7")
    with pytest.raises(TimeoutException):
        interpreter.run_code("import time; time.sleep(300)", timeout=2)
    interpreter.pause()
    interpreter.connect(timeout=900)
    assert interpreter.run_code("kept").text == "7"


def test_a_kernel_that_dies_says_so_and_is_replaced(interpreter: Sandbox) -> None:
    context = interpreter.create_code_context()
    error = interpreter.run_code("import os; os._exit(1)", context=context).error
    assert error is not None
    assert error.name == "KernelDied"
    assert interpreter.run_code("1 + 1", context=context).text == "2"


@pytest.mark.usefixtures("interpreter")
def test_sandboxes_of_one_snapshot_draw_different_numbers() -> None:
    with Sandbox.create() as first, Sandbox.create() as second:
        draws = [str(sandbox.run_code(DRAW).text).split() for sandbox in (first, second)]
    assert len({*draws[0], *draws[1]}) == 4


def test_a_missing_language_is_named(interpreter: Sandbox) -> None:
    with pytest.raises(SandboxException, match="no kernel for 'r'; it runs python"):
        interpreter.run_code("1", language="r")
