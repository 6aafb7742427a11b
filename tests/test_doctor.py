"""`doctor`, and the refusal to start where a layer of isolation is missing."""

import json

import pytest

from harness.host import probe
from harness.observe import snapshot
from harness.users import limit_user_namespaces


@pytest.fixture(autouse=True)
def no_engines(host):
    """Keeps `doctor` away from this machine's own Docker and Podman."""
    host.env |= dict.fromkeys(("DOCKER_HOST", "CONTAINER_HOST"), f"unix://{host.root}/none.sock")


def diagnose(host, prefix=()):
    result = host.outside([*prefix, host.binary, "doctor", "--json"])
    report = json.loads(result.out)
    assert result.code == (0 if report["ok"] else 3)
    assert report["checks"]
    for check in report["checks"]:
        assert check["name"]
        assert check["detail"]
        assert check["status"] in ("ok", "warn", "fail", "absent")
    return report


def failures(report):
    return [check for check in report["checks"] if check["status"] == "fail"]


def assert_everything_works(host, prefix):
    assert diagnose(host, prefix)["ok"]
    assert host.outside([*prefix, *host.run_argv("echo ran")]).ok() == "ran"
    assert host.connect([*prefix, *host.mcp_argv()]).output("echo ran") == "ran"


def assert_nothing_starts(host, prefix, layer):
    run = host.outside([*prefix, *host.run_argv(["touch", "ran"])])
    assert run.code == 125
    assert layer in run.err.lower()
    assert not host.path("ran").exists()

    mcp = host.outside([*prefix, *host.mcp_argv()])
    assert (mcp.code, mcp.out) == (3, "")
    assert layer in mcp.err.lower()

    report = diagnose(host, prefix)
    assert not report["ok"]
    assert layer in json.dumps(failures(report)).lower()
    assert all(check.get("remedy") for check in failures(report))

    text = host.outside([*prefix, host.binary, "doctor"])
    assert text.code == 3
    assert layer in text.out.lower()


@pytest.mark.as_root_too
def test_healthy_host_passes(host):
    report = diagnose(host)
    assert report["ok"]
    assert not failures(report)
    text = host.tideyard("doctor").ok().lower()
    assert all(layer in text for layer in ("namespace", "landlock", "seccomp"))


def test_back_end_that_is_not_set_up_is_absent_and_no_failure(host):
    report = diagnose(host)
    absent = {check["name"]: check for check in report["checks"] if check["status"] == "absent"}
    assert absent.keys() == {"docker", "podman", "kubernetes", "e2b", "modal"}
    assert all(check["remedy"] for check in absent.values())
    assert report["ok"]


def test_doctor_works_from_any_directory_and_leaves_it_alone(host):
    host.tideyard("doctor", cwd="/").ok()
    host.tideyard("doctor").ok()
    assert snapshot(host.workspace) == {}


@pytest.mark.only_as("user")
def test_apparmor_profile_allows_user_namespaces_for_this_binary(host):
    profile = host.tideyard("doctor", "--print-apparmor").ok()
    assert str(host.binary) in profile
    assert "userns," in profile


@pytest.mark.only_as("user")
@pytest.mark.needs("unshare", "setpriv")
def test_nothing_starts_without_user_namespaces(host):
    assert_everything_works(host, limit_user_namespaces(100))
    assert_nothing_starts(host, limit_user_namespaces(0), "user namespace")
    assert "max_user_namespaces" in json.dumps(failures(diagnose(host, limit_user_namespaces(0))))


def test_harmless_seccomp_filter_around_tideyard_is_no_obstacle(host):
    assert_everything_works(host, probe("faulty_kernel", "none"))


@pytest.mark.parametrize(
    "fault",
    [
        "landlock-missing",
        "landlock-refuses",
        "landlock-pretends",
        "seccomp-refuses",
        "seccomp-pretends",
    ],
)
@pytest.mark.as_root_too
def test_nothing_starts_when_a_layer_is_missing(host, fault):
    assert_nothing_starts(host, probe("faulty_kernel", fault), layer=fault.split("-")[0])


@pytest.mark.as_root_too
def test_weaker_level_works_without_landlock_once_it_is_asked_for(host, canary):
    prefix = probe("faulty_kernel", "landlock-missing")
    assert "--isolation no-landlock" in host.outside([*prefix, *host.run_argv(["true"])]).err
    read = [*prefix, *host.run_argv(["cat", canary.path], "--isolation=no-landlock")]
    assert host.outside(read).failed
    server = host.connect(
        [*prefix, *host.mcp_argv("--isolation=no-landlock", "--readable-root", host.elsewhere)]
    )
    assert server.output(f"cat {canary.path}") == canary.secret


@pytest.mark.only_as("user")
def test_doctor_checks_the_config_file_and_the_level_that_it_names(host):
    def checks():
        return {check["name"]: check["detail"] for check in diagnose(host)["checks"]}

    assert "config" not in checks()
    file = host.write(host.home / ".config/tideyard/config.toml", 'isolation = "landlock"')
    found = checks()
    assert found["config"].startswith(f"{file} is valid")
    assert "process list" in found
    for text, named in (("memroy = 1", "`memory`"), ("network = true", "--network")):
        file = host.write(host.elsewhere / "own.toml", text)
        result = host.tideyard("doctor", "--isolation=landlock", "--config", file)
        assert (result.code, named in result.out) == (2, True), result.out
