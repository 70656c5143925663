"""Building templates with E2B's SDK."""

import io
import os
import tarfile
import time
from pathlib import Path

import httpx
import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file


def fresh_name() -> str:
    return f"built-{os.urandom(4).hex()}"


def run_in(template: str, script: str) -> str:
    with Sandbox.create(template) as sandbox:
        return str(sandbox.commands.run(script).stdout)


def test_steps_a_start_command_and_tags(tmp_path: Path) -> None:
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/one.txt").write_text("1")
    (tmp_path / "src/deep/two.txt").write_text("2")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .copy("src/*", "at-home")
        .set_user("builder")
        .set_workdir("/app")
        .copy("src/one.txt", "renamed", mode=0o600)
        .set_envs({"PATH": "/app/bin:$PATH"})
        .run_cmd("echo step-$((1+1)); id -un > /by", user="root")
        .set_start_cmd("echo $$ > started; exec sleep 9999", wait_for_file("/app/started"))
    )
    name = fresh_name()
    lines: list[str] = []
    built = Template.build(template, f"{name}:v1", on_build_logs=lambda e: lines.append(e.message))
    assert "step-2" in lines

    assert Template.assign_tags(f"{name}:v1", ["default"]).build_id == built.build_id
    Template.remove_tags(name, "v1")
    assert [tag.tag for tag in Template.get_tags(built.template_id)] == ["default"]
    assert Template.exists(name)
    script = (
        "cat /home/user/at-home/{one.txt,deep/two.txt} /by /proc/$(cat started)/comm;"
        "stat -c '%U %a' renamed; echo ${PATH%%:/usr/local/bin*}"
    )
    assert run_in(name, script) == "12root\nsleep\nbuilder 600\n/app/bin:/usr/local/sbin\n"


def test_a_copy_of_several_sources_brings_them_all(tmp_path: Path) -> None:
    for source in "abc":
        (tmp_path / source).write_text(source)
    dockerfile, name = "FROM e2bdev/base\nCOPY a b c /d/\n", fresh_name()
    Template.build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), name)
    assert run_in(name, "cat /d/a /d/b /d/c") == "abc"


def test_a_failed_step_is_named() -> None:
    name = fresh_name()
    with pytest.raises(BuildException, match=r"step 1.*exit status 9"):
        Template.build(Template().from_template("base").run_cmd("exit 9"), name)
    assert not Template.exists(name)


def test_the_routes_of_the_cli_list_and_delete_but_do_not_publish(api: httpx.Client) -> None:
    name = fresh_name()
    built = Template.build(Template().from_base_image(), name, memory_mb=256)
    listed = [row for row in api.get("/templates").json() if row["names"] == [name]]
    assert [(row["buildID"], row["memoryMB"]) for row in listed] == [(built.build_id, 256)]

    route = f"/templates/{built.template_id}"
    assert api.patch(f"/v2{route}", json={"public": False}).json() == {"names": [name]}
    assert "sharing templates" in api.patch(f"/v2{route}", json={"public": True}).json()["message"]
    api.delete(route).raise_for_status()
    assert not Template.exists(name)


def test_an_upload_needs_its_own_ticket_and_cannot_leave_its_folder(
    api: httpx.Client, http: httpx.Client
) -> None:
    build = api.post("/v3/templates", json={"name": fresh_name()}).json()
    template, digest = f"/templates/{build['templateID']}", os.urandom(16).hex()
    url = api.get(f"{template}/files/{digest}").json()["url"]
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../outside"))
    for wrong in (url.split("?")[0], url.replace(digest, "other")):
        assert http.put(wrong, content=archive.getvalue()).status_code == httpx.codes.UNAUTHORIZED
    http.put(url, content=archive.getvalue()).raise_for_status()
    assert api.get(f"{template}/files/{digest}").json()["present"]

    step = {"type": "COPY", "args": [".", "/srv/"], "filesHash": digest}
    route = f"{template}/builds/{build['buildID']}"
    api.post(f"/v2{route}", json={"fromTemplate": "base", "steps": [step]}).raise_for_status()
    while (status := api.get(f"{route}/status").json())["status"] == "building":
        time.sleep(0.1)
    assert status["reason"]["step"] == "1"
    assert "leaves the folder" in status["reason"]["message"]
