"""Which destinations the gateway lets through, and how it explains the rest."""

import socket
import subprocess
import time

import pytest

from harness.client import warnings_of
from harness.host import probe, python
from harness.lab import API, OTHER_PUBLIC, OWN_PUBLIC, PRIVATE, PUBLIC, RESOLVER, allow, curl

pytestmark = [pytest.mark.portable, pytest.mark.needs("curl")]
PROXY_VARIABLES = {"HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"}
# Makes curl use the proxy, where there is one, even for the loopback.
ALWAYS_PROXY = ("--noproxy", "")


def assert_denied(host, command, *flags):
    """Checks that a command works on the host, and fails at once in the sandbox."""
    host.outside(command).ok()
    host.lab.dns.asked.clear()
    started = time.monotonic()
    result = host.inside(command, *flags)
    assert result.failed, result
    assert time.monotonic() - started < 10, "a denial must not look like a slow network"
    return result


@pytest.mark.parametrize("flags", [[], ["--no-network"]], ids=["default", "no-network"])
@pytest.mark.as_root_too
def test_network_is_off_and_no_query_leaves(host, lab, flags):
    site = lab.site(API)
    assert_denied(host, curl(f"http://{API}/"), *flags)
    assert lab.dns.asked == []
    assert_denied(host, curl(f"http://{PUBLIC}/"), *flags)
    assert len(site.requests) == 2


def test_failure_with_the_network_off_names_the_flag(host, lab):
    lab.site(API)
    assert "--allow-host" in warnings_of(host.mcp().run(f"curl -sS http://{API}/"))
    assert "--allow-host" in host.inside(curl(f"http://{API}/")).err


@pytest.mark.as_root_too
def test_allowed_name_is_reached_on_80_and_443_without_a_word(host, lab, gateway):
    site = lab.site(API, ports=(80, 443))
    lab.trust_sites()
    result = host.inside(curl(f"http://{API}/", f"https://{API}/"), *gateway, *allow(API))
    assert (result.code, result.out, result.err) == (0, "hello\nhello\n", "")
    assert site.hosts == [API, API]


def test_denied_name_is_never_looked_up_and_the_flag_is_named(host, lab, gateway):
    site = lab.site(API, "evil.test")
    result = assert_denied(host, curl("http://evil.test/"), *gateway, *allow(API))
    assert "--allow-host evil.test" in result.err
    assert "evil.test" not in lab.dns.asked
    assert len(site.requests) == 1


@pytest.mark.any_engine
def test_tool_result_names_each_denied_host_once_and_only_then(host, lab, gateway):
    lab.site(API, "evil.test", "other.test")
    server = host.mcp(*gateway, *allow(API))
    warnings = warnings_of(server.run("curl -s evil.test evil.test other.test"))
    assert warnings.count("--allow-host evil.test") == 1
    assert "--allow-host other.test" in warnings
    result = server.run(f"curl -s {API}")
    assert (result["output"], warnings_of(result)) == ("hello\n", "")


@pytest.mark.any_engine
def test_allowed_name_on_another_port_is_denied(host, lab, gateway):
    lab.site(API, ports=(80, 8443))
    fetch = curl(f"http://{API}:8443/")
    assert f"--allow-host {API}:8443" in assert_denied(host, fetch, *gateway, *allow(API)).err
    assert host.inside(fetch, *gateway, *allow(f"{API}:8443")).ok() == "hello"
    assert_denied(host, curl(f"http://{API}/"), *gateway, *allow(f"{API}:8443"))


@pytest.mark.requires("native")
def test_wildcard_covers_subdomains_and_no_lookalike(host, lab, gateway):
    lookalikes = ["evilexample.test", "example.test.evil.test", "example.test"]
    lab.site(API, "a.b.example.test", *lookalikes)
    flags = [*gateway, *allow("*.example.test")]
    assert host.inside(curl(API, "a.b.example.test"), *flags).ok() == "hello\nhello"
    for name in lookalikes:
        assert_denied(host, curl(name), *flags)
        assert name not in lab.dns.asked


