"""Tries `openat2` in the working directory, and prints what came of each try as JSON."""

import ctypes
import errno
import json
import os
import stat
import struct
import sys
import threading

NO_SYMLINKS, BENEATH, IN_ROOT = 0x4, 0x8, 0x10
AT_FDCWD = -100
libc = ctypes.CDLL(None, use_errno=True)


def call(directory, name, how):
    fd = libc.syscall(437, directory, name.encode(), how, ctypes.c_size_t(len(how)))
    if fd < 0:
        raise OSError(ctypes.get_errno(), name)
    return fd


def openat2(name, flags=0, mode=0, resolve=0, directory=AT_FDCWD):
    return call(directory, name, struct.pack("3Q", flags, mode, resolve))


def read(name, **how):
    return os.read(openat2(name, **how), 200).decode()


def made(name, mode, umask):
    os.umask(umask)
    return oct(stat.S_IMODE(os.fstat(openat2(name, os.O_CREAT | os.O_WRONLY, mode)).st_mode))


def through_a_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=lambda: os.write(openat2("pipe", os.O_WRONLY), b"piped")).start()
    return read("pipe")


def with_a_changing_mode():
    """Another thread keeps flipping the set-id bits while the calls are made."""
    how, is_done = (ctypes.c_uint64 * 3)(os.O_CREAT | os.O_WRONLY, 0o755, 0), threading.Event()

    def flip():
        while not is_done.is_set():
            how[1] ^= 0o6000

    sys.setswitchinterval(1e-5)
    threading.Thread(target=flip).start()
    for number in range(300):
        fd = libc.syscall(437, AT_FDCWD, b"raced%d" % number, how, ctypes.c_size_t(24))
        if fd >= 0:
            os.close(fd)
    is_done.set()
    return [name for name in os.listdir() if os.lstat(name).st_mode & 0o6000]


os.mkdir("inner")
with open("inner/file", "w") as file:
    file.write("text")
os.symlink("inner/file", "link")
inner = os.open("inner", os.O_PATH)
tries = {
    "read": lambda: read("link"),
    "from a directory": lambda: read("file", directory=inner, resolve=BENEATH),
    "in a root": lambda: read("/../file", directory=inner, resolve=IN_ROOT),
    "from its own result": lambda: read("file", directory=openat2("inner", os.O_PATH)),
    "out of a directory": lambda: read("../link", directory=inner, resolve=BENEATH),
    "no links": lambda: read("link", resolve=NO_SYMLINKS),
    "missing": lambda: read("missing"),
    "short": lambda: call(AT_FDCWD, "link", bytes(8)),
    "modes": lambda: [made("private", 0o666, 0o077), made("shared", 0o666, 0o002)],
    "inherited": lambda: [os.get_inheritable(openat2("link", it)) for it in (0, os.O_CLOEXEC)],
    "blocks": lambda: os.get_blocking(openat2("link")),
    "pipe": through_a_pipe,
    "own process": lambda: read("/proc/self/stat").split()[0] == str(os.getpid()),
    "own descriptor": lambda: read(f"/dev/fd/{os.open('link', os.O_RDONLY)}"),
    "outside": lambda: read(sys.argv[1]),
    "setuid": lambda: made("setuid", 0o4755, 0),
    "setgid": lambda: made("setgid", 0o2755, 0),
    "unnamed": lambda: openat2(".", os.O_TMPFILE | os.O_WRONLY, 0o4755),
    "raced": with_a_changing_mode,
    "helper's process": lambda: openat2("self/stat", directory=os.open("/proc", os.O_PATH)),
    "helper's descriptor": lambda: os.symlink("/proc/self/fd/0", "fd") or openat2("fd"),
}
results = {}
for name, attempt in tries.items():
    try:
        results[name] = attempt()
    except OSError as error:
        results[name] = errno.errorcode[error.errno]
print(json.dumps(results))
