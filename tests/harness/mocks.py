"""Servers for `harness.lab`. Each records what reached it."""

import contextlib
import datetime
import functools
import socket
import ssl
import struct
import tempfile
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CERTIFIED_NAMES = (
    "*.example.test",
    "api.example.com",
    "evil.test",
    "*.dkr.ecr.eu-west-1.amazonaws.com",
    "api.ecr.eu-west-1.amazonaws.com",
    "api.ecr.cn-north-1.amazonaws.com.cn",
)


class Dns:
    """A record is an address, or a list of them that is used up one answer at a time."""

    def __init__(self):
        self.records = {}
        self.asked = []

    def answer(self, query):
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode().lower())
            end += 1 + length
        name, wants_ipv4 = ".".join(labels), query[end + 1 : end + 3] == b"\0\1"
        self.asked.append(name)
        address, record = self.records.get(name), b""
        if address and wants_ipv4:
            if isinstance(address, list):
                address = address.pop(0) if len(address) > 1 else address[0]
            record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        header = struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        return query[:2] + header + query[12 : end + 5] + record


@dataclass
class Seen:
    host: str
    path: str
    body: bytes


class Site:
    """A web server with keep-alive, for `pages`: a path and its content."""

    def __init__(self):
        self.pages = {"/": b"hello\n"}
        self.requests = []

    @property
    def hosts(self):
        return [request.host for request in self.requests]

    def handle(self, connection):
        _Handler(connection, ("lab", 0), self)

    def handle_tls(self, connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            self.handle(secured)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path = urlsplit(self.path).path
        host = ",".join(self.headers.get_all("Host", []))
        self.server.requests.append(Seen(host, self.path, self._read_body()))
        page = self.server.pages.get(path)
        self.send_response(404 if page is None else 200)
        self.send_header("Content-Type", "text/html" if path.endswith("/") else "text/plain")
        self.send_header("Content-Length", str(len(page or b"")))
        self.end_headers()
        self.wfile.write(page or b"")

    def do_POST(self):
        self.do_GET()

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline().strip() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


class Recorder:
    """Keeps all that each connection sends, and once that has ended, sends it back."""

    def __init__(self):
        self.received = bytearray()

    def handle(self, connection):
        data = bytearray()
        while chunk := connection.recv(1 << 16):
            data += chunk
            self.received += chunk
        connection.sendall(data)


class CompanyProxy:
    """An HTTP proxy that takes every CONNECT to one address, whatever name it asks for."""

    def __init__(self, lab, address):
        self.lab = lab
        self.address = address
        self.heads = []

    def handle(self, connection):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
            head += byte
        self.heads.append(head.decode())
        port = int(head.split()[1].rpartition(b":")[2])
        upstream = self.lab.connect(port, self.address)
        connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        threading.Thread(target=_relay, args=(connection, upstream), daemon=True).start()
        _relay(upstream, connection)


def _relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@dataclass
class Authority:
    bundle: bytes
    certificate_and_key: bytes

    def context(self, *protocols):
        """For a server that offers these by ALPN."""
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.set_alpn_protocols(protocols)
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.certificate_and_key)
            file.flush()
            server.load_cert_chain(file.name)
        return server

    @functools.cached_property
    def server(self):
        return self.context()


@functools.cache
def authority():
    """A throw-away CA, and a server's TLS context that it has certified."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name = x509.Name.from_rfc4514_string("CN=Tideyard test CA")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def certify(name, public_key, *extensions):
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(ca_name, name, public_key, serial, now - day, now + day)
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    bundle = certify(
        ca_name,
        ca_key.public_key(),
        x509.BasicConstraints(ca=True, path_length=0),
        x509.KeyUsage(*[False] * 5, True, True, False, False),  # Signs certificates and CRLs.
        x509.SubjectKeyIdentifier.from_public_key(ca_key.public_key()),
    )
    certificate = certify(
        x509.Name.from_rfc4514_string("CN=mock"),
        key.public_key(),
        x509.SubjectAlternativeName([x509.DNSName(name) for name in CERTIFIED_NAMES]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Authority(bundle, certificate + private)
