"""Runs cells in one namespace, as a notebook does."""

from __future__ import annotations
import __future__

import _ast
import _signal  # type: ignore[import-not-found]
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Coroutine
    from types import CodeType, FrameType, TracebackType
    from typing import Any

    from .changes import add_packages, forget_module
    from .display import Display
    from .imports import Imports, first_site
    from .link import Link, attempt, flush, load
    from .preload import EarlyImports, import_modules
    from .shell import Shell
    from .spawn import share_definitions
    from .stand_in import stand_in_spec

CO_COROUTINE = 0x80


class Kernel:
    def __init__(self) -> None:
        self.link = Link()
        self.shown = Display(self.link)
        self.namespace = vars(sys.modules["__main__"])
        self.sources: dict[str, str] = {}
        self.definitions: list[str] = []  # The cells that may have some, as plain Python.
        self.shell: Shell | None = None
        self.early: EarlyImports | None = None
        self.futures = 0
        self.loop: AbstractEventLoop | None = None
        self.interruptible = False
        # As in a notebook, a file in the workspace does not shadow the standard library.
        sys.path.insert(first_site(), "")
        sys.argv[:] = [""]
        adapters = {
            **self.shown.adapters(),
            "linecache": self.lend_sources,
            "multiprocessing.context": prefer_fork,
            "multiprocessing.spawn": self.adapt_spawn,
            "IPython": lambda it: setattr(it, "get_ipython", self.get_ipython),
        }
        sys.meta_path.insert(0, Imports(adapters, self.stand_in))
        vars(builtins)["display"] = self.shown.display
        for name, number in (("stdout", 1), ("stderr", 2)):
            stream = os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False)
            vars(sys).update({name: stream, f"__{name}__": stream})
        os.register_at_fork(before=flush)

    def serve(self) -> None:
        _signal.signal(_signal.SIGINT, self.interrupt)
        self.link.send("ready")
        while request := self.link.receive():
            if request[0] == b"park":  # park.py comes with the request, since few ever need it.
                scope: dict[str, Any] = {"__name__": __name__}
                exec(request[1], scope)
                scope["main"](self, request[3])
                continue
            cell = self.link.cell(request)
            if "preload" in cell:
                self.link.send("preloaded" if self.preload(cell) else "outdated")
                continue
            self.run(cell)
            if "last" in cell:
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
                return
            _signal.signal(_signal.SIGINT, self.interrupt)
            self.link.send("done", descriptor=self.link.stderr)
            self.link.send("done")

    def preload(self, request: dict[str, list[str]]) -> bool:
        """Returns whether this interpreter may serve a context."""
        load(b"preload")
        (step,), modules = request["preload"], request["modules"][0].split()
        if step == "check":
            early, self.early = self.early, None
            return bool(early and attempt(early.are_current))
        if step == "early":
            self.early = EarlyImports(modules, request["immutable"][0])
        else:
            import_modules(modules)
        _signal.signal(_signal.SIGINT, self.interrupt)
        return True

    def interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def lend_sources(self, linecache: Any) -> None:
        """Lets tracebacks, warnings and `inspect` quote a cell."""
        while self.sources:
            name, source = self.sources.popitem()
            lines = io.StringIO(source + "\n", newline=None).readlines()
            linecache.cache[name] = (len(source), None, lines, name)

    def notebook(self) -> Shell:
        """`get_ipython` is no builtin, since libraries would then draw widgets for a browser."""
        if self.shell is None:
            load(b"changes", b"syntax", b"shell", b"magics")
            self.shell = Shell(self)
        self.namespace.setdefault("get_ipython", self.notebook)
        return self.shell

    def get_ipython(self) -> Shell | None:
        """As the package IPython has it, where libraries find it too."""
        caller = sys._getframe(1).f_globals.get("__name__")
        return self.notebook() if caller in ("__main__", "IPython.core.magic") else None

    def stand_in(self) -> Any:
        load(b"stand_in")
        return stand_in_spec(self)

    def adapt_spawn(self, module: Any) -> None:
        load(b"spawn")
        share_definitions(self, module)

    def run(self, cell: dict[str, list[str]]) -> None:
        self.shown.all_forms = "all_forms" in cell
        if "packages" in cell or "rewritten" in cell:
            load(b"changes")
        for directory in cell.get("packages", []):
            add_packages(directory)
        for path in cell.get("rewritten", []):
            forget_module(path)
        variables = dict(it.split("=", 1) for it in cell.get("env", []))
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        if getattr(sys.stdin, "closed", False):  # As `exit()` leaves it.
            sys.stdin = io.StringIO()
        error = self.guarded(lambda: self.evaluate(cell))
        if os.getpid() != self.link.pid:
            # A fork that ran to the end of the cell must not take the next one.
            flush()
            code = error.code if isinstance(error, SystemExit) else error and 1
            os._exit(code if isinstance(code, int) else int(code is not None))
        if not isinstance(error, KeyboardInterrupt):
            drawing = self.guarded(self.shown.show_figures)
            error = error or drawing
        if error and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.report(error)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        flush()

    def guarded(self, work: Callable[[], None]) -> BaseException | None:
        try:
            try:
                self.interruptible = True
                work()
            finally:
                self.interruptible = False
        except BaseException as error:
            self.interruptible = False
            return error
        return None

    def evaluate(self, cell: dict[str, list[str]]) -> None:
        arguments = cell.get("argument", [])
        if "path" in cell:
            return self.run_script(cell["path"][0], arguments)
        sys.argv[:] = ["", *arguments]
        source, name = cell["code"][0], f"<cell {cell['count'][0]}>"
        self.sources[name] = source
        if "linecache" in sys.modules:
            self.lend_sources(sys.modules["linecache"])
        if "get_ipython" in source or "IPython" in source:
            self.notebook()
        if self.shell:
            self.shell.before_cell()
        value = self.run_tree(self.parse(source, name), name)
        if value is not None and not source.rstrip().endswith(";") and os.getpid() == self.link.pid:
            vars(builtins)["_"] = value
            self.shown.send("result", self.shown.forms(value))

    def run_tree(self, tree: Any, name: str, local: Any = None) -> Any:
        """Returns the value of the last statement, if that is an expression."""
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
        if self.shell:
            self.shell.show_expressions(tree)
        body = self.compile(tree, name, "exec")
        expression = last and self.compile(_ast.Expression(last.value), name, "eval")
        self.execute(body, local)
        return self.execute(expression, local) if expression else None

    def run_script(self, path: str, arguments: list[str]) -> None:
        directory = os.path.dirname(os.path.realpath(path))
        sys.argv[:] = [path, *arguments]
        sys.path[:] = [directory, *(it for it in sys.path if it != directory)]
        self.namespace["__file__"] = path
        with open(path, "rb") as script:
            source = script.read()
        self.execute(compile(source, path, "exec", _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True))

    def parse(self, source: str, name: str) -> Any:
        lines = source.removeprefix("\ufeff").split("\n")
        first = next((it for it in lines if it.strip() and not it.strip().startswith("#")), "")
        indent = first[: len(first) - len(first.lstrip())]
        python = "\n".join([line.removeprefix(indent) for line in lines])

        def tree_of(text: str) -> Any:
            return self.compile(text, name, "exec", _ast.PyCF_ONLY_AST)

        try:
            tree = tree_of(python)
        except SyntaxError:
            tree = None
        if tree is None:
            python = self.notebook().translate(python, tree_of)
            tree = tree_of(python)
        if "def " in python or "class " in python or "import " in python:
            self.definitions.append(python)
        return tree

    def compile(self, source: Any, name: str, mode: str, flags: int = 0) -> Any:
        flags |= self.futures | _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(source, name, mode, flags, True)
        self.futures |= getattr(code, "co_flags", 0) & __future__.annotations.compiler_flag
        return code

    def execute(self, code: CodeType, local: Any = None) -> Any:
        value = eval(code, self.namespace, local)
        return self.wait(value) if code.co_flags & CO_COROUTINE else value

    def wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """One loop serves all cells, so that what was made on it stays usable."""
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        except KeyboardInterrupt:
            if task.cancel():
                try:
                    self.loop.run_until_complete(task)
                except asyncio.CancelledError as cancelled:
                    raise KeyboardInterrupt().with_traceback(cancelled.__traceback__) from None
            raise

    def report(self, error: BaseException) -> None:
        value = attempt(str, error) or ""
        name = type(error).__name__
        text = attempt(self.traceback, error) or f"{name}: {value}\n"
        self.shown.error(name, value, text)

    def traceback(self, error: BaseException) -> str:
        import linecache
        import traceback

        self.lend_sources(linecache)
        pending: list[BaseException | None] = [error]
        seen = set()
        while pending:
            each = pending.pop()
            if each is not None and id(each) not in seen:
                seen.add(id(each))
                each.__traceback__ = users_frames(each.__traceback__)
                pending += [each.__cause__, each.__context__]
        if isinstance(error, SyntaxError) and error.text is None and error.filename:
            error.text = linecache.getline(error.filename, error.lineno or 0) or None
        return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def prefer_fork(context: Any) -> None:
    """Only a fork has all that the cells have made. It was the default until Python 3.14."""
    context._default_context._default_context = context._concrete_contexts["fork"]


def users_frames(entry: TracebackType | None) -> TracebackType | None:
    """Leaves out our own frames, and those of the event loop that we put around a cell."""
    kept: list[TracebackType] = []
    while entry:
        scope = entry.tb_frame.f_globals
        is_loop = not kept and str(scope.get("__name__")).startswith("asyncio.")
        if scope is not globals() and not is_loop:
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        each.tb_next, entry = entry, each
    return entry


Kernel().serve()
