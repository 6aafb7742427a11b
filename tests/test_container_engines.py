"""Finding Docker or Podman, doing without one, and leaving nothing behind in it."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import images
from harness.engines import DEFAULT_IMAGE
from harness.host import TIDEYARD_FAILED, python
from harness.observe import PATIENCE, Sleeper, children, wait_until
from harness.sandboxes import Launched

pytestmark = [pytest.mark.portable, pytest.mark.requires("container")]
docker = pytest.mark.only_on("docker")
podman = pytest.mark.only_on("podman", "podman-rootless")


@pytest.fixture
def unset(host, engine):
    """No variable names a socket. The usual paths are the rig's, so no real engine is met."""
    del host.env["DOCKER_HOST"], host.env["CONTAINER_HOST"]
    host.lab = engine


def assert_runs_in(host, engine, *flags):
    process = host.spawn(host.run_argv("echo up; cat", *flags))
    assert process.stdout.readline() == b"up\n", process.stderr.read()
    assert len(engine.containers()) == 1
    assert process.communicate(b"", PATIENCE) == (b"", b"")
    assert process.returncode == 0


def assert_nothing_runs(host, *named):
    run = host.tideyard("run", "--", "touch", "ran")
    assert (run.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
    assert all(word in run.err.lower() for word in named), run.err


def docker_cli(host, *arguments):
    host.outside(["docker", *arguments]).ok()


def test_flag_selects_the_back_end_and_beats_the_file(host, engine):
    config = host.write(host.elsewhere / "config.toml", 'backend = "native"\n')
    assert_runs_in(host, engine, "--config", config, "--backend", host.backend.name)


@pytest.mark.usefixtures("unset")
class TestDiscovery:
    def test_socket_in_the_runtime_directory(self, host, engine):
        if host.backend.id == "podman":
            self.link_in_run(host, engine, "/run/podman/podman.sock")
        else:
            name = {"docker": "docker.sock", "podman": "podman/podman.sock"}[host.backend.name]
            host.symlink(Path(host.env["XDG_RUNTIME_DIR"], name), engine.socket)
        assert_runs_in(host, engine)

    @docker
    def test_dockers_usual_socket(self, host, engine):
        self.link_in_run(host, engine, "/var/run/docker.sock")
        assert_runs_in(host, engine)

    @docker
    @pytest.mark.parametrize("directory", [None, "elsewhere/docker"])
    def test_current_context(self, host, engine, directory):
        if directory:
            host.env["DOCKER_CONFIG"] = str(host.root / directory)
        docker_cli(host, "context", "create", "lab", "--docker", f"host={engine.url}")
        assert_nothing_runs(host, "docker")
        docker_cli(host, "context", "use", "lab")
        assert_runs_in(host, engine)

    @docker
    def test_variables_beat_the_current_context(self, host, engine):
        for name, url in {"lab": engine.url, "dead": f"unix://{host.root}/dead.sock"}.items():
            docker_cli(host, "context", "create", name, "--docker", f"host={url}")
        docker_cli(host, "context", "use", "dead")
        assert_nothing_runs(host, "dead.sock")
        host.env["DOCKER_CONTEXT"] = "lab"
        assert_runs_in(host, engine)
        host.env["DOCKER_CONTEXT"] = "misspelt"
        assert_nothing_runs(host, "misspelt")
        del host.env["DOCKER_CONTEXT"]
        host.env["DOCKER_HOST"] = engine.url
        assert_runs_in(host, engine)

    def test_named_socket_that_is_dead_is_not_passed_over(self, host, engine):
        for name in ("docker.sock", "podman/podman.sock"):
            host.symlink(Path(host.env["XDG_RUNTIME_DIR"], name), engine.socket)
        host.env[host.backend.socket_variable] = f"unix://{host.root}/dead.sock"
        assert_nothing_runs(host, "dead.sock", host.backend.socket_variable.lower())

    def test_no_engine(self, host):
        # Without `podman` on the path, no service can be started either.
        run = host.outside(["env", f"PATH={host.elsewhere}", *host.run_argv("touch ran")])
        assert (run.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
        assert host.backend.name in run.err.lower()
        mcp = host.outside(["env", f"PATH={host.elsewhere}", *host.mcp_argv()])
        assert (mcp.code, mcp.out) == (1, "")
        assert host.backend.name in mcp.err.lower()

    @staticmethod
    def link_in_run(host, engine, path):
        engine.run("mkdir", "-p", Path(path).parent)
        engine.run("ln", "-s", engine.socket, path)
        host.callback(engine.run, "rm", path)


@docker
def test_socket_that_the_user_may_not_open_is_explained(host, engine):
    engine.socket.chmod(0o600)
    host.callback(engine.socket.chmod, 0o660)
    assert_nothing_runs(host, "permission", "engine.sock")


@docker
@pytest.mark.parametrize("url", ["frobnicate://engine", "unix://", "no scheme"])
def test_address_that_cannot_be_used_is_named(host, url):
    host.env["DOCKER_HOST"] = url
    assert_nothing_runs(host, "docker_host")


def test_printed_config_leads_a_desktop_client_to_the_same_engine(host, engine):
    printed = host.tideyard("mcp", "--backend", host.backend.name, "--print-config").ok()
    (entry,) = json.loads(printed)["mcpServers"].values()
    assert entry["env"][host.backend.socket_variable] == engine.url


def test_doctor_says_whether_the_engine_answers(host):
    def check():
        checks = json.loads(host.tideyard("doctor", "--json").out)["checks"]
        (found,) = (check for check in checks if host.backend.name in check["name"].lower())
        return found

    assert check()["status"] == "ok"
    host.env[host.backend.socket_variable] = f"unix://{host.root}/dead.sock"
    assert check()["status"] != "ok"
    assert check()["remedy"]


@podman
@pytest.mark.usefixtures("unset")
class TestPrivatePodmanService:
    @pytest.fixture(autouse=True)
    def _same_storage_as_the_rig(self, host, engine):
        host.env |= engine.podman_variables()

    def test_run_starts_one(self, host, engine):
        assert_runs_in(host, engine)

    @pytest.mark.parametrize("ending", ["stdin", signal.SIGTERM, signal.SIGKILL], ids=str)
    def test_one_serves_every_sandbox_and_ends_with_tideyard(self, host, engine, ending):
        before = engine.services()
        server = host.mcp()
        for target in (server, Launched(server), Launched(server)):
            assert target.output("echo ran") == "ran"
        assert len(engine.containers()) == 3
        assert 1 <= len(engine.services() - before) <= 2, "rootless Podman is a pair of processes"
        if ending == "stdin":
            assert server.close() == 0
        else:
            # The process that the test holds is the nsenter above Tideyard.
            os.kill(children(server.process.pid)[0], ending)
        wait_until(lambda: engine.services() <= before, "the service to end")
        engine.assert_no_container()

    def test_socket_that_nobody_listens_on_is_passed_over(self, host, engine):
        stale = Path(host.env["XDG_RUNTIME_DIR"], "podman/podman.sock")
        host.outside(["mkdir", "-p", stale.parent]).ok()
        host.outside(python(f"from socket import *; socket(AF_UNIX).bind('{stale}')")).ok()
        host.callback(engine.run, "rm", stale)
        assert_runs_in(host, engine)

    def test_doctor_starts_none(self, host):
        host.write(host.elsewhere / "podman", f"#!/bin/sh\ntouch {host.path('ran')}\n", 0o755)
        host.prepend_path(host.elsewhere)
        checks = json.loads(host.tideyard("doctor", "--json").out)["checks"]
        (found,) = (check for check in checks if check["name"] == "podman")
        assert (found["status"], "--backend podman" in found["remedy"]) == ("absent", True)
        assert not host.path("ran").exists()

    def test_its_failure_is_passed_on(self, host):
        host.write(host.elsewhere / "podman", "#!/bin/sh\necho out of order >&2; exit 9\n", 0o755)
        host.prepend_path(host.elsewhere)
        assert_nothing_runs(host, "podman", "out of order")


class TestNothingIsLeft:
    def test_run_leaves_no_container_or_volume(self, host, engine):
        image = images.load(engine, Volumes={"/data": {}})
        before = engine.api("GET", "volumes").json()["Volumes"]
        host.inside(["true"], "--image", image).ok()
        engine.assert_no_container()
        wait_until(lambda: engine.api("GET", "volumes").json()["Volumes"] == before, "no volume")

    def test_terminate_removes_one_container(self, engine, server):
        server.output("true")
        before = engine.containers()
        sandbox = Launched(server)
        sandbox.execute("true")
        assert len(engine.containers()) == len(before) + 1
        sandbox.call("terminate_sandbox")
        wait_until(lambda: engine.containers() == before, "its container to go")

    def test_sigkill_of_a_server(self, engine, server):
        sleeper = Sleeper()
        for target in (server, Launched(server), Launched(server)):
            target.start(f"trap '' TERM HUP; setsid {sleeper} & {sleeper}")
        sleeper.wait_started(6)
        assert len(engine.containers()) == 3
        server.process.kill()
        sleeper.assert_gone()
        engine.assert_no_container()

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=str)
    def test_signal_in_the_middle_of_a_launch(self, host, engine, number):
        process = host.spawn(host.run_argv(Sleeper().argv))
        wait_until(engine.containers, "the container to be made")
        process.send_signal(number)
        process.wait(PATIENCE)
        engine.assert_no_container()

    def test_other_containers_are_left_alone(self, host, engine):
        body = {"Image": DEFAULT_IMAGE, "Cmd": ["true"]}
        stranger = engine.api("POST", "containers/create", json=body).json()["Id"]
        host.callback(engine.api, "DELETE", f"containers/{stranger}")
        neighbour = host.mcp()
        neighbour.output("touch /tmp/kept")
        host.inside(["true"]).ok()
        host.tideyard("clean").ok()
        assert engine.inspect(stranger)["Id"] == stranger
        assert neighbour.output("ls /tmp/kept") == "/tmp/kept"


class TestContainerEndedFromOutside:
    def test_run_says_so(self, host, engine):
        sleeper = Sleeper()
        process = host.spawn(host.run_argv(sleeper.argv))
        sleeper.wait_started()
        engine.api("POST", f"containers/{engine.containers()[0]}/kill")
        _, stderr = process.communicate(b"", PATIENCE)
        assert process.returncode == TIDEYARD_FAILED
        assert stderr.startswith(b"tideyard: ")

    def test_server_goes_on(self, engine, server):
        server.output("true")
        before = set(engine.containers())
        sandbox = Launched(server)
        sandbox.execute("true")
        (container,) = set(engine.containers()) - before
        engine.api("POST", f"containers/{container}/kill")
        sandbox.wait_stopped()
        assert sandbox.error("list_processes").code == "sandbox_not_running"
        assert server.output("echo alive") == "alive"
