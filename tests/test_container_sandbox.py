"""What is particular to the inside of a container: its image, mounts, rights and limits."""

import dataclasses
import os

import pytest

from harness import images
from harness.client import warnings_of
from harness.engines import DEFAULT_IMAGE
from harness.host import TIDEYARD_FAILED, python
from harness.lab import API, PRIVATE, allow, curl
from harness.observe import Sleeper, status_fields
from harness.repos import make_repository
from harness.sandboxes import Launched, statuses

pytestmark = [pytest.mark.portable, pytest.mark.requires("container")]
rootful = pytest.mark.only_on("docker", "podman")
MIB = 1 << 20


def host_config(engine, server):
    server.output("true")
    (container,) = engine.containers()
    return engine.inspect(container)["HostConfig"]


class TestAnyImage:
    def test_default_is_slim_python_and_nothing_of_the_hosts(self, host, engine, server):
        host.prepend_path(host.write(host.home / ".cargo/bin/cargo", "", mode=0o755).parent)
        assert host.inside("command -v cargo || test -e /usr/bin/docker-registry").failed
        host.outside("command -v cargo && test -e /usr/bin/docker-registry").ok()
        assert server.output("python3 -c 'print(6 * 7)'") == "42"
        image = engine.api("GET", f"images/{DEFAULT_IMAGE}/json").json()["Id"]
        wanted = image.removeprefix("sha256:")
        assert any(wanted in engine.inspect(id)["Image"] for id in engine.containers())

    def test_guest_is_pid_1_whatever_the_entry_point(self, host, engine):
        image = images.load(engine, Entrypoint=["/bin/false"], Cmd=["no"], WorkingDir="/bin")
        first, cwd = (
            host.inside(["sh", "-c", "cat /proc/1/comm; pwd"], "--image", image).ok().split()
        )
        assert (first, cwd) == ("tideyard-guest", "/workspace")

    def test_image_without_a_shell(self, host, engine):
        flags = ["--image", images.load(engine, images.only("cat"))]
        host.write("file", "text")
        assert host.inside(["cat", "file"], *flags).ok() == "text"
        assert "shell" in host.tideyard("run", *flags).err
        server = host.mcp(*flags)
        sandbox = Launched(server)
        sandbox.call("write_file", path="note", content="no shell needed")
        assert sandbox.execute("cat", "note")["stdout"] == "no shell needed"
        assert "shell" in server.error("run_command", command="true").message

    def test_image_without_bash_gets_sh(self, host, engine):
        flags = ["--image", images.load(engine)]
        assert host.mcp(*flags).output("echo $((6 * 7))") == "42"
        assert host.tideyard("run", *flags, input="echo $((6 * 7))\n").ok() == "42"

    def test_images_variables_apply_below_the_users(self, host, engine):
        files = images.busybox() | {"opt/tools/greet": b"#!/bin/sh\necho $COLOUR $SHAPE\n"}
        variables = ["PATH=/opt/tools:/bin", "COLOUR=teal", "SHAPE=a=b c"]
        flags = ["--image", images.load(engine, files, Env=variables)]
        assert host.inside(["greet"], *flags).ok() == "teal a=b c"
        assert host.inside(["greet"], *flags, "--env", "COLOUR=red").ok() == "red a=b c"
        server = host.mcp(*flags)
        assert server.output("greet") == "teal a=b c"
        assert Launched(server, env={"SHAPE": "round"}).execute("greet")["stdout"] == "teal round\n"

    @pytest.mark.parametrize("owner", ["1234:1234", "no-such-user"], ids=["number", "unknown"])
    def test_files_belong_to_the_user_whatever_the_images_is(self, host, engine, owner):
        flags = ["--image", images.load(engine, User=owner)]
        host.inside(["sh", "-c", "touch by-command ~/note /tmp/note"], *flags).ok()
        host.mcp(*flags).call("write_file", path="by-tool", content="")
        for name in ("by-command", "by-tool"):
            info = host.path(name).stat()
            assert (info.st_uid, info.st_gid) == (host.user.uid, host.user.gid)

    def test_user_has_a_name(self, host):
        source = "import getpass, os, pwd; getpass.getuser(); print(pwd.getpwuid(os.getuid())[5])"
        assert host.inside(python(source)).ok() == "/home/user"

    def test_hosts_ca_location_does_not_hide_the_images(self, host):
        host.env["SSL_CERT_DIR"] = "/no/such/directory"
        source = "import ssl; print(len(ssl.create_default_context().get_ca_certs()) > 50)"
        assert host.inside(python(source)).ok() == "True"

    def test_guest_binary_is_used_in_place_of_the_embedded_one(self, host, engine):
        server = host.mcp()
        server.output("true")
        pid = engine.inspect(engine.containers()[0])["State"]["Pid"]
        guest = host.elsewhere / "guest"
        engine.run("cp", f"/proc/{pid}/exe", guest)
        assert host.inside("echo ran", "--guest-binary", guest).ok() == "ran"
        for content in (b"", b"not a program", images.busybox()["bin/busybox"]):
            host.write(guest, content, mode=0o755)
            result = host.tideyard("run", "--guest-binary", guest, "--", "touch", "ran")
            assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
            assert "guest" in result.err


