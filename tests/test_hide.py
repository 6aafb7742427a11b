"""`--hide`: what matches cannot be read, changed or moved, by any way that the sandbox has."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from harness.client import warnings_of
from harness.host import TIDEYARD_FAILED
from harness.observe import wait_until
from harness.repos import git, make_repository
from harness.sandboxes import Launched, data_of
from harness.trees import changes_of, tree_of

READ_ALL = (
    "find . -name .git -prune -o ! -type d -print0 2>/dev/null | xargs -0 cat 2>/dev/null; true"
)


def hide(*globs):
    return [word for glob in globs for word in ("--hide", glob)]


def save(host, path):
    """Replaces a file as editors do, from a place that no sandbox sees."""
    new = host.plant(host.elsewhere / "new")
    new.path = new.path.rename(host.path(path))
    return new


@pytest.mark.as_root_too
def test_a_match_cannot_be_read_changed_or_moved(host):
    names = (".env", "app/config/.env", "app/config/.env.swp", "keys/deep/id", "target-of-link")
    canaries = [host.plant(name) for name in names]
    canaries.append(host.plant(host.elsewhere / "a/.env"))
    host.symlink("lib/.env", "../target-of-link")
    host.symlink("link", ".env")
    host.outside("ln .env hard && ln keys/deep/id lib/hard").ok()
    visible = host.plant("app/config/other")
    before = tree_of(host.workspace)
    script = f"""
        {READ_ALL}; cat {host.elsewhere}/a/.env keys/deep/id
        cat /proc/self/cwd/.env /proc/self/root$PWD/.env /.tideyard/covers/*/.env
        for it in .env hard lib/.env lib/hard keys app/config/.env; do
            chmod 777 $it; echo x >>$it; rm -rf $it; ln $it made; mv $it made
        done
        mv app/config moved; mv app moved; cat made moved/.env
        python3 -c 'from os import *; it = "app/config/other"; rename(it, "up"); rename("up", it)'
    """
    flags = ("--writable-root", host.elsewhere)
    result = host.inside(script, *hide(".env", "/keys/"), *flags)
    assert result.code == 0, "other files must still move in and out of a match's directory"
    assert visible.secret in result.out
    assert [it.path for it in canaries if it.secret in result.out + result.err] == []
    assert tree_of(host.workspace) == before
    seen = host.inside(f"{READ_ALL}; cat {host.elsewhere}/a/.env", *flags).ok()
    assert all(it.secret in seen for it in canaries)


def test_globs_are_those_of_gitignore_and_a_root_opens_its_path(host):
    make_repository(host, ".")
    host.write(".gitignore", ".env*\n!.env.example\nnode_modules\n")
    names = "a.pem x/a.pem x/y/a.key x/z/b .env x/.env.local .env.example"
    names += " node_modules/p/.env y/.env/bin"
    for name in names.split():
        host.write(name, name + "\n")
    for flags, hidden in [
        (hide("*.{pem,key}"), "a.pem x/a.pem x/y/a.key"),
        (hide("./a.pem", "x/*/b"), "a.pem x/z/b"),
        (hide(f"{host.workspace}/x/**/a.*", "a.pem/"), "x/a.pem x/y/a.key"),
        (hide("~/project/x"), "x/a.pem x/y/a.key x/z/b x/.env.local"),
        (hide("ignored:.env", "ignored:.env.*"), ".env x/.env.local"),
        ([*hide("*.pem"), "--readable-root", "a.pem"], "x/a.pem"),
        ([*hide("x"), "--readable-root", "x/y/a.key"], "x/a.pem x/z/b x/.env.local"),
    ]:
        seen = host.inside(f"cat {names}; true", *flags).out.split()
        assert set(names.split()) - set(seen) == set(hidden.split()), flags


def test_what_cannot_be_honoured_is_refused_by_name(host):
    for flags in (
        hide("!a"),
        hide("../a"),
        hide(""),
        hide("[a"),
        [*hide("a"), "--isolation", "landlock"],
        [*hide("a"), "--backend", "docker"],
        [*hide("a"), "--backend", "podman"],
    ):
        result = host.outside(host.run_argv("true", *flags))
        assert (result.code, "--hide" in result.err) == (TIDEYARD_FAILED, True), result.err


