"""A workspace that is copied to another machine and back."""

import contextlib
import os

import pytest

from harness.client import warnings_of
from harness.host import TIDEYARD_FAILED, probe
from harness.observe import Sleeper, snapshot
from harness.repos import git, make_repository
from harness.watch import FILES, make_large_tree, overflowed, wait_for_the_watch, watches

pytestmark = pytest.mark.only_on("e2b", "e2b-faulty")


def files(host):
    return sorted(snapshot(host.workspace))


def while_running(host, script, meanwhile):
    """Calls `meanwhile` after the workspace was copied in, and before the script runs."""
    process = host.spawn(host.run_argv(f"echo; read go; {script}"))
    process.stdout.readline()
    meanwhile()
    _, errors = process.communicate(b"\n")
    assert process.returncode == 0, errors
    return errors.decode()


def test_each_kind_of_change_comes_back(host):
    for name in "edited", "deleted", "tree/in/it", "to-directory", "to-file/a", "same", "program":
        host.write(name, "old")
    before = host.path("same").stat()
    script = """
        printf new > edited; rm -r deleted tree to-directory to-file; chmod +x program
        mkdir -p to-directory/a empty; echo > to-file; ln -s edited link
        printf '\\0' > $'é\\n\\xff'
    """
    assert host.inside(script).err == ""
    odd = os.fsdecode("é\n".encode() + b"\xff")
    kept = [
        "edited",
        "empty",
        "link",
        "program",
        "same",
        "to-directory",
        "to-directory/a",
        "to-file",
    ]
    assert files(host) == [*kept, odd]
    assert (host.read("link"), host.read(odd), host.read("to-file")) == ("new", "\0", "\n")
    assert host.path("program").stat().st_mode & 0o100
    assert host.path("same").stat().st_mtime_ns == before.st_mtime_ns


def test_both_sides_see_the_others_changes_after_each_call(host, server):
    server.run("echo 1 > a; echo 1 > b")
    assert host.read("a") == "1\n"
    host.write("a", "2\n")
    host.path("b").unlink()
    host.write("new/c", "3\n")
    assert server.run("cat a new/c; ls")["output"] == "2\n3\na\nnew\n"
    server.call("write_file", path="a", content="4\n")
    assert host.read("a") == "4\n"


def test_background_commands_last_changes_come_back_at_the_end(host, server):
    sleeper = Sleeper()
    server.start(f"sleep 0.5; echo late > a; {sleeper}")
    sleeper.wait_started()
    server.close()
    assert host.read("a") == "late\n"


def test_host_file_that_was_edited_meanwhile_is_kept(host):
    for name in "both", "doomed", "equal", "both.sandbox-1", "gone":
        host.write(name, "old")

    def edit():
        for name in "both", "doomed", "equal", "added":
            host.write(name, "the host's")
        host.path("gone").unlink()

    script = 'printf theirs | tee both gone > added; rm doomed; printf "the host\'s" > equal'
    errors = while_running(host, script, edit)
    assert {host.read(it) for it in ("both", "doomed", "equal", "added")} == {"the host's"}
    assert host.read("both.sandbox-2") == host.read("added.sandbox-1") == "theirs"
    assert host.read("both.sandbox-1") == "old"
    assert ("both.sandbox-2" in errors, "doomed was not deleted" in errors) == (True, True)
    assert "equal" not in errors
    assert (host.read("gone"), "gone was deleted on the host" in errors) == ("theirs", True)


def test_git_and_what_it_ignores_go_neither_way(host):
    host.write(".gitignore", ".env\nbuild/\n")
    for name in ".env", "build/old", ".git/HEAD", "sub/.git/HEAD", "sub/kept":
        host.write(name, "secret")
    server = host.mcp()
    before = files(host)
    assert server.run("find . -type f | sort")["output"].split() == ["./.gitignore", "./sub/kept"]
    made = "mkdir -p build .git/hooks; date +%N | tee .env build/new .git/hooks/pre-commit"
    assert "git ignores them: .env, build;" in warnings_of(server.run(made))
    assert not warnings_of(server.run(made))
    assert (files(host), host.read(".env")) == (before, "secret")

    server.run(": > .gitignore; rm -r .env build")
    assert server.run("cat .env build/old")["exit_code"] == 1
    assert (files(host), host.read(".env")) == (before, "secret")


def uploaded(host, **options):
    return set(host.inside("find . -type f -printf '%P\\0'", **options).ok().split("\0")) - {""}


