"""Keeps imports in step with what is installed or rewritten while the interpreter runs."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .link import attempt


class Imports:
    """Adapts some modules once they are loaded, and finds what pip has installed meanwhile."""

    def __init__(self, adapters: dict[str, Callable[[Any], object]]) -> None:
        self.adapters = adapters
        site = sys.modules.get("site")
        self.user_site = site.USER_SITE if site and site.ENABLE_USER_SITE else None
        for name in [name for name in adapters if name in sys.modules]:
            attempt(adapters.pop(name), sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self.user_site and not path and os.path.isdir(self.user_site):
            if self.user_site not in sys.path:
                add_site(self.user_site)
            self.user_site = None
        if name not in self.adapters:
            return None
        others = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        loader: Any = spec and spec.loader
        # Other kinds of loader serve more than one module.
        if type(loader).__name__ == "SourceFileLoader":
            load = loader.exec_module

            def load_and_adapt(module: ModuleType) -> None:
                load(module)
                attempt(self.adapters[name], module)

            loader.exec_module = load_and_adapt
        return spec


def first_site() -> int:
    """Where in sys.path the standard library ends."""
    ends = [at + 1 for at, path in enumerate(sys.path) if path.endswith("lib-dynload")]
    return ends[0] if ends else len(sys.path)


def add_site(directory: str) -> None:
    """Puts a directory of packages before the others, but after the workspace."""
    import site

    sys.path.insert(max(first_site(), sys.path.index("") + 1 if "" in sys.path else 0), directory)
    site.addsitedir(directory)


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