class TestMounts:
    @pytest.mark.portable(sampled=False)
    def test_every_temporary_directory_is_a_part_of_the_memory_limit(self, host):
        script = "touch /run/a /tmp/a /var/tmp/a && df -m --output=size /run /tmp /var/tmp"
        assert host.inside(script, "--memory=256m").ok().split()[1:] == ["16", "128", "16"]

    def test_path_with_a_colon_and_a_comma_works_on_docker_and_is_refused_by_podman(self, host):
        host.workspace = host.mkdir(host.home / "a:b,c")
        result = host.tideyard("run", "--", "touch", "ran")
        if host.backend.name == "docker":
            assert (result.code, host.path("ran").exists()) == (0, True)
        else:
            assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
            assert "a:b,c" in result.err

    def test_name_that_a_sandbox_chose_is_not_read_as_mount_options(self, host, canary):
        make_repository(host, host.workspace)
        module = f".git/modules/m,rw,source={host.elsewhere}"
        host.inside(["git", "init", "-q", "--bare", module]).ok()
        assert host.inside(["grep", "-r", canary.secret, "."]).code == 1
        change = f"echo '[core]' >> '{module}/config'"
        assert host.inside(change).failed
        host.inside(change, "--git", "write").ok()

    @pytest.mark.only_on("docker")
    def test_workspace_that_is_open_only_to_a_group_of_the_users(self, host):
        group = 60777
        os.chown(host.workspace, 0, group)
        host.workspace.chmod(0o770)
        host.user = dataclasses.replace(host.user, groups=(group,))
        host.inside("touch made").ok()
        assert host.path("made").stat().st_uid == host.user.uid


