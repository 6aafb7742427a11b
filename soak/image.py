"""A small container image, made of this machine's programs, so that no registry is needed."""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path

from bench.process import find_program

PROGRAMS = ("sh", "cat", "sleep")
# A file that only the image has, and a directory of the image that any account can write.
MARK, MARK_TEXT, WRITABLE = "/etc/soak", "on the image\n", "/srv"


def save(path: Path) -> str:
    """Writes what `docker save` would. Returns the value for `--image`."""
    programs = {f"/bin/{name}": find_program(name) for name in PROGRAMS}
    linked = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True).stdout
    libraries = {it: it for it in re.findall(r"(/\S+) \(0x", linked)}
    files = {name: Path(source).read_bytes() for name, source in (programs | libraries).items()}
    layer = _archive(files | {MARK: MARK_TEXT.encode()}, WRITABLE)
    config = {
        "architecture": "amd64" if os.uname().machine == "x86_64" else "arm64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": ["localhost/soak:1"], "Layers": ["layer"]}]
    parts = {"config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(_archive(parts | {"layer": layer}))
    return f"docker-archive:{path}"


def _archive(files: dict[str, bytes], *open_directories: str) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in open_directories:
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777
            archive.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
