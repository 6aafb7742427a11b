"""No checkpoint is lost to a kill, a full disk, damage, a second Tideyard or a sandbox."""

import itertools
import json
import os
import random
import shlex
import shutil
import stat
import struct
import time

import pytest

from harness.sandboxes import Launched, data_of
from harness.trees import history_of, listed, tree_of

pytestmark = pytest.mark.only_as("user")
# Every call by which a checkpoint or a restore changes a disk, but for making an empty file.
WRITES = "write pwrite64 ftruncate fsync ?rename renameat ?mkdir mkdirat linkat symlinkat"
WRITES += " ?unlink unlinkat ?rmdir fchmod fchmodat"


def fill(host, version):
    shutil.rmtree(host.workspace)
    host.mkdir(host.workspace)
    host.write("same", "same")
    host.write("changed", version)
    host.write("large", version.encode().ljust(1 << 20, b"\0"))
    host.write(f"{version}/inner", version).parent.chmod(0o750)
    host.symlink("link", version)
    return tree_of(host.workspace)


@pytest.mark.needs("strace", "taskset")
@pytest.mark.parametrize("command", [["checkpoint"], ["restore", "base"]], ids=lambda it: it[0])
def test_a_kill_at_any_write_loses_nothing_and_a_second_try_completes(host, command):
    base = fill(host, "one")
    host.tideyard("checkpoint", "base").ok()
    history, saved, kills = history_of(host), host.elsewhere / "saved", 0
    host.outside(["cp", "-a", history, saved]).ok()
    # On one core there is one thread, and so one order of calls.
    core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    for call in WRITES.split():
        for number in itertools.count(1):
            present = fill(host, "two")
            shutil.rmtree(history)
            host.outside(["cp", "-a", saved, history]).ok()
            kill = ["strace", "-o/dev/null", f"--inject={call}:signal=KILL:when={number}"]
            if (result := host.outside([*core, *kill, host.binary, *command])).code == 0:
                break
            assert result.code == -9, result.err
            kills += 1
            host.tideyard(*command).ok()
            if command[0] == "checkpoint":
                assert tree_of(host.workspace) == present
                host.tideyard("restore", "base").ok()
            assert tree_of(host.workspace) == base, (call, number)
            # The first that was made since has all of what was there, however far the restore came.
            second = next(history.glob("records/2.*")).name.split(".")[-1]
            host.tideyard("restore", second).ok()
            assert tree_of(host.workspace) == present, (call, number)
    assert kills > 15


@pytest.mark.needs("unshare")
def test_a_full_disk_loses_nothing_and_a_second_try_completes(host):
    """The store and the workspace share a small file system."""
    host.write(host.elsewhere / "one", random.randbytes(1 << 20))
    host.write(host.elsewhere / "two", random.randbytes(900_000))
    script = f"""
        set -e; t={shlex.quote(str(host.binary))}; from=$PWD
        mount -t tmpfs -o size=8m none {host.workspace}; cd {host.workspace}
        export XDG_DATA_HOME=$PWD/data; mkdir project; cd project
        cp $from/one .; $t checkpoint base; rm one; cp $from/two .
        full() {{ cat /dev/zero >../filler || true; truncate -s -$1 ../filler; }}
        for room in 0 8K 500K; do
            full $room
            if $t checkpoint || $t restore base; then exit 9; fi
            cmp two $from/two; test "$(df -k --output=avail . | tail -1)" -ge ${{room%K}}
        done
        # Room for the present, and not for what is to come back.
        full 950K; if $t restore base; then exit 9; fi
        rm ../filler; $t restore base; cmp one $from/one; test ! -e two
        $t restore before-restore-2; cmp two $from/two; $t checkpoint last
    """
    result = host.outside(["unshare", "-rm", "bash", "-c", script], cwd=host.elsewhere)
    result.ok()
    assert result.err.count("No space left on device; no checkpoint was lost") == 6
    assert "cannot restore one (No space left on device)" in result.err


