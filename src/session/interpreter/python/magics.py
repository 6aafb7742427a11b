"""The line and cell magics. Each takes the shell, the rest of its line and perhaps its cell."""

from __future__ import annotations

import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from types import ModuleType, SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from .changes import forget_module
    from .link import attempt, flush
    from .shell import Shell, UsageError


def take_options(line: str, switches: str, valued: str = "") -> tuple[dict[str, str], str]:
    """The options at the start of a line, and the rest as it was written."""
    options = {}
    while found := re.match(r"(--[a-z-]+|-[a-zA-Z])=?", line):
        name, line = found[1], line[found.end() :]
        if name in valued.split():
            options[name], _, line = line.lstrip().partition(" ")
        elif name in switches.split():
            options[name] = ""
        else:
            known = f"{switches} {valued}".strip() or "no option"
            raise UsageError(f"{name} is not supported here; this magic takes {known}")
        line = line.lstrip()
    return options, line


def one_path(line: str) -> str:
    return os.path.expanduser(" ".join(shlex.split(line, comments=True)))


def duration(seconds: float) -> str:
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
    scale, unit = next((it for it in units if seconds >= it[0]), (1e-9, "ns"))
    return f"{float(f'{seconds / scale:.3g}'):g} {unit}"


def time_once(shell: Shell, line: str, cell: str | None = None) -> Any:
    if cell is not None and line and not line.startswith("#"):
        raise UsageError("%%time takes no statement on its own line; move it to the next")
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        return shell.evaluate(line) if cell is None else shell.evaluate(cell, 1)
    finally:
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        print(f"CPU times: total: {duration(cpu)}\nWall time: {duration(wall)}")


def time_repeatedly(shell: Shell, line: str, cell: str | None = None) -> Any:
    import statistics
    import timeit

    options, line = take_options(line, "-o -q", "-n -r")
    setup, code = ("", line) if cell is None else (line, cell)
    timer = timeit.Timer(ast.unparse(shell.parse(code, 0)[0]), setup, globals=shell.scope())
    loops, repeat = int(options.get("-n", 0)) or timer.autorange()[0], int(options.get("-r", 7))
    timings = [it / loops for it in timer.repeat(repeat, loops)]
    average, stdev = statistics.fmean(timings), statistics.pstdev(timings)
    if "-q" not in options:
        counts = f"mean ± std. dev. of {repeat} runs, {loops:,} loops each"
        print(f"{duration(average)} ± {duration(stdev)} per loop ({counts})")
    result = SimpleNamespace(loops=loops, repeat=repeat, average=average, stdev=stdev)
    vars(result).update(best=min(timings), worst=max(timings), timings=timings)
    return result if "-o" in options else None


def profile(shell: Shell, line: str, cell: str = "") -> None:
    import cProfile
    import pstats

    options, line = take_options(line, "", "-s -l")
    code = shell.kernel.compile(*shell.parse(f"{line}\n{cell}", 0), "exec")
    profiler = cProfile.Profile()
    profiler.runcall(shell.kernel.execute, code)
    limit = options.get("-l", "30")
    statistics = pstats.Stats(profiler).sort_stats(options.get("-s", "time"))
    statistics.print_stats(int(limit) if limit.isdigit() else limit)


def change_directory(shell: Shell, line: str) -> None:
    options, line = take_options(line, "-q")
    before = attempt(os.getcwd)
    os.chdir(os.environ.get("OLDPWD", ".") if line == "-" else one_path(line or "~"))
    os.environ.update(OLDPWD=before or "/", PWD=os.getcwd())
    if "-q" not in options:
        print(os.getcwd())


def environment(_: Shell, line: str) -> dict[str, str] | str | None:
    if not line:
        return dict(os.environ)
    name, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
    if value:
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None
    if name not in os.environ:
        raise UsageError(f"the environment has no {name}; set it with %env {name}=VALUE")
    return os.environ[name]


def write_file(_: Shell, line: str, cell: str) -> None:
    words = shlex.split(line, comments=True)
    paths = [os.path.expanduser(it) for it in words if it not in ("-a", "--append")]
    if len(paths) != 1:
        raise UsageError("%%writefile needs one path; write %%writefile [-a] PATH")
    path, appends = paths[0], len(words) > 1
    verb = ("Appending to" if appends else "Overwriting") if os.path.exists(path) else "Writing"
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "a" if appends else "w", encoding="utf-8") as file:
        file.write(cell)
    if path.endswith(".py"):
        forget_module(os.path.abspath(path))
    print(verb, path)


