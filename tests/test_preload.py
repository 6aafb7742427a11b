"""`--preload`: imports that are made before a context needs them."""

import ast
import socket

import pytest
from e2b_code_interpreter import Sandbox

from harness.code import cell, value
from harness.e2b import E2bServer
from harness.index import wheel
from harness.observe import matches, wait_until
from harness.sandboxes import Launched, scratch_directories, statuses

pytest_plugins = ["harness.e2b"]
# Each import leaves a mark in the home, so that a test can wait for one, and tell which it has got.
PEBBLE = """
import os, random
TOKEN, COLOUR = f"{random.getrandbits(64):x}", os.getenv("COLOUR")
open(os.path.expanduser(f"~/imported-{TOKEN}"), "w").close()
"""
TOKEN = "import sys; sys.modules['pebble'].TOKEN"
# Reads its settings and lists its fonts as the real one does.
MATPLOTLIB = """
import os
get_configdir = get_cachedir = lambda: os.path.expanduser("~")
SETTINGS = os.path.exists("matplotlibrc") or os.path.exists(f"{get_configdir()}/matplotlibrc")
"""
FONT_MANAGER = """
import os, pathlib
X11FontDirectories = [os.path.expanduser("~/.fonts")]
cache = pathlib.Path.home() / "fontlist-v1.json"
if not cache.exists():
    cache.write_text(" ".join(it.name for it in pathlib.Path.home().glob(".fonts/**/*.ttf")))
FONTS = cache.read_text()
"""
CONFINEMENT = """
import os, re
read = lambda name: open(f"/proc/self/{name}").read()
fields = r"^(?:[UG]id|Groups|Cap...|NoNewPrivs|Seccomp\\w*|Cpus_allowed|Umask):.*"
print(re.findall(fields, read("status"), re.M), *map(read, ["limits", "cgroup", "mountinfo"]))
print([os.readlink(f"/proc/self/ns/{it}") for it in "user mnt pid net ipc uts".split()])
print(read("oom_score_adj"), open(f"/proc/{os.getppid()}/comm").read())
"""


@pytest.fixture
def library(host):
    return host.mkdir(host.root / "library")


@pytest.fixture
def flags(host, library):
    host.write(library / "pebble.py", PEBBLE)
    grants = f"--readable-root={library}", f"--env=PYTHONPATH={library}"
    return *grants, "--fresh-home", "--preload=pebble"


def imported(host):
    """The tokens of all imports so far, in the sandboxes that are still there."""
    marks = (it for top in scratch_directories(host) for it in matches(top, "*/imported-*"))
    return {it.name.removeprefix("imported-") for it in marks}


def next_import(host, known=frozenset()):
    (token,) = wait_until(lambda: imported(host) - known, "an import")
    return token


def token_of(server, **arguments):
    return ast.literal_eval(value(server, TOKEN, **arguments))


def test_the_first_context_has_the_early_imports_and_every_other_its_own(host, flags):
    server = host.mcp(*flags)
    early = next_import(host)
    server.output("echo 1 > pebble.csv; mkdir pebble; touch random.py")
    assert server.call("run_code", code="1", language="bash")["running"] is False
    assert token_of(server) == early
    assert value(server, "[it for it in dir() if 'pebble' in it], sys.path.count('')") == "([], 1)"
    second = token_of(server, context="second")
    # After two, a third is kept ready.
    third = next_import(host, {early, second})
    assert token_of(server, fresh=True) == third
    assert len({early, second, third, token_of(server, restart=True)}) == 4


@pytest.mark.portable
def test_any_back_end_preloads(host):
    code = "import sys; 'colorsys' in sys.modules"
    assert value(host.mcp("--preload=colorsys"), code) == "True"


def test_no_preload_beats_the_config_file_and_explain_shows_the_rest(host):
    config = host.config(host.root / "c.toml", 'preload = ["colorsys"]\n')
    code = "import sys; 'colorsys' in sys.modules"
    assert value(host.mcp(f"--config={config}"), code) == "True"
    assert value(host.mcp(f"--config={config}", "--no-preload"), code) == "False"
    for template in "data-science", "code-interpreter-v1":
        lines = host.tideyard("explain", "--template", template).ok().splitlines()
        shown = [line.split()[1] for line in lines if line.split()[:1] == ["preload"]]
        assert shown == ["numpy", "pandas", "matplotlib.pyplot"]


