"""Installs what job.json asks for into ./set, and runs none of it.

Lines that start with "tideyard: " are progress. The others explain a failure.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

ROOT = Path("set").absolute()
STUB = "tideyard-stub"

# pip builds a package that is named by a URL even when it is told to take only wheels. It does so
# in a child process, so it may have none. Nor may it import what it has just installed.
GUARDED_PIP = """
import runpy, sys

def guard(event, arguments):
    if event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
        raise PermissionError("only wheels can be installed, since building runs a package's code")

def nothing_from_the_set(path):
    if not path.startswith(sys.prefix):
        raise ImportError

sys.addaudithook(guard)
sys.path_hooks.insert(0, nothing_from_the_set)
sys.path_importer_cache.clear()
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("pip", run_name="__main__")
"""

SCRIPT_HEADER = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|.*/set/bin/python.*)\n")


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def stand_in_for(base: Path, site: Path, asked: list[str]) -> list[str]:
    """Makes the packages of the set below this one look installed, and returns their pins."""
    pins = []
    for original in base.glob("lib/*/site-packages/*.dist-info"):
        name, version = original.stem.split("-", 1)
        stub = site / original.name
        stub.mkdir()
        shutil.copyfile(original / "METADATA", stub / "METADATA")
        (stub / "INSTALLER").write_text(STUB)
        files = ("METADATA", "INSTALLER", "RECORD")
        (stub / "RECORD").write_text("".join(f"{stub.name}/{it},,\n" for it in files))
        if normalised(name) not in asked:
            pins.append(f"{name}=={version}")
    return pins


def with_pip(job: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    if not job["pip"]:
        sys.exit("this Python has no pip, and there is no uv; install one (Debian: python3-pip)")
    variables = {f"PIP_{name.upper().replace('-', '_')}": it for name, it in job["index"].items()}
    options = ["--no-compile", "--no-cache-dir", "--no-input", "--progress-bar=off"]
    options += ["--disable-pip-version-check", "--no-warn-script-location"]
    # It must not take the packages beside it for installed ones.
    alone = Path("tools").absolute() if os.path.isdir(job["pip"]) else Path(job["pip"]).parent
    if not alone.exists():
        alone.mkdir()
        (alone / "pip").symlink_to(job["pip"])
    program = [f"{ROOT}/bin/python", "-I", "-u", "-c", GUARDED_PIP, str(alone)]
    return [*program, "install", *options], {**variables, "PIP_CONFIG_FILE": os.devnull}


def with_uv(uv: str, job: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """uv reads none of pip's settings, so they are translated."""
    index = job["index"]
    variables = {"UV_SYSTEM_CERTS": "1", "UV_NO_PROGRESS": "1", **job["uv_variables"]}
    for ours, theirs in (
        ("index-url", "UV_DEFAULT_INDEX"),
        ("extra-index-url", "UV_EXTRA_INDEX_URL"),
        ("trusted-host", "UV_INSECURE_HOST"),
        ("cert", "SSL_CERT_DIR" if os.path.isdir(index.get("cert", "")) else "SSL_CERT_FILE"),
        ("client-cert", "SSL_CLIENT_CERT"),
        ("retries", "UV_HTTP_RETRIES"),
    ):
        variables.update({theirs: index[ours]} if ours in index else {})
    if "timeout" in index:
        variables["UV_HTTP_TIMEOUT"] = index["timeout"].split(".")[0]
    options = [f"--find-links={it}" for it in index.get("find-links", "").split()]
    options += ["--no-index"] * ("no-index" in index) + ["--prerelease=allow"] * ("pre" in index)
    # As pip does, take the best version of any index.
    options += ["--index-strategy=unsafe-best-match"] * ("extra-index-url" in index)
    options.append("--config-file=uv.toml" if os.path.exists("uv.toml") else "--no-config")
    options += ["--no-cache", "--link-mode=hardlink", f"--python={ROOT}/bin/python"]
    return [uv, "pip", "install", *options], variables


def attempt(command: list[str], variables: dict[str, str]) -> str:
    """Returns the reason, if it fails."""
    unwanted = ("ALL_PROXY", "VIRTUAL_ENV", "CONDA_PREFIX")
    inherited = {name: it for name, it in os.environ.items() if name.upper() not in unwanted}
    # The sandbox's /tmp is in memory.
    os.makedirs("tmp", exist_ok=True)
    variables = inherited | variables | {"TMPDIR": os.path.abspath("tmp")}
    said = []
    with subprocess.Popen(
        command, env=variables, stdout=PIPE, stderr=STDOUT, text=True, errors="replace"
    ) as installer:
        for line in map(str.strip, installer.stdout or []):
            if line.startswith(("Downloading ", "Resolved ")):
                print(f"tideyard: {line[0].lower()}{line[1:]}")
            elif not line.startswith(("Collecting ", "Looking in ", "Using ", "Requirement al")):
                said.append(line)
    return "\n".join(said) or "the installer failed" if installer.returncode else ""


def install(job: dict[str, Any], pins: list[str]) -> str:
    """Returns the reason, if it fails."""
    # uv warns of an empty file.
    Path("pins.txt").write_text("\n".join(pins or ["pip"]))
    wanted = ["--only-binary=:all:", "--constraint=pins.txt", "--", *job["requirements"]]
    if uv := shutil.which("uv"):
        command, variables = with_uv(uv, job)
        reason = attempt(command + wanted, variables)
        # Some indexes and wheels are good enough for pip alone. But where uv has settings of its
        # own, pip would ask another index.
        is_uvs_alone = job["uv_variables"] or os.path.exists("uv.toml") or not job["pip"]
        if not reason or is_uvs_alone or "No solution found" in reason:
            return reason
        print("tideyard: uv has failed; trying pip")
    command, variables = with_pip(job)
    return attempt(command + wanted, variables)


def main() -> None:
    job = json.loads(Path("job.json").read_text(encoding="utf-8"))
    builder = venv.EnvBuilder(symlinks=True)
    context = builder.ensure_directories(str(ROOT))
    builder.create_configuration(context)
    builder.setup_python(context)
    scaffolding = [*(ROOT / "bin").iterdir(), ROOT / "pyvenv.cfg"]
    site = next(ROOT.glob("lib/*/site-packages"))
    pins = stand_in_for(Path(job["base"]), site, job["names"]) if job["base"] else []
    if reason := install(job, pins):
        sys.exit(reason)

    for path in scaffolding:
        path.unlink()
    for note in list(site.glob("*.dist-info/INSTALLER")):
        if note.read_bytes() == STUB.encode():
            shutil.rmtree(note.parent)
    for script in filter(Path.is_file, (ROOT / "bin").iterdir()):
        text, changed = SCRIPT_HEADER.subn(b"#!/usr/bin/env python3\n", script.read_bytes())
        if changed:
            script.write_bytes(text)
    # The set will be read-only, and its files' times will change on the way there. A file that
    # does not compile is no failure here, just as it is none for pip.
    print("tideyard: compiling")
    compiler = [sys.executable, "-I", "-m", "compileall", "-qq", "-j0", "-x", "/tests?/"]
    options = ["--invalidation-mode=unchecked-hash", str(site)]
    subprocess.run([*compiler, *options], stderr=subprocess.DEVNULL, check=False)


main()