def on_small_disk(host, script, store="data"):
    """Runs a script in a project on a disk of 32 MiB, after a checkpoint and a change to `a`."""
    script = f"""
        set -e; t={shlex.quote(str(host.binary))}
        mount -t tmpfs -o size=32m none $PWD; cd $PWD
        export XDG_DATA_HOME=$(realpath {store}); mkdir project; cd project
        echo good >a; echo first >old.log; head -c 3M /dev/urandom >large; sum=$(cksum large)
        $t checkpoint; echo bad >a
        restore() {{ $t restore "$@"; test "$(cat a) $(cksum large)" = "good $sum"; }}
        {script}
    """
    result = host.outside(["unshare", "-rm", "bash", "-c", script])
    result.ok()
    return result


@pytest.mark.needs("unshare")
@pytest.mark.parametrize("log", ["new.log", "old.log"])
def test_a_runaway_file_with_no_room_for_a_copy_is_moved_into_the_checkpoint(host, log):
    script = f"""
        yes | head -c 18M >>{log}; log=$(cksum {log})
        restore; test ! -e new.log; test $(cat old.log) = first
        mkdir ../more; mount -t tmpfs none ../more; cp -a ../data ../more; rm -r ../data
        XDG_DATA_HOME=$PWD/../more/data $t restore before-restore-2
        test "$(cat a) $(cksum {log})" = "bad $log"
    """
    assert f"no room to copy {log} (18.9 MB), so it was moved" in on_small_disk(host, script).err


@pytest.mark.needs("unshare")
@pytest.mark.parametrize("log", ["new.log", "old.log"])
def test_a_runaway_file_that_has_left_no_room_at_all_is_deleted_and_named(host, log):
    script = f"""
        rm large; head -c 2M /dev/urandom >work; work=$(cksum work)
        exec 3>>{log}; yes >&3 || true
        restore; test "$(ls | xargs) $(cat old.log)" = "a large old.log first"
        $t restore before-restore-2; test "$(cat a) $(cksum work)" = "bad $work"
    """
    assert f"since they had filled the disk: {log} (" in on_small_disk(host, script).err


@pytest.mark.needs("unshare")
def test_a_disk_that_many_small_files_have_filled_is_restored_too(host):
    script = """
        echo new >work; mkdir logs; seq 9999999 | split -b 200K - logs/ || true
        restore; test "$(ls | xargs)" = "a large old.log"
        $t restore before-restore-2 --path work; test $(cat work) = new
    """
    assert "since they had filled the disk: logs/aa (" in on_small_disk(host, script).err


@pytest.mark.needs("unshare")
def test_a_small_restore_works_on_a_disk_that_is_full_of_what_it_may_not_remove(host):
    assert "deleted" not in on_small_disk(host, "yes >../filler || true; restore").err


@pytest.mark.needs("unshare")
def test_a_runaway_file_is_saved_where_the_store_is_on_another_disk(host):
    script = "yes >>old.log || true; restore; test $(cat old.log) = first"
    assert "warning" not in on_small_disk(host, script, store=host.elsewhere).err
    assert max(it.stat().st_size for it in host.elsewhere.glob("**/large/*")) > 28 << 20


@pytest.mark.needs("unshare")
def test_no_file_is_given_up_that_has_not_filled_the_disk_or_was_not_asked_for(host):
    script = """
        head -c 2M /dev/urandom >work; ln work ../unmovable; yes >../filler || true
        if $t restore; then exit 9; fi; test -s work
        rm ../filler; yes | head -c 18M >new.log
        restore --path a; test -s new.log
    """
    on_small_disk(host, script)


