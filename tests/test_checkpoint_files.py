"""`tideyard checkpoint`, `diff` and `restore`: what comes back, and what is left alone."""

import mmap
import os
import random
import shutil
import time

import pytest

from harness.host import probe, python
from harness.repos import git, last_commit, make_repository
from harness.terminal import Terminal
from harness.trees import history_of, listed, tree_of

pytestmark = pytest.mark.only_as("user")
RUNS_IT = "[the host may run this by itself]"


def summary(host, *arguments):
    return host.tideyard("diff", "--summary", *arguments).ok().splitlines()[1:]


@pytest.mark.parametrize("seed", range(4))
def test_restore_gives_back_the_identical_tree_after_any_operations(host, seed):
    trees, outside = {}, tree_of(host.elsewhere)
    for step in range(4):
        host.outside(probe("scramble", 10 * seed + step, 45)).ok()
        trees[f"step {step}"] = tree_of(host.workspace)
        assert "left out" not in host.tideyard("checkpoint", f"step {step}").ok()
        assert tree_of(host.workspace) == trees[f"step {step}"]
    assert len(trees["step 3"]) > 10
    for step, name in enumerate(random.Random(seed).sample(sorted(trees), 4)):
        host.outside(probe("scramble", 10 * seed + 5 + step, 25)).ok()
        before = tree_of(host.workspace)
        undo = host.tideyard("restore", name).ok().split("restore ")[-1].split("`")[0]
        assert tree_of(host.workspace) == trees[name]
        assert summary(host, name) == []
        host.tideyard("restore", undo).ok()
        assert tree_of(host.workspace) == before
    assert tree_of(host.elsewhere) == outside


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
def test_wrecking_the_project_is_undone(host):
    make_repository(host, ".")
    host.write("untracked.txt", "mine")
    host.mkdir("empty")
    before = tree_of(host.workspace)
    result = host.inside("rm -rf ./* .git/objects", "--checkpoint")
    assert "checkpoint before-run-1 holds" in result.err
    assert "deleted  src/code.txt" in summary(host)
    host.tideyard("restore").ok()
    assert tree_of(host.workspace) == before
    git(host, "fsck", "--strict")


@pytest.mark.only_on("root")
def test_root_gives_restored_files_to_the_workspaces_owner_and_no_set_id_bit(host):
    host.write("bin/tool", "#!/bin/sh\n")
    for path in (".", "bin", "bin/tool"):
        os.chown(host.path(path), 60123, 60123)
    host.path("bin/tool").chmod(0o6755)
    host.write("roots-own", "secret", mode=0o600)
    assert "cannot be read: roots-own" in host.tideyard("checkpoint").ok()
    shutil.rmtree(host.path("bin"))
    host.tideyard("restore").ok()
    assert [host.path(path).stat().st_uid for path in ("bin", "bin/tool")] == [60123, 60123]
    assert host.path("bin/tool").stat().st_mode & 0o7777 == 0o755
    assert host.read("roots-own") == "secret"


def test_edits_that_leave_no_trace_in_size_or_time_are_found(host):
    path = host.write("same.txt", "one")
    host.write("mapped", bytes(4096))
    with host.path("mapped").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for number in range(3):
            mapped[0] = number
            time.sleep(0.03)
            host.tideyard("checkpoint").ok()
            status = path.stat()
            path.write_text(f"{number:03}")
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            mapped[0] = 9
            assert summary(host) == ["modified mapped", "modified same.txt"]


def test_python_does_not_take_a_restored_module_for_the_one_that_it_compiled(host):
    host.write(".gitignore", "__pycache__\n")
    host.write("module.py", "x = 1\n")
    host.tideyard("checkpoint").ok()
    show = "python3 -c 'import module; print(module.x)'"
    time.sleep(1.02 - time.time() % 1)
    said = host.outside(f"echo x = 2 >module.py; {show}; {host.binary} restore >&2; {show}").ok()
    assert said == "2\n1"


@pytest.mark.needs("strace")
def test_unchanged_files_are_not_read_again_and_take_no_room(host):
    host.write("large", random.randbytes(2 << 20))
    time.sleep(0.03)

    def opens_it():
        trace = ["strace", "-f", "-e", "trace=openat2", host.binary, "checkpoint"]
        return '"large"' in host.outside(trace).err

    assert [opens_it(), opens_it()] == [True, False]
    host.outside("cp large copy").ok()
    host.tideyard("checkpoint").ok()
    assert sum(path.stat().st_size for path in history_of(host).glob("*/*")) < 2.1 * (1 << 20)


