"""Kernels for R and Java, and the 800 MB of libraries of `code-interpreter-v1`.

They are too large for the default run, so only scripts/kernels runs this.
"""

import base64
import os

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from harness.e2b import E2bServer
from harness.index import offer_data_science

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")


@pytest.mark.parametrize(
    ("language", "keep", "hello", "variable", "wait", "fail"),
    [
        ("r", "x <- 7", 'cat("Hi", x)', 'Sys.getenv("NAME")', "Sys.sleep(99)", 'stop("no")'),
        (
            "java",
            "int x = 7;",
            'System.out.print("Hi " + x)',
            'System.getProperty("NAME")',
            "Thread.sleep(99000)",
            'throw new Error("no");',
        ),
    ],
    ids=["r", "java"],
)
def test_r_and_java(host, language, keep, hello, variable, wait, fail):
    prefix = os.environ["TIDEYARD_TEST_KERNELS"]
    host.prepend_path(f"{prefix}/bin")
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{prefix}/wheels"}
    E2bServer(host, f"--readable-root={prefix}")
    sandbox = Sandbox.create("base", envs={"NAME": "usual"})

    def run(code, **options):
        return sandbox.run_code(code, language=language, **options)

    assert run(keep).error is None
    assert "own" in run(variable, envs={"NAME": "own"}).results[0].text
    assert "usual" in run(variable).results[0].text
    assert "no" in run(fail).error.value
    with pytest.raises(TimeoutException):
        run(wait, timeout=2)
    cell = run(hello)
    assert ("".join(cell.logs.stdout), cell.logs.stderr) == ("Hi 7", [])
    if language == "r":
        assert base64.b64decode(run("plot(1:3)").results[0].png).startswith(b"\x89PNG")


@pytest.mark.timeout(600)
def test_code_that_was_written_for_e2b_runs(host, base_dir):
    offer_data_science(host, base_dir)
    E2bServer(host)
    sandbox = Sandbox.create(timeout=600)
    code = """
    import matplotlib.pyplot as plt, pandas
    plt.boxplot([[1, 2, 3], [4, 5, 9]], labels=["a", "b"], patch_artist=True)
    plt.title("Two")
    plt.show()
    pandas.DataFrame({"n": [1, None]}).fillna(method="ffill")
    """
    figure, table = sandbox.run_code(code, timeout=500).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (table.data, "<table" in table.html) == ({"n": [1, 1]}, True)
    assert (figure.chart.title, [it.median for it in figure.chart.elements]) == ("Two", [2, 5])

    assert sandbox.run_code("plt.boxplot([1, 2]);").logs.stderr == []

    code = "import io, PIL.Image; image = PIL.Image.new('RGB', (3, 2)); image.save('a.png')"
    (saved,) = sandbox.run_code(f"{code}; image.save(io.BytesIO(), 'PNG')").results
    assert base64.b64decode(saved.png) == sandbox.files.read("a.png", format="bytes")
    others = "import bs4, openpyxl, orjson, plotly.express, pytz, seaborn, sklearn, xarray, xlrd"
    assert sandbox.run_code(others).error is None
    # The tests have no wheels of the packages that are installed later.
    missing = sandbox.run_code("import spacy")
    assert missing.error.name == "ModuleNotFoundError"
    assert "spacy is missing: cannot install" in "".join(missing.logs.stderr)
    assert Sandbox.create("base").run_code("import seaborn").error.name == "ModuleNotFoundError"