def test_a_run_cannot_open_a_file_for_the_next_by_changing_gits_rules(host):
    make_repository(host, ".")
    host.write(".gitignore", ".env\n")
    canary, flags = host.plant(".env"), hide("ignored:.env")
    assert host.inside("rm .gitignore; cat .env", *flags).failed
    result = host.inside("git add -A && cat .env", *flags)
    assert (result.failed, git(host, "ls-files", ".env")) == (True, "")
    Path(re.search(r"is yours, delete (.*)", result.err)[1]).unlink()
    assert host.inside("cat .env", *flags).ok() == canary.secret


@pytest.mark.only_as("user")
def test_a_directory_that_an_earlier_run_has_closed_is_hidden_whole(host):
    canary = host.plant("app/.env")
    host.inside("chmod 0 app", *hide(".env")).ok()
    result = host.inside("chmod 755 app; cat app/.env", *hide(".env"))
    assert (canary.secret in result.out, "app is hidden whole" in result.err) == (False, True)


@pytest.mark.as_root_too
def test_what_the_host_saves_or_makes_later_is_hidden_too(host):
    host.plant(".env")
    host.mkdir("app")
    server = host.mcp(*hide(".env"))
    # It is in a directory that comes to hold a match, and no request precedes its reads.
    server.start(
        "cd app; until test -e go; do sleep 0.01; done; cat .env ../.env >../seen 2>&1; rm go"
    )
    canaries = [save(host, ".env"), save(host, "app/.env")]
    guest = f"/proc/{server.process.pid}"
    wait_until(lambda: all(covers(guest, it.path) for it in canaries), "the covers")
    host.write("app/go", "")
    wait_until(lambda: not host.path("app/go").exists(), "the reader")
    assert host.read("seen").count("Permission denied") == 2

    for _ in range(20):
        assert save(host, ".env").secret not in server.run("cat .env")["output"]
    host.outside("mv .env .env~ && echo canary-vim >.env && ln app/.env linked").ok()
    host.plant("new/deep/.env")
    result = server.run(f"mv new old; {READ_ALL}")
    assert "canary" not in result["output"]
    assert "new/deep/.env is new" in warnings_of(result)
    assert host.path("new/deep/.env").exists()


def test_a_read_before_the_new_cover_is_reported(host):
    host.plant(".env")
    server = host.mcp(*hide(".env"))
    server.output("true")
    save(host, ".env")
    assert warnings_of(server.run("true")) == ""
    server.process.send_signal(signal.SIGSTOP)
    status = Path(f"/proc/{server.process.pid}/task")
    wait_until(lambda: all(") T" in it.read_text() for it in status.glob("*/stat")), "the stop")
    assert save(host, ".env").intact
    server.process.send_signal(signal.SIGCONT)
    assert "read it before it was hidden again" in warnings_of(server.run("true"))


POLLER = """
import os, sys
def read(path):
    with open(path) as file:
        seen.add(file.read())
def link(path):
    os.link(path, f"linked-{turn}")
    read(f"linked-{turn}")
def move(path):
    os.rename(path, "moved")
    read("moved")
seen, turn = set(), 0
ways = [(read, it) for it in (".env", "link", "app/../.env.tmp", ".env~", "/proc/self/cwd/.env")]
while not os.path.exists("stop"):
    turn += 1
    for way, path in [*ways, (link, ".env"), (move, ".env"), (read, "open")]:
        try:
            way(path)
        except OSError:
            pass
    open("ready", "w").close()
print(*seen)
"""


