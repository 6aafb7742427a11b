"""`--backend e2b` as a client of the API: what it asks, and what it does when the answers fail."""

import base64
import itertools
import json
import os
import re
import signal
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

import pytest
from e2b import Sandbox, SandboxException

from harness.client import warnings_of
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
        if kind.startswith("multipart/"):
            headers["content-type"] = kind.partition("=")[0]
        if it.headers.get("content-encoding") == "identity":
            del headers["content-encoding"]
        route = it.method, it.path.partition("/sb")[0], *sorted(parse_qs(urlsplit(it.target).query))
        found.setdefault(route, (headers, message))
    return found


def test_requests_are_those_of_the_official_sdk(host, proxy, monkeypatch):
    host.inside("true", E2B, "--memory=256m", "--cpus=1", "--network").ok()
    ours = shapes(proxy.requests)
    proxy.requests.clear()

    for name, value in variables(proxy.port).items():
        monkeypatch.setenv(name, value)
    network = {"allow_public_traffic": False}
    sizes = {"timeout": 180, "cpu_count": 1, "memory_mb": 512, "allow_internet_access": True}
    sandbox = Sandbox.create(metadata={"a": "b"}, network=network, idempotency_key="k", **sizes)
    sandbox.files.write("/tmp/guest", b"bytes", user="user")
    sandbox.commands.run("true", user="user", timeout=0)
    sandbox.commands.run("cat", background=True, stdin=True, timeout=0).send_stdin(b"a")
    sandbox.kill()
    assert len(ours) == 5
    assert ours == shapes(proxy.requests)


@pytest.mark.parametrize(
    ("flags", "internet"),
    [
        ([], False),
        (["--network"], True),
        (allow("*.a.test"), False),
        (allow("a.test:8443"), False),
        (["--network", "--audit-log=../log"], False),
        (["--network", "--allow-request=GET a.test/"], False),
        (["--network", "--git-credential=a.test"], False),
    ],
)
def test_creation_carries_the_network_policy_and_no_variable(host, proxy, flags, internet):
    """Given any name in `allowOut`, E2B would also open 8.8.8.8."""
    secret = "--env=TOKEN=canary-value"
    assert host.inside("echo $TOKEN $E2B_API_KEY", E2B, secret, *flags).ok() == "canary-value"
    (request,) = to(proxy, CREATE)
    asked = json.loads(request.body)
    assert (asked["allow_internet_access"], asked["network"].get("allowOut")) == (internet, None)
    assert (asked["templateID"], asked["network"]["allowPublicTraffic"]) == ("base", False)
    assert b"canary-value" not in request.body


@pytest.mark.needs("curl")
def test_only_allowed_names_are_reached_or_looked_up(host, lab):
    lab.site(API)
    lab.site("other.example.test", address=OTHER_PUBLIC)
    host.env |= E2bServer(host, "--network").printed
    assert host.inside(curl(f"http://{API}/"), E2B, *allow(API)).ok() == "hello"
    denied = host.inside(curl("http://other.example.test/"), E2B, *allow(API))
    assert (denied.failed, "--allow-host" in denied.err) == (True, True)
    assert host.inside(curl("--noproxy", "*", f"http://{API}/"), E2B, *allow(API)).failed
    assert host.inside(curl(f"http://{API}/"), E2B).failed
    assert "other.example.test" not in lab.dns.asked
    assert host.inside(curl("http://other.example.test/"), E2B, "--network").ok() == "hello"
    assert "other.example.test" in lab.dns.asked

    E2bServer(host, E2B, "--network", "--memory=1G")
    with pytest.raises(SandboxException, match="--network-mode proxy"):
        Sandbox.create(allow_internet_access=False)


def template(cpus, mebibytes, up_to=None):
    """E2B's rules for sizes: memory grows in steps of 128 MiB, and only if there is a maximum."""

    def choose(request):
        if request.path != CREATE:
            return None
        asked = {"cpuCount": cpus, "memoryMB": mebibytes} | json.loads(request.body)
        if asked["cpuCount"] != cpus:
            return Fault(400, message="cpuCount is not available")
        if asked["memoryMB"] not in range(mebibytes, (up_to or mebibytes) + 1, 128):
            return Fault(400, message="memoryMB is not available")
        request.body = json.dumps(asked).encode()
        return None

    return choose


