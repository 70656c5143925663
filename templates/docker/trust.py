"""Adds the sandbox's root certificates to what runc is about to start.

Usage: trust.py container|process FILE, where FILE is that part of the OCI runtime specification.
"""

import json
import sys

# /dev is a filesystem of the container's own, so nothing is left in an image that is built there.
BUNDLE = "/dev/berth/ca-certificates.crt"
ROOT = "/dev/berth/berth-root.pem"
SOURCES = {BUNDLE: "/etc/ssl/certs/ca-certificates.crt", ROOT: "/etc/ssl/berth-root.pem"}
VARIABLES = {
    "SSL_CERT_FILE": BUNDLE,
    "CURL_CA_BUNDLE": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "PIP_CERT": BUNDLE,
    "GIT_SSL_CAINFO": BUNDLE,
    "NODE_EXTRA_CA_CERTS": ROOT,
    "DENO_CERT": ROOT,
}


def with_variables(env: list[str] | None) -> list[str]:
    """A variable that the image or the caller has set keeps its value."""
    given = env or []
    names = {assignment.partition("=")[0] for assignment in given}
    return given + [f"{name}={path}" for name, path in VARIABLES.items() if name not in names]


def main(kind: str, path: str) -> None:
    with open(path, "rb") as original:
        spec = json.load(original)
    process = spec if kind == "process" else spec["process"]
    process["env"] = with_variables(process.get("env"))
    if kind == "container":
        spec.setdefault("mounts", []).extend(
            {"destination": target, "source": source, "type": "bind", "options": ["bind", "ro"]}
            for target, source in SOURCES.items()
        )
    with open(path, "w", encoding="ascii") as changed:
        json.dump(spec, changed)


if __name__ == "__main__":
    main(*sys.argv[1:])
