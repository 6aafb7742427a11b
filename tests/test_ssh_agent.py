"""`--ssh-agent`, with OpenSSH's own agent, server and clients."""

import base64
import json

import pytest

from harness.host import TIDEYARD_FAILED, probe, python
from harness.repos import git, make_repository
from harness.ssh import SERVER, Ssh, public

AGENT = "--ssh-agent"
ALLOW = f"--allow-host={SERVER}:22"
COMMIT = "git commit -q --allow-empty -m second"


@pytest.fixture
def ssh(host):
    return Ssh(host)


def strings(*parts):
    return b"".join(len(part).to_bytes(4, "big") + part for part in parts)


def configure(host, **settings):
    for key, value in settings.items():
        git(host, "config", "--global", key.replace("_", "."), value)


@pytest.mark.portable(sampled=False)
@pytest.mark.as_root_too
def test_the_agent_lists_and_signs_and_does_nothing_else(host, ssh):
    key = base64.b64decode(public(ssh.key("id_ed25519")).split()[1])

    def sign(data):
        return b"\x0d" + strings(key, data) + bytes(4)

    commit = sign(b"SSHSIG" + strings(b"git", b"", b"sha512", bytes(64)))
    refused = [b"\x13", b"\x16" + strings(b"lock"), sign(b"any"), commit + b"!", b"", b"\xff"]
    messages = [it.hex() for it in (*refused, b"\x0b", commit)]
    replies = host.inside(probe("ssh_agent", *messages), AGENT).ok().split()
    assert replies[:-2] == ["05"] * len(refused)
    # Ed25519 signs the same bytes the same way.
    assert replies[-2:] == host.outside(probe("ssh_agent", *messages[-2:])).ok().split()
    assert [reply[:2] for reply in replies[-2:]] == ["0c", "0e"]


def test_git_clones_and_pushes_by_an_alias_and_no_key_enters(host, lab, ssh, gateway):
    # The server gives up after six keys, so the alias's own must be picked.
    keys = [ssh.key(f"key-{number}") for number in range(7)]
    ssh.serve(lab, keys[-1], port=2222)
    token = "token-in-the-config"
    host.write(ssh.directory / "config", f"Include conf.d/*\nHost *\n SetEnv T={token}\n")
    host.write(
        ssh.directory / "conf.d/work",
        f'Match exec "echo {token}"\n Port 1\n'
        f"Host work # {token}\n HostName={SERVER}\n Port 2222\n User git\n"
        f' IdentityFile "~/.ssh/key-6"\n IdentitiesOnly yes\n ProxyCommand echo {token}\n',
    )
    origin = host.elsewhere / "origin.git"
    git(host, "clone", "-q", "--bare", make_repository(host, host.elsewhere / "first"), origin)
    log = host.root / "audit.jsonl"
    flags = [AGENT, f"--allow-host={SERVER}:2222", f"--audit-log={log}", *gateway]
    host.inside(f"git clone -q work:{origin} c && cd c && {COMMIT} && git push -q", *flags).ok()
    assert git(host, "log", "-1", "--format=%s", cwd=origin) == "second"

    fingerprint = ssh.outside(["ssh-keygen", "-lf", keys[-1]]).ok().split()[1]
    records = [json.loads(line) for line in log.read_text().splitlines()]
    signed = [(it["purpose"], it["user"], it["key"]) for it in records if "purpose" in it]
    assert signed == [("login", "git", fingerprint)] * 2
    seen = host.inside("env; grep -rh '' ~/.ssh ~/.tideyard ~/.config", *flags).ok()
    assert SERVER in seen
    for secret in (token, "PRIVATE KEY", keys[-1].read_text().splitlines()[3]):
        assert secret not in seen


def test_a_key_for_one_server_opens_only_that_one(host, lab, ssh):
    key = ssh.key("id_ed25519", add=False)
    ssh.serve(lab, key)
    ssh.serve(lab, key, names=["other.example.test"], port=2222)
    ssh.outside(["ssh-add", "-h", SERVER, key]).ok()
    flags = [AGENT, ALLOW, "--allow-host=other.example.test:2222"]
    assert host.inside(f"ssh git@{SERVER} echo in", *flags).ok() == "in"
    refused = host.inside("ssh -p 2222 git@other.example.test echo in", *flags)
    assert "Permission denied (publickey)" in refused.err


