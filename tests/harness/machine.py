"""A virtual machine without a network, on the kernel that scripts/old-kernel unpacks."""

import re
import stat
import subprocess
from pathlib import Path

import pytest

from harness import images
from harness.accounts import ACCOUNTS, OWNERS
from harness.host import PROBES, REPOSITORY, require

UNPACKED = REPOSITORY / "target/old-kernel"
PYTHON = Path("/usr/bin/python3")
UNUSED = {"ensurepip", "idlelib", "lib2to3", "pydoc_data", "test", "tkinter", "unittest"}
# `pivot_root` refuses the kernel's first file system, but not a bind of it.
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /new /proc /sys /dev /tmp /etc
mount --bind / /new && cd /new && mount --move . / && exec chroot . sh -c '
    mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 cgroup /sys/fs/cgroup
    mount -t devtmpfs dev /dev; mkdir /dev/pts /dev/shm; mount -t devpts devpts /dev/pts
    insmod /overlay.ko; ip link set lo up; chmod 1777 /tmp /dev/shm
    PATH=/usr/bin:/bin python3 -S /probes/SCRIPT
    reboot -f'
"""


def libraries_of(*programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}


def python_files():
    library = Path("/usr/lib", PYTHON.resolve().name)
    files = [
        path
        for path in library.rglob("*")
        if path.suffix in (".py", ".pyc", ".so")
        and path.is_file()
        and UNUSED.isdisjoint(path.parts)
    ]
    return [PYTHON, *files, *libraries_of(PYTHON, *library.glob("lib-dynload/_ctypes.*"))]


def write_archive(archive, files):
    """As cpio, for the kernel to unpack. Times are kept, so that Python trusts its caches."""

    def entry(name, mode, content=b"", modified=0):
        name = name.encode() + b"\0"
        fields = (0, mode, 0, 0, 1, modified, len(content), 0, 0, 0, 0, len(name), 0)
        for part in (b"070701" + b"".join(b"%08x" % it for it in fields) + name, content):
            archive.write(part + bytes(-len(part) % 4))

    for directory in sorted({parent for path in files for parent in path.parents}):
        entry(f".{directory}", stat.S_IFDIR | 0o755)
    for path, source in files.items():
        entry(f".{path}", stat.S_IFREG | 0o755, source.read_bytes(), int(source.stat().st_mtime))
    entry("TRAILER!!!", 0)


def boot(directory, binary, script, timeout):
    """Runs a script of probes/ as root in a new machine, and returns what its console showed."""
    require("busybox", "strip", "python3")
    if not (UNPACKED / "recipe").exists():
        pytest.skip("needs the kernel that scripts/old-kernel unpacks")
    subprocess.run(["strip", "-o", directory / "tideyard", binary], check=True)
    (directory / "init").write_text(INIT.replace("SCRIPT", script))
    # BusyBox's own `yes` would take a minute to fill anything.
    programs = [Path("/bin/busybox"), Path("/usr/bin/yes")]
    files = {path: path for path in [*python_files(), *libraries_of(binary), *programs]}
    files |= {Path("/probes", path.name): path for path in PROBES.glob("*.py")}
    files |= {Path("/init"): directory / "init", Path("/usr/bin/tideyard"): directory / "tideyard"}
    layers = images.archive(images.busybox()), images.archive(ACCOUNTS, OWNERS)
    images.save(directory / "image.tar", *layers, name="small:1")
    files |= {
        Path("/image.tar"): directory / "image.tar",
        Path("/overlay.ko"): UNPACKED / "overlay.ko",
    }
    with (directory / "initrd").open("wb") as archive:
        write_archive(archive, files)

    # Where the kernel must measure the clock's rate itself, a third of the boots hang.
    kilohertz = int(
        float(re.search(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1]) * 1000
    )
    qemu = UNPACKED / "qemu/usr"
    argv = [
        qemu / "bin/qemu-system-x86_64",
        *("-L", qemu / "share/qemu", "-L", qemu / "share/seabios"),
        *("-accel", "tcg", "-M", "microvm,rtc=on", "-m", "768", "-nodefaults", "-no-reboot"),
        *("-display", "none", "-nic", "none", "-serial", "stdio"),
        *("-kernel", UNPACKED / "vmlinuz", "-initrd", directory / "initrd", "-append"),
        f"console=ttyS0 loglevel=1 reboot=t panic=-1 mitigations=off tsc_early_khz={kilohertz}"
        " tideyard.throwaway",
    ]
    libraries = [UNPACKED / "qemu" / it / "x86_64-linux-gnu" for it in ("usr/lib", "lib")]
    env = {
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "QEMU_MODULE_DIR": libraries[0] / "qemu",
    }
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        console = subprocess.run(argv, env=env, timeout=timeout, **streams).stdout
    except subprocess.TimeoutExpired as expired:
        console = (expired.stdout or b"") + b"\nthe machine ran out of time"
    return console.decode(errors="replace")
