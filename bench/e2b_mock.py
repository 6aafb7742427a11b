"""Answers E2B's create, start and kill with fixed bytes, so that only the SDK takes time."""

import json
import socket
import struct
import sys
import threading
from typing import BinaryIO


def frame(flags: int, message: object) -> bytes:
    body = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(body)) + body


def response(status: int, kind: str, body: bytes) -> bytes:
    head = f"HTTP/1.1 {status} OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


SANDBOX = {"templateID": "base", "sandboxID": "sb1", "clientID": "c", "envdVersion": "0.6.4"}
EVENTS = [{"start": {"pid": 2}}, {"end": {"exited": True}}]
STREAM = b"".join(frame(0, {"event": event}) for event in EVENTS) + frame(2, {})
ANSWERS = {
    b"/v2/sandboxes": response(201, "application/json", json.dumps(SANDBOX).encode()),
    b"/process.Process/Start": response(200, "application/connect+json", STREAM),
    b"/sandboxes/sb1": response(204, "application/json", b""),
}


def skip_rest(request: BinaryIO) -> None:
    lines = iter(request.readline, b"\r\n")
    headers = dict(line.lower().strip().partition(b": ")[::2] for line in lines)
    request.read(int(headers.get(b"content-length", 0)))
    while (
        b"transfer-encoding" in headers and len(request.read(int(request.readline(), 16) + 2)) > 2
    ):
        pass


def serve(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, connection.makefile("rb") as request:
        while line := request.readline():
            skip_rest(request)
            connection.sendall(ANSWERS[line.split()[1]])


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()
