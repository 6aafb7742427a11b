"""`run_code` in JavaScript and TypeScript."""

import base64

import pytest

from harness.code import cell, value, with_pictures
from harness.kernels import amaro_files, require_old_node, use_new_node
from harness.observe import Sleeper
from harness.registry import Registry

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("node")]
PROGRAM = """
import { Stats, existsSync } from "node:fs";
interface Named { name: string }
enum Size { Small, Large }
class Box<T> implements Named {
    constructor(public name: string, private size: Size, readonly items: T[] = []) {}
}
const box = await Promise.resolve(new Box<number>("b", Size.Large));
box satisfies Named
"""


def js(server, code, **arguments):
    return value(server, code, language="javascript", **arguments)


def failure(server, code, language="javascript", **arguments):
    error = cell(server, code, language=language, **arguments)["error"]
    return error["name"], error["value"], error["traceback"]


@pytest.fixture(params=["system", "new"])
def node(host, request):
    if request.param == "new":
        use_new_node(host)
    return host.mcp()


def test_variables_last_and_can_be_declared_again(node):
    steps = {
        "const a = 1; let b = 2; class C {}; function f() { return g() + a }": None,
        "const g = () => b; [f(), C]": "[ 3, [class C] ]",
        "let a = 10; function g() { return 5 }; f()": "15",
        "let b; var C = 'c'; const { d = await 4, ...rest } = { e: 5 }; [b, C, d, rest.e]": (
            "[ undefined, 'c', 4, 5 ]"
        ),
        "for (var i = 0; i < 3; i++) { var last = i }\nif (i) var yes = 1\nelse yes = 2": None,
        "[i, last, yes, String(f)]": "[ 3, 2, 1, 'function f() { return g() + a }' ]",
        "\ufeff#!/usr/bin/env node\r\nexport const e = 6\r\ne;": "6",
        "const URL = 'mine'; function process() { return { URL } }": None,
        "[process(), typeof globalThis.URL]": "[ { URL: 'mine' }, 'function' ]",
        "async function main() { await new Promise(setImmediate); return 7 }\nmain()": "7",
    }
    assert {code: js(node, code) for code in steps} == steps
    assert failure(node, "e = 1")[:2] == ("TypeError", "Assignment to constant variable.")
    assert failure(node, "const a = missing()")[0] == "ReferenceError"
    assert js(node, "a") == "10"
    assert cell(node, "a")["error"]["name"] == "NameError"


def test_output_is_whole_and_in_order(server):
    code = """
    console.log("a"); console.error("e"); display({ n: 1 })
    require("child_process").execSync("cat; node -p 6*7", { stdio: "inherit" })
    process.stdout.write("b".repeat(30000) + "\\n"); setTimeout(() => {}, 1e6); undefined
    """
    result = cell(server, code, language="js")
    assert (result["stdout"], result["stderr"]) == (f"a\n{{ n: 1 }}\n42\n{'b' * 30000}\n", "e\n")
    png = b"\x89PNG\r\n\x1a\n" + bytes(40)
    code = f"Buffer.from('{base64.b64encode(png).decode()}', 'base64')"
    assert with_pictures(server, code, language="js")[1] == [png]


def test_errors_quote_the_cell(server):
    js(server, "function check(n) {\n  throw new RangeError(`not ${n}`)\n}")
    assert failure(server, "await 1\ncheck(2)") == (
        "RangeError",
        "not 2",
        "RangeError: not 2\n    at check (<cell-1>:2)\n      throw new RangeError(`not ${n}`)\n"
        "    at eval (<cell-2>:2)\n      check(2)\n",
    )
    assert failure(server, "1\nlet a b")[2].endswith("<cell-3>:2\n      let a b\n")
    assert failure(server, "throw 'plain'")[:2] == ("Error", "plain")
    assert failure(server, "(async () => check(3))(); 1")[1] == "not 3"
    assert failure(server, "await new Promise(() => setTimeout(check, 1, 4))")[1] == "not 4"
    ended = cell(server, "process.exit(3)", language="js")
    assert (ended["error"]["name"], ended["state_lost"]) == ("InterpreterExit", True)
    assert js(server, "typeof check") == "'undefined'"