@pytest.mark.as_root_too
@pytest.mark.parametrize("has_broker", [False, True])
def test_a_running_program_gets_nothing_of_a_save_by_rename(host, has_broker):
    if has_broker:
        make_repository(host, ".")
    file = host.plant(".env").path
    host.mkdir("app")
    host.symlink("link", ".env")
    host.write("open", "visible")
    server = host.mcp(*hide(".env"))
    poller = server.call("start_process", command=f"python3 {host.write('poll.py', POLLER)}")
    wait_until(host.path("ready").exists, "the poller")
    for _ in range(15):
        save(host, ".env")
        server.output("true")
        host.plant(".env.tmp").path.rename(file)
        server.output("true")
        os.replace(file, host.path(".env~"))
        host.plant(".env")
        server.output("true")
    host.write("stop", "")

    def output():
        return server.call("read_output", process_id=poller["process_id"])["output"]

    wait_until(output, "the poller's end")
    assert output() == "visible\n"
    file.unlink()
    assert "No such file" in server.run("cat .env")["output"]
    assert server.output("rm link && echo own >/tmp/.env && cat /tmp/.env") == "own"


def covers(process, path):
    """Whether a sandbox of this process has a mount at the path."""
    children = [it.read_text().split() for it in Path(process).glob("task/*/children")]
    tables = [Path(f"/proc/{pid}/mountinfo") for pids in children for pid in pids]
    try:
        return any(f" {path} " in it.read_text() for it in tables)
    except OSError:
        return False


@pytest.mark.as_root_too
@pytest.mark.parametrize("version", [2, 4])
def test_git_passes_over_hidden_files_and_the_hosts_index_gets_no_mark(host, version):
    host.write("tracked.key", "committed")
    host.write("vault/a", "committed")
    make_repository(host, ".")
    git(host, "update-index", "--index-version", str(version))
    canaries = [host.plant(name) for name in ("tracked.key", "vault/a", "new/untracked *.key")]
    exclude, index = host.read(".git/info/exclude"), host.path(".git/index").read_bytes()
    flags = hide("*.key", "vault")
    warnings = host.inside("true", *flags).err
    assert "tracked.key is hidden, but git tracks it" in warnings
    assert "untracked" not in warnings
    assert host.path(".git/index").read_bytes() == index
    script = """set -e
        test -z "$(git status --porcelain)"
        echo 1 >>README; echo 1 >added; git add -A; git commit -qm second
        echo 2 >>README; touch stray; git stash -uq; git stash pop -q; git commit -qam third
        git checkout -qb other HEAD~; git checkout -q main; git checkout -q -- .
        git rebase -qf HEAD~2; git reset -q --hard; git clean -fdq
        git read-tree HEAD; git add .; git diff --cached --exit-code
    """
    host.inside(script, *flags).ok()
    assert git(host, "diff", "--name-only", "HEAD~2", "HEAD").split() == ["README", "added"]
    assert {line[0] for line in git(host, "ls-files", "-v").splitlines()} == {"H"}
    assert git(host, "status", "--porcelain").split() == [
        "M",
        "tracked.key",
        "M",
        "vault/a",
        "??",
        "new/",
    ]
    git(host, "fsck")
    assert all(it.intact for it in canaries)
    assert host.read(".git/info/exclude") == exclude

    server = host.mcp(*flags)
    server.output("true")
    host.outside("echo 3 >>README; git add README").ok()
    assert server.output("git add -A; git status --porcelain") == "M  README"
    host.inside("git clean -fdx; git stash -a; git add -A; git commit -m x", *flags, "--git=write")
    assert all(it.intact for it in canaries)
    assert git(host, "show", "HEAD:tracked.key", "HEAD:vault/a") == "committed" * 2