def not_ignored(host, cwd):
    listing = git(host, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=cwd)
    return {path for path in listing.split("\0") if host.path(cwd).joinpath(path).is_file()}


IGNORE_SOURCES = {
    "common directory": "echo 'local.*' >>$(git rev-parse --git-common-dir)/info/exclude",
    "repository's config": "echo 'local.*' >~/list; git config core.excludesFile '~/list'",
    "worktree's config": "echo 'local.*' >~/list; git config extensions.worktreeConfig true;"
    " git config --worktree core.excludesFile ~/list",
    "default global file": "mkdir -p ~/.config/git; echo 'local.*' >~/.config/git/ignore",
    "conditional include": "echo 'local.*' >~/list; git config -f ~/on core.excludesFile ~/list;"
    " git config -f ~/off core.excludesFile /dev/null;"
    " git config --global includeIf.gitdir:main/.path on;"
    " git config --global includeIf.onbranch:none.path off",
    "another case": "git config core.ignoreCase true; echo 'LOCAL.*' >.gitignore",
    "character class": "printf '[[:lower:]]ocal.*\\n{README,new}\\n' >.gitignore",
}


@pytest.mark.parametrize("source", IGNORE_SOURCES)
def test_the_copy_has_what_git_does_not_ignore(host, source):
    main = make_repository(host, host.elsewhere / "main")
    git(host, "worktree", "add", "-q", host.workspace, cwd=main)
    for name in "new", "local.env", "src/new", "src/local.env", "src/local.tracked":
        host.write(name, "text")
    git(host, "add", "src/local.tracked")
    host.outside(f"set -e; {IGNORE_SOURCES[source]}").ok()
    assert uploaded(host) == not_ignored(host, ".")
    assert (
        uploaded(host, cwd="src")
        == not_ignored(host, "src")
        == {"code.txt", "local.tracked", "new"}
    )


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_tracked_files_go_both_ways_whatever_the_rules_say(host, index):
    make_repository(host, ".")
    host.write(".gitignore", "build/\nlate/\n!*.env\n")
    for name in "build/deep/kept", "build/deep/secret.env", "build/other/secret":
        host.write(name, "old")
    host.outside(f"git add -f build/deep/kept && git update-index {index}").ok()
    server = host.mcp()
    assert server.output("find build -type f") == "build/deep/kept"
    result = server.run("mkdir late; echo new | tee build/deep/kept build/made late/made")
    assert "git ignores them: build/made, late;" in warnings_of(result)
    assert (host.read("build/deep/kept"), host.path("build/made").exists()) == ("new\n", False)

    host.write("late/added", "added")
    git(host, "add", "-f", "late/added")
    assert server.output("cat late/added") == host.read("late/added") == "added"


def test_a_submodule_and_a_nested_repository_have_rules_and_an_index_of_their_own(host):
    make_repository(host, ".")
    origin = make_repository(host, host.elsewhere / "origin")
    git(host, "-c", "protocol.file.allow=always", "submodule", "add", "-q", origin, "module")
    make_repository(host, "nested")
    host.write(".gitignore", "*.txt\n.env\n")
    for inner, directory in ("module", ".git/modules/module"), ("nested", "nested/.git"):
        host.write(f"{directory}/info/exclude", "/own\n")
        for name in "own", ".env", "src/own":
            host.write(f"{inner}/{name}", "text")
    inner = {path for path in uploaded(host) if path.startswith(("module/", "nested/"))}
    names = "README", "src/code.txt", "src/own"
    assert inner == {f"{top}/{name}" for top in ("module", "nested") for name in names}


def test_rules_or_an_index_that_cannot_be_read_let_no_secret_out(host):
    make_repository(host, ".")
    host.write("src/.gitignore", "#" * (1 << 20) + "\n.env\n")
    host.write("src/.env", "secret")
    result = host.inside("ls -A src")
    assert (result.ok(), "src/.gitignore cannot be read" in result.err) == ("code.txt", True)
    host.write(".git/index", "damaged")
    result = host.inside("ls -A src")
    assert (result.ok(), f"index of {host.workspace} cannot" in result.err) == ("", True)


def test_link_is_never_followed_out_of_the_workspace(host, canary):
    host.symlink("out", canary.path)
    host.symlink("there", host.elsewhere)
    assert canary.secret not in host.inside("cat out there/*").out
    host.inside("rm out there; echo x > out; mkdir there; echo x > there/secret.txt")
    server = host.mcp()
    server.run(f"ln -s {host.elsewhere} planted")
    server.run("rm planted; mkdir planted; echo x > planted/secret.txt")
    assert canary.intact
    assert sorted(snapshot(host.elsewhere)) == ["secret.txt"]


