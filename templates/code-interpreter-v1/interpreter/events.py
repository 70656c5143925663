"""Turns what a kernel publishes into the lines that E2B's clients read."""

import ast
import re
import time
from typing import Any

Event = dict[str, Any]

FORMS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
    "application/vnd.berth.json+json": "json",
    "application/vnd.berth.data+json": "data",
    "application/vnd.berth.chart+json": "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def event_of(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_result" | "display_data" | "update_display_data" if content["data"]:
            return result(content["data"], is_main=kind == "execute_result")
        case "error":
            traceback = COLOUR.sub("", "\n".join(content["traceback"]))
            return error(content["ename"], content["evalue"], traceback)
    return None


def result(bundle: dict[str, Any], *, is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main}
    for media_type, value in bundle.items():
        if form := FORMS.get(media_type):
            event[form] = value
        else:
            event.setdefault("extra", {})[media_type] = value
    if "text" in event:
        event["text"] = unquoted(event["text"])
    return event


def unquoted(text: str) -> str:
    """Clients expect a string's own text, where kernels give its literal."""
    if not text.startswith(("'", '"')):
        return text
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
    return value if isinstance(value, str) else text
