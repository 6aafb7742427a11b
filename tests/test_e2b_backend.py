"""`--backend e2b` as a client of the API: what it asks, and what it does when the answers fail."""

import itertools
import json
import os
import signal
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException

from harness.e2b import E2bServer
from harness.e2b_service import INPUT, START, Fault, Proxy, Service, variables
from harness.host import TIDEYARD_FAILED
from harness.index import wheel
from harness.lab import API, OTHER_PUBLIC, allow, curl
from harness.observe import Sleeper, wait_until

pytestmark = pytest.mark.only_as("user")
E2B = "--backend=e2b"
CREATE = "/v2/sandboxes"
# The HTTP library's own, and those with which the SDK describes itself.
INCIDENTAL = {"accept", "accept-encoding", "connection", "content-length", "transfer-encoding"}
INCIDENTAL |= {"host", "user-agent", "connect-accept-encoding", "connect-content-encoding"}
INCIDENTAL |= {"lang", "lang_version", "package_version", "publisher", "sdk_runtime", "system"}


@pytest.fixture
def service(host):
    return host.enter_context(Service(host.binary, host.root / "service", host.user, "--network"))


@pytest.fixture
def proxy(host, service):
    proxy = host.enter_context(Proxy(service.port))
    host.env |= variables(proxy.port)
    return proxy


def first(count, path, fault, method="POST"):
    """Gives the first requests to a path a fault."""
    seen = itertools.count()

    def choose(request):
        matches = request.method == method and request.path.startswith(path)
        return fault if matches and next(seen) < count else None

    return choose


def to(proxy, path):
    return [it for it in proxy.requests if it.path == path]


def shapes(requests):
    """Each kind of request, with all but the values that differ between two sandboxes."""

    def shape(value):
        if isinstance(value, dict):
            return {
                name: name != "metadata" and shape(it) for name, it in value.items() if it != {}
            }
        return value if isinstance(value, bool) else type(value).__name__

    found = {}
    for it in requests:
        kind = it.headers.get("content-type", "")
        body = it.body[5:] if "connect" in kind else it.body
        message = shape(json.loads(body)) if "json" in kind else None
        fixed = ("content-type", "connect-protocol-version", "e2b-sandbox-port", "x-api-key")
        fixed += ("keepalive-ping-interval",)
        headers = {n: n in fixed and v for n, v in it.headers.items() if n not in INCIDENTAL}
        # The SDK sends its own patience with each call.
        headers.pop("connect-timeout-ms", None)
        if it.headers.get("content-encoding") == "identity":
            del headers["content-encoding"]
        route = it.method, it.path.partition("/sb")[0], *parse_qs(urlsplit(it.target).query)
        found.setdefault(route, (headers, message))
    return found


def test_requests_are_those_of_the_official_sdk(host, proxy, monkeypatch):
    host.inside("true", E2B, "--memory=256m", "--cpus=1", *allow(API)).ok()
    ours = shapes(proxy.requests)
    proxy.requests.clear()

    for name, value in variables(proxy.port).items():
        monkeypatch.setenv(name, value)
    network = {"allow_out": [API], "deny_out": [ALL_TRAFFIC], "allow_public_traffic": False}
    sizes = {"timeout": 180, "cpu_count": 1, "memory_mb": 512, "allow_internet_access": True}
    sandbox = Sandbox.create(metadata={"a": "b"}, network=network, idempotency_key="k", **sizes)
    sandbox.files.write("/tmp/guest", b"bytes", use_octet_stream=True)
    sandbox.commands.run("true", timeout=0)
    sandbox.commands.run("cat", background=True, stdin=True, timeout=0).send_stdin(b"a")
    sandbox.kill()
    assert len(ours) == 5
    assert ours == shapes(proxy.requests)


@pytest.mark.parametrize(
    ("flags", "internet", "names"),
    [
        ([], False, None),
        (["--network"], True, None),
        (allow("*.a.test"), True, ["*.a.test"]),
        (allow("a.test:8443"), False, None),
        ([*allow("a.test"), "--audit-log=../log"], False, None),
    ],
)
def test_creation_carries_the_network_policy_and_no_variable(host, proxy, flags, internet, names):
    secret = "--env=TOKEN=canary-value"
    assert host.inside("echo $TOKEN $E2B_API_KEY", E2B, secret, *flags).ok() == "canary-value"
    (request,) = to(proxy, CREATE)
    asked = json.loads(request.body)
    assert (asked["allow_internet_access"], asked["network"].get("allowOut")) == (internet, names)
    assert (asked["templateID"], asked["network"]["allowPublicTraffic"]) == ("base", False)
    assert b"canary-value" not in request.body


@pytest.mark.needs("curl")
def test_policy_that_was_passed_on_is_enforced_there(host, lab):
    lab.site(API)
    lab.site("other.example.test", address=OTHER_PUBLIC)
    host.env |= E2bServer(host, "--network").printed
    assert host.inside(curl(f"http://{API}/"), E2B, *allow(API)).ok() == "hello"
    assert host.inside(curl("http://other.example.test/"), E2B, *allow(API)).failed
    assert host.inside(curl(f"http://{API}/"), E2B).failed

    E2bServer(host, E2B, "--network", "--memory=1G")
    with pytest.raises(SandboxException, match="--network-mode proxy"):
        Sandbox.create(allow_internet_access=False)