def test_import_and_require(host, node):
    files = {"a.mjs": "export default 1; export const b = 2", "c.cjs": "module.exports = 3"}
    code = "import a, { b as c } from './a.mjs'; import * as path from 'path';\n"
    code += "[a, c, path.sep, require('./c.cjs'), (await import('./c.cjs')).default]"
    assert js(node, code, files=files) == "[ 1, 2, '/', 3, 3 ]"
    files = {"a.mjs": "export default 4", "c.cjs": "module.exports = 5"}
    assert js(node, "import a from './a.mjs'; [a, require('./c.cjs')]", files=files) == "[ 4, 5 ]"
    assert "an export named 'no'" in failure(node, "import { no } from 'fs'")[1]
    host.mkdir("node_modules")
    assert "Cannot find module 'late'" in failure(node, "require('late')")[1]
    assert "Cannot find module 'late'" in failure(node, "import 'late'")[1]
    host.write("node_modules/late/package.json", '{"main": "lib.js"}')
    host.write("node_modules/late/lib.js", "exports.n = 6")
    assert js(node, "import { n } from 'late'; n + require('late').n") == "12"


def test_a_timeout_interrupts_and_keeps_the_variables(node):
    sleeper = Sleeper()
    js(node, "let n = 0; const pause = (ms) => new Promise((r) => setTimeout(r, ms))")
    for endless in (
        "while (true) console.log(n++)",
        "await pause(1); while (true) n++",
        "await new Promise(() => setTimeout(() => { while (true) n++ }))",
        "async function main() { for (;;) { await pause(5); n++ } }; main()",
        "for (;;) try { await require('timers/promises').setTimeout(5); n++ } catch {}",
        f"require('child_process').execSync('{sleeper}')",
    ):
        result = cell(node, endless, language="js", timeout_seconds=0.3)
        assert (result["killed"], result.get("state_lost")) == ("timeout", None), endless
        after = cell(node, "var m = n; await pause(50); console.log(n - m)", language="js")
        assert (after["stdout"], after["error"]) == ("0\n", None), endless
    sleeper.assert_gone()


def test_a_script_ends_as_it_does_under_node(host, server):
    host.write("bin/name.js", "module.exports = 'n'")
    code = "setTimeout(() => console.log(require('./name.js'), process.argv.slice(2)), 50);\n"
    host.write("bin/main.js", code + "if (require.main === module) console.log('main')")
    result = server.call("run_code", path="bin/main.js", args=["a b"], language="js")
    assert (result["stdout"], result["error"]) == ("main\nn [ 'a b' ]\n", None)
    assert failure(server, "setInterval(() => {}, 9); null.a", fresh=True)[0] == "TypeError"


def check_typescript(server):
    assert value(server, PROGRAM, language="ts") == "Box { name: 'b', size: 1, items: [] }"
    again = "enum Size { Huge }\nconst found: boolean = existsSync('/'); [found, Size, box.name]"
    assert value(server, again, language="ts") == "[ true, { '0': 'Huge', Huge: 0 }, 'b' ]"
    name, _, traceback = failure(server, "1\nlet n: number = ;", "typescript")
    assert (name, traceback.splitlines()[-1].strip()) == ("SyntaxError", "let n: number = ;")


def test_typescript_with_nodes_own_compiler(host, lab):
    use_new_node(host)
    check_typescript(host.mcp())


@pytest.mark.needs("npm")
def test_an_old_node_gets_a_compiler_once_or_an_error_with_the_remedy(host, lab):
    require_old_node()
    registry, server = Registry(host, lab), host.mcp()
    error = server.error("run_code", code="1", language="ts")
    assert error.code == "install_failed"
    assert "use Node 22.6 or later, or put the npm package amaro in" in error.message
    registry.npm("amaro", "1.3.0", files=amaro_files())
    check_typescript(server)
    registry.site.pages.clear()
    assert value(host.mcp(), "1 as number", language="ts") == "1"


def test_an_old_node_uses_the_workspaces_compiler(host, lab):
    require_old_node()
    for name, content in amaro_files().items():
        host.write(f"node_modules/amaro/{name}", content)
    assert value(host.mcp(), "enum A { B }; A", language="ts") == "{ '0': 'B', B: 0 }"
