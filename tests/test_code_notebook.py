"""`run_code` takes what is written for Jupyter, whether or not IPython is installed."""

import re

import pytest

from harness.code import cell, replies, size_of, value, with_pictures
from harness.host import REPOSITORY
from harness.index import offer_data_science
from harness.toolchains import mirror_tree

# Whichever test comes first installs the template.
pytestmark = [
    pytest.mark.only_as("user"),
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("data-science"),
]
NEWEST_PYTHON = REPOSITORY / "target/python"
A_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9"
    "awAAAABJRU5ErkJggg=="
)
TIMES = r"CPU times: total: .*s\nWall time: .*s\n"
# Cells that run in this order, each with a pattern for its stdout, and its result.
MAGICS = [
    ("%matplotlib inline\nfor n in 1, 2:\n    !echo hi\n'''\n!kept'''", "hi\nhi\n", "'\\n!kept'"),
    ("!n=s; echo {n} $n ${n} {m} $USER $$n '$n'", r"2 2 s \{m\} user s \$n\n", None),
    ("import pathlib; p = pathlib.Path('a.b')\n!echo {n + 1:02} $p.stem $n.c", "03 a 2.c\n", None),
    ("""!echo '{"a": {"b":1}}' {1,2} {{n}} | awk '{print}'""", '{"a": {"b":1}} 1 2 {n}\n', None),
    ("def f(k):\n    out = !echo {k}; echo b c\n    return out\nf('a')", "", "['a', 'b c']"),
    ("x = f(1); x.s, x.n, x.grep('B'), x.fields(1)", "", r"('1 b c', '1\nb c', ['b c'], ['c'])"),
    ("!echo a \\\n  b\n(7\n % 4)", "a b\n", "3"),
    ("!!echo a", "", "['a']"),
    ("!false\n_exit_code", "", "1"),
    ("%%bash -s {n}\nx=(a b); echo ${x[1]} $1 {n}", "b 2 {n}\n", None),
    ("# Quietly\n%%sh --out kept --no-raise-error\necho a; exit 1", "", None),
    ("%%script python3\nprint(6 * 7)", "42\n", None),
    ("kept", "", r"'a\n'"),
    ("%%time\nx = 1\n!echo in\nx + 1", f"in\n{TIMES}", "2"),
    ("%%time\nimport asyncio\nawait asyncio.sleep(0, 5)", TIMES, "5"),
    ("%time y = {n: 3}\nz = %time y[2]\nz", TIMES * 2, "3"),
    ("t = %timeit -o -n 3 -r2 y[2]\nt.loops", r".*s ± .* of 2 runs, 3 loops each\)\n", "3"),
    ("%%timeit -n1 -r1 a = 4\nprint(a)", "4\n.* per loop .*\n", None),
    ("%prun -l 9 sorted([1])", r"(?s).*function calls.*sorted.*", None),
    ("%%writefile lib/m.py\ndef v(): return 1", "Writing lib/m.py\n", None),
    ("%cd lib\nhere = %pwd\nhere[-4:]", ".*/lib\n", "'/lib'"),
    ("%load_ext autoreload\n%autoreload 2\nfrom m import v\nv()", "", "1"),
    ("!sed -i s/1/2/ m.py", "", None),
    ("v()", "", "2"),
    ("%%writefile -a m.py\nimport sys; got = __name__, sys.argv[1:]", "Appending to m.py\n", None),
    ("%autoreload 0\n%cd -q -\n%run lib/m.py 'a b' $n\ngot", "", "('__main__', ['a b', '2'])"),
    ("%mkdir made\n%ls -d m*", "made\n", None),
    ("%env A=b {n}\n!echo $A\n%env A", "env: A=b 2\nb 2\n", "'b 2'"),
    ("%%capture out\nprint(1)\n!echo 2 >&2\ndisplay(3)", "", None),
    ("out.show(); out.stdout, out.stderr", "1\n3\n", r"('1\n', '2\n')"),
    ("%%markdown\n# Title", "# Title\n\n", None),
    ("len?", "len.*\nReturn the number of items.*\n", None),
    ("f??", "(?s)def f.*return out\n\n", None),
    ("get_ipython().system('echo {n}'); get_ipython().run_line_magic('env', 'A')", "2\n", "'b 2'"),
    ("cd -q made", "", None),
    ("%who_ls dict", "", "['y']"),
    ("%reset -f\nk = [1]\n%whos", r"k\tlist\t\[1\]\n", None),
    ("from IPython import get_ipython\nget_ipython().getoutput('echo a')", "", "['a']"),
    (
        "from IPython.core.magic import register_line_magic\n"
        "@register_line_magic\ndef twice(line): return line * 2\n%twice ab",
        "",
        "'abab'",
    ),
    (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "InteractiveShell.ast_node_interactivity = 'all'",
        "",
        None,
    ),
    ("1\nprint(2)\n3", "1\n2\n", "3"),
]
# Each with its error's name, and what its traceback must hold.
MISTAKES = [
    ("%nothing 1", "UsageError", "there is no %nothing here; write Python, or use one of %auto"),
    ("%%sql\nselect 1", "UsageError", "there is no %%sql here"),
    ("x = 1\n%%time\nx", "UsageError", "%%time is a cell magic; make it the first line"),
    ("%load_ext sql", "UsageError", "only autoreload works"),
    ("%timeit -z 1", "UsageError", "-z is not supported here"),
    ("%%bash\nexit 3", "CalledProcessError", "exit status 3"),
    ("%cd /gone", "FileNotFoundError", "/gone"),
    ("\n%%time\n!true\n1 / 0", "ZeroDivisionError", "line 4, in <module>\n    1 / 0"),
    ("\n\n!true\n%time 1 / 0", "ZeroDivisionError", "line 4, in <module>\n    %time 1 / 0"),
    ("!true \\\n a\n1 +", "SyntaxError", "line 3\n    1 +"),
    ("%%capture\nprint(1); 1 / 0", "ZeroDivisionError", "1 / 0"),
]
DISPLAYS = [
    ("display(Markdown('**a**'), HTML('<b>a</b>'))", r"\*\*a\*\*\n<b>a</b>\n", None),
    ("Math('x^2')", "", r"$\displaystyle x^2$"),
    ("JSON({'a': 1})", "", '{"a": 1}'),
    ("clear_output(wait=True); display(1, display_id=True).update(2)", "1\n2\n", None),
    ("display_markdown('*a*', raw=True)", r"\*a\*\n", None),
    ("display(IFrame('a.html', 1, 1))", r"<.*>\n\[no picture: only a browser .*\n", None),
    ("display(SVG('<svg></svg>'))", r"<.*>\n\[no picture: SVG needs .*\n", None),
]
POOLS = """
import concurrent.futures as futures, dataclasses, multiprocessing as mp

@dataclasses.dataclass
class Scaled:
    n: int

FACTOR = Scaled(int("10"))

def scale(n): return Scaled(n * FACTOR.n)
"""


