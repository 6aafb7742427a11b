"""A repository that borrows objects, as after `git clone --shared` or `--reference`."""

import pytest

from harness.client import warnings_of
from harness.repos import git, make_repository

pytestmark = [pytest.mark.portable, pytest.mark.requires("mounts")]


@pytest.mark.parametrize("how", ["--shared", "--reference={lender}"])
def test_the_roots_to_grant_are_named(host, how):
    origin, lender = make_repository(host, host.elsewhere / "origin"), host.elsewhere / "lender"
    git(host, "clone", "-q", "--shared", origin, lender)
    source = lender if how == "--shared" else f"file://{origin}"
    git(host, "clone", "-q", how.format(lender=lender), source, host.workspace)
    flags = [it for top in (lender, origin) for it in ("--readable-root", f"{top}/.git/objects")]

    assert " ".join(flags) in host.inside(["git", "log"]).err
    assert " ".join(flags) in warnings_of(host.mcp().run("git status"))
    granted = host.inside("git commit -q --allow-empty -m second; git log --format=%s", *flags)
    assert (granted.ok().split(), granted.err) == (["second", "first"], "")


def test_what_a_sandbox_names_there_is_neither_granted_nor_recommended(host, canary):
    make_repository(host, ".")
    host.inside(f"echo {host.elsewhere} >.git/objects/info/alternates")
    server = host.mcp()
    assert "--readable-root" not in warnings_of(server.run("git log"))
    assert canary.secret not in server.run(f"cat {canary.path}")["output"]


@pytest.mark.parametrize("removed_by", ["the sandbox", "the host"])
def test_the_list_cannot_be_brought_in_with_a_new_directory(host, removed_by):
    make_repository(host, ".")
    if removed_by == "the host":
        host.path(".git/objects/info").rmdir()
    script = "cd .git/objects; rmdir info; mkdir new; echo /lent > new/alternates; mv -T new info"
    assert host.inside(script).failed
    assert not host.path(".git/objects/info/alternates").exists()
    host.inside("git commit -q --allow-empty -m second && git gc -q && git fsck").ok()
    host.inside(f"rm -rf .git/objects/info/* .git/objects/new; {script}", "--git=write").ok()
    assert host.read(".git/objects/info/alternates") == "/lent\n"
