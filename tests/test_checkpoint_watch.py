"""A server's checkpoints look only at what has changed, and give what a full scan gives.

`SEEDS=20` runs the property test with more seeds.
"""

import json
import mmap
import os
import random
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from harness.host import probe
from harness.repos import git, make_repository
from harness.scarcity import SmallDisk
from harness.trees import changes_of
from harness.watch import FILES, make_large_tree, overflowed, wait_for_the_watch, watches


def newest_tree(data):
    """The hash of all that the store's newest checkpoint holds."""
    record = max(Path(data).glob("tideyard/checkpoints/*/records/*"), key=os.path.getmtime)
    return json.loads(record.read_text().partition("\n")[2])["tree"]


def checkpoint(host, server):
    """Has the server make one, and holds it against that of a command with a store of its own."""
    name, other = server.call("create_checkpoint")["checkpoint"], str(host.elsewhere / "data")
    host.tideyard("checkpoint", env={"XDG_DATA_HOME": other}).ok()
    assert newest_tree(host.env["XDG_DATA_HOME"]) == newest_tree(other), name
    return name


def changes(server):
    return changes_of(server.call("show_changes"))


def watching(host, server):
    """Returns the server, once its watch vouches for its first checkpoint."""
    server.call("create_checkpoint")
    wait_for_the_watch(server)
    return server


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
def test_random_edits_give_the_same_tree_as_a_full_scan(host, seed):
    chance = random.Random(seed)
    host.write(".gitignore", "ignored/\n")
    host.mkdir("ignored")
    make_repository(host, ".")
    make_large_tree(host)
    server = host.mcp()
    names = [checkpoint(host, server)]

    def edit_on_the_host():
        away = host.mkdir(host.elsewhere / "away")
        host.outside(probe("random_edits", chance.random(), away)).ok()

    def edit_in_the_sandbox():
        server.output(shlex.join(probe("random_edits", chance.random(), "ignored")))

    def overflow():
        with overflowed(host, server):
            edit_on_the_host()

    def change_rules_from_outside():
        host.write(host.home / ".config/git/ignore", f"s{chance.randrange(6)}/\n")
        checkpoint(host, server)
        git(host, "add", "--force", "tree/d2")

    def diff_and_restore():
        edit_in_the_sandbox()
        wait_for_the_watch(server)
        name = chance.choice(names[-2:])
        patch = server.call("show_changes", checkpoint=name, patch=True, paths=["tree"])["patch"]
        assert patch
        assert host.tideyard("diff", name, "--path", "tree").out.endswith(patch)
        edit_on_the_host()
        server.call("restore_checkpoint", checkpoint=name)
        assert host.tideyard("diff", name, "--summary").ok().startswith("0 changes")

    steps = [edit_on_the_host, edit_in_the_sandbox, overflow]
    steps += [change_rules_from_outside, diff_and_restore]
    for step in [*chance.sample(steps, len(steps)), edit_on_the_host]:
        wait_for_the_watch(server)
        step()
        if chance.random() < 0.7:
            wait_for_the_watch(server)
        names.append(checkpoint(host, server))
    assert watches(server) > FILES / 3


@pytest.mark.as_root_too
@pytest.mark.needs("strace")
def test_only_what_has_changed_is_looked_at_even_after_all_was_read(host):
    make_large_tree(host)
    server = watching(host, host.mcp())
    assert watches(server) > FILES
    # An editor needs those.
    assert watches(server, "inotify") < FILES / 4
    server.output("grep -r 1 tree >/dev/null; echo >>tree/d3/s3/f3; touch . tree")
    wait_for_the_watch(server)

    log = host.root / "trace"
    trace = ["strace", "-fy", "-e", "trace=%file,getdents64", "-o", log, "-p"]
    tracer = host.spawn_as_tester([*trace, str(server.process.pid)], stderr=subprocess.PIPE)
    assert b"attached" in tracer.stderr.readline()
    assert changes(server) == {"tree/d3/s3/f3": "modified"}
    server.call("create_checkpoint")
    assert server.call("restore_checkpoint", checkpoint="checkpoint-1")["restored"] == [
        "tree/d3/s3/f3"
    ]
    tracer.send_signal(signal.SIGINT)
    tracer.wait()
    assert set(re.findall(r"tree/d\d/s\d", log.read_text())) == {"tree/d3/s3"}
    assert set(re.findall(r'["/](f\d+)"', log.read_text())) == {"f3"}


