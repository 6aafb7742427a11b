"""`run_code` as a notebook: values, output, errors, scripts and contexts."""

import json

import pytest

from harness.client import text_of, warnings_of
from harness.code import cell, size_of, value, with_pictures
from harness.observe import wait_until
from harness.sandboxes import Launched

pytestmark = pytest.mark.only_as("user")
A_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9"
    "awAAAABJRU5ErkJggg=="
)


@pytest.mark.portable
def test_variables_last_and_the_last_expression_is_the_result(host, server):
    first = cell(
        server, "import os, sys\nx = 20\nprint('out')\nprint('err', file=sys.stderr)\nx + 1"
    )
    assert first.pop("execution_time") > 0
    assert first == {
        "stdout": "out\n",
        "stderr": "err\n",
        "result": "21",
        "error": None,
        "running": False,
    }
    assert value(server, "x * 2, _, os.getcwd()") == repr((40, 21, host.seen()))


def test_what_has_a_result(server):
    cases = {
        "'é'": "'é'",
        "None": None,
        "y = 1": None,
        "1;": None,
        "": None,
        "# just this": None,
        "if True:\n    5": None,
        "1\r\n2\r\n": "2",
        "\ufeff3": "3",
        "\n    z = 4\n    if z:\n        z += 1\n    z": "5",
        "from __future__ import annotations": None,
        "def f(a: Undefined): pass\nf.__annotations__": "{'a': 'Undefined'}",
        "__name__": "'__main__'",
    }
    assert {code: server.call("run_code", code=code)["result"] for code in cases} == cases


def test_the_namespace_has_nothing_of_ours(server):
    assert value(server, "[name for name in dir() if not name.startswith('__')]") == "[]"
    assert value(server, "import _thread; _thread._count()") == "0"


def test_a_plain_cell_imports_nothing_heavy(server):
    heavy = "{'asyncio', 'json', 'traceback', 'typing', 'ast', 'threading'}"
    assert value(server, f"import sys; {heavy} & set(sys.modules)") == "set()"


def test_top_level_await_keeps_one_loop_and_asyncio_run_works_too(server):
    cell(
        server,
        "import asyncio\ntask = asyncio.ensure_future(asyncio.sleep(0, await asyncio.sleep(0, 7)))",
    )
    assert value(server, "async def eight(): return 8\nasyncio.run(eight())") == "8"
    assert value(server, "await task") == "7"
    assert value(server, "eight()").startswith("<coroutine")


def test_traceback_quotes_the_users_lines_and_none_of_ours(server):
    cell(server, "def divide(n):\n    return n / 0")
    for code in ("divide(1)", "import asyncio\nawait asyncio.sleep(0)\ndivide(1)"):
        error = cell(server, code)["error"]
        assert (error["name"], error["value"]) == ("ZeroDivisionError", "division by zero")
        lines = [line.strip() for line in error["traceback"].splitlines()]
        assert {"divide(1)", "return n / 0", 'File "<cell 1>", line 2, in divide'} <= set(lines)
        assert all("<cell " in line for line in lines if line.startswith("File"))


def test_errors_of_every_kind_are_results_and_the_context_goes_on(server):
    cell(server, "x = 1")
    cases = {
        "x = 2\n1 +": ("SyntaxError", "1 +"),
        "x = 2\nreturn 5": ("SyntaxError", "return 5"),
        "a = 1\n  b = 2": ("IndentationError", "b = 2"),
        "def f(): f()\nf()": ("RecursionError", "repeated"),
        "try: {}['k']\nexcept KeyError as e: raise OSError(5) from e": ("OSError", "KeyError: 'k'"),
        "class E(Exception):\n  def __str__(self): 1/0\nraise E": ("E", "raise E"),
        "class R:\n  def __repr__(self): raise ValueError('no')\nR()": ("ValueError", "__repr__"),
        "raise ValueError('\\ud800')": ("ValueError", "\\ud800"),
        "exit(3)": ("SystemExit", "3"),
        "input()": ("EOFError", "input()"),
        "raise KeyboardInterrupt": ("KeyboardInterrupt", "raise"),
    }
    for code, (name, quoted) in cases.items():
        error = server.call("run_code", code=code)["error"]
        assert error["name"] == name
        assert quoted in error["traceback"]
        assert "tideyard" not in error["traceback"]
    # Which error a NUL is depends on Python's release.
    pythons_own = "try: compile('\\0', '', 'exec')\nexcept Exception as e: print(type(e).__name__)"
    assert cell(server, "'\0'")["error"]["name"] == cell(server, pythons_own)["stdout"].strip()
    assert value(server, "import sys; sys.exit()") is None
    assert value(server, "x") == "1"


