"""A restore and git: a repository outside the workspace, and what a sandbox has planted."""

import pytest

from harness.client import warnings_of
from harness.repos import git, last_commit, make_repository
from harness.trees import changes_of

pytestmark = pytest.mark.only_as("user")
WIPE = "rm -rf $(git rev-parse --git-common-dir)/{objects,refs}/*"
REFS = ("for-each-ref", "--format=%(refname) %(objectname) %(*objectname) %(symref)")


@pytest.fixture(params=["files", "reftable"])
def ref_format(request, host):
    if request.param == "reftable":
        if host.outside(["git", "init", "--ref-format=reftable", host.root / "probe"]).code:
            pytest.skip("needs git 2.45")
        host.env["GIT_DEFAULT_REF_FORMAT"] = "reftable"
    return request.param


def linked(host):
    """Makes the workspace a worktree on the branch `work`, and returns the main one."""
    main = make_repository(host, host.elsewhere / "main")
    script = f"""
        set -e; git tag -am tag v1; git branch packed/one; git gc -q
        git switch -qc other; git commit -q --allow-empty -m unpushed; git switch -q main
        echo >>README; git stash -q; git worktree add -qb work {host.workspace}
    """
    host.outside(script, cwd=main).ok()
    return main


def submodule(host):
    """Makes the workspace a submodule of the home, on the branch `work`."""
    origin = make_repository(host, host.elsewhere / "origin")
    host.workspace.rmdir()
    script = f"""
        set -e; git init -q; git -c protocol.file.allow=always submodule add -q {origin} project
        cd project; git switch -qc other; git commit -q --allow-empty -m unpushed
        git switch -qc work main
    """
    host.outside(script, cwd=host.home).ok()


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
@pytest.mark.requires("mounts")
@pytest.mark.parametrize("make", [linked, submodule])
def test_objects_and_refs_that_a_sandbox_deleted_come_back(host, make):
    make(host)
    before = git(host, *REFS)
    assert "left out" not in host.inside(WIPE, "--checkpoint").err
    assert host.outside("git log other").failed
    assert "modified .git/ (" in host.tideyard("diff").ok()
    assert "the git branch other is back" in host.tideyard("restore").ok()
    assert (git(host, *REFS), git(host, "status", "--porcelain")) == (before, "")
    git(host, "fsck", "--strict")

    server = host.mcp()
    server.call("create_checkpoint")
    server.output("git rm -q README; git commit -qm second")
    server.run(WIPE)
    assert changes_of(server.call("show_changes")) == {".git": "modified", "README": "deleted"}
    assert "protected" not in warnings_of(server.call("restore_checkpoint"))
    assert git(host, "status", "--porcelain") == ""
    assert server.output("git log -1 --format=%s other") == "unpushed"
    assert git(host, *REFS) == before


@pytest.mark.parametrize("make", [linked, submodule])
def test_only_the_workspaces_own_branch_moves_back(host, ref_format, make):
    make(host)
    first = git(host, "rev-parse", "HEAD")
    host.tideyard("checkpoint").ok()
    script = """
        set -e; echo more >>README; git commit -qam second; git branch -f other
        git switch -qc later; git commit -q --allow-empty -m third; git pack-refs --all
    """
    host.outside(script).ok()
    second, after = git(host, "rev-parse", "work"), git(host, *REFS)
    said = host.tideyard("restore")
    assert f"the git branch work moved back from {second[:12]} to {first[:12]}" in said.ok()
    assert "share them: refs/heads/other" in said.out
    assert git(host, "rev-parse", "work", "other", "later~").split() == [first, second, second]
    assert git(host, "status", "--porcelain", "--branch").split("...")[0] == "## work"
    git(host, "fsck", "--strict")

    host.tideyard("restore", "before-restore-2").ok()
    assert (git(host, *REFS), git(host, "branch", "--show-current")) == (after, "later")


