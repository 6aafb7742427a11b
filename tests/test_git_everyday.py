"""Everyday git works under the default, although the git directory is read-only inside."""

import re

import pytest

from harness.client import warnings_of
from harness.host import python
from harness.repos import git, make_repository, without_listener
from harness.terminal import Terminal

pytestmark = [pytest.mark.portable(in_turn=True), pytest.mark.requires("mounts")]
COMMIT = "git commit -q --allow-empty -m"
FILES = "git -c protocol.file.allow=always"


@pytest.fixture
def origin(host):
    """A bare repository with a second branch, of which the workspace is a clone."""
    first = make_repository(host, host.elsewhere / "first")
    git(host, "branch", "topic", cwd=first)
    git(host, "clone", "-q", "--bare", first, host.elsewhere / "origin.git", cwd=first)
    git(host, "clone", "-q", host.elsewhere / "origin.git", host.workspace)
    return host.elsewhere / "origin.git"


def works(host, script, *flags):
    """Runs a script that must succeed with no word from Tideyard, and leave a sound repository."""
    result = host.inside(f"set -e; {script}", *flags)
    assert not re.search("tideyard:|error", result.err), result.err
    git(host, "fsck", "--strict")
    return result.ok()


BRANCHES = f"""git switch -qc feat; {COMMIT} new; git push -qu origin feat; git pull -q
    git branch -m feature; git switch -q topic; git branch -qD feature
    git remote add fork https://git.example.test/fork.git; git remote rename origin upstream"""


def assert_branches(host, origin):
    assert git(host, "config", "branch.topic.remote") == "upstream"
    assert git(host, "remote").split() == ["fork", "upstream"]
    assert git(host, "branch", "--format=%(refname:short)").split()[-2:] == ["main", "topic"]
    assert git(host, "log", "-1", "--format=%s", "feat", cwd=origin) == "new"


@pytest.mark.as_root_too
def test_remotes_and_branches(host, origin):
    works(host, BRANCHES, "--writable-root", origin)
    assert_branches(host, origin)
    works(host, "git remote remove upstream; git gc -q --prune=now; git pack-refs --all")
    assert git(host, "remote") == "fork"


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize("level", ["landlock", "no listener"])
def test_the_same_without_a_broker(host, origin, level):
    flags = ["--writable-root", origin, *["--isolation=landlock"] * (level == "landlock")]
    argv = host.run_argv(f"set -e; {BRANCHES}", *flags)
    result = host.outside(argv if level == "landlock" else without_listener(argv))
    assert (result.code, "undone" in result.err) == (0, False), result.err
    assert_branches(host, origin)


def test_the_same_in_a_linked_worktree(host, origin):
    git(host, "pack-refs", "--all")
    git(host, "worktree", "add", "-q", "--detach", host.elsewhere / "linked")
    host.workspace = host.elsewhere / "linked"
    works(host, BRANCHES, "--writable-root", origin)
    assert_branches(host, origin)


def test_history_can_be_reworked(host, origin):
    script = """git config rerere.enabled true
        change() { echo $1 > README; git commit -qam $1; }
        change one; git switch -q topic; change two; export GIT_EDITOR=true
        for act in 'merge main' 'rebase --apply main' 'rebase -s ort main' 'cherry-pick main main'
        do git $act > /dev/null 2>&1 && exit 1; git ${act%% *} --abort
        done
        git rebase -q -X theirs main; git format-patch -q -1; git reset -q --hard main; git am -q 0*
        echo x > x; git stash -qu; git stash pop -q; git notes add -m note; git tag -am v1 v1
        git bisect start HEAD HEAD~2 > /dev/null; git bisect reset 2> /dev/null
        git update-index --split-index; git add x; git commit -qm x x; git commit-graph write
        git log --format=%s"""
    assert works(host, script).split()[-4:] == ["x", "two", "one", "first"]


def test_a_rebase_runs_its_commands_inside_and_goes_on_outside(host, origin):
    works(host, f"{COMMIT} a; {COMMIT} b; git rebase -q --exec \"echo 'it''s' >> log\" HEAD~2")
    assert host.read("log") == "its\nits\n"
    editor = 'edit() { grep -v " b " $1 | sed 1s/^pick/edit/ > /tmp/t; cat /tmp/t > $1; }; edit'
    works(host, f"GIT_SEQUENCE_EDITOR='{editor}' git rebase -qi HEAD~2")
    git(host, "rebase", "--continue")
    assert git(host, "log", "--format=%s").split() == ["a", "first"]


@pytest.mark.needs("vim")
def test_an_editor_saves_the_message(host, origin):
    terminal = Terminal(host).start(host.run_argv("GIT_EDITOR=vim git commit --allow-empty"))
    terminal.expect("Please enter the commit message")
    terminal.type("ityped\x1b:wq\r")
    assert terminal.wait() == 0
    assert "tideyard:" not in terminal.screen
    assert git(host, "log", "-1", "--format=%s") == "typed"


def test_a_hook_rewrites_the_message(host, origin):
    hook = '#!/bin/sh\nset -e; sed -i.bak s/a/b/ "$1"; sed s/b/c/ "$1" > "$1.$$"; mv "$1.$$" "$1"\n'
    host.write(".git/hooks/commit-msg", hook, mode=0o755)
    assert host.inside(f"{COMMIT} a").err == ""
    assert git(host, "log", "-1", "--format=%s") == "c"