@pytest.mark.only_on("root")
@pytest.mark.needs("mkfs.xfs", "unshare")
def test_large_files_share_their_blocks_where_the_file_system_can(host):
    script = f"""
        set -e; t={shlex.quote(str(host.binary))}
        truncate -s 300M image; mkfs.xfs -q image; mkdir disk; mount -o loop image disk; cd disk
        export XDG_DATA_HOME=$PWD/data; mkdir project; cd project
        head -c 16M /dev/urandom >large; sum=$(cksum large)
        used() {{ sync -f .; df -m --output=used . | tail -1; }}
        used; $t checkpoint >&2; rm large; $t restore >&2; used; test "$sum" = "$(cksum large)"
    """
    before, after = map(int, host.outside(["unshare", "-m", "bash", "-c", script]).ok().split())
    assert after - before < 4


def test_the_store_can_be_read_by_its_description_in_the_docs(host):
    expected = fill(host, "one")
    host.tideyard("checkpoint", "a.name").ok()
    history = history_of(host)
    objects = {bytes.fromhex(path.name): path.read_bytes() for path in history.glob("large/*")}
    (pack,) = (path.read_bytes() for path in history.glob("packs/*"))
    (length,) = struct.unpack("<Q32x", pack[-40:])
    for key, offset, size in struct.iter_unpack("<32sQQ", pack[-40 - length : -40]):
        objects[key] = pack[offset : offset + size]

    def entries(path, mode, key):
        yield path, (stat.filemode(stat.S_IFDIR | mode), None)
        rest = objects[key]
        while rest:
            name, rest = rest.split(b"\0", 1)
            inner, kind, rest = os.path.join(path, name.decode()), rest[:1], rest[1:]
            if kind == b"l":
                target, rest = rest.split(b"\0", 1)
                yield inner, ("lrwxrwxrwx", target.decode())
            elif kind == b"d":
                yield from entries(inner, *struct.unpack_from("<H32s", rest))
                rest = rest[34:]
            else:
                (mode, size, key), rest = struct.unpack_from("<HQ32s", rest), rest[42:]
                assert (kind, size) == (b"f", len(objects[key]))
                yield inner, (stat.filemode(stat.S_IFREG | mode), objects[key])

    record = json.loads((history / "records/1.checkpoint.a.name").read_text().split("\n", 1)[1])
    assert dict(entries("", record["mode"], bytes.fromhex(record["tree"]))) == expected
    assert (pack[:16], (history / "FORMAT").read_text()) == (b"tideyard pack 1\n", "1\n")


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)
        file.seek(at)
        file.write(bytes([byte[0] ^ 1]))


def damage(host, contents):
    """Flips a bit of these bytes, wherever the store has them."""
    files = [*history_of(host).glob("packs/*"), *history_of(host).glob("large/*")]
    (path,) = (path for path in files if contents in path.read_bytes())
    flip(path, path.read_bytes().index(contents))


@pytest.mark.parametrize("target", ["small", "large", "listing", "missing", "record"])
def test_damage_is_found_before_anything_is_overwritten(host, target):
    files = {"a": b"intact", "deep/small": b"precious", "z": b"enormous" * (1 << 17)}
    for path, contents in files.items():
        host.write(path, contents)
    host.tideyard("checkpoint", "base").ok()
    if target == "missing":
        next(history_of(host).glob("large/*")).unlink()
    elif target == "record":
        flip(next(history_of(host).glob("records/*")), 90)
    else:
        damage(host, {"small": b"precious", "large": b"enormous", "listing": b"small\0"}[target])
    for path in files:
        host.write(path, "newer")
    before = tree_of(host.workspace)
    result = host.tideyard("restore")
    assert result.code == 1
    assert ("is missing" if target == "missing" else "is damaged") in result.err
    assert (tree_of(host.workspace), listed(host)) == (before, ["base"])
    if target == "record":
        return
    # The same contents in a later checkpoint mend the earlier one.
    for path, contents in files.items():
        host.write(path, contents)
    host.tideyard("checkpoint").ok()
    host.outside("rm -r ./*").ok()
    host.tideyard("restore", "base").ok()
    assert {path: host.path(path).read_bytes() for path in files} == files


