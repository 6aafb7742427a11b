"""`--backend kubernetes` on a real cluster, with the shipped role and `restricted` enforced."""

import json
import re
import signal
import subprocess
import tarfile

import pytest

from harness import images
from harness.client import warnings_of
from harness.cluster import BUSYBOX, NAMESPACE, SERVICE, Door, slowly
from harness.host import REPOSITORY, TIDEYARD_FAILED
from harness.observe import PATIENCE, Sleeper, wait_until
from harness.sandboxes import Launched

pytestmark = pytest.mark.only_on("kubernetes")
ALLOW_OPEN = "--k8s-allow-open-network"
REACH_SERVICE = f"timeout 1 bash -c ': < /dev/tcp/{SERVICE}/443'"


@pytest.fixture
def cluster(backend):
    return backend.cluster


def refusal(host, *flags, **options):
    result = host.outside(host.run_argv("touch ran", *flags), **options)
    assert result.code == TIDEYARD_FAILED, result.err
    assert not host.path("ran").exists()
    return result.err


def launch_many(server, *requests):
    """Side by side, since a pod takes a second."""
    calls = [server.begin("launch_sandbox", request) for request in requests]
    return [call.data()["sandbox_id"] for call in calls]


def begin_sleep(server, sandbox_id=None):
    sleeper = Sleeper()
    call = server.begin("run_command", {"command": str(sleeper), "sandbox_id": sandbox_id})
    sleeper.wait_started()
    return call


