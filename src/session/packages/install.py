"""Installs what job.json asks for into ./set, and runs none of it.

Where a package must be built first, it fills ./to-build instead, and is run again once the wheel
is in ./built. Lines that start with "tideyard: " are progress. The others explain a failure.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from importlib import import_module
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

ROOT = Path("set").absolute()
TO_BUILD, BUILT = Path("to-build"), Path("built").absolute()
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

LACKS_A_WHEEL = re.compile("No solution found|No matching distribution|ResolutionImpossible")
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


def with_pip(job: dict[str, Any], *task: str) -> tuple[list[str], dict[str, str]]:
    if not job["pip"]:
        sys.exit("this Python has no pip, and there is no uv; install one (Debian: python3-pip)")
    variables = {f"PIP_{name.upper().replace('-', '_')}": it for name, it in job["index"].items()}
    options = ["--no-input", "--progress-bar=off", "--disable-pip-version-check"]
    # It must not take the packages beside it for installed ones.
    alone = Path("tools").absolute() if os.path.isdir(job["pip"]) else Path(job["pip"]).parent
    if not alone.exists():
        alone.mkdir()
        (alone / "pip").symlink_to(job["pip"])
    program = [f"{ROOT}/bin/python", "-I", "-u", "-c", GUARDED_PIP, str(alone)]
    return [*program, *task, *options], {**variables, "PIP_CONFIG_FILE": os.devnull}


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


def trust_gateway(index: dict[str, str]) -> None:
    """The user's bundle displaces the sandbox's, and lacks the CA of hosts with request rules."""
    extra = Path(os.environ.get("NODE_EXTRA_CA_CERTS", ""))
    if extra.parent.name == ".tideyard" and os.path.isfile(index.get("cert", "")):
        bundle = Path("bundle.pem").absolute()
        bundle.write_bytes(Path(index["cert"]).read_bytes() + b"\n" + extra.read_bytes())
        index["cert"] = str(bundle)


def prepare(job: dict[str, Any]) -> list[Path]:
    """Makes an empty environment to install into, and returns its own files.

    One that an attempt has touched is never used again, as Python would run its `.pth` files.
    """
    for directory in (ROOT, Path("tmp")):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
    builder = venv.EnvBuilder(symlinks=True)
    context = builder.ensure_directories(str(ROOT))
    builder.create_configuration(context)
    builder.setup_python(context)
    site = next(ROOT.glob("lib/*/site-packages"))
    pins = stand_in_for(Path(job["base"]), site, job["names"]) if job["base"] else []
    # uv warns of an empty file.
    Path("pins.txt").write_text("\n".join(pins or ["pip"]))
    return [*(ROOT / "bin").iterdir(), ROOT / "pyvenv.cfg"]


def attempt(tool: tuple[list[str], dict[str, str]], arguments: list[str]) -> str:
    """Returns the reason, if it fails."""
    command, variables = tool[0] + arguments, tool[1]
    unwanted = ("ALL_PROXY", "VIRTUAL_ENV", "CONDA_PREFIX")
    inherited = {name: it for name, it in os.environ.items() if name.upper() not in unwanted}
    # The sandbox's /tmp is in memory.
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


def install_wheels(job: dict[str, Any], wanted: list[str]) -> str:
    """Returns the reason, if it fails."""
    if uv := shutil.which("uv"):
        reason = attempt(with_uv(uv, job), ["--only-binary=:all:", *wanted])
        # Some indexes and wheels are good enough for pip alone.
        if not reason or not may_use_pip(job) or "No solution found" in reason:
            return reason
        print("tideyard: uv has failed; trying pip")
        prepare(job)
    pip = with_pip(job, "install", "--no-compile", "--no-warn-script-location")
    return attempt(pip, ["--only-binary=:all:", *wanted])


def may_use_pip(job: dict[str, Any]) -> bool:
    """Where uv has settings of its own, pip would ask another index."""
    has_own = job["uv_variables"] or os.path.exists("uv.toml")
    return bool(job["pip"]) and not (has_own and shutil.which("uv"))


def build_requirements(source: Path, pip: str) -> list[str]:
    sys.path.append(os.path.dirname(pip))
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    try:
        settings = toml.loads((source / "pyproject.toml").read_text(encoding="utf-8"))
        listed = list(map(str, settings["build-system"]["requires"]))
    except (OSError, ValueError, KeyError, TypeError):
        listed = ["setuptools"]
    # Older versions ask for it only once they run.
    return listed + ["wheel"] * any(it.lower().startswith("setuptools") for it in listed)


def set_source_aside(job: dict[str, Any], wanted: list[str], reason: str) -> str:
    """Lets pip get as far as unpacking a package to build. Returns the reason, if it fails."""
    prepare(job)
    pip = with_pip(job, "download", "--dest=tmp/wheels", "--no-clean", "--prefer-binary")
    reason = attempt(pip, wanted) or reason
    files = [*Path("tmp").glob("*/*/pyproject.toml"), *Path("tmp").glob("*/*/setup.py")]
    if not files:
        return reason
    source = files[0].parent
    name = source.name.rsplit("_", 1)[0]
    if Path(f"tried-{name}").exists():
        return f"{name} is asked for by the URL of its source, or does not build the right wheel"
    Path(f"tried-{name}").touch()
    (TO_BUILD / "needs").mkdir(parents=True)
    (TO_BUILD / "name").write_text(name, encoding="utf-8")
    needs = build_requirements(source.rename(TO_BUILD / "source"), job["pip"])
    pip = with_pip(job, "download", f"--dest={TO_BUILD}/needs", "--only-binary=:all:")
    return attempt(pip, ["--", *needs]) if needs else ""


def main() -> None:
    job = json.loads(Path("job.json").read_text(encoding="utf-8"))
    trust_gateway(job["index"])
    wanted = ["--constraint=pins.txt", "--", *job["requirements"]]
    if BUILT.exists():
        wanted.insert(0, f"--find-links={BUILT}")
    scaffolding = prepare(job)
    if reason := install_wheels(job, wanted):
        may_build = job["builds"] and may_use_pip(job) and LACKS_A_WHEEL.search(reason)
        sys.exit((set_source_aside(job, wanted, reason) if may_build else reason) or 0)

    site = next(ROOT.glob("lib/*/site-packages"))
    if BUILT.exists():
        (ROOT / "built-from-source").touch()
    for path in scaffolding:
        path.unlink(missing_ok=True)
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
