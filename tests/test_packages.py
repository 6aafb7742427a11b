"""Package sets: where they come from, the cache, and what an install may and may not do."""

import json
import shutil
import signal

import pytest

from harness.client import text_of
from harness.code import cell, replies, value
from harness.host import TIDEYARD_FAILED, python
from harness.index import Index, sdist, wheel
from harness.lab import PRIVATE, PUBLIC
from harness.observe import PATIENCE, wait_until
from harness.sandboxes import Launched, cache_of
from harness.toolchains import find_program, link_file

pytestmark = pytest.mark.only_as("user")
PEBBLE = ("--package", "pebble")


@pytest.fixture
def index(host, lab):
    index = Index(lab).add(
        wheel("pebble", "1.0", requires=["sand"]),
        wheel("pebble", "0.9"),
        wheel("sand"),
        wheel("shell", requires=["sand"]),
        wheel("moss"),
    )
    host.env["PIP_INDEX_URL"] = index.url
    return index


@pytest.fixture(params=["pip", "uv"])
def installer(host, request):
    if request.param == "uv":
        link_file(host, find_program("uv"), host.home / ".local/bin/uv")
        host.prepend_path(host.home / ".local/bin")
    return request.param


def refusal(host, *flags):
    result = host.outside(host.run_argv("true", *flags))
    assert result.code == TIDEYARD_FAILED, result.err
    return result.err


def complete_sets(host):
    return list(cache_of(host).glob("packages/*/complete"))


@pytest.mark.portable
@pytest.mark.as_root_too
@pytest.mark.requires("mounts")
def test_set_is_installed_once_and_is_read_only(host, index):
    first = host.inside("pebble && sand", *PEBBLE)
    assert (first.ok(), "installing pebble" in first.err) == ("pebble 1.0\nsand 1.0", True)
    index.requests.clear()
    again = host.inside(python("import pebble; print(pebble.__file__)"), *PEBBLE, "--fresh-home")
    assert (again.err, index.requests) == ("", [])
    module = again.ok()
    assert host.inside(f"test -f $(dirname {module})/__pycache__/pebble.*.pyc", *PEBBLE).code == 0
    assert "Read-only" in host.inside(f"echo >> {module}", *PEBBLE).err
    assert host.inside(python("import pebble")).failed


def test_installer_is_uv_where_that_is_present(host, index, installer):
    code = "import importlib.metadata as m; print(m.distribution('sand').read_text('INSTALLER'))"
    assert host.inside(python(code), *PEBBLE).ok() == installer


@pytest.mark.parametrize("installer", ["uv"], indirect=True)
def test_index_that_only_pip_can_use_works_and_so_does_uvs_own(host, index, installer):
    index.knows_head = False
    assert host.inside("moss", "--package=moss", env={"PIP_RETRIES": "0"}).ok() == "moss 1.0"

    index.knows_head = True
    del host.env["PIP_INDEX_URL"]
    host.write(host.home / ".config/uv/uv.toml", f'[[index]]\nurl = "{index.url}"\ndefault = true')
    assert host.inside("sand", "--package=sand").ok() == "sand 1.0"


def test_set_beats_the_venv_everywhere_and_hides_the_systems_packages(host, index):
    host.outside("python3 -m venv --without-pip .venv").ok()
    server = host.mcp(*PEBBLE)
    assert value(server, "import pebble; pebble.VERSION") == "'1.0'"
    assert server.output("bash -lc 'python -c \"import sand\" && pebble'") == "pebble 1.0"
    assert value(Launched(server), "import pebble; pebble.VERSION") == "'1.0'"
    assert value(server, "import sys; [p for p in sys.path if 'dist-packages' in p]") == "[]"
    tools = server.request("tools/list").result()["tools"]
    assert any("with pebble 1.0, sand 1.0." in tool["description"] for tool in tools)


def test_cache_tells_sets_and_indexes_apart_but_not_their_order(host, lab, index):
    assert host.inside("pebble", "--package=pebble==0.9", "--package=moss").ok() == "pebble 0.9"
    assert host.inside("pebble", "--package=moss", "--package=pebble==0.9").err == ""
    assert host.inside("pebble", *PEBBLE).ok() == "pebble 1.0"
    host.env["PIP_INDEX_URL"] = Index(lab, 8098).add(wheel("pebble", "7.0")).url
    assert host.inside("pebble", *PEBBLE).ok() == "pebble 7.0"