class TestRights:
    def test_engine_is_asked_for_no_capability_and_no_network(self, engine, server):
        config = host_config(engine, server)
        assert (config["NetworkMode"], config["Privileged"]) == ("none", False)
        for process in ("1", "self"):
            found = status_fields(server.output(f"cat /proc/{process}/status"))
            assert [int(found[name], 16) for name in ("CapPrm", "CapEff", "CapBnd")] == [0, 0, 0]
            assert found["NoNewPrivs"] == "1"

    def test_engines_network_is_out_of_reach_even_with_a_gateway(self, host, engine):
        (engine.www / "page").write_text("engine's")
        assert engine.run(*curl(f"{PRIVATE}/page")) == "engine's"
        host.lab = engine
        fetch = curl("--noproxy", "*", f"{PRIVATE}/page")
        assert host.inside(fetch, "--network").failed
        assert host.inside(curl(f"{PRIVATE}/page"), *allow(PRIVATE)).ok() == "engine's"

    def test_engines_socket_is_out_of_reach(self, host, engine):
        ping = curl("--unix-socket", engine.socket, "http://engine/_ping")
        assert host.outside(ping).ok() == "OK"
        assert host.inside(ping).failed
        # A socket needs no write access to its file system, so a read-only mount does not close it.
        granted = host.tideyard("run", "--readable-root", engine.socket.parent, "--", *ping)
        assert (granted.code != 0, granted.out) == (True, "")

    @pytest.mark.usefixtures("lab")
    def test_gateway_is_a_proxy(self, host):
        assert host.mcp(*allow(API)).call("workspace_info")["network_mode"] == "proxy"
        result = host.tideyard("run", "--network-mode=transparent", *allow(API), "--", "true")
        assert result.code == TIDEYARD_FAILED
        assert "--network-mode" in result.err

    def test_isolation_level_is_natives_alone(self, host):
        result = host.tideyard("run", "--isolation=no-landlock", "--", "true")
        assert result.code == TIDEYARD_FAILED
        assert "--isolation" in result.err

    def test_output_is_not_kept_in_the_engines_log(self, engine, server):
        assert host_config(engine, server)["LogConfig"]["Type"] == "none"

    def test_variables_are_not_shown_to_the_engines_other_users(self, host, engine):
        server = host.mcp("--env", "GIVEN=canary-1")
        sandbox = Launched(server, secrets={"SECRET": "canary-2"})
        assert sandbox.output("echo $GIVEN $SECRET") == "canary-1 canary-2"
        assert "canary" not in str([engine.inspect(id) for id in engine.containers()])


class TestRuntime:
    @rootful
    @pytest.mark.needs("runsc")
    def test_gvisor(self, host, engine, canary):
        host.lab = engine
        (engine.www / "page").write_text("hello")
        if host.backend.name == "podman":
            # Podman's API takes no runtime, so Tideyard has to start the service itself.
            del host.env["CONTAINER_HOST"]
            host.env |= engine.podman_variables()
        assert host.inside("uname -r").ok() == os.uname().release
        server = host.mcp("--runtime", "runsc", *allow(PRIVATE))
        assert server.output("uname -r") != os.uname().release, "gVisor is a kernel of its own"
        server.call("write_file", path="index.html", content="from gVisor")
        assert host.path("index.html").stat().st_uid == host.user.uid
        assert server.output(f"curl -sS {PRIVATE}/page") == "hello"
        assert server.run(f"cat {canary.path}")["exit_code"] == 1
        assert server.run("sleep 99", timeout_seconds=1)["killed"] == "timeout"
        server.expect(server.start("python3 -u -m http.server 8080", pty=True), "Serving HTTP")
        url = server.call("expose_port", port=8080)["url"]
        assert host.outside(curl(url)).ok() == "from gVisor"
        assert server.call("run_code", code="6 * 7")["result"] == "42"

    @pytest.mark.only_on("docker")
    @pytest.mark.needs("runsc")
    def test_sudo_under_gvisor(self, host):
        script = "sudo touch /usr/made made && sudo id -u"
        assert host.inside(script, "--runtime=runsc", "--allow-root").ok() == "0"
        assert host.path("made").stat().st_uid == host.user.uid

    @pytest.mark.only_on("docker")
    def test_runtime_without_a_kernel_of_its_own_gets_no_extra_memory(self, host, engine):
        server = host.mcp("--runtime=runc", "--memory=64m")
        assert host_config(engine, server)["Memory"] == 64 * MIB

    @pytest.mark.only_on("podman")
    @pytest.mark.needs("runsc")
    def test_service_that_ignores_the_runtime_is_refused(self, host):
        result = host.tideyard("run", "--runtime", "runsc", "--", "uname", "-r")
        assert (result.code, result.out, "--runtime" in result.err) == (TIDEYARD_FAILED, "", True)

    def test_unknown_runtime_is_never_replaced_by_the_default(self, host):
        result = host.tideyard("run", "--runtime", "frobnicate", "--", "touch", "ran")
        assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
        # Podman's API takes no runtime at all.
        assert {"docker": "frobnicate", "podman": "ignores --runtime"}[
            host.backend.name
        ] in result.err


