"""Requests come on what was stdin. Replies share stdout and stderr with the cells' own output, so
that the two stay in order; protocol.rs describes both.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    DEFERRED: dict[bytes, bytes] = {}  # From program.rs: the files that are yet to run, by name.

MARKER_BYTES = 17
PIECE_BYTES = 4000  # With its header, no more than a pipe writes in one step.


def load(*names: bytes) -> None:
    for name in filter(DEFERRED.__contains__, names):
        exec(compile(DEFERRED[name], "<tideyard>", "exec"), globals())
        del DEFERRED[name]


def encode(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode("utf-8", "backslashreplace")


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        attempt(getattr(stream, "flush", None))


def attempt(function: Any, *arguments: Any, **options: Any) -> Any:
    """For what a cell may have broken or replaced, and that we can do without."""
    try:
        return function(*arguments, **options)
    except Exception:
        return None


class Link:
    """The way to the host, on descriptors that no child process gets."""

    def __init__(self) -> None:
        self.marker = sys.stdin.buffer.read(MARKER_BYTES)
        self.requests = os.fdopen(os.dup(0), "rb")
        self.stdout, self.stderr = os.dup(1), os.dup(2)
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        self.lock, self.pid = _thread.allocate_lock(), os.getpid()

    def receive(self) -> list[bytes]:
        def number() -> int:
            return int.from_bytes(self.requests.read(4), "little")

        return [self.requests.read(number()) for _ in range(number())]

    @staticmethod
    def cell(request: list[bytes]) -> dict[str, list[str]]:
        cell: dict[str, list[str]] = {}
        for name, value in zip(request[::2], request[1::2]):
            text = value.decode() if name == b"code" else os.fsdecode(value)
            cell.setdefault(name.decode(), []).append(text)
        return cell

    def send(self, *fields: str | bytes, descriptor: int | None = None) -> None:
        if os.getpid() != self.pid:
            return
        descriptor = descriptor or self.stdout
        body = b"".join(len(it).to_bytes(4, "little") + it for it in map(encode, fields))
        with self.lock:
            # Programs such as Node leave a pipe that they shared with us non-blocking.
            os.set_blocking(descriptor, True)
            for start in range(0, len(body), PIECE_BYTES):
                piece = body[start : start + PIECE_BYTES]
                flags = (start == 0) | (start + PIECE_BYTES >= len(body)) << 1
                header = self.marker + bytes([flags]) + len(piece).to_bytes(2, "little")
                os.write(descriptor, header + piece)
