"""The `desktop` template: E2B's desktop SDK, the browser, its quarantine and the editor."""

import io
import os
from collections.abc import Iterator
from typing import Any

import httpx
import pytest
from e2b import CommandExitException
from e2b_desktop import Sandbox
from PIL import Image
from websockets.sync.client import ClientConnection

from support import (
    BUILD_SECONDS,
    PATIENCE,
    access_token,
    assert_error,
    eventually,
    once_built,
    open_socket,
    routed,
)

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("BERTH_TEST_TEMPLATES"),
        reason="builds desktop, which takes minutes; run `make test-templates`",
    ),
    pytest.mark.timeout(BUILD_SECONDS),
]

SIZE = (1100, 700)
# Seconds. Chromium starts slowly under gVisor.
SLOW = 300
SCREEN_PORT, DEVTOOLS_PORT, EDITOR_PORT = 49996, 49997, 49998
SITE = "http://127.0.0.1:8000"
PAGES = {
    "index.html": "<title>Shop</title><a href=order.html>Order</a>",
    "order.html": """<title>Order</title><label>Item <input id=item></label>
        <button onclick="document.title = 'Bought ' + item.value">Buy</button>
        <a href=tool.sh download>Tool</a>""",
    "tool.sh": "#!/bin/sh\necho it ran\n",
    "installer.bin": "#!/bin/sh\necho it ran\n",
}
DRIVE = """
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    browser = playwright.chromium.connect_over_cdp("http://127.0.0.1:49997", timeout=0)
    page = browser.contexts[0].pages[0]
    page.set_default_timeout(0)
"""


@pytest.fixture(scope="module")
def desktop() -> Iterator[Sandbox]:
    with once_built(lambda: Sandbox.create(resolution=SIZE, timeout=1800)) as sandbox:
        yield sandbox


def serve_site(sandbox: Sandbox) -> None:
    for name, text in PAGES.items():
        sandbox.files.write(f"site/{name}", text)
    run(sandbox, "python -m http.server --bind 127.0.0.1 --directory site &> /dev/null &")
    eventually(lambda: run(sandbox, f"curl --silent {SITE} || true"))


@pytest.fixture(scope="module")
def browsing(desktop: Sandbox) -> Sandbox:
    """The same desktop, once Chromium and a small site run."""
    serve_site(desktop)
    run(desktop, "desktop browser")
    return desktop


@pytest.fixture(scope="module")
def rest() -> Iterator[httpx.Client]:
    url = f"{os.environ['BERTH_URL']}/berth/v1"
    token = {"Authorization": f"Bearer {os.environ['BERTH_TOKEN']}"}
    with httpx.Client(base_url=url, headers=token, timeout=SLOW, trust_env=False) as client:
        yield client


def run(sandbox: Sandbox, command: str) -> str:
    return str(sandbox.commands.run(command, timeout=SLOW).stdout).strip()


def assert_wants_a_password(server: ClientConnection) -> None:
    assert server.recv(PATIENCE) == b"RFB 003.008\n"
    server.send(b"RFB 003.008\n")
    assert server.recv(PATIENCE) == b"\1\2", "the one way in is the password"


def assert_quarantined(sandbox: Sandbox, name: str) -> None:
    path = f"/quarantine/{name}"
    eventually(lambda: sandbox.files.exists(path))
    assert sandbox.files.read(path) == PAGES[name]
    with pytest.raises(CommandExitException, match="Permission denied"):
        run(sandbox, f"chmod +x {path} && {path}")


def test_the_screen_has_the_size_that_was_asked_for_and_shows_the_desktop(desktop: Sandbox) -> None:
    def colour_of_the_middle() -> object:
        picture = Image.open(io.BytesIO(desktop.screenshot())).convert("RGB")
        assert picture.size == SIZE
        return picture.getpixel((800, 500))

    assert desktop.get_screen_size() == SIZE
    eventually(lambda: colour_of_the_middle() == (28, 64, 79))


