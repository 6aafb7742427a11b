"""Keeps imports in step with what is installed or rewritten while the interpreter runs."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .imports import add_site
    from .link import attempt


def add_packages(site: str) -> None:
    """Makes a set that was installed for a caller usable here, and in what is started from here."""
    if site not in sys.path:
        for name, entry in (("PATH", site.rsplit("/", 3)[0] + "/bin"), ("PYTHONPATH", site)):
            os.environ[name] = ":".join(filter(None, [entry, os.getenv(name)]))
    sys.path[:] = [path for path in sys.path if path != site]
    add_site(site)
    for entry in os.listdir(site):
        if entry.endswith(".dist-info") and attempt(is_outdated, site, entry):
            name = entry.removesuffix(".dist-info")
            note = f"[{name} is installed, but another version stays imported until a restart]"
            print(note, file=sys.stderr)


def is_outdated(site: str, info: str) -> bool:
    """Whether a module of this package has been imported from where another version of it is."""
    with open(f"{site}/{info}/RECORD", encoding="utf-8") as record:
        names = {line.split(",")[0].split("/")[0].removesuffix(".py") for line in record}
    for name in names & sys.modules.keys():
        file = getattr(sys.modules[name], "__file__", None) or ""
        place = file.removesuffix("/__init__.py").rpartition("/")[0]
        if place and not os.path.exists(f"{place}/{info}"):
            return True
    return False


def forget_module(path: str) -> None:
    """Makes the next import read a file anew. Its bytecode tells times only to the second."""
    from importlib.util import cache_from_source

    attempt(os.remove, cache_from_source(path))
    for name, module in list(sys.modules.items()):
        # Not getattr, which would load a lazy module.
        scope = attempt(object.__getattribute__, module, "__dict__") or {}
        if name != "__main__" and scope.get("__file__") == path:
            del sys.modules[name]
