"""Keeps each OTLP/HTTP export as a file, for infra/test-nomad.sh: otlp_sink.py FOLDER"""

import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        export = self.rfile.read(int(self.headers["Content-Length"]))
        Path(sys.argv[1], uuid.uuid4().hex).write_bytes(export)
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 4318), Sink).serve_forever()
