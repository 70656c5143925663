"""When a sandbox dies, every call that waits on it ends with an error."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from websockets.exceptions import ConnectionClosedError

from support import (
    MIRROR_PORT,
    PATIENCE,
    SandboxFactory,
    assert_error,
    envd,
    eventually,
    open_socket,
    routed,
    start_mirror,
)


@pytest.mark.parametrize(
    "end", [Sandbox.kill, lambda sandbox: sandbox.set_timeout(1)], ids=["killed", "expired"]
)
def test_a_waiting_command_learns_of_the_end(
    new_sandbox: SandboxFactory, end: Callable[[Sandbox], object]
) -> None:
    sandbox = new_sandbox()
    command = sandbox.commands.run("sleep 600", background=True, timeout=0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(command.wait)
        end(sandbox)
        with pytest.raises(SandboxException, match="killed or reached its end of life"):
            waiting.result(PATIENCE)
    assert not sandbox.is_running()


def test_later_calls_do_not_take_a_dead_sandbox_for_a_missing_file(
    new_sandbox: SandboxFactory,
) -> None:
    sandbox = new_sandbox()
    watch = sandbox.files.watch_dir("/tmp")
    sandbox.kill()
    calls: list[Callable[[], object]] = [
        lambda: sandbox.files.exists("/etc"),
        lambda: sandbox.files.read("/etc/passwd"),
        lambda: sandbox.commands.kill(1),
        lambda: sandbox.commands.run("true"),
        watch.get_new_events,
    ]
    for call in calls:
        with pytest.raises(SandboxException, match="The sandbox was not found"):
            call()


def test_streams_from_a_port_and_a_file_break_instead_of_ending(
    new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    sandbox = new_sandbox()
    start_mirror(sandbox, MIRROR_PORT)
    sandbox.commands.run("truncate --size 1G large")
    route = routed(sandbox, MIRROR_PORT)
    with (
        open_socket(route) as websocket,
        http.stream("GET", "/events", headers=route) as events,
        http.stream("GET", "/files?path=large", headers=envd(sandbox)) as download,
    ):
        sandbox.kill()
        with pytest.raises(ConnectionClosedError):
            websocket.recv(PATIENCE)
        for response in (events, download):
            with pytest.raises(httpx.RemoteProtocolError):
                response.read()
    assert_error(http.get("/", headers=route), 502, "The sandbox was not found")


def test_input_that_nobody_reads_stops_waiting(new_sandbox: SandboxFactory) -> None:
    sandbox = new_sandbox()
    script = "head -c 1 > started; sleep 600"
    command = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    chunks = itertools.repeat(bytes(64 << 10), 1000)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(sandbox.commands.stream_input, command.pid, chunks, timeout=0)
        eventually(lambda: sandbox.files.exists("started") and sandbox.files.read("started"))
        sandbox.kill()
        with pytest.raises(SandboxException, match="killed"):
            sending.result(PATIENCE)