@pytest.mark.requires("native")
def test_exact_name_does_not_cover_its_subdomains(host, lab, gateway):
    lab.site(API, f"data.{API}")
    assert_denied(host, curl(f"data.{API}"), *gateway, *allow(API))
    assert f"data.{API}" not in lab.dns.asked


@pytest.mark.requires("native")
def test_case_and_a_final_dot_make_no_difference(host, lab, gateway):
    lab.site(API)
    assert host.inside(curl(API.upper(), f"{API}."), *gateway, *allow(API.title())).ok() == (
        "hello\nhello"
    )


@pytest.mark.requires("native")
def test_address_of_an_allowed_name_is_not_itself_allowed(host, lab, gateway):
    lab.site(API)
    assert_denied(host, curl(PUBLIC), *gateway, *allow(API))
    assert host.inside(curl(PUBLIC), *gateway, *allow(PUBLIC)).ok() == "hello"


def test_network_flag_reaches_any_public_address_and_port(host, lab, gateway):
    lab.site(API)
    lab.site("other.test", address=OTHER_PUBLIC, ports=(8123,))
    fetch = curl(API, "other.test:8123", f"{OTHER_PUBLIC}:8123")
    assert host.inside(fetch, *gateway, "--network").ok().split() == ["hello"] * 3


@pytest.mark.requires("native")
@pytest.mark.parametrize("grant", ["--network", "--allow-host=*.example.test"])
@pytest.mark.parametrize("address", [PRIVATE, "127.0.0.1"])
def test_broad_grant_reaches_no_private_address(host, lab, gateway, grant, address):
    site = lab.site(API, address=address)
    assert_denied(host, curl(API), *gateway, grant)
    assert_denied(host, curl(*ALWAYS_PROXY, address), *gateway, grant)
    assert len(site.requests) == 2


@pytest.mark.any_engine
@pytest.mark.parametrize("grant", ["--network", "--allow-host=*.example.test"])
def test_broad_grant_does_not_reach_the_hosts_own_public_address(host, lab, gateway, grant):
    site = lab.site(API, address=OWN_PUBLIC)
    result = assert_denied(host, curl(API), *gateway, grant)
    assert "this host's own address" in result.err
    assert f"--allow-host {API}" in result.err
    assert_denied(host, curl(OWN_PUBLIC), *gateway, grant)
    assert len(site.requests) == 2
    assert (
        host.inside(curl(API, OWN_PUBLIC), *gateway, *allow(API, OWN_PUBLIC)).ok() == "hello\nhello"
    )


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    "change", ["address add 11.22.55.7/24 dev near", "route add local 11.22.55.0/24 dev lo"]
)
def test_address_that_the_host_gains_later_is_its_own_too(host, lab, change):
    site, server = lab.site(address="0.0.0.0"), host.mcp("--network")
    server.output("true")
    subprocess.run([*lab.command_prefix(), "ip", *change.split()], check=True)
    assert "this host's own address" in warnings_of(server.run("curl -s 11.22.55.7"))
    assert site.requests == []
    assert host.outside(curl("11.22.55.7")).ok() == "hello"


@pytest.mark.requires("native")
@pytest.mark.parametrize("name", [API, PRIVATE])
def test_exact_grant_may_be_private(host, lab, gateway, name):
    lab.site(API, address=PRIVATE)
    assert host.inside(curl(name), *gateway, *allow(name)).ok() == "hello"


@pytest.mark.any_engine
def test_exact_name_does_not_reach_the_hosts_loopback(host, lab, gateway):
    site = lab.site(API, address="127.0.0.1")
    assert_denied(host, curl(API), *gateway, *allow(API))
    assert len(site.requests) == 1


@pytest.mark.requires("native")
def test_name_is_dialled_at_the_address_that_was_vetted(host, lab, gateway):
    public, private = lab.site(address=PUBLIC), lab.site(address=PRIVATE)
    lab.dns.records[API] = [PUBLIC, PRIVATE]
    assert host.inside(curl(API), *gateway, *allow("*.example.test")).ok() == "hello"
    assert (len(public.requests), len(private.requests)) == (1, 0)
    host.outside(curl(API)).ok()
    assert len(private.requests) == 1


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
@pytest.mark.as_root_too
def test_only_the_allowed_port_of_the_hosts_loopback_answers(host, lab, gateway, name):
    lab.site(address="127.0.0.1", ports=(5001,))
    closed = lab.site(address="127.0.0.1", ports=(5002,))
    flags = [*gateway, *allow("localhost:5001")]
    assert host.inside(curl(f"{name}:5001"), *flags).ok() == "hello"
    assert_denied(host, curl(f"{name}:5002"), *flags)
    assert_denied(host, curl(*ALWAYS_PROXY, f"{name}:5002"), *flags)
    assert len(closed.requests) == 2


