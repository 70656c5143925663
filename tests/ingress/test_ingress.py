"""Real clients that know only E2B_DOMAIN, a key and a root. infra/test-ingress.sh runs these."""

import os
import shutil
import socket
import ssl
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect

from support import MIRROR_PORT, PATIENCE, assert_error, envd, eventually, routed, start_mirror

DOMAIN = os.environ["E2B_DOMAIN"]
CONSOLE = f"https://api.{DOMAIN}"
# Holds the server's log and certificates.
SCRATCH = Path(os.environ["SSL_CERT_FILE"]).parent
ROOTS = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"])


@pytest.fixture(scope="module")
def sandbox() -> Iterator[Sandbox]:
    assert {name for name in os.environ if name.startswith("E2B_")} == {"E2B_DOMAIN", "E2B_API_KEY"}
    with Sandbox.create(timeout=900) as shared:
        start_mirror(shared, MIRROR_PORT)
        yield shared


@pytest.fixture
def http() -> Iterator[httpx.Client]:
    with httpx.Client(verify=ROOTS, http2=True, timeout=PATIENCE, trust_env=False) as client:
        yield client


def served_certificate() -> bytes | None:
    name = f"api.{DOMAIN}"
    with ROOTS.wrap_socket(socket.create_connection((name, 443)), server_hostname=name) as tls:
        return tls.getpeercert(binary_form=True)


def test_commands_files_and_a_pause_work_by_name(sandbox: Sandbox, http: httpx.Client) -> None:
    content = os.urandom(3 << 20)
    sandbox.files.write("blob", content)
    sandbox.pause()
    sandbox.connect(timeout=900)
    assert sandbox.commands.run("wc -c < blob").stdout == f"{len(content)}\n"
    assert sandbox.files.read("blob", format="bytes") == content
    assert http.get(sandbox.download_url("blob")).content == content


def test_a_port_is_an_origin_of_its_own_over_http2(sandbox: Sandbox, http: httpx.Client) -> None:
    origin = f"https://{sandbox.get_host(MIRROR_PORT)}"
    assert origin == f"https://{MIRROR_PORT}-{sandbox.sandbox_id}.{DOMAIN}"
    page = http.get(f"{origin}/hostile")
    assert (page.http_version, page.headers["Set-Cookie"]) == ("HTTP/2", "session=planted")
    assert http.post(f"{origin}/body", content=b"sent").content == b"sent"
    assert http.get(f"{origin}/berth/v1/me").json()["path"] == "/berth/v1/me"


def test_websockets_pass(sandbox: Sandbox) -> None:
    url = f"wss://{sandbox.get_host(MIRROR_PORT)}/socket"
    with connect(url, ssl=ROOTS, proxy=None, open_timeout=PATIENCE) as websocket:
        websocket.send("hello")
        assert websocket.recv(PATIENCE) == "hello"


def test_the_consoles_origin_serves_no_sandbox(sandbox: Sandbox, http: httpx.Client) -> None:
    sandbox.files.write("page.html", "<script>alert(1)</script>")
    by_name = "<port>-<id>"
    assert_error(http.get(f"{CONSOLE}/hostile", headers=routed(sandbox, MIRROR_PORT)), 400, by_name)
    assert_error(http.get(f"{CONSOLE}/files?path=page.html", headers=envd(sandbox)), 400, by_name)
    signed = urlsplit(sandbox.download_url("page.html")).query
    assert_error(http.get(f"{CONSOLE}/files?{signed}"), 400, "must name its sandbox")
    assert_error(http.get(f"https://{MIRROR_PORT}-mistyped.{DOMAIN}/"), 502, "not found")

    # Our API hands a file to a caller with a key, and only in a form that no browser shows.
    url = f"{CONSOLE}/berth/v1/sandboxes/{sandbox.sandbox_id}/files?path=page.html"
    assert http.get(url).status_code == 401
    download = http.get(url, headers={"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"})
    assert download.headers["Content-Type"] == "application/octet-stream"
    assert download.headers["Content-Disposition"] == "attachment"
    assert download.headers["Content-Security-Policy"] == "sandbox"


def test_the_berth_command_uses_rest_and_grpc_over_tls(sandbox: Sandbox) -> None:
    variables = os.environ | {"BERTH_URL": CONSOLE, "BERTH_TOKEN": os.environ["E2B_API_KEY"]}

    def berth(*arguments: str) -> str:
        command = [os.environ["BERTH_BIN"], *arguments]
        return subprocess.check_output(command, env=variables, input="typed", text=True)

    assert sandbox.get_host(MIRROR_PORT) in berth("ports", sandbox.sandbox_id, "--json")
    assert berth("exec", sandbox.sandbox_id, "--", "echo", "ran") == "ran\n"

    del variables["SSL_CERT_FILE"]
    with pytest.raises(subprocess.CalledProcessError):
        berth("ls")


def test_plain_http_is_told_to_use_tls(http: httpx.Client) -> None:
    answer = http.get(f"http://api.{DOMAIN}:443/healthz")
    assert answer.status_code == 400
    assert "use https://" in answer.json()["message"]


def test_a_renewal_takes_effect_once_both_files_are_there(sandbox: Sandbox) -> None:
    command = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    first = served_certificate()

    shutil.copy(SCRATCH / "renewed.pem", SCRATCH / "served.pem")
    eventually(lambda: "is not the key of" in (SCRATCH / "log").read_text())
    assert served_certificate() == first

    shutil.copy(SCRATCH / "renewed.key", SCRATCH / "served.key")
    renewed = ssl.PEM_cert_to_DER_cert((SCRATCH / "renewed.pem").read_text())
    eventually(lambda: served_certificate() == renewed)

    sandbox.commands.send_stdin(command.pid, "still here")
    assert next(iter(command))[0] == "still here"