def run_file(shell: Shell, line: str) -> None:
    """Runs a script, a module or a notebook, and keeps the variables that it makes."""
    import json
    import runpy

    options, line = take_options(line, "-i -m")
    if not (words := shlex.split(line, comments=True)):
        raise UsageError("%run needs a file; write %run [-i] PATH [ARG...] or %run -m MODULE")
    path = os.path.expanduser(words[0])
    path += ".py" * (not os.path.exists(path) and os.path.exists(f"{path}.py"))
    if path.endswith(".ipynb"):
        with open(path, encoding="utf-8") as file:
            cells = [it for it in json.load(file)["cells"] if it["cell_type"] == "code"]
        for cell in cells:
            shell.run_cell("".join(cell["source"]))
        return
    argv, directory = sys.argv[:], os.path.dirname(os.path.abspath(path))
    sys.argv[:] = words
    sys.path.insert(0, directory)
    given = shell.user_ns if "-i" in options else None
    try:
        if "-m" in options:
            made = runpy.run_module(words[0], given, "__main__", alter_sys=True)
        else:
            made = runpy.run_path(path, given, "__main__")
        shell.user_ns.update({name: it for name, it in made.items() if not name.startswith("__")})
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        sys.argv[:] = argv
        sys.path.remove(directory)


def run_program(shell: Shell, line: str, cell: str) -> None:
    """Gives the cell to a program as its input."""
    import argparse
    import tempfile

    parser = argparse.ArgumentParser("%%script", add_help=False, allow_abbrev=False)
    for name in ("--out", "--err", "--proc"):
        parser.add_argument(name)
    for name in ("--bg", "--no-raise-error"):
        parser.add_argument(name, action="store_true")
    options, argv = parser.parse_known_args(shlex.split(line, comments=True))
    if not argv:
        raise UsageError("%%script needs a program; write %%script PROGRAM [ARG...]")
    out, err = (subprocess.PIPE if it else None for it in (options.out, options.err))
    flush()
    with tempfile.TemporaryFile() as script:
        script.write(cell.encode())
        script.seek(0)
        if options.bg:
            process = subprocess.Popen(argv, stdin=script, stdout=out, stderr=err)
            made: list[Any] = [process.stdout, process.stderr, process]
            code = 0
        else:
            done = subprocess.run(argv, stdin=script, stdout=out, stderr=err, errors="replace")
            made, code = [done.stdout, done.stderr, None], done.returncode
    names = (options.out, options.err, options.proc)
    shell.user_ns.update({name: it for name, it in zip(names, made) if name})
    if code and not options.no_raise_error:
        raise subprocess.CalledProcessError(code, shlex.join(argv))


class Captured:
    """What `%%capture NAME` has kept."""

    def __init__(self, display: Callable[..., object]) -> None:
        self.stdout = self.stderr = ""
        self.outputs: list[dict[str, Any]] = []
        self.display = display

    def __str__(self) -> str:
        return self.stdout

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        self.display(*self.outputs, raw=True)

    __call__ = show

    @contextlib.contextmanager
    def stream(self, name: str, descriptor: int) -> Iterator[None]:
        """By its descriptor, so that the output of child processes is kept too."""
        import tempfile

        with tempfile.TemporaryFile() as file:
            flush()
            original = os.dup(descriptor)
            try:
                os.dup2(file.fileno(), descriptor)
                yield
            finally:
                flush()
                os.dup2(original, descriptor)
                os.close(original)
                file.seek(0)
                setattr(self, name, file.read().decode(errors="replace"))


def capture(shell: Shell, line: str, cell: str) -> None:
    shown, words = shell.kernel.shown, shlex.split(line, comments=True)
    names = [it for it in words if not it.startswith("-")]
    flags = " ".join(it for it in words if it not in names)
    options, _ = take_options(flags, "--no-stdout --no-stderr --no-display")
    captured = Captured(shown.display)
    shell.user_ns.update(dict.fromkeys(names, captured))
    with contextlib.ExitStack() as stack:
        for descriptor, name in enumerate(("stdout", "stderr"), 1):
            if f"--no-{name}" not in options:
                stack.enter_context(captured.stream(name, descriptor))
        if "--no-display" not in options:
            vars(shown)["send"] = lambda _, forms: captured.outputs.append(forms)
            stack.callback(vars(shown).pop, "send", None)
        if (value := shell.evaluate(cell, 1)) is not None:
            shown.display(value)
        shown.show_figures()


def variables(shell: Shell, line: str) -> list[str]:
    """The names of the user's variables, of the types that the line names or else of all."""
    typed = ((name, type(it).__name__) for name, it in shell.user_ns.items())
    wanted = (name for name, kind in typed if kind in line.split() or not line)
    return sorted(it for it in wanted if not it.startswith("_") and it != "get_ipython")


