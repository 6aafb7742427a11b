"""The server on loopback that `https_client` talks to. It answers only to the real key."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.https_client import drain, pour, read_head
from bench.lab import Lab

KEY = "sk-bench-5d1c0e7a93b64f28a07c41e9d3b8f625"


@contextmanager
def serving(lab: Lab) -> Iterator[tuple[int, Path]]:
    """Yields the port, and the certificate to trust."""
    certificate, private = lab.directory / "mock.pem", lab.directory / "mock.key"
    request = (
        "req -x509 -nodes -days 1 -subj /CN=localhost -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    )
    extensions = "-addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE"
    files = ("-out", certificate, "-keyout", private)
    lab.command("openssl", *request.split(), *extensions.split(), *files).output()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_accept, args=(listener, context), daemon=True).start()
        try:
            yield listener.getsockname()[1], certificate
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, context: ssl.SSLContext) -> None:
    with suppress(OSError):
        while True:
            connection = listener.accept()[0]
            threading.Thread(target=_answer, args=(connection, context), daemon=True).start()


def _answer(plain: socket.socket, context: ssl.SSLContext) -> None:
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with (
        suppress(OSError),
        context.wrap_socket(plain, server_side=True) as connection,
        connection.makefile("rb") as reader,
    ):
        while (head := read_head(reader))[0]:
            words, headers = head
            drain(reader, int(headers.get(b"content-length", 0)))
            status = 200 if headers[b"authorization"] == f"Bearer {KEY}".encode() else 401
            size = int(words[1][1:])
            connection.sendall(f"HTTP/1.1 {status} -\r\nContent-Length: {size}\r\n\r\n".encode())
            pour(connection, size)
