"""`https://` before `get_host`, with the local CA or the user's certificate."""

import datetime
import os
import re
import ssl
import subprocess
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from e2b import Sandbox

from harness.e2b import E2bServer, out, serve_files
from harness.host import python
from harness.lab import API, PRIVATE
from harness.mocks import authority
from harness.node import find_node

pytest_plugins = ["harness.e2b"]
pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("curl", "openssl")]
PEM = serialization.Encoding.PEM


def handshake(api, name, trusted):
    """Returns the names in the certificate, if a strict client accepts it."""
    context = ssl.create_default_context(cafile=trusted)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(api.connect(), server_hostname=name) as connection:
        return [value for _, value in connection.getpeercert()["subjectAltName"]]


def test_the_printed_variables_make_clients_trust_a_sandboxs_port(host, api, sandbox):
    sandbox.files.write("note", "hello")
    serve_files(api, sandbox)
    name = sandbox.get_host(8000)
    curl = ["curl", "-sS", f"https://{name}/note"]
    assert host.outside(curl, env=api.printed).ok() == "hello"
    assert "certificate" in host.outside(curl).err
    get = f"""require("https").get("https://{name}/note",
        {{ lookup: (_, options, done) => require("dns").lookup("127.0.0.1", options, done) }},
        (it) => it.pipe(process.stdout))"""
    assert subprocess.check_output([find_node(22), "-e", get], env=api.printed) == b"hello"

    # What a client loaded before a restart still holds after it.
    bundle = host.write("bundle.pem", Path(api.printed["SSL_CERT_FILE"]).read_bytes())
    api = api.restart()
    for own in name.partition(":")[0], "localhost", "127.0.0.1":
        assert handshake(api, own, bundle) == [own]
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(api, API, bundle)


