"""Makes a picture, or else a text, of figures and of what a notebook leaves to the browser."""

from __future__ import annotations

import io
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .display import BITMAPS, Display, is_instance
    from .link import attempt, encode

TEXT_FORMS = ("text/markdown", "text/latex", "application/json", "text/html")
NEEDS_A_BROWSER = ("<script", "<iframe", "<audio", "<video", "<img", "<svg", "<canvas")
MAX_PICTURE_SIDE = 2000  # Models refuse much larger ones.
MAX_TRACES = 10


class DisplayHandle:
    """Output cannot be taken back, so an update is shown below it."""

    def __init__(self, shown: Display) -> None:
        self.shown = shown

    def display(self, value: object, **options: Any) -> None:
        self.shown.display(value, **options)

    update = display


def figure_forms(figure: Any, all_forms: bool) -> dict[str, Any]:
    dpi = min(figure.dpi, MAX_PICTURE_SIDE / max(figure.get_size_inches()))
    png = io.BytesIO()
    try:
        figure.savefig(png, format="png", dpi=dpi, bbox_inches="tight")
        chart = attempt(chart_data, figure) if all_forms else None
    finally:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    return {"image/png": png.getvalue(), **({"e2b/chart": chart} if chart else {})}


def chart_data(figure: Any) -> Any:
    import warnings

    # Its warnings are about its own types, and not about the cell.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return __import__("e2b_charts").chart_figure_to_dict(figure)


def image_png(image: Any, all_forms: bool) -> bytes:
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = image.convert("RGBA" if "A" in image.mode.upper()[-1] else "RGB")
    if max(image.size) > MAX_PICTURE_SIDE and not all_forms:
        image = image.copy()
        image.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE))
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


def no_picture(cause: str) -> str:
    return f"[no picture: {cause}; draw it with matplotlib, or save it to a file for the user]"


def readable_forms(value: Any, forms: dict[str, Any]) -> dict[str, Any]:
    """For a reader that takes only text and bitmaps."""
    if any(name in forms for name in BITMAPS):
        return forms
    if is_instance(value, "pandas.io.formats.style", "Styler"):
        return {"text/plain": attempt(value.to_string) or repr(value.data)}
    for name in filter(forms.__contains__, TEXT_FORMS):
        text = Display.serialise(name, forms[name]).decode(errors="replace")
        if name != "text/html" or not any(tag in text.lower() for tag in NEEDS_A_BROWSER):
            return {"text/plain": text}
    if forms.keys() <= {"text/plain"}:
        return forms
    png, cause = None, "only a browser can show this"
    if "image/svg+xml" in forms:
        png = attempt(lambda: __import__("cairosvg").svg2png(encode(forms["image/svg+xml"])))
        cause = "SVG needs the package cairosvg"
    elif is_instance(value, "altair", "TopLevelMixin"):
        attempt(value.save, file := io.BytesIO(), format="png")
        png, cause = file.getvalue(), "Altair needs the package vl-convert-python"
    text = forms.get("text/plain", "")
    if png:
        return {"text/plain": text, "image/png": png}
    return {"text/plain": f"{text}\n{no_picture(cause)}".lstrip()}


def plotly_forms(figure: Any, all_forms: bool) -> dict[str, Any]:
    """Its `repr` is all of its data, so a summary takes that place."""
    from importlib.util import find_spec

    def describe(trace: Any) -> str:
        columns = (getattr(trace, it, None) for it in ("x", "y", "z", "values", "r", "lat"))
        count = max(attempt(len, it) or 0 for it in columns)
        words = [trace.type, trace.name and repr(trace.name), f"of {count} points" * (count > 0)]
        return " ".join(filter(None, words))

    traces = [describe(it) for it in figure.data[:MAX_TRACES]]
    traces += [f"{len(figure.data) - MAX_TRACES} more"] * (len(figure.data) > MAX_TRACES)
    title = figure.layout.title.text
    text = f"<plotly figure{f' {title!r}' if title else ''}: {', '.join(traces) or 'empty'}>"
    forms: dict[str, Any] = {"text/plain": text}
    if all_forms:
        forms["application/vnd.plotly.v1+json"] = figure.to_json()
        forms["text/html"] = figure.to_html(include_plotlyjs="cdn", full_html=False)
    cause = "plotly needs the package kaleido, and Chrome"
    if find_spec("kaleido"):
        try:
            return {**forms, "image/png": figure.to_image(format="png")}
        except Exception as error:
            cause = f"kaleido failed: {' '.join(str(error).split()):.200}"
    return {**forms, "text/plain": f"{text}\n{no_picture(cause)}"}