def test_the_standard_library_can_quote_and_pickle_what_cells_define(server):
    cell(server, "def double(n):\n    return 2 * n")
    assert value(server, "import inspect; inspect.getsource(double)") == repr(
        "def double(n):\n    return 2 * n\n"
    )
    pool = "import multiprocessing\nwith multiprocessing.Pool(2) as p: r = p.map(double, [1, 2])\nr"
    assert value(server, pool) == "[2, 4]"


@pytest.mark.portable
def test_output_of_c_code_and_child_processes_is_in_order(server):
    result = cell(
        server,
        """
        import ctypes, os, subprocess
        print("python")
        ctypes.CDLL(None).printf(b"c ")
        subprocess.run("echo child; echo complaint >&2; cat", shell=True)
        os.write(1, b"\\xe2\\x82")
        os.write(1, b"\\xac \\xff")
        print("end", end="")
        """,
    )
    assert (result["stdout"], result["stderr"]) == ("python\nc child\n€ \ufffdend", "complaint\n")


def test_cell_that_meddles_with_its_streams_does_not_break_the_context(server):
    cell(server, "import io, os, sys\nx = 1\nos.set_blocking(1, False)")
    assert len(cell(server, "print('y' * 500_000)")["stdout"]) > 50_000
    for code in ("sys.stdout = io.StringIO()", "sys.stderr = None", "os.close(1); os.close(0)"):
        assert value(server, f"{code}\nx") == "1"


def test_fork_that_reaches_the_end_of_the_cell_does_not_answer(server):
    result = cell(server, "import os\npid = os.fork()\npid and os.waitpid(pid, 0)[1] + 5")
    assert (result["result"], value(server, "pid > 0")) == ("5", "True")


def test_what_a_thread_prints_between_cells_comes_with_the_next(host, server):
    cell(
        server,
        """
        import os, threading, time
        def later():
            while not os.path.exists("go"): time.sleep(0.01)
            print("late"); open("printed", "w").close()
        threading.Thread(target=later).start()
        """,
    )
    host.write("go", "")
    wait_until(host.path("printed").exists, "the thread")
    assert cell(server, "print('next')")["stdout"] == "late\nnext\n"


def test_a_reply_keeps_heads_and_tails_within_60000_characters(server):
    result = cell(server, "print('A' + '€' * 200_000 + 'Z')")
    assert (result["stdout"][:2], result["stdout"][-3:]) == ("A€", "€Z\n")
    assert result["stdout"].count("€") * 3 + result["omitted_bytes"] == 600_000
    assert 59_000 < len(result["stdout"]) <= 60_000

    loud = "import sys\nprint('o' * 10**6); print('e' * 10**6, file=sys.stderr)\n"
    for ending in ("'r' * 10**8", "raise ValueError('v' * 10**8)"):
        result = cell(server, loud + ending)
        texts = [result["stdout"], result["stderr"], result["result"] or ""]
        texts += [(result["error"] or {}).get(part, "") for part in ("value", "traceback")]
        assert 50_000 < sum(map(len, texts)) <= 60_000


def test_large_cell_arrives_whole(server):
    assert value(server, f"len('{'x' * 5_000_000}')") == "5000000"


def test_module_that_a_call_rewrites_is_imported_anew(server):
    for fresh in (False, True):
        for n in "123":
            assert value(server, "import m; m.V", files={"m.py": f"V={n}"}, fresh=fresh) == n


def test_display_and_objects_that_draw_themselves(server):
    drawing = f"class D:\n    def _repr_png_(self): return {A_PNG!r}\n"
    result, pictures = with_pictures(server, f"{drawing}display([1], D())\nD()")
    assert (result["stdout"], list(map(size_of, pictures))) == ("[1]\n", [(1, 1)] * 2)
    result, pictures = with_pictures(server, "display(*[D()] * 23)")
    assert len(pictures) == 20
    assert "3 pictures were left out" in warnings_of(result)
    assert with_pictures(server, "class N:\n    def _repr_png_(self): return b'no'\nN()")[1] == []


def test_text_form(server):
    def text(code):
        return text_of(server.begin("run_code", {"code": code}).request.result())

    assert (text("1 + 1"), text("x = 1")) == ("2", "[no output]")
    late = server.begin("run_code", {"code": "while True: pass", "timeout_seconds": 0.2})
    assert "variables are kept" in text_of(late.request.result())
    noisy = "import sys; print('a'); print('b', file=sys.stderr); 3"
    assert text(noisy) == "a\n[stderr]\nb\n[result]\n3"
    assert text("print('a'); 1 / 0").startswith("a\nTraceback")


