"""`from_aws_registry`, with a mock of ECR's API and a real registry behind TLS."""

import hashlib
import hmac
import json
import select
from http.server import BaseHTTPRequestHandler

import pytest
from e2b import Sandbox, Template

from harness.e2b import E2bServer, out
from harness.e2b_templates import base_layer, build, build_failure
from harness.engines import LOGIN
from harness.lab import OTHER_PUBLIC, PUBLIC
from harness.mocks import CompanyProxy, authority
from harness.oci import AUTH, Distribution, Image

pytestmark = pytest.mark.only_as("user")
REGION = "eu-west-1"
REGISTRY = f"123456789012.dkr.ecr.{REGION}.amazonaws.com"
API = f"api.ecr.{REGION}.amazonaws.com"
KEY_ID, SECRET = "CANARYKEYID000000000", "canary/secret+key"


def from_ecr(registry=REGISTRY, key_id=KEY_ID, secret=SECRET, region=REGION):
    return Template().from_aws_registry(f"{registry}/tools:1", key_id, secret, region)


def authorization_for(headers, body):
    """Signature Version 4."""
    names = ["content-type", "host", "x-amz-date", "x-amz-target"]
    signed, time = ";".join(names), headers["x-amz-date"]
    lines = [f"{it}:{headers[it]}" for it in names]
    request = "\n".join(["POST", "/", "", *lines, "", signed, hashlib.sha256(body).hexdigest()])
    scope = f"{time[:8]}/{headers['host'].split('.')[2]}/ecr/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{time}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return (
        f"AWS4-HMAC-SHA256 Credential={KEY_ID}/{scope}, "
        f"SignedHeaders={signed}, Signature={key.hex()}"
    )


class Ecr:
    """Gives `reply` to a request that is rightly signed."""

    def __init__(self, lab, *names):
        self.requests = []
        self.reply = 200, {"authorizationData": [{"authorizationToken": AUTH}]}
        lab.dns.records |= dict.fromkeys(names, PUBLIC)
        lab.serve(self.handle, PUBLIC, 443)

    def handle(self, connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            Handler(secured, ("lab", 0), self)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers, body))
        status, reply = self.server.reply
        if self.headers["Authorization"] != authorization_for(self.headers, body):
            status = 400
            reply = {"__type": "InvalidSignatureException", "message": f"Not signed by {KEY_ID}"}
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(json.dumps(reply))))
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def put_behind_tls(lab, registry):
    def handle(connection):
        with (
            authority().server.wrap_socket(connection, server_side=True) as outer,
            lab.connect(registry.port) as inner,
        ):
            while True:
                source = select.select([outer, inner], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (inner if source is outer else outer).sendall(data)

    lab.dns.records[REGISTRY] = OTHER_PUBLIC
    lab.serve(handle, OTHER_PUBLIC, 443)


def test_a_key_is_traded_for_a_login_and_neither_is_kept(host, lab):
    registry, ecr = Distribution(lab, private=True), Ecr(lab, API)
    registry.push("tools:1", Image(base_layer(), compress=bytes))
    put_behind_tls(lab, registry)
    lab.trust_sites()
    api = E2bServer(host, "-v", f"--allow-registry={REGISTRY}")

    refusal = build_failure(from_ecr(secret="wrong"))
    assert "400: InvalidSignatureException: Not signed by [the key's id]" in refusal
    log = build(from_ecr().run_cmd("echo pulled > ~/word"))
    with Sandbox.create("mine") as sandbox:
        assert out(sandbox, "cat ~/word") == "pulled"
    path, headers, body = ecr.requests[1]
    assert (path, headers["Host"], headers["Content-Type"], headers["X-Amz-Target"], body) == (
        "/",
        API,
        "application/x-amz-json-1.1",
        "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
        b"{}",
    )
    build(from_ecr(), "of-the-stored-image")
    assert len(ecr.requests) == 2

    files = [it for it in host.home.rglob("*") if it.is_file() and not it.is_symlink()]
    kept = b"".join(it.read_bytes() for it in files) + "".join([*log, api.log]).encode()
    assert b"InvalidSignatureException" in kept
    assert [it for it in (KEY_ID, SECRET, AUTH, LOGIN["password"]) if it.encode() in kept] == []


def test_nothing_is_asked_for_a_bad_key_or_past_the_ceiling(host, lab):
    others = [f"{REGISTRY}.example.test", f"{REGISTRY}:8443"]
    E2bServer(host, *(f"--allow-registry={it}" for it in [REGISTRY, *others]))
    unlisted = REGISTRY.replace("1234", "4321")
    for template, words in [
        (from_ecr(unlisted), f"--allow-registry {unlisted}"),
        *((from_ecr(it), "ACCOUNT.dkr.ecr.REGION") for it in others),
        (from_ecr(region="us-east-1"), f"give {REGION}"),
        (from_ecr(region=f"{REGION}.example.test/"), f"give {REGION}"),
        (from_ecr(key_id=f"{KEY_ID}\r\nX-More: 1"), "access key id is not"),
        (from_ecr(secret=f"{SECRET}\n"), "line break"),
    ]:
        assert words in build_failure(template)
    assert [it for it in lab.dns.asked if "amazonaws" in it] == []


def test_the_api_is_reached_as_a_registry_is_and_its_reply_is_checked(host, lab):
    china = "123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn"
    template = from_ecr(china, region="cn-north-1")
    ecr, proxy = Ecr(lab), CompanyProxy(lab, PUBLIC)
    lab.serve(proxy.handle, "127.0.0.1", 3128)
    host.env["HTTPS_PROXY"] = "http://127.0.0.1:3128"
    api = E2bServer(host, f"--allow-registry={china}")
    assert ("certificate" in build_failure(template), ecr.requests) == (True, [])

    lab.trust_sites()
    api.restart(f"--allow-registry={china}")
    for ecr.reply, words in [
        ((307, {}), "the status 307"),
        ((200, {"authorizationData": []}), "has no login"),
        ((200, "x" * 70_000), "over 64 KiB"),
    ]:
        assert words in build_failure(template)
    assert [path for path, _, _ in ecr.requests] == ["/"] * 3
    assert {it.split()[1] for it in proxy.heads} == {"api.ecr.cn-north-1.amazonaws.com.cn:443"}
