"""Sends requests as they are written, each on a new connection, and prints the answers as JSON.

Each argument is JSON: `to` as HOST:PORT, `send`, and optionally `sni` (null for plain text).
`$KEY` stands for that variable, and `$PAUSE` starts another write. A cut connection gives "".
"""

import json
import os
import socket
import ssl
import sys
from urllib.parse import urlsplit


def connect(host, port):
    if "HTTPS_PROXY" not in os.environ or host == "localhost":
        return socket.create_connection((host, port), 20)
    proxy = urlsplit(os.environ["HTTPS_PROXY"])
    connection = socket.create_connection((proxy.hostname, proxy.port), 20)
    connection.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode())
    if b" 200 " not in connection.recv(4096):
        raise ConnectionRefusedError
    return connection


def exchange(case):
    host, port = case["to"].split(":")
    answer = b""
    try:
        connection = connect(host, int(port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if name := case.get("sni", host):
            connection = CONTEXT.wrap_socket(connection, server_hostname=name)
        with connection:
            for piece in case["send"].replace("$KEY", os.environ.get("KEY", "")).split("$PAUSE"):
                connection.sendall(piece.encode("latin-1"))
            while chunk := connection.recv(1 << 16):
                answer += chunk
    except (ConnectionError, ssl.SSLError):
        pass
    return answer.decode("latin-1")


CONTEXT = ssl.create_default_context()
CONTEXT.check_hostname = False
print(json.dumps([exchange(json.loads(case)) for case in sys.argv[1:]]))
