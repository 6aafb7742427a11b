"""Describes the Python that runs it, as names and values that each end in NUL.

probe.py packages      also lists what is installed
probe.py layer NAME    also makes an empty environment in the home, for pip to add to
probe.py over NAME     the same, but one that goes on seeing what is installed here
"""

from __future__ import annotations

import _imp
import os
import sys


def tell(name: str, value: str) -> None:
    sys.stdout.buffer.write(os.fsencode(f"\0{name}\0{value}\0"))


def identity() -> str:
    """Two interpreters that agree in this can use the same packages."""
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        libc = None
    return f"{sys.version.split()[0]} {_imp.extension_suffixes()[0]} {os.uname().machine} {libc}"


def entries(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def find_pip() -> str:
    """The directory of pip's code, which may be in the wheel that `venv` would install."""
    library = os.path.dirname(os.__file__)
    for directory in [*sys.path, f"{library}/site-packages", "/usr/lib/python3/dist-packages"]:
        if directory and os.path.isfile(f"{directory}/pip/__main__.py"):
            return f"{directory}/pip"
    for directory in (f"{library}/ensurepip/_bundled", "/usr/share/python-wheels"):
        for name in entries(directory):
            if name.startswith("pip-") and name.endswith(".whl"):
                return f"{directory}/{name}/pip"
    return ""


def write(path: str, text: str, mode: int = 0o644) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))


def make_layer(name: str, executable: str, inherited: list[str]) -> None:
    import zlib

    minor = "{}.{}".format(*sys.version_info)
    flavour = "pypy" if sys.implementation.name == "pypy" else "python"
    site = f"lib/{flavour}{minor}{'t' if 't' in sys.abiflags else ''}/site-packages"
    checksum = zlib.crc32(os.fsencode(f"{executable} {identity()} {inherited}"))
    layer = os.path.expanduser(f"~/.tideyard/python/{name}-{checksum:08x}")
    tell("layer", layer)
    tell("layer_site", f"{layer}/{site}")
    if os.path.exists(f"{layer}/pyvenv.cfg"):
        return
    # Another sandbox with the same home may be doing this too, so each step can be repeated.
    pip, lines = find_pip(), [f"import site; site.addsitedir({it!r})" for it in inherited]
    links = {f"bin/python{suffix}": executable for suffix in ("", "3", minor)}
    if os.path.isdir(pip):
        # Without the packages beside it.
        links["tools/pip"], pip = pip, f"{layer}/tools/pip"
    if pip:
        lines.append(os.path.dirname(pip))
        quoted = pip.replace("'", "'\\''")
        for suffix in ("", "3", minor):
            script = f"#!/bin/sh\nexec python3 '{quoted}' \"$@\"\n"
            write(f"{layer}/bin/pip{suffix}", script, 0o755)
    write(f"{layer}/{site}/_tideyard_tools.pth", "".join(f"{line}\n" for line in lines))
    for link, target in links.items():
        os.makedirs(os.path.dirname(f"{layer}/{link}"), exist_ok=True)
        try:
            os.symlink(target, f"{layer}/{link}")
        except FileExistsError:
            continue
    settings = f"home = {os.path.dirname(executable)}\ninclude-system-site-packages = false\n"
    write(f"{layer}/pyvenv.new{os.getpid()}", f"{settings}version = {sys.version.split()[0]}\n")
    os.replace(f"{layer}/pyvenv.new{os.getpid()}", f"{layer}/pyvenv.cfg")


def main(task: str = "", name: str = "") -> None:
    executable = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    tell("version", sys.version.split()[0])
    tell("identity", identity())
    tell("executable", executable)
    tell("pip", find_pip())
    if task == "packages":
        for directory in filter(None, sys.path):
            for entry in entries(directory):
                if entry.endswith((".dist-info", ".egg-info")):
                    tell("package", entry)
    elif task:
        sites = [it for it in sys.path if it.endswith("-packages")]
        make_layer(name, executable, sites if task == "over" else [])


main(*sys.argv[1:])