def test_contexts_and_sandboxes_keep_their_own_variables(server):
    launched = Launched(server)
    cell(server, "x = 'default'")
    cell(server, "x = 'other'", context="other")
    cell(launched, "x = 'launched'")
    assert cell(server, "x", fresh=True)["error"]["name"] == "NameError"
    cell(server, "x = 'fresh'", fresh=True)
    assert value(server, "x", context="default") == "'default'"
    assert value(server, "x", context="other") == "'other'"
    assert value(launched, "x") == "'launched'"
    assert value(server, "'x' in dir()", restart=True) == "False"


@pytest.mark.portable
def test_script_runs_as_main_with_its_files_and_arguments(host, server):
    files = {
        "tool/helper.py": "WORD = 'hello'",
        "tool/main.py": "import sys, helper\n"
        "if __name__ == '__main__':\n    print(helper.WORD, sys.argv[1:], __file__)\nx = 5",
    }
    result = server.call("run_code", path="tool/main.py", args=["a b", "é"], files=files)
    assert result["stdout"] == f"hello ['a b', 'é'] {host.seen('tool/main.py')}\n"
    assert cell(server, "x")["error"]["name"] == "NameError"
    server.call("run_code", path="tool/main.py", context="default")
    assert value(server, "x") == "5"


def test_script_ends_as_it_would_under_python(host, server):
    host.write(
        "end.py",
        "import atexit, threading, time\n"
        "file = open('kept', 'w'); file.write('unflushed')\n"
        "atexit.register(print, 'atexit')\n"
        "threading.Thread(target=lambda: (time.sleep(0.2), print('thread'))).start()\n"
        "raise SystemExit(4)\n",
    )
    result = server.call("run_code", path="end.py")
    assert (result["stdout"], result["error"]["value"]) == ("thread\natexit\n", "4")
    assert host.read("kept") == "unflushed"
    assert "state_lost" not in result


def test_script_in_any_encoding_that_python_takes(host, server):
    for source in (
        "\ufeffprint('é')\r\n".encode(),
        "# coding: latin-1\nprint('é')".encode("latin-1"),
    ):
        host.write("s.py", source)
        assert server.call("run_code", path="s.py")["stdout"] == "é\n"


def test_workspace_modules_import_and_do_not_shadow_what_we_need(host, server):
    host.write("mine.py", "N = 3")
    for name in ("traceback", "token", "__future__", "asyncio"):
        host.write(f"{name}.py", "raise SystemError")
    assert value(server, "import mine, asyncio\nawait asyncio.sleep(0, mine.N)") == "3"
    assert "1 / 0" in cell(server, "1 / 0")["error"]["traceback"]


def test_bad_calls_are_refused(server):
    cases = [
        ({"code": "1", "path": "a.py"}, "invalid_argument", "not both"),
        ({"code": "1", "fresh": True, "context": "a"}, "invalid_argument", "not both"),
        ({"code": "1", "context": ""}, "invalid_argument", "name"),
        ({"code": "1", "timeout_seconds": 0}, "invalid_argument", "timeout_seconds"),
        ({"code": "1", "args": ["\0"]}, "invalid_argument", "NUL"),
        ({"code": "1", "files": {"/usr/x": ""}}, "permission_denied", "/usr/x"),
        ({"code": "1", "packages": ["six"]}, "permission_denied", "--allow-install"),
        ({"path": "missing.py"}, "not_found", "missing.py"),
        ({"path": "."}, "invalid_argument", "directory"),
        ({}, "not_running", "`code`"),
    ]
    for arguments, code, words in cases:
        error = server.error("run_code", **arguments)
        assert (error.code, words in error.message) == (code, True), error


def test_cell_is_confined_like_a_command(host, canary):
    code = f"open({str(canary.path)!r}).read()"
    assert cell(host.mcp(), code)["error"]["name"] == "FileNotFoundError"
    assert value(host.mcp("--readable-root", host.elsewhere), code) == repr(canary.secret)
    refused = cell(host.mcp("--sandbox-mode=read-only"), "open('new', 'w')")
    assert "--sandbox-mode" in warnings_of(refused)
    assert "--package" in warnings_of(cell(host.mcp(), "import not_installed"))


def test_audit_log_has_each_cell_without_secrets(host):
    log = host.elsewhere / "audit.jsonl"
    server = host.mcp("--audit-log", log, "--env", "TOKEN=hunter2-hunter2")
    cell(server, "key = 'hunter2-hunter2'", context="mine")
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    (entry,) = (it for it in entries if it["event"] == "cell")
    assert (entry["context"], entry["code"][:7]) == ("mine", "key = '")
    assert "hunter2" not in log.read_text()
