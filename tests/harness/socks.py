"""A SOCKS5 proxy for `harness.lab`, which takes every connection to one address."""

import select
import socket
import ssl

from harness.lab import OTHER_PUBLIC, PUBLIC
from harness.mocks import authority

PROXY = "proxy.example.test"


class SocksProxy:
    def __init__(self, lab, port=1080, *, login=None, tls=False):
        self.lab, self.login, self.tls = lab, login, tls
        self.address = f"{PROXY}:{port}"
        self.asked = []
        self.carried = bytearray()
        lab.dns.records[PROXY] = OTHER_PUBLIC
        lab.serve(self._handle, OTHER_PUBLIC, port)

    def _handle(self, connection):
        if not self.tls:
            return self._serve(connection)
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            return self._serve(secured)

    def _serve(self, client):
        with client.makefile("rb", buffering=0) as stream:
            destination = self._negotiate(client, stream.read)
        if not destination:
            return
        self.asked.append("{}:{}".format(*destination))
        with self.lab.connect(destination[1], PUBLIC) as server:
            client.sendall(b"\5\0\0\3\4here\0\0")
            self._relay(client, server)

    def _negotiate(self, client, read):
        def counted():
            return read(read(1)[0])

        assert read(1) == b"\5"
        method = 2 if self.login else 0
        if method not in counted():
            return client.sendall(b"\5\xff")
        client.sendall(bytes([5, method]))
        if self.login:
            assert read(1) == b"\1"
            if (counted().decode(), counted().decode()) != self.login:
                return client.sendall(b"\1\1")
            client.sendall(b"\1\0")
        assert read(3) == b"\5\1\0"
        host = counted().decode() if read(1) == b"\3" else socket.inet_ntoa(read(4))
        return host, int.from_bytes(read(2))

    def _relay(self, client, server):
        """On one thread, since a TLS socket cannot be shared. It ends when the server does."""
        sources = [client, server]
        while True:
            is_pending = isinstance(client, ssl.SSLSocket) and client.pending()
            source = client if is_pending else select.select(sources, [], [])[0][0]
            data = source.recv(1 << 16)
            self.carried += data
            if data:
                (server if source is client else client).sendall(data)
            elif source is server:
                return
            else:
                sources.remove(client)
                server.shutdown(socket.SHUT_WR)
