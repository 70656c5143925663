"""Fixtures for tests against the server that the variables of `berth env` name."""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox

from support import PATIENCE, SandboxFactory, Ticker

LIFETIME = 900


def pytest_sessionstart() -> None:
    # Without these variables the SDK would call E2B's own service.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        if urlsplit(os.environ.get(name, "")).hostname not in ("127.0.0.1", "localhost"):
            pytest.exit(f'{name} must be a loopback URL; run: eval "$(berth env)"', returncode=2)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


@pytest.fixture(scope="session")
def sandbox() -> Iterator[Sandbox]:
    """Shared by the tests that leave it usable."""
    with Sandbox.create(timeout=LIFETIME, envs={"SHARED": "yes"}) as shared:
        yield shared


@pytest.fixture
def folder(sandbox: Sandbox, request: pytest.FixtureRequest) -> str:
    """A directory in the shared sandbox for this test alone."""
    path = f"/home/user/{request.node.originalname}-{os.urandom(4).hex()}"
    sandbox.files.make_dir(path)
    return path


@pytest.fixture
def new_sandbox() -> Iterator[SandboxFactory]:
    created: list[Sandbox] = []

    def create(**options: Any) -> Sandbox:  # noqa: ANN401
        created.append(Sandbox.create(**options))
        return created[-1]

    yield create
    for sandbox in created:
        sandbox.kill()


@pytest.fixture(scope="session")
def http() -> Iterator[httpx.Client]:
    """Carries no credential."""
    url = os.environ["E2B_API_URL"]
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def api() -> Iterator[httpx.Client]:
    """Carries the API key."""
    url, key = os.environ["E2B_API_URL"], {"X-API-Key": os.environ["E2B_API_KEY"]}
    with httpx.Client(base_url=url, headers=key, timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.fixture(scope="session")
def ticker(sandbox: Sandbox) -> Ticker:
    return Ticker.start_and_leave(sandbox)


@pytest.fixture(scope="session", autouse=True)
def start_the_ticker_early(request: pytest.FixtureRequest) -> None:
    """Lets the other tests run while the ticker is left alone."""
    if any("ticker" in getattr(item, "fixturenames", ()) for item in request.session.items):
        request.getfixturevalue("ticker")
