"""The template `code-interpreter-v1`: its libraries, and their first install."""

import re

import pytest
from e2b import SandboxException, Template, wait_for_url
from e2b_code_interpreter import Sandbox

from harness.e2b import E2bServer, failure, out
from harness.host import REPOSITORY
from harness.index import Index, wheel
from harness.observe import wait_until
from harness.sandboxes import cache_of

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")
LIST = (REPOSITORY / "src/policy/code_interpreter.txt").read_text()


def test_a_slow_first_install_outlasts_its_sandbox_and_an_import_waits_for_the_rest(host, lab):
    index = Index(lab)
    for name in re.findall(r"^[a-z][\w-]*", LIST, re.MULTILINE):
        index.add(wheel(name.replace("-", "_"), "1.1.0" if name == "e2b-charts" else "0.0.1"))
    host.env |= {"PIP_INDEX_URL": index.url, "PIP_TIMEOUT": "300"}
    E2bServer(host)
    index.flowing.clear()
    assert Sandbox.create().kill()
    index.flowing.set()
    wait_until(lambda: list(cache_of(host).glob("packages/*/complete")), "the install")

    index.flowing.clear()
    sandbox, said = Sandbox.create(), []
    assert sandbox.run_code("import pandas; pandas.VERSION").text == "0.0.1"
    assert sandbox.run_code("import unlisted").error.name == "ModuleNotFoundError"

    def let_it_finish(message):
        said.append(message.line)
        index.flowing.set()

    assert sandbox.run_code("import sympy; sympy.VERSION", on_stderr=let_it_finish).text == "0.0.1"
    assert said == ["tideyard: waiting for the first install of sympy\n"]
    for each in sandbox, Sandbox.create():
        assert out(each, "pytest; python -c 'import spacy'") == "pytest 0.0.1"
    assert len(index.downloads) == len(set(index.downloads))


def test_packages_that_cannot_be_had_fail_the_creation(host):
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(host.elsewhere)}
    E2bServer(host)
    with pytest.raises(SandboxException, match=r"beautifulsoup4.*the template `base`"):
        Sandbox.create()
    assert Sandbox.list().next_items() == []


def test_the_config_file_can_replace_it(host):
    name, content = wheel("pebble")
    host.write(host.elsewhere / name, content)
    host.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(host.elsewhere)}
    settings = '[templates.code-interpreter-v1]\npackage = ["pebble"]\n'
    E2bServer(host, f"--config={host.config(host.root / 'c.toml', settings)}")
    assert Sandbox.create().run_code("import pebble; pebble.VERSION").text == "1.0"


@pytest.mark.needs("curl")
def test_its_health_can_be_checked_from_inside_and_no_cell_run(host):
    settings = "[templates.code-interpreter-v1]\n"
    E2bServer(host, f"--config={host.config(host.root / 'c.toml', settings)}")
    ready = wait_for_url("http://localhost:49999/health")
    Template.build(Template().from_template("code-interpreter-v1").set_ready_cmd(ready), "mine")
    built = Sandbox.create("mine")
    built.pause(mode="filesystem")
    for sandbox in Sandbox.create(), built.connect():
        assert out(sandbox, "curl -fsS 0.0.0.0:49999/health") == '"OK"'

    cell = """curl -s -w %{http_code} -d '{"code": "1"}' localhost:49999/execute"""
    assert out(sandbox, cell).endswith("run cells with the SDK\n403")
    silent_client = "exec 3<>/dev/tcp/127.0.0.1/49999"
    assert out(sandbox, f"{silent_client}; curl -fsS localhost:49999/health") == '"OK"'
    # Elsewhere the port is free for a server of the user's own.
    assert failure(Sandbox.create("base"), "curl -s localhost:49999/health").exit_code == 7