@pytest.fixture
def science(host, base_dir):
    offer_data_science(host, base_dir)
    server = host.mcp("--template", "data-science", "--yield-after", "60")
    assert replies(server, cell(server, "1"))[-1]["error"] is None
    return server


@pytest.fixture
def newest(host):
    if not (NEWEST_PYTHON / "bin/python3.14").exists():
        pytest.skip("needs Python 3.14, which scripts/test installs if there is micromamba")
    prefix = host.home / "python"
    for part in ("bin", "lib", "conda-meta"):
        mirror_tree(host, NEWEST_PYTHON.resolve() / part, prefix / part)
    host.prepend_path(prefix / "bin")
    server = host.mcp()
    assert value(server, "import sys; sys.version_info[:2]") == "(3, 14)"
    return server


@pytest.fixture(params=["server", "science", "newest"])
def notebook(request, host):
    return request.getfixturevalue(request.param)


def check_cells(notebook, cells):
    for code, stdout, result in cells:
        reply = notebook.call("run_code", code=code)
        assert (reply["error"], reply["result"]) == (None, result), code
        assert re.fullmatch(stdout, reply["stdout"]), (code, reply)


def test_magics_and_shell_lines(notebook):
    for code, name, words in MISTAKES:
        error = notebook.call("run_code", code=code)["error"]
        assert (error["name"], words in error["traceback"]) == (name, True), (code, error)
        assert "tideyard" not in error["traceback"]
    assert "exited with 3" in cell(notebook, "!exit 3")["stderr"]
    check_cells(notebook, MAGICS)


