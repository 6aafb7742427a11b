"""The user's global settings that decide what a commit holds apply inside."""

import pytest

from harness.client import warnings_of
from harness.repos import git, make_repository

pytestmark = [pytest.mark.portable(in_turn=True), pytest.mark.requires("mounts")]
COMMIT = "echo lower > new.txt && git add -A && git commit -qm second"


@pytest.fixture(autouse=True)
def repository(host):
    return make_repository(host, host.workspace)


def set_globally(host, key, value):
    git(host, "config", "--global", key, value)


@pytest.mark.needs("git-lfs")
class TestLfs:
    ADD = "head -c 300000 /dev/urandom > new.bin && git add -A && git commit -qm second"

    @pytest.fixture(autouse=True)
    def lfs(self, host, repository):
        git(host, "lfs", "install", "--skip-repo")
        host.write(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n")

    @pytest.mark.requires("host_programs")
    @pytest.mark.as_root_too
    def test_a_pointer_is_committed(self, host):
        nested = "git init -q n && cd n && git lfs install && git lfs track '*.iso'"
        result = host.inside(f"git lfs install --local && {self.ADD} && {nested}")
        assert (result.code, result.err) == (0, "")
        assert "size 300000" in git(host, "cat-file", "blob", "HEAD:new.bin")
        assert "git lfs pre-push" in host.read(".git/hooks/pre-push")
        host.outside("rm new.bin && git restore new.bin && git lfs fsck").ok()
        assert host.path("new.bin").stat().st_size == 300000

    @pytest.mark.requires("container")
    def test_an_image_without_the_program_commits_nothing(self, host):
        assert host.inside(self.ADD).failed
        assert git(host, "log", "--format=%s") == "first"


def test_preferences_and_plain_aliases_come_along_and_tokens_do_not(host):
    carried = {
        "alias.last": "log -1 --format=%s",
        "push.autosetupremote": "true",
        "pull.ff": "only",
    }
    private = {
        "alias.shell": "!curl -H 'Token: canary'",
        "alias.option": "-c http.extraHeader=canary fetch",
        "alias.url": "push https://me:canary@example.test/x",
        "lfs.url": "https://me:canary@example.test/lfs",
        "diff.external": "differ --key canary",
    }
    for key, value in (carried | private).items():
        set_globally(host, key, value)
    subject, *settings = host.inside("git last && git config --list").ok().splitlines()
    assert subject == "first"
    assert {f"{key}={value}" for key, value in carried.items()} <= set(settings)
    assert "canary" not in str(settings)


@pytest.mark.parametrize("named", [False, True])
def test_a_filter_of_the_global_attributes(host, named):
    attributes = host.home / ("attributes" if named else ".config/git/attributes")
    host.write(attributes, "new.txt filter=upper\n")
    if named:
        set_globally(host, "core.attributesFile", "~/attributes")
    set_globally(host, "filter.upper.clean", "tr a-z A-Z")
    host.inside(f"{COMMIT} && rm new.txt && git restore new.txt").ok()
    assert git(host, "show", "HEAD:new.txt") == "LOWER"
    attributes.unlink()
    host.inside(COMMIT).ok()
    assert git(host, "show", "HEAD:new.txt") == "lower"


@pytest.mark.requires("host_programs")
def test_a_filters_program_comes_along_and_its_key_does_not(host):
    host.write(host.home / "bin/upper", "#!/bin/sh\ntr a-z A-Z\n", mode=0o755)
    key = host.plant(host.home / "bin/key")
    host.prepend_path(host.home / "bin")
    host.write(".gitattributes", "new.txt filter=upper\n")
    set_globally(host, "filter.upper.clean", f"upper {key.path}")
    host.inside(f"{COMMIT} && test ! -e {key.path}").ok()
    assert git(host, "show", "HEAD:new.txt") == "LOWER"


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_a_filter_that_cannot_run_stops_the_commit(host, scope):
    host.write(".gitattributes", "new.txt filter=scrub\n")
    git(host, "config", scope, "filter.scrub.clean", "no-such-program")
    assert host.inside(COMMIT).failed
    assert git(host, "log", "--format=%s") == "first"


@pytest.mark.parametrize("directory", [".githooks", "dotfiles"])
@pytest.mark.as_root_too
def test_global_hooks_run_inside(host, canary, directory):
    script = f"#!/bin/sh\necho ran > hook.log; cat {canary.path} >> hook.log; touch $0; exit 1\n"
    target = host.write(host.home / "scripts/check", script, mode=0o755)
    host.symlink(host.home / directory / "pre-commit", target)
    host.write(host.home / directory / "post-commit", "#!/bin/sh\n", mode=0o755)
    neighbour = host.plant(host.home / "dotfiles/token")
    set_globally(host, "core.hooksPath", f"~/{directory}")
    before = target.stat().st_mtime_ns
    assert host.inside(f"cat {neighbour.path} || {{ {COMMIT}; }}").failed
    assert (host.read("hook.log"), target.stat().st_mtime_ns) == ("ran\n", before)


def test_that_commits_are_not_signed_is_said_once(host):
    set_globally(host, "commit.gpgSign", "true")
    server = host.mcp()
    assert warnings_of(server.run("git switch -qc topic")) == ""
    assert "not signed" in warnings_of(server.run(COMMIT))
    result = server.run("git commit -q --allow-empty -m third")
    assert (result["exit_code"], warnings_of(result)) == (0, "")