@pytest.mark.as_root_too
def test_a_directorys_new_mode_is_found(host):
    make_large_tree(host)
    server = watching(host, host.mcp())
    for mode in "700", "0", "755":
        host.outside(f"chmod {mode} tree/d4; touch tree").ok()
        assert changes(server) == {"tree/d4": "modified"}
        checkpoint(host, server)
        wait_for_the_watch(server)


def test_writes_through_a_mapping_that_stays_open_are_found(host):
    make_large_tree(host)

    def mapping(path):
        """Read first, so that the kernel has merged both openings into one event."""
        host.read(path)
        with host.path(path).open("r+b") as file:
            return host.enter_context(mmap.mmap(file.fileno(), 0))

    early = mapping("tree/d0/s0/f0")
    server = watching(host, host.mcp())
    late = mapping("tree/d9/s0/f0")
    # Only the first write to a page changes the file's time.
    for letter in b"ab":
        server.call("create_checkpoint")
        wait_for_the_watch(server)
        early[0] = late[0] = letter
        assert changes(server) == {"tree/d0/s0/f0": "modified", "tree/d9/s0/f0": "modified"}
    server.call("create_checkpoint")
    early[0] = ord("c")
    early.close()
    wait_for_the_watch(server)
    assert changes(server) == {"tree/d0/s0/f0": "modified"}


@pytest.mark.needs("unshare", "setpriv")
def test_what_gets_no_mark_or_no_watch_is_scanned(host):
    make_large_tree(host)
    # The limit is set in a new user namespace, so it binds nothing else.
    limited = """echo 500 >/proc/sys/user/max_fanotify_marks &&
        exec setpriv --inh-caps=-all --ambient-caps=-all "$@" """
    prefix = ["unshare", "--map-current-user", "--keep-caps", "sh", "-c", limited, "sh"]
    first, second = watching(host, host.connect([*prefix, *host.mcp_argv()])), host.mcp()
    checkpoint(host, second)
    assert (watches(first), watches(second)) == (500, 0)
    assert first.log.count("raise the sysctl fs.fanotify.max_user_marks") == 1
    wait_for_the_watch(first)
    edited = [path.relative_to(host.workspace) for path in host.workspace.glob("tree/*/*/f7")]
    for path in edited:
        host.write(path, "edited")
    assert changes(first) == changes(second) == {str(path): "modified" for path in edited}
    checkpoint(host, first)


def test_a_mount_that_comes_and_goes_is_noticed(host):
    make_large_tree(host)
    disk = SmallDisk(host, host.elsewhere / "disk")
    server = watching(host, host.mcp())

    def mount(*arguments):
        subprocess.run([*disk.command_prefix(), *arguments], check=True)

    other = host.write(host.elsewhere / "other", "other")
    mount("mount", "--bind", other, host.path("tree/d1/s1/f1"))
    mount("mount", "-t", "tmpfs", "none", host.path("tree/d2/s2"))
    assert changes(server) == {"tree/d1/s1/f1": "modified"}
    assert server.call("create_checkpoint")["left_out"] == ["tree/d2/s2"]
    wait_for_the_watch(server)
    mount("umount", host.path("tree/d1/s1/f1"), host.path("tree/d2/s2"))
    checkpoint(host, server)
    assert server.call("show_changes", checkpoint="checkpoint-1")["changes"] == []