def test_holes_are_neither_read_nor_filled(host):
    """To read or hash them all would take hours."""
    size, middle = 8 << 40, 3 << 40

    def put(text):
        with host.path("image").open("r+b") as file:
            file.truncate(size)
            file.seek(middle)
            file.write(text)

    host.write("image", "start")
    put(b"one")
    host.tideyard("checkpoint").ok()
    put(b"two")
    assert summary(host) == ["modified image"]
    host.tideyard("restore").ok()
    with host.path("image").open("rb") as file:
        assert [os.pread(file.fileno(), 5, at) for at in (0, middle)] == [b"start", b"one\0\0"]
    status = host.path("image").stat()
    assert (status.st_size, status.st_blocks < 4096, summary(host)) == (size, True, [])


@pytest.mark.needs("unshare")
def test_a_large_file_that_is_stored_again_and_again_is_named(host):
    """On a file system that shares no blocks."""
    script = f"""
        set -e; t={host.binary}; mount -t tmpfs none $PWD; cd $PWD
        export XDG_DATA_HOME=$PWD/data; mkdir project; cd project
        yes | head -c 2M | tee still >app.log; $t checkpoint; $t checkpoint; echo grown >&2
        echo more >>app.log; yes new | head -c 2M >new; $t checkpoint
    """
    result = host.outside(["unshare", "-rm", "bash", "-c", script])
    result.ok()
    before, after = result.err.split("grown\n")
    assert before == ""
    assert "at each checkpoint after a change: app.log (2.1 MB); to leave" in after


@pytest.mark.needs("strace")
def test_a_slow_checkpoint_shows_progress(host):
    slow = ["strace", "-fo/dev/null", "-P", host.workspace, "--inject=getdents64:delay_exit=550ms"]
    assert "checkpointing: 0 files, 0 MiB" in host.outside([*slow, host.binary, "checkpoint"]).err


def test_exclusions_are_those_that_the_checkpoint_recorded(host):
    make_repository(host, ".")
    host.write(".gitignore", "target\nnode_modules/\n.env\nlogs\nvendor/\n")
    host.write(".git/info/exclude", "dist/\n")
    for path in (".env", "target/a/old", "web/node_modules/x", "vendor/tracked", "vendor/big/x"):
        host.write(path, "first")
    git(host, "add", "-f", "vendor/tracked")
    said = host.tideyard("checkpoint").ok()
    assert "git ignores them: target, vendor/big, web/node_modules" in said
    assert summary(host) == []

    host.write(".gitignore", "src/\nsneaky/\n")
    host.write(".git/info/exclude", "")
    for path in (".env", "target/a/old", "src/code.txt", "sneaky/x", "dist/new", "vendor/tracked"):
        host.write(path, "second")
    shutil.rmtree(host.path(".git/logs"))
    lines = summary(host)
    assert [line for line in lines if ".git/" not in line] == [
        "modified .env",
        "modified .gitignore",
        "added    sneaky/x",
        "modified src/code.txt",
        "modified vendor/tracked",
        "changed, and not restorable: dist",
        "changed, and not restorable: target",
    ]
    host.tideyard("restore").ok()
    assert [host.read(path) for path in (".env", "vendor/tracked")] == ["first", "first"]
    assert [host.read(path) for path in ("target/a/old", "dist/new")] == ["second", "second"]
    assert host.read("src/code.txt") == "code\n"
    assert not host.path("sneaky").exists()
    assert host.path(".git/logs/HEAD").exists()

    shutil.rmtree(host.path("web"))
    assert "leaves them out: dist, web/node_modules" in host.tideyard("restore").err
    refusal = host.tideyard("restore", "--path", "target/a")
    assert (refusal.code, "target is left out" in refusal.err) == (2, True)


def test_a_split_index_and_the_common_directory_decide_what_is_left_out(host):
    main = make_repository(host, host.elsewhere / "main")
    git(host, "worktree", "add", "-q", host.workspace, cwd=main)
    host.write(main / ".git/info/exclude", "vendor/\ndist/\n")
    for path in ("vendor/tracked", "dist/output"):
        host.write(path, "first")
    host.outside("git add -f vendor && git update-index --split-index").ok()
    assert "git ignores them: dist" in host.tideyard("checkpoint").ok()
    host.path("vendor/tracked").unlink()
    host.tideyard("restore").ok()
    assert host.read("vendor/tracked") == "first"


