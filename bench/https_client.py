"""The secrets group's client. It runs inside a sandbox too, so it imports nothing of ours.

Given a port, it reads lines of `ACTION AMOUNT`, and answers each with the seconds that it took.
"""

import io
import os
import socket
import ssl
import sys
import time

BLOCK = 1 << 20


def pour(connection: socket.socket, size: int) -> None:
    # Random, so that the gateway's search for the secret has real work to do.
    for sent in range(0, size, BLOCK):
        connection.sendall(NOISE[: size - sent])


def drain(reader: io.BufferedReader, size: int) -> None:
    while size:
        if not (received := reader.readinto(SCRATCH[:size])):
            raise ConnectionError(f"{size} bytes are missing")
        size -= received


def read_head(reader: io.BufferedReader) -> tuple[list[bytes], dict[bytes, bytes]]:
    """The words of the first line, and the headers. Both are empty at the end."""
    words, headers = reader.readline().split(), {}
    while line := reader.readline().strip():
        name, _, value = line.partition(b":")
        headers[name.lower()] = value.strip()
    return words, headers


class Connection:
    def __init__(self, context: ssl.SSLContext, port: int) -> None:
        plain = socket.create_connection(("127.0.0.1", port))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = port
        self.socket = context.wrap_socket(plain, server_hostname="localhost")
        self.reader = self.socket.makefile("rb")

    def exchange(self, up: int, down: int) -> None:
        self.socket.sendall(
            f"POST /{down} HTTP/1.1\r\nHost: localhost:{self.port}\r\nContent-Length: {up}\r\n"
            f"Authorization: Bearer {os.environ['BENCH_KEY']}\r\n\r\n".encode()
        )
        pour(self.socket, up)
        words, headers = read_head(self.reader)
        if words[1:2] != [b"200"] or int(headers[b"content-length"]) != down:
            sys.exit(f"the answer is {words}")
        drain(self.reader, down)

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


def main() -> None:
    context, port = ssl.create_default_context(), int(sys.argv[1])
    kept = Connection(context, port)
    for action, amount in map(str.split, sys.stdin):
        start = time.perf_counter()
        connection = Connection(context, port) if action == "connect" else kept
        connection.exchange(*((int(amount), 0) if action == "upload" else (0, int(amount))))
        seconds = time.perf_counter() - start
        if connection is not kept:
            connection.close()
        print(seconds, flush=True)


NOISE, SCRATCH = memoryview(os.urandom(BLOCK)), memoryview(bytearray(BLOCK))

if __name__ == "__main__":
    main()
