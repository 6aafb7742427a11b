"""An API for `harness.lab`, for tests of secrets and request rules. It records what reached it."""

import base64
import hashlib
import json
import socket
import struct
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events

from harness.host import probe
from harness.lab import API, PUBLIC
from harness.mocks import authority

VALUE = "sk-real-0f3c9a7e51b2d8460c1e"
SECRET = f"--secret=KEY@{API}"
BEARER = '-H "Authorization: Bearer $KEY"'
CURL = "curl -sS --max-time 20"


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


@dataclass
class Received:
    method: str
    target: str
    headers: Message
    body: bytes = b""
    protocol: str = "http/1.1"
    trailers: dict = field(default_factory=dict)


class Api:
    """Answers `ok`, unless `routes` has a function for the path. That is given the `Handler`."""

    def __init__(self, lab, *names, address=PUBLIC, tls=(443,), plain=(80,), certifier=None):
        self.requests = []
        self.routes = {}
        self.connections = 0
        self.context = (certifier or authority()).context("http/1.1")
        lab.dns.records |= dict.fromkeys(names, address)
        for port in tls:
            lab.serve(self._handle_tls, address, port)
        for port in plain:
            lab.serve(self.handle_plain, address, port)

    def speak(self, *protocols):
        """Over HTTP/2 it is a gRPC server that echoes each message, and then `authorization`."""
        self.context = authority().context(*protocols)

    def sent(self, header="Authorization"):
        return [request.headers[header] for request in self.requests]

    @property
    def lines(self):
        return [f"{request.method} {request.target}" for request in self.requests]

    def _handle_tls(self, connection):
        with self.context.wrap_socket(connection, server_side=True) as secured:
            is_http2 = secured.selected_alpn_protocol() == "h2"
            (self._handle_http2 if is_http2 else self._handle)(secured)

    def handle_plain(self, connection):
        is_http2 = connection.recv(4, socket.MSG_PEEK) == b"PRI "
        (self._handle_http2 if is_http2 else self._handle)(connection)

    def _handle(self, connection):
        self.connections += 1
        Handler(connection, ("lab", 0), self)

    def _handle_http2(self, connection):
        self.connections += 1
        settings = h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        peer, streams = h2.connection.H2Connection(settings), {}
        peer.initiate_connection()
        while data := connection.recv(1 << 16):
            for event in peer.receive_data(data):
                self._on_event(peer, streams, event)
            connection.sendall(peer.data_to_send())

    def _on_event(self, peer, streams, event):
        stream = getattr(event, "stream_id", None)
        match event:
            case h2.events.RequestReceived():
                headers = Message()
                for name, value in event.headers:
                    headers[name] = value
                request = Received(headers[":method"], headers[":path"], headers, protocol="h2")
                streams[stream] = request
                self.requests.append(request)
                peer.send_headers(
                    stream, [(":status", "200"), ("content-type", "application/grpc")]
                )
            case h2.events.DataReceived():
                peer.acknowledge_received_data(event.flow_controlled_length, stream)
                streams[stream].body += event.data
                peer.send_data(stream, event.data)
            case h2.events.TrailersReceived():
                streams[stream].trailers = dict(event.headers)
            case h2.events.StreamEnded():
                login = streams[stream].headers["authorization"] or ""
                peer.send_data(stream, struct.pack(">BI", 0, len(login)) + login.encode())
                trailers = [("grpc-status", "0"), ("grpc-message", login)]
                peer.send_headers(stream, trailers, end_stream=True)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._answer

    def _answer(self):
        self.body = b"".join(self._body())
        self.server.requests.append(Received(self.command, self.path, self.headers, self.body))
        route = self.server.routes.get(urlsplit(self.path).path, lambda _: self.reply(b"ok\n"))
        route(self)

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline().strip() or b"0", 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def start(self, status=200, headers=(), reason=None):
        self.send_response(status, reason)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body, status=200, headers=(), reason=None):
        self.start(status, {"Content-Length": len(body), **dict(headers)}, reason)
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, headers=(), trailers=""):
        self.start(200, {"Transfer-Encoding": "chunked", **dict(headers)})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(f"0\r\n{trailers}\r\n".encode())

    def accept_websocket(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        proof = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Accept": proof}
        self.start(101, headers)
        self.close_connection = True

    def send_frame(self, first, payload):
        length = len(payload)
        digits = bytes([length]) if length < 126 else struct.pack(">BQ", 127, length)
        self.wfile.write(bytes([first]) + digits + payload)

    def log_message(self, *_):
        pass


def serve_api(lab, *names, **options):
    """With a user who trusts it, and has `VALUE` in the variable `KEY`."""
    lab.trust_sites()
    lab.host.env["KEY"] = VALUE
    return Api(lab, *names or [API], **options)


def request(line, *headers, host=API, body=""):
    """For `exchange`."""
    lines = [f"{line} HTTP/1.1", f"Host: {host}", "Connection: close", *headers]
    return "\r\n".join([*lines, "", body])


def exchange(host, cases, *flags):
    """Returns the answers and stderr. A case is a request for the API, or as the probe takes it."""
    cases = [{"to": f"{API}:443"} | ({"send": it} if isinstance(it, str) else it) for it in cases]
    result = host.inside(probe("exchange", *map(json.dumps, cases)), *flags)
    return json.loads(result.ok()), result.err


def statuses(answers):
    """None where the connection was cut."""
    return [int(answer.split()[1]) if answer else None for answer in answers]