@pytest.mark.parametrize("name", ["", "a,b", "a b", "a..b", ".a", "scikit-learn", "1a"])
def test_what_is_no_module_name_is_refused(host, name):
    result = host.tideyard("mcp", f"--preload={name}")
    assert result.failed
    assert "such as matplotlib.pyplot" in result.err


@pytest.mark.as_root_too
def test_an_early_interpreter_is_confined_as_a_command_is(host, flags, library, canary):
    listener = host.enter_context(socket.create_server(("127.0.0.1", 0)))
    server = host.mcp(*flags)
    early = next_import(host)
    assert token_of(server) == early
    host.write("confinement.py", CONFINEMENT)
    as_command = server.output("exec python3 confinement.py")
    assert "Seccomp:\\t2" in as_command
    assert cell(server, CONFINEMENT)["stdout"].strip() == as_command.strip()
    for attempt in (
        f"open({str(canary.path)!r})",
        f"open({str(library / 'new')!r}, 'w')",
        f"import socket; socket.create_connection({listener.getsockname()})",
        "import ctypes; assert ctypes.CDLL(None).unshare(0x10000000) == 0",
    ):
        host.outside(["python3", "-c", attempt]).ok()
        assert cell(server, attempt)["error"], attempt
    assert cell(server, "open('/.tideyard/tripwire')")["error"]["name"] == "PermissionError"


def test_the_workspace_is_imported_only_for_a_context(host, flags):
    host.write("own.py", "open('ran', 'w').close()")
    server = host.mcp("--preload=own", *flags)
    early = next_import(host)
    assert not host.path("ran").exists()
    result = cell(server, "import sys; 'own' in sys.modules")
    assert (result["result"], result["stderr"]) == ("True", "")
    assert token_of(server) != early


def test_what_shadows_or_replaces_a_module_meanwhile_is_imported(host):
    name, content = wheel("pebble", files={"pebble.py": PEBBLE})
    host.write(host.elsewhere / name, content)
    package = f"--package={host.elsewhere / name}"
    server = host.mcp(package, "--preload=pebble", "--fresh-home")
    next_import(host)
    host.write("pebble.py", "TOKEN = 'workspace'")
    assert token_of(server) == "workspace"

    sandbox = Launched(server)
    wait_until(lambda: sandbox.run("ls ~/imported-*")["exit_code"] == 0, "an import")
    site = sandbox.output("python3 -c 'import site; print(site.getsitepackages()[0])'")
    sandbox.output(f"echo 'TOKEN = \"installed\"' > {site}/pebble.py")
    assert token_of(sandbox) == "installed"


def test_a_module_that_was_rewritten_meanwhile_is_read_anew(host, flags, library):
    server = host.mcp(*flags)
    next_import(host)
    (library / "pebble.py").write_text("TOKEN = 'new'")
    assert token_of(server) == "new"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("true", (True, False, "")),
        ("touch matplotlibrc", (False, True, "")),
        ("touch ~/matplotlibrc", (False, True, "")),
        ("mkdir -p ~/.fonts/cjk; touch ~/.fonts/cjk/new.ttf", (False, False, "new.ttf")),
    ],
)
def test_matplotlib_finds_the_settings_and_fonts_that_came_meanwhile(
    host, flags, library, change, expected
):
    host.write(library / "matplotlib/__init__.py", MATPLOTLIB)
    host.write(library / "matplotlib/font_manager.py", FONT_MANAGER)
    server = host.mcp("--preload=matplotlib.font_manager", *flags)
    early = next_import(host)
    server.output(change)
    code = "import matplotlib as m; m.SETTINGS, m.font_manager.FONTS"
    assert (token_of(server) == early, *ast.literal_eval(value(server, code))) == expected


def test_an_import_that_fails_is_told_and_the_cell_runs(host, flags, library):
    result = cell(host.mcp("--preload=absent", *flags), TOKEN)
    assert result["error"] is None
    assert "--preload could not import absent (ModuleNotFoundError" in result["stderr"]

    host.write(library / "fatal.py", "import os; os._exit(3)")
    result = cell(host.mcp("--preload=fatal", *flags), "1 + 1")
    assert result["result"] == "2"
    assert "start without them: the interpreter exited with code 3" in str(result["warnings"])


