"""What passes through an allowed connection: everything, except a request for another site."""

import contextlib
import random
import shlex
import ssl

import h2.connection
import pytest

from harness.host import probe, python
from harness.lab import API, OTHER_PUBLIC, PRIVATE, PUBLIC, allow, curl
from harness.mocks import CompanyProxy, Recorder
from harness.observe import PATIENCE

pytestmark = [pytest.mark.portable, pytest.mark.any_engine, pytest.mark.needs("curl")]


def get(name, path="/"):
    return f"GET {path} HTTP/1.1\r\nHost: {name}\r\n\r\n".encode()


def record(lab, port):
    recorder = Recorder()
    lab.dns.records[API] = PUBLIC
    lab.serve(recorder.handle, PUBLIC, port)
    return recorder


@pytest.mark.requires("bulk")
def test_50_mb_each_way_over_a_half_closed_connection(host, lab, gateway):
    record(lab, 7000)
    data = b"\0" + random.randbytes(50_000_000)
    result = host.inside(probe("dial", API, 7000), *gateway, *allow(f"{API}:7000"), input=data)
    assert (result.code, len(result.stdout), result.stdout == data) == (0, len(data), True)


@pytest.mark.requires("bulk")
def test_50_mb_each_way_over_http(host, lab, gateway):
    site = lab.site(API)
    site.pages["/big"] = data = random.randbytes(50_000_000)
    host.write("upload", data[::-1])
    result = host.inside(curl("--data-binary", "@upload", f"{API}/big"), *gateway, *allow(API))
    assert (result.stdout == data, site.requests[0].body == data[::-1]) == (True, True)


def test_server_may_speak_first_and_the_client_briefly(host, lab, gateway):
    def chat(connection):
        connection.sendall(b"220 ready\n")
        connection.sendall(b"got %s\n" % connection.recv(100).strip())

    lab.dns.records[API] = PUBLIC
    lab.serve(chat, PUBLIC, 2525)
    client = host.spawn(host.run_argv(probe("dial", API, 2525), *gateway, *allow(f"{API}:2525")))
    assert client.stdout.readline() == b"220 ready\n"
    client.stdin.write(b"PING\r\n")
    client.stdin.flush()
    assert client.stdout.readline() == b"got PING\n"


@pytest.mark.requires("transparent_gateway")
def test_500_connections_at_once(host, lab):
    record(lab, 7000)
    source = f"""
import socket
clients = [socket.create_connection(("{API}", 7000)) for _ in range(500)]
for n, client in enumerate(clients):
    client.sendall(b"\\0%d" % n)
for client in clients:
    client.shutdown(socket.SHUT_WR)
print(sum(client.recv(9) == b"\\0%d" % n for n, client in enumerate(clients)))
"""
    low_limit = ["bash", "-c", 'ulimit -Sn 1024 && exec "$@"', "bash"]
    assert host.outside(low_limit + host.run_argv(python(source), *allow(f"{API}:7000"))).ok() == (
        "500"
    )


def test_tls_for_another_site_is_cut(host, lab, gateway):
    site = lab.site(API, "evil.test", ports=(443,))
    lab.trust_sites()
    fetch = curl("--connect-to", f"evil.test:443:{API}:443", "https://evil.test/")
    result = host.inside(fetch, *gateway, *allow(API))
    assert (result.failed, site.requests) == (True, [])
    assert "--allow-host evil.test" in result.err
    assert host.inside(fetch, *gateway, *allow(API, "evil.test")).ok() == "hello"


