"""E2B's `mcp` option, for a server that the team has registered."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import pytest
from e2b import Sandbox, SandboxException

from support import SandboxFactory, routed

NOTES = Path(__file__).parents[2] / "cli/tests/e2e/mcp/notes.py"


@pytest.fixture(scope="module", autouse=True)
def registered(http: httpx.Client) -> Iterator[None]:
    administrator = {"Authorization": f"Bearer {os.environ['BERTH_TOKEN']}"}
    server = {"name": "myNotes", "stdio": {"command": ["python3", "-c", NOTES.read_text()]}}
    http.post("/berth/v1/mcp/servers", json=server, headers=administrator).raise_for_status()
    yield
    http.delete("/berth/v1/mcp/servers/mynotes", headers=administrator).raise_for_status()


def test_the_gateway_offers_the_named_servers_to_whoever_has_its_token(
    new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    sandbox = new_sandbox(mcp={"myNotes": {}})
    token = Sandbox.connect(sandbox.sandbox_id).get_mcp_token()
    assert token == sandbox.get_mcp_token()

    def send(bearer: str | None, method: str, **params: object) -> httpx.Response:
        headers = {**routed(sandbox, sandbox.mcp_port), "Authorization": f"Bearer {bearer}"}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http.post("/mcp", json=message, headers=headers)

    assert send("guessed", "tools/call", name="mynotes-erase").status_code == 401
    greeting = send(token, "initialize", protocolVersion="2025-06-18")
    assert greeting.json()["result"]["protocolVersion"] == "2025-06-18"
    assert send(token, "tools/list").json()["result"]["tools"][0]["name"] == "mynotes-note"
    send(token, "tools/call", name="mynotes-note", arguments={"text": "é"})
    seen = send(token, "tools/call", name="mynotes-seen").json()["result"]["content"][0]["text"]
    assert seen == '[["note", {"text": "\\u00e9"}]]'


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"duckduckgo": {}}, '"duckduckgo" is not registered'),
        ({"myNotes": {"apiKey": "hunter2"}}, "come from `berth mcp add`"),
    ],
)
def test_an_unregistered_server_or_a_setting_is_refused(option: Any, cause: str) -> None:  # noqa: ANN401
    with pytest.raises(SandboxException, match=f"Failed to start MCP gateway: .*{cause}"):
        Sandbox.create(mcp=option)
