"""Shows values, tables and pictures."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .link import Link, attempt, encode, flush, load
    from .rich import DisplayHandle, figure_forms, image_png, plotly_forms, readable_forms

MAX_FORM_BYTES = 24 << 20
MAX_MESSAGE_BYTES = 32 << 20
PICTURES = {"png": "image/png", "jpeg": "image/jpeg"}
BITMAPS = (*PICTURES.values(), "image/gif", "image/webp")
FORMS = {
    **PICTURES,
    "html": "text/html",
    "markdown": "text/markdown",
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
    "latex": "text/latex",
    "json": "application/json",
    "javascript": "application/javascript",
}


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a value cannot be of a class that has not been loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Display:
    """Turns values into the forms that a notebook would show."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.all_forms = False

    def display(
        self, *values: object, raw: bool = False, display_id: object = None, **_: object
    ) -> DisplayHandle | None:
        """Shows values, such as tables and pictures, in the middle of a cell."""
        for value in values:
            if raw and isinstance(value, dict):
                self.send("display", value)
            else:
                self.send("display", self.forms(value))
        if not display_id:
            return None
        load(b"rich")
        return DisplayHandle(self)

    def send(self, kind: str, forms: dict[str, Any]) -> None:
        if not self.all_forms and "text/plain" not in forms:
            load(b"rich")
            forms = readable_forms(None, forms)
        fields, room = [], MAX_MESSAGE_BYTES - 4096
        for name, value in forms.items():
            if not (self.all_forms or name == "text/plain" or name in BITMAPS):
                continue
            is_text = self.all_forms and name in BITMAPS and name not in PICTURES.values()
            data = self.serialise("" if is_text else name, value)
            if name == "text/plain" and len(data) > MAX_FORM_BYTES // 4:
                kept = MAX_FORM_BYTES // 8
                gap = b"\n[%d bytes omitted]\n" % (len(data) - 2 * kept)
                data = data[:kept] + gap + data[-kept:]
            if len(data) > min(MAX_FORM_BYTES, room):
                print(f"[{len(data)} bytes of {name} are too many to show]", file=sys.stderr)
                continue
            room -= len(data) + len(name) + 8
            fields += [encode(name), data]
        flush()
        self.link.send(kind, *fields)

    def error(self, name: str, value: str, traceback: str) -> None:
        kept = MAX_FORM_BYTES // 64
        value, traceback = (
            it if len(it) <= 2 * kept else f"{it[:kept]}\n[...]\n{it[-kept:]}"
            for it in (value, traceback)
        )
        flush()
        self.link.send("error", name[:1000], value, traceback)

    @staticmethod
    def serialise(name: str, value: Any) -> bytes:
        if isinstance(value, str) and name in (*BITMAPS, "application/pdf"):
            import binascii

            return attempt(binascii.a2b_base64, value) or b""
        if isinstance(value, (str, bytes)):
            return encode(value)
        import json

        # By way of text, since JSON has no NaN.
        text = json.dumps(value, default=str, skipkeys=True)
        return encode(json.dumps(json.loads(text, parse_constant=lambda _: None)))

    def forms(self, value: Any) -> dict[str, Any]:
        if is_instance(value, "plotly.basedatatypes", "BaseFigure"):
            load(b"rich")
            return plotly_forms(value, self.all_forms)
        # The E2B API gives a string without its quotes.
        text = value if self.all_forms and type(value) is str else repr(value)
        forms: dict[str, Any] = {"text/plain": text}
        if is_instance(value, "matplotlib.figure", "Figure"):
            load(b"rich")
            return {**forms, **figure_forms(value, self.all_forms)}
        if is_instance(value, "PIL.Image", "Image"):
            load(b"rich")
            return {**forms, "image/png": image_png(value, self.all_forms)}
        # Such a text says nothing, so another form has to.
        is_opaque = not self.all_forms and text.endswith((">", "(...)")) and "\n" not in text
        # On the class, since some objects make up any attribute that is asked for.
        bundle = attempt(getattr(type(value), "_repr_mimebundle_", None), value, None, None)
        bundle = bundle[0] if isinstance(bundle, tuple) and bundle else bundle
        forms.update(bundle if isinstance(bundle, dict) else {})
        for short, name in (FORMS if self.all_forms or is_opaque else PICTURES).items():
            method = getattr(type(value), f"_repr_{short}_", None)
            form = attempt(method, value) if method and name not in forms else None
            if form is not None:
                forms[name] = form[0] if isinstance(form, tuple) and form else form
        if is_opaque and len(forms) > 1:
            load(b"rich")
            return readable_forms(value, forms)
        if self.all_forms and is_instance(value, "pandas", "DataFrame"):
            columns = attempt(value.to_dict, orient="list") or {}
            forms["e2b/data"] = {str(name): column for name, column in columns.items()}
        elif self.all_forms and type(value) in (dict, list):
            plain = attempt(self.serialise, "application/json", value)
            forms.update({"application/json": plain} if plain else {})
        return forms

    def show_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None or not hasattr(pyplot, "get_fignums"):
            return
        for figure in [pyplot.figure(number) for number in pyplot.get_fignums()]:
            if len(figure.get_children()) > 1:
                self.display(figure)
            pyplot.close(figure)

    def adapters(self) -> dict[str, Callable[[Any], object]]:
        """What makes each library show its output here, by the module that must be loaded first."""

        def tables(pandas: Any) -> None:
            for name, value in (("max_columns", 50), ("width", 200), ("max_colwidth", 100)):
                pandas.set_option(f"display.{name}", value)

        def show_self(value: object, *_: object, **__: object) -> None:
            self.display(value)

        def show_plotly(figure: Any, *_: object, **__: object) -> None:
            self.display(__import__("plotly.graph_objects").graph_objects.Figure(figure))

        def publish(data: object, *_: object, **__: object) -> None:
            self.display(data, raw=True)

        def notebook(module: Any) -> None:
            vars(module).update(display=self.display, publish_display_data=publish)
            # Output cannot be taken back, so an updated display is shown anew too.
            module.clear_output = lambda wait=False: None

        def images(module: Any) -> None:
            from functools import wraps

            save = module.Image.save

            # E2B shows every image that is saved by name, which includes matplotlib's `savefig`.
            @wraps(save)
            def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
                save(image, fp, *arguments, **options)
                if self.all_forms and isinstance(fp, str):
                    attempt(self.display, image)

            module.Image.show, module.Image.save = show_self, save_and_show

        def progress_bars(widgets: Any) -> None:
            plain = sys.modules["tqdm.std"]
            vars(widgets).update(tqdm=plain.tqdm, tqdm_notebook=plain.tqdm, trange=plain.trange)

        return {
            "pandas": tables,
            "tqdm.notebook": progress_bars,
            "plotly.offline": lambda it: setattr(it, "init_notebook_mode", lambda *_, **__: None),
            "matplotlib.pyplot": lambda it: setattr(
                it, "show", lambda *_, **__: self.show_figures()
            ),
            "matplotlib.figure": lambda it: setattr(it.Figure, "show", show_self),
            "PIL.Image": images,
            "plotly.io._renderers": lambda it: setattr(it, "show", show_plotly),
            "IPython.core.display_functions": notebook,
            "IPython.display": notebook,
        }
