"""What several test modules use."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import httpx
from e2b import Sandbox, SandboxException
from websockets.sync.client import ClientConnection, connect

T = TypeVar("T")
SandboxFactory = Callable[..., Sandbox]

# Seconds. Only a failing test waits this long.
PATIENCE = 60
BUILD_SECONDS = 3600
ENVD_PORT = 49983
MIRROR_PORT = 8000


def eventually(probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return found


def once_built(create: Callable[[], T]) -> T:
    """Creates a sandbox of a built-in template, whose first use starts its build."""
    deadline = time.monotonic() + BUILD_SECONDS
    while True:
        try:
            return create()
        except SandboxException as refusal:
            if "is being built" not in str(refusal) or time.monotonic() > deadline:
                raise
            time.sleep(5)


def server_address() -> tuple[str, int]:
    url = urlsplit(os.environ["E2B_API_URL"])
    assert url.hostname
    assert url.port
    return url.hostname, url.port


def routed(sandbox: Sandbox, port: int) -> dict[str, str]:
    """The headers that lead to a port."""
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def access_token(sandbox: Sandbox) -> str:
    assert sandbox._envd_access_token
    return sandbox._envd_access_token


def envd(sandbox: Sandbox) -> dict[str, str]:
    """The headers that open a sandbox's commands and files."""
    return routed(sandbox, ENVD_PORT) | {"X-Access-Token": access_token(sandbox)}


def traffic(sandbox: Sandbox) -> dict[str, str]:
    assert sandbox.traffic_access_token
    return {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}


def assert_error(response: httpx.Response, status: int, cause: str) -> None:
    """Checks an error that a client can parse, and will not retry."""
    assert response.status_code == status, response.text
    assert response.json()["code"] == status
    assert cause in response.json()["message"]
    assert response.headers["Should-Retry"] == "false"


def is_running(sandbox: Sandbox, command_line: str) -> bool:
    listing = sandbox.commands.run("ps -eo args").stdout
    return command_line in listing.splitlines()


def start_mirror(sandbox: Sandbox, port: int, *arguments: str) -> None:
    """Starts `mirror_server.py` on the guest's loopback, and returns once it listens."""
    source = Path(__file__).with_name("mirror_server.py")
    sandbox.files.write(source.name, source.read_text())
    command = f"python3 {source.name} {port} {' '.join(arguments)}"
    server = sandbox.commands.run(command, background=True, timeout=0)
    stdout, stderr, _ = next(iter(server))
    assert stdout, stderr
    server.disconnect()


@contextmanager
def open_socket(headers: dict[str, str], path: str = "/socket") -> Iterator[ClientConnection]:
    """Opens a WebSocket, by default that of the mirror server that the headers lead to."""
    with (
        socket.create_connection(server_address()) as connection,
        connect(
            f"ws://localhost{path}",
            sock=connection,
            additional_headers=headers,
            open_timeout=PATIENCE,
        ) as websocket,
    ):
        yield websocket


@dataclass
class Ticker:
    """A command with no time limit that nobody is attached to."""

    pid: int
    left_at: float

    @classmethod
    def start_and_leave(cls, sandbox: Sandbox) -> "Ticker":
        script = "for ((tick = 0; ; tick++)); do echo $tick; sleep 1; done"
        command = sandbox.commands.run(script, background=True, timeout=0)
        command.disconnect()
        return cls(command.pid, time.monotonic())
