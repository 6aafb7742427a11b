"""Engines that differ from the rig's: the real one, behind a proxy that adds the difference."""

import base64
import contextlib
import json
import re
import shlex
import socket
import time

import pytest

from harness import debs
from harness.client import warnings_of
from harness.engine_proxy import EngineProxy
from harness.host import TIDEYARD_FAILED, python
from harness.observe import status_fields
from harness.sandboxes import Launched

pytestmark = [pytest.mark.portable, pytest.mark.requires("container")]
docker = pytest.mark.only_on("docker")
podman = pytest.mark.only_on("podman")
GPUS = {f"nvidia.com/gpu={index}": f"/dev/nvidia{index}" for index in range(2)}


class SnapDocker(EngineProxy):
    """AppArmor lets the snap's daemon change to the container's profile only without the flag."""

    def create(self, config):
        self.has_flag = any(it.startswith("no-new-privileges") for it in config["SecurityOpt"])

    def refuse(self, action):
        return (
            action == "start" and self.has_flag and "exec /.tideyard/guest: operation not permitted"
        )


@docker
@pytest.mark.parametrize("flags", [[], ["--allow-root"]], ids=["user", "root"])
def test_snap_docker_runs_a_sandbox_that_gains_no_privileges(host, flags):
    SnapDocker(host)
    assert status_fields(host.inside("cat /proc/self/status", *flags).ok())["NoNewPrivs"] == "1"


@docker
def test_a_containers_loopback_is_not_paced(host):
    assert host.inside("cat /proc/sys/net/ipv4/tcp_congestion_control").ok().strip() != "bbr"


class PodmanWithoutSystemd(EngineProxy):
    """Rootless on cgroup v2, it reports the limits that it was given, and crun skips them."""

    def create(self, config):
        names = "Memory", "MemorySwap", "NanoCpus", "PidsLimit"
        self.limits = {name: config.pop(name) for name in names if name in config}

    def inspect(self, config):
        config |= self.limits


@podman
class TestLimitsThatAreOnlyReported:
    @pytest.fixture(autouse=True)
    def _engine(self, host):
        PodmanWithoutSystemd(host)

    def test_guest_enforces_memory_and_processes(self, host):
        server = host.mcp("--memory=64m", "--max-processes=32")
        limits = server.call("workspace_info")["limits"]
        assert {limits[it]["enforced_by"] for it in ("memory", "max_processes")} == {
            "sampling by the guest"
        }
        grow = python("import time; held = b'x' * (200 << 20); time.sleep(60)")
        assert server.run(shlex.join(grow))["killed"] == "memory_limit"
        forks = server.run("for n in {1..99}; do sleep 60 & done; wait", timeout_seconds=20)
        assert (forks.get("killed") != "timeout", "--max-processes" in warnings_of(forks)) == (
            True,
            True,
        )

    def test_cpus_are_refused(self, host):
        result = host.tideyard("run", "--cpus=0.5", "--", "touch", "ran")
        assert (result.code, "ignores --cpus" in result.err) == (TIDEYARD_FAILED, True)
        assert not host.path("ran").exists()


class PodmanWithTwoGpus(EngineProxy):
    """From 5.4 on it takes requests for CDI devices alone, and resolves them at the attach."""

    def version(self, answer):
        answer["Version"] = "5.4.0"

    def create(self, config):
        requests = [it for it in config.pop("DeviceRequests", []) if it.get("Driver") == "cdi"]
        names = {name for request in requests for name in request["DeviceIDs"]}
        self.unknown = names - GPUS.keys()
        config["Devices"] = [
            {"PathOnHost": "/dev/null", "PathInContainer": path, "CgroupPermissions": "rw"}
            for name, path in GPUS.items()
            if name in names
        ]

    def inspect(self, config):
        config["Devices"] = []

    def refuse(self, action):
        if action == "attach" and self.unknown:
            return f"unresolvable CDI devices {', '.join(self.unknown)}"
        return None