def test_a_module_that_was_mended_meanwhile_is_imported(host, flags, library):
    host.write(library / "broken.py", "raise ValueError")
    server = host.mcp("--preload=broken", *flags)
    next_import(host)
    (library / "broken.py").write_text("")
    result = cell(server, "import sys; 'broken' in sys.modules")
    assert (result["result"], result["stderr"]) == ("True", "")


def test_a_submodule_that_came_meanwhile_is_imported(host, flags, library):
    host.write(library / "kit/__init__.py", "try: import kit.extra\nexcept ImportError: pass")
    server = host.mcp("--preload=kit", *flags)
    next_import(host)
    host.write(library / "kit/extra.py", "")
    assert value(server, "import sys; 'kit.extra' in sys.modules") == "True"


def test_a_module_that_extends_the_path_leaves_the_standard_library_first(host, flags, library):
    host.write(library / "extender.py", "import sys; sys.path[:0] = ['/a', '/b', '/c']")
    host.write("colorsys.py", "")
    server = host.mcp("--preload=extender", *flags)
    early = next_import(host)
    assert token_of(server) == early
    assert value(server, "import colorsys; hasattr(colorsys, 'rgb_to_hsv')") == "True"


def test_the_next_launch_finds_its_interpreter_ready_unless_it_has_variables(host, flags):
    server = host.mcp(*flags, "--max-sandboxes=3")
    first = Launched(server)
    known = {token_of(server), token_of(first)}
    ready = next_import(host, known)
    assert list(statuses(server)) == [first.id]

    own = Launched(server, env={"COLOUR": "red"})
    assert value(own, "import pebble; pebble.COLOUR") == "'red'"
    known |= {ready, token_of(own)}
    second = Launched(server)
    assert token_of(second) == ready

    # The one that is kept ready gives way to a launch that needs its slot.
    first.call("terminate_sandbox")
    spare = next_import(host, known)
    assert token_of(Launched(server, env={"COLOUR": "blue"})) != spare
    assert spare not in imported(host)
    server.close()
    assert scratch_directories(host) == []


def test_no_launch_gets_a_root_that_was_replaced_meanwhile(host, flags):
    data = host.elsewhere / "data.csv"
    host.write(data, "old")
    server = host.mcp(*flags, f"--readable-root={data}")
    known = {token_of(server), token_of(Launched(server))}
    known.add(next_import(host, known))
    data.unlink()
    host.write(data, "new")
    sandbox = Launched(server)
    assert sandbox.output(f"cat {data}") == "new"

    ready = next_import(host, known | {token_of(sandbox)})
    assert token_of(Launched(server)) == ready


def test_warm_has_that_many_ready_from_the_start(host, flags):
    server = host.mcp(*flags, "--warm=2")
    wait_until(lambda: len(imported(host)) == 3, "three imports")
    ready = imported(host) - {token_of(server)}
    assert {token_of(Launched(server)) for _ in range(2)} == ready


def test_a_stateless_call_finds_its_interpreter_ready(host, flags):
    server = host.connect([host.binary, "mcp", "--stateless", *flags])
    first = token_of(server)
    ready = next_import(host, {first})
    assert token_of(server) == ready


def test_serve_keeps_a_template_ready(host, flags):
    E2bServer(host, *(it for it in flags if it != "--fresh-home"))
    first = Sandbox.create("base").run_code(TOKEN).text

    def marks():
        return {it.name.removeprefix("imported-") for it in host.root.rglob("imported-*")}

    (ready,) = wait_until(lambda: marks() - {first}, "an import")
    sandbox = Sandbox.create("base")
    assert sandbox.run_code(TOKEN).text == ready
    sandbox.pause()
    assert Sandbox.connect(sandbox.sandbox_id).run_code(TOKEN).text == ready


def test_serve_keeps_no_template_ready_that_was_edited_meanwhile(host, flags):
    config = host.elsewhere / "config.toml"
    template = '[templates.paint]\nenv = {{ COLOUR = "{}" }}'
    host.write(config, template.format("red"))
    E2bServer(host, f"--config={config}", *(it for it in flags if it != "--fresh-home"))
    assert Sandbox.create("paint").run_code("import pebble; pebble.COLOUR").text == "red"
    wait_until(lambda: len(matches(host.root, "**/imported-*")) == 2, "an import")
    config.write_text(template.format("blue"))
    assert Sandbox.create("paint").run_code("import pebble; pebble.COLOUR").text == "blue"
