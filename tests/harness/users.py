"""The two kinds of user that start Tideyard: root, and anybody else."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

# Has no account and owns no files, so nothing on the machine needs setting up. scripts/engine knows
# this number too.
SPARE_ID = 60123
SUBORDINATE_IDS = 600000


@dataclass(frozen=True)
class User:
    uid: int
    gid: int
    groups: tuple = ()
    # A directory whose files replace their namesakes in /etc, for this user's processes alone.
    etc: Path | None = None

    @property
    def is_current(self):
        return self.uid == os.geteuid()

    def popen_arguments(self):
        if self.is_current:
            return {}
        return {"user": self.uid, "group": self.gid, "extra_groups": self.groups}

    def command_prefix(self):
        """Becomes this user, for launchers that cannot take `popen_arguments`."""
        if self.is_current:
            return []
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", groups]
        script = 'for f in "$0"/*; do mount --bind "$f" "/etc/${f##*/}" || exit; done; exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, self.etc, *become] if self.etc else become

    def with_subordinate_ids(self, directory, count=65536):
        if os.geteuid() != 0:
            pytest.skip("needs root")
        directory.mkdir(parents=True)
        account = f"tess:x:{self.uid}:{self.gid}::/nonexistent:/bin/sh\n"
        (directory / "passwd").write_text(Path("/etc/passwd").read_text() + account)
        for name in ("subuid", "subgid"):
            (directory / name).write_text(f"tess:{SUBORDINATE_IDS}:{count}\n")
        return replace(self, etc=directory)

    def own(self, path):
        os.lchown(path, self.uid, self.gid)


def find_user(name):
    if os.geteuid() == 0:
        return User(0, 0) if name == "root" else User(SPARE_ID, SPARE_ID)
    if name == "root":
        pytest.skip("needs root")
    return User(os.geteuid(), os.getegid())


def limit_user_namespaces(count):
    """A command prefix. The limit is set in a new user namespace, so it binds nothing else."""
    script = f"""echo {count} > /proc/sys/user/max_user_namespaces &&
        exec setpriv --inh-caps=-all --ambient-caps=-all "$@" """
    return ["unshare", "--map-current-user", "--keep-caps", "sh", "-c", script, "sh"]