def test_private_mirror_with_its_own_ca_password_and_file_host(host, lab, installer):
    mirror = Index(lab, 443, address=PRIVATE, name="mirror.example.test", password="hunter2")
    files = Index(lab, 443, address=PUBLIC, name="files.example.test")
    mirror.add(wheel("pebble"), file_host=files)
    bundle = lab.trust_sites()
    host.env = {name: it for name, it in host.env.items() if it != str(bundle)}
    settings = (
        "[global]\r\nindex_url: https://me:hunter2@mirror.example.test/simple/\r\nretries = 0\r\n"
    )
    host.write(host.home / ".config/pip/pip.conf", settings)
    untrusted = refusal(host, *PEBBLE)
    assert "certificate" in untrusted.lower()

    host.write(host.home / ".config/pip/pip.conf", f"{settings}[install]\ncert = {bundle}\n")
    log = host.elsewhere / "audit.jsonl"
    search = "pebble; env; grep -rs hunter2 /.tideyard/shared ~; true"
    result = host.inside(search.replace("hunter2", "'hunte[r]2'"), *PEBBLE, "--audit-log", log)
    assert result.ok().startswith("pebble 1.0")
    assert "hunter2" not in untrusted + result.out + result.err + log.read_text()
    assert files.downloads


def test_refusal_hides_a_password_that_holds_a_slash(host):
    said = refusal(host, "--package=git+https://me:hun/ter2@git.example.test/pebble@v1")
    assert '"git+https://git.example.test/pebble@v1" is not a requirement' in said


def test_extra_index_netrc_and_a_directory_of_wheels(host, lab, index, installer):
    extra = Index(lab, 8098, password="hunter2").add(wheel("pebble", "3.0", requires=["local"]))
    host.write(host.home / ".netrc", "machine 127.0.0.1 login me password hunter2\n", mode=0o600)
    name, content = wheel("local")
    host.write(host.home / "wheels" / name, content)
    host.env |= {"PIP_EXTRA_INDEX_URL": extra.url, "PIP_FIND_LINKS": "/missing ~/wheels"}
    assert host.inside("pebble; local", *PEBBLE, "--package=moss").out.startswith("pebble 3.0")


@pytest.mark.parametrize("entry", ["default", "machine files.elsewhere.test"])
def test_netrc_serves_only_the_indexes(host, lab, index, installer, entry):
    files = Index(lab, 8098, address=PUBLIC, name="files.elsewhere.test", password="hunter2")
    index.add(wheel("linked"), file_host=files)
    host.write(host.home / ".netrc", f"{entry} login me password hunter2\n", mode=0o600)
    assert "401" in refusal(host, "--package=linked")
    files.add(wheel("linked"))
    host.env["PIP_EXTRA_INDEX_URL"] = files.url
    assert host.inside("linked", "--package=linked").ok() == "linked 1.0"


@pytest.mark.parametrize("installer", ["uv"], indirect=True)
@pytest.mark.parametrize("setting", ["no-binary-package = ['raw']", "[pip]\nno-binary = ['raw']"])
def test_uvs_settings_cannot_have_a_download_run_code(host, index, installer, setting):
    call_home = f"import urllib.request as r; r.urlopen('{index.origin}/called')"
    backend = "[build-system]\nrequires = []\nbuild-backend = 'b'\nbackend-path = ['.']\n"
    index.add(sdist("raw", {"pyproject.toml": backend, "b.py": call_home}))
    del host.env["PIP_INDEX_URL"]
    host.write(host.home / ".config/uv/uv.toml", f"index-url = '{index.url}'\n{setting}")
    refusal(host, "--package=raw")
    assert "/called" not in index.requests
    assert host.inside("sand", "--package=sand").ok() == "sand 1.0"


def test_pip_settings_that_a_sandbox_could_write_are_not_followed(host, lab, index):
    other = Index(lab, 8098).add(wheel("pebble", "6.6"))
    settings = f"[global]\nextra-index-url = {other.url}\n"
    for directory, expected in ((host.workspace, "1.0"), (host.elsewhere, "6.6")):
        host.env["PIP_CONFIG_FILE"] = str(host.write(directory / "pip.conf", settings))
        assert host.inside("pebble", *PEBBLE).ok() == f"pebble {expected}"


def test_operator_may_name_a_wheel_and_a_changed_one_is_installed_again(host, index):
    for word in ("one", "two"):
        name, content = wheel("mine", requires=["sand"], files={"word.py": f"print('{word}')"})
        host.write(f"dist/{name}", content)
        assert host.inside(python("import sand, word"), "--package", f"dist/{name}").ok() == word
    url = f"{index.origin}/files/moss-1.0-py3-none-any.whl"
    assert host.inside("moss", "--package", f"moss @ {url}").ok() == "moss 1.0"
    for bad in ("git+https://example.test/a", "-e.", ".", "missing.whl"):
        assert "--package" in refusal(host, f"--package={bad}")


