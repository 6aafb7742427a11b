"""A package that uv manages, with pytest, and ruff as a pre-commit hook."""

import zipfile
from pathlib import Path

from compat.credentials import SECRET
from compat.downloads import Wheels
from compat.lab import Lab
from compat.registries import GIT, PYPI
from compat.scenario import Known, Scenario, Step

WHEELS = Wheels(
    "uv", "pre-commit", "ruff", "pytest", "setuptools", "jinja2", "tabulate", "idna", "sqlparse"
)
SETTINGS = {
    ".config/uv/uv.toml": f"""
        [[index]]
        url = "http://dev:{SECRET}@{PYPI}/simple/"
        default = true
    """,
    ".config/pip/pip.conf": f"""
        [global]
        index-url = http://dev:{SECRET}@{PYPI}/simple/
        trusted-host = {PYPI}
        disable-pip-version-check = true
    """,
}
# As ruff's own hook repository does, it only depends on the program.
HOOKS = {
    ".pre-commit-hooks.yaml": "- {id: ruff, name: ruff, entry: ruff check -q, language: python,"
    " types: [python]}\n",
    "pyproject.toml": """
        project = { name = "hooks", version = "1", dependencies = ["ruff"] }
        tool.setuptools.packages = []
    """,
}
PROJECT = {
    ".gitignore": ".venv\n__pycache__\n*.egg-info\ndist\n",
    "pyproject.toml": """
        [project]
        name = "letters"
        version = "1.0"
        requires-python = ">=3.11"
        dependencies = ["jinja2"]

        [dependency-groups]
        dev = ["pytest"]

        [tool.uv]
        # The index has only what this machine needs.
        environments = ["sys_platform == 'linux'"]

        [build-system]
        requires = ["setuptools"]
        build-backend = "setuptools.build_meta"
    """,
    "src/letters/__init__.py": """
        from jinja2 import Template


        def greet(name):
            return Template("Dear {{ name | e }}").render(name=name)
    """,
    "tests/test_letters.py": """
        from concurrent.futures import ProcessPoolExecutor

        from letters import greet


        def test_in_other_processes(tmp_path):
            with ProcessPoolExecutor(2) as pool:
                (tmp_path / "letter").write_text(pool.submit(greet, "A & B").result())
            assert (tmp_path / "letter").read_text() == "Dear A &amp; B"
    """,
}
TEST = "uv run -q pytest -q | grep -o '1 passed'"
PIP_INSTALL = "python3 -m venv --clear /tmp/venv && /tmp/venv/bin/pip install -q"


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    lab.registries.add_wheels(WHEELS.path)
    # uv's installer puts two files here.
    with zipfile.ZipFile(next(WHEELS.path.glob("uv-*.whl"))) as wheel:
        for member in filter(lambda it: it.endswith(("/uv", "/uvx")), wheel.namelist()):
            home.write(f".local/bin/{Path(member).name}", "", 0o755).write_bytes(wheel.read(member))
    home.write_all(".", SETTINGS)
    config = f"repos: [{{repo: '{lab.publish('hooks', HOOKS)}', rev: v1, hooks: [{{id: ruff}}]}}]\n"
    wheel_url = f"http://{PYPI}/files/{next(WHEELS.path.glob('idna-*.whl')).name}"
    home.write_all(project, PROJECT | {".pre-commit-config.yaml": config, "pinned.txt": wheel_url})
    home.sh(
        f"""
        uv tool install -q pre-commit && uvx -q ruff --version && uv sync -q
        {PIP_INSTALL} -r pinned.txt
        git init -q && pre-commit install && git add -A && git commit -qm 'First version'
        """,
        project,
    )


STEPS = (
    Step(
        "find the tools", "type -P uv pre-commit; uv -V; pre-commit -V", r"\.local/bin/pre-commit"
    ),
    Step("`uv run pytest`", TEST, "1 passed"),
    Step("`uv sync` from the cache", f"rm -r .venv; uv sync -q --offline; {TEST}", "1 passed"),
    Step("`uv build` from the cache", "uv build -q --offline; ls dist", r"letters-1\.0-py3"),
    Step("`uvx` from the cache", "uvx -q --offline ruff --version", r"ruff \d"),
    Step(
        "`pip install` from the cache",
        f"{PIP_INSTALL} --retries 0 -r pinned.txt; /tmp/venv/bin/pip freeze",
        "idna",
    ),
    Step(
        "pre-commit stops a bad commit, and passes a good one",
        """
        echo 'import os' > extra.py && git add extra.py
        git commit -qm Bad 2>&1 | grep -o F401 || true
        echo 'VALUE = 1' > extra.py && git commit -qam Good 2>&1 && git log --format='%H %s'
        """,
        "F401.*Passed.* Good",
    ),
    Step(
        "`uv add`",
        "uv add -q tabulate; uv run -q python -c 'import tabulate'; git diff uv.lock",
        r'\+name = "tabulate"',
        [PYPI],
    ),
    Step(
        "`pip install`",
        f"{PIP_INSTALL} tabulate; /tmp/venv/bin/pip freeze",
        "tabulate==",
        [PYPI],
    ),
    Step("`uv tool install`", "uv tool install -q sqlparse; echo done", "done", [PYPI]),
    Step("run that tool later", "echo 'select 1' | sqlformat -k upper -", "SELECT 1"),
    Step(
        "pre-commit builds a new environment",
        """
        sed -i 's/{id: ruff}/{id: ruff, additional_dependencies: [idna]}/' .pre-commit-config.yaml
        git add -A && pre-commit run --all-files
        """,
        "Installing environment.*Passed",
        [GIT, PYPI],
    ),
    Step(
        "`pre-commit install` of another hook",
        "pre-commit install --hook-type pre-push",
        "installed at",
        known=Known("git's hooks cannot be changed", "hooks/pre-push", ["--git=write"]),
    ),
    Step("carry on outside", TEST, "1 passed", [PYPI], on_host=True),
)
SCENARIO = Scenario(
    "python",
    prepare,
    STEPS,
    {"python3": "python3", "/usr/lib*/python3*/ensurepip": "python3-venv"},
    [WHEELS],
)
