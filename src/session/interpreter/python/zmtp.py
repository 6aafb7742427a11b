"""As much of ZeroMQ's wire protocol (ZMTP 3.0, without security) as a Jupyter client needs."""

from __future__ import annotations

import socket

MORE, LONG, COMMAND = 1, 2, 4
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")


class Peer:
    """A connection to one of a kernel's sockets. Its methods raise `OSError` once that is gone."""

    def __init__(self, port: int, kind: bytes) -> None:
        self.connection = socket.create_connection(("127.0.0.1", port))
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection.sendall(GREETING)
        self.read(len(GREETING))
        ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4, "big") + kind
        self.connection.sendall(frame(COMMAND, ready))
        self.read_frame()
        if kind == b"SUB":
            self.send([b"\x01"])  # Subscribes to everything.

    def fileno(self) -> int:
        return self.connection.fileno()

    def read(self, count: int) -> bytes:
        parts = []
        while count:
            parts.append(self.connection.recv(min(count, 1 << 20)))
            if not parts[-1]:
                raise ConnectionResetError
            count -= len(parts[-1])
        return b"".join(parts)

    def read_frame(self) -> tuple[int, bytes]:
        flags = self.read(1)[0]
        return flags, self.read(int.from_bytes(self.read(8 if flags & LONG else 1), "big"))

    def receive(self) -> list[bytes]:
        parts, flags = [], MORE
        while flags & MORE:
            flags, part = self.read_frame()
            parts.append(part)
        return parts

    def send(self, parts: list[bytes]) -> None:
        frames = [frame(MORE, it) for it in parts[:-1]] + [frame(0, parts[-1])]
        self.connection.sendall(b"".join(frames))


def frame(flags: int, body: bytes) -> bytes:
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return bytes([flags | LONG]) + len(body).to_bytes(8, "big") + body