def test_mouse_and_keyboard_reach_an_application(desktop: Sandbox) -> None:
    desktop.move_mouse(321, 234)
    assert desktop.get_cursor_position() == (321, 234)

    desktop.launch("xfce4-terminal")
    # A search fails if any window closes meanwhile.
    search = "xdotool search --onlyvisible --class xfce4-terminal || true"
    window = eventually(lambda: run(desktop, search))
    desktop.left_click(SIZE[0] // 2, SIZE[1] // 2)
    eventually(lambda: desktop.get_current_window_id() == window)
    desktop.write("echo $((6 * 7)) > typed; exit")
    desktop.press("enter")
    eventually(lambda: run(desktop, "cat typed || true") == "42")


def test_the_stream_and_the_consoles_screen_server_leave_each_other_alone(
    desktop: Sandbox, http: httpx.Client
) -> None:
    password = run(desktop, "desktop share")
    desktop.stream.start(require_auth=True)
    assert "noVNC" in http.get("/vnc.html", headers=routed(desktop, 6080)).text
    with open_socket(routed(desktop, 6080)) as stream:
        assert_wants_a_password(stream)
    desktop.stream.stop()
    tunnel = f"/berth/v1/sandboxes/{desktop.sandbox_id}/ports/{SCREEN_PORT}/tunnel"
    with open_socket({"Authorization": f"Bearer {os.environ['BERTH_TOKEN']}"}, tunnel) as screen:
        assert_wants_a_password(screen)
    assert run(desktop, "desktop share") == password


@pytest.mark.parametrize("port", [SCREEN_PORT, DEVTOOLS_PORT, EDITOR_PORT])
def test_no_stranger_reaches_the_desktops_servers(
    desktop: Sandbox, http: httpx.Client, port: int
) -> None:
    assert_error(http.get("/", headers=routed(desktop, port)), 403, "needs the sandbox's")


def test_the_editor_opens_with_a_token(desktop: Sandbox, http: httpx.Client) -> None:
    headers = routed(desktop, EDITOR_PORT) | {"X-Access-Token": access_token(desktop)}
    page = http.get("/?folder=/home/user", headers=headers)
    assert "vscode-workbench-web-configuration" in page.text


def test_the_user_can_still_install_programs(desktop: Sandbox) -> None:
    run(desktop, "touch /usr/local/bin/mine /usr/local/share/mine")


def test_a_download_of_chromiums_own_cannot_run(browsing: Sandbox) -> None:
    browsing.open(f"{SITE}/installer.bin")
    assert_quarantined(browsing, "installer.bin")
    assert run(browsing, "ls ~/Downloads/") == "installer.bin"


def test_playwright_clicks_through_a_page_on_the_screen(browsing: Sandbox) -> None:
    steps = f"""
    page.goto("{SITE}")
    page.get_by_role("link", name="Order").click()
    page.get_by_label("Item").fill("rope")
    page.get_by_role("button", name="Buy").click()
    print(page.title())
    # The gateway refuses this name, over TLS that the browser has to trust.
    print(page.goto("https://denied.example.test").status)
    """
    browsing.files.write("drive.py", DRIVE + steps)
    assert run(browsing, "python drive.py").splitlines() == ["Bought rope", "403"]
    run(browsing, "xdotool search --onlyvisible --name denied.example.test")


def test_browser_tools_are_audited_and_start_on_a_fresh_profile(
    desktop: Sandbox, rest: httpx.Client
) -> None:
    new = {"template": "desktop", "mcp": ["browser"], "timeout_seconds": 900}
    sandbox_id = rest.post("/sandboxes", json=new).raise_for_status().json()["id"]

    def call(tool: str, **arguments: str) -> str:
        parameters = {"name": tool, "arguments": arguments}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters}
        answer = rest.post(f"/sandboxes/{sandbox_id}/mcp/browser", json=request).json()
        assert not answer["result"].get("isError"), answer
        return str(answer["result"]["content"][0]["text"])

    def recorded() -> list[dict[str, Any]]:
        rows = rest.get("/audit", params={"sandbox": sandbox_id, "kind": "mcp.call"}).json()
        return sorted(rows["items"], key=lambda row: row["seq"])

    with Sandbox.connect(sandbox_id) as agents:
        assert run(agents, "find ~/.config /quarantine -ipath '*chrom*' -o -name '*browser'") == ""
        serve_site(agents)
        assert "Page Title: Order" in call("browser_navigate", url=f"{SITE}/order.html")
        call("browser_click", target="a[download]")
        assert_quarantined(agents, "tool.sh")

        run(agents, "pkill --oldest --exact chromium")
        eventually(lambda: not run(agents, "pgrep --full 'chromiu[m]|mc[p] --cdp' || true"))
        assert "Page Title: Shop" in call("browser_navigate", url=SITE)

    eventually(lambda: len(recorded()) == 3)
    navigate, click, _ = recorded()
    assert (navigate["outcome"], navigate["detail"]["server"]) == ("allowed", "browser")
    assert f"{SITE}/order.html" in str(navigate["detail"]["arguments"])
    assert click["detail"]["tool"] == "browser_click"
