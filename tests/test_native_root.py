"""`--allow-root` on the native back end: real accounts, and a root that can lift no guard."""

import json
import os
import stat

import pytest

from harness import debs
from harness.accounts import every_id_map, sh, small_image, with_a_range, with_ids
from harness.host import PROBES, python
from harness.lab import PRIVATE, allow
from harness.observe import Sleeper, status_fields, wait_until
from harness.promises import assert_kept
from harness.repos import make_repository
from harness.terminal import Terminal

ROOT = "--allow-root"
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID.
CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7))
LITTER = "mkdir d; cp /bin/sh d/sh; chmod 6755 d/sh; chmod 700 d"
SET_ID = stat.S_ISUID | stat.S_ISGID


def sudo(script):
    return ["sudo", *sh(script)]


def owners(host):
    found = (path.lstat() for path in host.workspace.rglob("*"))
    return {(it.st_uid, it.st_gid, it.st_mode & SET_ID) for it in found}


@with_a_range
def test_each_account_has_its_own_files_and_rights(host, ids):
    script = """id -un; stat -c %U /etc /var/db; cat /var/db/rows || cat /root/notes || echo closed
        sudo cat /root/notes; sudo -u db cat /var/db/rows; sudo -u db id -Gn
        sudo -u db touch /var/db/new; sudo stat -c %U:%G /var/db/new
        echo ann:x:71:70::/:/bin/sh | sudo tee -a /etc/passwd >&2
        sudo su ann -c 'touch /tmp/own'; stat -c %U /tmp/own"""
    expected = ["user", "root", "db", "closed", "root's", "rows", "db keys", "db:db", "ann"]
    assert host.inside(sh(script), small_image(host), ROOT).ok().splitlines() == expected


@with_a_range
def test_only_the_default_account_may_use_sudo(host, ids):
    flags = [small_image(host), ROOT]
    assert host.inside(["sudo", "sudo", "id", "-u"], *flags).ok() == "0"
    assert host.inside(["sudo", "-u", "db", "sudo", "id", "-u"], *flags).failed


@with_ids("subordinate")
def test_sudo_takes_what_installers_give_it(host, ids):
    script = """sudo -v; sudo -l mkdir >&2; sudo -V >&2; sudo || echo usage
        umask 002; sudo sh -c umask
        for kept in PATH A,HOME; do sudo --preserve-env=$kept sh -c 'echo $HOME'; done
        sudo --set-home -p '' -D /var pwd; sudo -udb -g keys id -gn; sudo -g keys id -un
        mkfifo pipe; sudo -b sh -c 'echo later > pipe'; cat pipe"""
    expected = ["usage", "0022", "/root", "/home/user", "/var", "keys", "user", "later"]
    assert host.inside(sh(script), small_image(host), ROOT).ok().split() == expected
    ignoring = ["env", "--ignore-signal=CHLD", "sudo", "echo", "ended"]
    assert host.inside(ignoring, ROOT).ok() == "ended"


@with_ids("subordinate")
def test_ctrl_z_and_ctrl_c_work_on_a_command_under_sudo(host, ids):
    shell = Terminal(host).start(host.run_argv(["bash", "--norc", "--noediting", "-i"], ROOT))
    shell.type("bash -c 'sudo sed s/^/got-/; echo went-$((1))'\r")
    shell.type("one\r")
    shell.expect("got-one")
    shell.type("\x03")
    shell.expect(r"\$ $")
    shell.type("sudo sed s/^/got-/\r")
    shell.type("two\r")
    shell.expect("got-two")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("fg\r")
    shell.type("three\r")
    shell.expect("got-three")
    assert "went-1" not in shell.read()


@with_ids("subordinate")
def test_set_uid_programs_keep_their_bit_in_the_image(host, ids):
    script = """sudo sh -c 'cp /bin/busybox /tool; chmod 4755 /tool'; stat -c %a /tool
        chmod 6755 /tool || echo refused"""
    assert host.inside(sh(script), small_image(host), ROOT).ok().split() == ["4755", "refused"]


@with_ids("one")
def test_with_one_id_commands_are_root_and_other_accounts_are_refused(host, ids):
    flags = [small_image(host), ROOT]
    assert host.inside(sh("touch /etc/new; sudo id -u"), *flags).ok() == "0"
    for command in (["sudo", "-u", "db", "true"], ["chown", "db", "/etc/group"]):
        result = host.inside(command, *flags)
        assert (result.failed, "subordinate ids" in result.err) == (True, True), result.err


@pytest.mark.only_on("image", "image-root")
def test_apt_installs_a_package_with_an_account_of_its_own(host, lab):
    lab.site(address=PRIVATE).pages |= debs.repository("pebble")
    script = """sudo apt-get update >&2; sudo apt-get install -y pebble >&2
        pebble; stat -c %U /usr/bin/pebble"""
    assert host.inside(sh(script), ROOT, *allow(PRIVATE)).ok() == "pebble is installed\npebble"


@pytest.mark.only_on("image-one-id")
def test_with_one_id_such_a_package_fails_and_says_why(host, lab):
    lab.site(address=PRIVATE).pages |= debs.repository("pebble")
    script = "sudo apt-get update && echo updated && sudo apt-get install -y pebble"
    result = host.inside(sh(script), ROOT, *allow(PRIVATE))
    assert (result.failed, "updated" in result.out) == (True, True), result.err
    assert "--add-subuids" in result.err


