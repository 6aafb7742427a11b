"""The network group's client. It runs inside a sandbox too, so it imports nothing of ours.

Given the mock's port, it reads lines of `ACTION AMOUNT`, and answers each with a figure.
"""

import socket
import sys
import time
from contextlib import ExitStack, suppress

# A connection's first byte. All but ECHO are followed by an amount.
ECHO, DOWNLOAD, UPLOAD, GATHER = b"\0", b"\1", b"\2", b"\3"
AMOUNT_BYTES = 8
BLOCK = 1 << 20
PATIENCE = 20


def send_amount(connection: socket.socket, amount: int, prefix: bytes = b"") -> None:
    connection.sendall(prefix + amount.to_bytes(AMOUNT_BYTES, "big"))


def receive_amount(connection: socket.socket) -> int:
    return int.from_bytes(connection.recv(AMOUNT_BYTES, socket.MSG_WAITALL), "big")


def pour(connection: socket.socket, size: int) -> None:
    block = memoryview(bytes(BLOCK))
    for sent in range(0, size, BLOCK):
        connection.sendall(block[: size - sent])
    connection.shutdown(socket.SHUT_WR)


def drain(connection: socket.socket) -> int:
    buffer, total = bytearray(BLOCK), 0
    while received := connection.recv_into(buffer):
        total += received
    return total


def connect(port: int) -> socket.socket:
    connection = socket.socket()
    connection.connect(("127.0.0.1", port))
    return connection


def carry(connection: socket.socket, action: str, size: int) -> int:
    """Returns how many bytes arrived."""
    if action == "echo":
        connection.sendall(ECHO)
        return len(connection.recv(size))
    if action == "download":
        send_amount(connection, size, DOWNLOAD)
        return drain(connection)
    send_amount(connection, size, UPLOAD)
    pour(connection, size)
    return receive_amount(connection)


def time_connection(port: int, action: str, size: int) -> float:
    start = time.perf_counter()
    with connect(port) as connection:
        arrived = carry(connection, action, size)
        seconds = time.perf_counter() - start
    if arrived != size:
        sys.exit(f"{action}: {arrived} of {size} bytes arrived")
    return seconds


def gather(port: int, wanted: int) -> int:
    """Returns how many connections were open at once, at both ends, and then carried an answer."""
    answered = 0
    with ExitStack() as stack:
        connections = []
        for _ in range(wanted):
            connections.append(stack.enter_context(connect(port)))
            send_amount(connections[-1], wanted, GATHER)
        with suppress(OSError):
            for connection in connections:
                connection.settimeout(2 * PATIENCE)
                answered += connection.recv(1) == GATHER
    return answered


def main() -> None:
    port = int(sys.argv[1])
    for action, amount in map(str.split, sys.stdin):
        if action == "gather":
            print(gather(port, int(amount)), flush=True)
        else:
            print(time_connection(port, action, int(amount)), flush=True)


if __name__ == "__main__":
    main()