def test_ipython_display(notebook):
    value(notebook, "from IPython.display import *")
    check_cells(notebook, DISPLAYS)
    value(notebook, f"import base64; png = base64.b64decode({A_PNG!r})")
    shown = "open('a.png', 'wb').write(png); display(Image(filename='a.png')); Image(png)"
    assert list(map(size_of, with_pictures(notebook, shown)[1])) == [(1, 1)] * 2


def test_process_pools_have_what_cells_define(notebook):
    value(notebook, POOLS)
    for pool in (
        "mp.Pool(1)",
        "futures.ProcessPoolExecutor(1)",
        "mp.get_context('spawn').Pool(1)",
        "futures.ProcessPoolExecutor(1, mp.get_context('forkserver'))",
    ):
        code = f"with {pool} as pool:\n    out = list(pool.map(scale, [1, 2]))\nout"
        assert value(notebook, code) == "[Scaled(n=10), Scaled(n=20)]", pool
    assert (
        value(notebook, "import multiprocessing as m; m.set_start_method('spawn')", fresh=True)
        is None
    )


def test_shell_line_can_be_interrupted_and_the_rest_of_its_cell_does_not_run(server):
    for code in ("x = 1\n!sleep 600\nx = 2", "%%capture\n!sleep 600\nx = 2"):
        assert cell(server, code, timeout_seconds=0.5)["killed"] == "timeout"
        assert cell(server, "print(x)")["stdout"] == "1\n"


def test_libraries_are_not_told_of_a_notebook_or_of_a_missing_ipython(server):
    value(server, "from IPython.display import HTML\n!true")
    assert value(server, "import importlib.util as u; u.find_spec('IPython')") is None
    assert cell(server, "eval('get_ipython()', {})")["error"]["name"] == "NameError"


def test_ipython_is_loaded_only_to_transform_a_cell(science):
    loaded = "import sys; {'IPython', 'prompt_toolkit'} & set(sys.modules)"
    assert value(science, loaded) == "set()"
    # Only IPython's transformer knows this escape.
    assert cell(science, "!true\n/print 1 2")["stdout"] == "1 2\n"
    assert value(science, loaded) == "set()"


def test_rich_results_of_the_templates_libraries(science):
    value(science, "import IPython, pandas as pd, plotly.express as px, scipy, requests")
    value(science, "frame = pd.DataFrame({'a': [1, 2], 'b': [0.5, 1.5]})")
    plot = r"<plotly figure 'T': bar of 2 points>\n\[no picture: plotly needs .*kaleido.*\]\n"
    check_cells(
        science,
        [
            ("f = px.bar(frame, x='a', y='b', title='T'); f.show(); display(f)", plot * 2, None),
            ("frame.style.format('{:.2f}')", "", " a b\n0 1.00 0.50\n1 2.00 1.50\n"),
            ("frame.to_excel('a.xlsx'); pd.read_excel('a.xlsx').shape", "", "(2, 3)"),
            ("frame.to_markdown().count('|')", "", "16"),
        ],
    )
    assert len(with_pictures(science, "%matplotlib inline\nframe.plot();")[1]) == 1
