"""Real package managers and clients, unchanged, against an allowed mock."""

import io
import json
import tarfile

import pytest

from harness.host import python
from harness.index import wheel
from harness.lab import API, allow
from harness.repos import git, make_repository

pytestmark = [pytest.mark.portable, pytest.mark.any_engine]


@pytest.fixture
def site(lab):
    lab.trust_sites()
    return lab.site(API, ports=(80, 443))


def npm_package(manifest):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as files:
        for name, text in {
            "package.json": json.dumps(manifest),
            "index.js": "exports.n=42",
        }.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            files.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


@pytest.mark.requires("mounts")
def test_pip_install_needs_just_its_index(host, site, gateway):
    name, content = wheel("pebble")
    site.pages["/simple/pebble/"] = f'<!DOCTYPE html><a href="/{name}">{name}</a>'.encode()
    site.pages[f"/{name}"] = content
    if host.outside(python("import ensurepip")).code != 0:
        pytest.skip("needs python3-venv installed system-wide")
    host.inside("python3 -m venv .venv").ok()
    install = (
        "PIP_CONFIG_FILE=/dev/null .venv/bin/pip install --disable-pip-version-check --retries 0 "
        f"--index-url https://{API}/simple pebble"
    )

    assert "--allow-host" in host.inside(install).err
    denied = host.inside(install, *gateway, *allow("other.test"))
    assert (denied.failed, site.requests) == (True, [])
    assert f"--allow-host {API}" in denied.err

    host.inside(install, *gateway, *allow(API)).ok()
    assert host.inside(".venv/bin/python -c 'import pebble; print(pebble.VERSION)'").ok() == "1.0"


@pytest.mark.requires("host_programs")
@pytest.mark.needs("node", "npm")
def test_npm_install(host, site, gateway):
    manifest = {"name": "pebble", "version": "1.0.0"}
    release = manifest | {"dist": {"tarball": f"https://{API}/pebble.tgz"}}
    listing = {"name": "pebble", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    site.pages |= {"/pebble": json.dumps(listing).encode(), "/pebble.tgz": npm_package(manifest)}
    host.write("package.json", "{}")
    # The machine's own npmrc may name another CA bundle.
    script = f"""npm install --globalconfig /dev/null --no-audit --no-update-notifier \
        --fetch-retries 0 --registry https://{API}/ pebble >&2 && node -p 'require("pebble").n'"""
    assert host.inside(script, *gateway, *allow(API)).ok() == "42"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_git_clone(host, site, gateway, scheme):
    origin = make_repository(host, host.elsewhere / "origin") / ".git"
    git(host, "update-server-info", cwd=origin)
    for path in filter(lambda path: path.is_file(), origin.rglob("*")):
        site.pages[f"/origin/{path.relative_to(origin)}"] = path.read_bytes()
    host.inside(["git", "clone", f"{scheme}://{API}/origin"], *gateway, *allow(API)).ok()
    assert host.read("origin/README") == "hello\n"


@pytest.mark.usefixtures("site")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_python_urllib(host, gateway, scheme):
    source = f"from urllib.request import urlopen; print(urlopen('{scheme}://{API}/').read())"
    assert host.inside(python(source), *gateway, *allow(API)).ok() == r"b'hello\n'"


@pytest.mark.requires("host_programs")
@pytest.mark.needs("node")
@pytest.mark.usefixtures("site")
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_nodes_fetch_which_ignores_proxy_variables(host, scheme):
    source = f"fetch('{scheme}://{API}/').then(r => r.text()).then(console.log)"
    assert host.inside(["node", "-e", source], *allow(API)).ok() == "hello"
