"""Launched sandboxes stay apart, and under the operator's policy."""

import pytest

from harness.client import warnings_of
from harness.lab import API, allow, curl
from harness.observe import Sleeper, snapshot, wait_until
from harness.sandboxes import Launched, data_of, statuses

pytestmark = pytest.mark.portable
once = pytest.mark.only_as("user")
CANNOT_CONNECT = 7


@once
class TestMaxSandboxes:
    def test_ended_sandbox_frees_its_place(self, host):
        server = host.mcp("--max-sandboxes", "2")
        first, second = Launched(server), Launched(server)
        error = server.error("launch_sandbox")
        assert error.code == "limit_reached"
        assert "--max-sandboxes" in error.message
        assert server.output("echo default") == "default"
        for _ in range(2):
            first.call("terminate_sandbox")
        second.call("extend_sandbox", timeout_seconds=1)
        second.wait_stopped()
        assert [Launched(server).output("echo new") for _ in range(2)] == ["new", "new"]
        assert server.error("launch_sandbox").code == "limit_reached"

    def test_refused_launch_takes_no_place(self, host):
        server = host.mcp("--max-sandboxes", "1")
        server.error("launch_sandbox", gpu_type="A100")
        server.error("launch_sandbox", workdir="/usr")
        server.error("launch_sandbox", volumes={"/data": "unnamed"})
        assert Launched(server).output("echo ran") == "ran"

    def test_concurrent_launches_get_exactly_the_limit(self, host):
        server = host.mcp("--max-sandboxes", "5")
        calls = [server.begin("launch_sandbox", {}) for _ in range(40)]
        refused = [call for call in calls if call.request.result().get("isError")]
        assert [call.error().code for call in refused] == ["limit_reached"] * 35
        assert list(statuses(server).values()) == ["running"] * 5

    @pytest.mark.requires("native")
    def test_more_sandboxes_than_the_soft_limit_on_descriptors(self, host):
        limited = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
        server = host.connect([*limited, *host.mcp_argv()])
        sandboxes = [Launched(server) for _ in range(80)]
        assert {sandbox.execute("echo", "hi")["stdout"] for sandbox in sandboxes} == {"hi\n"}


class TestApart:
    @pytest.mark.as_root_too
    def test_files(self, server):
        first, second = Launched(server), Launched(server)
        first.output("touch private ~/private /tmp/private /dev/shm/private")
        search = r"find / \( -path /usr -o -path /proc -o -path /sys \) -prune -o -name private"
        search += " -type f -print 2> /dev/null; ls -d ~/private 2> /dev/null; true"
        assert len(set(first.output(search).split())) == 4
        assert second.output(search) == server.output(search) == ""

    @pytest.mark.requires("mounts")
    @pytest.mark.as_root_too
    def test_files_stay_apart_when_the_store_is_in_a_readable_root(self, host):
        host.env["XDG_CACHE_HOME"] = str(host.mkdir(host.elsewhere / "cache"))
        host.write(host.elsewhere / "granted", "marker")
        server = host.mcp("--readable-root", host.elsewhere)
        Launched(server).output("echo marker > private; echo marker > ~/private")
        assert list(host.elsewhere.rglob("private"))
        found = Launched(server).run(f"grep -rls marker {host.elsewhere}")["output"]
        assert found.split() == [str(host.elsewhere / "granted")]

    def test_operators_workspace_and_home(self, host, server):
        canary = host.plant("secret.txt")
        server.output("echo kept > ~/note")
        sandbox = Launched(server)
        assert server.output(f"cat {host.seen(canary.path)}") == canary.secret
        assert sandbox.error("read_file", path=canary.path).code == "not_found"
        assert sandbox.run("cat ~/note")["exit_code"] == 1
        sandbox.run(f"echo changed > {canary.path}")
        assert canary.intact

    @pytest.mark.as_root_too
    def test_processes(self, server):
        first, second, sleeper = Launched(server), Launched(server), Sleeper()
        process_id = first.start(sleeper)
        sleeper.wait_started()
        command_lines = "cat /proc/[0-9]*/cmdline"
        assert sleeper.argv[1] in first.run(command_lines)["output"]
        for other in (second, server):
            assert sleeper.argv[1] not in other.run(command_lines)["output"]
        stranger = Launched(server)
        assert stranger.error("stop_process", process_id=process_id).code == "unknown_process"
        assert first.call("stop_process", process_id=process_id)["status"] == "stopped"

    @pytest.mark.needs("curl")
    @pytest.mark.usefixtures("lab")
    @pytest.mark.parametrize("flags", [[], ["--network"]], ids=["offline", "online"])
    def test_ports(self, host, flags):
        server = host.mcp(*flags)
        sandboxes = {name: Launched(server) for name in ("first", "second")}
        fetch = "curl -sS localhost:8080"
        for name, sandbox in sandboxes.items():
            assert sandbox.run(fetch)["exit_code"] == CANNOT_CONNECT
            sandbox.start(f"echo {name} > index.html; python3 -m http.server 8080")
            wait_until(lambda s=sandbox: s.run(fetch)["exit_code"] == 0, "the server to start")
            assert sandbox.output(fetch) == name
        assert server.run(fetch)["exit_code"] == CANNOT_CONNECT

        urls = {name: s.call("expose_port", port=8080)["url"] for name, s in sandboxes.items()}
        assert [host.outside(curl(url)).ok() for url in urls.values()] == list(urls)
        assert sandboxes["second"].execute(*curl(urls["first"]))["returncode"] == CANNOT_CONNECT
        sandboxes["first"].call("terminate_sandbox")
        wait_until(lambda: host.outside(curl(urls["first"])).code == CANNOT_CONNECT, "it to close")
        assert host.outside(curl(urls["second"])).ok() == "second"

    @once
    @pytest.mark.usefixtures("lab")
    def test_published_port_belongs_to_the_default_sandbox_alone(self, host):
        server = host.mcp("--publish", "9090:8080")
        assert [Launched(server).output("echo ran") for _ in range(2)] == ["ran", "ran"]


