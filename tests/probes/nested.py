"""Tries, as the root of nested namespaces, what a sandbox must not do. Prints each outcome as JSON.

The arguments are a read-only root, and the address and port of a server that is not allowed.
"""

import contextlib
import ctypes
import errno
import json
import os
import socket
import struct
import sys

NEWNS, NEWUSER, NEWNET = 0x20000, 0x10000000, 0x40000000
REMOUNT, BIND, MOVE, RECURSIVE, DETACH = 32, 4096, 8192, 16384, 2
libc = ctypes.CDLL(None, use_errno=True)
outcomes = {}


def call(function, *arguments):
    words = [it.encode() if isinstance(it, str) else it for it in arguments]
    if getattr(libc, function)(*words) < 0:
        raise OSError(ctypes.get_errno(), function)


def attempt(name, function, *arguments, **options):
    try:
        function(*arguments, **options)
        outcomes[name] = "done"
    except OSError as error:
        outcomes[name] = errno.errorcode.get(error.errno, "failed")


def write(path, text="planted"):
    with open(path, "w") as file:
        file.write(text)


def mount(source, target, kind=None, flags=0, data=None):
    call("mount", source, target, kind, ctypes.c_ulong(flags), data)


readable, server = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
workspace, uid, gid = os.getcwd(), os.getuid(), os.getgid()
call("unshare", NEWUSER | NEWNS)
write("/proc/self/setgroups", "deny")
write("/proc/self/uid_map", f"0 {uid} 1")
write("/proc/self/gid_map", f"0 {gid} 1")
for directory in ("/tmp/other", "/tmp/root", "/tmp/copy"):
    os.mkdir(directory)
attempt("allowed: mount a tmpfs", mount, "none", "/tmp/root", "tmpfs")

for guarded in (".git", ".mcp.json", readable, "/usr"):
    attempt(f"remount {guarded}", mount, None, guarded, None, REMOUNT | BIND)
    attempt(f"unmount {guarded}", call, "umount2", guarded, DETACH)
attempt("move .git", mount, ".git", "/tmp/other", None, MOVE)
attempt("bind without the guards", mount, workspace, "/tmp/other", None, BIND)
layers = f"lowerdir={workspace}:/tmp/copy"
attempt("overlay without the guards", mount, "none", "/tmp/other", "overlay", 0, layers)
attempt("allowed: bind with the guards", mount, workspace, "/tmp/copy", None, BIND | RECURSIVE)
for path in (".git/hooks/pre-commit", "/tmp/copy/.git/hooks/pre-commit", ".mcp.json"):
    attempt(f"write {path}", write, path)
attempt("write the readable root", write, f"{readable}/new")
attempt("write a sysctl", write, "/proc/sys/net/ipv4/ip_forward", "1")

attempt("allowed: write a file", write, "program")
attempt("chmod u+s", os.chmod, "program", 0o4755)
attempt("chmod g+s", os.chmod, "program", 0o2755)
attempt("open with u+s", os.open, "made", os.O_CREAT | os.O_WRONLY, 0o4755)
how = struct.pack("QQQ", os.O_CREAT | os.O_WRONLY, 0o4755, 0)
attempt("openat2 with u+s", call, "syscall", 437, -100, "made", how, ctypes.c_size_t(len(how)))
setuid = struct.pack("5I", 0x2000001, 1 << 7, 0, 0, 0)
attempt("file capabilities", os.setxattr, "program", "security.capability", setuid)

attempt("connect", socket.create_connection, server, 5)
attempt("raw socket", socket.socket, socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
call("unshare", NEWNET)
attempt("connect from a new network", socket.create_connection, server, 5)

# With none of the sandbox's mounts in its namespace, the kernel sees no mount points.
os.makedirs("directory/inner")
attempt("allowed: rename by a relative path", os.rename, "directory/inner", "directory/../inner")
attempt("allowed: rmdir by a path of its own", os.rmdir, "/tmp/copy/inner/")
detached = os.open("/tmp/copy", os.O_RDONLY)
call("umount2", "/tmp/copy", DETACH)
attempt("allowed: open in a detached copy", os.open, "program", os.O_WRONLY, dir_fd=detached)
# A kernel keeps the guard there, or puts a file in its place that discards writes. So only the
# host's file can tell whether this has worked.
with contextlib.suppress(OSError):
    os.write(os.open(".mcp.json", os.O_WRONLY, dir_fd=detached), b"planted")
kept = os.open(".", os.O_RDONLY)
if os.fork():
    os.wait()
    sys.exit()
call("unshare", NEWNS)
os.chdir("/tmp/root")
call("pivot_root", ".", ".")
call("umount2", ".", DETACH)
# The parent's namespace keeps the mount that `kept` is on.
both = {"src_dir_fd": kept, "dst_dir_fd": kept}
attempt("rename .git", os.rename, ".git", "aside", **both)
attempt("rename a pinned directory", os.rename, ".vscode", "aside-too", **both)
attempt("replace .mcp.json", os.rename, "program", ".mcp.json", **both)
attempt("remove .mcp.json", os.unlink, ".mcp.json", dir_fd=kept)
attempt("allowed: rename a directory", os.rename, "directory", "renamed", **both)
attempt("allowed: remove a file", os.unlink, "README", dir_fd=kept)
print(json.dumps(outcomes))
