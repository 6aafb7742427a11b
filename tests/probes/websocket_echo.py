"""`PORT` serves one WebSocket on 127.0.0.1, and echoes its short messages."""

import base64
import hashlib
import socket
import sys

GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
connection, _ = listener.accept()
stream = connection.makefile("rb")
headers = dict(line.strip().partition(b": ")[::2] for line in iter(stream.readline, b"\r\n"))
accept = base64.b64encode(hashlib.sha1(headers[b"Sec-WebSocket-Key"] + GUID).digest())
connection.sendall(
    b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
)
while head := stream.read(6):
    length, mask = head[1] & 0x7F, head[2:]
    text = bytes(byte ^ mask[n % 4] for n, byte in enumerate(stream.read(length)))
    connection.sendall(bytes([head[0], length]) + text)
