"""What a release has stored opens whole in this build.

released/ has an archive for each version of the formats, and none is ever rewritten. To add one:

    WRITE_RELEASED=format-2 scripts/test -k released
"""

import os
import re
from pathlib import Path

import pytest

from harness.host import as_argv
from harness.sandboxes import Launched
from harness.trees import tree_of

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("unshare")]
RELEASED = Path(__file__).with_name("released")
CONFIG = """
max-processes = 300
readable-root = ["../../../shared"]

[templates.wide]
allow_host = ["api.example.com", "*.example.org:8443", "localhost:5432"]
writable-root = "/mnt/out"
env = { MODE = "test" }
git = "read-only"
no-toolchains = true
lifetime = "10m"
"""
# In format 1, each had a home of its own.
COMMANDS = {
    "plain": ["run"],
    "wide": ["run", "--template", "wide"],
    "open": ["run", "--network", "--git", "write"],
    "read-only": ["run", "--sandbox-mode", "read-only"],
}
# As a wrapped server, this answers with what it finds in its home, and then leaves a mark there.
SERVER = """read -r _; printf '{"jsonrpc":"2.0","id":1,"result":{"found":"%s"}}\\n' "$(cat ~/mark)"
echo wrapped > ~/mark"""
LARGE = bytes(2 << 20) + b"end"


class Machine:
    """Stored names depend on real paths and on their owner, so here those are always the same."""

    def __init__(self, host):
        self.host, self.root = host, host.mkdir(host.elsewhere / "mnt")
        self.project = host.mkdir(self.root / "project")
        host.mkdir(self.root / "out")
        host.write(self.root / "shared/note", "granted")
        host.env = {name: value for name, value in host.env.items() if "XDG_" not in name}

    def argv(self, *arguments):
        enter = 'mount --bind "$0" /mnt && cd /mnt/project && HOME=/mnt/home exec "$@"'
        return as_argv(
            ["unshare", "-rm", "sh", "-c", enter, self.root, self.host.binary, *arguments]
        )

    def tideyard(self, *arguments, **options):
        return self.host.outside(self.argv(*arguments), **options).ok()

    def in_volume(self, command):
        server = self.host.connect(self.argv("mcp", "--volume", "models"))
        output = Launched(server, volumes={"/v": "models"}).output(command)
        server.close()
        return output

    def wrapped(self):
        request = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n'
        return self.tideyard("wrap", "--", "sh", "-c", SERVER, input=request)


def store(machine, archive):
    host, project = machine.host, machine.project
    host.write(machine.root / "home/.config/tideyard/config.toml", CONFIG)
    host.write(project / "directory/small", "one", mode=0o755).parent.chmod(0o750)
    host.write(project / "large", LARGE)
    host.symlink(project / "link", "directory/small")
    host.outside(["mkfifo", project / "pipe"]).ok()
    machine.tideyard("checkpoint", "first")
    (project / "directory/small").write_text("two")
    machine.tideyard("checkpoint", "second")
    for name, command in COMMANDS.items():
        machine.tideyard(*command, "--", "sh", "-c", f"echo {name} > ~/mark")
    machine.in_volume("echo kept > /v/mark")
    machine.wrapped()
    members = ["home/.config", "home/.local"]
    packed = host.outside(["tar", "-cz", "--owner=0", "--group=0", "-C", machine.root, *members])
    packed.ok()
    with archive.open("xb") as file:
        file.write(packed.stdout)


def order_homes(machine, order):
    """The archive's times are whole seconds, so the order of use is given again."""
    for mark in machine.root.glob("home/.local/share/tideyard/homes/project-*/files/mark"):
        used = 1e9 + order.index(mark.read_text().strip())
        for path in mark.parents[:2]:
            os.utime(path, (used, used))


def check_homes(machine):
    """The last that a writable run used is the workspace's now, and the others have names."""
    order_homes(machine, list(COMMANDS))
    read = ["--", "sh", "-c", "cat ~/mark"]
    first = machine.host.outside(machine.argv("run", *read))
    assert (first.ok(), "the one that it used last" in first.err) == ("open", True)
    others = re.findall(r"project-\w{24}", first.err)
    assert [machine.tideyard("run", "--home", it, *read) for it in others] == ["wide", "plain"]
    for home, command in COMMANDS.items():
        result = machine.host.outside(machine.argv(*command, *read))
        assert (result.ok(), result.err) == (home if home == "read-only" else "open", "")