def client_hello_in_pieces(name):
    """A ClientHello spread over many small TLS records, which is legal."""
    sent = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, False, name)
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    hello = sent.read()
    pieces = [hello[start : start + 7] for start in range(5, len(hello), 7)]
    return b"".join(hello[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


@pytest.mark.requires("native")
def test_site_name_is_found_in_a_fragmented_tls_hello(host, lab, gateway):
    recorder = record(lab, 443)
    dial, flags = probe("dial", API, 443), [*gateway, *allow(API)]
    host.inside(dial, *flags, input=client_hello_in_pieces("evil.test"))
    assert recorder.received == b""
    hello = client_hello_in_pieces(API)
    assert host.inside(dial, *flags, input=hello).stdout == hello


def test_http_for_another_site_is_cut(host, lab, gateway):
    site = lab.site(API, "evil.test")
    fetch = curl("--header", "Host: evil.test", API)
    result = host.inside(fetch, *gateway, *allow(API))
    assert (result.failed, site.requests) == (True, [])
    assert "--allow-host evil.test" in result.err
    assert host.inside(fetch, *gateway, *allow(API, "evil.test")).ok() == "hello"


@pytest.mark.requires("native")
@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET / HTTP/1.1\r\nhOsT:\tevil.test\r\n\r\n",
        b"GET / HTTP/1.1\nHost: evil.test\n\n",
        f"GET / HTTP/1.1\r\nHost: {API}\r\nHost: evil.test\r\n\r\n".encode(),
        f"GET / HTTP/1.1\r\nX-Padding: {'x' * 40_000}\r\nHost: evil.test\r\n\r\n".encode(),
        get(API, "http://evil.test/"),
        get(API) + get("evil.test"),
    ],
    ids=["odd-case", "bare-newlines", "two-hosts", "late-host", "absolute-url", "pipelined"],
)
def test_other_site_is_noticed_however_the_request_is_spelled(host, lab, gateway, request_bytes):
    site = lab.site(API)
    host.inside(probe("dial", API, 80), *gateway, *allow(API), input=request_bytes)
    assert "evil.test" not in str(site.requests)
    host.outside(probe("dial", API, 80), input=request_bytes).ok()
    assert "evil.test" in str(site.requests)


@pytest.mark.any_engine
def test_no_odd_request_takes_another_sites_name_to_any_port(host, lab, gateway):
    recorder, evil = record(lab, 7000), get("evil.test")
    spellings = [
        b"A" * 65 + evil,
        b"A" * 300_000 + evil,
        b"\0(" + evil,
        b"\r\n \x0b" + evil,
        b"PROXY UNKNOWN\r\n" + evil,
        b"GET /\r\nHost: evil.test\r\n\r\n",
        b"GET http://evil.test/ HTTP/1.0",
        get(API)[:-2] + b"Upgrade: other\r\n\r\n" + evil,
        get(API)[:-2] + b"Content-Length: %d\r\n\r\n" % len(evil) + evil,
    ]
    good = b"A" * 65 + get(API)
    for number, request in enumerate([*spellings, good]):
        host.write(f"request-{number}", request)
    dial = shlex.join(probe("dial", API, 7000))
    host.inside(f"for it in request-*; do {dial} < $it; done", *gateway, *allow(f"{API}:7000"))
    assert good in recorder.received
    assert b"evil" not in recorder.received


@pytest.mark.any_engine
@pytest.mark.parametrize("port", [80, 50051])
def test_each_request_of_http2_without_tls_is_checked(host, lab, gateway, port):
    client = h2.connection.H2Connection()
    client.initiate_connection()

    def request(stream, site):
        fields = {":method": "POST", ":scheme": "http", ":authority": site, ":path": "/"}
        client.send_headers(stream, fields.items())
        client.send_data(stream, get("evil.test") * 400, end_stream=True)
        return client.data_to_send()

    recorder = record(lab, port)
    good, evil = request(1, API) + request(3, API), request(5, "evil.test")
    dial, flags = probe("dial", API, port), [*gateway, *allow(f"{API}:{port}")]
    assert host.inside(dial, *flags, input=good).stdout == good
    recorder.received.clear()
    assert "--allow-host evil.test" in host.inside(dial, *flags, input=good + evil).err
    assert good.startswith(recorder.received)


@pytest.mark.requires("native")
def test_protocol_that_its_server_has_confirmed_may_carry_a_request_as_data(host, lab, gateway):
    def store(connection):
        connection.recv(100)
        connection.sendall(b"+PONG\r\n")
        Recorder().handle(connection)

    lab.dns.records[API] = PUBLIC
    lab.serve(store, PUBLIC, 6379)
    client = host.spawn(host.run_argv(probe("dial", API, 6379), *gateway, *allow(f"{API}:6379")))
    client.stdin.write(b"PING\r\n")
    client.stdin.flush()
    assert client.stdout.readline() == b"+PONG\r\n"
    assert client.communicate(get("evil.test"), PATIENCE)[0] == get("evil.test")


