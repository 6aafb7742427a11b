"""Makes the imports of `--preload`. standby.rs is the other side."""

from __future__ import annotations

import os
import sys
import time
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from .imports import first_site
    from .link import attempt, flush

    Stamp = tuple[int, int, int] | None


def import_modules(names: list[str]) -> bool:
    """Returns whether all could be imported."""
    has_all = True
    for name in names:
        try:
            __import__(name)
        except BaseException as error:
            cause = f"{type(error).__name__}: {attempt(str, error)}"
            print(f"tideyard: --preload could not import {name} ({cause})", file=sys.stderr)
            has_all = False
    flush()
    return has_all


def stamp(path: str) -> Stamp:
    status = attempt(os.stat, path)
    return status and (status.st_ctime_ns, status.st_ino, status.st_size)


class EarlyImports:
    """Imports that are made before a context is asked for, and what their outcome depended on."""

    def __init__(self, names: list[str], immutable: str) -> None:
        self.began = time.time_ns()
        self.sought: set[str] = set()
        self.submodules: dict[str, Iterable[object]] = {}  # Where each was sought.
        # Nobody has asked to run the workspace's code yet.
        sys.path.remove("")
        sys.meta_path.insert(0, self)
        self.has_all = import_modules(names)
        sys.meta_path.remove(self)
        sys.path.insert(first_site(), "")
        # The standard library comes before the workspace.
        self.sought -= sys.modules.keys() & getattr(sys, "stdlib_module_names", ())
        self.fonts = {path: stamp(path) for path in font_directories()}
        paths = (*python_paths(), *matplotlib_paths(), *self.missing_submodules())
        self.stamps = {path: stamp(path) for path in paths if not path.startswith(immutable)}

    def find_spec(self, name: str, path: Iterable[object] | None, target: object = None) -> None:
        if path is None:
            self.sought.add(name)
        else:
            self.submodules[name] = path

    def missing_submodules(self) -> Iterator[str]:
        """Where those would be that a package has tried to import, and has done without."""
        for name in self.submodules.keys() - sys.modules.keys():
            for directory in attempt(list, self.submodules[name]) or []:
                stem = f"{directory}/{name.rpartition('.')[2]}"
                yield from (f"{stem}.py", f"{stem}/__init__.py")

    def are_current(self) -> bool:
        """Whether an interpreter that started now would import the same."""
        if not self.is_unchanged(self.fonts):
            self.remove_font_list()
            return False
        if not self.has_all:  # What an import has failed on may have been mended, wherever it is.
            return False
        for name in self.sought & {entry.partition(".")[0] for entry in os.listdir()}:
            spec = PathFinder.find_spec(name, [""])
            # A plain directory, such as a project's packaging/, shadows nothing.
            if spec and (spec.origin or name not in sys.modules):
                return False
        return self.is_unchanged(self.stamps)

    def is_unchanged(self, stamps: dict[str, Stamp]) -> bool:
        return not any(
            stamp(path) != then or (then and then[0] >= self.began) for path, then in stamps.items()
        )

    def remove_font_list(self) -> None:
        """matplotlib lists the fonts only once. Had we not done so, it would find the new ones."""
        for entry in os.scandir(sys.modules["matplotlib"].get_cachedir()):
            if entry.name.startswith("fontlist") and entry.stat().st_ctime_ns >= self.began:
                os.remove(entry)


def python_paths() -> Iterator[str]:
    """What chooses the interpreter, where it looks for modules, and those that it has."""
    yield from (f"{directory}/python3" for directory in os.get_exec_path())
    yield from (".python-version", f"{sys.prefix}/pyvenv.cfg")
    for directory in filter(None, [*sys.path, getattr(sys.modules.get("site"), "USER_SITE", "")]):
        yield directory
        entries = attempt(os.listdir, directory) or []
        yield from (f"{directory}/{name}" for name in entries if name.endswith(".pth"))
    for module in list(sys.modules.values()):
        # Not getattr, which would load a lazy module.
        file = (attempt(object.__getattribute__, module, "__dict__") or {}).get("__file__")
        if isinstance(file, str):
            yield file


def matplotlib_paths() -> Iterator[str]:
    """The settings that it reads as it is imported."""
    if directory := attempt(getattr(sys.modules.get("matplotlib"), "get_configdir", None)):
        chosen = os.getenv("MATPLOTLIBRC", ".")
        yield from ("matplotlibrc", f"{chosen}/matplotlibrc", f"{directory}/matplotlibrc")
        yield from [] if os.path.isdir(chosen) else [chosen]
        styles = f"{directory}/stylelib"
        yield from (styles, *(f"{styles}/{name}" for name in attempt(os.listdir, styles) or []))


def font_directories() -> Iterator[str]:
    for top in getattr(sys.modules.get("matplotlib.font_manager"), "X11FontDirectories", ()):
        yield from (top, *(directory for directory, _, _ in os.walk(top)))
