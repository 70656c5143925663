"""How each language's kernel is started, and how it is told of variables."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

EXTENSIONS = Path(__file__).parent.parent


class RefusalError(Exception):
    """A request that cannot be served, with the HTTP status that says so."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# A value of None removes the variable.
Changes = dict[str, str | None]


@dataclass(frozen=True)
class Language:
    name: str
    argv: list[str]
    set_variables: Callable[[Changes], str]
    # Unix sockets, where the kernel can use them, take none of the user's ports.
    transport: str = "ipc"
    variables: dict[str, str] = field(default_factory=dict)
    # Its result can follow its word that it is idle, but comes before the next cell's end.
    publishes_late: bool = False
    prelude: str = ""
    warm_up: str = ""
    reseed: str = ""


def in_python(changes: Changes) -> str:
    environ = "__import__('os').environ"
    return "\n".join(
        f"{environ}.pop({name!r}, None)" if value is None else f"{environ}[{name!r}] = {value!r}"
        for name, value in changes.items()
    )


def in_deno(changes: Changes) -> str:
    return "\n".join(
        f"Deno.env.delete({json.dumps(name)});"
        if value is None
        else f"Deno.env.set({json.dumps(name)}, {json.dumps(value)});"
        for name, value in changes.items()
    )


def in_bash(changes: Changes) -> str:
    def quoted(value: str) -> str:
        # The kernel types into a terminal, which would act on a raw tab or line end.
        return "$'" + "".join(f"\\x{byte:02x}" for byte in value.encode()) + "'"

    return "\n".join(
        f"unset {name}" if value is None else f"export {name}={quoted(value)}"
        for name, value in changes.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
    )


def deno(name: str) -> Language:
    return Language(
        name,
        ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"],
        in_deno,
        transport="tcp",
        publishes_late=True,
        variables={"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1", "DENO_TLS_CA_STORE": "system"},
        prelude="""
globalThis.require = (await import('node:module')).createRequire(Deno.cwd() + '/');
""",
    )


LANGUAGES = {
    "python": Language(
        "python",
        # A history database would be shared by every sandbox of the template.
        [
            sys.executable,
            "-m",
            "ipykernel",
            "-f",
            "{connection_file}",
            "--HistoryManager.enabled=False",
        ],
        in_python,
        prelude=f"""
__import__('sys').path.append({str(EXTENSIONS)!r})
%load_ext berth_cells
""",
        warm_up="__import__('berth_cells').warm_up()",
        reseed="__import__('berth_cells').reseed()",
    ),
    "javascript": deno("javascript"),
    "typescript": deno("typescript"),
    "bash": Language(
        "bash",
        [sys.executable, "-m", "bash_kernel", "-f", "{connection_file}"],
        in_bash,
    ),
}
SHORT_NAMES = {"js": "javascript", "ts": "typescript"}


def language_named(name: str) -> Language:
    name = name.strip().lower()
    if language := LANGUAGES.get(SHORT_NAMES.get(name, name)):
        return language
    known = ", ".join(LANGUAGES)
    raise RefusalError(400, f"this template has no kernel for {name!r}; it runs {known}")