def test_an_ignored_directory_stays_untouched_under_another_name(host):
    host.write(".gitignore", "data/\nbuild/\ncache/\n")
    host.write("web/.gitignore", "modules/\n")
    for path in ("data/set", "build/output", "cache/entry", "web/modules/x"):
        host.write(path, "first")
    host.tideyard("checkpoint").ok()
    # The new directory may well get the inode of the one that was removed.
    host.outside("mv data old; mv web site; mv build .claude; rm -r cache; mkdir new").ok()
    assert "changed, and not restorable: old" in summary(host)
    result = host.tideyard("restore")
    assert "leaves them out: build, cache, data, old, site/modules, web/modules" in result.err
    assert [host.read(path) for path in ("old/set", "site/modules/x")] == ["first", "first"]
    assert sorted(os.listdir(host.workspace)) == [".gitignore", "old", "site", "web"]


def test_a_restore_says_what_it_did_and_what_it_did_not_look_into(host):
    host.write(".gitignore", "data/\n")
    for path in ("data/set", "gone", "script"):
        host.write(path, "first")
    host.tideyard("checkpoint", "base").ok()
    host.outside("rm data/set gone; chmod 755 script; echo >.envrc").ok()
    assert host.tideyard("restore").ok().splitlines() == [
        "undid 3 changes since base",
        "removed  .envrc",
        "restored gone",
        "restored script (mode 755 to 644)",
        "left as they are, since the checkpoint does not hold them: data",
        "`tideyard restore before-restore-2` undoes this",
    ]


def test_a_repository_that_does_not_point_back_is_said_not_to_be_held(host):
    main = make_repository(host, host.elsewhere / "main")
    host.write(".git", f"gitdir: {main}/.git\n")
    assert f"commits and branches ({main}/.git)" in host.tideyard("checkpoint").ok()
    assert "left out" not in host.tideyard("checkpoint", cwd=main).ok()


def test_a_nested_repository_goes_by_its_own_rules_and_index(host):
    make_repository(host, ".")
    make_repository(host, "nested")
    host.write(".gitignore", "src/\nlib/\n")
    host.write("nested/.gitignore", "build/\nvendor/\n")
    kept = ["nested/src/code.txt", "nested/lib/untracked", "nested/vendor/tracked"]
    for path in (*kept, "nested/build/output", "lib/output"):
        host.write(path, "first")
    git(host, "-C", "nested", "add", "-f", "vendor/tracked")
    assert host.tideyard("checkpoint").ok().endswith("git ignores them: lib, nested/build")
    before = tree_of(host.workspace)
    for path in (*kept, "nested/new/lib/file"):
        host.write(path, "second")
    host.tideyard("restore").ok()
    assert tree_of(host.workspace) == before


@pytest.mark.needs("unshare")
def test_nothing_is_removed_from_what_is_mounted_in_the_workspace(host, canary):
    host.write("mnt/under", "first")
    host.write("file", "first")
    host.tideyard("checkpoint", "unmounted").ok()
    outside = tree_of(host.elsewhere)
    script = f"""
        set -e; mount --bind {host.elsewhere} mnt; echo second >file
        {host.binary} checkpoint mounted; {host.binary} restore unmounted
    """
    result = host.outside(["unshare", "-rm", "sh", "-c", script])
    assert "mounted holds 1 file\nleft out, since they are mount points: mnt" in result.ok()
    assert "leaves them out: mnt" in result.err
    assert (tree_of(host.elsewhere), host.read("file")) == (outside, "first")


def test_a_restore_does_not_take_back_the_audit_log(host):
    host.inside("echo >file", "--checkpoint", "--audit-log=first.jsonl").ok()
    log = host.read("first.jsonl")
    host.tideyard("restore").ok()
    assert (os.listdir(host.workspace), host.read("first.jsonl")) == (["first.jsonl"], log)

    server = host.mcp("--audit-log", host.path("second.jsonl"))
    assert server.call("create_checkpoint")["left_out"] == ["second.jsonl"]
    server.output("echo later")
    host.tideyard("restore").ok()
    assert "echo later" in host.read("second.jsonl")


