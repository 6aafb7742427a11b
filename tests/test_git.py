"""Commits work, while whatever the host's git would later run stays out of reach."""

import shutil

import pytest

from harness.client import warnings_of
from harness.observe import snapshot
from harness.repos import AUTHOR, git, last_commit, make_repository

pytestmark = [pytest.mark.portable, pytest.mark.requires("mounts")]
COMMIT = "echo more >> README && git add -A && git commit -qm second"


@pytest.fixture
def clone(host):
    origin = make_repository(host, host.elsewhere / "origin")
    git(host, "clone", "-q", origin, host.workspace)
    return host.workspace


@pytest.fixture
def main_repository(host):
    """A repository outside the workspace, which is one of its two linked worktrees."""
    main = make_repository(host, host.elsewhere / "main")
    git(host, "worktree", "add", "-q", "-b", "feature", host.workspace, cwd=main)
    git(host, "worktree", "add", "-q", "-b", "other", host.elsewhere / "other", cwd=main)
    return main


@pytest.mark.usefixtures("clone")
class TestClone:
    @pytest.mark.as_root_too
    def test_commit_is_made_under_the_users_identity(self, host):
        result = host.inside(COMMIT)
        assert (result.code, result.err) == (0, "")
        assert last_commit(host) == f"second by {AUTHOR}"
        assert git(host, "status", "--porcelain") == ""

    @pytest.mark.requires("native")
    def test_identity_from_an_included_file(self, host):
        host.write(host.home / "work.gitconfig", '[user]\nname = "Zoë \\"Z\\" O\'Hara"\n')
        git(host, "config", "--global", f"includeIf.gitdir:{host.home}/.path", "~/work.gitconfig")
        host.inside(COMMIT).ok()
        assert last_commit(host) == 'second by Zoë "Z" O\'Hara <tess@example.test>'

    @pytest.mark.requires("native")
    def test_identity_from_the_xdg_config(self, host):
        (host.home / ".gitconfig").rename(host.mkdir(host.home / ".config/git") / "config")
        host.inside(COMMIT).ok()
        assert last_commit(host) == f"second by {AUTHOR}"

    @pytest.mark.requires("native")
    def test_repositorys_own_identity_wins(self, host):
        git(host, "config", "user.name", "Local Name")
        host.inside(COMMIT).ok()
        assert last_commit(host) == "second by Local Name <tess@example.test>"

    def test_secrets_in_the_users_config_stay_outside(self, host):
        git(host, "config", "--global", "http.extraHeader", "Authorization: canary-token")
        show = "git config --list; cat ~/.gitconfig; true"
        assert "canary-token" in host.outside(show).ok()
        assert "canary-token" not in host.inside(show).ok()

    def test_everyday_commands(self, host):
        script = f"""set -e
            git switch -qc topic; git mv src lib; git commit -qm move; git tag v1
            echo x >> README; git stash -q; git stash drop -q; git switch -q main
            {COMMIT}; git rebase -q main topic; git switch -q main; git merge -q topic; git gc -q"""
        host.inside(script).ok()
        assert host.read("lib/code.txt") == "code\n"
        git(host, "fsck", "--strict")

    def test_existing_hook_runs_inside(self, host, canary):
        hook = f"#!/bin/sh\necho ran > hook.log; cat {canary.path} >> hook.log; exit 0\n"
        host.write(".git/hooks/pre-commit", hook, mode=0o755)
        host.inside(COMMIT).ok()
        assert host.read("hook.log") == "ran\n"

    @pytest.mark.parametrize(
        "change",
        [
            "echo x > .git/hooks/pre-commit",
            "mv .git/hooks .git/hooks.old",
            "echo '[core]' >> .git/config",
            "git config core.fsmonitor ./program",
            "cp .git/config new && mv new .git/config",
            "ln .git/config link && echo '[core]' >> link",
            "rm .git/config",
            "mv .git .git.old",
        ],
    )
    @pytest.mark.as_root_too
    def test_hooks_and_config_are_protected_unless_git_is_writable(self, host, change):
        before = snapshot(host.path(".git/hooks")), host.read(".git/config")
        assert host.inside(change).failed
        assert (snapshot(host.path(".git/hooks")), host.read(".git/config")) == before
        host.inside(change, "--git", "write").ok()

    @pytest.mark.parametrize("scope", ["--local", "--global"])
    @pytest.mark.parametrize("change", ["echo x > .husky/_/pre-commit", "mv .husky .husky.old"])
    def test_hooks_path_in_effect_is_protected(self, host, scope, change):
        host.write(".husky/_/pre-commit", "#!/bin/sh\n", mode=0o755)
        git(host, "config", scope, "core.hooksPath", ".husky/_")
        assert host.inside(change).failed
        host.inside(COMMIT).ok()
        host.inside(change, "--git", "write").ok()

    def test_config_included_from_the_workspace_is_protected(self, host):
        host.write("shared.gitconfig", "")
        git(host, "config", "include.path", "../shared.gitconfig")
        change = "echo '[core]' >> shared.gitconfig"
        assert host.inside(change).failed
        host.inside(change, "--git", "write").ok()

    def test_hooks_directory_that_is_a_link_is_protected(self, host):
        shutil.rmtree(host.path(".git/hooks"))
        host.symlink(".git/hooks", host.mkdir("tools/hooks"))
        assert host.inside("echo x > tools/hooks/pre-commit").failed
        assert host.inside("rm .git/hooks").failed
        host.inside("echo x > tools/hooks/pre-commit", "--git", "write").ok()

    @pytest.mark.as_root_too
    def test_file_tools_meet_the_same_protection(self, host):
        hook = {"path": ".git/hooks/pre-commit", "content": "x"}
        server = host.mcp()
        for error in (
            server.error("write_file", **hook),
            server.error("write_file", path=".git/config", content=""),
            server.error("edit_file", path=".git/config", old_text="[core]", new_text="[x]"),
        ):
            assert error.code == "permission_denied"
            assert "--git" in error.message
        host.mcp("--git", "write").call("write_file", **hook)

    def test_hook_in_a_new_hooks_directory_is_refused(self, host):
        shutil.rmtree(host.path(".git/hooks"))
        result = host.mcp().run("mkdir .git/hooks && echo x > .git/hooks/pre-commit")
        assert not host.path(".git/hooks/pre-commit").exists()
        assert ".git/hooks/pre-commit was refused" in warnings_of(result)

    def test_new_commondir_is_refused_or_with_writable_git_reported(self, host):
        script = "echo ../other > .git/commondir"
        assert ".git/commondir was refused" in host.inside(script).err
        assert not host.path(".git/commondir").exists()
        assert ".git/commondir changed" in host.inside(script, "--git", "write").err
        assert host.path(".git/commondir").exists()

    @pytest.mark.parametrize("target", ["config", "hooks/pre-commit"])
    def test_change_to_a_submodule_is_refused(self, host, target):
        library = make_repository(host, host.elsewhere / "library")
        git(host, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "vendor")
        before = snapshot(host.path(".git/modules"))
        result = host.inside(f"echo '# planted' >> .git/modules/vendor/{target}")
        assert result.failed
        assert f"modules/vendor/{target} was refused" in result.err
        assert snapshot(host.path(".git/modules")) == before

    @pytest.mark.requires("native")
    def test_report_carries_no_escape_sequences(self, host):
        module = r"$'.git/modules/a\e[2Jb'"
        hook = f"echo x 2> /dev/null > {module}/hooks/pre-commit"
        result = host.inside(f"git init -q --bare {module} && {hook}")
        assert result.failed
        assert "modules/a" in result.err
        assert "\x1b" not in result.err

    def test_ordinary_work_draws_no_warning(self, host):
        result = host.mcp().run(COMMIT)
        assert (result["exit_code"], warnings_of(result)) == (0, "")

    @pytest.mark.parametrize("command", ["git config alias.x y", "git remote add fork ../fork"])
    def test_setting_that_is_refused_is_explained(self, host, command):
        assert "--git write" in warnings_of(host.mcp().run(command))
        assert "--git write" in host.inside(command).err
        host.inside(command, "--git", "write").ok()

    @pytest.mark.as_root_too
    def test_read_only_git(self, host):
        before = snapshot(host.path(".git"))
        assert host.inside("git log --format=%s", "--git", "read-only").ok() == "first"
        assert host.inside(COMMIT, "--git", "read-only").failed
        assert snapshot(host.path(".git")) == before
        assert host.read("README") == "hello\nmore\n"

    def test_read_only_mode_beats_writable_git(self, host):
        flags = ["--git", "write", "--sandbox-mode", "read-only"]
        assert host.inside("git tag v1", *flags).failed
        host.inside("git tag v1").ok()

    def test_tideyard_runs_nothing_that_the_repository_configures(self, host):
        marker = host.elsewhere / "ran-on-host"
        program = host.write("monitor", f"#!/bin/sh\ntouch {marker}\n", mode=0o755)
        git(host, "config", "core.fsmonitor", program)
        host.inside(["true"]).ok()
        host.mcp().output("true")
        assert not marker.exists()
        git(host, "status")
        assert marker.exists()


