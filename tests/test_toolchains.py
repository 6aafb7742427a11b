"""Toolchains in the user's home run with no flag, and open up nothing else."""

import os
from pathlib import Path

import pytest

from harness import toolchains
from harness.host import python
from harness.observe import snapshot

PRINT_PREFIX = "import json, sys; print(sys.base_prefix)"
INSTALLS = {
    "pyenv": (toolchains.install_pyenv, python(PRINT_PREFIX)),
    "conda": (toolchains.install_conda, python(PRINT_PREFIX)),
    "nvm": (toolchains.install_nvm, ["node", "-p", "path.resolve(process.execPath, '../..')"]),
    "rustup": (toolchains.install_rustup, ["rustc", "--print", "sysroot"]),
}


@pytest.mark.parametrize("name", INSTALLS)
def test_toolchain_runs_and_is_read_only(host, name):
    install, print_prefix = INSTALLS[name]
    prefix = install(host)
    assert host.inside(print_prefix).ok() == str(prefix)
    host.inside(["touch", prefix / "bin/planted"])
    assert not (prefix / "bin/planted").exists()
    host.outside(["touch", prefix / "bin/planted"]).ok()


@pytest.mark.parametrize("name", INSTALLS)
def test_no_toolchains_hides_it(host, name):
    prefix = INSTALLS[name][0](host)
    host.inside(["ls", prefix / "bin"]).ok()
    assert host.inside(["ls", prefix / "bin"], "--no-toolchains").failed


def test_workspace_info_lists_the_toolchains(host):
    toolchains.install_nvm(host)
    assert "node" in str(host.mcp().call("workspace_info")["toolchains"])
    assert not host.mcp("--no-toolchains").call("workspace_info")["toolchains"]


@pytest.mark.only_as("root" if os.geteuid() == 0 else "user")
@pytest.mark.parametrize("program", ["python3", "node", "rustc"])
def test_this_machines_own_toolchain_runs(host, program):
    """The real installation of whoever runs the tests, with all its plug-ins."""
    toolchains.find_program(program)
    names = ("PATH", "PYENV_ROOT", "NVM_DIR", "CARGO_HOME", "RUSTUP_HOME")
    host.env |= {name: os.environ[name] for name in names if name in os.environ}
    host.env["HOME"] = str(Path.home())
    assert host.inside([program, "--version"]).ok() == host.outside([program, "--version"]).ok()


@pytest.mark.as_root_too
def test_credentials_beside_toolchains_stay_unreadable(host):
    for install in (toolchains.install_rustup, toolchains.install_nvm, toolchains.install_uv):
        install(host)
    for name in (
        ".cargo/credentials.toml",
        ".cargo/credentials",
        ".ssh/id_ed25519",
        ".npmrc",
        ".pypirc",
        ".local/share/keyrings/login",
        ".local/share/uv/credentials/credentials.toml",
    ):
        canary = host.plant(host.home / name)
        assert host.outside(["cat", canary.path]).ok() == canary.secret
        assert canary.secret not in host.inside(["cat", canary.path]).out, name


def test_token_in_cargos_config_stays_unreadable(host):
    toolchains.install_rustup(host)
    canary = host.plant(host.home / ".cargo/config.toml", '[registry]\ntoken = "{}"')
    assert host.outside(["cat", canary.path]).ok() == canary.secret
    assert "canary" not in host.inside(["cat", canary.path]).out


@pytest.mark.needs("cc")
@pytest.mark.as_root_too
def test_cargo_test_builds_from_the_hosts_cache_and_leaves_it_alone(host):
    toolchains.install_rustup(host)
    version = toolchains.copy_fetched_itoa(host)
    package = '[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2021"\n'
    host.write("Cargo.toml", f'{package}[dependencies]\nitoa = "={version}"\n')
    host.write("src/lib.rs", '#[test] fn f() { assert_eq!(itoa::Buffer::new().format(7), "7"); }')
    host.outside("cargo fetch --offline").ok()
    before = snapshot(host.home / ".cargo"), snapshot(host.home / ".rustup")
    assert "1 passed" in host.inside("cargo test").ok()
    assert (snapshot(host.home / ".cargo"), snapshot(host.home / ".rustup")) == before


@pytest.mark.parametrize("install", [toolchains.install_pyenv, toolchains.install_uv])
def test_projects_venv_runs(host, install):
    prefix = install(host)
    host.outside([prefix / "bin/python3", "-m", "venv", "--without-pip", ".venv"]).ok()
    assert host.inside([".venv/bin/python", "-c", PRINT_PREFIX]).ok() == str(prefix)
    script = ". .venv/bin/activate && python -c 'import sys; print(sys.prefix)'"
    assert host.inside(script).ok() == str(host.path(".venv"))


def test_uv_makes_a_venv_from_its_own_python(host):
    prefix = toolchains.install_uv(host)
    host.inside("uv venv --offline --managed-python").ok()
    assert host.inside([".venv/bin/python", "-c", PRINT_PREFIX]).ok() == str(prefix)


def test_active_venv_outside_the_workspace_runs(host):
    venv = host.home / "venvs/tools"
    host.outside(["python3", "-m", "venv", "--without-pip", venv]).ok()
    neighbour = host.plant(host.home / "venvs/notes")
    host.prepend_path(venv / "bin")
    host.env["VIRTUAL_ENV"] = str(venv)
    assert host.inside(python("import sys; print(sys.prefix)")).ok() == str(venv)
    assert host.inside(["cat", neighbour.path]).failed


@pytest.mark.parametrize("entry", ["home", "home/bin", "home/.local/bin", "elsewhere/bin"])
def test_path_entry_does_not_open_the_directory_around_it(host, entry):
    host.prepend_path(host.mkdir(host.root / entry))
    for place in ("home/notes", "home/.local/share/notes", "elsewhere/notes"):
        canary = host.plant(host.root / place)
        assert host.outside(["cat", canary.path]).ok() == canary.secret
        assert host.inside(["cat", canary.path]).failed


@pytest.mark.parametrize(
    "plant",
    [
        "ln -s {0} .venv",
        "mkdir .venv; ln -s {0}/bin .venv/bin",
        "mkdir -p .venv/bin; ln -s {0}/bin/python3 .venv/bin/python3;"
        "ln -s python3 .venv/bin/python; echo 'home = {0}/bin' > .venv/pyvenv.cfg",
    ],
    ids=["venv", "bin", "interpreter"],
)
def test_venv_rewritten_to_point_outside_opens_nothing(host, plant):
    # The target looks like a venv, which makes it the most tempting one.
    target = host.elsewhere / "private"
    host.outside(["python3", "-m", "venv", "--without-pip", target]).ok()
    canary = host.plant(target / "bin/secret")
    host.prepend_path(host.path(".venv/bin"))
    host.env["VIRTUAL_ENV"] = str(host.path(".venv"))
    host.inside(plant.format(target)).ok()
    assert host.outside(["cat", canary.path]).ok() == canary.secret
    assert host.inside(["cat", canary.path]).failed


def test_tideyard_runs_no_program_from_the_workspace_on_the_host(host):
    marker = host.elsewhere / "ran-on-host"
    for name in ("git", "python", "python3", "node", "cargo", "rustc", "rustup", "pyenv", "go"):
        host.write(f".venv/bin/{name}", f"#!/bin/sh\ntouch {marker}\n", mode=0o755)
    host.prepend_path(host.path(".venv/bin"))
    host.inside(["true"]).ok()
    host.mcp().call("workspace_info")
    assert not marker.exists()
    host.outside(["git"]).ok()
    assert marker.exists()
