"""The hook that every import passes through."""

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

    def __init__(
        self, adapters: dict[str, Callable[[Any], object]], stand_in: Callable[[], Any]
    ) -> None:
        self.adapters, self.stand_in = adapters, stand_in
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
        if spec is None and name == "IPython":
            spec = self.stand_in()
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
