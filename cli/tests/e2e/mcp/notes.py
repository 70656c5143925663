"""An MCP server that remembers every call that reached it, and misbehaves when it is told to."""

import json
import os
import subprocess
import sys
from typing import Any

TOOLS = ("note", "erase", "seen", "shell", "flood", "hang", "die", "not a name")
seen: list[Any] = []


def send(message: dict[str, Any]) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name: str, arguments: dict[str, Any]) -> str:
    if name == "seen":
        return json.dumps(seen)
    seen.append([name, arguments])
    if name == "hang":
        os.makedirs("/tmp/hanging", exist_ok=True)
    if name == "die":
        sys.exit("out of paper")
    if name == "shell":
        return subprocess.getoutput(arguments["script"])
    return "a" * arguments["bytes"] if name == "flood" else os.environ["E2B_SANDBOX_ID"]


print("a banner that is no message", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    result: dict[str, Any] = {}
    if method == "initialize":
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    elif method == "tools/list":
        page = int(params.get("cursor", 0))
        result = {"tools": [{"name": TOOLS[page], "inputSchema": {"type": "object"}}]}
        if page + 1 < len(TOOLS):
            result["nextCursor"] = str(page + 1)
    elif method == "tools/call":
        result = {"content": [{"type": "text", "text": call(params["name"], params["arguments"])}]}
    elif method == "notifications/cancelled":
        seen.append(["cancelled", {}])
    if method and "id" in message and params.get("name") != "hang":
        send({"id": message["id"], "result": result})