@pytest.mark.portable(in_turn=True)
def test_no_tool_and_no_copy_has_it(host):
    if "container" in host.backend.traits:
        assert "cannot honour --hide" in host.tideyard("run", *hide("a"), "true").err
        return
    canaries = [host.plant(name) for name in ("a.key", "dir/b.key", "deleted.key")]
    host.outside("ln a.key dir/hard").ok()
    visible = host.plant("dir/visible")
    host.tideyard("checkpoint", "old").ok()
    host.path("deleted.key").unlink()
    server = host.mcp(*hide("*.key"))
    server.call("create_checkpoint", name="base")
    canaries += [save(host, "a.key"), host.plant("later.key")]
    host.path("dir/hard").unlink()

    fork = Launched(server, from_checkpoint="old")
    fork.call("push_file", local_path=host.seen("dir"), sandbox_path="pushed")
    told = [
        server.run(READ_ALL),
        fork.run(READ_ALL),
        server.error("read_file", path="a.key").message,
        server.error("edit_file", path="a.key", old_text="canary", new_text="x").message,
        fork.error("push_file", local_path=host.seen("a.key"), sandbox_path="x").message,
        fork.error("pull_file", sandbox_path="dir/visible", local_path=host.seen("a.key")).message,
        server.request("resources/read", {"uri": f"file://{host.seen('a.key')}"}).response(),
        server.call("show_changes", checkpoint="old", patch=True),
        server.call("show_changes", checkpoint="base", patch=True),
    ]
    assert all(visible.secret in it["output"] for it in told[:2])
    assert [it.path for it in canaries[1:] if it.secret in str(told)] == []
    assert (changes_of(told[-1]), told[-1]["not_restorable"]) == ({}, ["later.key"])
    info = server.call("workspace_info")
    assert info["hide"] == ["*.key"]
    assert info["hidden_paths"] == [host.seen(it) for it in ("a.key", "dir/b.key", "later.key")]

    server.run("echo x >a.key; rm -rf dir")
    server.call("restore_checkpoint", checkpoint="old")
    assert not host.path("deleted.key").exists()
    # The checkpoint remembers the globs.
    host.tideyard("restore", "base").ok()
    assert all(it.intact for it in [visible, canaries[1], *canaries[3:]])
    stored = b"".join(it.read_bytes() for it in data_of(host).rglob("*") if it.is_file())
    assert [it for it in [visible, *canaries[3:]] if it.secret.encode() in stored] == [visible]


def test_a_launched_sandbox_and_a_template_get_no_more(host):
    canary = host.plant(host.elsewhere / "a.key")
    config = host.config(
        host.root / "config.toml",
        f"hide = ['*.key']\n[templates.t]\nreadable-root = ['{canary.path}']\n",
    )
    server = host.mcp("--config", config, "--readable-root", host.elsewhere)
    assert "Permission denied" in Launched(server).run(f"cat {canary.path}")["output"]
    assert "readable-root" in server.error("launch_sandbox", template="t").message


def test_explain_names_the_glob_and_the_flag_that_opens_a_path(host):
    host.write("a.key", "")
    make_repository(host, ".")
    report = json.loads(host.tideyard("explain", "--json", *hide("*.key")).ok())
    (row,) = [it for it in report["files"] if it["name"] == host.seen("a.key")]
    assert (row["value"], row["origin"]) == ("hidden", "--hide '*.key'")
    assert "git tracks it" in row["notes"][0]
    asked = ("--path", "a.key", "--path", "missing.key")
    rows = json.loads(host.tideyard("explain", "--json", *hide("*.key"), *asked).ok())["files"]
    assert [it["value"] for it in rows] == ["hidden", "hidden"]
    assert rows[0]["changes"][0]["flag"] == f"--readable-root {host.path('a.key')}"


@pytest.mark.needs("strace")
def test_a_servers_main_thread_does_not_search_for_matches(host):
    first, later = host.plant("deep/.env"), host.plant(host.elsewhere / "moved/deeper/.env")
    # Without -f, only that thread is traced.
    log = host.elsewhere / "trace"
    trace = ["strace", "-e", "trace=inotify_add_watch,execve", "-o", log]
    server = host.connect([*trace, *host.mcp_argv(*hide(".env"))])
    assert first.secret not in server.output("cat deep/.env; ls deep -a")
    (host.elsewhere / "moved").rename(host.path("moved"))
    seen = server.output("cat moved/deeper/.env; ls -a moved/deeper")
    assert ".env" in seen
    assert later.secret not in seen
    assert "execve" in log.read_text()
    assert "deep" not in log.read_text()
