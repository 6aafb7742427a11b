"""E2B's `egress_proxy`: a caller's SOCKS5 proxy for what its sandbox sends out."""

import hashlib
import random
import shlex
import socket
import time

import pytest
from e2b import ALL_TRAFFIC, Sandbox

from harness.api import BEARER, CURL, SECRET, VALUE, serve_api
from harness.e2b import E2bServer, failure, listed, out
from harness.lab import API, OTHER_PUBLIC, PRIVATE, PUBLIC, allow
from harness.mocks import Recorder, authority
from harness.observe import wait_until
from harness.socks import PROXY, SocksProxy

pytest_plugins = ["harness.e2b"]
pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("curl")]
OTHER = "other.example.test"
PASSWORD = "canary-5d1e77"
LOGIN = {"username": "ann", "password": PASSWORD}
ECHO = f"""
import hashlib, random, socket
connection = socket.create_connection(("{PUBLIC}", 7000))
connection.sendall(random.Random(1).randbytes(3_000_000))
connection.shutdown(socket.SHUT_WR)
print(hashlib.sha256(connection.makefile("rb").read()).hexdigest())
"""


def through(address, **options):
    return {"egress_proxy": {"address": address, **options}}


def test_allowed_connections_go_through_it_and_no_others(host, lab):
    site, local = lab.site(API, OTHER), lab.site(address="127.0.0.1", ports=[8000])
    proxy = SocksProxy(lab, login=("ann", PASSWORD))
    hidden = "known-to-the-proxy.test"
    E2bServer(host, *allow(proxy.address, API, OTHER, hidden, PUBLIC, "localhost:8000"))
    rules = {"allow_out": [API, hidden, PUBLIC, "127.0.0.1"], "deny_out": [ALL_TRAFFIC]}
    sandbox = Sandbox.create(network=rules | through(proxy.address, **LOGIN))
    assert out(sandbox, f"{CURL} {API} {hidden} {PUBLIC} localhost:8000").split() == ["hello"] * 4
    assert "own network rules" in failure(sandbox, f"{CURL} {OTHER}").stderr
    assert "not allowed" in failure(sandbox, f"{CURL} {API}:81").stderr
    assert proxy.asked == [f"{API}:80", f"{hidden}:80", f"{PUBLIC}:80"]
    assert (len(site.requests), len(local.requests)) == (3, 1)

    sandbox.update_network({})
    assert (out(sandbox, f"{CURL} {OTHER}"), len(proxy.asked)) == ("hello", 3)
    assert "egress_proxy" not in sandbox.get_info().network
    sandbox.update_network(through(proxy.address, **LOGIN))
    assert (out(sandbox, f"{CURL} {OTHER}"), proxy.asked[3:]) == ("hello", [f"{OTHER}:80"])


def test_it_lasts_and_its_password_is_never_shown(host, lab):
    lab.site(API)
    proxy, audit = SocksProxy(lab, login=("ann", PASSWORD)), host.elsewhere / "audit"
    flags = [*allow(proxy.address, API), f"--audit-log={audit}"]
    api = E2bServer(host, *flags)
    sandbox = Sandbox.create(network=through(proxy.address, **LOGIN))
    later = api.restart(*flags)
    sandbox = Sandbox.connect(sandbox.sandbox_id)
    assert (out(sandbox, f"{CURL} {API}"), proxy.asked) == ("hello", [f"{API}:80"])

    _, detail = later.api("GET", f"/sandboxes/{sandbox.sandbox_id}")
    assert detail["network"] == {"egressProxy": {"address": proxy.address, "username": "ann"}}
    assert PROXY in audit.read_text()
    assert PASSWORD not in api.log + later.log + audit.read_text() + out(sandbox, "env")
    stored = host.home.glob(".local/share/tideyard/serve/**/*")
    holders = [it for it in stored if it.is_file() and PASSWORD.encode() in it.read_bytes()]
    assert {it.stat().st_mode & 0o077 for it in holders} == {0}

    later.restart(*allow(API))
    with pytest.raises(Exception, match=r"403.*egress proxy"):
        Sandbox.connect(sandbox.sandbox_id)


def test_secrets_and_rules_hold_and_the_proxy_sees_no_value(host, lab):
    service, proxy = serve_api(lab, API, OTHER), SocksProxy(lab)
    E2bServer(host, SECRET, f"--allow-request=GET {OTHER}/", *allow(proxy.address))
    rules = {OTHER: [{"transform": {"headers": {"Authorization": "the-callers"}}}]}
    sandbox = Sandbox.create(network={"rules": rules} | through(proxy.address))
    out(sandbox, f"{CURL} {BEARER} https://{API}/; {CURL} https://{OTHER}/")
    out(sandbox, f"{CURL} {BEARER} http://{API}/; {CURL} -X DELETE https://{OTHER}/")
    assert (service.sent()[:2], set(service.lines)) == (
        [f"Bearer {VALUE}", "the-callers"],
        {"GET /"},
    )
    assert proxy.asked[:2] == [f"{API}:443", f"{OTHER}:443"]
    assert VALUE.encode() not in proxy.carried
    with pytest.raises(Exception, match=r"403.*secret"):
        sandbox.update_network(through(f"{API}:443"))


