"""`--warm`: sandboxes that are started before anybody asks for them."""

import json

import pytest
from e2b import Sandbox

from harness.cluster import NAMESPACE, slowly
from harness.e2b import E2bServer
from harness.engines import LABEL
from harness.observe import wait_until
from harness.sandboxes import Launched, scratch_directories, statuses


def places(backend):
    """How to destroy each running pod or container, by its sandbox's id."""
    if backend.name == "kubernetes":
        cluster = backend.cluster
        return {
            id: lambda pod=pod: cluster.api("DELETE", f"pods/{pod['metadata']['name']}")
            for id, pod in cluster.pods().items()
            if pod["status"]["phase"] == "Running"
        }
    engine = backend.engine
    return {
        it["Labels"][LABEL]: lambda it=it: engine.api("POST", f"containers/{it['Id']}/kill")
        for it in engine.api("GET", "containers/json").json()
    }


@pytest.mark.only_on("docker", "kubernetes")
def test_warm_place_has_one_user_and_counts_towards_the_limit(host, backend):
    log = host.elsewhere / "audit.jsonl"
    flags = "--warm=1", "--max-sandboxes=2", "--env=A=operators", "--audit-log", log
    server = host.mcp(*flags, "--tools=terminal,sandboxes")
    server.output("true")
    known = set()

    def new_place():
        """Waits for the one place that has not been seen yet."""
        (id,) = slowly(lambda: places(backend).keys() - known, "a warm place")
        known.add(id)
        return id

    slowly(lambda: len(places(backend)) == 2, "the default sandbox and a warm one")
    known |= places(backend).keys()
    assert statuses(server) == {}
    first = Launched(server, env={"A": "callers"}, secrets={"B": "canary-secret"})
    assert first.id in known
    assert first.output("echo $A $B | tee note ~/note /tmp/note") == "callers canary-secret"
    first.output("echo canary-secret")
    assert "canary-secret" not in log.read_text()
    assert first.id in {json.loads(line).get("sandbox") for line in log.read_text().splitlines()}

    lost = new_place()
    places(backend)[lost]()
    replacement = new_place()
    # It was made for another size, and holds the last slot.
    other = Launched(server, memory=128)
    assert other.id not in known
    known.add(other.id)
    assert replacement not in places(backend)
    assert server.error("launch_sandbox").code == "limit_reached"

    first.call("terminate_sandbox")
    warm = new_place()
    second = Launched(server)
    assert second.id == warm
    assert second.output("echo $A ${B-unset}; cat note ~/note /tmp/note 2>&- | wc -c").split() == [
        "operators",
        "unset",
        "0",
    ]

    other.call("terminate_sandbox")
    new_place()
    assert server.close() == 0
    assert not places(backend)


@pytest.mark.only_on("kubernetes")
def test_pool_that_cannot_be_filled_says_why_and_recovers(host, backend):
    cluster = backend.cluster
    with cluster.having("resourcequotas", "one", spec={"hard": {"pods": "1"}}):
        slowly(lambda: cluster.api("GET", "resourcequotas/one")["status"].get("used"), "a count")
        cluster.wait_empty()
        server = host.mcp("--warm=1")
        wait_until(lambda: "exceeded quota" in server.log, "a warning")
        assert server.error("launch_sandbox").code == "limit_reached"
    slowly(lambda: len(places(backend)) == 2, "a warm pod")
    assert server.log.count("--warm cannot") == 1


@pytest.mark.only_on("kubernetes")
def test_warm_pod_is_not_given_out_once_a_policy_opens_its_network(host, backend):
    server = host.mcp("--warm=1")
    slowly(lambda: len(places(backend)) == 2, "a warm pod")
    cluster = backend.cluster
    # The stream is opened after the checks.
    wait = "until grep -qas -e '--attac[h]' /proc/[0-9]*/cmdline; do sleep 0.1; done"
    for path in map(cluster.path_of, cluster.pods()):
        cluster.run("kubectl", "exec", f"--namespace={NAMESPACE}", path, "--", "sh", "-c", wait)
    spec = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
    with cluster.having("networkpolicies", "opening", spec=spec):
        error = server.error("launch_sandbox")
    assert (error.code, "opening allows" in error.message) == ("isolation_unavailable", True)


@pytest.mark.only_as("user")
def test_launches_at_once_never_share_a_place(host):
    server = host.mcp("--warm=4")
    wait_until(lambda: len(scratch_directories(host)) == 4, "four warm places")
    calls = [server.begin("launch_sandbox", {"env": {"N": str(n)}}) for n in range(12)]
    ids = [call.data()["sandbox_id"] for call in calls]
    seen = [server.output("echo $N >> log; cat log", sandbox_id=id) for id in ids]
    assert seen == [str(n) for n in range(12)]
    wait_until(lambda: len(scratch_directories(host)) == 16, "the pool to be filled again")
    assert server.close() == 0
    assert not scratch_directories(host)


@pytest.mark.only_as("user")
def test_no_launch_gets_a_root_that_was_replaced_meanwhile(host):
    data = host.elsewhere / "data.csv"
    host.write(data, "old")
    server = host.mcp("--warm=2", f"--readable-root={data}")
    wait_until(lambda: len(scratch_directories(host)) == 2, "two warm places")
    assert Launched(server).output(f"cat {data}") == "old"
    data.unlink()
    host.write(data, "new")
    assert Launched(server).output(f"cat {data}") == "new"


@pytest.mark.only_as("user")
def test_serve_and_stateless_calls_take_warm_places(host):
    def warm_place():
        wait_until(lambda: len(scratch_directories(host)) == 2, "a warm place")
        return max(scratch_directories(host), key=lambda path: path.stat().st_ctime_ns)

    flags = "--warm=1", "--stateless", "--tools=code"
    server = host.connect([host.binary, "mcp", *flags])
    home = wait_until(lambda: next(warm_place().glob("home"), None), "its home")
    host.write(home / "mark", "warm")
    code = "import os; os.path.exists(os.path.expanduser('~/mark'))"
    assert [server.call("run_code", code=code)["result"] for _ in range(2)] == ["True", "False"]
    assert server.close() == 0

    E2bServer(host, "--warm=1")
    homes = ".local/share/tideyard/serve/0/files/*/home"
    host.write(wait_until(lambda: next(host.home.glob(homes), None), "its home") / "mark", "warm")
    assert Sandbox.create(envs={"A": "b"}).commands.run("cat mark; echo $A").stdout == "warmb\n"


@pytest.mark.only_as("user")
def test_warm_is_refused_where_it_could_do_nothing(host):
    for arguments in (
        ["run", "--warm=1", "--", "true"],
        ["wrap", "--warm=1", "--", "cat"],
        ["mcp", "--warm=1", "--tools=terminal"],
        ["mcp", "--warm=3", "--max-sandboxes=2"],
    ):
        result = host.tideyard(*arguments)
        assert result.code == (125 if arguments[0] == "run" else 2)
        assert "--warm" in result.err