class TestLimits:
    """That they hold is shown by test_limits.py."""

    FLAGS = ("--memory=128m", "--max-processes=64")

    @rootful
    def test_engine_is_given_them(self, host, engine):
        server = host.mcp(*self.FLAGS, "--cpus=1")
        config = host_config(engine, server)
        # The guest needs a little of each for itself.
        assert 128 * MIB <= config["Memory"] == config["MemorySwap"] <= 192 * MIB
        assert 64 <= config["PidsLimit"] <= 128
        assert config["NanoCpus"] == 1e9
        limits = server.call("workspace_info")["limits"]
        assert all(
            "cgroup" in limits[it]["enforced_by"] for it in ("memory", "cpus", "max_processes")
        )

    @pytest.mark.only_on("podman-rootless")
    def test_engine_that_ignores_them_gets_no_credit(self, host):
        server = host.mcp(*self.FLAGS)
        assert "libpod" not in server.output("cat /proc/self/cgroup")
        limits = server.call("workspace_info")["limits"]
        assert not any(
            "cgroup" in limit["enforced_by"] for limit in limits.values() if limit["value"]
        )
        result = host.tideyard("run", "--cpus=0.5", "--", "true")
        assert (result.code, "--cpus" in result.err) == (TIDEYARD_FAILED, True)

    @pytest.mark.only_on("podman-rootless")
    def test_guest_kills_what_goes_past_the_process_limit(self, host):
        server, sleeper = host.mcp("--max-processes=64"), Sleeper()
        assert server.output("for n in {1..40}; do sleep 0.5 & done; wait; echo fits") == "fits"
        result = server.run(f"for n in {{1..200}}; do {sleeper} & done; wait", timeout_seconds=20)
        assert (result.get("killed"), result["exit_code"]) == (None, 137)
        assert ("--max-processes" in warnings_of(result), "--memory" in warnings_of(result)) == (
            True,
            False,
        )
        sleeper.assert_gone()
        assert server.output("echo alive") == "alive"


class TestGpus:
    @pytest.fixture
    def driver(self, engine, host):
        (engine.directory / "gpus").touch()
        host.callback((engine.directory / "gpus").unlink)

    def test_operator_must_allow_them(self, server):
        error = server.error("launch_sandbox", gpu_count=1)
        assert error.code == "permission_denied"
        assert "--max-gpus" in error.message

    def test_engine_that_has_none_is_not_passed_off_as_having_them(self, host):
        server = host.mcp("--max-gpus", "1")
        assert "gpu" in server.error("launch_sandbox", gpu_count=1).message.lower()
        assert "running" not in statuses(server).values()

    @pytest.mark.only_on("docker")
    @pytest.mark.usefixtures("driver")
    def test_budget_covers_all_of_a_servers_sandboxes(self, host, engine):
        def requested():
            configs = [engine.inspect(id)["HostConfig"] for id in engine.containers()]
            requests = [request for it in configs for request in it["DeviceRequests"] or []]
            return sorted(max(it["Count"], len(it["DeviceIDs"] or [])) for it in requests)

        server = host.mcp("--max-gpus", "3")
        server.output("true")
        first = Launched(server, gpu_count=2)
        assert "--max-gpus" in server.error("launch_sandbox", gpu_count=2).message
        Launched(server, gpu_count=1)
        assert requested() == [1, 2]
        first.call("terminate_sandbox")
        assert Launched(server, gpu_count=2).output("echo ran") == "ran"

    @pytest.mark.only_on("docker")
    @pytest.mark.usefixtures("driver")
    def test_type_cannot_be_chosen(self, host):
        error = host.mcp("--max-gpus", "1").error("launch_sandbox", gpu_type="A100", gpu_count=1)
        assert error.code == "unsupported"
        assert "gpu_type" in error.message