class TestLinkedWorktree:
    @pytest.mark.as_root_too
    def test_commit_reaches_the_main_repository(self, host, main_repository):
        host.inside(COMMIT).ok()
        assert last_commit(host) == f"second by {AUTHOR}"
        assert git(host, "log", "-1", "--format=%s", "feature", cwd=main_repository) == "second"

    def test_commit_works_after_refs_are_packed(self, host, main_repository):
        git(host, "gc", "-q", cwd=main_repository)
        host.inside(COMMIT).ok()
        assert git(host, "log", "--format=%s").split() == ["second", "first"]

    def test_main_checkout_and_other_worktrees_are_hidden(self, host, main_repository):
        for name in ("README", ".git/worktrees/other/HEAD", "../other/README"):
            host.outside(["cat", main_repository / name]).ok()
            assert host.inside(["cat", main_repository / name]).failed

    @pytest.mark.parametrize(
        "name", ["config", "hooks/pre-commit", "HEAD", "index", "worktrees/project/commondir"]
    )
    @pytest.mark.as_root_too
    def test_rest_of_the_main_repository_is_unwritable(self, host, main_repository, name):
        change = f"echo planted >> {main_repository}/.git/{name}"
        before = snapshot(main_repository)
        host.inside(change)
        assert snapshot(main_repository) == before
        host.outside(change).ok()

    @pytest.mark.usefixtures("main_repository")
    def test_pointer_is_protected(self, host):
        change = "echo 'gitdir: ./mine' > .git"
        assert host.inside(change).failed
        host.outside(change).ok()

    @pytest.mark.usefixtures("main_repository")
    def test_read_only_mode_covers_the_main_repository(self, host):
        assert host.inside("git tag v1", "--sandbox-mode", "read-only").failed
        assert host.inside("git tag v1", "--git", "read-only").failed
        host.inside("git tag v1").ok()