def describe_variables(shell: Shell, line: str) -> None:
    import reprlib

    for name in variables(shell, line):
        value = shell.user_ns[name]
        shape = None if isinstance(value, (ModuleType, type)) else getattr(value, "shape", None)
        print(name, type(value).__name__, shape or reprlib.repr(value), sep="\t")


def reset(shell: Shell, line: str) -> None:
    pattern = take_options(line, "-f -s")[1]
    for name in filter(re.compile(pattern).search, variables(shell, "")):
        del shell.user_ns[name]


def explain(shell: Shell, line: str, with_source: bool = False) -> None:
    import inspect
    import pydoc

    value = eval(line, shell.scope())
    source = attempt(inspect.getsource, value) if with_source else None
    signature = attempt(inspect.signature, value) or ""
    print(source or f"{line}{signature}: {type(value).__name__}\n{pydoc.getdoc(value)}")


def load_extension(shell: Shell, line: str) -> None:
    if line.partition("#")[0].strip() != "autoreload":
        raise UsageError(f"of IPython's extensions, only autoreload works; import {line} instead")


def autoreload(shell: Shell, line: str) -> None:
    mode = line.partition("#")[0].strip()
    if mode in ("", "now"):
        was_on = shell.reloaded_at is not None
        shell.reload_changed()
        shell.reloaded_at = shell.reloaded_at if was_on else None
    else:
        shell.reloaded_at = None if mode in ("0", "off") else time.time()


def configure(shell: Shell, line: str) -> None:
    name, _, value = map(str.strip, line.partition("="))
    if name.endswith(".ast_node_interactivity"):
        shell.ast_node_interactivity = ast.literal_eval(value)
    else:
        print(f"[%config {name} has no effect here]", file=sys.stderr)


def list_magics(shell: Shell, _: str) -> None:
    for kind, prefix in (("line", "%"), ("cell", "%%")):
        print(*(prefix + it for it in sorted(shell.magics[kind])))


def command_magic(program: str) -> Callable[..., Any]:
    return lambda shell, line: shell.system_raw(f"{program} {line}")


def program_magic(program: str) -> Callable[..., Any]:
    return lambda shell, line, cell: run_program(shell, f"{program} {line}", cell)


def markup_magic(form: str) -> Callable[..., Any]:
    return lambda shell, _, cell: shell.kernel.shown.display({form: cell}, raw=True)


# Their line is Python, in which nothing is filled in.
TAKE_CODE = ("time", "timeit", "prun", "pinfo", "pinfo2", "config")
COMMANDS = ("cat", "conda", "cp", "ls", "mamba", "micromamba", "mkdir", "mv", "rm", "rmdir", "uv")
LINE_MAGICS: dict[str, Callable[..., Any]] = {
    **{name: command_magic(name) for name in COMMANDS},
    "autoreload": autoreload,
    "cd": change_directory,
    "config": configure,
    "env": environment,
    "ll": command_magic("ls -l"),
    "load_ext": load_extension,
    "lsmagic": list_magics,
    "matplotlib": lambda *_: None,  # Figures are always shown inline.
    "pinfo": explain,
    "pinfo2": lambda shell, line: explain(shell, line, with_source=True),
    "pip": command_magic("python3 -m pip"),
    "prun": profile,
    "pwd": lambda *_: os.getcwd(),
    "reload_ext": load_extension,
    "reset": reset,
    "reset_selective": reset,
    "run": run_file,
    "set_env": environment,
    "sx": lambda shell, line: shell.output_of(line),
    "system": lambda shell, line: shell.output_of(line),
    "time": time_once,
    "timeit": time_repeatedly,
    "who": lambda shell, line: print(*variables(shell, line)),
    "who_ls": variables,
    "whos": describe_variables,
    "xdel": lambda shell, line: shell.user_ns.__delitem__(line),
}
CELL_MAGICS: dict[str, Callable[..., Any]] = {
    **{name: program_magic(name) for name in ("bash", "perl", "python3", "ruby", "sh")},
    "HTML": markup_magic("text/html"),
    "capture": capture,
    "file": write_file,
    "html": markup_magic("text/html"),
    "javascript": markup_magic("application/javascript"),
    "js": markup_magic("application/javascript"),
    "latex": markup_magic("text/latex"),
    "markdown": markup_magic("text/markdown"),
    "prun": profile,
    "python": program_magic("python3"),
    "script": run_program,
    "shell": program_magic("bash"),
    "svg": markup_magic("image/svg+xml"),
    "sx": lambda shell, _, cell: shell.output_of(cell),
    "time": time_once,
    "timeit": time_repeatedly,
    "writefile": write_file,
}