def names():
    new = os.environ.get("WRITE_RELEASED")
    return [new] if new else sorted(it.name.split(".")[0] for it in RELEASED.glob("*.tar.gz"))


@pytest.mark.parametrize("name", names())
def test_checkpoints_homes_volumes_and_config_of_a_release_still_open(host, name):
    archive = RELEASED / f"{name}.tar.gz"
    if os.environ.get("WRITE_RELEASED"):
        store(Machine(host), archive)
        host.outside(["rm", "-r", host.elsewhere / "mnt"]).ok()
    machine = Machine(host)
    host.outside(["tar", "-xzp", "-C", machine.root], input=archive.read_bytes()).ok()

    for checkpoint, small in (("first", b"one"), ("second", b"two")):
        machine.tideyard("restore", checkpoint)
        assert tree_of(machine.project) == {
            "": ("drwxr-xr-x", None),
            "directory": ("drwxr-x---", None),
            "directory/small": ("-rwxr-xr-x", small),
            "large": ("-rw-r--r--", LARGE),
            "link": ("lrwxrwxrwx", "directory/small"),
            "pipe": ("prw-r--r--", None),
        }
    check_homes(machine)
    assert '"found":"wrapped"' in machine.wrapped()
    assert machine.in_volume("cat /v/mark") == "kept"
    settings = "touch /mnt/out/made; echo $MODE $(cat /mnt/shared/note)"
    assert machine.tideyard(*COMMANDS["wide"], "--", "sh", "-c", settings) == "test granted"
    assert (machine.root / "out/made").exists()


class TestEarlierHomes:
    READ = ("--", "sh", "-c", "cat ~/mark")

    @pytest.fixture
    def machine(self, host):
        machine, archive = Machine(host), RELEASED / "format-1.tar.gz"
        host.outside(["tar", "-xzp", "-C", machine.root], input=archive.read_bytes()).ok()
        order_homes(machine, ["plain", "open", "wide", "read-only"])
        return machine

    def test_starts_at_once_adopt_one_and_admit_to_a_newer(self, host, machine):
        starts = [host.spawn(machine.argv("run", *self.READ)) for _ in range(4)]
        outputs, errors = zip(*(it.communicate() for it in starts), strict=True)
        assert outputs == (b"open\n",) * 4
        (news,) = (it.decode() for it in errors if it)
        assert ("a newer one" in news, "that it used last" in news) == (True, False)
        newer = re.findall(r"project-\w{24}", news)[0]
        assert machine.tideyard("run", "--home", newer, *self.READ) == "wide"

    @pytest.mark.needs("strace")
    def test_a_kill_between_the_renames_loses_nothing(self, host, machine):
        homes = machine.root / "home/.local/share/tideyard/homes"
        marks = homes.glob("project-*/files/mark")
        earlier = {it.read_text().strip(): it.parents[1] for it in marks}
        # Learn the workspace's name for its home, and put an older home in the way.
        machine.tideyard("run", "--", "true")
        (own,) = set(homes.glob("project-*")) - set(earlier.values())
        (own / "mount-points").unlink()
        own.rename(earlier["open"])
        earlier["plain"].rename(own)
        order_homes(machine, ["plain", "open", "wide", "read-only"])
        inject = "inject=?rename,?renameat,renameat2:signal=KILL:when=2"
        host.outside(["strace", "-o/dev/null", "-e", inject, *machine.argv("run", "--", "true")])
        assert (own.exists(), earlier["open"].exists()) == (False, True)
        result = host.outside(machine.argv("run", *self.READ))
        assert result.ok() == "open"
        assert machine.tideyard("run", "--home", result.err.split()[-1], *self.READ) == "plain"


def test_a_sparse_file_that_a_release_hashed_zero_by_zero_is_the_same_file(host):
    """The archive has one checkpoint, made by 0.1.0, of 20 MiB of zeros and then `end`."""
    machine, archive = Machine(host), RELEASED / "sparse-checkpoint.tgz"
    host.outside(["tar", "-xzp", "-C", machine.root], input=archive.read_bytes()).ok()
    machine.tideyard("restore")
    assert (machine.project / "image").read_bytes() == bytes(20 << 20) + b"end"
    assert machine.tideyard("diff") == "0 changes since checkpoint-1"