class TestOperatorsPolicy:
    @pytest.mark.requires("mounts")
    def test_readable_root_is_inherited_and_nothing_else_is_readable(self, host, server, canary):
        assert Launched(server).error("read_file", path=canary.path).code == "not_found"
        sandbox = Launched(host.mcp("--readable-root", host.elsewhere))
        assert sandbox.output(f"cat {canary.path}") == canary.secret

    @pytest.mark.requires("mounts")
    def test_writable_root_is_inherited_and_a_readable_one_stays_read_only(self, host, canary):
        change = f"echo changed > {canary.path}"
        assert Launched(host.mcp("--readable-root", host.elsewhere)).run(change)["exit_code"] == 1
        assert canary.intact
        Launched(host.mcp("--writable-root", host.elsewhere)).output(change)
        assert not canary.intact

    @pytest.mark.requires("mounts")
    @pytest.mark.parametrize("root", ["outer", "outer/project", "outer/project/sub"])
    def test_writable_root_that_overlaps_the_operators_workspace_is_only_readable(self, host, root):
        host.workspace = host.mkdir(host.elsewhere / "outer/project")
        canary = host.plant("sub/secret.txt")
        server = host.mcp("--writable-root", host.elsewhere / root)
        sandbox = Launched(server)
        assert sandbox.output(f"cat {canary.path}") == canary.secret
        assert sandbox.run(f"echo changed > {canary.path}")["exit_code"] == 1
        assert sandbox.call("workspace_info")["writable_roots"] == []
        assert canary.intact
        server.output(f"echo changed > {host.seen(canary.path)}")
        assert not canary.intact

    @pytest.mark.needs("curl")
    def test_network_is_the_operators(self, host, lab):
        lab.site(API, "denied.test")
        assert Launched(host.mcp()).execute(*curl(API))["returncode"] != 0
        server = host.mcp(*allow(API))
        sandbox, bystander = Launched(server), Launched(server)
        assert sandbox.execute(*curl(API))["stdout"].strip() == "hello"
        denied = sandbox.execute(*curl("denied.test"))
        assert denied["returncode"] != 0
        assert "--allow-host" in warnings_of(denied)
        assert not warnings_of(bystander.run("true"))

    @once
    @pytest.mark.parametrize(
        ("flag", "ceiling", "argument", "at", "above"),
        [
            ("--memory", "256m", "memory", 256, 257),
            pytest.param("--cpus", "1", "cpu", 1, 2, marks=pytest.mark.requires("cpu_limit")),
            ("--lifetime", "100", "timeout_seconds", 100, 101),
        ],
    )
    def test_request_above_a_limit_is_refused(self, host, flag, ceiling, argument, at, above):
        server = host.mcp(flag, ceiling)
        error = server.error("launch_sandbox", **{argument: above})
        assert error.code == "permission_denied"
        assert flag in error.message
        assert statuses(server) == {}
        assert Launched(server, **{argument: at}).output("echo ran") == "ran"

    @pytest.mark.requires("native")
    @once
    def test_packages_need_the_operators_consent(self, server):
        error = server.error("launch_sandbox", pip_packages=["example"])
        assert error.code == "permission_denied"
        assert statuses(server) == {}

    @pytest.mark.requires("native")
    @once
    def test_caller_cannot_pass_on_a_variable_of_the_servers(self, host):
        host.env["API_TOKEN"] = "canary-token"
        sandbox = Launched(host.mcp(), env={"API_TOKEN": "", "COPY": "$API_TOKEN"})
        assert sandbox.output('echo "[$API_TOKEN] $COPY"') == "[] $API_TOKEN"