@podman
def test_podman_gets_gpus_as_cdi_devices(host):
    PodmanWithTwoGpus(host)
    server = host.mcp("--max-gpus=5")
    assert Launched(server, gpu_count=2).output("echo /dev/nvidia*") == "/dev/nvidia0 /dev/nvidia1"
    assert server.run("ls /dev/nvidia0")["exit_code"] != 0
    message = server.error("launch_sandbox", gpu_count=3).message
    assert ("nvidia.com/gpu=2" in message, "nvidia-ctk" in message) == (True, True)


@podman
def test_podman_that_would_drop_the_gpus_is_refused(host):
    error = host.mcp("--max-gpus=1").error("launch_sandbox", gpu_count=1)
    assert (error.code, "Podman 5.4" in error.message) == ("unsupported", True)


class SlowKeys(EngineProxy):
    """Podman takes a byte for a detach key only if it arrives alone, as any byte may."""

    def feed(self, client, engine):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                for piece in filter(None, re.split(b"([\x10\x11])", data)):
                    engine.sendall(piece)
                    time.sleep(0.05)
            engine.shutdown(socket.SHUT_WR)


@podman
def test_detach_keys_are_data(host):
    SlowKeys(host)
    data = b"a\x10\x11b\x10"
    assert host.inside("cat", input=data).stdout == data


class BuildsWithNetwork(EngineProxy):
    """It gives a step that should have no network the usual one."""

    def route(self, target):
        return target.replace("networkmode=none", "networkmode=default")


@docker
def test_packages_scripts_do_not_run_if_the_engine_leaves_them_a_network(host, engine):
    BuildsWithNetwork(host)
    engine.serve(debs.repository("networked"))
    result = host.tideyard("run", "--apt-package=networked", "--", "true")
    assert result.code == TIDEYARD_FAILED
    assert "did not take the network away" in result.err


class Endless(EngineProxy):
    """An image or a build has a say in what an engine answers."""

    def __init__(self, host, action, status):
        super().__init__(host)
        self.action, self.status, self.was_read_to_the_end = action, status, False

    def answer(self, action, headers):
        return action == self.action and self.pieces()

    def pieces(self):
        yield f'HTTP/1.1 {self.status} -\r\n\r\n{{"message": "'.encode()
        yield from [b"x" * (1 << 20)] * 256
        self.was_read_to_the_end = True


@docker
@pytest.mark.parametrize(("action", "status"), [("json", 200), ("json", 500), ("create", 200)])
def test_reply_without_end_is_refused(host, action, status):
    proxy = Endless(host, action, status)
    result = host.tideyard("run", "--image", "127.0.0.1:5000/absent:1", "--", "true")
    assert "its reply is larger than the limit of 16 MiB" in result.err
    assert (result.code, proxy.was_read_to_the_end) == (TIDEYARD_FAILED, False)


class RecordsLogin(EngineProxy):
    def answer(self, action, headers):
        self.login = headers["X-Registry-Auth"]


@docker
def test_login_is_in_the_alphabet_that_engines_read(host):
    proxy, login = RecordsLogin(host), {"username": "tess", "password": "???>>>"}
    settings = {"auths": {"127.0.0.1:5000": login}}
    host.write(host.home / ".docker/config.json", json.dumps(settings))
    host.tideyard("run", "--image", "127.0.0.1:5000/absent:1", "--", "true")
    sent = json.dumps({"serveraddress": "127.0.0.1:5000"} | login, separators=(",", ":"))
    assert proxy.login == base64.urlsafe_b64encode(sent.encode()).decode()


class ReportsManyMounts(EngineProxy):
    """As it does when --hide matches thousands of files, which would take long to mount."""

    def inspect(self, config):
        config["Mounts"] *= 10_000 // len(config["Mounts"])


@docker
def test_container_may_have_thousands_of_mounts(host):
    ReportsManyMounts(host)
    assert host.inside("echo started").ok() == "started"
