"""Parks a copy of the interpreter for a checkpoint. kernel.py runs this between two cells.

The copy is a fork that sleeps. Each SIGUSR1 has it fork again, and that fork goes on serving cells
where this one left off. The parked copy reports its exit, since the guest follows only the first
interpreter's. SIGUSR2 has it give up its memory.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import fcntl
import gc
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REOPENING_DROPS = os.O_CREAT | os.O_EXCL | os.O_TRUNC
# What is left of a copy that gives way while its fork serves. It frames a reply as link.py does.
REPORT_EXIT = """
import os, sys
child, *descriptors = map(int, sys.argv[1:])
fields = [b"exited", b"%d" % child, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
body = b"".join(len(it).to_bytes(4, "little") + it for it in fields)
header = bytes.fromhex(os.environ["MARKER"]) + b"\\3" + len(body).to_bytes(2, "little")
for descriptor in descriptors:
    os.set_blocking(descriptor, True)
    os.write(descriptor, header + body)
"""


def put_null(descriptor: int) -> None:
    """Keeps the number taken, so that its owner never comes upon another's file."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, os.get_inheritable(descriptor))
    os.close(null)


class Descriptors:
    """What cells have open. A parked copy must hold none of it: a port would stay bound, a lock
    held, and a child's input open."""

    def __init__(self, kernel: Any) -> None:
        link = kernel.link
        ours = {os.fstat(it)[1:3] for it in (link.requests.fileno(), link.stdout, link.stderr)}
        wakers = [getattr(kernel.loop, name, None) for name in ("_ssock", "_csock")]
        unmissed = {it.fileno() for it in wakers if it}
        self.files: list[tuple[int, str, int, int]] = []
        self.others: list[int] = []
        self.connections = 0
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            try:
                status, path = os.fstat(descriptor), f"/proc/self/fd/{descriptor}"
                if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                    # One that has no name any more can be reached only through the descriptor.
                    path = os.readlink(path) if status.st_nlink else path
                    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~REOPENING_DROPS
                    flags &= ~(os.O_TMPFILE | os.O_NOFOLLOW)
                    self.files.append((descriptor, path, flags, os.lseek(descriptor, 0, 1)))
                elif stat.S_ISCHR(status.st_mode) and not os.isatty(descriptor):
                    continue
                elif status[1:3] not in ours:
                    self.others.append(descriptor)
                    is_stream = stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)
                    self.connections += is_stream and descriptor not in unmissed
            except OSError:
                continue

    def let_go(self) -> None:
        named = [it[0] for it in self.files if it[1] != f"/proc/self/fd/{it[0]}"]
        for descriptor in named + self.others:
            put_null(descriptor)

    def reopen(self) -> list[str]:
        """By their names, so they are the restored files. Returns those that are not there."""
        missing = []
        for descriptor, path, flags, offset in self.files:
            try:
                opened = os.open(path, flags | os.O_NONBLOCK)
                os.lseek(opened, offset, 0)
                os.dup2(opened, descriptor, os.get_inheritable(descriptor))
                os.close(opened)
            except OSError:
                missing.append(path)
        return missing


def renew_thread_pools() -> None:
    """A pool would wait for ever on the threads that it had."""
    kind = getattr(sys.modules.get("concurrent.futures.thread"), "ThreadPoolExecutor", None)
    if kind is None:
        return
    for pool in gc.get_objects():
        if issubclass(type(pool), kind) and hasattr(pool, "_work_queue"):
            pool._threads = set()
            pool._work_queue = type(pool._work_queue)()
            pool._idle_semaphore = sys.modules["threading"].Semaphore(0)


class Copy:
    def __init__(self, kernel: Any, tag: bytes) -> None:
        self.kernel, self.link, self.tag = kernel, kernel.link, tag
        self.descriptors = Descriptors(kernel)
        self.threads = _thread._count()
        self.directory = os.readlink("/proc/self/cwd")
        self.collects = gc.isenabled()
        # A fork seeds it anew.
        self.random: Any = getattr(sys.modules.get("random"), "_inst", None)
        self.random_state = self.random and self.random.getstate()

    def tell(self, *fields: str | bytes) -> None:
        """On both streams, so that the host knows when it has heard all that came before."""
        self.link.pid, self.link.lock = os.getpid(), _thread.allocate_lock()
        for descriptor in (self.link.stderr, self.link.stdout):
            self.link.send(*fields, descriptor=descriptor)

    def park(self) -> None:
        """Returns at once here, and later in each interpreter that is revived."""
        # Through a second fork, so that a cell that waits for its children does not find it.
        if middle := os.fork():
            try:
                os.waitpid(middle, 0)
            except ChildProcessError:
                return
            return
        try:
            gc.disable()
            mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            os.setsid()
            if os.fork():
                os._exit(0)
            self.descriptors.let_go()
            on_child = _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
            counts = (os.getpid(), self.threads, self.descriptors.connections)
            self.tell("parked", self.tag, *map(str, counts))
            self.sleep()
            if on_child is not None:
                _signal.signal(_signal.SIGCHLD, on_child)
            self.revive()
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        except BaseException as error:
            self.tell("failed", self.tag, str(error))
            os._exit(1)

    def sleep(self) -> None:
        children: set[int] = set()
        while True:
            number = _signal.sigwait([_signal.SIGUSR1, _signal.SIGUSR2, _signal.SIGCHLD])
            for child in list(children):
                ended, status = os.waitpid(child, os.WNOHANG)
                if ended:
                    children.remove(child)
                    self.tell("exited", str(child), str(os.waitstatus_to_exitcode(status)))
            if number == _signal.SIGUSR2:
                self.give_way(children)
            if number == _signal.SIGUSR1:
                try:
                    child = os.fork()
                except OSError as error:
                    self.tell("failed", self.tag, str(error))
                    continue
                if not child:
                    return
                children.add(child)

    def give_way(self, children: set[int]) -> None:
        """At most one fork serves. If this fails, the copy stays, and its memory counts again."""
        if not children:
            os._exit(0)
        descriptors = (self.link.stderr, self.link.stdout)
        arguments = map(str, (max(children), *descriptors))
        try:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
            command = [sys.executable, "-ISc", REPORT_EXIT, *arguments]
            os.execve(sys.executable, command, {**os.environ, "MARKER": self.link.marker.hex()})
        except OSError:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)

    def revive(self) -> None:
        os.setsid()
        # The interpreter that was killed may have left a request half read.
        while (line := self.link.requests.readline()) != self.link.marker + self.tag + b"\n":
            if not line:
                os._exit(1)
        missing = self.descriptors.reopen()
        try:
            os.chdir(self.directory)
        except OSError:
            missing.append(self.directory)
        if self.random:
            self.random.setstate(self.random_state)
        if self.threads:
            renew_thread_pools()
        # The loop's descriptors are gone. It is kept, since closing it would complain of that.
        self.kernel.dead_loops = [*getattr(self.kernel, "dead_loops", []), self.kernel.loop]
        self.kernel.loop = None
        if self.collects:
            gc.enable()
        self.tell("revived", self.tag, str(os.getpid()), *map(os.fsencode, missing[:10]))


def main(kernel: Any, tag: bytes) -> None:
    try:
        Copy(kernel, tag).park()
    except Exception as error:
        for descriptor in (kernel.link.stderr, kernel.link.stdout):
            kernel.link.send("failed", tag, str(error), descriptor=descriptor)
