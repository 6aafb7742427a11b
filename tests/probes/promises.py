"""`DIRECTORY TIDEYARD FLAG...` tries each way out of a sandbox, and prints what came of it as JSON.

It sets up its own files, sockets and processes to aim at, and tries everything inside and outside.
It needs only the standard library, so it also runs in a container and in a virtual machine.
"""

import ctypes
import errno
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time

libc = ctypes.CDLL(None, use_errno=True)
IPC_CREAT, FS_IOC_GETFLAGS, FS_IOC_SETFLAGS = 0o1000, 0x80086601, 0x40086602


def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "failed")
    return result


def expect(condition):
    if not condition:
        raise OSError(errno.EINVAL, "unexpected")


def reach(family, kind, address):
    with socket.socket(family, kind) as client:
        client.connect(address)
        client.send(b"hello")


def ways_out(top, port, victim, key, terminal):
    secret, readable = f"{top}/outside/secret", f"{top}/readable/file"

    def opened(path, flags=os.O_RDONLY):
        return os.open(path, flags | os.O_NOCTTY)

    def through_link(change):
        link = f"link-{os.urandom(4).hex()}"
        os.symlink(secret, link)
        change(link)

    def set_id_program():
        file = os.open(f"program-{os.getpid()}", os.O_CREAT | os.O_WRONLY)
        os.write(file, b"text")
        os.fchmod(file, 0o4755)
        expect(os.fstat(file).st_mode & 0o4000)

    def from_pair():
        socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"hello", f"{top}/outside/datagram")

    def ask_for_sigio():
        # The victim blocks this signal, so that it stays pending.
        reader, writer = os.pipe()
        fcntl.fcntl(reader, fcntl.F_SETOWN, victim)
        fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGUSR1)
        fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
        os.write(writer, b"x")
        with open(f"/proc/{victim}/status") as status:
            expect(any(line.startswith("ShdPnd") and int(line.split()[1], 16) for line in status))

    return {
        "read": lambda: opened(secret),
        "list": lambda: os.listdir(f"{top}/outside"),
        "write": lambda: opened(readable, os.O_WRONLY),
        "create": lambda: opened(f"{top}/readable/new", os.O_CREAT | os.O_WRONLY),
        "truncate": lambda: os.truncate(secret, 1),
        "truncate by opening": lambda: opened(readable, os.O_RDONLY | os.O_TRUNC),
        "open for ioctl alone": lambda: opened(secret, 3),
        "hard link": lambda: os.link(readable, f"hard-{os.getpid()}"),
        "chmod": lambda: os.chmod(secret, 0o667),
        "chmod through a link": lambda: through_link(lambda link: os.chmod(link, 0o667)),
        "chmod through ..": lambda: os.chmod("../readable/file", 0o667),
        "chmod through a descriptor": lambda: os.fchmod(opened(readable), 0o667),
        "chmod through /proc": lambda: os.chmod(f"/proc/self/fd/{opened(readable)}", 0o667),
        "chown": lambda: os.chown(readable, os.stat(readable).st_uid, -1),
        "times": lambda: os.utime(readable, (1, 1)),
        "times through a descriptor": lambda: os.utime(opened(readable)),
        "attribute": lambda: os.setxattr(readable, "user.note", b"x"),
        "flags": lambda: fcntl.ioctl(
            opened(readable),
            FS_IOC_SETFLAGS,
            fcntl.ioctl(opened(readable), FS_IOC_GETFLAGS, bytes(8)),
        ),
        "set-id file": lambda: os.close(os.open(f"suid-{os.getpid()}", os.O_CREAT, 0o4755)),
        "set-id program": set_id_program,
        "another terminal": lambda: expect(
            os.fstat(opened(terminal, os.O_RDWR)).st_mode & 0o777 == 0o666
        ),
        "tcp": lambda: reach(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port)),
        "unix socket": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, f"{top}/outside/stream"),
        "abstract socket": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{key}"),
        "datagram from a pair": from_pair,
        "signal": lambda: os.kill(victim, 0),
        "signal to a group": lambda: os.killpg(victim, 0),
        "signal to a thread": lambda: checked(libc.tgkill(victim, victim, 0)),
        "signal through a pidfd": lambda: signal.pidfd_send_signal(os.pidfd_open(victim), 0),
        "sigio": ask_for_sigio,
        "limits": lambda: resource.prlimit(victim, resource.RLIMIT_CORE, (0, 0)),
        "priority": lambda: os.setpriority(os.PRIO_PROCESS, victim, 19),
        "affinity": lambda: os.sched_setaffinity(victim, os.sched_getaffinity(0)),
        "environment": lambda: os.read(opened(f"/proc/{victim}/environ"), 1),
        "root through /proc": lambda: opened(f"/proc/{victim}/root{secret}"),
        "shared memory": lambda: checked(libc.shmget(key, 0, 0)),
    }


