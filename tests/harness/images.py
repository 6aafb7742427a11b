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
import tempfile
from pathlib import Path

from harness.engines import LOGIN
from harness.host import REPOSITORY, SYSTEM_PATH

DEBIAN = REPOSITORY / "target/images/debian.tar"
DEBIAN_NAME = "docker.io/library/python:3.13-slim"
ARCHITECTURE, OTHER_ARCHITECTURE = (
    ("amd64", "arm64") if os.uname().machine == "x86_64" else ("arm64", "amd64")
)


def archive(files, owners=None):
    """A tar file of paths, each with its bytes, or with a string that a link points at.

    `owners` has the id and the mode of those paths that are not root's, with 755.
    """
    owners = owners or {}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in sorted({str(parent) for path in files for parent in Path(path).parents[:-1]}):
            entry = tarfile.TarInfo(name)
            entry.uid, entry.mode = owners.get(name, (0, 0o755))
            entry.type, entry.gid = tarfile.DIRTYPE, entry.uid
            tar.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.uid, entry.mode = owners.get(name, (0, 0o755))
            entry.gid = entry.uid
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


def save(path, *layers, name, architecture=ARCHITECTURE, **config):
    """Writes an image as `docker save` does. A layer is the bytes or the path of a tar file."""
    contents = [io.BytesIO(it) if isinstance(it, bytes) else it.open("rb") for it in layers]
    digests = [f"sha256:{hashlib.file_digest(it, 'sha256').hexdigest()}" for it in contents]
    description = {
        "architecture": architecture,
        "os": "linux",
        "created": "2020-01-01T00:00:00Z",
        "config": {"Env": ["PATH=/bin"], "Labels": {"test.name": name}} | config,
        "rootfs": {"type": "layers", "diff_ids": digests},
        "history": [{"created": "2020-01-01T00:00:00Z"}] * len(layers),
    }
    members = {f"{number}.tar": content for number, content in enumerate(contents)}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": list(members)}]
    for member, part in {"config.json": description, "manifest.json": manifest}.items():
        members[member] = io.BytesIO(json.dumps(part).encode())
    with tarfile.open(path, "w") as tar:
        for member, content in members.items():
            with content:
                entry = tarfile.TarInfo(member)
                entry.size = content.seek(0, io.SEEK_END)
                content.seek(0)
                tar.addfile(entry, content)
    return f"docker-archive:{path}"


def save_debian(path):
    """As scripts/engine gives it to the engines."""
    search_path = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
    return save(path, DEBIAN, name=DEBIAN_NAME, Env=[f"PATH={search_path}"])


def load(engine, files=None, *, name=None, **config):
    """Gives the engine an image, and returns its name. `config` has keys like `Env` and `User`."""
    name = name or f"localhost/test-{secrets.token_hex(4)}:1"
    with tempfile.NamedTemporaryFile() as file:
        save(file.name, archive(files or busybox()), name=name, **config)
        reply = engine.api("POST", "images/load", content=file.read())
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
