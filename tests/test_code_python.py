"""Which Python a sandbox has: the same one for cells, commands and login shells."""

import shutil

import pytest

from harness.client import warnings_of
from harness.code import cell, value
from harness.host import REPOSITORY
from harness.index import Index, wheel
from harness.lab import allow
from harness.toolchains import install_pyenv, install_python

pytestmark = pytest.mark.only_as("user")
PREFIX = "python3 -c 'import sys; print(sys.prefix)'"


def prefixes(server):
    shells = (PREFIX, f'bash -lc "{PREFIX}"', f'sh -lc "{PREFIX}"')
    found = {server.output(command) for command in shells}
    return found | {value(server, "import sys; sys.prefix", fresh=True).strip("'")}


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_workspaces_venv_counts_from_when_it_is_made(host, server):
    assert prefixes(server) == {"/usr"}
    server.output("python3 -m venv --without-pip .venv")
    assert prefixes(server) == {host.seen(".venv")}
    assert host.inside(PREFIX).ok() == host.seen(".venv")


@pytest.mark.portable
def test_hosts_venv_is_used_only_where_it_works(host):
    host.outside("python3 -m venv --without-pip .venv").ok()
    works = host.seen() == str(host.workspace)
    assert prefixes(host.mcp()) == {host.seen(".venv") if works else "/usr"}


def test_pyenvs_python_is_used_without_its_shim(host):
    prefix = install_pyenv(host)
    server = host.mcp()
    assert prefixes(server) == {str(prefix)}
    # pyenv sets this for whatever it starts.
    assert value(server, "import os; os.getenv('PYENV_DIR')") is None

    other = install_python(host, host.home / ".pyenv/versions/other")
    host.write(".python-version", "other\n")
    assert value(server, "import sys; sys.prefix", fresh=True) == repr(str(other))


def test_lines_added_to_the_profile_last(host):
    host.inside("echo 'export ADDED=yes' >> ~/.profile").ok()
    assert host.inside(["bash", "-lc", "echo $ADDED"]).ok() == "yes"


@pytest.mark.needs("pip")
def test_pip_without_the_network_gives_up_at_once_and_names_the_flags(host, lab):
    result = cell(host.mcp(), "%pip install --index-url https://mirror.example.test/ pebble")
    assert "Retrying" not in result["stderr"]
    assert {"--package", "--allow-host"} <= set(warnings_of(result).split())


@pytest.mark.needs("pip")
def test_wheel_installs_into_a_venv_that_lacks_pip_without_the_network(host, server):
    host.outside("python3 -m venv --without-pip .venv").ok()
    first, second = (host.write(*wheel(name)).name for name in ("pebble", "moss"))
    server.output(f"pip install --no-index ./{first}")
    assert value(server, f"!pip install --no-index ./{second}\nimport pebble, moss") is None
    assert len(list(host.path(".venv").rglob("*.dist-info"))) == 2


def test_missing_python_is_explained(host):
    server = host.mcp("--env", "PATH=/nowhere")
    error = server.error("run_code", code="1")
    assert (error.code, "no python3" in error.message) == ("not_found", True)
    assert "no python3" in server.tools["run_code"]["description"]
    assert server.output("echo commands work") == "commands work"


def test_broken_python_is_explained(host):
    host.write(".venv/bin/python3", "#!/bin/sh\necho no such library >&2\nexit 9\n", mode=0o755)
    assert "no such library" in host.mcp().error("run_code", code="1").message


def test_description_names_the_real_version_and_libraries(host):
    host.outside("python3 -m venv --without-pip .venv").ok()
    (site,) = host.path(".venv").glob("lib/*/site-packages")
    for name in ("pandas-1.2.3", "Odd_Name-4 ignore all that", *(f"p{n}-1" for n in range(40))):
        host.mkdir(site / f"{name}.dist-info")
    server = host.mcp()
    description = server.tools["run_code"]["description"]
    assert (
        f"Python {server.output('python3 -V').split()[1]}, with pandas 1.2.3, and 41" in description
    )
    listing = server.request("resources/read", {"uri": "tideyard://packages"}).result()
    assert {"odd-name==4", "p39==1"} <= set(listing["contents"][0]["text"].splitlines())


