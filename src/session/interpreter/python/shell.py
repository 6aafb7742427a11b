"""What `get_ipython()` returns."""

from __future__ import annotations

import ast
import importlib
import os
import re
import shutil
import subprocess
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .kernel import Kernel
    from .link import attempt, flush
    from .magics import CELL_MAGICS, LINE_MAGICS, TAKE_CODE
    from .syntax import expand, translate

CLOCK_TICK = 0.02  # A file's time can lag behind the clock by this many seconds.


class UsageError(Exception):
    __module__ = "builtins"  # So that a traceback gives only its name.


class SList(list[str]):
    """The lines of a command's output."""

    __module__ = "builtins"
    s = spstr = property(" ".join)
    n = nlstr = property("\n".join)
    l = property(list)  # noqa: E741

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def grep(self, pattern: str, prune: bool = False) -> SList:
        return SList(it for it in self if bool(re.search(pattern, it, re.IGNORECASE)) != prune)

    def fields(self, *numbers: int) -> list[Any]:
        rows = [line.split() for line in self]
        if not numbers:
            return rows
        picked = ([row[at] for at in numbers if -len(row) <= at < len(row)] for row in rows)
        return SList(" ".join(row) for row in picked if row)


def calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


class Shell:
    """As much of IPython's `InteractiveShell` as cells use."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.user_ns = kernel, kernel.namespace
        self.config: dict[str, Any] = {}
        self.magics = {"line": dict(LINE_MAGICS), "cell": dict(CELL_MAGICS)}
        self.ast_node_interactivity = "last_expr"
        self.reloaded_at: float | None = None  # Set while %autoreload is on.
        self.stand_ins: list[str] = []

    def translate(self, source: str, parse: Callable[[str], Any]) -> str:
        return translate(source, parse, self.magics["line"].keys() - self.user_ns.keys())

    def before_cell(self) -> None:
        # IPython itself may have been installed meanwhile.
        while self.stand_ins:
            sys.modules.pop(self.stand_ins.pop(), None)
        if self.reloaded_at is not None:
            self.reload_changed()

    def show_expressions(self, tree: ast.Module) -> None:
        """Follows `InteractiveShell.ast_node_interactivity = "all"`."""
        ipythons = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", 0)
        if "all" not in (getattr(it, "ast_node_interactivity", "") for it in (self, ipythons)):
            return
        show = "lambda it: None if it is None else __import__('builtins').display(it)"
        for statement in tree.body:
            if isinstance(statement, ast.Expr):
                call = ast.Call(ast.parse(show, mode="eval").body, [statement.value], [])
                statement.value = ast.copy_location(call, statement)

    def reload_changed(self) -> None:
        """Reloads the user's own modules that have changed, and rebinds what came from them."""
        since, self.reloaded_at = self.reloaded_at or 0, time.time()
        for module in list(sys.modules.values()):
            scope = attempt(object.__getattribute__, module, "__dict__") or {}
            path = scope.get("__file__") or ""
            is_users = path.endswith(".py") and "/lib/python" not in path and scope.get("__spec__")
            if not is_users or (attempt(os.path.getmtime, path) or 0) < since - CLOCK_TICK:
                continue
            old = {id(it): (name, it) for name, it in scope.items() if callable(it)}
            attempt(os.remove, scope.get("__cached__"))
            try:
                importlib.reload(module)
            except Exception as error:
                print(f"[{module.__name__} was not reloaded: {error!r}]", file=sys.stderr)
                continue
            for name, value in list(self.user_ns.items()):
                if id(value) in old:
                    self.user_ns[name] = scope.get(old[id(value)][0], value)
                elif id(type(value)) in old and (new := scope.get(old[id(type(value))][0])):
                    attempt(setattr, value, "__class__", new)

    def scope(self) -> dict[str, Any]:
        """The variables where the magic stands."""
        return {**self.user_ns, **calling_frame().f_locals}

    def var_expand(self, text: str) -> str:
        return expand(text, self.scope())

    def parse(self, code: str, lines_below: int) -> tuple[Any, str]:
        """Gives code in a magic the place that it has in its cell."""
        frame = calling_frame()
        name, padding = frame.f_code.co_filename, "\n" * (frame.f_lineno - 1 + lines_below)
        return self.kernel.parse(padding + code, name), name

    def evaluate(self, code: str, lines_below: int = 0) -> Any:
        return self.kernel.run_tree(*self.parse(code, lines_below), calling_frame().f_locals)

    def run_cell(self, code: str, **_: object) -> None:
        value = self.kernel.run_tree(self.kernel.parse(code, "<run_cell>"), "<run_cell>")
        if value is not None:
            self.kernel.shown.display(value)

    def run_command(self, command: str, **options: Any) -> subprocess.CompletedProcess[Any]:
        flush()
        done = subprocess.run([shutil.which("bash") or "/bin/sh", "-c", command], **options)
        self.user_ns["_exit_code"] = done.returncode
        importlib.invalidate_caches()
        return done

    def system_raw(self, command: str) -> None:
        if code := self.run_command(command).returncode:
            print(f"[the command exited with {code}]", file=sys.stderr)

    def system(self, command: str) -> None:
        self.system_raw(self.var_expand(command))

    def output_of(self, command: str) -> SList:
        done = self.run_command(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return SList(done.stdout.decode(errors="replace").splitlines())

    def getoutput(self, command: str) -> SList:
        return self.output_of(self.var_expand(command))

    def register_magic_function(
        self, function: Any, magic_kind: str = "line", magic_name: str | None = None
    ) -> None:
        for kind in magic_kind.split("_"):
            self.magics[kind][magic_name or function.__name__] = lambda _, *it: function(*it)

    def run_line_magic(self, name: str, line: str) -> Any:
        if name.startswith("%"):
            raise UsageError(f"%{name} is a cell magic; make it the first line of its own cell")
        return self.run_magic("line", name, line)

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        return self.run_magic("cell", name, line, cell if cell.endswith("\n") else f"{cell}\n")

    def magic(self, line: str) -> Any:
        return self.run_line_magic(*line.removeprefix("%").partition(" ")[::2])

    def run_magic(self, kind: str, name: str, line: str, *cell: str) -> Any:
        magics, prefix = self.magics[kind], "%" if kind == "line" else "%%"
        if name not in magics:
            known = " ".join(prefix + it for it in sorted(magics))
            raise UsageError(
                f"there is no {prefix}{name} here; write Python, or use one of {known}"
            )
        line = line if name in TAKE_CODE else self.var_expand(line)
        return magics[name](self, line.strip(), *cell)
