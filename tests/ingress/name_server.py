"""Answers every DNS query for an IPv4 address with 127.0.0.1, as a wildcard record would.

For the network namespace of infra/test-ingress.sh.
"""

import socket
import struct

HEADER_BYTES = 12
TYPE_A = b"\0\1"
AUTHORITATIVE_ANSWER = 0x8580
# The question's name, type A, class IN, 60 seconds, and four bytes of address.
LOOPBACK_RECORD = struct.pack("!HHHIH4B", 0xC000 + HEADER_BYTES, 1, 1, 60, 4, 127, 0, 0, 1)


def answer(query: bytes) -> bytes:
    name_end = query.index(0, HEADER_BYTES) + 1
    question = query[HEADER_BYTES : name_end + 4]
    records = [LOOPBACK_RECORD] if query[name_end : name_end + 2] == TYPE_A else []
    header = query[:2] + struct.pack("!5H", AUTHORITATIVE_ANSWER, 1, len(records), 0, 0)
    return header + question + b"".join(records)


def main() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        while True:
            query, client = server.recvfrom(512)
            server.sendto(answer(query), client)


if __name__ == "__main__":
    main()
