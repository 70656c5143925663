"""Inside a guest: takes one TCP connection, and receives or sends some MiB on it.

Arguments: the port, `receive` or `send`, the MiB, and optionally a file to write or read.
"""

import os
import socket
import sys

MIB = 1 << 20


def receive(peer: socket.socket, size: int, path: str | None) -> None:
    buffer = memoryview(bytearray(MIB))
    file = os.open(path, os.O_WRONLY | os.O_CREAT) if path else None
    while size > 0:
        length = peer.recv_into(buffer)
        if length == 0:
            sys.exit("the connection was cut")
        if file is not None:
            os.write(file, buffer[:length])
        size -= length
    peer.sendall(b"!")


def send(peer: socket.socket, size: int, path: str | None) -> None:
    buffer = bytearray(MIB)
    file = os.open(path, os.O_RDONLY) if path else None
    peer.recv(1)
    for _ in range(size // MIB):
        if file is not None:
            os.readv(file, [buffer])
        peer.sendall(buffer)


def main() -> None:
    port, direction, mib, *paths = sys.argv[1:]
    with socket.create_server(("", int(port))) as listener:
        listener.settimeout(60)
        peer, _ = listener.accept()
    with peer:
        peer.sendall(b"!")
        {"receive": receive, "send": send}[direction](peer, int(mib) * MIB, next(iter(paths), None))


main()