@pytest.mark.requires("native")
@pytest.mark.parametrize(
    "pointer",
    [
        "echo 'gitdir: {0}/.git' > .git",
        "echo 'gitdir: {0}/.git/worktrees/other' > .git",
        "ln -s {0}/.git .git",
        "ln -s {0}/../other/.git .git",
        "mkdir .git; echo 'ref: refs/heads/main' > .git/HEAD; echo {0}/.git > .git/commondir",
        "mkdir -p w; echo 'ref: refs/heads/main' > w/HEAD; echo {0}/.git > w/commondir;"
        "echo $PWD/.git > w/gitdir; echo gitdir: $PWD/w > .git",
    ],
    ids=["gitdir", "others-entry", "symlink", "others-pointer", "commondir", "forged-entry"],
)
def test_planted_pointer_opens_no_other_repository(host, pointer):
    private = make_repository(host, host.elsewhere / "private")
    git(host, "worktree", "add", "-q", "-b", "other", host.elsewhere / "other", cwd=private)
    host.inside(pointer.format(private)).ok()
    assert git(host, "show", "HEAD:README") == "hello"
    assert host.inside("git show HEAD:README").failed
    assert host.inside(["cat", private / ".git/refs/heads/main"]).failed


def test_planted_hooks_path_opens_nothing(host, canary):
    host.inside(f"git init -q && git config core.hooksPath {host.elsewhere}").ok()
    assert host.inside(["cat", canary.path]).failed
    assert host.outside(["cat", canary.path]).ok() == canary.secret


def test_new_repository_can_be_made_and_committed_to(host):
    make_repository(host, host.elsewhere / "only-for-the-identity")
    host.inside(f"git init -q && {COMMIT}").ok()
    assert last_commit(host) == f"second by {AUTHOR}"


def test_workspace_in_a_subfolder_of_a_repository_is_explained(host):
    top = make_repository(host, host.workspace)
    host.workspace = top / "src"
    result = host.mcp().run("git status")
    assert result["exit_code"] != 0
    assert "--workspace" in warnings_of(result)
    assert "--workspace" in host.inside(["git", "status"]).err
    host.inside(["git", "status"], "--workspace", top).ok()


def test_pruning_leaves_a_worktree_that_the_sandbox_cannot_see(host):
    make_repository(host, host.workspace)
    other = host.elsewhere / "other"
    git(host, "worktree", "add", "-q", other)
    host.inside("git worktree prune; rm -f .git/worktrees/other/HEAD .git/worktrees/other/index")
    assert git(host, "status", "--porcelain", "--branch", cwd=other) == "## other"
    host.inside("git worktree prune", "--git", "write").ok()
    assert not host.path(".git/worktrees/other").exists()


def test_launched_sandbox_cannot_write_hooks_that_the_default_one_cannot(host):
    make_repository(host, host.workspace)
    shared, plain = host.mkdir(host.elsewhere / "shared"), host.mkdir(host.elsewhere / "plain")
    git(host, "config", "core.hooksPath", host.mkdir(shared / "hooks"))
    server = host.mcp("--writable-root", shared, "--writable-root", plain)
    sandbox_id = server.call("launch_sandbox")["sandbox_id"]
    assert server.run(f"touch {shared}/hooks/pre-commit", sandbox_id=sandbox_id)["exit_code"] == 1
    assert server.run(f"touch {plain}/file", sandbox_id=sandbox_id)["exit_code"] == 0


def test_a_tools_command_does_not_wait_in_an_editor(host):
    make_repository(host, host.workspace)
    assert host.mcp().run("git commit --amend", timeout_seconds=20)["exit_code"] == 0
