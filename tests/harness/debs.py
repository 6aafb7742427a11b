"""A Debian package and a repository for it, as the pages of a web server."""

import hashlib

from harness.images import archive


def repository(name, postinst=""):
    """The one package has a command of its own name. The test image's apt looks in /debian."""
    control = (
        f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: Tess\nDescription: a test\n"
    )
    # What real packages do as root.
    script = f"#!/bin/sh\nset -e\nuseradd {name}\nchown {name} /usr/bin/{name}\n{postinst}\n"
    members = {
        "debian-binary": b"2.0\n",
        "control.tar": archive({"control": control.encode(), "postinst": script.encode()}),
        "data.tar": archive({f"usr/bin/{name}": f"#!/bin/sh\necho {name} is installed\n".encode()}),
    }
    package = b"!<arch>\n" + b"".join(
        f"{member:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n".encode() + content
        for member, content in members.items()
    )
    digest = hashlib.sha256(package).hexdigest()
    index = f"{control}Filename: {name}.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    return {"/debian/./Packages": index.encode(), f"/debian/{name}.deb": package}
