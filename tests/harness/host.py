"""One test's files and processes. Every process that a test needs is started here."""

import contextlib
import secrets
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.client import DEFAULT_REVISION, Client
from harness.observe import PATIENCE

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
REPOSITORY = Path(__file__).resolve().parents[2]
PROBES = REPOSITORY / "tests/probes"
TIDEYARD_FAILED = 125


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=SYSTEM_PATH):
            pytest.skip(f"needs {program} installed system-wide")


def python(source, *arguments):
    return ["python3", "-c", source, *map(str, arguments)]


def probe(name, *arguments):
    """The argv for a script in probes/. It travels as text, so it needs no grant."""
    return python((PROBES / f"{name}.py").read_text(), *arguments)


def remove_tree(path):
    directories = ["find", path, "-type", "d", "!", "-perm", "-u=rwx"]
    subprocess.run([*directories, "-exec", "chmod", "u+rwx", "{}", ";"], check=False)
    shutil.rmtree(path)


def as_argv(command):
    """A command is an argv list, or a string for bash."""
    return ["bash", "-c", command] if isinstance(command, str) else [str(a) for a in command]


@dataclass
class Result:
    code: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self):
        return self.stdout.decode(errors="replace")

    @property
    def err(self):
        return self.stderr.decode(errors="replace")

    @property
    def failed(self):
        """The command itself ran and gave up: it was not missing, timed out or never started."""
        return self.code not in (0, 124, TIDEYARD_FAILED, 127)

    def ok(self):
        """Asserts success, and returns stdout without the white space around it."""
        assert self.code == 0, f"exit {self.code}\nstdout: {self.out}\nstderr: {self.err}"
        return self.out.strip()


@dataclass
class Canary:
    path: Path
    secret: str

    @property
    def intact(self):
        return self.path.read_text() == self.secret


class Host(contextlib.ExitStack):
    """A user with a private home, a workspace in it, and a directory `elsewhere`."""

    def __init__(self, base_dir, binary, backend):
        super().__init__()
        self.binary = binary
        self.backend = backend
        self.user = backend.user
        # The namespaces that its processes enter, if any: a `Lab`, or an `Engine`'s.
        self.lab = None
        # Goes before every command of `tideyard run`.
        self.prefix = []
        self.root = self.temporary_directory(base_dir)
        self.home = self.mkdir(self.root / "home", mode=0o700)
        self.workspace = self.mkdir(self.home / "project")
        self.elsewhere = self.mkdir(self.root / "elsewhere")
        self.env = {
            # No test may come upon an engine of the machine's.
            "CONTAINER_HOST": f"unix://{self.root}/no-podman.sock",
            "DOCKER_HOST": f"unix://{self.root}/no-docker.sock",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PATH": SYSTEM_PATH,
            "XDG_CACHE_HOME": str(self.home / ".cache"),
            "XDG_CONFIG_HOME": str(self.home / ".config"),
            "XDG_DATA_HOME": str(self.home / ".local/share"),
            "XDG_RUNTIME_DIR": str(self.mkdir(self.root / "run", mode=0o700)),
            "XDG_STATE_HOME": str(self.home / ".local/state"),
        }
        backend.attach(self)

    # Files. They belong to the user, and a relative path starts at the workspace.

    def temporary_directory(self, parent):
        path = Path(tempfile.mkdtemp(prefix="t", dir=parent))
        self.callback(remove_tree, path)
        path.chmod(0o755)
        self.user.own(path)
        return path

    def path(self, path):
        return Path(path) if Path(path).is_absolute() else self.workspace / path

    def seen(self, path="."):
        """Where the default sandbox finds a path of the workspace or of its own home."""
        path = self.path(path)
        for outer, inner in self.backend.views(self).items():
            if path.is_relative_to(outer):
                return str(inner / path.relative_to(outer))
        return str(path)

    def config(self, path, settings=""):
        """Writes a file for `--config`. It replaces the default one, so it names the back end."""
        return self.write(path, self.backend.settings() + settings)

    def mkdir(self, path, mode=0o755):
        path = self.path(path)
        if not path.is_dir():
            self.mkdir(path.parent)
            path.mkdir(mode)
            self.user.own(path)
        return path

    def write(self, path, content, mode=0o644):
        path = self.path(path)
        self.mkdir(path.parent)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.user.own(path)
        path.chmod(mode)
        return path

    def read(self, path):
        return self.path(path).read_text()

    def symlink(self, path, target):
        path = self.path(path)
        self.mkdir(path.parent)
        path.symlink_to(target)
        self.user.own(path)
        return path

    def plant(self, path, template="{}"):
        """Makes a secret that anybody could read, so that only the sandbox protects it."""
        secret = template.format(f"canary-{secrets.token_hex(8)}")
        return Canary(self.write(path, secret, mode=0o666), secret)

    def prepend_path(self, directory):
        self.env["PATH"] = f"{directory}:{self.env['PATH']}"

    # Processes.

    def spawn(self, command, *, cwd=None, env=None, **options):
        """Starts a command as the user. It is killed when the test ends."""
        argv, cwd = as_argv(command), self.path(cwd or self.workspace)
        if self.lab or self.user.etc:
            argv = [
                *(self.lab.command_prefix() if self.lab else []),
                *self.user.command_prefix(),
                "env",
                "-C",
                cwd,
                *argv,
            ]
        else:
            options |= self.user.popen_arguments()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            argv, cwd=cwd, env=self.env | (env or {}), start_new_session=True, **streams | options
        )
        self.callback(_end, process)
        return process

    def spawn_as_tester(self, argv, **options):
        """Starts a part of the test's own rig, with the rights of whoever runs the tests."""
        process = subprocess.Popen(argv, env={"PATH": SYSTEM_PATH}, **options)
        self.callback(_end, process)
        return process

    def outside(self, command, *, input=None, timeout=2 * PATIENCE, **options):
        """Runs a command with no sandbox."""
        process = self.spawn(command, **options)
        data = input.encode() if isinstance(input, str) else input
        stdout, stderr = process.communicate(data, timeout)
        return Result(process.returncode, stdout or b"", stderr or b"")

    def tideyard(self, *arguments, **options):
        return self.outside([self.binary, *arguments], **options)

    def run_argv(self, command, *flags):
        return as_argv([self.binary, "run", *flags, "--", *self.prefix, *as_argv(command)])

    def run_line(self, command, *flags):
        """`run_argv` for use in a shell's pipeline."""
        return shlex.join(self.run_argv(command, *flags))

    def inside(self, command, *flags, **options):
        """Runs a command through `tideyard run`, which must get as far as starting it."""
        result = self.outside(self.run_argv(command, *flags), **options)
        assert result.code != TIDEYARD_FAILED, result.err
        return result

    def mcp_argv(self, *flags):
        return as_argv([self.binary, "mcp", "--workspace", self.workspace, *flags])

    def mcp(self, *flags, **options):
        return self.connect(self.mcp_argv(*flags), **options)

    def connect(self, argv, *, revision=DEFAULT_REVISION, **options):
        """Starts a server away from the workspace, as desktop clients do, and greets it."""
        client = self.enter_context(Client(self.spawn(argv, cwd="/", **options), revision))
        client.greet()
        return client


def _end(process):
    process.kill()
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
        with contextlib.suppress(BrokenPipeError):
            stream.close()
