"""Commands and terminals, and the faults that other sandbox services have had with them."""

import hashlib
import json
import os
import struct
import time

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from support import Ticker, envd, eventually, is_running

LEFT_ALONE_SECONDS = 130


def test_output_and_exit_status_come_back(sandbox: Sandbox) -> None:
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo é >&2; exit 3")
    result = failure.value
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "é\n", 3)


def test_long_output_arrives_whole_and_in_order(sandbox: Sandbox) -> None:
    lines = sandbox.commands.run("seq 300000").stdout.split()
    assert lines == [str(number) for number in range(1, 300001)]


def test_a_command_chooses_its_user_directory_and_variables(sandbox: Sandbox) -> None:
    script = "echo $(whoami) $PWD $SHARED"
    assert sandbox.commands.run(script).stdout == "user /home/user yes\n"
    chosen = sandbox.commands.run(script, user="root", cwd="/tmp", envs={"SHARED": "no"})
    assert chosen.stdout == "root /tmp no\n"


def test_an_unknown_user_or_directory_is_named(sandbox: Sandbox) -> None:
    with pytest.raises(AuthenticationException, match="mallory"):
        sandbox.commands.run("true", user="mallory")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


def test_input_is_sent_streamed_and_closed(sandbox: Sandbox) -> None:
    chunks = [os.urandom(size) for size in (1 << 20, 10, 300_000)]
    command = sandbox.commands.run("sha256sum", background=True, stdin=True)
    sandbox.commands.send_stdin(command.pid, chunks[0])
    sandbox.commands.stream_input(command.pid, chunks[1:])
    sandbox.commands.close_stdin(command.pid)
    assert command.wait().stdout.split()[0] == hashlib.sha256(b"".join(chunks)).hexdigest()


def test_a_terminal_takes_keys_and_a_new_size(sandbox: Sandbox) -> None:
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    screen: list[bytes] = []
    terminal.wait(on_pty=screen.append)
    assert b"31 101" in b"".join(screen)


def test_a_silent_command_sends_keepalives(sandbox: Sandbox, http: httpx.Client) -> None:
    message = json.dumps({"process": {"cmd": "sleep", "args": ["3"]}}).encode()
    headers = {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "1"}
    response = http.post(
        "/process.Process/Start",
        headers=envd(sandbox) | headers,
        content=struct.pack(">BI", 0, len(message)) + message,
    )
    assert b'{"event":{"keepalive":{}}}' in response.content


def test_kill_reaches_every_descendant(sandbox: Sandbox) -> None:
    command = sandbox.commands.run("sleep 300 & setsid sleep 301 & wait", background=True)
    eventually(lambda: is_running(sandbox, "sleep 300") and is_running(sandbox, "sleep 301"))
    assert command.kill()
    eventually(lambda: not is_running(sandbox, "sleep 300"))
    eventually(lambda: not is_running(sandbox, "sleep 301"))
    assert not command.kill()


def test_a_time_out_ends_the_command_and_does_not_just_hide_it(sandbox: Sandbox) -> None:
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 5; touch /tmp/late", timeout=1)
    # This one began later, so it outlasts the first if that is still alive.
    sandbox.commands.run("sleep 6")
    assert not sandbox.files.exists("/tmp/late")


@pytest.mark.last
def test_detached_work_is_still_there_after_130_seconds(sandbox: Sandbox, ticker: Ticker) -> None:
    time.sleep(max(0, ticker.left_at + LEFT_ALONE_SECONDS - time.monotonic()))
    command = sandbox.commands.connect(ticker.pid)
    assert command.pid == ticker.pid
    ticks = (int(tick) for stdout, _, _ in command for tick in (stdout or "").split())
    assert any(tick > LEFT_ALONE_SECONDS // 2 for tick in ticks)


def test_input_is_closed_unless_asked_for(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("cat").exit_code == 0


def test_a_child_that_holds_the_pipes_neither_delays_the_end_nor_dies(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("sleep 302 & echo ok").stdout == "ok\n"
    eventually(lambda: is_running(sandbox, "sleep 302"))


def test_memory_exhaustion_is_named(http: httpx.Client) -> None:
    # E2B's API cannot choose a size.
    bearer = {"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"}
    created = http.post("/berth/v1/sandboxes", headers=bearer, json={"memory_mib": 256})
    with Sandbox.connect(created.raise_for_status().json()["id"]) as small:
        assert small.get_info().memory_mb == 256
        with pytest.raises(SandboxException, match="out of memory"):
            small.commands.run("python3 -c 'b\"x\" * (1 << 30)'")
        try:
            outcome = small.commands.run("echo alive").stdout
        except SandboxException as error:
            outcome = str(error)
        assert outcome == "alive\n" or "out of memory" in outcome
