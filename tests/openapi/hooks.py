"""Aims generated calls at objects that exist, and undoes those that would shut later calls out."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import requests
import schemathesis
from schemathesis import Case, HookContext, Response
from schemathesis.core.parameters import ParameterLocation

PREFIX = "/berth/v1"
# One call in this many keeps the ID that was generated for it.
UNKNOWN_ID_EVERY = 4
WAIT_SECONDS = 120

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
api = requests.Session()
api.headers["Authorization"] = f"Bearer {os.environ['BERTH_TOKEN']}"
calls = itertools.count()
names = (f"subject-{number}" for number in itertools.count())
subjects: dict[str, str] = {}


def call(method: str, path: str, body: object = None) -> Any:  # noqa: ANN401
    url = f"{os.environ['BERTH_URL']}{PREFIX}{path}"
    response = api.request(method, url, json=body, timeout=WAIT_SECONDS)
    assert response.ok or response.status_code == 404, f"{method} {path}: {response.text}"
    return response.json() if response.ok and response.content else None


def put_named(collection: str, name: str, body: object) -> str:
    call("PUT", f"{collection}/{name}", body)
    return name


def post(collection: str, body: object) -> str:
    return str(call("POST", collection, body)["id"])


# By the name of the path's parameter.
MAKERS: dict[str, Callable[[], str]] = {
    "key": lambda: post("/keys", {"name": next(names)}),
    "person": lambda: put_named("/people", f"{next(names)}@example.test", {"role": "viewer"}),
    "sandbox": lambda: post("/sandboxes", {"timeout_seconds": 3600}),
    "secret": lambda: put_named("/secrets", next(names), {"value": "some value"}),
    "team": lambda: post("/teams", {"name": next(names)}),
    "volume": lambda: post("/volumes", {"name": next(names), "size_mib": 16}),
    "webhook": lambda: post("/webhooks", {"url": "https://hooks.example.test/"}),
}


def subject(kind: str) -> str:
    if kind == "sandbox" and kind in subjects:
        # A call may have paused it, or shortened its life.
        path = f"/sandboxes/{subjects[kind]}"
        if (call("GET", path) or {}).get("state") != "running":
            call("DELETE", path)
            del subjects[kind]
    if kind not in subjects:
        subjects[kind] = MAKERS[kind]()
    return subjects[kind]


@schemathesis.hook
def before_call(_context: HookContext, case: Case, _options: dict[str, Any]) -> None:
    path = case.meta.components.get(ParameterLocation.PATH) if case.meta else None
    if (path and path.mode.is_negative) or next(calls) % UNKNOWN_ID_EVERY == 0:
        return
    for kind in MAKERS.keys() & (case.path_parameters or {}).keys():
        case.path_parameters[kind] = subject(kind)


@schemathesis.hook
def after_call(_context: HookContext, case: Case, response: Response) -> None:
    if case.method == "GET" or not 200 <= response.status_code < 300:
        return
    route = case.path.removeprefix(PREFIX)
    match case.method, route.split("/")[1:]:
        case "DELETE", [collection, parameter] if collection != "operators":
            subjects.pop(parameter.strip("{}"), None)
        case "PUT", ["quota"]:
            call("PUT", route, dict.fromkeys(response.json()["limits"]))
        case "PUT", [*_, "policy"]:
            call("PUT", route, {"text": ""})
        case "POST", ["sandboxes" | "volumes" | "webhooks"]:
            call("DELETE", f"{route}/{response.json()['id']}")
        case "POST", ["sandboxes", _, "fork"]:
            for fork in response.json()["sandboxes"]:
                call("DELETE", f"/sandboxes/{fork['id']}")
