"""Stands in for the parts of IPython that cells import, where it is not installed."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .display import FORMS
    from .kernel import Kernel
    from .link import encode

MARKUP = ("HTML", "JSON", "Javascript", "Latex", "Markdown", "SVG")
EMBEDDED = ("Audio", "IFrame", "Video", "YouTubeVideo")
SIGNATURES = {b"\x89P": "png", b"\xff\xd8": "jpeg", b"GI": "gif", b"RI": "webp"}


class DisplayObject:
    form = "text/plain"

    def __init__(
        self, data: Any = None, url: Any = None, filename: Any = None, *_: object, **__: object
    ) -> None:
        if isinstance(data, str) and data.startswith(("http://", "https://")):
            data, url = None, data
        elif isinstance(data, (str, os.PathLike)) and os.path.isfile(data):
            filename = data
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read()
        self.data, self.url, self.filename = data, url, filename

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"

    def _repr_mimebundle_(self, *_: object, **__: object) -> dict[str, Any]:
        if self.data is None:
            return {"text/html": f'<iframe src="{self.url}"></iframe>'}
        return {self.form: self.data}


class Image(DisplayObject):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if isinstance(self.data, (str, os.PathLike)):
            raise FileNotFoundError(f"No such file or directory: {os.fspath(self.data)!r}")

    def _repr_mimebundle_(self, *_: object, **__: object) -> dict[str, Any]:
        if self.data is None:
            return {"text/html": f'<img src="{self.url}"/>'}
        return {f"image/{SIGNATURES.get(bytes(self.data[:2]), 'png')}": bytes(self.data)}


class Math(DisplayObject):
    def _repr_mimebundle_(self, *_: object, **__: object) -> dict[str, Any]:
        return {"text/latex": b"$\\displaystyle %s$" % encode(self.data).strip(b"$")}


class Embedded:
    """What only a browser can play."""

    def __init__(self, source: object = "", *_: object, **__: object) -> None:
        self.source = source if isinstance(source, str) else ""

    def __repr__(self) -> str:
        return f"<IPython.lib.display.{type(self).__name__} object>"

    def _repr_html_(self) -> str:
        return f'<iframe src="{self.source}"></iframe>'


class StandIn:
    """The loader of the package, which brings all of its modules."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.shell = kernel, kernel.notebook()

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def display_module(self) -> dict[str, Any]:
        display = self.kernel.shown.display

        def display_as(form: str) -> Callable[..., object]:
            def show(*values: object, raw: bool = False, **_: object) -> None:
                display(*({form: it} if raw else it for it in values), raw=raw)

            return show

        def update_display(value: object, **_: object) -> None:
            display(value)

        markup = {name: FORMS[name.lower()] for name in MARKUP}
        markup.update(dict.fromkeys(("Code", "Pretty"), "text/plain"))
        return {
            **{name: type(name, (DisplayObject,), {"form": it}) for name, it in markup.items()},
            **{name: type(name, (Embedded,), {}) for name in EMBEDDED},
            **{f"display_{name}": display_as(form) for name, form in FORMS.items()},
            "DisplayObject": DisplayObject,
            "FileLink": os.path.abspath,
            "Image": Image,
            "Math": Math,
            "update_display": update_display,
        }

    def magic_module(self) -> dict[str, Any]:
        def decorator(kind: str) -> Callable[..., Any]:
            def register(function: Any, name: str | None = None) -> Any:
                if isinstance(function, str):
                    return lambda it: register(it, function)
                self.shell.register_magic_function(function, kind, name)
                return function

            return register

        return {f"register_{it}_magic": decorator(it) for it in ("line", "cell", "line_cell")}

    def exec_module(self, package: ModuleType) -> None:
        display, entry = ModuleType("IPython.display"), {"get_ipython": self.kernel.get_ipython}
        vars(display).update(self.display_module())
        self.kernel.shown.adapters()["IPython.display"](display)
        names = {name: it for name, it in vars(display).items() if not name.startswith("_")}
        # Libraries ask for the version of whatever IPython has been imported.
        vars(package).update(entry, version_info=(9, 0, 0, ""), __version__="9.0.0+stand.in")
        self.shell.stand_ins.append("IPython")
        for path, members in {
            "IPython.display": names,
            "IPython.core": {"__path__": []},
            "IPython.core.display": names,
            "IPython.core.getipython": entry,
            "IPython.core.interactiveshell": {"InteractiveShell": self.shell},
            "IPython.core.magic": self.magic_module(),
        }.items():
            module = sys.modules[path] = ModuleType(path)
            vars(module).update(members, __spec__=ModuleSpec(path, None))
            parent, _, name = path.rpartition(".")
            setattr(sys.modules[parent], name, module)
            self.shell.stand_ins.append(path)


def stand_in_spec(kernel: Kernel) -> ModuleSpec | None:
    """Only for an `import` in the user's own code. A library, or `find_spec`, learns the truth."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals is globals() or "importlib._bootstrap" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    if any(it in frame.f_code.co_filename for it in ("/lib/python", "<frozen ")):
        return None
    loader: Any = StandIn(kernel)
    return ModuleSpec("IPython", loader, is_package=True)
