"""Pauses, forks and snapshots, as E2B's clients ask for them."""

from uuid import uuid4

import httpx
import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState

from support import (
    ENVD_PORT,
    MIRROR_PORT,
    SandboxFactory,
    assert_error,
    envd,
    eventually,
    is_running,
    routed,
    start_mirror,
    traffic,
)


def is_paused(sandbox: Sandbox) -> bool:
    return sandbox.get_info().state == SandboxState.PAUSED


@pytest.mark.parametrize("keep_memory", [True, False])
def test_a_pause_keeps_files_and_tokens_and_processes_if_asked(
    new_sandbox: SandboxFactory, api: httpx.Client, keep_memory: bool
) -> None:
    metadata = {"test": str(uuid4())}
    sandbox = new_sandbox(metadata=metadata)
    sandbox.commands.run("echo kept > file; sleep 600 &")
    assert sandbox.pause(keep_memory=keep_memory)
    assert not sandbox.pause()
    assert not sandbox.is_running()
    (listed,) = Sandbox.list(SandboxQuery(metadata=metadata)).next_items()
    assert listed.state == SandboxState.PAUSED
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert api.get(path).json()["pauseMode"] == ("full" if keep_memory else "filesystem")
    assert_error(api.post(f"{path}/fork"), 409, "paused")

    assert api.post(f"/v2{path}/connect").status_code == 201
    assert sandbox.files.read("file") == "kept\n"
    assert is_running(sandbox, "sleep 600") == keep_memory


def test_kill_reaches_every_descendant_after_a_resume(new_sandbox: SandboxFactory) -> None:
    sandbox = new_sandbox()
    script = "sleep 300 & setsid sleep 301 & wait"
    command = sandbox.commands.run(script, background=True, timeout=0)
    eventually(lambda: is_running(sandbox, "sleep 300") and is_running(sandbox, "sleep 301"))
    sandbox.pause()
    with pytest.raises(SandboxException):
        command.wait()

    assert sandbox.connect().commands.kill(command.pid)
    eventually(lambda: not is_running(sandbox, "sleep 300"))
    eventually(lambda: not is_running(sandbox, "sleep 301"))


def test_connecting_keeps_the_wish_to_pause(new_sandbox: SandboxFactory) -> None:
    sandbox = new_sandbox(lifecycle={"on_timeout": "pause"})
    for _ in range(2):
        sandbox.connect().set_timeout(0)
        assert is_paused(sandbox)
    assert sandbox.kill()


def test_only_traffic_that_would_be_let_in_wakes_a_sandbox(
    new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    sandbox = new_sandbox(
        lifecycle={"on_timeout": "pause", "auto_resume": True},
        network={"allow_public_traffic": False},
    )
    start_mirror(sandbox, MIRROR_PORT)
    sandbox.pause()
    for path in ("/health", "/envs", "/files?path=/etc/hostname"):
        assert http.get(path, headers=routed(sandbox, ENVD_PORT)).is_error
    assert http.get("/", headers=routed(sandbox, MIRROR_PORT)).is_error
    assert is_paused(sandbox)

    assert http.get("/", headers=routed(sandbox, MIRROR_PORT) | traffic(sandbox)).is_success
    sandbox.pause()
    assert sandbox.commands.run("echo awake").stdout == "awake\n"


def test_a_fork_has_the_sources_state_and_tokens_of_its_own(
    new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    source = new_sandbox()
    source.commands.run("sleep 600 &")
    (fork,) = source.fork(timeout=300)
    assert isinstance(fork, Sandbox)
    with fork:
        assert is_running(fork, "sleep 600")
        assert fork.commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == fork.sandbox_id
        borrowed = envd(source) | routed(fork, ENVD_PORT)
        assert_error(http.get("/envs", headers=borrowed), 401, "X-Access-Token")


def test_a_named_snapshot_serves_as_a_template(new_sandbox: SandboxFactory) -> None:
    source, name = new_sandbox(), f"snapshot-{uuid4()}"
    source.files.write("file", "taken")
    snapshot = source.create_snapshot(name=name)
    assert Sandbox.list_snapshots(name=name).next_items() == [snapshot]

    copy = new_sandbox(template=snapshot.snapshot_id)
    assert copy.files.read("file") == "taken"
    copy.kill()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
