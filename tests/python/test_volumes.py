"""Volumes, as E2B's clients use them."""

from collections.abc import Iterator
from io import BytesIO
from uuid import uuid4

import httpx
import pytest
from e2b import NotFoundException, Sandbox, Volume, VolumeException, VolumeFileType

from support import SandboxFactory, assert_error


@pytest.fixture
def volume() -> Iterator[Volume]:
    created = Volume.create(f"test-{uuid4().hex}")
    yield created
    Volume.destroy(created.volume_id)


def test_a_volume_is_listed_found_and_destroyed(volume: Volume) -> None:
    assert volume.name in [listed.name for listed in Volume.list()]
    with pytest.raises(VolumeException, match="already exists"):
        Volume.create(volume.name)
    volume.write_file("/a", "kept")
    assert Volume.connect(volume.volume_id).read_file("/a") == "kept"

    assert Volume.destroy(volume.volume_id)
    assert not Volume.destroy(volume.volume_id)
    with pytest.raises(NotFoundException):
        Volume.get_info(volume.volume_id)
    with pytest.raises(NotFoundException):
        volume.read_file("/a")


def test_files_are_replaced_only_by_force_and_keep_their_metadata(volume: Volume) -> None:
    content = bytes(range(256)) * 8192
    written = volume.write_file("/ä b+%", BytesIO(content), uid=7, gid=8, mode=0o640)
    assert (written.name, written.path, written.size) == ("ä b+%", "/ä b+%", len(content))
    assert (written.type, written.uid, written.gid) == (VolumeFileType.FILE, 7, 8)
    assert b"".join(volume.read_file("/ä b+%", format="stream")) == content

    with pytest.raises(VolumeException, match="already exists"):
        volume.write_file("/ä b+%", "other")
    assert volume.write_file("/ä b+%", "", force=True).mode == 0o640
    assert volume.read_file("/ä b+%") == ""
    updated = volume.update_metadata("/ä b+%", uid=0, mode=0o755)
    assert (updated.uid, updated.gid, updated.mode) == (0, 8, 0o755)


def test_directories_are_made_listed_to_a_depth_and_removed(volume: Volume) -> None:
    with pytest.raises(NotFoundException):
        volume.make_dir("/a/b")
    assert volume.make_dir("/a/b", force=True).type == VolumeFileType.DIRECTORY
    with pytest.raises(VolumeException, match="already exists"):
        volume.make_dir("/a")
    volume.write_file("/a/b/c", "")
    assert [entry.path for entry in volume.list("/")] == ["/a"]
    assert [entry.path for entry in volume.list("/a", depth=2)] == ["/a/b", "/a/b/c"]

    volume.remove("/a")
    assert not volume.exists("/a/b")
    for call in (volume.remove, volume.list, volume.get_info, volume.update_metadata):
        with pytest.raises(NotFoundException):
            call("/a")


def test_two_sandboxes_share_a_volume_which_survives_a_pause(
    volume: Volume, new_sandbox: SandboxFactory
) -> None:
    first = new_sandbox(volume_mounts={"/mnt/data": volume})
    second = new_sandbox(volume_mounts={"/home/user/data": volume.name})
    assert first.get_info().volume_mounts == [{"name": volume.name, "path": "/mnt/data"}]
    first.files.write("/mnt/data/note", "one")
    first.commands.run("ln -s note /mnt/data/link")
    first.pause()
    second.commands.run("printf ' two' >> data/note")

    assert Sandbox.connect(first.sandbox_id).files.read("/mnt/data/note") == "one two"
    assert volume.read_file("/link") == "one two"
    link = volume.get_info("/link")
    assert (link.type, link.target) == (VolumeFileType.SYMLINK, "note")
    with pytest.raises(VolumeException, match="mounts the volume"):
        Volume.destroy(volume.volume_id)
    first.kill()
    second.kill()


def test_a_token_opens_its_own_volume_and_nothing_else(volume: Volume, http: httpx.Client) -> None:
    volume.write_file("/page.html", "<script></script>")
    bearer = {"Authorization": f"Bearer {volume.token}"}
    url = f"/volumecontent/{volume.volume_id}/file?path=/page.html"
    assert http.get(url, headers=bearer).headers["content-security-policy"] == "sandbox"
    assert_error(http.get(url), 401, "token")
    other = f"/volumecontent/{uuid4()}/path?path=/"
    assert_error(http.get(other, headers=bearer), 401, "not this volume's")
    assert http.get("/volumes", headers=bearer).status_code == 401
