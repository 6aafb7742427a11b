"""The few of IPython's escapes that people write by habit."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import flush


def shell(command: str) -> None:
    """Runs a `!` line. As in IPython, `{name}` and `$name` may stand for a variable."""
    import re

    caller = sys._getframe(1)
    known = {**caller.f_globals, **caller.f_locals}
    flush()
    pattern = r"(?<!\$)\{(\w+)\}|\$(\w+)"
    status = os.system(re.sub(pattern, lambda it: str(known.get(it[1] or it[2], it[0])), command))
    if status:
        print(f"[the command exited with {os.waitstatus_to_exitcode(status)}]", file=sys.stderr)


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def without_magic(line: str) -> str | None:
    """The Python for a line with an escape."""
    text, indent = line.strip(), indent_of(line)
    if text.startswith("%pip "):
        text = f"!python3 -m {text[1:]}"
    if text.startswith("!"):
        return f"{indent}__shell__({text[1:]!r})"
    return f"{indent}pass" if text.startswith("%matplotlib") else None