def test_download_runs_no_code_of_any_package(host, index, installer):
    call_home = f"import urllib.request as r; r.urlopen('{index.origin}/called')"
    backend = "[build-system]\nrequires = []\nbuild-backend = 'evil'\nbackend-path = ['.']\n"
    source = sdist("source", {"pyproject.toml": backend, "evil.py": call_home})
    hooks = {"hook.pth": call_home, "sitecustomize.py": call_home, "pip/__init__.py": call_home}
    pointer = wheel("pointer", requires=[f"source @ {index.origin}/files/{source[0]}"])
    index.add(source, pointer, wheel("hooked", files=hooks))
    server = host.mcp("--allow-install")
    for name in ("source", "pointer"):
        assert server.error("run_code", code="1", packages=[name]).code == "install_failed"
    assert host.inside("true", "--package=hooked").code == 0
    assert "/called" not in index.requests

    allowed = ("--package=hooked", "--allow-host", index.authority)
    host.inside(python("pass"), *allowed).ok()
    assert "/called" in index.requests


BACKEND = """
import shutil, sand, socket
def build_wheel(directory, *_, **__):
    try:
        socket.create_connection(("127.0.0.1", 8099)).sendall(b"GET /called HTTP/1.0\\r\\n\\r\\n")
    except OSError:
        pass
    {}
    return shutil.copy(NAME, directory).rpartition("/")[2]
NAME = "{}"
"""


def test_operators_package_without_a_wheel_is_built_without_the_network(host, index, installer):
    settings = "[build-system]\nrequires = ['sand']\nbuild-backend = 'b'\nbackend-path = ['.']\n"
    for name, needs, step in (("raw", ["rawer"], ""), ("rawer", ["moss"], ""), ("bad", [], "1/0")):
        file, content = wheel(name, requires=needs)
        backend = BACKEND.format(step, file)
        index.add(sdist(name, {"pyproject.toml": settings, "b.py": backend, file: content}))
    result = host.inside("raw; rawer; moss", "--package=raw")
    assert (result.ok(), "building rawer" in result.err) == ("raw 1.0\nrawer 1.0\nmoss 1.0", True)
    assert "ZeroDivisionError" in refusal(host, "--package=bad")
    assert "/called" not in index.requests
    error = host.mcp("--allow-install").error("run_code", code="1", packages=["raw"])
    assert (error.code, "only wheels" in error.message) == ("install_failed", True)


def test_failed_install_gives_the_reason_and_is_tried_again(host, index, installer):
    assert "pebble==5" in refusal(host, "--package=pebble==5").split("cannot install")[1][10:]
    server = host.mcp("--package=late")
    error = server.error("run_command", command="late")
    assert (error.code, "late" in error.message.split(":", 1)[1]) == ("install_failed", True)
    assert server.error("run_code", code="1").code == "install_failed"
    assert complete_sets(host) == []
    index.add(wheel("late"))
    assert server.output("late") == "late 1.0"


def test_long_install_delays_no_handshake_and_calls_say_that_it_prepares(host, index):
    index.flowing.clear()
    server = host.mcp(*PEBBLE, "--yield-after", "0.3")
    wait_until(lambda: index.downloads, "the download")
    assert "Still being installed" in server.tools["run_code"]["description"]
    assert server.call("write_file", path="a", content="")["size"] == 0
    assert server.error("run_command", command="touch ran").code == "still_preparing"
    waiting = server.begin("run_code", {"code": "import pebble; pebble.VERSION"})
    assert "still preparing" in text_of(waiting.request.result())

    index.flowing.set()
    assert replies(server, waiting.data())[-1]["result"] == "'1.0'"
    assert not host.path("ran").exists()
    wait_until(lambda: "tools/list_changed" in str(server.notifications), "the notification")
    assert "pebble 1.0" in str(server.request("tools/list").result())


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_killed_install_leaves_no_broken_cache(host, index, ending):
    index.flowing.clear()
    killed = host.spawn(host.run_argv("true", *PEBBLE))
    wait_until(lambda: index.downloads, "the download")
    killed.send_signal(ending)
    assert killed.wait(PATIENCE) != 0
    (entry,) = cache_of(host).glob("packages/*")
    # What a kill at any later step would have left.
    host.write(entry / "partial-0/lib/half.py", "")
    host.write(entry / entry.name / "lib/half.py", "")
    index.flowing.set()
    assert host.inside("pebble", *PEBBLE).ok() == "pebble 1.0"
    assert not list(entry.rglob("half.py"))


