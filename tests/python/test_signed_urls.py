"""A signed URL allows one operation on one file, to anybody who has it."""

import httpx
import pytest
from e2b import Sandbox

from support import ENVD_PORT, SandboxFactory, assert_error


def test_a_url_finds_its_own_sandbox(
    sandbox: Sandbox, new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    other, path = new_sandbox(), "/tmp/who am i+é"
    for each in (sandbox, other):
        each.files.write(path, each.sandbox_id)
    for each in (sandbox, other):
        assert http.get(each.download_url(path)).text == each.sandbox_id

    url = other.download_url(path)
    other.kill()
    assert_error(http.get(url), 401, "signature")


def test_a_url_can_name_its_sandbox_by_host(
    sandbox: Sandbox, folder: str, new_sandbox: SandboxFactory, http: httpx.Client
) -> None:
    url = sandbox.download_url(sandbox.files.write(f"{folder}/file", "mine").path)
    assert http.get(url, headers={"Host": sandbox.get_host(ENVD_PORT)}).text == "mine"
    elsewhere = http.get(url, headers={"Host": new_sandbox().get_host(ENVD_PORT)})
    assert_error(elsewhere, 401, "invalid signature")


def test_an_upload_url_writes_only_its_own_file(
    sandbox: Sandbox, folder: str, http: httpx.Client
) -> None:
    url = sandbox.upload_url(f"{folder}/signed", user="root", use_signature_expiration=600)
    response = http.post(url, files={"file": (f"{folder}/other", b"content")})
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    (only,) = sandbox.files.list(folder)
    assert (only.name, only.owner, only.size) == ("signed", "root", len("content"))
    assert_error(http.get(url), 401, "signature")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("path", "/etc/shadow"),
        ("username", "root"),
        ("signature_expiration", "4000000000"),
        ("signature", "v1_" + "A" * 43),
        ("signature", "garbage"),
    ],
)
def test_a_changed_url_is_refused(
    sandbox: Sandbox, http: httpx.Client, name: str, value: str
) -> None:
    url = httpx.URL(sandbox.download_url("/etc/hostname", use_signature_expiration=600))
    assert http.get(url).status_code == 200
    assert_error(http.get(url.copy_set_param(name, value)), 401, "invalid signature")


def test_a_download_url_does_not_upload(sandbox: Sandbox, folder: str, http: httpx.Client) -> None:
    assert_error(http.post(sandbox.download_url(f"{folder}/file"), content=b"x"), 401, "signature")
    assert sandbox.files.list(folder) == []


def test_an_expired_url_gets_e2bs_exact_answer(sandbox: Sandbox, http: httpx.Client) -> None:
    response = http.get(sandbox.download_url("/etc/hostname", use_signature_expiration=-5))
    assert response.content == b'{"code":401,"message":"signature is already expired"}'
