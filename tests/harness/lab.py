"""A network namespace for one test, with no route out, in which Tideyard and the mocks all run.

The mocks are threads of the test, on sockets that were made in the namespace. Those at public
addresses are in a second one, since they stand for other machines.
"""

import contextlib
import os
import socket
import threading

from harness.host import probe, require
from harness.mocks import Dns, Site, authority
from harness.observe import PATIENCE

# These exist only in the test's namespaces. The ranges set aside for documentation would not do
# for the public ones, as Tideyard rightly does not count them as public.
PUBLIC = "11.22.33.44"
OTHER_PUBLIC = "11.22.33.45"
REMOTE = (PUBLIC, OTHER_PUBLIC)
OWN_PUBLIC = "11.22.44.1"
PRIVATE = "10.77.0.5"
RESOLVER = "127.0.0.53"
ETC = {
    "hosts": "127.0.0.1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "resolv.conf": f"nameserver {RESOLVER}\n",
}
CA_VARIABLES = (
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)
API = "api.example.test"


def curl(*arguments):
    return ["curl", "--silent", "--show-error", "--fail", "--max-time", "20", *arguments]


def allow(*hosts):
    return [f"--allow-host={host}" for host in hosts]


class Lab:
    def __init__(self, host):
        require("ip", "nsenter", "setpriv", "unshare")
        self.host = host
        for name, content in ETC.items():
            host.write(host.root / "etc" / name, content)
        self._control, theirs = socket.socketpair()
        host.enter_context(self._control)
        own_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        hold = probe("hold_network", host.root / "etc", f"{OWN_PUBLIC},{PRIVATE}", ",".join(REMOTE))
        with theirs:
            self._holder = host.spawn_as_tester(
                ["unshare", *own_user, "--net", "--mount", *hold], stdin=theirs
            )
        self.dns = Dns()
        self._start_dns()
        host.lab = self
        host.backend.enter(self)

    def command_prefix(self):
        own_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._holder.pid}", *own_user, "--net", "--mount"]

    def socket(self, kind=socket.SOCK_STREAM, *, remote=False):
        self._control.send(bytes([kind, remote]))
        _, (descriptor,), _, _ = socket.recv_fds(self._control, 1, 1)
        os.set_inheritable(descriptor, False)
        return self.host.enter_context(socket.socket(fileno=descriptor))

    def connect(self, port, address="127.0.0.1"):
        connection = self.socket()
        connection.settimeout(PATIENCE)
        connection.connect((address, port))
        return connection

    def serve(self, handle, address, port):
        """Calls `handle` with each connection, on a thread of its own."""
        listener = self.socket(remote=address in REMOTE)
        listener.bind((address, port))
        listener.listen(1024)

        def serve_one(connection):
            with connection, contextlib.suppress(OSError):
                handle(connection)

        def accept():
            connection, _ = listener.accept()
            threading.Thread(target=serve_one, args=(connection,), daemon=True).start()

        self.repeat(accept, listener)

    def site(self, *names, address=PUBLIC, ports=(80,)):
        """Starts a web server, and points `names` at it. On port 443 it speaks TLS."""
        site = Site()
        self.dns.records |= dict.fromkeys(names, address)
        for port in ports:
            self.serve(site.handle_tls if port == 443 else site.handle, address, port)
        return site

    def trust_sites(self):
        """Gives the user a private CA bundle, as a company would."""
        bundle = self.host.write(self.host.home / "certificates/ca.pem", authority().bundle)
        self.host.env |= dict.fromkeys(CA_VARIABLES, str(bundle))
        return bundle

    def _start_dns(self):
        server = self.socket(socket.SOCK_DGRAM)
        server.bind((RESOLVER, 53))

        def answer():
            query, client = server.recvfrom(4096)
            if not query:
                raise ConnectionAbortedError
            server.sendto(self.dns.answer(query), client)

        self.repeat(answer, server)

    def repeat(self, step, server):
        """Runs `step` in the background until the test ends, when `server` is shut down."""

        def loop():
            with contextlib.suppress(OSError):
                while True:
                    step()

        def stop():
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            thread.join(PATIENCE)

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        self.host.callback(stop)
