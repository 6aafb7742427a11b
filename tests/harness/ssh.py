"""A real ssh agent and a real sshd, for a test's user."""

import shlex

from harness.host import as_argv, require
from harness.lab import PUBLIC

SERVER = "git.example.test"


class Ssh:
    """The user's `~/.ssh`, and an agent that `SSH_AUTH_SOCK` names."""

    def __init__(self, host):
        require("bwrap", "ssh-agent")
        self.host = host
        self.directory = host.mkdir(host.home / ".ssh", mode=0o700)
        self._passwd = host.write(host.root / "passwd", f"git:x:1000:1000::{host.home}:/bin/sh\n")
        socket = host.root / "run/agent"
        agent = host.spawn(["ssh-agent", "-D", "-a", socket])
        assert agent.stdout.readline()
        host.env["SSH_AUTH_SOCK"] = str(socket)

    def with_account(self, command):
        """OpenSSH's programs refuse a uid that has no name, as the test's user may not."""
        mounts = ["--dev-bind", "/", "/", "--ro-bind", self._passwd, "/etc/passwd"]
        return ["bwrap", "--unshare-user", "--uid", "1000", *mounts, *as_argv(command)]

    def outside(self, command, **options):
        return self.host.outside(self.with_account(command), **options)

    def key(self, name, *, add=True):
        """Makes a pair of files in `~/.ssh`, and returns the private one."""
        path = self.directory / name
        self.outside(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path]).ok()
        if add:
            self.outside(["ssh-add", path]).ok()
        return path

    def serve(self, lab, *authorized, names=(SERVER,), port=22):
        """Starts a server that knows these keys, and that the user knows. Its one user is `git`."""
        require("sshd")
        key = self.key(f"server-{port}", add=False)
        keys = self.host.write(self.host.root / f"keys-{port}", "".join(map(public, authorized)))
        options = [f"HostKey={key}", f"AuthorizedKeysFile={keys}", "StrictModes=no"]
        options += ["AuthenticationMethods=publickey"]
        sshd = shlex.join(["/usr/sbin/sshd", "-i", "-f/dev/null", *(f"-o{it}" for it in options)])

        def handle(connection):
            self.host.spawn(self.with_account(sshd), stdin=connection, stdout=connection).wait()

        lab.dns.records |= dict.fromkeys(names, PUBLIC)
        lab.serve(handle, PUBLIC, port)
        known = self.directory / "known_hosts"
        lines = [f"{name if port == 22 else f'[{name}]:{port}'} {public(key)}" for name in names]
        self.host.write(known, (known.read_text() if known.exists() else "") + "".join(lines))


def public(key):
    return key.with_name(f"{key.name}.pub").read_text()