@pytest.mark.needs("git")
def test_protected_paths_do_not_come_back(host):
    host.outside("git init -q && git config core.hooksPath hooks").ok()
    host.write("hooks/pre-commit", "old", 0o755)
    config = host.config("tideyard.toml")
    text = config.read_text()
    script = "echo x | tee hooks/pre-commit hooks/pre-push tideyard.toml free"
    result = host.outside(host.run_argv(script, f"--config={config}"))
    assert (result.code, "protected path" in result.err) == (TIDEYARD_FAILED, True)
    assert (host.read("hooks/pre-commit"), config.read_text()) == ("old", text)
    assert not host.path("hooks/pre-push").exists()
    assert host.read("free") == "x\n"


@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ("rmdir fixed/empty", TIDEYARD_FAILED, "fixed/empty was not deleted"),
        ("rm fixed/file", TIDEYARD_FAILED, "fixed/file was not deleted"),
        ("touch fixed/new; exit 3", 3, "fixed/new was not copied back"),
    ],
)
def test_run_does_not_succeed_if_the_host_refuses_a_change(host, change, code, words):
    host.write("fixed/file", "old")
    host.mkdir("fixed/empty")
    host.path("fixed").chmod(0o555)
    result = host.outside(host.run_argv(f"chmod u+w fixed; {change}"))
    assert (result.code, words in result.err) == (code, True)


def test_directory_stays_quietly_for_the_ignored_files_in_it(host):
    host.write(".gitignore", "*.o\n")
    host.write("tree/a.c", "old")
    host.write("tree/a.o", "old")
    result = host.inside("rm -r tree")
    assert (result.code, result.err, files(host)) == (0, "", [".gitignore", "tree", "tree/a.o"])


def test_read_only_workspace_takes_nothing_back(host):
    host.write("a", "old")
    result = host.mcp("--sandbox-mode=read-only").run("cat a; echo new > a; touch b")
    assert (result["output"][:3], files(host), host.read("a")) == ("old", ["a"], "old")
    assert "read-only" in warnings_of(result)


def test_directory_that_cannot_be_listed_is_not_taken_for_empty(host):
    host.write("closed/a", "old")
    host.inside("chmod 0 closed")
    assert host.read("closed/a") == "old"


def test_directory_that_the_host_cannot_list_is_named_once(host):
    host.write("closed/a", "old")
    host.path("closed").chmod(0o100)
    server = host.mcp()
    assert "closed holds was not copied in" in warnings_of(server.run("true"))
    assert "holds was not copied in" not in warnings_of(server.run("true"))


def test_resources_show_the_hosts_latest_changes(host, server):
    host.write("new", "first")
    assert "new" in [it["name"] for it in server.request("resources/list").result()["resources"]]
    host.write("new", "second")
    reply = server.request("resources/read", {"uri": "tideyard://workspace/new"}).result()
    assert reply["contents"][0]["text"] == "second"


def test_many_files(host):
    for number in range(300):
        host.write(f"d{number % 7}/{number}", str(number))
    host.inside("rm -r d0; for n in {1..300}; do echo $n > d1/new$n; done").ok()
    assert (len(files(host)), host.read("d1/new300")) == (6 + 257 + 300, "300\n")


def test_a_large_workspace_is_watched_and_every_change_of_the_hosts_goes_in(host):
    host.write(".gitignore", "kept/\n")
    host.write("kept/file", "kept")
    make_repository(host, ".")
    make_large_tree(host)
    server, away = host.mcp(), host.mkdir(host.elsewhere / "away")
    listing = "(find tree -printf '%p %y %l\\n'; find tree -type f | xargs md5sum) | sort | md5sum"

    server.call("create_checkpoint")
    server.output("test ! -e kept")
    # Checkpoints and the copy share their marks.
    assert FILES < watches(server) < FILES * 1.5
    for seed, queue in enumerate([contextlib.nullcontext(), overflowed(host, server)]):
        wait_for_the_watch(server)
        with queue:
            host.outside(probe("random_edits", seed, away, "change_rules")).ok()
        # So that a checkpoint hears of them first.
        server.call("create_checkpoint")
        assert server.output(listing).strip() == host.outside(listing).ok()
    git(host, "add", "--force", "kept")
    assert server.output("cat kept/file") == "kept"
