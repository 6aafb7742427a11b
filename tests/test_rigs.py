"""The parts of the rigs that would damage a machine refuse to run outside their own."""

import pytest

from harness.host import REPOSITORY, probe

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("bwrap")]


def as_root_of_a_copy(host, argv, *mounts):
    """Runs a command in throw-away namespaces, in which only the workspace is writable."""
    view = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/sys"]
    view += ["--bind", host.workspace, host.workspace, *mounts]
    return host.outside(["bwrap", "--unshare-all", "--uid", "0", "--cap-add", "ALL", *view, *argv])


def test_old_kernels_probe_refuses_another_machine(host):
    shadow = host.write("shadow", "the machine's")
    mounts = ["--bind", shadow, "/etc/shadow", "--dir", "/sys/fs/cgroup"]
    result = as_root_of_a_copy(host, probe("old_kernel"), *mounts)
    assert (result.code, "runs only in the machine" in result.err) == (1, True), result.err
    assert shadow.read_text() == "the machine's"


@pytest.mark.parametrize("record", [None, "mnt:[1]"], ids=["new", "another rig's"])
@pytest.mark.parametrize(
    "step",
    [
        "engine docker rig join",
        "engine podman rig serve",
        "cluster rig join",
        "cluster rig serve",
        "cluster rig api stop",
        "cluster rig load name layer",
    ],
)
def test_inner_step_refuses_other_namespaces(host, step, record):
    for name in ("engine", "cluster", "rig.sh"):
        host.write(f"scripts/{name}", (REPOSITORY / "scripts" / name).read_text(), mode=0o755)
    for name in ("target/images", "target/kubernetes", "rig"):
        host.mkdir(name)
    if record:
        host.write("rig/namespaces", record)
    script = f"""before=$(cat /proc/self/mounts); scripts/{step}
        echo $?; [ "$before" = "$(cat /proc/self/mounts)" ]"""
    result = as_root_of_a_copy(host, ["sh", "-c", script], "--tmpfs", "/run")
    assert (result.ok(), "only in the rig's own namespaces" in result.err) == ("2", True), (
        result.err
    )
