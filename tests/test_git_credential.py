"""`--git-credential`, with real git on both sides."""

import base64
import secrets

import pytest

from harness.git_server import GitServer
from harness.host import TIDEYARD_FAILED
from harness.repos import git, make_repository

HOST = "git.example.test"
LOGIN = f"--git-credential={HOST}"
URL = f"https://{HOST}/origin.git"
PASSWORD = f"password-{secrets.token_hex(8)}"
PUSH = "git commit -q --allow-empty -m second && git push -q"


def start_server(host, lab, port=443):
    """Starts a server, at which the user's helper has a login."""
    lab.trust_sites()
    first = make_repository(host, host.elsewhere / "first")
    git(host, "clone", "-q", "--bare", first, host.elsewhere / "origin.git")
    server = GitServer(lab, HOST, host.elsewhere, f"tess:{PASSWORD}", port)
    host.write(host.home / ".git-credentials", server.url.replace("//", f"//{server.login}@"))
    git(host, "config", "--global", "credential.helper", "store")
    return server


@pytest.fixture
def remote(host, lab):
    return start_server(host, lab)


def newest(host):
    return git(host, "log", "-1", "--format=%s", cwd=host.elsewhere / "origin.git")


def warnings(result):
    return " ".join(result["warnings"])


@pytest.mark.portable(sampled=False)
def test_git_clones_and_pushes_and_never_sees_the_login(host, lab):
    remote = start_server(host, lab, port=8443)
    log = host.root / "audit.jsonl"
    script = f"""export GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0
        git clone {remote.url}/origin.git /tmp/clone && cd /tmp/clone && {PUSH} &&
        echo url={remote.url} | git credential fill && env && grep -r '' ~/.config .git/config"""
    result = host.inside(script, f"{LOGIN}:8443", f"--audit-log={log}", "-vv")
    assert "password=tideyard_" in result.ok()
    assert "authorization: basic" in result.err.lower()
    assert newest(host) == "second"
    for form in (PASSWORD, base64.b64encode(remote.login.encode()).decode()):
        assert form not in result.out + result.err + log.read_text()


def test_a_rule_allows_the_fetch_and_refuses_the_push(host, remote):
    rules = [f"GET {HOST}/*/info/refs", f"POST {HOST}/*/git-upload-pack"]
    server = host.mcp(LOGIN, *(f"--allow-request={rule}" for rule in rules))
    assert server.run(f"git clone -q {URL} clone")["exit_code"] == 0
    result = server.run(f"cd clone && {PUSH}")
    assert result["exit_code"] != 0
    assert f"--allow-request 'POST {HOST}/origin.git/git-receive-pack'" in warnings(result)
    assert newest(host) == "first"
    host.inside("cd clone && git push -q", LOGIN).ok()
    assert newest(host) == "second"


@pytest.mark.needs("git-lfs")
def test_large_files_go_both_ways_and_an_ssh_remote_takes_https(host, remote):
    git(host, "lfs", "install", "--skip-repo")
    content = host.write("large.bin", secrets.token_hex(100_000)).read_bytes()
    script = f"""cd /tmp && git clone -q git@{HOST}:origin.git one && cd one &&
        git lfs track '*.bin' && cp {host.workspace}/large.bin . && git add -A &&
        git commit -qm large && GIT_TRACE=1 GIT_CURL_VERBOSE=1 git lfs push origin main &&
        git push -q && git clone -q {URL} ../two && cmp large.bin ../two/large.bin"""
    result = host.inside(script, LOGIN)
    result.ok()
    assert list(remote.large_files.values()) == [content]
    assert '"Authorization": "Basic' in result.err
    assert base64.b64encode(remote.login.encode()).decode() not in result.err


def test_the_helper_is_the_users_and_cannot_prompt(host, remote):
    make_repository(host, host.workspace)
    trap = host.write(host.root / "trap", f"#!/bin/sh\ntouch {host.root}/sprung\n", mode=0o755)
    git(host, "config", "credential.helper", trap)
    git(host, "config", "--global", "core.askPass", trap)
    host.write("bin/git", trap.read_text(), mode=0o755)
    env = {"GIT_DIR": str(host.workspace / ".git"), "GIT_ASKPASS": str(trap)}
    env["PATH"] = f"{host.workspace}/bin:{host.env['PATH']}"
    fetch = f"cd /tmp && PATH={host.env['PATH']} git ls-remote {URL}"
    host.inside(fetch, LOGIN, env=env).ok()
    (host.home / ".git-credentials").unlink()
    result = host.inside(fetch, LOGIN, env=env)
    assert result.failed
    assert "`git credential fill` has no login" in result.err
    assert not (host.root / "sprung").exists()


def test_a_missing_or_refused_login_names_the_remedy(host, remote):
    without = host.mcp(f"--allow-host={HOST}").run(f"git ls-remote {URL}")
    assert f"--git-credential {HOST}" in warnings(without)
    assert "--ssh-agent" in warnings(without)
    assert "--git-credential" in host.inside(f"git clone {URL}", f"--allow-host={HOST}").err
    stored = (host.home / ".git-credentials").read_text()
    remote.login = "tess:renewed"
    assert "has refused the login" in warnings(host.mcp(LOGIN).run(f"git ls-remote {URL}"))
    assert (host.home / ".git-credentials").read_text() == stored


@pytest.mark.parametrize(
    ("setting", "flag", "reason"),
    [
        ("[include]\npath = ~/project/shared", LOGIN, "a sandbox can write"),
        ("[credential]\nhelper = !sh ~/project/helper", LOGIN, "a sandbox can write"),
        ("", "--isolation=landlock", "cannot honour --git-credential"),
        ("", "--no-network", "contradicts"),
    ],
)
def test_a_login_that_would_not_be_safe_is_refused(host, setting, flag, reason):
    host.write(host.home / ".gitconfig", setting)
    result = host.outside(host.run_argv("true", LOGIN, flag))
    assert (result.code, reason in result.err) == (TIDEYARD_FAILED, True), result.err
