"""Other languages than Python, through the E2B code interpreter's SDK."""

import asyncio

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

from harness.e2b import E2bServer, run_javascript
from harness.kernels import ipykernel, use_new_node

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")


@pytest.mark.parametrize(("short", "language"), [("js", "javascript"), ("ts", "typescript")])
def test_node(host, short, language):
    use_new_node(host)
    E2bServer(host)
    sandbox = Sandbox.create("base", envs={"NAME": "usual"})

    def run(code, **options):
        return sandbox.run_code(code, language=short, **options)

    cell = run("const x = { a: [1] }; console.log('Hello'); console.error('no'); x")
    assert (cell.logs.stdout, cell.logs.stderr, cell.execution_count) == (["Hello\n"], ["no\n"], 1)
    assert (cell.text, cell.results[0].json) == ("{ a: [ 1 ] }", {"a": [1]})
    assert run("await Promise.resolve(process.cwd())").text == "/home/user"
    assert run("process.env.NAME", envs={"NAME": "it's=$x"}).text == "it's=$x"
    assert run("process.env.NAME").text == "usual"
    error = run("x.b.c").error
    assert (error.name, "x.b.c" in error.traceback) == ("TypeError", True)
    with pytest.raises(TimeoutException):
        run("while (true) {}", timeout=1)
    assert sandbox.run_code("x.a[0]", language=language).text == "1"

    context = sandbox.create_code_context(cwd="/tmp", language=short)
    assert (context.language, sandbox.list_code_contexts()[-1]) == (language, context)
    assert sandbox.run_code("let y = typeof x + process.cwd(); y", context=context).text == (
        "undefined/tmp"
    )
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "ReferenceError"


def test_a_jupyter_kernel_works_once_it_is_installed(host, base_dir):
    packages, spec = ipykernel(base_dir)
    E2bServer(host, f"--readable-root={packages}")
    sandbox = Sandbox.create("base", envs={"NAME": "usual"})
    with pytest.raises(NotFoundException, match="no Jupyter kernel for real"):
        sandbox.run_code("1", language="real")
    with pytest.raises(NotFoundException, match="as IRkernel is for R"):
        sandbox.create_code_context(language="real")
    with pytest.raises(SandboxException, match="is no language"):
        sandbox.run_code("1", language="a b")
    assert [it.language for it in sandbox.list_code_contexts()] == ["python", "javascript"]

    sandbox.files.write(".local/share/jupyter/kernels/real/kernel.json", spec)
    context = sandbox.create_code_context(cwd="/tmp", language="real")

    def run(code, **options):
        return sandbox.run_code(code, context=context, **options)

    code = (
        "import os; display({'text/html': '<b>', 'image/png': 'iVBORw=='}, raw=True); os.getcwd()"
    )
    shown, main = run(code).results
    assert (shown.html, shown.png, shown.is_main_result) == ("<b>", "iVBORw==", False)
    assert (main.text, main.is_main_result) == ("/tmp", True)
    assert run("print(os.environ['NAME'])", envs={"NAME": '"\\é'}).logs.stdout == ['"\\é\n']
    assert run("for it in 'abc': print(it, end='', flush=True)").logs.stdout == ["a", "b", "c"]
    with pytest.raises(TimeoutException):
        run("import time; time.sleep(99)", timeout=1)
    assert run("os.environ['NAME']").text == "usual"


@pytest.fixture
def polyglot(host, base_dir):
    """A server whose sandboxes have TypeScript, and a Jupyter kernel named `real`."""
    packages, spec = ipykernel(base_dir)
    use_new_node(host)
    host.write(host.elsewhere / "kernels/real/kernel.json", spec)
    roots = [f"--readable-root={it}" for it in (packages, host.elsewhere)]
    return E2bServer(host, *roots, f"--env=JUPYTER_PATH={host.elsewhere}")


def test_contexts_with_the_asynchronous_sdk(polyglot):
    async def use(sandbox, language, keep, show):
        context = await sandbox.create_code_context(cwd="/tmp", language=language)
        assert context in await sandbox.list_code_contexts()
        assert (await sandbox.run_code(keep, context=context)).error is None
        cell = await sandbox.run_code(show, context=context)
        assert "".join(cell.logs.stdout) == "7\n"
        await sandbox.restart_code_context(context)
        assert (await sandbox.run_code(show, context=context)).error
        await sandbox.remove_code_context(context)
        with pytest.raises(NotFoundException):
            await sandbox.run_code(show, context=context)

    async def run():
        sandbox = await AsyncSandbox.create("base")
        await asyncio.gather(
            use(sandbox, "js", "const x = 7", "console.log(x)"),
            use(sandbox, "ts", "const x: number = 7", "console.log(x!)"),
            use(sandbox, "bash", "x=7", '[ "$x" ] && echo $x'),
            use(sandbox, "real", "x = 7", "print(x)"),
        )

    asyncio.run(run())


def test_contexts_with_the_javascript_sdk(polyglot):
    assert run_javascript(polyglot, "e2b_languages") == 4
