"""`HOST PORT` joins stdin and stdout to a TCP connection, by SOCKS5 if ALL_PROXY is set."""

import contextlib
import os
import socket
import sys
import threading
from urllib.parse import urlsplit


def through_socks(proxy, host, port):
    connection = socket.create_connection((proxy.hostname, proxy.port))
    connection.sendall(b"\x05\x01\x00")
    connection.recv(2, socket.MSG_WAITALL)
    connection.sendall(b"\x05\x01\x00\x03%c%s%s" % (len(host), host, port.to_bytes(2, "big")))
    reply = connection.recv(4, socket.MSG_WAITALL)
    if reply[:2] != b"\x05\x00":
        sys.exit(f"the proxy refused: {reply}")
    connection.recv({1: 4, 4: 16}[reply[3]] + 2, socket.MSG_WAITALL)
    return connection


def upload(connection):
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


host, port = sys.argv[1], int(sys.argv[2])
if "ALL_PROXY" in os.environ and host != "localhost":
    connection = through_socks(urlsplit(os.environ["ALL_PROXY"]), host.encode(), port)
else:
    connection = socket.create_connection((host, port))
threading.Thread(target=upload, args=(connection,), daemon=True).start()
while data := connection.recv(1 << 16):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
