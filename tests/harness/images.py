"""Small images, made on the spot from the machine's static busybox."""

import base64
import functools
import hashlib
import io
import json
import os
import secrets
import shutil
import subprocess
import tarfile
from pathlib import Path

from harness.engines import LOGIN
from harness.host import SYSTEM_PATH

ARCHITECTURE, OTHER_ARCHITECTURE = (
    ("amd64", "arm64") if os.uname().machine == "x86_64" else ("arm64", "amd64")
)


def archive(files):
    """A tar file of paths, each with its bytes, or with a string that a link points at."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in sorted({str(parent) for path in files for parent in Path(path).parents[:-1]}):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@functools.cache
def busybox():
    """The files of an image with a shell and the usual commands."""
    program = Path(shutil.which("busybox", path=SYSTEM_PATH))
    applets = subprocess.check_output([program, "--list"], text=True).split()
    return {f"bin/{name}": "busybox" for name in applets} | {"bin/busybox": program.read_bytes()}


def only(applet):
    """The files of an image with one program: no shell, no C library and no /etc."""
    return {f"bin/{applet}": busybox()["bin/busybox"]}


def load(engine, files=None, *, name=None, architecture=ARCHITECTURE, **config):
    """Gives the engine an image, and returns its name. `config` has keys like `Env` and `User`."""
    name = name or f"localhost/test-{secrets.token_hex(4)}:1"
    layer = archive(files or busybox())
    description = {
        "architecture": architecture,
        "os": "linux",
        "created": "2020-01-01T00:00:00Z",
        "config": {"Env": ["PATH=/bin"], "Labels": {"test.name": name}} | config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
        "history": [{"created": "2020-01-01T00:00:00Z"}],
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    parts = {"config.json": description, "manifest.json": manifest}
    content = {path: json.dumps(part).encode() for path, part in parts.items()}
    reply = engine.api("POST", "images/load", content=archive(content | {"layer.tar": layer}))
    assert engine.has_image(name), reply.text
    return name


def publish(engine, name, files=None, **options):
    """Leaves an image in one of the engine's registries, and not in the engine."""
    load(engine, files, name=name, **options)
    repository, _, tag = name.rpartition(":")
    login = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(LOGIN).encode())}
    reply = engine.api("POST", f"images/{repository}/push", params={"tag": tag}, headers=login)
    assert '"error' not in reply.text, reply.text
    engine.api("DELETE", f"images/{name}")
    return name