def test_a_failed_login_names_the_remedy(host, lab, ssh):
    ssh.key("id_ed25519")
    ssh.serve(lab, ssh.key("absent", add=False))
    lab.dns.records["unknown.example.test"] = lab.dns.records[SERVER]
    without = host.mcp(ALLOW)
    server = host.mcp(AGENT, ALLOW, "--allow-host=unknown.example.test:22")
    for client, name, remedy in [
        (without, SERVER, "--ssh-agent"),
        (server, SERVER, "`ssh-add`"),
        (server, "unknown.example.test", "not among your known hosts"),
    ]:
        result = client.run(f"git ls-remote git@{name}:repository")
        assert result["exit_code"] == 128
        assert remedy in " ".join(result["warnings"])


@pytest.mark.parametrize("named_by", ["public", "private", "private alone", "literal"])
def test_commits_and_tags_are_signed_as_the_users_own(host, ssh, named_by):
    make_repository(host, host.workspace)
    ssh.key("id_ed25519")
    key = ssh.key("signing")
    signers = host.write(host.home / "signers", f"tess@example.test {public(key)}")
    setting = {"public": "~/.ssh/signing.pub", "literal": f"key::{public(key).strip()}"}
    if named_by == "private alone":
        (ssh.directory / "signing.pub").unlink()
    configure(
        host,
        gpg_format="ssh",
        gpg_ssh_allowedSignersFile=signers,
        user_signingKey=setting.get(named_by, key),
        commit_gpgSign="true",
        tag_gpgSign="true",
    )
    verify = "git verify-commit HEAD && git verify-tag v1"
    result = host.inside(f"{COMMIT} && git tag -m one v1 && {verify}", AGENT)
    assert (result.code, "warning" in result.err) == (0, False), result.err
    assert ssh.outside(verify).err.count('Good "git" signature for tess@example.test') == 2


def test_a_commit_that_cannot_be_signed_says_why(host, ssh):
    make_repository(host, host.workspace)
    configure(host, gpg_format="ssh", user_signingKey=ssh.key("k", add=False), commit_gpgSign="1")
    result = host.mcp(AGENT).run(COMMIT)
    assert result["exit_code"] == 128
    assert "`ssh-add`" in " ".join(result["warnings"]), result
    configure(host, gpg_format="openpgp")
    assert "not signed" in " ".join(host.mcp(AGENT).run(COMMIT)["warnings"])


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("ssh-add -D", "remove keys"),
        ("ssh-add own", "add a key"),
        ("ssh-keygen -Y sign -n file -f ~/.ssh/id_ed25519.pub own.pub", "sign other data"),
        ("ssh-keygen -U -s ~/.ssh/id_ed25519.pub -I lasting own.pub", "sign other data"),
    ],
)
def test_what_works_outside_is_refused_inside(host, ssh, command, refusal):
    ssh.key("id_ed25519")
    ssh.outside("ssh-keygen -q -t ed25519 -N '' -f own").ok()
    keys = ssh.outside("ssh-add -L").ok()
    result = host.inside(command, AGENT)
    assert result.failed
    assert refusal in result.err
    assert ssh.outside("ssh-add -L").ok() == keys
    ssh.outside(command).ok()


def test_messages_and_connections_are_bounded(host, ssh):
    script = r"""
import os, select, socket
def connect(message):
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(os.environ["SSH_AUTH_SOCK"])
    agent.sendall(message)
    return agent
LIST = b"\0\0\0\1\x0b"
assert connect(b"\xff" * 4).recv(1) == b""
held = [connect(LIST) for _ in range(33)]
assert all(agent.recv(99) for agent in held[:32])
for _ in range(20):
    held[0].sendall(LIST)
    assert held[0].recv(99)
assert not select.select(held[32:], [], [], 0)[0]
held[0].close()
assert held[32].recv(99)
"""
    result = host.inside(python(script), AGENT)
    result.ok()
    assert "more than 256 KiB" in result.err


def test_a_granted_ssh_directory_is_not_overwritten(host, ssh):
    config = host.write(ssh.directory / "config", "Host mine\n")
    host.inside("true", AGENT, f"--writable-root={ssh.directory}").ok()
    assert config.read_text() == "Host mine\n"


def test_an_agent_that_cannot_be_forwarded_is_refused(host, ssh):
    for flags, socket, reason in [
        ([], "", "SSH_AUTH_SOCK is not set"),
        ([], "/missing", "no agent at /missing"),
        ([f"--writable-root={host.root}/run"], None, "where a sandbox can write"),
        (["--isolation=landlock"], None, "cannot honour --ssh-agent"),
    ]:
        env = {} if socket is None else {"SSH_AUTH_SOCK": socket}
        result = host.outside(host.run_argv("true", AGENT, *flags), env=env)
        assert (result.code, reason in result.err) == (TIDEYARD_FAILED, True), result.err