@every_id_map
def test_without_an_image_root_writes_all_but_the_hosts_system(host, ids):
    assert host.inside(sudo("mkdir /srv2 /var/lib2; touch /root/x; id -u"), ROOT).ok() == "0"
    for path in ("/usr/made", "/etc/made", "/.tideyard/made", "/dev/made"):
        assert host.inside(["sudo", "touch", path], ROOT).failed
    assert host.inside(["sudo", "cat", "/etc/shadow"], ROOT).failed


@pytest.mark.needs("apt-get")
def test_without_an_image_a_package_managers_failure_names_the_flag(host):
    install = "sudo apt-get install -y pebble"
    assert "--image" in host.inside(install, ROOT).err
    assert "--image" in " ".join(host.mcp(ROOT).run(install)["warnings"])


@with_a_range
def test_root_has_only_what_a_package_manager_needs_and_the_user_nothing(host, ids):
    own, roots = (
        status_fields(host.inside([*prefix, "cat", "/proc/self/status"], ROOT).ok())
        for prefix in ([], ["sudo"])
    )
    assert [int(own[name], 16) for name in ("CapPrm", "CapInh", "CapAmb")] == [0, 0, 0]
    assert [int(roots[name], 16) for name in ("CapEff", "CapBnd")] == [CAPABILITIES] * 2


@every_id_map
def test_what_root_leaves_in_the_workspace_is_the_users(host, ids):
    host.inside(["sudo", *python("import os; os.open('empty', os.O_CREAT, 0o6755)")], ROOT).ok()
    host.inside(sudo(LITTER), ROOT).ok()
    assert owners(host) == {(host.user.uid, host.user.gid, 0)}


@with_ids("subordinate")
def test_that_holds_deeper_than_any_path_reaches(host, ids):
    deep = "import os\nfor _ in range(50): os.mkdir('d' * 200); os.chdir('d' * 200)"
    host.inside(["sudo", *python(deep)], ROOT).ok()
    assert host.outside(["find", "-printf", "%U "]).ok().split() == [str(host.user.uid)] * 51


@with_a_range
def test_that_holds_when_tideyard_is_killed_and_no_program_is_ever_set_id(host, ids):
    sleeper = Sleeper()
    process = host.spawn(host.run_argv(sudo(f"{LITTER}; {sleeper}"), ROOT))
    sleeper.wait_started()
    ((uid, _, bits),) = owners(host)
    assert (uid > 65535, bits) == (True, 0)
    process.kill()
    wait_until(lambda: owners(host) == {(host.user.uid, host.user.gid, 0)}, "the user's files")


@with_ids("subordinate")
def test_a_shared_projects_group_and_older_files_stay_as_they_are(host, ids):
    shared, older = host.write("shared", ""), host.write("older", "")
    os.chown(shared, host.user.uid, 4242)
    os.chown(older, 600070, 600070)
    # File times are as coarse as the kernel's tick.
    host.outside("sleep 0.05").ok()
    host.inside("echo more >> shared; sudo true", ROOT).ok()
    assert (shared.stat().st_gid, older.stat().st_uid) == (4242, 600070)


@every_id_map
@pytest.mark.parametrize("has_image", [True, False], ids=["image", "no-image"])
def test_root_lifts_no_guard(host, ids, has_image):
    make_repository(host, host.workspace)
    secret, readable = host.plant(".env"), host.plant(host.elsewhere / "readable")
    flags = [ROOT, "--hide=.env", "--readable-root", host.elsewhere]
    changes = [
        "touch .git/hooks/pre-commit",
        "rm .git/config",
        "mv .git moved",
        "umount .git",
        "mount -o remount,rw .git",
        "mount -t tmpfs none /tmp",
        "unshare -m true",
        "unshare -U true",
        "mknod /tmp/disk b 8 0",
        "grep canary .env",
        "chmod 644 .env",
        f"chmod 600 {readable.path}",
        "cat /proc/1/environ",
        "echo 1 > /proc/sys/net/ipv4/ip_forward",
        f'python3 -c \'import os; os.rename("/{host.root.parts[1]}", "/moved")\'',
    ]
    script = "".join(
        f"if ({it}) 2>&-; then echo {number}; fi\n" for number, it in enumerate(changes)
    )
    flags += [small_image(host)] if has_image else []
    worked = host.inside(sudo(script + "touch allowed"), *flags).ok().split()
    assert [changes[int(number)] for number in worked] == []
    assert (secret.intact, host.path("allowed").exists()) == (True, True)


@with_a_range
def test_git_works_through_the_broker_for_root(host, ids):
    make_repository(host, host.workspace)
    host.inside(sudo("git tag v1"), ROOT).ok()
    assert host.path(".git/refs/tags/v1").stat().st_uid == host.user.uid


@with_ids("subordinate", "root")
def test_every_way_out_is_closed_to_root(host, ids):
    script = host.write(host.root / "promises.py", (PROBES / "promises.py").read_text())
    report = host.outside(["python3", script, host.mkdir(host.root / "top"), host.binary, ROOT])
    assert_kept(json.loads(report.ok()), as_root=True)


@with_ids("subordinate")
def test_settings_that_root_plants_in_a_closed_directory_are_undone(host, ids):
    make_repository(host, host.workspace)
    plant = "mkdir -m 700 .vscode; echo {} > .vscode/tasks.json; touch plain; sleep 0.3"
    host.tideyard("run", ROOT, "--", *sudo(plant))
    assert (host.path(".vscode/tasks.json").exists(), host.path("plain").exists()) == (False, True)