def test_other_server_is_not_called_a_microvm(host, proxy):
    assert host.mcp(E2B).call("workspace_info")["isolation"] == "unknown"


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"E2B_API_KEY": ""}, "E2B_API_KEY is not set"),
        ([], {"E2B_API_KEY": "e2b_00"}, "check E2B_API_KEY"),
        ([], {"E2B_API_KEY": "e2b_00\n"}, "check E2B_API_KEY"),
        ([], {"E2B_API_KEY": "e2b_\n00"}, "E2B_API_KEY must be"),
        (["--image=nonesuch"], {}, "--image"),
        (["--cpus=0.5"], {}, "--cpus"),
        (["--readable-root=/etc"], {}, "--readable-root"),
    ],
)
def test_refusal_names_its_remedy(host, service, proxy, flags, env, words):
    result = host.outside(host.run_argv("true", E2B, *flags), env=env)
    assert (result.code, words in result.err) == (TIDEYARD_FAILED, True), result.err
    assert service.sandboxes() == []


def test_creation_whose_answer_was_lost_is_repeated_and_makes_one_sandbox(host, service, proxy):
    proxy.choose = first(3, CREATE, Fault(502, after_forwarding=True))
    host.mcp(E2B).run("true")
    assert (len(to(proxy, CREATE)), len(service.sandboxes())) == (4, 1)


@pytest.mark.parametrize(
    ("fault", "tries"),
    [(Fault(429), 4), (Fault(500), 1), (Fault(503, header="Should-Retry: false"), 1)],
    ids=["429", "500", "forbidden"],
)
def test_retries_end_where_the_sdks_do(host, proxy, fault, tries):
    proxy.choose = first(99, CREATE, fault)
    result = host.outside(host.run_argv("true", E2B))
    assert (result.code, f"status {fault.status}" in result.err) == (TIDEYARD_FAILED, True)
    assert len(to(proxy, CREATE)) == tries


def test_failed_upload_leaves_no_sandbox(host, service, proxy):
    proxy.choose = first(99, "/files", Fault(507))
    assert "status 507" in host.outside(host.run_argv("true", E2B)).err
    assert service.sandboxes() == []


def test_command_runs_once_and_its_streams_are_whole_whatever_breaks(host, service, proxy):
    turns = itertools.count()
    faults = itertools.cycle([Fault(502, after_forwarding=True), Fault(429), Fault(502)])

    def choose(request):
        if request.path == START:
            return Fault(pieces=12)
        return next(faults) if request.path == INPUT and next(turns) % 4 == 3 else None

    proxy.choose, data = choose, os.urandom(3 << 20)
    assert host.inside("echo ran >> count; cat", E2B, input=data).stdout == data
    assert (host.read("count"), service.sandboxes()) == ("ran\n", [])
    assert proxy.injected.keys() == {429, 502, "cut"}


def test_deletion_is_retried_and_its_failure_told(host, service, proxy):
    proxy.choose = first(3, "/sandboxes", Fault(503), "DELETE")
    assert (host.inside("true", E2B).err, service.sandboxes()) == ("", [])
    proxy.choose = first(99, "/sandboxes", Fault(503), "DELETE")
    assert "ends by itself within 180 s" in host.inside("true", E2B).err


def test_sandbox_that_is_killed_there_is_reported(host, service, proxy):
    server = host.mcp(E2B)
    server.run("true")
    service.clear()
    assert "E2B no longer has it" in server.error("run_command", command="true").message


def test_changes_that_are_lost_with_the_sandbox_are_told_of(host, service, proxy):
    process = host.spawn(host.run_argv("echo > lost; echo; sleep 99", E2B))
    process.stdout.readline()
    service.clear()
    assert process.wait() == TIDEYARD_FAILED
    assert process.stderr.read().count(b"latest changes were not copied back") == 1


def test_package_comes_from_a_directory_of_the_host(host, proxy):
    name, content = wheel("pebble")
    host.write(host.elsewhere / name, content)
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(host.elsewhere)}
    assert host.inside("pebble", E2B, "--package=pebble").ok() == "pebble 1.0"


def test_lease_is_renewed_and_outlives_a_killed_tideyard_by_minutes(host, service, proxy):
    def end():
        return datetime.fromisoformat(service.sandboxes()[0]["endAt"])

    sleeper = Sleeper()
    process = host.spawn(host.run_argv(sleeper.argv, E2B))
    sleeper.wait_started()
    at_first = end()
    wait_until(lambda: any(it.path.endswith("/timeout") for it in proxy.requests), "a renewal", 90)
    wait_until(lambda: end() > at_first, "its effect")
    process.send_signal(signal.SIGKILL)
    assert (end() - datetime.now(UTC)).total_seconds() <= 180


@pytest.mark.live_cloud
def test_hosted_service(host):
    """Opt in with TIDEYARD_LIVE_E2B_KEY. It makes one sandbox, for which E2B charges."""
    if not (key := os.environ.get("TIDEYARD_LIVE_E2B_KEY")):
        pytest.skip("needs TIDEYARD_LIVE_E2B_KEY, a key for E2B's hosted service")
    host.write("in", "there and back")
    server = host.mcp(E2B, env={"E2B_API_KEY": key})
    assert server.call("workspace_info")["isolation"] == "microvm"
    server.run("cp in out")
    assert host.read("out") == "there and back"
