"""Files: transfers in each of their forms, and watches."""

import asyncio
import gzip
import io
import os
from typing import Any

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    FilesystemEvent,
    FileType,
    InvalidArgumentException,
    NotFoundException,
    RateLimitException,
    Sandbox,
)
from e2b.sandbox.filesystem.filesystem import WriteEntry

from support import PATIENCE, SandboxFactory, assert_error, envd, eventually

MAX_WATCHERS = 64


@pytest.mark.parametrize("size", [0, 1, 256 << 10, (3 << 20) + 1])
@pytest.mark.parametrize("form", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_bytes_survive_the_round_trip(
    sandbox: Sandbox, folder: str, size: int, form: dict[str, Any]
) -> None:
    content, path = os.urandom(size), f"{folder}/new parent/é #?%20.bin"
    assert sandbox.files.write(path, content, **form).path == path
    assert sandbox.files.read(path, format="bytes", gzip="gzip" in form) == content


def test_one_form_writes_many_files_with_metadata(sandbox: Sandbox, folder: str) -> None:
    files = [WriteEntry(path=f"{folder}/{n}.txt", data=io.StringIO(f"#{n}")) for n in range(20)]
    written = sandbox.files.write_files(files, metadata={"Origin": "test"})
    assert [file.path for file in written] == [file["path"] for file in files]
    assert sandbox.files.read(f"{folder}/19.txt") == "#19"
    assert sandbox.files.get_info(f"{folder}/0.txt").metadata == {"origin": "test"}


def test_files_that_misstate_their_size_are_read_whole(sandbox: Sandbox) -> None:
    assert sandbox.files.read("/proc/version") == sandbox.commands.run("cat /proc/version").stdout


@pytest.mark.parametrize(
    ("asked", "content_range", "content"),
    [("2-4", "2-4", b"234"), ("7-", "7-9", b"789"), ("-2", "8-9", b"89"), ("9-99", "9-9", b"9")],
)
def test_a_range_gives_its_part(
    sandbox: Sandbox,
    folder: str,
    http: httpx.Client,
    asked: str,
    content_range: str,
    content: bytes,
) -> None:
    query = {"path": sandbox.files.write(f"{folder}/digits", "0123456789").path}
    part = http.get("/files", params=query, headers=envd(sandbox) | {"Range": f"bytes={asked}"})
    assert (part.status_code, part.content) == (206, content)
    assert part.headers["Content-Range"] == f"bytes {content_range}/10"

    outside = http.get("/files", params=query, headers=envd(sandbox) | {"Range": "bytes=10-"})
    assert_error(outside, 416, "10 bytes")


def test_a_download_is_compressed_on_request(
    sandbox: Sandbox, folder: str, http: httpx.Client
) -> None:
    query = {"path": sandbox.files.write(f"{folder}/zeros", bytes(100_000)).path}
    response = http.get("/files", params=query, headers=envd(sandbox) | {"Accept-Encoding": "gzip"})
    assert response.content == bytes(100_000)
    assert response.num_bytes_downloaded < 10_000


def test_a_missing_file_and_a_directory_are_told_apart(sandbox: Sandbox, folder: str) -> None:
    with pytest.raises(NotFoundException, match="missing"):
        sandbox.files.read(f"{folder}/missing")
    with pytest.raises(InvalidArgumentException, match="directory"):
        sandbox.files.read(folder)
    # The refusal comes while the client is still sending.
    with pytest.raises(InvalidArgumentException, match="directory"):
        sandbox.files.write(folder, bytes(20 << 20))


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({"Content-Encoding": "br"}, b"x", 415, "gzip"),
        ({"Content-Encoding": "gzip"}, b"plain text, not gzip", 400, "body"),
        ({"Content-Encoding": "gzip"}, gzip.compress(b"cut short")[:-9], 400, "body"),
        ({"Content-Type": "multipart/form-data"}, b"x", 400, "boundary"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, b"--b--\r\n", 400, "no part"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, bytes(3 << 20), 400, "between"),
    ],
    ids=["encoding", "not gzip", "cut gzip", "no boundary", "no file", "endless preamble"],
)
def test_a_broken_upload_is_refused_and_spares_the_old_file(
    sandbox: Sandbox,
    folder: str,
    http: httpx.Client,
    headers: dict[str, str],
    body: bytes,
    status: int,
    cause: str,
) -> None:
    path = sandbox.files.write(f"{folder}/file", "old").path
    headers = envd(sandbox) | headers
    response = http.post("/files", params={"path": path}, headers=headers, content=body)
    assert_error(response, status, cause)
    assert sandbox.files.read(path) == "old"


def test_entries_are_made_moved_listed_and_removed(sandbox: Sandbox, folder: str) -> None:
    assert sandbox.files.make_dir(f"{folder}/a/b")
    assert not sandbox.files.make_dir(f"{folder}/a/b")
    sandbox.files.rename(f"{folder}/a/b", f"{folder}/c/d")
    sandbox.commands.run("ln -s c link", cwd=folder)
    listed = {entry.name: entry for entry in sandbox.files.list(folder, depth=2)}
    assert sorted(listed) == ["a", "c", "d", "link"]
    assert (listed["d"].owner, listed["d"].permissions) == ("user", "drwxr-xr-x")
    assert (listed["link"].type, listed["link"].symlink_target) == (FileType.DIR, f"{folder}/c")
    sandbox.files.remove(folder)
    assert not sandbox.files.exists(folder)


def test_a_polled_watch_reports_changes(sandbox: Sandbox, folder: str) -> None:
    watch = sandbox.files.watch_dir(folder)
    sandbox.commands.run("touch new", cwd=folder)
    assert eventually(watch.get_new_events)[0].name == "new"
    watch.stop()


def test_a_streamed_watch_reports_changes(sandbox: Sandbox, folder: str) -> None:
    async def first_event() -> FilesystemEvent:
        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        files = (await AsyncSandbox.connect(sandbox.sandbox_id)).files
        watch = await files.watch_dir(folder, on_event=events.put_nowait)
        await files.make_dir(f"{folder}/new")
        event = await asyncio.wait_for(events.get(), PATIENCE)
        await watch.stop()
        return event

    assert asyncio.run(first_event()).name == "new"


def test_polled_watches_are_limited_per_sandbox(new_sandbox: SandboxFactory) -> None:
    sandbox = new_sandbox()
    watches = [sandbox.files.watch_dir("/tmp") for _ in range(MAX_WATCHERS)]
    with pytest.raises(RateLimitException, match="watch"):
        sandbox.files.watch_dir("/tmp")
    watches[0].stop()
    sandbox.files.watch_dir("/tmp")