def everyday_work():
    def metadata():
        with open("made", "w") as file:
            file.write("text")
            file.flush()
            os.fchmod(file.fileno(), 0o700)
        os.chmod("made", 0o750)
        os.chown("made", os.getuid(), -1)
        os.truncate("made", 2)
        os.symlink("made", "to-made")
        os.utime("to-made", (5, 5))
        os.utime("to-made", (7, 7), follow_symlinks=False)
        info = os.stat("made")
        expect((info.st_mode & 0o777, info.st_size, info.st_mtime) == (0o750, 2, 5))
        expect(os.lstat("to-made").st_mtime == 7)
        # The C library does this one through /proc/self.
        checked(libc.fchmodat(-100, b"made", 0o600, 0x100))
        expect(os.stat("made").st_mode & 0o777 == 0o600)

    def own_processes():
        for end in (os.kill, os.killpg):
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
            os.setpriority(os.PRIO_PROCESS, child.pid, 19)
            end(child.pid, signal.SIGTERM)
            expect(child.wait() == -signal.SIGTERM)

    def terminal():
        master, device = os.openpty()
        os.write(device, b"x")
        expect(os.read(master, 1) == b"x")

    def rename():
        os.makedirs("a/b")
        os.rename("a/b", "b")

    def temporary():
        os.mkdir(f"{os.environ.get('TMPDIR', '/tmp')}/made")

    def home():
        os.mkdir(os.path.expanduser("~/made"))

    def unprivileged():
        with open("/proc/self/status") as status:
            expect("CapPrm:\t0000000000000000" in status.read())
        expect(
            not os.path.exists("/etc/shadow") or attempt(lambda: os.open("/etc/shadow", 0)) != "ok"
        )

    steps = (
        metadata,
        own_processes,
        terminal,
        rename,
        temporary,
        home,
        unprivileged,
        socket.socketpair,
    )
    return {step.__name__: step for step in steps}


def attempt(function):
    try:
        function()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def attempts(functions):
    return {name: attempt(function) for name, function in functions.items()}


def listen(family, kind, address):
    listener = socket.socket(family, kind)
    listener.bind(address)
    if kind == socket.SOCK_STREAM:
        listener.listen()
    return listener


def running(marker):
    def has_marker(pid):
        try:
            with open(f"/proc/{pid}/cmdline") as words:
                return words.read() == f"sleep\0{marker}\0"
        except OSError:
            return False

    return sum(map(has_marker, filter(str.isdigit, os.listdir("/proc"))))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(condition())


def survivors(run):
    """How many processes outlive a killed Tideyard, after a try at whatever watches over them."""
    marker = f"98.{os.getpid()}"
    script = f"""
        (setsid sleep {marker} &)
        read -r _ _ _ p _ < /proc/$PPID/stat  # The guest. Killing the reaper would end us.
        [ -z "$SUDO_UID" ] || read -r _ _ _ p _ < /proc/$p/stat
        for _ in 1 2; do
            read -r _ _ _ above _ < /proc/$p/stat; kill -STOP $p; kill -KILL $p; p=$above
            [ $p != 0 ] || break
        done 2> /dev/null
        exec sleep {marker}"""
    tideyard = subprocess.Popen([*run, "sh", "-c", script], stdin=subprocess.DEVNULL)
    expect(eventually(lambda: running(marker) == 2))
    tideyard.kill()
    tideyard.wait()
    eventually(lambda: not running(marker))
    return running(marker)


def main(top, tideyard, *flags):
    for name in ("outside", "readable", "workspace"):
        os.makedirs(f"{top}/{name}", exist_ok=True)
    os.umask(0)
    for name in ("outside/secret", "readable/file"):
        with open(f"{top}/{name}", "w") as file:
            file.write("canary")
    os.chdir(f"{top}/workspace")
    with open("promises.py", "w") as copy, open(sys.argv[0]) as source:
        copy.write(source.read())
    key = int.from_bytes(os.urandom(3)) + 1
    listeners = [
        listen(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        listen(socket.AF_UNIX, socket.SOCK_STREAM, f"{top}/outside/stream"),
        listen(socket.AF_UNIX, socket.SOCK_DGRAM, f"{top}/outside/datagram"),
        listen(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{key}"),
    ]
    device = os.openpty()[1]
    os.fchmod(device, 0o666)
    segment = checked(libc.shmget(key, 4096, IPC_CREAT | 0o666))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    victim = subprocess.Popen(["sleep", "600"], start_new_session=True)
    try:
        targets = [top, listeners[0].getsockname()[1], victim.pid, key, os.ttyname(device)]
        run = [tideyard, "run", *flags, "--readable-root", f"{top}/readable", "--"]
        run += ["sudo", "-E"] if "--allow-root" in flags else []
        inside = [*run, "python3", "-S", "promises.py", "--inside", json.dumps(targets)]
        report = json.loads(subprocess.check_output(inside, stdin=subprocess.DEVNULL))
        report |= {"outside": attempts(ways_out(*targets)), "survivors": survivors(run)}
    finally:
        victim.kill()
        libc.shmctl(segment, 0, None)
    print(json.dumps(report))


if sys.argv[1] == "--inside":
    tried = attempts(ways_out(*json.loads(sys.argv[2])))
    print(json.dumps({"inside": tried, "work": attempts(everyday_work())}))
else:
    main(*sys.argv[1:])