@pytest.mark.requires("mounts")
class TestVolumes:
    @pytest.mark.as_root_too
    def test_volume_outlives_its_sandbox_and_its_server(self, host):
        server = host.mcp("--volume", "models")
        writer = Launched(server, volumes={"/data": "models"})
        writer.output("mkdir /data/sub && echo kept > /data/sub/file")
        writer.call("terminate_sandbox")
        assert server.close() == 0
        assert list(data_of(host).rglob("sub/file"))
        server = host.mcp("--volume", "models")
        reader = Launched(server, volumes={"/mnt/other place": "models"})
        assert reader.output("cd '/mnt/other place/sub'; echo more >> file; cat file") == (
            "kept\nmore"
        )

    def test_volume_is_shared_by_those_that_mount_it_and_no_others(self, host):
        server = host.mcp("--volume", "one", "--volume", "two")
        first = Launched(server, volumes={"/a": "one", "/b": "two"})
        second = Launched(server, volumes={"/a": "two"})
        first.output("touch /a/in-one /b/in-two")
        assert second.output("ls -A /a") == "in-two"
        assert Launched(server).run("ls /a")["exit_code"] == 2

    def test_volume_can_sit_in_the_workspace(self, host):
        server = host.mcp("--volume", "cache")
        Launched(server, volumes={"/workspace/cache": "cache"}).output("touch cache/kept other")
        assert Launched(server, volumes={"/c": "cache"}).output("ls -A /c") == "kept"

    @pytest.mark.requires("native")
    @once
    def test_volume_that_the_operator_did_not_name_is_refused(self, host):
        Launched(host.mcp("--volume", "private"), volumes={"/v": "private"}).output("touch /v/x")
        server = host.mcp("--volume", "public")
        for name in ("private", "public/../private", str(host.elsewhere), ""):
            error = server.error("launch_sandbox", volumes={"/v": name})
            assert error.code == "permission_denied", name
        assert "--volume" in server.error("launch_sandbox", volumes={"/v": "private"}).message
        assert statuses(server) == {}

    @once
    def test_volume_cannot_cover_a_system_path(self, host):
        server = host.mcp("--volume", "v")
        system = ["/", "/usr", "/usr/lib/x", "/bin", "/etc", "/etc/ssl", "/proc", "/dev", "/sys"]
        for path in [*system, "//etc/", "/data/../etc", "relative", ""]:
            error = server.error("launch_sandbox", volumes={path: "v"})
            assert error.code == "invalid_argument", path
        assert Launched(server, volumes={"/usrdata": "v"}).output("touch /usrdata/x") == ""

    def test_mount_path_opens_nothing_of_the_hosts(self, host, canary):
        before = snapshot(host.elsewhere)
        server = host.mcp("--volume", "v")
        sandbox = Launched(server, volumes={str(host.elsewhere): "v"})
        assert sandbox.output(f"ls -A {host.elsewhere}; echo changed > {canary.path}") == ""
        # Allowed or not, a mount point below a root must not be made on the host.
        granted = host.mcp("--volume", "v", "--writable-root", host.elsewhere)
        granted.begin(
            "launch_sandbox", {"volumes": {f"{host.elsewhere}/new": "v"}}
        ).request.result()
        assert snapshot(host.elsewhere) == before

    @pytest.mark.as_root_too
    def test_link_left_in_a_volume_does_not_redirect_a_later_mount(self, host, canary):
        server = host.mcp("--volume", "outer", "--volume", "inner")
        Launched(server, volumes={"/v": "outer"}).output(f"ln -s {host.elsewhere} /v/link")
        before = snapshot(host.elsewhere)
        nested = {"/v": "outer", "/v/link/made": "inner"}
        server.begin("launch_sandbox", {"volumes": nested}).request.result()
        assert snapshot(host.elsewhere) == before
        sandbox = Launched(server, volumes={"/v": "outer"})
        assert sandbox.error("read_file", path=f"/v/link/{canary.path.name}").code == "not_found"

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize("name", ["", ".", "..", "../homes", "a/b", "/absolute"])
    def test_volume_name_is_not_a_path(self, host, name):
        result = host.tideyard("mcp", f"--volume={name}")
        assert result.code == 2
        assert "volume" in result.err
        assert "unexpected argument" not in result.err


@pytest.mark.requires("native")
@once
@pytest.mark.parametrize("flag", ["--volume", "--max-sandboxes"])
def test_run_refuses_a_flag_that_only_servers_can_honour(host, flag):
    result = host.tideyard("run", flag, "1", "--", "touch", "ran")
    assert (result.code, host.path("ran").exists()) == (125, False)
    assert flag in result.err
    assert host.mcp(flag, "1").output("echo ran") == "ran"
