"""What a sandbox can read and write, and the flags that change it."""

import os
import shutil

import pytest

from harness.host import python
from harness.observe import Sleeper, snapshot
from harness.repos import make_repository

pytestmark = [pytest.mark.portable, pytest.mark.as_root_too]


def test_workspace_is_the_current_directory(host):
    host.write("in.txt", "data")
    assert host.inside("cp in.txt out.txt; pwd").ok() == host.seen()
    assert host.read("out.txt") == "data"


def test_run_starts_in_the_current_directory_if_that_is_in_the_workspace(host):
    flags = ["--workspace", host.workspace]
    assert host.inside(["pwd"], *flags, cwd=host.mkdir("a/b")).ok() == host.seen("a/b")
    assert host.inside(["pwd"], *flags, cwd=host.elsewhere).ok() == host.seen()


@pytest.mark.requires("native")
@pytest.mark.parametrize("spelling", ["project", "./project/", "~/project", "shortcut"])
def test_workspace_may_be_spelled_in_any_way(host, spelling):
    host.write("here.txt", "here")
    host.symlink(host.home / "shortcut", "project")
    assert host.inside(["cat", "here.txt"], "--workspace", spelling, cwd=host.home).ok() == "here"


@pytest.mark.requires("mounts")
@pytest.mark.parametrize(
    "name", ["two words", 'it\'s "so" $x', "проект-é-海", "a:b", "a,b=c\\d\ne"]
)
def test_workspace_path_with_unusual_characters(host, name):
    host.workspace = make_repository(host, host.home / name)
    assert (
        host.inside("echo 1 > one && git add one && git commit -qm one && pwd").ok() == host.seen()
    )
    server = host.mcp()
    server.call("write_file", path="two", content="2")
    assert server.output("cat one two") == "1\n2"


def test_workspace_under_tmp(host):
    parent = host.temporary_directory("/tmp")
    neighbour = host.plant(parent / "secret")
    host.workspace = host.mkdir(parent / "project")
    host.inside("echo made > file && echo scratch > /tmp/file").ok()
    assert host.read("file") == "made\n"
    assert host.inside(["cat", neighbour.path]).failed
    assert host.outside(["cat", neighbour.path]).ok() == neighbour.secret


def test_new_files_belong_to_the_user(host):
    host.inside("mkdir folder && touch folder/file && ln -s file folder/link").ok()
    for name in ("folder", "folder/file", "folder/link"):
        info = host.path(name).lstat()
        assert (info.st_uid, info.st_gid) == (host.user.uid, host.user.gid)


def test_private_files_in_the_workspace_are_usable(host):
    host.workspace.chmod(0o700)
    host.write("private", "one\n", mode=0o600)
    assert host.inside("echo two >> private && cat private").ok() == "one\ntwo"


def test_everyday_file_operations(host):
    host.write("old/file", "text")
    script = """set -e
        python3 -c 'import os; os.rename("old", "new")'
        chmod +x new/file; touch -d 2001-02-03 new/file; ln new/file hard; mkfifo fifo
        mkdir deep; mv new deep/; cp -a deep copy; tar cf /tmp/t.tar copy; rm -r copy
        tar xf /tmp/t.tar; flock hard true; truncate -s 2 hard; mv hard /tmp/; mv /tmp/hard back"""
    host.inside(script).ok()
    assert (host.read("deep/new/file"), host.read("copy/new/file")) == ("te", "text")
    assert not host.path("old").exists()


@pytest.mark.requires("mounts")
@pytest.mark.parametrize("place", ["elsewhere/secret", "home/.ssh/id_ed25519", "home/project2/x"])
def test_file_outside_is_unreadable_until_granted(host, place):
    canary = host.plant(host.root / place)
    assert host.inside(["cat", canary.path]).failed
    assert canary.path.name not in host.inside(["ls", canary.path.parent]).out
    granted = host.inside(["cat", canary.path], "--readable-root", canary.path.parent)
    assert granted.ok() == canary.secret


@pytest.mark.requires("mounts")
@pytest.mark.parametrize(
    "change", ["echo x > secret.txt", "touch new", "rm secret.txt", "chmod 600 secret.txt"]
)
def test_directory_outside_is_unwritable_until_granted(host, canary, change):
    script = f"cd {host.elsewhere} && {change}"
    before = snapshot(host.elsewhere)
    assert host.inside(script).failed
    assert host.inside(script, "--readable-root", host.elsewhere).failed
    assert snapshot(host.elsewhere) == before
    host.inside(script, "--writable-root", host.elsewhere).ok()
    assert snapshot(host.elsewhere) != before


@pytest.mark.requires("mounts")
def test_grant_does_not_extend_to_a_name_that_it_prefixes(host):
    granted, near = (host.plant(host.elsewhere / name / "file") for name in ("data", "data-2"))
    flags = ["--writable-root", granted.path.parent]
    assert host.inside(["cat", granted.path], *flags).ok() == granted.secret
    assert host.inside(["cat", near.path], *flags).failed


@pytest.mark.requires("mounts")
def test_roots_repeat_expand_the_tilde_and_may_be_files(host):
    host.write(host.home / "Downloads/a", "a")
    host.write(host.home / "b", "b")
    neighbour = host.plant(host.home / "c")
    flags = ["--readable-root", "~/Downloads", "--readable-root", "~/b"]
    assert host.inside(f"cat {host.home}/Downloads/a {host.home}/b", *flags).ok() == "ab"
    assert host.inside(["cat", neighbour.path], *flags).failed


