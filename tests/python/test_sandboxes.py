"""The control plane: creating, finding, timing and ending sandboxes."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import uuid4

import httpx
import pytest
from e2b import NotFoundException, Sandbox, SandboxQuery, SandboxState

from support import SandboxFactory, envd, eventually


def test_list_filters_by_awkward_metadata_and_pages(new_sandbox: SandboxFactory) -> None:
    metadata = {"a b&c=d": f"100% é+/{uuid4()}"}
    first, second = (new_sandbox(metadata=metadata).sandbox_id for _ in range(2))

    pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1)
    newest, oldest = pages.next_items(), pages.next_items()
    assert [found.sandbox_id for found in newest + oldest] == [second, first]
    assert newest[0].metadata == metadata
    assert not pages.has_next

    paused = SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])
    assert Sandbox.list(paused).next_items() == []


def test_connect_only_extends_and_set_timeout_also_shortens(new_sandbox: SandboxFactory) -> None:
    sandbox = new_sandbox(timeout=1800)
    deadline = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=300).get_info().end_at == deadline
    extended = Sandbox.connect(sandbox.sandbox_id, timeout=3600).get_info().end_at
    assert extended >= deadline + timedelta(seconds=1800)

    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    eventually(lambda: not Sandbox.kill(sandbox.sandbox_id))
    with pytest.raises(NotFoundException):
        sandbox.get_info()


@pytest.mark.parametrize("version", ["", "/v2"])
def test_retried_creates_make_one_sandbox(api: httpx.Client, version: str) -> None:
    key = {"Idempotency-Key": str(uuid4())}

    def create(_: int) -> str:
        response = api.post(f"{version}/sandboxes", headers=key, json={"templateID": "base"})
        assert response.status_code == 201, response.text
        return str(response.json()["sandboxID"])

    with ThreadPoolExecutor() as pool:
        (only,) = set(pool.map(create, range(3)))
    assert api.post(f"{version}/sandboxes/{only}/connect", json={"timeout": 60}).status_code == 200
    assert api.delete(f"/sandboxes/{only}").status_code == 204
    assert api.delete(f"/sandboxes/{only}").status_code == 404


def test_metrics_are_parts_of_the_sandboxs_size(sandbox: Sandbox) -> None:
    latest, info = eventually(sandbox.get_metrics)[-1], sandbox.get_info()
    assert (latest.cpu_count, latest.mem_total) == (info.cpu_count, info.memory_mb << 20)
    assert 0 < latest.mem_used <= latest.mem_total


def test_logs_come_in_both_of_e2bs_forms(sandbox: Sandbox, api: httpx.Client) -> None:
    sandbox.commands.run("true")
    logs = api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").json()
    messages = [entry["message"] for entry in logs["logEntries"]]
    assert messages
    assert [json.loads(log["line"])["message"] for log in logs["logs"]] == messages


def test_envs_gives_the_sandboxs_variables(sandbox: Sandbox, http: httpx.Client) -> None:
    variables = http.get("/envs", headers=envd(sandbox)).json()
    assert (variables["SHARED"], variables["E2B_SANDBOX_ID"]) == ("yes", sandbox.sandbox_id)


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes_need_no_key(http: httpx.Client, path: str) -> None:
    assert http.get(path).status_code == 200
