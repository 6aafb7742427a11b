"""`run_code`'s `language`: which context a cell gets, bash, Jupyter kernels and checkpoints."""

import json

import pytest

from harness.client import warnings_of
from harness.code import cell, replies, value
from harness.index import Index, wheel
from harness.kernels import ipykernel
from harness.observe import Sleeper

pytestmark = pytest.mark.only_as("user")


def bash(server, code, **arguments):
    return cell(server, code, language="bash", **arguments)


def test_each_language_has_a_default_context_and_a_named_one_keeps_its_language(server):
    bash(server, "x=default")
    bash(server, "x=mine", context="mine")
    assert bash(server, "echo $x")["stdout"] == "default\n"
    assert cell(server, "echo $x", context="mine")["stdout"] == "mine\n"
    assert bash(server, "echo ${x-none}", fresh=True)["stdout"] == "none\n"
    assert bash(server, "echo ${x-none}", restart=True)["stdout"] == "none\n"
    for arguments, words in (
        ({"context": "mine", "language": "python"}, "is for bash, not for python"),
        ({"context": "default", "language": "bash"}, "is for python, not for bash"),
        ({"language": "../x"}, "is no language"),
        ({"language": "r", "args": ["a"]}, "takes no `args`"),
    ):
        error = server.error("run_code", code="1", **arguments)
        assert (error.code, words in error.message) == ("invalid_argument", True), error
    assert value(server, "1 + 1") == "2"


def test_bash_takes_scripts_arguments_and_timeouts(host):
    server, sleeper = host.mcp("--yield-after", "1"), Sleeper()
    host.write("it's.sh", 'printf "%s|" "$@"; false')
    result = server.call("run_code", language="bash", path="it's.sh", args=["a 'b'", "$c"])
    assert (result["stdout"], result["error"]["name"]) == ("a 'b'|$c|", "ExitStatus")
    assert bash(server, f"x=1; {sleeper}")["context"] == "bash"
    assert replies(server, server.call("run_code", interrupt=True))[-1]["killed"] == "stopped"
    sleeper.assert_gone()
    assert bash(server, "echo $x")["stdout"] == "1\n"


def test_a_stateless_server_takes_a_language(host):
    assert bash(host.mcp("--stateless"), "echo $((6 * 7))")["stdout"] == "42\n"


def test_a_checkpoint_says_which_variables_it_does_not_keep(server):
    cell(server, "x = 1")
    bash(server, "x=1")
    saved = server.call("create_checkpoint")
    reason = "a checkpoint keeps only Python's variables"
    assert saved["contexts"] == ["default"]
    assert f'the bash context "bash" is not in the checkpoint: {reason}' in warnings_of(saved)
    cell(server, "x = 2")
    bash(server, "x=2")
    restored = server.call("restore_checkpoint", checkpoint=saved["checkpoint"])
    assert f'the bash context "bash" stays as it is: {reason}' in warnings_of(restored)
    assert (value(server, "x"), bash(server, "echo $x")["stdout"]) == ("1", "2\n")


@pytest.mark.parametrize("interrupt_mode", ["signal", "message"])
def test_a_real_jupyter_kernel(host, base_dir, interrupt_mode):
    packages, spec = ipykernel(base_dir, interrupt_mode=interrupt_mode)
    server = host.mcp("--readable-root", packages)
    server.run(f"cd; mkdir -p .local/share/jupyter/kernels/Real; echo '{spec}' >$_/kernel.json")

    def run(code, **arguments):
        return replies(server, cell(server, code, language="real", **arguments))[-1]

    first = run("import os; x = 'é'; print(x, type(get_ipython()).__name__); x")
    assert (first["stdout"], first["result"]) == ("é ZMQInteractiveShell\n", "'é'")
    error = run("1 / 0")["error"]
    assert (error["name"], error["value"]) == ("ZeroDivisionError", "division by zero")
    assert "----> 1 1 / 0" in error["traceback"]
    assert run("input()")["error"]["name"] == "StdinNotImplementedError"
    assert run("while True: pass", timeout_seconds=1)["error"]["name"] == "KeyboardInterrupt"
    assert run("x * 300")["result"] == repr("é" * 300)
    ended = run("os._exit(7)")
    assert (ended["error"]["value"][-6:], ended["state_lost"]) == ("code 7", True)


def test_a_kernel_that_is_missing_or_broken_is_named(host):
    specs = {
        "absent": json.dumps({"argv": ["no-such-program"], "language": "gone"}),
        "failing": json.dumps({"argv": ["sh", "-c", "echo no library >&2; exit 4"]}),
        "garbled": "{",
    }
    for name, spec in specs.items():
        host.write(f"jupyter/kernels/{name}/kernel.json", spec)
    server = host.mcp("--env", f"JUPYTER_PATH={host.seen('jupyter')}")
    for language, code, words in (
        ("cobol", "not_found", "no Jupyter kernel for cobol (it has: absent, failing, garbled"),
        ("gone", "io_error", "cannot run no-such-program"),
        ("failing", "io_error", "exited with code 4. no library"),
        ("garbled", "io_error", "garbled/kernel.json"),
    ):
        error = server.error("run_code", code="1", language=language, context=language)
        assert (error.code, words in error.message) == (code, True), error
    assert value(server, "1", context="cobol") == "1"


def test_a_jdk_gets_its_kernel_once_or_an_error_with_the_remedy(host, lab, base_dir):
    """The package holds ipykernel under Java's name. scripts/kernels tries the real one."""
    packages, spec = ipykernel(base_dir)
    index, programs = Index(lab), host.mkdir(host.elsewhere / "bin")
    host.env["PIP_INDEX_URL"] = index.url
    flags = [f"--readable-root={it}" for it in (packages, programs)]
    (programs / "python3").symlink_to("/usr/bin/python3")
    without_jdk = host.mcp(*flags, f"--env=PATH={programs}")
    error = without_jdk.error("run_code", code="1", language="java")
    assert (error.code, "put a JDK, 11 or later" in error.message) == ("not_found", True)
    assert index.requests == []

    host.write(programs / "jshell", "#!/bin/sh\n", mode=0o755)
    flags.append(f"--env=PATH={programs}:/usr/bin:/bin")
    server = host.mcp(*flags)
    error = server.error("run_code", code="1", language="java")
    assert (error.code, "the Python package jjava" in error.message) == ("install_failed", True)
    files = {"jjava-1.0a8.data/data/share/jupyter/kernels/java/kernel.json": spec}
    index.add(wheel("jjava", "1.0a8", files=files))
    for each in server, host.mcp(*flags):
        assert value(each, "6 * 7", language="java") == "42"
    assert len(index.downloads) == 1
    assert cell(server, "import jjava")["error"]["name"] == "ModuleNotFoundError"
