"""`run_code` through the E2B code interpreter's SDK."""

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from harness.e2b import E2bServer
from harness.observe import Sleeper

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")


@pytest.fixture
def sandbox(api):
    return Sandbox.create("base", envs={"NAME": "usual"})


def printed(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution
    return "".join(execution.logs.stdout)


def bash(sandbox, code, **options):
    return printed(sandbox, code, language="bash", **options)


@pytest.mark.portable
def test_python_keeps_its_variables_and_reports_each_kind_of_outcome(sandbox):
    assert sandbox.run_code("x = 1").results == []
    seen = []
    callbacks = dict.fromkeys(("on_stdout", "on_stderr", "on_result", "on_error"), seen.append)
    cell = sandbox.run_code("import sys; print(x); print(2, file=sys.stderr); x + 2", **callbacks)
    assert (cell.logs.stdout, cell.logs.stderr, cell.text) == (["1\n"], ["2\n"], "3")
    assert (cell.execution_count, len(seen)) == (2, 3)
    error = sandbox.run_code("1 / 0", **callbacks).error
    assert (error.name, error.value, seen[-1]) == ("ZeroDivisionError", "division by zero", error)
    assert "1 / 0" in error.traceback
    assert Sandbox.connect(sandbox.sandbox_id).run_code("x").text == "1"
    assert printed(sandbox, "!pwd") == "/home/user\n"
    assert printed(sandbox, r"print('a\u2028b\x85')") == "a\u2028b\x85\n"


def test_rich_results(sandbox):
    code = """
class Fancy:
    def _repr_html_(self): return "<b>a</b>"
    def _repr_png_(self): return b"\\x89PNG"
display({"text/latex": "x^2", "text/mine": "own"}, raw=True)
Fancy()
"""
    shown, main = sandbox.run_code(code).results
    assert (shown.latex, shown.extra, shown.is_main_result) == ("x^2", {"text/mine": "own"}, False)
    assert (main.html, main.png, main.is_main_result) == ("<b>a</b>", "iVBORw==", True)
    assert sandbox.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    assert sandbox.run_code("'text'").text == "text"


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "import os; print(os.environ['NAME'])"), ("bash", "printenv NAME")],
)
def test_a_cells_variables_are_for_it_alone(sandbox, language, code):
    assert printed(sandbox, code, language=language, envs={"NAME": "it's $x"}) == "it's $x\n"
    assert printed(sandbox, code, language=language) == "usual\n"


@pytest.mark.parametrize(
    ("language", "keep", "show", "wait"),
    [
        ("python", "x = 7", "print(x)", "import time; print(flush=True); time.sleep(99)"),
        ("bash", "x=7", "echo $x", "echo; sleep 99; x=8"),
        ("bash", "x=7", "echo $x", "f() { while :; do :; done; }; echo; f; f"),
    ],
)
def test_output_streams_and_a_timeout_interrupts(sandbox, language, keep, show, wait):
    printed(sandbox, keep, language=language)
    seen = []
    with pytest.raises(TimeoutException):
        sandbox.run_code(wait, language=language, timeout=2, on_stdout=seen.append)
    assert [it.line for it in seen] == ["\n"]
    assert printed(sandbox, show, language=language, timeout=20) == "7\n"


@pytest.mark.parametrize(
    ("language", "keep", "show"),
    [
        ("python", "x = 7", "import os; print(os.getcwd(), globals().get('x', '-'))"),
        ("bash", "x=7", "echo $PWD ${x:--}"),
    ],
)
def test_contexts_are_apart_listed_restarted_and_removed(sandbox, language, keep, show):
    context = sandbox.create_code_context(cwd="/tmp", language=language)
    default, _, last = sandbox.list_code_contexts()
    assert (default.language, default.cwd, last) == ("python", "/home/user", context)
    assert (context.language, context.cwd) == (language, "/tmp")
    sandbox.run_code(keep, context=context)
    assert printed(sandbox, show, context=context) == "/tmp 7\n"
    assert printed(sandbox, show, language=language) == "/home/user -\n"
    sandbox.restart_code_context(context)
    assert printed(sandbox, show, context=context) == "/tmp -\n"
    sandbox.remove_code_context(context.id)
    assert context not in sandbox.list_code_contexts()
    for act in sandbox.restart_code_context, sandbox.remove_code_context:
        with pytest.raises(NotFoundException):
            act(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code(show, context=context)
    with pytest.raises(SandboxException, match="no directory; make it first"):
        sandbox.create_code_context(cwd="/missing", language=language)
    with pytest.raises(SandboxException, match="its home need the operator's --allow-root"):
        sandbox.create_code_context(cwd="/root/work", language=language)


@pytest.mark.portable
def test_bash_keeps_its_state_through_failures(sandbox):
    bash(sandbox, "cd /tmp; declare -a list=(a b); greet() { echo hi; }")
    assert bash(sandbox, "greet; pwd; printf ${list[1]}; cat") == "hi\n/tmp\nb"
    failed = sandbox.run_code("echo no >&2; (exit 3)", language="bash")
    assert (failed.logs.stderr, failed.error.value, failed.execution_count) == (["no\n"], "3", 3)
    assert sandbox.run_code("if then '", language="bash").error.value == "2"
    assert bash(sandbox, "exec 3>&1 >log; echo hidden") == ""
    assert bash(sandbox, "exec >&3; cat log; head -c 1M /dev/zero") == "hidden\n" + "\0" * (1 << 20)
    ended = sandbox.run_code("printf bye; exit 5", language="bash")
    assert (ended.logs.stdout, ended.error.name) == (["bye"], "ShellExit")
    assert bash(sandbox, "pwd") == "/home/user\n"


def test_no_bash_cell_spoils_the_next(sandbox):
    bash(sandbox, "\ufeffset -ex; x=7; alias show='echo $x'")
    failed = sandbox.run_code("false", language="bash")
    assert (failed.error.name, failed.logs.stderr) == ("ExitStatus", [])
    for word in "break", "continue":
        assert bash(sandbox, f"show; {word}; echo more") == "7\n"


def test_bash_cell_that_ignores_the_interrupt_is_killed(sandbox):
    sleeper = Sleeper()
    with pytest.raises(TimeoutException):
        sandbox.run_code(f"trap '' INT; {sleeper}", language="bash", timeout=1)
    assert bash(sandbox, "echo next") == "next\n"
    sleeper.assert_gone()


@pytest.mark.parametrize("flags", [[], ["--allow-host=a.test"]], ids=["offline", "online"])
def test_cell_hears_of_its_sandboxs_end(host, flags):
    E2bServer(host, *flags)
    sandbox = Sandbox.create("base")

    with pytest.raises(TimeoutException, match="sandbox was killed"):
        sandbox.run_code("import time; print(); time.sleep(99)", on_stdout=lambda _: sandbox.kill())
    with pytest.raises(TimeoutException, match="not found"):
        sandbox.run_code("1")
