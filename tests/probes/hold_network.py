"""`ETC OWN REMOTE` furnishes the new network and mount namespaces that it was started in.

Each file in ETC replaces its namesake in /etc. OWN and REMOTE are addresses, with commas between.
The first go on the loopback interface, and the second into another network behind a veth pair.
Then every two bytes on stdin, which is a Unix socket, are answered with a new socket: the first
is its type, and the second says whether it belongs to the remote network.
"""

import ctypes
import functools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MS_BIND = 0x1000
CLONE_NEWNET = 0x40000000
NEAR_END, FAR_END = "10.77.1.1", "10.77.1.2"
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0):
    if libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None):
        sys.exit(f"cannot mount {target}: {os.strerror(ctypes.get_errno())}")


def configure(addresses, *commands):
    own = [f"address add {address}/32 dev lo" for address in addresses]
    batch = "\n".join(["link set lo up", *own, *commands])
    subprocess.run(["ip", "-batch", "-"], input=batch, text=True, check=True)


def make_remote_network(addresses):
    if libc.unshare(CLONE_NEWNET):
        sys.exit(f"cannot make a network: {os.strerror(ctypes.get_errno())}")
    configure(
        addresses,
        f"link add name far type veth peer name near netns {os.getpid()}",
        f"address add {FAR_END}/30 dev far",
        "link set far up",
    )


for file in Path(sys.argv[1]).iterdir():
    mount(file, f"/etc/{file.name}", flags=MS_BIND)
if os.path.isdir("/run/nscd"):
    # It would take our look-ups to the machine's real resolver.
    mount("none", "/run/nscd", b"tmpfs")
own, remote = (addresses.split(",") for addresses in sys.argv[2:])
# A network namespace belongs to a thread.
remote_thread = ThreadPoolExecutor(1)
remote_thread.submit(make_remote_network, remote).result()
routes = [f"route add {address}/32 via {FAR_END}" for address in remote]
configure(own, f"address add {NEAR_END}/30 dev near", "link set near up", *routes)

control = socket.socket(fileno=0)
while request := control.recv(2, socket.MSG_WAITALL):
    kind, is_remote = request
    make = functools.partial(socket.socket, socket.AF_INET, kind)
    with remote_thread.submit(make).result() if is_remote else make() as made:
        socket.send_fds(control, [b"."], [made.fileno()])