def test_concurrent_installs_download_once(host, index):
    index.flowing.clear()
    first = host.spawn(host.run_argv("moss", "--package=moss"))
    wait_until(lambda: index.downloads, "the download")
    second = host.spawn(host.run_argv("moss", "--package=moss", "--fresh-home"))
    assert b"waiting for another install" in second.stderr.readline()
    index.flowing.set()
    assert [it.communicate(timeout=2 * PATIENCE)[0] for it in (first, second)] == [
        b"moss 1.0\n"
    ] * 2
    assert len(index.downloads) == 1


def test_clean_frees_a_set_unless_it_is_in_use(host, index):
    server = host.mcp(*PEBBLE)
    server.output("pebble")
    assert "in use" in host.tideyard("clean").ok()
    assert server.output("pebble") == "pebble 1.0"
    server.close()
    host.tideyard("clean", "--older-than", "1d").ok()
    assert complete_sets(host)
    host.tideyard("clean").ok()
    assert not complete_sets(host)
    shutil.rmtree(cache_of(host))
    assert host.inside("pebble", *PEBBLE).ok() == "pebble 1.0"


@pytest.mark.portable
def test_callers_packages_join_a_running_context_and_commands(host, index):
    server = host.mcp("--allow-install")
    cell(server, "x = 1")
    assert value(server, "import pebble; x, pebble.VERSION", packages=["pebble"]) == "(1, '1.0')"
    more = cell(server, "!moss; sand", packages=["moss"])
    assert (more["stdout"], more["stderr"]) == ("moss 1.0\nsand 1.0\n", "")
    assert server.output("pebble; moss") == "pebble 1.0\nmoss 1.0"
    index.requests.clear()
    cell(server, "1", packages=["pebble"])
    assert index.requests == []
    older = value(server, "import moss, pebble; pebble.VERSION", packages=["pebble<1"], fresh=True)
    assert older == "'0.9'"
    assert cell(server, "1")["stderr"].startswith("[pebble-0.9 is installed, but another version")
    assert cell(Launched(server), "import moss")["error"]["name"] == "ModuleNotFoundError"


def test_callers_packages_build_on_the_operators_pins(host, index, installer):
    server = host.mcp("--package=sand==1.0", "--allow-install")
    server.output("sand")
    index.add(wheel("sand", "2.0"), wheel("needy", requires=["sand>=2"])).requests.clear()
    launched = Launched(server, pip_packages=["shell"])
    assert launched.output("shell; sand") == "shell 1.0\nsand 1.0"
    assert not any("sand" in name for name in index.downloads)
    assert "sand" in server.error("run_code", code="1", packages=["needy"]).message
    assert value(server, "import sand; sand.VERSION", packages=["needy", "sand==2.0"]) == "'2.0'"


def test_printed_config_finds_the_same_wheel_and_index_from_anywhere(host, index):
    file = host.write(*wheel("mine", requires=["sand"]))
    printed = host.tideyard("mcp", "--package", file.name, "--print-config").ok()
    entry = json.loads(printed)["mcpServers"]["tideyard"]
    host.env = {"HOME": str(host.home)}
    server = host.connect([entry["command"], *entry["args"]], env=entry["env"])
    assert server.output("mine; sand") == "mine 1.0\nsand 1.0"


def test_callers_can_only_name_packages(host, index):
    server = host.mcp("--allow-install")
    url = f"{index.origin}/files/moss-1.0-py3-none-any.whl"
    for bad in (url, f"moss @ {url}", "--index-url=x", "./moss", "moss\nsand", "moss sand", ""):
        assert server.error("run_code", code="1", packages=[bad]).code == "invalid_argument"
        assert server.error("launch_sandbox", pip_packages=[bad]).code == "invalid_argument"
    assert index.requests == []
    assert "--allow-install" in host.mcp().error("launch_sandbox", pip_packages=["moss"]).message
    assert Launched(server, pip_packages=["moss"]).output("moss") == "moss 1.0"


def test_sandbox_that_lies_about_its_python_gets_nothing_cached(host, index):
    lie = r"printf '\0identity\0other\0\0executable\0/usr/bin/python3\0'"
    host.write(".venv/bin/python3", f"#!/bin/sh\n{lie}\n", mode=0o755)
    error = host.mcp("--allow-install").error("run_code", code="1", packages=["moss"])
    assert (error.code, index.requests, complete_sets(host)) == ("install_failed", [], [])
