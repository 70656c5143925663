"""Runs in a sandbox, as the server behind the port proxy: mirror_server.py PORT [PEM]

/body     answers with the request's body
/events   sends one line, and a second only once /release has been asked for
/hostile  answers with headers that would harm a shared origin
/socket   a WebSocket that sends each short message back
others    answer with the request's path and headers as JSON
"""

import base64
import hashlib
import json
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
WEBSOCKET_CLOSE = 8
HOSTILE_HEADERS = {
    "Cache-Control": "max-age=31536000",
    "Clear-Site-Data": '"*"',
    "Content-Security-Policy": "sandbox allow-scripts allow-same-origin",
    "Content-Type": "text/html",
    "Service-Worker-Allowed": "/",
    "Set-Cookie": "session=planted",
    "Strict-Transport-Security": "max-age=31536000",
}

released = threading.Semaphore(0)


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/events":
            self.answer(b"first\n", {})
            released.acquire()
            self.wfile.write(b"second\n")
        elif self.path == "/release":
            released.release()
            self.answer(b"", {})
        elif self.path == "/hostile":
            self.answer(b"<script>alert(1)</script>", HOSTILE_HEADERS)
        elif self.path == "/socket":
            self.echo_messages()
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            self.answer(json.dumps({"path": self.path, "headers": headers}).encode(), {})

    def do_POST(self) -> None:
        self.answer(self.rfile.read(int(self.headers["Content-Length"])), {})

    def answer(self, body: bytes, headers: dict[str, str], status: int = 200) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def echo_messages(self) -> None:
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Accept": base64.b64encode(proof.digest()).decode(),
            "Set-Cookie": "session=planted",
        }
        self.protocol_version = "HTTP/1.1"
        self.answer(b"", headers, status=101)
        while head := self.rfile.read(2):
            mask, masked = self.rfile.read(4), self.rfile.read(head[1] & 0x7F)
            message = bytes(byte ^ mask[index % 4] for index, byte in enumerate(masked))
            self.wfile.write(bytes([head[0], len(message)]) + message)
            if head[0] & 0x0F == WEBSOCKET_CLOSE:
                break


def main(port: str, pem: str | None = None) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Mirror)
    if pem:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print("listening", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
