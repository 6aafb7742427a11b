"""`ETC ADDRESS...` furnishes the new network and mount namespaces that it was started in.

Each file in ETC replaces its namesake in /etc, and each ADDRESS goes on the loopback interface.
Then every byte on stdin, which is a Unix socket, is answered with a new socket of that type.
"""

import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

MS_BIND = 0x1000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None):
        sys.exit(f"cannot mount {target}: {os.strerror(ctypes.get_errno())}")


for file in Path(sys.argv[1]).iterdir():
    mount(file, f"/etc/{file.name}", flags=MS_BIND)
if os.path.isdir("/run/nscd"):
    # It would take our look-ups to the machine's real resolver.
    mount("none", "/run/nscd", b"tmpfs")
commands = ["link set lo up", *(f"address add {address}/32 dev lo" for address in sys.argv[2:])]
subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

control = socket.socket(fileno=0)
while kind := control.recv(1):
    with socket.socket(socket.AF_INET, kind[0]) as made:
        socket.send_fds(control, [kind], [made.fileno()])
