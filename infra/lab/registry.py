"""Stands in for the package registries: serves one package each for pip, npm and apt.

Usage: registry.py FOLDER ADDRESS:PORT NAME, where NAME is the host name that guests ask for.
"""

import base64
import hashlib
import json
import os
import subprocess
import sys
import tarfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile


def write(name: str, text: str) -> Path:
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def publish_wheel() -> None:
    name = "demo-1-py3-none-any.whl"
    write("simple/demo/index.html", f'<!DOCTYPE html><a href="/{name}">{name}</a>')
    with ZipFile(name, "w") as wheel:
        wheel.writestr("demo.py", "print('from pip')\n")
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("demo-1.dist-info/RECORD", "")


def publish_npm_package(host: str) -> None:
    manifest = {"name": "demo", "version": "1.0.0"}
    write("package/package.json", json.dumps(manifest))
    write("package/origin", "from npm\n")
    with tarfile.open("demo.tgz", "w:gz") as archive:
        archive.add("package")
    digest = base64.b64encode(hashlib.sha512(Path("demo.tgz").read_bytes()).digest()).decode()
    dist = {"tarball": f"http://{host}/demo.tgz", "integrity": f"sha512-{digest}"}
    versions = {"1.0.0": {**manifest, "dist": dist}}
    index = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    write("npm/demo", json.dumps(index))


def publish_debian_package() -> None:
    control = "Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: demo\n"
    write("deb/DEBIAN/control", control)
    write("deb/usr/share/demo/origin", "from apt\n")
    subprocess.run(["dpkg-deb", "--root-owner-group", "--build", "deb", "demo.deb"], check=True)
    content = Path("demo.deb").read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    write("Packages", f"{control}Filename: demo.deb\nSize: {len(content)}\nSHA256: {digest}\n")


def main(folder: str, listen: str, host: str) -> None:
    os.umask(0o022)
    os.makedirs(folder)
    os.chdir(folder)
    publish_wheel()
    publish_npm_package(host)
    publish_debian_package()
    address, port = listen.split(":")
    ThreadingHTTPServer((address, int(port)), SimpleHTTPRequestHandler).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
