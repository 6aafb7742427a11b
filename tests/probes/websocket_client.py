"""Opens a WebSocket to HOST with $KEY, sends a frame, and prints the server's messages as JSON."""

import json
import os
import socket
import ssl
import sys

host, path = sys.argv[1:]
plain = socket.create_connection((host, 443), 20)
stream = ssl.create_default_context().wrap_socket(plain, server_hostname=host).makefile("rwb")
handshake = [
    f"GET {path} HTTP/1.1",
    f"Host: {host}",
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Extensions: permessage-deflate",
    f"Authorization: Bearer {os.environ['KEY']}",
]
stream.write("\r\n".join([*handshake, "", ""]).encode())
stream.flush()
head = b"".join(iter(stream.readline, b"\r\n"))
assert head.startswith(b"HTTP/1.1 101"), head
assert b"sec-websocket-accept" in head.lower()
stream.write(b"\x81\x82\0\0\0\0hi")
stream.flush()

messages, unfinished = [], b""
while start := stream.read(2):
    width = {126: 2, 127: 8}.get(start[1])
    payload = stream.read(int.from_bytes(stream.read(width), "big") if width else start[1])
    if start[0] & 8:
        messages.append(payload.decode())
        continue
    unfinished += payload
    if start[0] & 0x80:
        messages.append(unfinished.decode())
        unfinished = b""
print(json.dumps([os.environ["KEY"], messages]))
