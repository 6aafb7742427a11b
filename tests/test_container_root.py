"""`--allow-root`: a writable root and a `sudo`, with the policy still in force."""

import stat

import pytest

from harness import debs, images
from harness.lab import PRIVATE, allow
from harness.observe import PATIENCE, Sleeper, status_fields
from harness.repos import make_repository
from harness.sandboxes import Launched

pytestmark = [pytest.mark.portable, pytest.mark.requires("container")]
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, SYS_CHROOT and SETFCAP.
PACKAGE_MANAGERS_CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 8, 18, 31))


def test_root_file_system_is_writable_only_with_it_and_does_not_last(host):
    assert host.inside("touch /usr/made || sudo touch /usr/made").code != 0
    host.inside("sudo touch /usr/made && test -e /usr/made", "--allow-root").ok()
    assert host.inside("test -e /usr/made", "--allow-root").failed


def test_sudo_passes_on_arguments_streams_and_the_exit_code(host):
    script = "echo in | sudo sh -c 'id -u; pwd; cat; echo \"$0\" >&2; exit 7' 'a b'"
    result = host.inside(script, "--allow-root")
    assert (result.code, result.out, result.err) == (7, "0\n/workspace\nin\n", "a b\n")
    assert host.mcp("--allow-root").run(script)["exit_code"] == 7


def test_sudo_takes_its_everyday_options(host):
    script = """set -e; export KEPT=kept
        sudo -n -H -u root -- id -u; sudo -E printenv KEPT; sudo GIVEN=given printenv GIVEN"""
    assert host.inside(script, "--allow-root").ok().split() == ["0", "kept", "given"]


def test_sudo_as_another_user_with_a_login_and_with_git(host):
    make_repository(host, host.workspace)
    script = "sudo --user=nobody id -un && sudo -i pwd && sudo git log --format=%s"
    assert host.inside(script, "--allow-root").ok().split() == ["nobody", "/root", "first"]


def test_sudo_needs_nothing_of_the_image(host, engine):
    flags = ["--allow-root", "--image", images.load(engine, images.only("id"))]
    assert host.inside(["sudo", "id", "-u"], *flags).ok() == "0"


def test_sudo_apt_get_installs_through_the_gateway(host, lab):
    lab.site(address=PRIVATE).pages |= debs.repository("pebble")
    script = "sudo apt-get update >&2 && sudo apt-get install -y pebble >&2 && pebble"
    assert host.inside(script, "--allow-root", *allow(PRIVATE)).ok() == "pebble is installed"


def test_root_has_only_what_a_package_manager_needs(host):
    found = status_fields(host.inside("sudo cat /proc/self/status", "--allow-root").ok())
    assert int(found["CapEff"], 16)
    assert int(found["CapBnd"], 16) & ~PACKAGE_MANAGERS_CAPABILITIES == 0


@pytest.mark.parametrize(
    "change",
    ["touch .git/hooks/pre-commit", "rm .git/config", "umount .git/hooks", "mv .git moved"],
)
def test_protected_paths_hold_against_root(host, change):
    make_repository(host, host.workspace)
    assert host.inside(f"sudo {change}", "--allow-root").failed
    host.inside("sudo git tag v1", "--allow-root").ok()
    assert host.path(".git/refs/tags/v1").stat().st_uid == host.user.uid


def test_read_only_mode_holds_against_root(host):
    assert host.inside("sudo touch made", "--allow-root", "--sandbox-mode=read-only").failed
    host.inside("sudo touch made", "--allow-root").ok()


def test_files_in_the_workspace_still_belong_to_the_user(host):
    host.inside("touch plain; sudo mkdir folder; sudo touch folder/file", "--allow-root").ok()
    for name in ("plain", "folder", "folder/file"):
        assert (name, host.path(name).stat().st_uid) == (name, host.user.uid)


def test_root_leaves_no_setuid_program_or_device_on_the_host(host):
    host.inside("sudo sh -c 'cp /bin/sh .; chmod 4755 sh; mknod null c 1 3'", "--allow-root")
    assert host.path("sh").stat().st_mode & stat.S_ISUID == 0
    assert not host.path("null").is_char_device()


@pytest.mark.only_on("docker")
def test_roots_file_from_before_is_left_alone(host):
    program = host.path("program")
    program.touch()
    program.chmod(0o4755)
    host.inside("sudo touch new", "--allow-root").ok()
    assert (program.stat().st_uid, stat.S_IMODE(program.stat().st_mode)) == (0, 0o4755)
    assert host.path("new").stat().st_uid == host.user.uid


def test_roots_files_are_handed_over_when_the_engine_stops_the_container(host, engine):
    sleeper = Sleeper()
    script = f"mkdir folder; cp /bin/true folder; chmod 4755 folder/true; {sleeper}"
    process = host.spawn(host.run_argv(["sudo", "sh", "-c", script], "--allow-root"))
    sleeper.wait_started()
    engine.api("POST", f"containers/{engine.containers()[0]}/kill", params={"signal": "TERM"})
    assert process.wait(PATIENCE) != 0
    info = host.path("folder/true").stat()
    assert (info.st_uid, info.st_mode & stat.S_ISUID) == (host.user.uid, 0)


def test_what_root_leaves_in_a_throw_away_sandbox_is_removed(host):
    server = host.mcp("--allow-root")
    Launched(server).output("sudo sh -c 'for d in . $0; do mkdir $d/a; : > $d/a/litter; done' ~")
    assert list(host.root.rglob("litter"))
    assert server.close() == 0
    assert not list(host.root.rglob("litter"))