def test_what_the_other_worktrees_did_meanwhile_stays(host, ref_format):
    main = linked(host)
    many = "seq -f 'create refs/tags/a-long-name-%g HEAD' 600 | git update-ref --stdin"
    host.outside(f"{many}; git pack-refs --all; git symbolic-ref refs/alias refs/heads/main").ok()
    host.tideyard("checkpoint").ok()
    tags = git(host, *REFS, "refs/tags", "refs/alias")
    script = f"""
        set -e; git -C {host.workspace} switch -q --detach
        git branch -qD packed/one; git branch packed
        git tag -d $(git tag) >/dev/null; git symbolic-ref -d refs/alias; git stash clear
        git switch -q work; git commit -q --allow-empty -m theirs; git config user.name Newer
    """
    host.outside(script, cwd=main).ok()
    said = host.tideyard("restore").ok()
    assert "share them: refs/heads/packed/one, refs/heads/work" in said
    assert last_commit(host, main).startswith("theirs")
    assert git(host, "config", "user.name") == "Newer"
    assert git(host, *REFS, "refs/tags", "refs/alias") == tags
    assert git(host, "rev-parse", "a-long-name-599", "v1^{}") == git(
        host, "rev-parse", "main", "main"
    )
    assert git(host, "stash", "show", "--name-only", "refs/stash") == "README"
    git(host, "fsck", "--strict")


def test_a_repository_that_was_emptied_or_overwritten_comes_back(host, ref_format):
    main = linked(host)
    before = git(host, *REFS)
    host.tideyard("checkpoint").ok()
    # What only its objects needed must survive this.
    host.tideyard("clean", "--checkpoints", "--older-than=1h").ok()
    overwrite = (
        "find objects refs reftable packed-refs -type f -exec sh -c 'rm $0; echo x >$0' {} ';'"
    )
    for wreck in ("rm -rf ./*", f"{overwrite}; chmod 0 objects/pack refs"):
        host.outside(wreck, cwd=main / ".git").ok()
        host.tideyard("restore").ok()
        assert git(host, *REFS) == before
        git(host, "fsck", "--strict")


def test_the_repository_stays_as_it_is_where_it_is_not_asked_for_or_not_the_same(host):
    main = linked(host)
    host.tideyard("checkpoint").ok()
    git(host, "branch", "-D", "other")
    host.tideyard("restore", "--path=README").ok()
    assert "protected: .git;" in warnings_of(host.mcp("--git=read-only").call("restore_checkpoint"))
    assert git(host, "branch", "--list", "other") == ""

    host.outside("mv .git old && git init -q", cwd=main).ok()
    assert "is another directory by now" in host.tideyard("restore").err
    assert git(host, "for-each-ref", cwd=main) == ""


PLANTS = {
    "nested/.git/config": "[core]\nfsmonitor = planted\n",
    "nested/.git/hooks/pre-commit": "planted",
    "nested/.git/commondir": "../planted",
    ".git/modules/x/config": "[core]\nfsmonitor = planted\n",
    ".git/rebase-merge/git-rebase-todo": "exec planted\n",
}


def test_a_restore_brings_back_the_users_hooks_and_none_that_a_sandbox_could_have_written(host):
    make_repository(host, ".")
    make_repository(host, "users")
    host.write("users/.git/hooks/pre-push", "the user's", mode=0o755)
    git(host, "config", "alias.mine", "!true", cwd="users")
    # At this level nothing but a watch stands between a sandbox and these files.
    server = host.mcp("--isolation=landlock")
    server.output("git init -q made")
    for _ in range(2):
        for path, text in PLANTS.items():
            host.write(path, text, mode=0o755)
        server.call("create_checkpoint")
        host.outside("rm -rf nested users made .git/modules .git/rebase-merge").ok()
        server.call("restore_checkpoint")
        assert [path for path in PLANTS if host.path(path).exists()] == []
        assert host.read("users/.git/hooks/pre-push") == "the user's"
        assert git(host, "config", "alias.mine", cwd="users") == "!true"
        assert host.path("made/.git/config").exists()
    server.close()
    assert "since a sandbox may have written them" in host.tideyard("restore").err
    assert [path for path in PLANTS if host.path(path).exists()] == []