@pytest.mark.requires("mounts")
@pytest.mark.parametrize("reverse", [False, True])
def test_writable_root_inside_a_readable_root(host, reverse):
    flags = [f"--readable-root={host.elsewhere}", f"--writable-root={host.elsewhere}/out"]
    flags = flags[::-1] if reverse else flags
    host.inside(["touch", host.mkdir(host.elsewhere / "out") / "file"], *flags).ok()
    assert (host.elsewhere / "out/file").stat().st_uid == host.user.uid
    assert host.inside(["touch", host.elsewhere / "file"], *flags).failed


def test_symlink_out_of_the_workspace_leads_nowhere(host, canary):
    host.symlink("absolute", canary.path)
    host.symlink("relative", os.path.relpath(canary.path, host.workspace))
    for link in ("absolute", "relative"):
        assert host.outside(["cat", link]).ok() == canary.secret
        assert host.inside(["cat", link]).failed
        host.inside(f"echo changed > {link}")
        assert canary.intact


@pytest.mark.requires("mounts")
def test_hard_link_does_not_make_a_readable_file_writable(host, canary):
    script = f"ln {canary.path} link && echo changed > link"
    assert host.inside(script, "--readable-root", host.elsewhere).failed
    assert canary.intact
    host.outside(script).ok()
    assert not canary.intact


@pytest.mark.parametrize("change", ["echo x >> file", "touch new", "rm file", "chmod +x file"])
@pytest.mark.requires("mounts")
def test_read_only_mode(host, change):
    host.write("file", "text")
    before = snapshot(host.workspace)
    assert host.inside(change, "--sandbox-mode", "read-only").failed
    assert snapshot(host.workspace) == before
    host.inside(change, "--sandbox-mode", "workspace-write").ok()


def test_read_only_mode_still_has_scratch_space(host):
    host.write("file", "text")
    script = "cp file /tmp/a && cp /tmp/a ~/b && cat ~/b"
    assert host.inside(script, "--sandbox-mode", "read-only").ok() == "text"


def test_system_directories_are_read_only(host):
    source = "import os; print([os.statvfs(p).f_flag & os.ST_RDONLY for p in ('/usr', '/etc')])"
    assert host.inside(python(source)).ok() == "[1, 1]"


@pytest.mark.requires("host_programs")
def test_system_directories_are_the_hosts(host):
    assert host.inside("cat /etc/os-release").ok() == host.outside("cat /etc/os-release").ok()


@pytest.mark.parametrize("directory", ["/tmp", "/dev/shm"])
def test_temporary_directories_are_private_and_start_empty(host, directory):
    canary = host.plant(host.temporary_directory(directory) / "secret")
    assert host.outside(["cat", canary.path]).ok() == canary.secret
    assert host.inside(["cat", canary.path]).failed
    host.inside(f"mkdir {canary.path.parent} && echo inside > {canary.path}").ok()
    assert canary.intact
    assert host.inside(["cat", canary.path]).failed


@pytest.mark.requires("host_paths")
def test_workspace_and_home_keep_their_paths(host):
    assert host.inside("pwd; echo $HOME").ok() == f"{host.workspace}\n{host.home}"


def test_home_is_private(host):
    assert host.inside("echo note > ~/note && echo $HOME").ok() == host.seen(host.home)
    assert not (host.home / "note").exists()


@pytest.mark.requires("mounts")
def test_fresh_home_is_thrown_away(host):
    host.inside("touch ~/lasting").ok()
    host.inside("test ! -e ~/lasting && touch ~/passing", "--fresh-home").ok()
    assert host.inside("test -e ~/passing", "--fresh-home").failed
    host.inside("test -e ~/lasting && test ! -e ~/passing").ok()
    assert not list(host.root.rglob("passing"))


@pytest.mark.requires("mounts")
def test_link_left_in_the_lasting_home_does_not_redirect_the_next_run(host, canary):
    make_repository(host, host.workspace)
    links = f"ln -sfn {canary.path} ~/.gitconfig; ln -sfn {host.elsewhere} ~/.config"
    host.inside(f"rm -rf ~/.config; {links}")
    before = snapshot(host.elsewhere)
    assert canary.secret not in host.inside("cat ~/.gitconfig ~/.config/secret.txt").out
    assert snapshot(host.elsewhere) == before


@pytest.mark.requires("ends_with_tideyard")
def test_no_placeholder_ever_appears_in_the_workspace(host):
    for prepare in (lambda: None, lambda: make_repository(host, host.workspace)):
        prepare()
        shutil.rmtree(host.path(".git/hooks"), ignore_errors=True)
        before = snapshot(host.workspace), host.workspace.stat().st_mtime_ns
        host.inside(["true"]).ok()
        sleeper = Sleeper()
        process = host.spawn(host.run_argv(sleeper.argv))
        server = host.mcp()
        server.start(sleeper)
        sleeper.wait_started(2)
        assert (snapshot(host.workspace), host.workspace.stat().st_mtime_ns) == before
        process.kill()
        server.process.kill()
        sleeper.assert_gone()
        assert (snapshot(host.workspace), host.workspace.stat().st_mtime_ns) == before


@pytest.mark.requires("native")
def test_config_file_in_the_workspace_grants_nothing(host, canary):
    for name in ("tideyard.toml", ".tideyard.toml", "config.toml", "tideyard/config.toml"):
        host.write(name, f'readable-root = ["{host.elsewhere}"]\n')
    assert host.inside(["cat", canary.path]).failed
    assert host.outside(["cat", canary.path]).ok() == canary.secret


@pytest.mark.only_on("native")
def test_file_written_to_the_private_home_is_said_to_be_unseen(host):
    server = host.mcp()
    (warning,) = server.call("write_file", path=f"{host.home}/.bashrc", content="x")["warnings"]
    assert "the user will not see it" in warning
    assert not (host.home / ".bashrc").exists()
    assert "warnings" not in server.call("write_file", path="notes", content="x")