def test_over_tls(host, lab):
    service, proxy = serve_api(lab), SocksProxy(lab, login=("ann", PASSWORD), tls=True)
    lab.serve(Recorder().handle, PUBLIC, 7000)
    api = E2bServer(host, "--network", SECRET)
    sandbox = Sandbox.create(network=through(proxy.address, tls=True, **LOGIN))
    assert out(sandbox, f"{CURL} {BEARER} https://{API}/") == "ok"
    assert service.sent() == [f"Bearer {VALUE}"]

    tls = {
        "server_name": PROXY,
        "ca_cert": "\ufeff" + authority().bundle.decode().replace("\n", "\r\n"),
    }
    sandbox.update_network(through(f"{OTHER_PUBLIC}:1080", tls=tls, **LOGIN))
    digest = hashlib.sha256(random.Random(1).randbytes(3_000_000)).hexdigest()
    assert out(sandbox, f"python3 -c {shlex.quote(ECHO)}") == digest
    assert proxy.asked == [f"{API}:443", f"{PUBLIC}:7000"]
    _, detail = api.api("GET", f"/sandboxes/{sandbox.sandbox_id}")
    assert detail["network"]["egressProxy"]["tls"] == {"enabled": True, "serverName": PROXY}


def test_an_upload_outlives_its_connection_on_the_way_to_a_slow_proxy(host, lab):
    class SlowProxy(SocksProxy):
        received = None

        def _relay(self, client, server):
            # Below TLS, which has no way to end one direction alone.
            socket.socket.shutdown(client, socket.SHUT_WR)
            # For longer than a worker with no connection stays.
            time.sleep(2.5)
            self.received = len(client.makefile("rb").read())

    proxy, size = SlowProxy(lab, tls=True), 5_000_000
    lab.serve(Recorder().handle, PUBLIC, 7000)
    E2bServer(host, "--network")
    tls = {"ca_cert": authority().bundle.decode()}
    sandbox = Sandbox.create(network=through(proxy.address, tls=tls))
    out(sandbox, f"head -c {size} /dev/zero > /dev/tcp/{PUBLIC}/7000")
    wait_until(lambda: proxy.received is not None, "the proxy to have read all")
    assert proxy.received == size


def test_a_proxy_that_fails_fails_the_connection(host, lab):
    site, plain = lab.site(API), SocksProxy(lab, login=("ann", PASSWORD))
    secure = SocksProxy(lab, 1081, tls=True)
    lab.serve(lambda it: (it.recv(99), it.sendall(b"HTTP/1.1 400 No\r\n\r\n")), OTHER_PUBLIC, 3128)
    lab.dns.records["inside.test"] = PRIVATE
    E2bServer(host, "--network")
    sandbox = Sandbox.create()
    for network, cause in [
        (through(f"{PROXY}:9"), "Connection refused"),
        (through(f"{PROXY}:3128"), "it does not speak SOCKS5"),
        (through(plain.address), "it wants a login"),
        (through(plain.address, username="ann", password="wrong"), "it refused the username"),
        (through(f"{PROXY}:3128", tls=True), "TLS failed"),
        (through(secure.address, tls=True), "TLS failed: invalid peer certificate"),
        (
            through(
                secure.address,
                tls={"server_name": "a.test", "ca_cert": authority().bundle.decode()},
            ),
            "TLS failed: invalid peer certificate",
        ),
    ]:
        sandbox.update_network(network)
        said = failure(sandbox, f"{CURL} {API}").stderr
        assert f"the egress proxy {network['egress_proxy']['address']}: {cause}" in said
    sandbox.update_network(through(plain.address, **LOGIN))
    assert "not public" in failure(sandbox, f"{CURL} inside.test").stderr
    assert site.requests == plain.asked == secure.asked == []


def test_bad_proxies_are_refused(host, lab):
    lab.dns.records |= {"inside.example.test": PRIVATE, PROXY: OTHER_PUBLIC}
    E2bServer(host, *allow("*.example.test:1080"))
    good = f"{PROXY}:1080"
    for network, refusal in [
        (through("evil.test:1080"), "403.*--allow-host evil.test:1080"),
        (through(f"{PROXY}:1081"), "403.*--allow-host"),
        (through("localhost:1080"), "403.*--allow-host"),
        (through("inside.example.test:1080"), f"403.*is at {PRIVATE}"),
        (through("missing.example.test:1080"), "400.*does not resolve"),
        (through(PROXY), "400.*HOST:PORT"),
        (through(f"socks5://ann:{PASSWORD}@{good}"), "400.*HOST:PORT"),
        (through(good, password=PASSWORD), "400.*username"),
        (through(good, username="ann", password=PASSWORD * 20), "400.*255 bytes"),
        (through(good, tls={"ca_cert": "none"}), "400.*PEM"),
        (through(good, tls={"server_name": "a b"}), "400.*serverName"),
    ]:
        with pytest.raises(Exception, match=refusal) as caught:
            Sandbox.create(network=network)
        assert PASSWORD not in str(caught.value)
    assert listed() == []
    assert "evil.test" not in lab.dns.asked
