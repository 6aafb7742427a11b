"""Turns IPython's syntax into Python that calls `get_ipython()`."""

from __future__ import annotations

import ast
import functools
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from .link import attempt

ESCAPED_LINE = re.compile(
    r"""(?P<start>\s*(?:[\w.,\[\]()*'"\ ]+=\s*)?)(?P<escape>!!?(?!=)|%(?=%?\w))(?P<rest>.*)"""
)
HELP_LINE = re.compile(r"(\s*)(\?{0,2})([\w.]+)(\?{0,2})\s*")
CELL_MAGIC = re.compile(r"((?:[ \t]*(?:#.*)?\r?\n)*)[ \t]*%%(\S+)(.*)\n?")
FIELD = re.compile(r"\{\{(.*?)\}\}|(?<!\$)\{([^{}]+)\}|\$(\$?)([A-Za-z_]\w*(?:\.\w+)*)")


def translate(source: str, parse: Callable[[str], Any], line_magics: Container[str]) -> str:
    """Leaves each statement on its line, so that tracebacks quote the right one."""
    if cell := CELL_MAGIC.match(source):
        arguments = (cell[2], cell[3].strip(), source[cell.end() :])
        return f"{cell[1]}get_ipython().run_cell_magic{arguments!r}"
    word, _, rest = source.strip().partition(" ")
    if word in line_magics and "\n" not in rest and not rest.startswith(("=", "(")):
        return f"get_ipython().run_line_magic{(word, rest)!r}"
    lines = source.split("\n")
    if not any(map(translate_line, lines)):
        return source
    # IPython's would move the lines after a continued one up.
    if "\\\n" not in source and (transformer := attempt(ipythons_transformer)):
        blank = next(number for number, line in enumerate(lines) if line.strip())
        return "\n" * blank + str(transformer.transform_cell("\n".join(lines[blank:])))
    # Python's own parser tells an escape from the same text in a string or an expression.
    while True:
        try:
            parse("\n".join(lines))
        except SyntaxError as error:
            start = end = (error.lineno or 0) - 1
            while start > 0 and lines[start - 1].endswith("\\"):
                start -= 1
            while end < len(lines) - 1 and lines[end].endswith("\\"):
                end += 1
            joined = " ".join(it.removesuffix("\\") for it in lines[start : end + 1])
            if python := translate_line(joined):
                lines[start : end + 1] = [python] + [""] * (end - start)
                continue
        return "\n".join(lines)


def translate_line(line: str) -> str | None:
    if (asked := HELP_LINE.fullmatch(line)) and (marks := asked[2] or asked[4]):
        magic = "pinfo" if marks == "?" else "pinfo2"
        return f"{asked[1]}get_ipython().run_line_magic{(magic, asked[3])!r}"
    found = ESCAPED_LINE.fullmatch(line.rstrip())
    if not found:
        return None
    start, escape, rest = found.groups()
    if escape == "%":
        name, _, arguments = rest.partition(" ")
        return f"{start}get_ipython().run_line_magic{(name, arguments)!r}"
    method = "getoutput" if escape == "!!" or start.strip() else "system"
    return f"{start}get_ipython().{method}({rest!r})"


@functools.cache
def ipythons_transformer() -> Any:
    """Leaves IPython's `__init__` unrun, which would import its whole terminal application."""
    from importlib import import_module, util

    before, spec = set(sys.modules), util.find_spec("IPython")
    if spec is None:
        raise ModuleNotFoundError("IPython")
    sys.modules.setdefault("IPython", util.module_from_spec(spec))
    try:
        return import_module("IPython.core.inputtransformer2").TransformerManager()
    finally:
        if "IPython" not in before:
            for name in [it for it in sys.modules if it.partition(".")[0] == "IPython"]:
                del sys.modules[name]


def expand(text: str, scope: dict[str, Any]) -> str:
    """Fills in `{expression}` and `$name`. What Python cannot fill in stays, for the shell."""

    def braces(field: str) -> str | None:
        tree: Any = ast.parse(f'f"""{{{field}}}"""', mode="eval")
        expression = tree.body.values[0].value
        # These are JSON, the shell's `{a,b}` and awk's `{print}`.
        is_command = isinstance(expression, ast.Name) and callable(eval(expression.id, scope))
        if is_command or isinstance(expression, (ast.Constant, ast.Tuple)):
            return None
        return str(eval(compile(tree, "<field>", "eval"), scope))

    def fill(found: re.Match[str]) -> str:
        doubled, field, escaped, path = found.groups()
        if doubled is not None:
            return f"{{{doubled}}}"
        if field:
            filled = attempt(braces, field)
            return found[0] if filled is None else str(filled)
        if escaped:
            return f"${path}"
        name, *attributes = path.split(".")
        if name not in scope or text.count("'", found.end()) % 2:
            return found[0]
        value = scope[name]
        while attributes and not callable(getattr(value, attributes[0], callable)):
            value = getattr(value, attributes.pop(0))
        return ".".join([str(value), *attributes])

    return FIELD.sub(fill, text)
