"""The machines of Modal's stand-in: `tideyard run`, on a root with the directories of an image."""

import asyncio
import contextlib
import marshal
import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

from harness.host import PROBES, SYSTEM_PATH, remove_tree

# Where an image's layers are, and what its builds install from.
LAYERS, MIRROR = "/opt/image", "/opt/mirror"
# Where Modal mounts volumes. The path that was asked for is only a link to there.
VOLUMES = "/__modal/volumes"
# A real root is writable everywhere. This one is only here, in the home and in /tmp.
WRITABLE = ("/workspace", "/srv", "/opt/init")
# Of a program's output. A client that is further behind has a fault.
KEPT_BYTES = 16 << 20


def new_id(prefix, length=22):
    return f"{prefix}-{secrets.token_hex(length // 2)}"


class Output:
    """All that a pipe has given, to be read from any offset."""

    def __init__(self, descriptor):
        self.data, self.dropped, self.has_ended = bytearray(), 0, False
        self._grown = asyncio.Event()
        asyncio.get_running_loop().add_reader(descriptor, self._take, descriptor)

    def _take(self, descriptor):
        self.data += (piece := os.read(descriptor, 1 << 20))
        excess = max(len(self.data) - KEPT_BYTES, 0)
        del self.data[:excess]
        self.dropped += excess
        if not piece:
            self.has_ended = asyncio.get_running_loop().remove_reader(descriptor)
            os.close(descriptor)
        self._grown.set()

    async def read(self, offset):
        assert self.dropped <= offset <= self.dropped + len(self.data)
        while True:
            if piece := bytes(self.data[offset - self.dropped :][: 1 << 18]):
                offset += len(piece)
                yield piece
            elif self.has_ended:
                return
            else:
                self._grown.clear()
                await self._grown.wait()


class Program:
    def __init__(self, address, argv, env):
        (stdin, self._input), *outputs = (os.pipe() for _ in range(3))
        theirs = [stdin, *(writer for _, writer in outputs)]
        os.set_blocking(self._input, False)
        self.outputs = [Output(reader) for reader, _ in outputs]
        self._written, self._turn = 0, asyncio.Lock()
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.suppress(OSError):
            connection.connect(address)
            socket.send_fds(connection, [marshal.dumps((list(argv), env))], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.status = asyncio.create_task(self._wait(connection))

    async def _wait(self, connection):
        """Negative for a signal."""
        status = None
        with connection, contextlib.suppress(OSError):
            connection.setblocking(False)
            status = await asyncio.get_running_loop().sock_recv(connection, 16)
        async with self._turn:
            self._close()
        return int(status or -9)

    def _close(self):
        if self._input is not None:
            os.close(self._input)
        self._input = None

    async def write(self, offset, data, eof):
        """What was written before is passed over."""
        async with self._turn:
            assert offset <= self._written
            rest = memoryview(data)[self._written - offset :]
            while rest:
                if self._input is None:
                    raise BrokenPipeError
                try:
                    count = os.write(self._input, rest)
                    self._written, rest = self._written + count, rest[count:]
                except BlockingIOError:
                    await self._writable()
            if eof:
                self._close()

    async def _writable(self):
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_writer(self._input, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_writer(self._input)


class Machine:
    """`mounts` has directories of the host by their paths inside, and `flags` those of `run`."""

    def __init__(self, site, directory, mounts, flags, env, links=()):
        self.site, self.directory, self.flags, self.env = site, directory, flags, env
        self.links, self.process = dict(links), None
        own = {it: site.mkdir(directory / Path(it).name) for it in WRITABLE if it not in links}
        self.mounts = own | mounts

    def _root(self):
        argv = ["bwrap", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"]
        for path in map(Path, ("/usr", "/etc", "/sys", "/bin", "/sbin", "/lib", "/lib64")):
            if path.exists():
                argv += (
                    ["--symlink", path.readlink(), path]
                    if path.is_symlink()
                    else ["--ro-bind", path, path]
                )
        argv += ["--dir", "/__modal", "--dir", VOLUMES]
        for path, source in self.mounts.items():
            argv += ["--bind", source, path]
        for path, target in self.links.items():
            argv += ["--symlink", target, path]
        return [*argv, "--perms", "1777", "--tmpfs", "/tmp"]

    def _as_user(self, init):
        store = self.site.mkdir(self.directory / "store")
        root = [
            *self._root(),
            "--ro-bind",
            self.site.binary,
            "/tideyard",
            "--bind",
            store,
            "/store",
        ]
        # Not /workspace, or `run` would guard the files at its top, as Modal does not.
        root += ["--dir", "/home/user", "--chdir", "/srv"]
        # `run` shows a link that it is given, and follows none that a sandbox could change.
        links = [it for it in self.links if not any(map(Path(it).is_relative_to, self.mounts))]
        run = ["/tideyard", "run", "--fresh-home", "--no-toolchains", "--git=write", *self.flags]
        run += [
            "--max-processes=16384",
            *(f"--writable-root={it}" for it in [*self.mounts, *links]),
        ]
        return [*self.site.user.command_prefix(), *root, *run, "--", *init]

    def _as_root(self, init):
        """Commands start as root at Modal, which `tideyard run` never allows."""
        root = [*self._root(), "--unshare-net", "--unshare-pid", "--as-pid-1", "--proc", "/proc"]
        root += ["--cap-add", "ALL", "--tmpfs", "/usr/local/bin", "--dir", "/home", "--dir", "/opt"]
        for name in "passwd", "group":
            root += ["--bind", shutil.copy(f"/etc/{name}", self.directory), f"/etc/{name}"]
        for path in self.mounts.values():
            os.chown(path, 0, 0)
        return [*root, *init]

    async def boot(self, argv):
        """Returns the main program."""
        init = ["python3", "-ISc", (PROBES / "modal_init.py").read_text(), "/opt/init/socket"]
        command = self._as_root(init) if self.site.starts_as_root else self._as_user(init)
        stores = {"XDG_CACHE_HOME": "/store/cache", "XDG_DATA_HOME": "/store/data"}
        self.process = await asyncio.create_subprocess_exec(
            *self.site.command_prefix,
            *command,
            env={"PATH": SYSTEM_PATH, "HOME": "/home/user", **stores},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert await self.process.stdout.readline() == b"listening\n"
        return self.start(argv)

    def start(self, argv):
        return Program(str(self.directory / "init/socket"), argv, self.env)

    async def stop(self):
        self.process.stdin.close()
        await self.process.wait()
        await asyncio.to_thread(remove_tree, self.directory)
