"""Hosts whose user has each kind of id map, and a small image with accounts for them."""

import secrets

import pytest

from harness import images
from harness.host import require

ACCOUNTS = {
    "etc/passwd": b"root:x:0:0::/root:/bin/sh\ndb:x:70:70::/var/db:/bin/sh\n",
    "etc/group": b"root:x:0:\ndb:x:70:\nkeys:x:71:db\n",
    "root/notes": b"root's\n",
    "var/db/rows": b"rows\n",
}
OWNERS = {"root": (0, 0o700), "var/db": (70, 0o700), "var/db/rows": (70, 0o600)}


def with_ids(*kinds):
    """Runs a test once for each of `root`, `subordinate` and `one`."""
    cases = [
        pytest.param(kind, marks=pytest.mark.only_as("root" if kind == "root" else "user"))
        for kind in kinds
    ]
    return pytest.mark.parametrize("ids", cases, indirect=True)


every_id_map = with_ids("root", "subordinate", "one")
with_a_range = with_ids("root", "subordinate")


def give_ids(host, kind):
    if kind != "root":
        require("newuidmap", "setpriv", "unshare")
        count = 65536 if kind == "subordinate" else 0
        host.user = host.user.with_subordinate_ids(host.root / "accounts", count)
    return kind


def small_image(host, *more, **config):
    """The flag for BusyBox with two accounts, and these layers on top."""
    require("busybox")
    layers = images.archive(images.busybox()), images.archive(ACCOUNTS, OWNERS), *more
    path = host.root / f"image-{secrets.token_hex(4)}.tar"
    return "--image=" + images.save(path, *layers, name="localhost/small:1", **config)


def sh(script):
    return ["sh", "-ec", script]
