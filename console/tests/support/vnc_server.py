#!/usr/bin/env python3
"""Plays `desktop share`: a VNC server whose screen is one colour, and which notes its input."""

import os
import socket
import struct
from io import BufferedRWPair
from pathlib import Path

WIDTH, HEIGHT = 64, 40
NAME = b"<img src=x onerror=alert(1)>"
SET_PIXEL_FORMAT, SET_ENCODINGS, UPDATE_REQUEST, KEY, POINTER = 0, 2, 3, 4, 5
BODY_BYTES = {SET_PIXEL_FORMAT: 19, SET_ENCODINGS: 3, UPDATE_REQUEST: 9, KEY: 7, POINTER: 5}


def note(line: str) -> None:
    with Path("input").open("a") as file:
        print(line, file=file)


def serve(client: BufferedRWPair) -> None:
    def say(data: bytes, answer_bytes: int = 0) -> None:
        client.write(data)
        client.flush()
        client.read(answer_bytes)

    say(b"RFB 003.008\n", 12)
    say(b"\1\2", 1)
    say(bytes(16), 16)  # A challenge, to which any answer will do.
    say(bytes(4), 1)
    say(struct.pack(">HH16xI", WIDTH, HEIGHT, len(NAME)) + NAME)
    while kind := client.read(1):
        body = client.read(BODY_BYTES[kind[0]])
        if kind[0] == SET_ENCODINGS:
            client.read(4 * int.from_bytes(body[1:]))
        elif kind[0] == UPDATE_REQUEST and not body[0]:
            pixels = bytes([10, 120, 200, 0]) * WIDTH * HEIGHT
            say(struct.pack(">2xH4xHH4x", 1, WIDTH, HEIGHT) + pixels)
        elif kind[0] == KEY and body[0]:
            note(f"key {chr(int.from_bytes(body[3:]))}")
        elif kind[0] == POINTER and body[0]:
            note("click")


listener = socket.create_server(("127.0.0.1", 49996))
print("password", flush=True)
if os.fork() == 0:
    serve(listener.accept()[0].makefile("rwb"))
