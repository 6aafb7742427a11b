"""Finds the sandbox's Jupyter kernels, and knows a little of their languages."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

# By language: code that sets a variable of the environment, and code that removes one. Java cannot
# change its environment, so it gets system properties, as on E2B.
VARIABLES = {
    "python": ("__import__('os').environ[{0}] = {1}", "__import__('os').environ.pop({0}, None);"),
    "r": ("do.call(Sys.setenv, setNames(list({1}), {0}))", "Sys.unsetenv({0})"),
    "java": ("System.setProperty({0}, {1});", "System.clearProperty({0});"),
    "javascript": ("process.env[{0}] = {1};", "delete process.env[{0}];"),
    "typescript": ("process.env[{0}] = {1};", "delete process.env[{0}];"),
}
FIRST_CODE = {"java": "System.getenv().forEach(System.getProperties()::putIfAbsent);"}


def data_directories() -> list[Path]:
    """Jupyter's own, and those of the environments that programs and packages come from."""
    listed = [*os.environ.get("JUPYTER_PATH", "").split(":"), os.environ.get("JUPYTER_DATA_DIR")]
    data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    prefixes = [Path(sys.prefix), *(Path(it).parent for it in os.get_exec_path())]
    prefixes += [Path(it, "../../..").resolve() for it in sys.path if it.endswith("site-packages")]
    prefixes += [Path(it) for it in [os.environ.get("PYTHONUSERBASE")] if it]
    prefixes += [Path("/usr/local"), Path("/usr")]
    shares = [Path(data_home), *(it / "share" for it in prefixes)]
    return [*map(Path, filter(None, listed)), *(it / "jupyter" for it in shares)]


def installed(downloaded: str) -> dict[str, Path]:
    """`downloaded` is one more directory of data, or empty."""
    found: dict[str, Path] = {}
    directories = data_directories() + ([Path(downloaded)] if downloaded else [])
    for directory in filter(lambda it: os.access(it / "kernels", os.R_OK), directories):
        for file in sorted(directory.glob("kernels/*/kernel.json")):
            found.setdefault(file.parent.name.lower(), file)
    return found


def read_spec(file: Path) -> dict[str, Any]:
    spec = {"language": "", "env": {}, **json.loads(file.read_bytes())}
    if not spec.get("argv"):
        raise ValueError("it has no `argv`")
    return {**spec, "language": str(spec["language"]).lower(), "directory": str(file.parent)}


def find_spec(name: str, downloaded: str) -> dict[str, Any] | None:
    """The kernel of this name, or else the first for the language of this name."""
    found = installed(downloaded)
    for file in [found[name]] if name in found else found.values():
        try:
            spec = read_spec(file)
        except (OSError, ValueError, TypeError) as error:
            if name in found:
                sys.exit(f"cannot use {file}: {error}")
            continue
        if name in found or spec["language"] == name:
            return spec
    return None