def test_query_sent_straight_to_the_hosts_resolver_does_not_leave(host, lab, gateway):
    source = f"""
import socket
query = b"id\\1\\0\\0\\1\\0\\0\\0\\0\\0\\0\\6secret\\4evil\\4test\\0\\0\\20\\0\\1"
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(5)
client.connect(("{RESOLVER}", 53))
client.send(query)
client.recv(512)
"""
    host.inside(python(source), *gateway, *allow(API))
    assert lab.dns.asked == []
    host.outside(python(source)).ok()
    assert lab.dns.asked == ["secret.evil.test"]


@pytest.mark.requires("transparent_gateway")
def test_udp_is_not_carried(host, lab):
    receiver = lab.socket(socket.SOCK_DGRAM, remote=True)
    receiver.bind((PUBLIC, 4000))
    lab.dns.records[API] = PUBLIC
    source = "import socket, sys; socket.socket(type=2).sendto(sys.argv[1].encode(), ({!r}, 4000))"
    host.inside(python(source.format(API), "inside"), "--network")
    host.outside(python(source.format(API), "outside")).ok()
    assert receiver.recv(100) == b"outside"


@pytest.mark.any_engine
def test_caller_cannot_widen_the_list_through_the_environment(host, lab, gateway):
    site = lab.site(API, "evil.test")
    server = host.mcp(*gateway, *allow(API))
    assert server.run("curl -sf evil.test", env={"NO_PROXY": "*", "no_proxy": "*"})["exit_code"]
    assert site.requests == []
    host.outside(curl("evil.test")).ok()


@pytest.mark.any_engine
def test_allowed_host_that_is_down_is_not_blamed_on_the_list(host, lab, gateway):
    lab.dns.records[API] = PUBLIC
    result = host.inside(curl(API, "gone.example.test"), *gateway, *allow("*.example.test"))
    assert result.failed
    assert "--allow-host" not in result.err


@pytest.mark.requires("native")
def test_denied_name_is_reported_without_its_escape_sequences(host, lab):
    result = host.inside(probe("dial", "evil\x1b[2J.test", 80), "--network-mode=proxy", *allow(API))
    assert result.failed
    assert "\x1b" not in result.err
    assert lab.dns.asked == []


@pytest.mark.requires("transparent_gateway")
@pytest.mark.usefixtures("lab")
def test_workspace_info_and_variables_show_the_mode(host):
    def observe(*flags):
        server = host.mcp(*flags)
        info = server.call("workspace_info")
        names = {line.partition("=")[0].upper() for line in server.output("env").splitlines()}
        mode = info["network_mode"]
        return mode, info["network_access"], info["allowed_hosts"], names & PROXY_VARIABLES

    hosts = [API, "*.other.test:8443"]
    assert observe() == ("off", False, [], set())
    assert observe("--network")[:2] == ("transparent", True)
    assert observe(*allow(*hosts)) == ("transparent", True, hosts, set())
    assert observe(*allow(*hosts), "--network-mode=proxy") == (
        "proxy",
        True,
        hosts,
        PROXY_VARIABLES,
    )
    assert API in host.mcp(*allow(API)).greeting["instructions"]


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize(
    "rule",
    ["", "a b.test", "a.test:0", "a.test:99999", "a.test:", "a.*.test", "*a.test", "u@a.test"],
)
def test_malformed_rule_is_refused(host, rule):
    run = host.tideyard("run", *allow(rule), "--", "true")
    assert (run.code, host.tideyard("mcp", *allow(rule)).code) == (125, 2)
    assert "--allow-host" in run.err
    assert "unexpected argument" not in run.err
