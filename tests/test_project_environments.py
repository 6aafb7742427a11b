"""The environments that Poetry, Pipenv and Hatch keep for a project, outside it, come along."""

import base64
import hashlib

import pytest

from harness.observe import snapshot

# Each row: the variable that moves its top, that top in the home, the path that is digested, and an
# environment's place.
TOOLS = {
    "poetry": ("POETRY_VIRTUALENVS_PATH", ".cache/pypoetry/virtualenvs", "", "app-{}-py3.11"),
    "pipenv": ("WORKON_HOME", ".local/share/virtualenvs", "Pipfile", "app-{}"),
    "hatch": ("HATCH_DATA_DIR", ".local/share/hatch", "", "env/virtual/app/{}/app"),
}


def digest(path):
    return base64.urlsafe_b64encode(hashlib.sha256(bytes(path)).digest()).decode()[:8]


def make_environment(host, path, word):
    host.outside(["/usr/bin/python3", "-m", "venv", "--without-pip", str(path)]).ok()
    (packages,) = path.glob("lib/*/site-packages")
    host.write(packages / "dependency.py", f"print({word!r})\n")


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_the_workspaces_environment_runs_and_no_other_shows(host, tool, is_moved):
    variable, usual, key, place = TOOLS[tool]
    top = host.home / ("elsewhere" if is_moved else usual)
    if is_moved:
        host.env[variable] = str(top)
    own, other = (place.format(digest(it / key)) for it in (host.workspace, host.root / "other"))
    make_environment(host, top / own, "mine")
    make_environment(host, top / other, "theirs")
    host.write(top / own / "bin/postactivate", "export TOKEN=canary-\n")
    before = snapshot(top)

    inside = f"~/{usual}/{own}"
    assert host.inside(f"{inside}/bin/python -c 'import dependency'").ok().strip() == "mine"
    assert host.inside(f"grep -Rsl 'canary-\\|theirs' ~ {inside}/bin/*; true").ok() == ""
    assert host.inside(f"echo new > {inside}/lib/new && cat {inside}/lib/new").ok().strip() == "new"
    assert snapshot(top) == before
    assert host.inside(f"ls {top / own}/lib 2>/dev/null; true", "--no-toolchains").ok() == ""


def test_poetry_keeps_the_python_that_was_chosen_for_this_project(host):
    top, name = host.home / ".cache/pypoetry/virtualenvs", f"app-{digest(host.workspace)}"
    make_environment(host, top / f"{name}-py3.9", "mine")
    choice = f'[{name}]\nminor = "3.9"\n'
    host.write(top / "envs.toml", f'[private-AAAAAAAA]\nminor = "3.12"\n\n{choice}')
    assert host.inside(f"cat {top}/envs.toml").ok().strip() == choice.strip()
