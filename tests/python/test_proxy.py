"""The port proxy, and the guard on guest content that shares the server's origin."""

import os

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import InvalidStatus

from support import (
    MIRROR_PORT,
    SandboxFactory,
    access_token,
    assert_error,
    envd,
    open_socket,
    routed,
    start_mirror,
    traffic,
)

AGENT_PORT = 1021
INTERPRETER_PORT = 49999
MAKE_CERTIFICATE = (
    "openssl req -x509 -newkey ed25519 -nodes -subj /CN=guest -keyout - -out - > guest.pem"
)


@pytest.fixture(scope="module")
def mirror(sandbox: Sandbox) -> dict[str, str]:
    """The headers that lead to a mirror server in the shared sandbox."""
    start_mirror(sandbox, MIRROR_PORT)
    return routed(sandbox, MIRROR_PORT)


def test_headers_or_the_host_name_lead_to_the_guests_loopback(
    sandbox: Sandbox, mirror: dict[str, str], http: httpx.Client
) -> None:
    host = sandbox.get_host(MIRROR_PORT)
    # The server has routes of its own at these paths.
    assert http.get("/sandboxes?a=%2F", headers=mirror).json()["path"] == "/sandboxes?a=%2F"
    assert http.get("/healthz", headers={"Host": host}).json()["headers"]["host"] == host


def test_a_large_body_passes_both_ways(mirror: dict[str, str], http: httpx.Client) -> None:
    body = os.urandom(8 << 20)
    assert http.post("/body", headers=mirror, content=body).content == body


def test_each_event_arrives_before_the_next_is_sent(
    mirror: dict[str, str], http: httpx.Client
) -> None:
    with http.stream("GET", "/events", headers=mirror) as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        http.get("/release", headers=mirror)
        assert list(lines) == ["second"]


def test_a_websocket_carries_messages_but_no_cookie(mirror: dict[str, str]) -> None:
    with open_socket(mirror) as websocket:
        for message in ("text", b"\x00\xff"):
            websocket.send(message)
            assert websocket.recv() == message
        assert websocket.response
        assert "Set-Cookie" not in websocket.response.headers


def test_a_closed_port_and_one_that_is_not_http_are_named(
    sandbox: Sandbox, http: httpx.Client
) -> None:
    assert_error(http.get("/", headers=routed(sandbox, 8001)), 502, "port is not open")

    script = (
        "import socket; server = socket.create_server(('', 8001)); print(flush=True); "
        "client, _ = server.accept(); client.recv(999); client.send(b'SSH-2.0\\\\r\\\\n'); "
        "client.recv(1)"
    )
    next(iter(sandbox.commands.run(f'python3 -c "{script}"', background=True)))
    assert_error(http.get("/", headers=routed(sandbox, 8001)), 502, "no HTTP answer")


def test_private_ports_need_the_sandboxs_own_traffic_token(
    sandbox: Sandbox, new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    private = new_sandbox(network={"allow_public_traffic": False})
    start_mirror(private, MIRROR_PORT)
    route = routed(private, MIRROR_PORT)
    for headers in (route, route | traffic(sandbox)):
        assert_error(http.get("/", headers=headers), 403, "E2B-Traffic-Access-Token")
    with pytest.raises(InvalidStatus, match="403"), open_socket(route):
        pass

    assert http.get("/", headers=route | traffic(private)).status_code == 200
    with open_socket(route | traffic(private)) as websocket:
        websocket.send("in")
        assert websocket.recv() == "in"


def test_the_interpreters_port_is_never_public(sandbox: Sandbox, http: httpx.Client) -> None:
    start_mirror(sandbox, INTERPRETER_PORT)
    route = routed(sandbox, INTERPRETER_PORT)
    assert_error(http.get("/", headers=route), 403, "E2B-Traffic-Access-Token")
    assert http.get("/", headers=route | traffic(sandbox)).status_code == 200


def test_no_token_opens_the_agents_port(sandbox: Sandbox, http: httpx.Client) -> None:
    headers = envd(sandbox) | traffic(sandbox) | routed(sandbox, AGENT_PORT)
    assert_error(http.get("/", headers=headers), 403, "agent")
    assert_error(http.get("/", headers={"Host": sandbox.get_host(AGENT_PORT)}), 403, "agent")


def test_berths_credentials_stay_out_of_the_guest_and_its_own_pass(
    sandbox: Sandbox, mirror: dict[str, str], http: httpx.Client
) -> None:
    ours = traffic(sandbox) | {
        "X-Access-Token": access_token(sandbox),
        "X-API-Key": os.environ["E2B_API_KEY"],
        "Authorization": f"Bearer {os.environ['BERTH_TOKEN']}",
    }
    seen = http.get("/", headers=mirror | ours).json()["headers"]
    assert not {name.lower() for name in mirror | ours} & set(seen)

    its_own = {"x-access-token": "a", "x-api-key": "b", "authorization": "Bearer c"}
    seen = http.get("/", headers=mirror | its_own).json()["headers"]
    assert its_own.items() <= seen.items()


def test_the_host_is_masked_and_tls_is_spoken_on_request(
    new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    sandbox = new_sandbox(network={"mask_request_host": "localhost:${PORT}", "https_ports": [8443]})
    sandbox.commands.run(MAKE_CERTIFICATE)
    start_mirror(sandbox, 8443, "guest.pem")
    seen = http.get("/", headers={"Host": sandbox.get_host(8443)}).json()["headers"]
    assert (seen["host"], seen["x-forwarded-host"]) == ("localhost:8443", sandbox.get_host(8443))


def assert_confined(response: httpx.Response) -> None:
    assert "sandbox" in response.headers.get_list("Content-Security-Policy")
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.headers["Cache-Control"] == "no-store"


def test_a_guests_page_cannot_act_as_the_server(
    sandbox: Sandbox, mirror: dict[str, str], http: httpx.Client
) -> None:
    for route in (mirror, {"Host": sandbox.get_host(MIRROR_PORT)}):
        response = http.get("/hostile", headers=route)
        assert response.text.startswith("<script>")
        assert_confined(response)
        lasting = ["Set-Cookie", "Service-Worker-Allowed", "Clear-Site-Data"]
        assert not any(name in response.headers for name in [*lasting, "Strict-Transport-Security"])

        seen = http.get("/", headers=route | {"Cookie": "session=secret"}).json()["headers"]
        assert "cookie" not in seen
        worker = http.get("/worker.js", headers=route | {"Service-Worker": "script"})
        assert_error(worker, 403, "service worker")


@pytest.mark.parametrize("name", ["page.html", "worker.js", "image.svg", 'a"\r\nSet-Cookie: b'])
def test_a_guests_file_cannot_act_as_the_server(
    sandbox: Sandbox, folder: str, http: httpx.Client, name: str
) -> None:
    url = sandbox.download_url(sandbox.files.write(f"{folder}/{name}", "<script></script>").path)
    response = http.get(url)
    assert_confined(response)
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert "Set-Cookie" not in response.headers
    assert_error(http.get(url, headers={"Service-Worker": "script"}), 403, "service worker")
