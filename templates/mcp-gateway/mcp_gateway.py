#!/usr/bin/python3
"""The program that E2B's SDKs start for their `mcp` option.

It offers the sandbox's MCP servers on a port, to whoever has the token. It only passes requests on:
the servers, their credentials and the rules for their tools are all outside the sandbox.
"""

import argparse
import contextlib
import hmac
import os
import select
import socket
import sys
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 50005
SERVERS = "mcp.berth.internal"
TOKEN_FILE = Path("/etc/mcp-gateway/.token")
MAX_BODY_BYTES = 1 << 20
CHUNK_BYTES = 64 << 10
CLIENT_WAIT_SECONDS = 30
PASSED_HEADERS = ("Accept", "Content-Type", "Mcp-Session-Id", "Mcp-Protocol-Version")


class Gateway(ThreadingHTTPServer):
    request_queue_size = 64
    authorization = b""


class Relay(BaseHTTPRequestHandler):
    server: Gateway
    timeout = CLIENT_WAIT_SECONDS

    def relay(self) -> None:
        offered = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(offered, self.server.authorization):
            self.send_error(HTTPStatus.UNAUTHORIZED, explain="Send the sandbox's MCP token")
        elif self.path.partition("?")[0].rstrip("/") != "/mcp":
            self.send_error(HTTPStatus.NOT_FOUND, explain="The gateway is at /mcp")
        elif (body := self.read_body()) is None:
            self.send_error(HTTPStatus.BAD_REQUEST, explain="The body is malformed or over 1 MiB")
        else:
            with contextlib.closing(HTTPConnection(SERVERS)) as servers:
                self.pass_on(servers, body)

    do_GET = do_POST = do_DELETE = relay

    def read_body(self) -> bytes | None:
        body = b""
        with contextlib.suppress(ValueError):
            if "Transfer-Encoding" not in self.headers:
                size = int(self.headers.get("Content-Length", "0"))
                return self.rfile.read(size) if 0 <= size <= MAX_BODY_BYTES else None
            while 0 <= (size := int(self.rfile.readline(32), 16)) <= MAX_BODY_BYTES - len(body):
                body += self.rfile.read(size)
                self.rfile.readline(2)
                if size == 0:
                    return body
        return None

    def pass_on(self, servers: HTTPConnection, body: bytes) -> None:
        headers = {name: self.headers[name] for name in PASSED_HEADERS if name in self.headers}
        servers.request(self.command, "/", body, headers)
        # A client that leaves must take its call with it, which may be waiting for approval.
        ready: list[socket.socket] = select.select([servers.sock, self.connection], [], [])[0]
        if servers.sock not in ready:
            return
        response = servers.getresponse()
        self.send_response(response.status)
        for name in (*PASSED_HEADERS, "Content-Length", "Allow"):
            if value := response.getheader(name):
                self.send_header(name, value)
        self.end_headers()
        while chunk := response.read1(CHUNK_BYTES):
            self.wfile.write(chunk)


def main() -> None:
    parser = argparse.ArgumentParser(prog="mcp-gateway", description=__doc__)
    parser.add_argument("--config", required=True, help="what the create has already named")
    parser.parse_args()
    token = os.environ.get("GATEWAY_ACCESS_TOKEN")
    if not token:
        sys.exit("GATEWAY_ACCESS_TOKEN is not set")
    try:
        gateway = Gateway(("", PORT), Relay)
    except OSError as error:
        sys.exit(f"cannot listen on port {PORT}: {error.strerror}")
    gateway.authorization = f"Bearer {token}".encode()
    TOKEN_FILE.parent.mkdir(mode=0o700, exist_ok=True)
    TOKEN_FILE.write_text(token)

    # The SDK waits for this command to end.
    if os.fork() == 0:
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            os.dup2(nowhere, stream.fileno())
        gateway.serve_forever()


if __name__ == "__main__":
    main()