@pytest.mark.requires("native")
@pytest.mark.parametrize(("second", "served"), [(API, [API, API]), ("evil.test", [API])])
def test_second_request_of_a_kept_connection_is_checked(host, lab, gateway, second, served):
    site = lab.site(API)
    client = host.spawn(host.run_argv(probe("dial", API, 80), *gateway, *allow(API)))
    client.stdin.write(get(API))
    client.stdin.flush()
    assert b"hello\n" in iter(client.stdout.readline, b"")
    client.communicate(get(second), PATIENCE)
    assert site.hosts == served


def test_second_request_to_the_http_proxy_is_checked_and_routed(host, lab):
    first, second = lab.site(API, "evil.test"), lab.site("other.test", address=OTHER_PUBLIC)
    flags = ["--network-mode=proxy", *allow(API, "other.test")]
    host.inside(curl(API, "other.test", "evil.test"), *flags)
    assert (first.hosts, second.hosts) == ([API], ["other.test"])


@pytest.mark.requires("native")
@pytest.mark.parametrize("framing", [[], ["-H", "Transfer-Encoding: chunked"]], ids=len)
def test_body_that_looks_like_a_request_is_only_a_body(host, lab, gateway, framing):
    site = lab.site(API)
    body = host.write("body", get("evil.test")).read_bytes()
    host.inside(curl(*framing, "--data-binary", "@body", API, API), *gateway, *allow(API)).ok()
    assert [request.body for request in site.requests] == [body, body]


def test_upgraded_connection_carries_anything(host, lab, gateway):
    def upgrade(connection):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        Recorder().handle(connection)

    lab.dns.records[API] = PUBLIC
    lab.serve(upgrade, PUBLIC, 80)
    client = host.spawn(host.run_argv(probe("dial", API, 80), *gateway, *allow(API)))
    client.stdin.write(get(API)[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
    client.stdin.flush()
    assert b"\r\n" in iter(client.stdout.readline, b"")
    frames = b"\x82" + random.randbytes(100_000)
    assert client.communicate(frames, PATIENCE)[0] == frames


def test_hosts_ca_bundle_works_inside_and_opens_nothing_else(host, lab, gateway):
    lab.site(API, ports=(443,))
    fetch, flags = curl(f"https://{API}/"), [*gateway, *allow(API)]
    assert host.inside(fetch, *flags).code == 60, "the certificate must be checked end to end"
    key = host.plant(lab.trust_sites().with_name("ca.key"))
    assert host.inside(fetch, *flags).ok() == "hello"
    assert host.inside(["cat", key.path], *flags).failed


class TestBehindACompanyProxy:
    @pytest.fixture
    def proxy(self, host, lab):
        proxy = CompanyProxy(lab, PUBLIC)
        lab.serve(proxy.handle, PRIVATE, 3128)
        lab.trust_sites()
        host.env["HTTPS_PROXY"] = f"http://tess:canary@{PRIVATE}:3128"
        return proxy

    @pytest.mark.parametrize("resolves", [True, False], ids=["with-dns", "without-dns"])
    def test_allowed_traffic_goes_through_it(self, host, lab, gateway, proxy, resolves):
        lab.site(*[API] * resolves, ports=(443,))
        assert host.inside(curl(f"https://{API}/"), *gateway, *allow(API)).ok() == "hello"
        (head,) = proxy.heads
        assert head.startswith(f"CONNECT {API}:443 ")
        assert "Basic dGVzczpjYW5hcnk=" in head

    def test_denied_traffic_never_reaches_it(self, host, lab, gateway, proxy):
        lab.site(API, "evil.test", ports=(443,))
        for route in ([], ["--proxy", host.env["HTTPS_PROXY"]]):
            assert host.inside(curl(*route, "https://evil.test/"), *gateway, *allow(API)).failed
        assert proxy.heads == []
        host.outside(curl("https://evil.test/")).ok()
        assert proxy.heads

    @pytest.mark.usefixtures("proxy")
    def test_its_password_stays_outside(self, host, gateway):
        assert "canary" in host.outside(["env"]).ok()
        assert "canary" not in host.inside(["env"], *gateway, *allow(API)).ok()

    @pytest.mark.requires("native")
    @pytest.mark.parametrize("exception", [API, "other.test, .example.test", "*"])
    def test_no_proxy_goes_direct(self, host, lab, gateway, proxy, exception):
        lab.site(API, ports=(443,))
        host.env["NO_PROXY"] = exception
        assert host.inside(curl(f"https://{API}/"), *gateway, *allow(API)).ok() == "hello"
        assert proxy.heads == []
