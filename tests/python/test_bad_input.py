"""Bad requests get an error that E2B's clients can read, and leave nothing behind."""

import socket
from uuid import uuid4

import httpx
import pytest
from e2b import AuthenticationException, Sandbox, SandboxQuery

from support import ENVD_PORT, PATIENCE, SandboxFactory, assert_error, envd, routed, server_address


def test_a_wrong_or_missing_key_is_refused(http: httpx.Client) -> None:
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    assert_error(http.get("/v2/sandboxes"), 401, "X-API-Key")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"templateID": "no-such-template"}, 404, "no-such-template"),
        ({"templateID": None}, 400, "templateID"),
        ({"timeout": -1}, 400, "negative"),
        ({"timeout": 10**12}, 400, "limit"),
        ({"timeout": "soon"}, 400, "timeout"),
        ({"envVars": {"A": 1}}, 400, "envVars"),
        ({"envVars": {"A": "nul\0"}}, 400, "NUL"),
        ({"envVars": {"A": "x" * (8 << 20)}}, 413, "limit"),
        ({"network": {"maskRequestHost": "a\r\nb: c"}}, 400, "maskRequestHost"),
        ({"network": {"httpsPorts": [70000]}}, 400, "httpsPorts"),
        (
            {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}},
            400,
            "autoResume",
        ),
        ({"volumeMounts": [{"name": "absent", "path": "/data"}]}, 404, "absent"),
    ],
)
def test_a_bad_create_names_its_cause(
    api: httpx.Client, fields: dict[str, object], status: int, cause: str
) -> None:
    metadata = {"attempt": str(uuid4())}
    body = {"templateID": "base", "metadata": metadata} | fields
    assert_error(api.post("/v2/sandboxes", json=body), status, cause)
    assert Sandbox.list(SandboxQuery(metadata=metadata)).next_items() == []


@pytest.mark.parametrize("body", [b"{", b"\xff\xfe", b"[" * 100_000, b"null"], ids=len)
def test_a_malformed_body_is_refused(api: httpx.Client, body: bytes) -> None:
    assert_error(api.post("/v2/sandboxes", content=body), 400, "JSON")


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", "/v2/sandboxes?limit=0", 400, "limit"),
        ("GET", "/v2/sandboxes?limit=many", 400, "limit"),
        ("GET", "/v2/sandboxes?state=asleep", 400, "asleep"),
        ("GET", "/v2/sandboxes?nextToken=garbage", 400, "token"),
        ("GET", "/v2/sandboxes?metadata=bare", 400, "metadata"),
        ("GET", "/v2/sandboxes?startedAfter=today", 400, "startedAfter"),
        ("DELETE", "/sandboxes/nonexistingsandbox", 404, "not found"),
        ("GET", "/sandboxes/nul%00", 404, "not found"),
        ("GET", "/sandboxes/%FF", 400, "UTF-8"),
        ("PUT", "/v2/sandboxes", 405, "PUT"),
        ("GET", "/no/such/route", 404, "/no/such/route"),
        ("POST", "/volumes", 400, "name"),
        ("PATCH", "/v2/templates/any", 404, "not found"),
    ],
)
def test_a_bad_request_names_its_cause(
    api: httpx.Client, method: str, path: str, status: int, cause: str
) -> None:
    assert_error(api.request(method, path), status, cause)


def test_a_negative_timeout_leaves_the_deadline(sandbox: Sandbox, api: httpx.Client) -> None:
    deadline = sandbox.get_info().end_at
    for operation in ("timeout", "connect"):
        response = api.post(f"/sandboxes/{sandbox.sandbox_id}/{operation}", json={"timeout": -5})
        assert_error(response, 400, "negative")
    assert sandbox.get_info().end_at == deadline


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/process.Process/List"),
        ("POST", "/filesystem.Filesystem/ListDir"),
        ("GET", "/envs"),
        ("GET", "/files?path=/etc/passwd"),
        ("POST", "/files?path=/tmp/planted"),
    ],
)
def test_only_a_sandboxs_own_token_opens_it(
    sandbox: Sandbox, new_sandbox: SandboxFactory, api: httpx.Client, method: str, path: str
) -> None:
    route = routed(sandbox, ENVD_PORT)
    for headers in (route, envd(new_sandbox()) | route):
        assert_error(api.request(method, path, headers=headers, json={}), 401, "X-Access-Token")


@pytest.mark.parametrize("body", [b"{", b'{"process": {"pid": "one"}}', b"{}"])
def test_a_malformed_rpc_is_an_invalid_argument(
    sandbox: Sandbox, http: httpx.Client, body: bytes
) -> None:
    headers = envd(sandbox) | {"Content-Type": "application/json"}
    response = http.post("/process.Process/CloseStdin", headers=headers, content=body)
    assert (response.status_code, response.json()["code"]) == (400, "invalid_argument")


def test_bad_routing_headers_are_refused(sandbox: Sandbox, http: httpx.Client) -> None:
    assert_error(http.get("/", headers=routed(sandbox, 0)), 400, "E2b-Sandbox-Port")
    for unknown in ("short", "a" * 20):
        headers = routed(sandbox, ENVD_PORT) | {"E2b-Sandbox-Id": unknown}
        gone = {"code": 502, "message": "The sandbox was not found", "sandboxId": unknown}
        assert http.get("/health", headers=headers).json() == gone


def test_a_client_that_never_finishes_its_headers_is_dropped() -> None:
    with socket.create_connection(server_address(), timeout=PATIENCE) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost")
        assert connection.recv(1) == b""