def test_a_repository_that_ignores_the_whole_workspace_leaves_nothing_out(host):
    host.mkdir(host.home / ".git")
    host.write(host.home / ".gitignore", "*\n")
    host.write("src/code.txt", "code")
    assert host.tideyard("checkpoint").ok() == "checkpoint-1 holds 1 file"


def test_chosen_paths_come_back_alone_and_through_no_link(host, canary):
    for path in ("a/b/secret.txt", "a/other", "c", "d"):
        host.write(path, "first")
    host.tideyard("checkpoint", "base").ok()
    host.outside(f"rm -r a c; ln -s {host.elsewhere} a; ln {canary.path} c; echo second >d").ok()
    host.symlink(host.root / "alias", host.workspace)
    host.tideyard("restore", "--path", "a/b/secret.txt", "--path", host.root / "alias/c").ok()
    assert summary(host) == ["deleted  a/other", "modified d"]
    assert canary.intact
    assert os.listdir(host.elsewhere) == ["secret.txt"]
    assert listed(host) == ["base", "before-restore-2"]


def test_no_link_is_followed_while_a_sandbox_swaps_directories_for_links(host, canary):
    for number in range(20):
        host.write(f"d{number}/secret.txt", "ours")
    host.tideyard("checkpoint", "base").ok()
    before, outside = tree_of(host.workspace), tree_of(host.elsewhere)
    swap = f"""if True:
        import contextlib, itertools, os
        print(flush=True)
        for turn in itertools.count():
            for step in (
                lambda name: os.symlink("{host.elsewhere}", "link"),
                lambda name: os.rename(name, "aside"),
                lambda name: os.rename("link", name),
                lambda name: os.remove(name),
                lambda name: os.rename("aside", name),
            ):
                with contextlib.suppress(OSError):
                    step(f"d{{turn % 20}}")
    """
    swapper = host.spawn(python(swap))
    swapper.stdout.readline()
    for _ in range(6):
        host.tideyard("checkpoint").ok()
        host.outside("find . -type f -delete")
        assert host.tideyard("restore", "base").code in (0, 1)
    swapper.kill()
    swapper.wait()
    assert tree_of(host.elsewhere) == outside
    assert not any(canary.secret.encode() in p.read_bytes() for p in history_of(host).glob("*/*"))
    host.tideyard("restore", "base").ok()
    assert tree_of(host.workspace) == before


def test_restore_says_what_it_does_to_branches(host):
    make_repository(host, ".")
    git(host, "branch", "old")
    git(host, "pack-refs", "--all")
    first = git(host, "rev-parse", "--short=12", "HEAD")
    host.tideyard("checkpoint").ok()
    host.outside("git commit -qm 2 --allow-empty; git branch -D old; git switch -c new/one").ok()
    second = git(host, "rev-parse", "--short=12", "HEAD")
    said = host.tideyard("restore").ok()
    assert f"the git branch main moved back from {second} to {first}" in said
    assert f"the git branch new/one is gone; it was at {second}" in said
    assert f"the git branch old is back, at {first}" in said
    assert "HEAD moved back from new/one to main" in said
    assert last_commit(host).startswith("first")
    assert "branch" not in host.tideyard("restore").ok()


