"""What programs expect of any Linux system, with no flag."""

import os
import subprocess

import pytest

from harness.host import SYSTEM_PATH, python
from harness.observe import Sleeper
from harness.repos import git, make_repository
from harness.sandboxes import Launched

pytestmark = pytest.mark.as_root_too
BACKENDS_WITH_A_SYSTEM_OF_OURS = (
    "user",
    "root",
    "docker",
    "podman",
    "podman-rootless",
    "kubernetes",
)
# What `husky` does, which most projects run from `npm install`.
HUSKY = """git config core.hooksPath .husky/_ && cd .husky/_ && rm -f husky.sh &&
    printf '*' > .gitignore && echo new > husky.sh && chmod 755 pre-commit"""


@pytest.mark.portable
@pytest.mark.only_on(*BACKENDS_WITH_A_SYSTEM_OF_OURS)
def test_var_tmp_and_run_are_private_and_low_ports_are_free(host):
    names = [f"{it}/{host.root.name}" for it in ("/var/tmp", "/run", "/var/run")]
    host.inside(f"mkdir {names[0]} && touch {names[1]} && test -e {names[2]}").ok()
    assert not any(map(os.path.exists, names))
    listen = "import os, socket, sys; socket.create_server(('127.0.0.1', 80))"
    host.inside(python(f"{listen}; assert not any(map(os.path.exists, sys.argv[1:]))", *names)).ok()


@pytest.mark.portable
@pytest.mark.only_on("podman")
def test_run_is_writable_for_an_account_that_is_not_root(server):
    assert Launched(server).output("touch /run/file /var/tmp/file && id -u") != "0"


def test_var_tmp_and_run_share_the_size_of_tmp(host):
    fill = "head -c 24M /dev/zero > {}/file"
    host.inside(" && ".join(map(fill.format, ("/var/tmp", "/run"))), "--memory=128m").ok()
    result = host.inside(
        " && ".join(map(fill.format, ("/var/tmp", "/run", "/tmp"))), "--memory=128m"
    )
    assert "No space left" in result.err


def test_the_rest_of_the_root_stays_read_only(host):
    assert host.inside("touch /file /var/file /.tideyard/file").err.count("Read-only") == 3


def test_account_has_the_users_name_and_shell_where_those_will_do(host):
    hidden = host.write(host.elsewhere / "fish", "", mode=0o755)
    script = "getent passwd $(id -u) | cut -d: -f1,7; echo $LOGNAME:$(printenv SHELL)"
    for name, shell, wanted in (
        ("tess", "/bin/bash", "tess:/bin/bash"),
        ("root", hidden, "user:/bin/sh"),
        ("a:x:0", "/usr/sbin/nologin", "user:/bin/sh"),
    ):
        result = host.inside(script, env={"USER": name, "SHELL": str(shell)})
        assert result.ok().split() == [wanted] * 2


@pytest.mark.needs("ssh")
def test_ssh_takes_the_systems_drop_ins_and_a_granted_config(host, lab):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    script = """mount -t tmpfs -o mode=755 none /etc/ssh && cd /etc/ssh && mkdir ssh_config.d
        printf 'Include ssh_config.d/*.conf\nPort 3\n' > ssh_config
        printf 'Host inner\n  Include /etc/ssh/policy\n' > ssh_config.d/10-vendor.conf
        ln -s ../linked ssh_config.d/20-link.conf
        echo 'Port 1' > policy; echo 'ConnectTimeout 7' > linked"""
    private = "; echo '# canary' > ssh_config.d/30.conf; chmod 600 ssh_config.d/30.conf"
    argv = [*lab.command_prefix(), "sh", "-ec", script + private]
    subprocess.run(argv, env={"PATH": SYSTEM_PATH}, check=True)
    own = host.write(host.home / ".ssh/config", "User tess\n")
    show = "for it in inner outer; do ssh -TG $it; done | grep -E '^(user|port|connecttimeout) '"
    result = host.inside(f"{show}; ! grep -rs canary /etc/ssh /.tideyard", "--readable-root", own)
    assert result.ok().split()[1::2] == ["tess", "1", "7", "tess", "3", "7"]


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_git_trusts_a_granted_repository(host):
    other = make_repository(host, host.elsewhere / "library")
    script = f"git -C {other} status -s && git clone -q {other} /tmp/copy && cat /tmp/copy/README"
    assert host.inside(script, "--readable-root", other).ok() == "hello"


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_husky_installs_again_into_a_copy_of_its_hooks(host):
    make_repository(host, host.workspace)
    host.write(".husky/_/.gitignore", "*")
    host.write(".husky/_/husky.sh", "old")
    hook = host.write(".husky/_/pre-commit", "#!/bin/sh\necho hooked\n", mode=0o755)
    git(host, "config", "core.hooksPath", ".husky/_")
    result = host.inside(
        f"({HUSKY}) && git commit -qm two --allow-empty && echo planted > {host.seen(hook)}"
    )
    assert (result.code, result.err) == (0, "hooked\n")
    assert (host.read(".husky/_/husky.sh"), "planted" in hook.read_text()) == ("old", False)
    assert host.inside("echo planted > .husky/pre-commit").failed


@pytest.mark.portable
def test_a_daemon_is_listed_under_its_command_and_stops_with_it(server):
    sleeper = Sleeper()
    daemon = f"setsid {sleeper} </dev/null >/dev/null 2>&1 &"
    started = server.run(f"{daemon} until grep -qa ^sleep /proc/$!/cmdline; do :; done; echo $!")
    server.run("true")
    for _ in range(2):
        first, second = server.call("list_processes")["processes"]
        assert first["background"] == [{"pid": int(started["output"]), "command": str(sleeper)}]
        assert (first["running"], "background" in second) == (False, False)
    assert server.call("stop_process", process_id=first["process_id"])["status"] == "stopped"
    sleeper.assert_gone()
    assert "background" not in server.call("list_processes")["processes"][0]


@pytest.mark.portable
def test_a_daemon_of_run_code_is_listed_under_its_context_and_ends_with_it(server):
    sleeper = Sleeper()
    server.call("run_code", code="1", context="idle")
    assert "contexts" not in server.call("list_processes")
    script = (
        f"setsid {sleeper} >/dev/null 2>&1 & until grep -qa ^sleep /proc/$!/cmdline; do :; done"
    )
    server.call("run_code", code=f"import os; os.system({script!r})")
    [listed] = server.call("list_processes")["contexts"]
    commands = [it["command"] for it in listed["background"]]
    assert (listed["context"], commands) == ("default", [str(sleeper)])
    server.call("run_code", restart=True)
    sleeper.assert_gone()
    assert "contexts" not in server.call("list_processes")
