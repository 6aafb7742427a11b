"""`tideyard serve` through E2B's Python SDK: a sandbox's life, many at once, and templates."""

import hashlib
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.lab import Lab
from bench.peers import BUBBLEWRAP
from bench.process import Process
from bench.rows import Row, at_most, count, exactly, seconds, under
from bench.sampling import medians

BENCH = Path(__file__).resolve().parents[1]
# The tests' environment has the SDK.
PYTHON = BENCH.parent / "target/venv/bin/python"
DEBIAN = BENCH.parent / "target/images/debian.tar"
IMAGE = "localhost/bench-debian:12"
AT_ONCE = 50


def measure(lab: Lab) -> Iterator[Row]:
    name = "E2B SDK: create, one command and kill"
    if not PYTHON.exists():
        yield Row(name, skipped="no SDK: scripts/test installs it")
        return
    with Process(lab.command(PYTHON, "-P", BENCH / "e2b_client.py", lab.binary)) as client:

        def ask(*words: object) -> list[float]:
            client.send_line(json.dumps(words))
            return [float(figure) for figure in client.read_line().split()]

        def ours() -> float:
            return ask("life", "tideyard")[0]

        def idle() -> float:
            return ask("life", "idle")[0]

        rounds, tasks = lab.size(200, quick=30), lab.size(500, quick=100)
        our_time, idle_time = medians(rounds, ours, idle)
        yield Row(name, our_time, ("a server that does nothing", idle_time))
        name += ", beyond that server"
        yield BUBBLEWRAP.compare(lab, name, lambda: ours() - idle(), rounds, at_most(3))

        elapsed, errors = ask("crowd", AT_ONCE, tasks)
        name = f"E2B SDK: {tasks} tasks, in {AT_ONCE} sandboxes at once"
        yield Row(name, elapsed)
        yield Row(f"{name}: errors", errors, target=exactly(0), unit=count)
        yield from _templates(lab, lambda *words: ask(*words)[0])


def _templates(lab: Lab, time: Callable[..., float]) -> Iterator[Row]:
    def fork(template: str, described: str) -> Row:
        (median,) = medians(lab.size(30, quick=2), lambda: time("fork", template))
        name = f"E2B SDK: a fork with 10 MB of changes, {described}"
        return Row(name, median, target=under(0.1, seconds))

    yield fork("base", "of `base`")
    if not DEBIAN.exists():
        yield Row("E2B SDK: built templates", skipped="no image: scripts/image builds it")
        return
    _store_image(lab)
    # The warm-up is the first build.
    (rebuild,) = medians(lab.size(10, quick=1), lambda: time("build", "built", IMAGE))
    yield Row("E2B SDK: a cached rebuild of a template", rebuild, target=under(1, seconds))
    rounds = lab.size(200, quick=10)
    built, base = medians(rounds, lambda: time("start", "built"), lambda: time("start", "base"))
    name = "E2B SDK: create from a built template, and one command"
    yield Row(name, built, ("from `base`", base), at_most(1.3))
    yield fork("built", "of a built template")


def _store_image(lab: Lab) -> None:
    """By way of what `docker save` would write."""
    with DEBIAN.open("rb") as layer:
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
    config = {
        "architecture": "amd64" if os.uname().machine == "x86_64" else "arm64",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    path = lab.directory / "image.tar"
    with tarfile.open(path, "w", dereference=True) as archive:
        archive.add(DEBIAN, "layer.tar")
        for name, part in ("config.json", config), ("manifest.json", manifest):
            member, content = tarfile.TarInfo(name), json.dumps(part).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    lab.command(lab.binary, "pull", f"docker-archive:{path}").output()
    path.unlink()