def test_a_restore_does_not_rely_on_a_damaged_copy_of_what_it_removes(host):
    host.tideyard("checkpoint", "empty").ok()
    host.write("work", "precious")
    host.tideyard("checkpoint").ok()
    damage(host, b"precious")
    host.tideyard("restore", "empty").ok()
    assert not host.path("work").exists()
    host.tideyard("restore", "before-restore-3").ok()
    assert host.read("work") == "precious"


def test_several_tideyards_take_turns(host):
    before = fill(host, "one")
    host.tideyard("checkpoint", "base").ok()
    fill(host, "two")
    commands = [["checkpoint"], ["restore", "base"], ["diff"], ["checkpoint", "one name"]] * 2
    commands += [["clean", "--checkpoints", "--older-than=1h"]]
    running = [host.spawn([host.binary, *command]) for command in commands]
    assert sorted(process.wait() for process in running) == [0] * 8 + [2]
    assert tree_of(host.workspace) == before
    assert len(set(listed(host))) == 6


def test_only_clean_with_its_flag_deletes_checkpoints_and_frees_what_only_they_held(host):
    host.write("kept", "kept all along")
    host.write("old", "old and small")
    host.write("old-large", random.randbytes(1 << 20))
    host.tideyard("checkpoint", "old").ok()
    host.outside("rm old old-large").ok()
    time.sleep(3)
    host.tideyard("checkpoint", "new").ok()
    assert "removed old from" in host.tideyard("clean", "--checkpoints", "--older-than=3s").ok()
    host.tideyard("clean", "--homes", "--volumes").ok()
    assert listed(host) == ["new"]
    stored = b"".join(path.read_bytes() for path in history_of(host).glob("*/*"))
    assert len(stored) < 2000
    assert b"old and small" not in stored
    host.outside("rm kept").ok()
    host.tideyard("restore").ok()
    assert host.read("kept") == "kept all along"

    marker = history_of(host) / "FORMAT"
    marker.write_text("2\n")
    for command in (["checkpoint"], ["restore"], ["clean", "--checkpoints"]):
        assert "has format 2" in host.tideyard(*command).err
    marker.write_text("1\n")
    host.tideyard("clean", "--checkpoints").ok()
    assert not list(data_of(host).glob("checkpoints/*"))
    # A later layout may keep them elsewhere, so "no checkpoint" could be untrue.
    (data_of(host) / "FORMAT").write_text("2\n")
    for command in (["checkpoint", "--list"], ["restore"]):
        assert "has format 2" in host.tideyard(*command).err


@pytest.mark.parametrize("maker", ["flag", "tool", "user"])
def test_clean_spares_the_checkpoints_of_a_running_server(host, maker):
    host.write("file", "good")
    if maker == "user":
        host.tideyard("checkpoint").ok()
    server = host.mcp(*["--checkpoint"] * (maker == "flag"))
    if maker == "tool":
        server.call("create_checkpoint")
    launched = Launched(server)
    name = launched.call("create_checkpoint")["checkpoint"]
    launched.call("terminate_sandbox")
    server.output("rm file")
    assert host.tideyard("clean", "--checkpoints").ok().count("it is in use") == 2
    server.call("restore_checkpoint")
    assert host.read("file") == "good"
    Launched(server, from_checkpoint=name)
    server.close()
    host.tideyard("clean", "--checkpoints").ok()
    assert not list(data_of(host).glob("checkpoints/*"))


def test_the_store_is_out_of_reach_even_inside_the_workspace(host):
    host.env["XDG_DATA_HOME"] = str(host.mkdir("data"))
    host.write("file", "first")
    host.inside("rm -rf ./*; ls data/tideyard/checkpoints", "--checkpoint")
    assert not host.path("file").exists()
    assert host.inside("ls data/tideyard/checkpoints").failed
    host.tideyard("restore").ok()
    assert (host.read("file"), listed(host)) == ("first", ["before-run-1", "before-restore-2"])