def test_memory_is_rounded_up_to_a_step(host, service, proxy):
    proxy.choose = template(1, 512, up_to=2048)
    host.mcp(E2B, "--memory=700m").run("true")
    assert ([it["memoryMB"] for it in service.sandboxes()], proxy.injected) == ([1024], {})


def test_guest_enforces_memory_on_a_template_of_fixed_size(host, service, proxy):
    proxy.choose = template(1, 1024)
    server = host.mcp(E2B, "--memory=64m", "--cpus=1")
    assert warnings_of(server.run("true")) == ""
    assert [it["memoryMB"] for it in service.sandboxes()] == [1024]
    grow = "python3 -c 'import time; held = b\"x\" * (200 << 20); time.sleep(60)'"
    assert server.run(grow)["killed"] == "memory_limit"


def test_template_that_is_too_small_is_told_of(host, proxy):
    proxy.choose = template(1, 512)
    told = host.inside("true", E2B, "--memory=1g", "--cpus=2").err
    assert "512 MiB, and --memory needs 1280" in told
    assert "1 CPUs, and --cpus needs 2" in told


def test_template_with_more_cpus_than_the_limit_is_refused(host, service, proxy):
    proxy.choose = template(2, 512)
    result = host.outside(host.run_argv("touch ran", E2B, "--cpus=1"))
    assert (result.code, "`base` 2 CPUs" in result.err) == (TIDEYARD_FAILED, True), result.err
    assert (host.path("ran").exists(), service.sandboxes()) == (False, [])


def test_old_agent_takes_the_guest_and_the_user_is_named(host, proxy):
    """Before 0.5.7, envd takes only forms. Before 0.4.0 it has no default user; later, any."""

    def old_agent(request):
        if request.path == "/files":
            if not request.headers["content-type"].startswith("multipart/form-data"):
                return Fault(400, message="error parsing multipart form")
            if parse_qs(urlsplit(request.target).query).get("username") != ["user"]:
                return Fault(400, message="no user specified")
        login = f"Basic {base64.b64encode(b'user:').decode()}"
        if request.path == START and request.headers.get("authorization") != login:
            return Fault(401, message="no user specified")
        return None

    proxy.choose = old_agent
    assert (host.inside("whoami", E2B).ok(), proxy.injected) == ("user", {})


def test_template_without_that_user_is_explained(host, proxy):
    proxy.choose = first(99, "/files", Fault(401, message="error looking up user 'user'"))
    assert "needs an account named `user`" in host.outside(host.run_argv("true", E2B)).err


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


def test_agent_that_answers_without_end_is_not_listened_to(host, proxy):
    proxy.choose = first(1, INPUT, Fault(200, after_forwarding=True, is_endless=True))
    assert host.inside("cat", E2B, input="whole").ok() == "whole"
    assert proxy.injected == {200: 1}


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


def test_lease_is_renewed_as_far_as_the_plan_allows(host, service, proxy):
    """The first renewal takes 45 s to come, so two sandboxes wait for it side by side."""

    def clamp(request):
        """E2B grants what is left of the plan's limit, and answers as if it had granted all."""
        if request.path.endswith("/timeout"):
            request.body = b'{"timeout": 8}'

    def end():
        return datetime.fromisoformat(service.call("GET", f"/sandboxes/{renewed}")["endAt"])

    sleeper = Sleeper()
    process = host.spawn(host.run_argv(sleeper.argv, E2B))
    sleeper.wait_started()
    renewed = service.sandboxes()[0]["sandboxID"]
    at_first = end()
    limited = host.mcp(E2B, env=variables(host.enter_context(Proxy(service.port, clamp)).port))

    def warning():
        return warnings_of(limited.run("true"))

    assert "E2B will end this sandbox in" in wait_until(warning, "the limit to show", 90, pause=0.5)
    ending = limited.error("run_command", command="sleep 60").message
    assert re.search(r"E2B ended it, since the account's plan lets one run for \d+ s", ending)

    assert end() > at_first
    process.send_signal(signal.SIGKILL)
    assert (end() - datetime.now(UTC)).total_seconds() <= 180
    assert process.stderr.read() == b""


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