@pytest.mark.as_root_too
def test_submodules(host, origin):
    library = make_repository(host, host.elsewhere / "library")
    host.outside(f"ln -s README link; git add link; {COMMIT} link", cwd=library).ok()
    script = f"""{FILES} submodule add -q {library} vendor/config; {COMMIT} add
        git submodule deinit -q vendor/config; rm -r .git/modules/vendor
        {FILES} submodule update -q --init; git mv vendor/config lib; git submodule sync -q
        cd lib; test -L link; git switch -qc config; {COMMIT} inner; cd ..
        git commit -qam update"""
    works(host, script, "--readable-root", library)
    assert git(host, "-C", "lib", "log", "-1", "--format=%s") == "inner"
    assert git(host, "status", "--porcelain") == ""
    works(host, f"git -C lib branch -m renamed; git rm -q lib; {COMMIT} remove")


def test_worktrees_and_sparse_checkout(host, origin):
    script = f"""git worktree add -q one topic; git worktree add -q --detach /tmp/two
        cd one; {COMMIT} one
        git sparse-checkout set --no-cone /README; test ! -e src; cd ..
        git worktree lock one; git worktree unlock one; git worktree move one three
        git worktree remove three; git worktree remove /tmp/two
        git status > /dev/null; git sparse-checkout set --sparse-index docs; ls"""
    assert works(host, script) == "README"
    assert git(host, "log", "-1", "--format=%s", "topic") == "one"
    assert not list(host.path(".git").glob("worktrees/*"))


@pytest.mark.requires("host_programs")
def test_libgit2(host, origin):
    script = """if True:
        import pygit2
        repository = pygit2.Repository(".")
        me, tree = repository.default_signature, repository.index.write_tree()
        repository.index.write()
        repository.create_commit("HEAD", me, me, "libgit2", tree, [repository.head.target])
        repository.remotes.create("fork", "https://git.example.test/fork.git")
        repository.remotes.rename("origin", "upstream")
        branch = repository.branches.local.create("new", repository.head.peel())
        branch.upstream = repository.branches.remote["upstream/topic"]
        branch.rename("renamed")
        open("README", "w").write("changed")
        repository.stash(me)
        repository.add_worktree("tree", "tree")"""
    if host.outside(python("import pygit2")).code != 0:
        pytest.skip("needs pygit2 installed system-wide")
    assert host.inside(python(script)).err == ""
    assert git(host, "rev-parse", "--abbrev-ref", "renamed@{upstream}") == "upstream/topic"
    assert git(host, "log", "-1", "--format=%s", "stash~") == "libgit2"
    assert git(host, "-C", "tree", "log", "-1", "--format=%s") == "libgit2"


def test_a_key_can_be_set_to_the_value_that_it_has(host, origin):
    git(host, "config", "core.hooksPath", ".husky/_")
    works(host, "git config core.hooksPath .husky/_; git config user.name Local; git init -q")
    for change in ("core.hooksPath other", "--unset core.hooksPath"):
        result = host.inside(f"git config {change}")
        assert result.failed
        assert "the setting core.hookspath" in result.err


def test_a_changed_url_is_told_of(host, origin):
    result = host.mcp().run("git remote set-url origin https://git.example.test/other.git")
    assert result["exit_code"] == 0
    assert "remote.origin.url now has another URL" in warnings_of(result)


def test_edits_from_both_sides_at_once_lose_nothing(host, origin):
    loop = "for i in $(seq 30); do until git config branch.{}$i.merge x; do :; done; done"
    server = host.mcp()
    inside = server.begin("run_command", {"command": loop.format("in")})
    host.outside(loop.format("out")).ok()
    assert inside.data()["exit_code"] == 0
    assert len(git(host, "config", "--get-regexp", "branch.(in|out)").splitlines()) == 60


@pytest.mark.as_root_too
def test_a_lock_does_not_outlive_its_sandbox(host, origin):
    host.inside("echo > .git/config.lock").ok()
    git(host, "config", "user.name", "Host")


def test_a_relative_path_starts_where_its_process_is_now(host, origin):
    script = """
import os
def make(name, start=None):
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=start))
make("OUTSIDE")
os.chdir(".git")
make("BY_CWD")
start = os.open("..", os.O_RDONLY)
make("OUTSIDE", start)
os.dup2(os.open(".", os.O_RDONLY), start)
make("BY_DESCRIPTOR", start)
# The broker makes a new submodule's objects, and the kernel the repository's own.
os.makedirs("modules/m/objects")
for store in ("./objects/ab", "modules/m/objects/ab") * 2:
    os.makedirs(store, exist_ok=True)
    make(f"{store}/tmp_obj_{len(os.listdir(store))}")
"""
    host.inside(python(script)).ok()
    assert all(host.path(f".git/{name}").exists() for name in ("BY_CWD", "BY_DESCRIPTOR"))
    assert len(list(host.path(".git").rglob("tmp_obj_*"))) == 4


def test_the_file_tools_write_what_git_may(host, origin):
    host.mcp().call("write_file", path=".git/info/exclude", content="mine\n")
    assert host.read(".git/info/exclude") == "mine\n"


def test_another_tools_directory_can_be_opened(host, origin):
    directory = host.mkdir(".git/tool")
    assert "--git write" in host.inside("touch .git/tool/state").err
    works(host, "touch .git/tool/state", "--writable-root", directory)
    assert (directory / "state").exists()


@pytest.mark.requires("native")
@pytest.mark.as_root_too
def test_new_files_belong_to_the_repositorys_owner(host, origin):
    works(host, f"git switch -qc a/b; {COMMIT} x; git config user.name X")
    assert {it.lstat().st_uid for it in host.path(".git").rglob("*")} == {host.user.uid}


@pytest.mark.requires("container")
def test_git_under_sudo(host, origin):
    works(host, f"sudo -E git config user.name Root; sudo -E {COMMIT} x", "--allow-root")
    assert git(host, "log", "-1", "--format=%an") == "Root"