@pytest.fixture
def plain_resolver(host, lab):
    (host.root / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")


@pytest.mark.usefixtures("plain_resolver")
def test_python_and_node_reach_a_port_where_the_host_does_not_resolve_its_name(host, lab):
    host.env["XDG_DATA_HOME"] = str(host.home / "my data")
    api, sandbox = E2bServer(host), Sandbox.create()
    sandbox.files.write("note", "hello")
    serve_files(api, sandbox)
    url = f"https://{sandbox.get_host(8000)}/note"
    exports = "".join(re.findall(r"^export .*\n", api.log, re.MULTILINE))
    in_shell = ["sh", "-ec", exports + 'exec "$@"', "sh"]

    get = python(f"import urllib.request as it; print(it.urlopen('{url}').read().decode())")
    assert "name resolution" in host.outside(get).err
    assert host.outside([*in_shell, *get]).ok() == "hello"
    # The user's own path and start-up code stay, and the working directory is not added.
    own = host.write(host.elsewhere / "sitecustomize.py", "print('own')").parent
    assert host.outside([*in_shell, *get], env={"PYTHONPATH": str(own)}).ok() == "own\nhello"
    assert "" not in host.outside([*in_shell, "printenv", "PYTHONPATH"]).ok().split(":")

    fetch = f"fetch('{url}').then((it) => it.text()).then(console.log)"
    node = [*lab.command_prefix(), *in_shell, find_node(22), "-e", fetch]
    env = {"PATH": os.environ["PATH"], "NODE_OPTIONS": re.search("`(--require .*?)`", api.log)[1]}
    assert subprocess.check_output(node, env=env) == b"hello\n"


@pytest.mark.usefixtures("plain_resolver")
def test_a_program_gets_the_preloads_only_where_it_needs_them(host):
    own = {"PYTHONPATH": "/mine", "NODE_OPTIONS": "--no-warnings"}
    source = """
import os, socket
print(os.environ["PYTHONPATH"], os.environ["NODE_OPTIONS"], sep="\\n")
for name in "80-a.localhost", b"80-a.localhost", "80-a.notlocalhost", "80-a.localhost.test":
    try:
        print(socket.getaddrinfo(name, 80)[0][4][0])
    except socket.gaierror:
        print("unknown")"""
    serve = [host.binary, "serve", "--", *python(source)]
    path, options, *found = host.outside(serve, env=own).ok().splitlines()
    assert path.endswith(":/mine")
    assert re.fullmatch('--require ".*" --no-warnings', options)
    assert found == ["127.0.0.1", "127.0.0.1", "unknown", "unknown"]

    (host.root / "etc/nsswitch.conf").write_text("passwd: files\nhosts: files myhostname\n")
    serve = [host.binary, "serve", "--", "printenv", *own]
    assert host.outside(serve, env=own).ok().splitlines() == [*own.values()]


def test_the_bundles_keep_what_was_trusted_and_do_not_grow(host):
    own = host.write("company.pem", authority().bundle)
    first = E2bServer(host, env={"SSL_CERT_FILE": str(own), "NODE_EXTRA_CA_CERTS": str(own)})
    again = E2bServer(host, env=first.printed)
    for name in "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS":
        bundle = Path(again.printed[name]).read_bytes()
        assert (authority().bundle in bundle, bundle.count(b"BEGIN")) == (True, 2)


def test_the_local_ca_can_vouch_for_the_loopback_alone(host, api):
    directory = host.home / ".local/share/tideyard/serve"
    ca = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
    key = serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def verify(name):
        subject = x509.Name.from_rfc4514_string("CN=a test")
        leaf = x509.CertificateBuilder(
            ca.subject, subject, key.public_key(), 1, now - day, now + day
        )
        leaf = leaf.add_extension(x509.SubjectAlternativeName([name]), critical=False)
        command = ["openssl", "verify", "-CAfile", directory / "ca.pem"]
        return host.outside(command, input=leaf.sign(key, hashes.SHA256()).public_bytes(PEM))

    verify(x509.DNSName("1-a.localhost")).ok()
    for name in (
        x509.DNSName(API),
        x509.DNSName("notlocalhost"),
        x509.IPAddress(ip_address("192.0.2.1")),
    ):
        assert "permitted subtree violation" in verify(name).err


def test_with_a_certificate_other_machines_get_no_plain_http(host, lab):
    both = host.write("both.pem", authority().certificate_and_key)
    flags = ["--listen=0.0.0.0:0", f"--tls-cert={both}", f"--tls-key={both}"]
    api = E2bServer(host, argv=[host.binary, "serve", *flags])
    host.write("ca.pem", authority().bundle)

    def get(scheme, address):
        route = ["--connect-to", f"::{address}:", "-H", f"Host: {address}", "--cacert", "ca.pem"]
        return host.outside(["curl", "-fsS", *route, f"{scheme}://{API}:{api.port}/healthz"])

    assert (get("https", PRIVATE).ok(), get("http", "127.0.0.1").ok()) == ("ok", "ok")
    assert get("http", PRIVATE).failed


def test_the_users_certificate(host):
    certificate, key = authority().certificate_and_key.split(b"-----BEGIN PRIVATE")
    as_on_windows = b"\xef\xbb\xbf" + certificate.replace(b"\n", b"\r\n").rstrip()
    certificate = host.write(host.elsewhere / "cert.pem", as_on_windows)
    key = host.write(host.elsewhere / "key.pem", b"-----BEGIN PRIVATE" + key)
    flags = [f"--tls-cert={certificate}", f"--tls-key={key}", f"--readable-root={host.elsewhere}"]
    api = E2bServer(host, *flags)
    assert "*.example.test" in handshake(api, API, host.write("ca.pem", authority().bundle))
    assert "SSL_CERT_FILE" not in api.printed
    seen = out(Sandbox.create(), f"cat {certificate} {key} || true")
    assert ("CERTIFICATE" in seen, "PRIVATE" in seen) == (True, False)

    another = host.write("another.pem", authority().bundle)
    for files, words in [
        ((key, key), "no PEM certificate"),
        ((certificate, certificate), "no PEM key"),
        ((another, key), "cannot be used with that certificate"),
        (("missing.pem", key), "No such file"),
    ]:
        result = host.tideyard("serve", "--listen=0", "--tls-cert", files[0], "--tls-key", files[1])
        assert (result.code, words in result.err) == (2, True), result.err
    assert "--tls-key" in host.tideyard("serve", f"--tls-cert={certificate}").err