def test_pod_has_the_settings_and_no_secret_or_token(host, cluster):
    namespace = cluster.api("GET", f"namespaces/{NAMESPACE}")
    assert namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    gpus = {"nvidia.com/gpu": "2"}
    cluster.api("PATCH", "nodes/node/status", {"status": {"capacity": gpus, "allocatable": gpus}})
    labels = {"pool": "a", "nvidia.com/gpu.product": "T4"}
    cluster.api("PATCH", "nodes/node", {"metadata": {"labels": labels}})
    host.enter_context(cluster.having("runtimeclasses", "plain", handler="runc"))
    template = """
        [templates.placed]
        runtime = "plain"
        k8s-node-selector = ["pool=a"]
        k8s-toleration = ["dedicated=agents:NoSchedule", "spot"]
        k8s-pull-secret = ["registry"]
        [templates.elsewhere]
        k8s-namespace = "default"
        [templates.open]
        k8s-allow-open-network = true
    """
    config = host.config(host.elsewhere / "config.toml", template)
    server = host.mcp("--config", config, "--env=OPERATORS=canary-one", "--max-gpus=1")
    sizes = {"cpu": 0.5, "memory": 128, "disk": 16, "gpu_type": "T4"}
    sandbox = Launched(server, template="placed", secrets={"CALLERS": "canary-two"}, **sizes)

    assert sandbox.output("echo $OPERATORS $CALLERS") == "canary-one canary-two"
    assert "canary-" not in json.dumps([cluster.list("pods"), cluster.list("jobs")])
    assert sandbox.output("env | grep -c KUBERNETES; ls /run/secrets 2>&- || true") == "0"
    assert sandbox.output("whoami; git init -q && git status --short") == "user"
    assert sandbox.run("touch /usr/file")["exit_code"] == 1
    assert sandbox.output("id -u") != server.output("id -u")
    pod = cluster.pods()[sandbox.id]
    spec, annotations = pod["spec"], pod["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert spec["automountServiceAccountToken"] is False
    assert spec["runtimeClassName"] == "plain"
    assert labels.items() <= spec["nodeSelector"].items()
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["tolerations"][:2] == [
        {"key": "dedicated", "operator": "Equal", "value": "agents", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert spec["containers"][0]["resources"] == {
        "requests": {
            "cpu": "500m",
            "ephemeral-storage": "16777216",
            "memory": "134217728",
            "nvidia.com/gpu": "1",
        },
        "limits": {"cpu": "500m", "memory": "402653184", "nvidia.com/gpu": "1"},
    }
    for name, flag in ("elsewhere", "--k8s-namespace"), ("open", ALLOW_OPEN):
        assert flag in server.error("launch_sandbox", template=name).message

    sleeper = Sleeper()
    sandbox.start(sleeper)
    sleeper.wait_started()
    sandbox.call("terminate_sandbox")
    sleeper.assert_gone(within=2)
    assert sandbox.id not in cluster.pods()
    assert server.close() == 0
    cluster.wait_empty()


def test_volume_is_a_claim_that_outlasts_its_sandbox(host, cluster):
    cluster.add_disk("disk")
    # The scheduler can miss that the claim was bound, and then finds out at its next sweep.
    server = host.mcp("--volume=My_data", f"--image={BUSYBOX}", "--k8s-start-timeout=90")
    first = Launched(server, volumes={"/data": "My_data"})
    first.output("umask 077; echo kept > /data/note")
    first.call("terminate_sandbox")
    assert Launched(server, volumes={"/work": "My_data"}).output("cat /work/note") == "kept"
    claims = cluster.list("persistentvolumeclaims")
    assert "My_data" in [it["metadata"]["annotations"]["tideyard.volume"] for it in claims]


def test_network_that_is_not_enforced_is_refused_unless_the_operator_accepts_it(host, cluster):
    closed = host.mcp(ALLOW_OPEN)
    info = closed.call("workspace_info")
    assert (info["network_access"], info["network_mode"]) == (False, "off")
    assert closed.run(REACH_SERVICE)["exit_code"] == 124

    with cluster.unenforced():
        server = host.outside(host.mcp_argv("--k8s-start-timeout=2"))
        assert server.code == 3
        assert "no NetworkPolicy is enforced" in server.err
        assert ALLOW_OPEN in server.err

        accepted = host.mcp(ALLOW_OPEN)
        info = accepted.call("workspace_info")
        assert (info["network_access"], info["network_mode"]) == (True, "open")
        assert "network is open" in warnings_of(info)
        assert "no network access" not in accepted.greeting["instructions"]
        assert accepted.run(REACH_SERVICE)["exit_code"] == 0


def await_line(process, words):
    assert any(words in line for line in process.stderr), f"it ended without saying {words}"


def test_launch_waits_for_a_policy_that_is_applied_late(host, cluster):
    with cluster.unenforced():
        process = host.spawn(host.run_argv(f"{REACH_SERVICE}; echo $?"))
        await_line(process, b"has not closed its network yet")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
    assert process.communicate(timeout=PATIENCE)[0] == b"124\n"


def test_launch_waits_for_the_kubelets_next_pull(host, cluster):
    image = "localhost/late:1"
    layer = host.write(host.root / "late.tar", images.archive(images.busybox()))
    flags = f"--image={image}", "--k8s-start-timeout=120"
    process = host.spawn(host.run_argv(["echo", "ran"], *flags))
    await_line(process, b"could not be pulled, and the node tries again")
    cluster.run("load", image, layer)
    assert process.communicate(timeout=3 * PATIENCE)[0] == b"ran\n"


def test_policies_must_cover_the_pod_and_allow_it_nothing(host, cluster):
    def opening(labels):
        spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Egress"], "egress": [{}]}
        return cluster.having("networkpolicies", "opening", spec=spec)

    with opening({"app.kubernetes.io/managed-by": "tideyard"}):
        assert "the NetworkPolicy opening allows" in refusal(host)
    with opening({"app": "another"}):
        host.inside("true").ok()

    shipped = cluster.api("GET", "networkpolicies/tideyard-deny-all")
    cluster.api("DELETE", "networkpolicies/tideyard-deny-all")
    try:
        assert "no NetworkPolicy covers the pod" in refusal(host)
    finally:
        cluster.api(
            "POST", "networkpolicies", shipped | {"metadata": {"name": "tideyard-deny-all"}}
        )

    admin = host.write(host.elsewhere / "admin.yaml", cluster.door.kubeconfig("admin"))
    host.inside("true", env={"KUBECONFIG": str(admin)}).ok()
    (made,) = cluster.list("networkpolicies", namespace="default")
    assert made["spec"] == {
        "podSelector": {"matchExpressions": [{"key": "tideyard.sandbox", "operator": "Exists"}]},
        "policyTypes": ["Ingress", "Egress"],
    }


def test_warm_pod_is_not_given_out_once_a_policy_has_opened_its_network(host, cluster):
    server = host.mcp("--warm=1", "-v")
    wait_until(lambda: server.log.count("back end took") == 2, "the default and the warm pod")
    spec = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
    with cluster.having("networkpolicies", "opening", spec=spec):
        error = server.error("launch_sandbox")
    assert error.code == "isolation_unavailable"
    assert "the NetworkPolicy opening allows" in error.message
    assert Launched(server).output("echo closed") == "closed"


def test_what_cannot_work_is_refused_by_name(host, cluster):
    assert "--allow-root" in refusal(host, "--allow-root")
    assert "apt_packages" in refusal(host, "--apt-package=git")
    assert "--k8s-namespace" in refusal(host, "--backend=native", "--k8s-namespace=a")
    assert "deploy/sandboxes" in refusal(host, "--k8s-namespace=default")
    assert "RuntimeClass" in refusal(host, "--runtime=missing")
    assert "other" in refusal(host, "--k8s-context=other")
    assert "no kubeconfig at /missing" in refusal(host, env={"KUBECONFIG": "/missing"})
    planted = host.write("kubeconfig", cluster.door.kubeconfig())
    assert "a sandbox could change" in refusal(host, env={"KUBECONFIG": str(planted)})
    broken = host.write(host.elsewhere / "broken", "users: [{user: {token: canary-token}}]]\n")
    assert "canary-token" not in refusal(host, env={"KUBECONFIG": str(broken)})

    checks = json.loads(host.tideyard("doctor", "--json").ok())["checks"]
    (check,) = (check for check in checks if check["name"] == "kubernetes")
    assert check["status"] == "ok"
    assert NAMESPACE in check["detail"]
    cluster.wait_empty()


def test_credential_plugin_is_out_of_the_sandboxs_reach_and_leaves_stdin_alone(host, cluster):
    text = cluster.door.kubeconfig()
    token = re.search(r'token: "(.*)"', text)

    def using(command):
        plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": str(command)}
        config = text.replace(token[0], f"exec: {json.dumps(plugin)}")
        return {"KUBECONFIG": str(host.write(host.elsewhere / "plugin.yaml", config))}

    def program(path, script):
        return host.write(path, f"#!/bin/sh\n{script}\n", mode=0o755)

    answer = json.dumps({"status": {"token": token[1]}})
    honest = f"cat > /dev/null; ! [ -e venv ] && echo '{answer}'"
    host.prepend_path(program(host.elsewhere / "bin/sign-in", honest).parent)
    for name in "sign-in", "cat":
        planted = program(f"venv/{name}", f"touch {host.path('ran')}")
    host.prepend_path(planted.parent)
    assert host.inside("cat", env=using("sign-in"), input="mine").ok() == "mine"

    assert "a sandbox could change the credential plugin" in refusal(host, env=using(planted))
    assert 'credential plugin "missing"' in refusal(host, env=using("missing"))
    failing = program(host.elsewhere / "failing", "echo canary-token; echo expired >&2; exit 7")
    complaint = refusal(host, env=using(failing))
    assert all(part in complaint for part in ("expired", "plugin failed (exit status: 7)"))
    assert "canary-token" not in complaint


def test_caller_who_cannot_wait_for_a_node_finds_the_same_pod_later(host, cluster):
    template = '[templates.late]\nk8s-node-selector = ["late=yes"]\n'
    config = host.config(host.elsewhere / "config.toml", template)
    server = host.mcp("--config", config, "--template=late", "--yield-after=1")
    error = server.error("run_command", command="true")
    assert (error.code, "unschedulable" in error.message) == ("still_preparing", True)
    assert server.error("launch_sandbox", secrets={"FIRST": "a"}).code == "still_preparing"
    waiting = cluster.pods().keys()
    assert len(waiting) == 2

    cluster.api("PATCH", "nodes/node", {"metadata": {"labels": {"late": "yes"}}})

    def answer(tool, **arguments):
        result = server.begin(tool, arguments).request.result()
        return result.get("structuredContent")

    sandbox_id = slowly(lambda: answer("launch_sandbox"), "the launch")["sandbox_id"]
    assert slowly(lambda: answer("run_command", command="echo up"), "the pod")["output"] == "up\n"
    assert server.output("echo ${FIRST-unset}", sandbox_id=sandbox_id) == "unset"
    assert cluster.pods().keys() == waiting


def test_pod_that_waits_for_a_gpu_gives_way_to_a_launch_with_another(host, cluster):
    server = host.mcp("--max-gpus=1", "--yield-after=1")
    for model in "A100", "H100":
        assert server.error("launch_sandbox", gpu_type=model).code == "still_preparing"

    def models():
        selectors = (pod["spec"]["nodeSelector"] for pod in cluster.pods().values())
        return {it.get("nvidia.com/gpu.product") for it in selectors}

    slowly(lambda: models() == {None, "H100"}, "the first pod to give way")


def assert_launch_failures_are_named(host, cluster):
    with tarfile.open(host.root / "bare.tar", "w") as layer:
        layer.add(REPOSITORY / "LICENSE", "LICENSE")
    cluster.run("load", "localhost/bare:1", host.root / "bare.tar")
    host.enter_context(cluster.having("runtimeclasses", "broken", handler="missing"))
    expected = {
        "--cpus=512": ["unschedulable", "Insufficient cpu"],
        "--image=localhost/missing:1": ["cannot pull the image localhost/missing:1"],
        "--image=localhost/bare:1": ["localhost/bare:1", "needs /bin/sh"],
        "--runtime=broken": ["cannot start", 'no runtime for "missing"'],
    }
    runs = [host.spawn(host.run_argv("true", flag, "--k8s-start-timeout=2")) for flag in expected]
    for run, parts in zip(runs, expected.values(), strict=True):
        last_line = run.communicate(timeout=PATIENCE)[1].decode().splitlines()[-1]
        assert run.returncode == TIDEYARD_FAILED
        assert all(part in last_line for part in parts), last_line

    with cluster.having("resourcequotas", "none", spec={"hard": {"pods": "0"}}):
        slowly(lambda: cluster.api("GET", "resourcequotas/none")["status"].get("used"), "a count")
        assert "exceeded quota" in refusal(host)


def assert_endings_are_named(host, cluster):
    server = host.mcp()
    deleted, evicted = launch_many(server, {}, {})
    small = {"limits": [{"type": "Container", "default": {"memory": "48Mi"}}]}
    with cluster.having("limitranges", "small", spec=small):
        starved = Launched(server)

    call = begin_sleep(server, deleted)
    cluster.api("DELETE", cluster.path_of(deleted))
    error = call.error()
    assert (error.code, "its pod was deleted" in error.message) == ("sandbox_not_running", True)
    assert "deleted" in server.error("run_command", command="true", sandbox_id=deleted).message

    call, path = begin_sleep(server, evicted), cluster.path_of(evicted)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
    cluster.api("POST", f"{path}/eviction", eviction | {"metadata": {"name": path[len("pods/") :]}})
    assert "its pod was evicted" in call.error().message

    # No process holds these pages, so killing the writer frees nothing. With cgroup v1 the kernel
    # kills one process at a time, and the score makes it take the guest first.
    fill = "echo 0 > /proc/$$/oom_score_adj; while :; do head -c 1M /dev/zero >> /dev/shm/f; done"

    def has_starved():
        starved.begin("run_command", command=fill).request.result()
        return starved.listed()["status"] == "stopped"

    wait_until(has_starved, "the pod to run out of memory")
    assert "ran out of memory" in starved.error("run_command", command="true").message
    assert server.output("echo unharmed") == "unharmed"
    assert server.close() == 0


def test_each_failure_reaches_the_caller_as_its_reason(host, cluster):
    """An API server counts as lost only after a while, so the rest is shown meanwhile."""
    door = host.enter_context(Door(cluster))
    kubeconfig = {"KUBECONFIG": str(host.write(host.elsewhere / "door.yaml", door.kubeconfig()))}
    cut_off = host.mcp("--yield-after=0", "--k8s-lease=42", env=kubeconfig)
    sandbox = Launched(cut_off)
    call = begin_sleep(cut_off, sandbox.id)
    door.shut()
    assert "API server" in refusal(host, env=kubeconfig)

    assert_launch_failures_are_named(host, cluster)
    assert_endings_are_named(host, cluster)

    wait_until(call.request.answer.done, "the call to end", 3 * PATIENCE)
    error = call.error()
    assert error.code == "sandbox_not_running"
    assert f"API server at https://localhost:{door.port}/ is unreachable" in error.message
    door.is_open = True
    slowly(lambda: not cluster.pods(), "the pods to be deleted after all")


def test_command_outlasts_a_restart_of_the_api_server(host, cluster, server):
    process_id = server.start("for i in $(seq 30); do echo $i; sleep 0.1; done")
    call = server.begin("run_command", {"command": "touch /tmp/began; sleep 2; echo once"})
    server.output("until [ -e /tmp/began ]; do sleep 0.05; done")
    cluster.run("api", "stop")
    cluster.run("api", "start")
    assert call.data()["output"] == "once\n"
    assert server.finish(process_id) == ("".join(f"{i}\n" for i in range(1, 31)), 0)
    assert Launched(server).output("echo new") == "new"


def test_cluster_deletes_the_pods_of_a_tideyard_that_was_killed(host, cluster):
    server = host.mcp("--k8s-lease=6", "--warm=1", "--max-sandboxes=2", "--yield-after=1")
    slowly(lambda: len(cluster.pods()) == 2, "the warm pod")
    assert server.error("launch_sandbox", cpu=512).code == "still_preparing"
    sleeper = Sleeper()
    server.start(sleeper)

    def deadline():
        (job,) = cluster.list("jobs")
        return job["spec"]["activeDeadlineSeconds"]

    slowly(lambda: deadline() >= 14, "the lease to outlast its first term")
    assert len(cluster.pods()) == 3
    assert sleeper.pids()
    server.process.send_signal(signal.SIGKILL)
    cluster.wait_empty(2 * PATIENCE)
    sleeper.assert_gone()
