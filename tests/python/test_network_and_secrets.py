"""E2B's fields for egress and credentials. What the gateway does with them has tests of its own."""

from collections.abc import Iterator
from uuid import uuid4

import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret, SecretException, SecretInfo, SecretNotFoundException

from support import SandboxFactory, assert_error

VALUE = "a value that never comes back"


@pytest.fixture
def secret() -> Iterator[SecretInfo]:
    created = Secret.create(f"Token-{uuid4()}", VALUE, metadata={"owner": "tests"})
    yield created
    Secret.destroy(created.secret_id)


def test_a_secret_gets_versions_and_never_shows_its_value(
    secret: SecretInfo, api: httpx.Client
) -> None:
    assert (secret.name, secret.version) == (secret.name.lower(), 1)
    with pytest.raises(SecretException, match="already exists"):
        Secret.create(secret.name, "other")

    updated = Secret.update(secret.name.upper(), VALUE)
    assert (updated.version, updated.metadata) == (2, {"owner": "tests"})
    assert Secret.get_info(secret.secret_id) == updated
    assert updated in Secret.list().next_items()
    for path in ("/secrets", f"/secrets/{secret.secret_id}"):
        assert VALUE not in api.get(path).text

    assert Secret.destroy(secret.name)
    assert not Secret.destroy(secret.name)
    with pytest.raises(SecretNotFoundException):
        Secret.update(secret.name, VALUE)


def test_the_network_is_shown_as_asked_for_and_replaced_whole(
    secret: SecretInfo, new_sandbox: SandboxFactory
) -> None:
    headers = {
        "Authorization": f"Bearer ${{e2b.secrets.{secret.name}}}",
        "X-Identity": "${e2b.identity.tokens.mock}",
    }
    network = {
        "allow_out": ["api.example.test"],
        "deny_out": [ALL_TRAFFIC],
        "rules": {"api.example.test": [{"transform": {"headers": headers}}]},
        "allow_public_traffic": False,
    }
    iam = {"tokens": {"mock": Secret.iam_token(audience="mock", token_type="JWT-SVID")}}
    sandbox = new_sandbox(network=network, iam=iam)
    assert sandbox.get_info().network == network

    sandbox.update_network({"allow_internet_access": False})
    info = sandbox.get_info()
    assert (info.network, info.allow_internet_access) == ({"allow_public_traffic": False}, False)


def test_a_proxys_password_is_not_shown(new_sandbox: SandboxFactory, api: httpx.Client) -> None:
    proxy = {"address": "proxy.example.test:1080", "username": "me", "password": VALUE}
    sandbox = new_sandbox(network={"egress_proxy": proxy})
    shown = api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["network"]["egressProxy"]
    assert shown == {"address": proxy["address"], "username": "me"}


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        ({"allowOut": ["api.example.test"]}, "0.0.0.0/0"),
        ({"denyOut": ["api.example.test"]}, "denyOut"),
        ({"allowOut": ["not a host"]}, "allowOut"),
        ({"rules": {"a.test": [{"transform": {"headers": {"A": "b\r\nC: d"}}}]}}, "line break"),
        (
            {"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.identity.tokens.x}"}}}]}},
            "declared",
        ),
    ],
)
def test_a_bad_network_is_refused_at_creation_and_later(
    sandbox: Sandbox, api: httpx.Client, network: dict[str, object], cause: str
) -> None:
    created = api.post("/v2/sandboxes", json={"templateID": "base", "network": network})
    assert_error(created, 400, cause)
    assert_error(api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=network), 400, cause)
    assert sandbox.get_info().network == {"allow_public_traffic": True}
