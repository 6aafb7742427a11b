"""The server on loopback that `traffic_client` talks to."""

import select
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from bench.traffic_client import (
    DOWNLOAD,
    ECHO,
    GATHER,
    PATIENCE,
    UPLOAD,
    drain,
    pour,
    receive_amount,
    send_amount,
)


@contextmanager
def serving() -> Iterator[int]:
    """Yields the port. A thread will do, as the main one only waits while a client measures."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=_serve, args=(listener,), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _serve(listener: socket.socket) -> None:
    # After an error the client finds its connection closed, and reports that.
    with suppress(OSError), listener.dup() as own:
        while True:
            with own.accept()[0] as connection, suppress(OSError):
                _answer(own, connection)


def _answer(listener: socket.socket, connection: socket.socket) -> None:
    action = connection.recv(1)
    if action == ECHO:
        connection.sendall(ECHO)
        return
    amount = receive_amount(connection)
    if action == DOWNLOAD:
        pour(connection, amount)
    elif action == UPLOAD:
        send_amount(connection, drain(connection))
    elif action == GATHER:
        _gather(listener, connection, amount)


def _gather(listener: socket.socket, first: socket.socket, wanted: int) -> None:
    """Answers nobody until all have come, or no more do."""
    with ExitStack() as stack:
        connections = [first]
        while len(connections) < wanted and select.select([listener], [], [], PATIENCE)[0]:
            connections.append(stack.enter_context(listener.accept()[0]))
            connections[-1].recv(1)
            receive_amount(connections[-1])
        for connection in connections:
            connection.sendall(GATHER)
        # Any that come late must not start a gathering of their own, and count as simultaneous.
        if len(connections) < wanted:
            listener.shutdown(socket.SHUT_RDWR)