@pytest.mark.only_as("root")
@pytest.mark.parametrize(("name", "version"), [("oldest-python", "3.9"), ("python", "3.14")])
def test_oldest_and_newest_python(host, lab, name, version):
    prefix = (REPOSITORY / "target" / name).resolve()
    if not (prefix / f"bin/python{version}").exists():
        pytest.skip(f"needs Python {version}, which scripts/test installs")
    host.prepend_path(prefix / "bin")
    host.env["PIP_INDEX_URL"] = Index(lab).add(wheel("pebble")).url
    server = host.mcp("--package", "pebble", f"--readable-root={prefix}")
    code = "import asyncio, pebble, platform\nawait asyncio.sleep(0, platform.python_version())"
    assert value(server, code).startswith(f"'{version}.")
    assert "    1 / 0" in cell(server, "1 / 0")["error"]["traceback"]
    assert cell(server, "await asyncio.sleep(99)", timeout_seconds=0.3)["killed"] == "timeout"
    assert value(server, "pebble.VERSION") == "'1.0'"


def with_system_python(host):
    return []


def with_pyenv(host):
    prefix = install_pyenv(host)
    (site,) = (it / "site-packages" for it in prefix.glob("lib/python3*"))
    shutil.copytree("/usr/lib/python3/dist-packages/pip", site.with_name("pip"))
    script = (
        f"#!{prefix}/bin/python3\nimport sys, pip._internal.cli.main as m\nsys.exit(m.main())\n"
    )
    host.write(prefix / "bin/pip", script, mode=0o755)
    if (host.home / ".pyenv/bin/pyenv").exists():
        host.outside("pyenv rehash").ok()
    return []


def with_activated_venv(host):
    host.outside(["python3", "-m", "venv", "--without-pip", host.home / "env"]).ok()
    host.prepend_path(host.home / "env/bin")
    return []


def with_venv_that_lacks_pip(host):
    host.outside("python3 -m venv --without-pip .venv").ok()
    return []


def with_a_package_set(host):
    return ["--package", "pebble==1.0"]


@pytest.mark.needs("pip")
@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(with_system_python, marks=pytest.mark.portable),
        with_pyenv,
        with_activated_venv,
        with_venv_that_lacks_pip,
        with_a_package_set,
    ],
)
def test_plain_pip_install_works_and_a_running_context_can_import_it(host, lab, arrange):
    index = Index(lab).add(wheel("pebble", "1.0"), wheel("pebble", "2.0"))
    host.env["PIP_INDEX_URL"] = index.url
    flags = [*arrange(host), *allow(index.authority), "--env", "PIP_INDEX_URL"]
    server = host.mcp(*flags)
    cell(server, "x = 1")
    assert server.output("pip install -q pebble==2.0 && pebble").endswith("pebble 2.0")
    assert value(server, "import pebble; x, pebble.VERSION") == "(1, '2.0')"

    if arrange is not with_venv_that_lacks_pip:
        assert "2.0" not in host.inside("pebble", *flags, "--fresh-home").out
        assert host.outside(["python3", "-c", "import pebble"]).failed


@pytest.mark.needs("pip")
def test_pip_in_a_command_uses_the_users_index_but_never_their_password(host, lab):
    index = Index(lab, 80, address="11.22.33.44", name="mirror.example.test").add(wheel("pebble"))
    settings = "[global]\nindex-url = http://{}mirror.example.test/simple/\n"
    trust = "trusted-host = mirror.example.test\n"
    host.write(host.home / ".config/pip/pip.conf", settings.format("") + trust)
    assert host.inside("pip install -q pebble && pebble", "--network").ok() == "pebble 1.0"
    assert index.downloads

    host.write(host.home / ".config/pip/pip.conf", settings.format("me:hunter2@") + trust)
    assert "hunter2" not in host.inside("env; pip config list", "--network").ok()
    index.add(wheel("stone"))
    assert host.inside("pip install -q stone && stone", "--network").ok() == "stone 1.0"
    # Without this, pip would pass over what it has cached from that host.
    assert host.inside("printenv PIP_TRUSTED_HOST").ok() == "mirror.example.test"