def test_git_applies_the_patch_both_ways_and_no_escape_sequence_gets_out(host):
    lines = [f"line {number}\n" for number in range(40)]
    versions = {
        "text": ("".join(lines), "".join(["new\n", *lines[:20], *lines[22:], "end"])),
        "no newline": ("a\nb", "a\nb\n"),
        "crlf": ("a\r\nb\r\n", "a\r\nc\r\n"),
        "lone-cr": ("a\rb\n", "a\rc\n"),
        "binary": (random.randbytes(3000) + b"\0", random.randbytes(2001) + b"\0"),
        "latin": (b"caf\xe9\n", b"th\xe9\n"),
        "escape": ("a\n", "\x1b]0;owned\x07\x9b2J\u202e\n"),
        "looks-like-a-patch": ("-- a\n", "diff --git a/x b/x\n++ b\n"),
        "emptied": ("a\n", ""),
        "filled": ("", "a\n"),
        "new-empty": (None, ""),
        "gone-empty": ("", None),
        "gone-binary": (b"\0", None),
        'odd "\\ é\n\x1b[2J\udcff/\ndiff --git a b': (None, "odd\n"),
        "becomes-directory": ("file\n", None),
        "becomes-file/inner": ("inner\n", None),
        "becomes-link": ("file\n", None),
        "script": ("echo\n", "echo\n"),
    }
    for path, (old, _) in versions.items():
        if old is not None:
            host.write(path, old)
    host.symlink("link", "one")
    host.tideyard("checkpoint").ok()
    copy, before = host.elsewhere / "copy", tree_of(host.workspace)
    host.outside(["cp", "-a", ".", copy]).ok()
    for path, (_, new) in versions.items():
        host.path(path).unlink() if new is None else host.write(path, new)
    host.outside("rmdir becomes-file; echo >becomes-file; chmod +x script; ln -sf two link").ok()
    host.write("becomes-directory/inner", "inner\n")
    host.symlink("becomes-link", "text")
    host.write("sub/.GIT/x", "git refuses this name")

    result = host.tideyard("diff")
    assert "git takes no such names: sub/.GIT/x" in result.err
    assert not set(result.stdout.decode()) & set("\x1b\x07\x9b\u202e")
    assert "modified script (mode 644 to 755)" in result.out
    assert "-b\r\n+c\r\n" in result.out
    host.outside(["git", "apply"], cwd=copy, input=result.stdout).ok()
    assert tree_of(copy) == tree_of(host.workspace, skip=["sub"])
    chosen = ["--path=binary", "--path=text", "--path=escape"]
    host.outside(["git", "apply", "-R"], cwd=copy, input=host.tideyard("diff", *chosen).stdout).ok()
    assert all(tree_of(copy)[path] == before[path] for path in ("binary", "text", "escape"))

    terminal = Terminal(host).start([host.binary, "diff"])
    assert terminal.wait() == 0
    assert "\x1b[32m+\\u{1b}]0;owned\\u{7}\\u{9b}2J\\u{202e}\x1b[m" in terminal.screen
    assert "Binary files a/binary and b/binary differ" in terminal.screen
    assert "\x1b[2J" not in terminal.screen


def test_what_the_host_may_run_is_flagged_and_git_is_never_run(host):
    make_repository(host, ".")
    host.write(".gitignore", ".idea/\n")
    git(host, "config", "core.hooksPath", "tools/hooks")
    host.tideyard("checkpoint").ok()
    ran = host.elsewhere / "ran"
    git(host, "config", "core.fsmonitor", f"touch {ran}")
    host.prepend_path(host.write(host.root / "bin/git", f"#!/bin/sh\n>{ran}", mode=0o755).parent)
    flagged = [".git/hooks/pre-commit", "tools/hooks/pre-push", "sub/.envrc", ".mcp.json"]
    flagged += [".vscode/tasks.json", ".claude/settings.json", "sub/.git/config"]
    for path in (*flagged, "src/config", ".git/refs/heads/config", ".idea/workspace.xml"):
        host.write(path, "new\n")
    lines = summary(host)
    found = {line.removesuffix(RUNS_IT).split()[-1] for line in lines if RUNS_IT in line}
    assert found == {*flagged, ".git/config", ".idea"}
    assert "added    src/config" in lines
    host.tideyard("restore").ok()
    assert not ran.exists()
    assert "fsmonitor" not in host.read(".git/config")


def test_mistakes_are_named_and_change_nothing(host):
    def refused(*arguments, **options):
        result = host.tideyard(*arguments, **options)
        assert (result.code, result.out) == (2, "")
        return result.err

    host.write("sub/file", "first")
    assert "`tideyard checkpoint` makes one" in refused("restore")
    assert listed(host) == []
    host.tideyard("checkpoint", "green").ok()
    host.write("sub/file", "second")
    assert "none is ever replaced" in refused("checkpoint", "green")
    assert "cannot be named" in refused("checkpoint", "../up")
    assert "that Tideyard makes" in refused("checkpoint", "before-run-2")
    assert "did you mean `green`" in refused("restore", "gren")
    assert "neither in green nor in the workspace" in refused("restore", "--path", "sub/flie")
    assert "outside the workspace" in refused("restore", "--path", "../x")
    assert f"{host.workspace} has some" in refused("diff", cwd="sub")
    assert "home directory" in refused("checkpoint", "--workspace", "~")
    assert "--workspace" in refused("mcp", "--checkpoint")
    assert (listed(host), host.read("sub/file")) == (["green"], "second")
    host.tideyard("restore", "--workspace", host.workspace, cwd="/").ok()
    assert host.read("sub/file") == "first"
