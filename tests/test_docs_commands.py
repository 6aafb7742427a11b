"""Every command in the README and the guides runs as printed, and does its job."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import agents, images, oci, toolchains
from harness.agents import KEY, stand_in
from harness.api import VALUE, Api
from harness.client import text_of
from harness.code import cell, replies, with_pictures
from harness.control import pending
from harness.e2b import E2bServer
from harness.host import REPOSITORY
from harness.index import offer_data_science
from harness.observe import PATIENCE, wait_until
from harness.registry import Registry
from harness.repos import git, make_repository
from harness.sandboxes import scratch_directories
from harness.terminal import Terminal
from harness.web import WebServer

pytestmark = pytest.mark.only_as("user")
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/guides/*.md"))]
# scripts/frameworks follows the recipes that come after this heading.
TEXT, RECIPES = (
    "".join(page.read_text().partition("\n## Frameworks\n")[part] for page in PAGES)
    for part in (0, 2)
)
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", TEXT, re.MULTILINE | re.DOTALL)
LINES = [line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()]
# Those in the text and in comments count too.
COMMANDS = {
    *(re.sub(r"\s+#.*", "", line) for line in LINES if line),
    *re.findall(r"`((?:tideyard |scripts/)[^`]+)`", TEXT + RECIPES),
}
# These need a release build, and scripts/check-install installs the same files.
INSTALLS = {
    "cargo install --locked --path . && tideyard run -- ls -A . ~",
    "sudo apt install ./tideyard_*.deb",
    "pip install ./tideyard-*.whl",
    "npm install --global ./tideyard-*.tgz",
    "tar -xf tideyard-*.tar.gz --strip-components 1 -C ~/.local",
    # This suite's own requirements have it.
    "pip install e2b",
}
# The text names these, which need arguments.
NAMES = {"tideyard agent", "tideyard mcp"}
SYNC = """
import os
from urllib.request import Request, urlopen
login = {"Authorization": "Bearer " + os.environ["API_KEY"]}
print(login, urlopen(Request("https://api.example.com/", headers=login)).read().decode())
"""
checked = set()


def printed(*patterns):
    """The one command that each pattern matches, which then counts as checked."""
    found = [[it for it in COMMANDS if re.fullmatch(pattern, it)] for pattern in patterns]
    assert all(len(it) == 1 for it in found), f"{patterns} match {found}"
    checked.update(it for (it,) in found)
    return [it for (it,) in found]


def checks(pattern):
    """Gives a test the command that `pattern` matches, as `command`."""
    return pytest.mark.parametrize("command", printed(pattern), ids=["as-printed"])


def typed(command):
    """An argv in which the shell expands it, and is then replaced by it."""
    return ["bash", "-c", f"exec {command}"]


@pytest.fixture(autouse=True)
def _installed(request):
    if "host" in request.fixturenames:
        host = request.getfixturevalue("host")
        host.prepend_path(host.binary.parent)
        # A container has the network of its engine's rig.
        if host.backend.name == "native":
            request.getfixturevalue("lab")


def test_no_command_goes_unchecked():
    # The scripts would start this suite, or take many minutes.
    scripts = {it for it in COMMANDS if it.startswith("scripts/")}
    assert COMMANDS - checked - scripts == INSTALLS | NAMES
    assert all(os.access(REPOSITORY / it.split()[0], os.X_OK) for it in scripts)
    assert [kind for kind, _ in BLOCKS if kind != "sh"] == ["python"]


def test_no_recipe_goes_unchecked():
    scenario = (REPOSITORY / "tests/frameworks/scenario_frameworks.py").read_text()
    followed = set(re.findall(r'Recipe\(host, "(.+?)"\)', scenario))
    introduction, *recipes = RECIPES.split("\n### ")
    assert {it.partition("\n")[0] for it in recipes} == followed
    assert "```" not in introduction


def test_look_around_that_follows_the_install(host):
    (install,) = (it for it in COMMANDS if it.startswith("cargo install"))
    host.write("mine.txt", "")
    host.write(host.home / "diary.txt", "")
    listing = host.outside(install.partition("&&")[2]).ok()
    assert "mine.txt" in listing
    assert "diary.txt" not in listing


@checks(r"tideyard mcp .*--print-config")
def test_printed_config_starts_a_server(host, command):
    entry = json.loads(host.outside(command).ok())["mcpServers"]["tideyard"]
    client = host.connect([entry["command"], *entry["args"]], env=entry["env"])
    client.output("echo made > by-the-agent")
    assert host.read("by-the-agent") == "made\n"


@checks("claude mcp add .*")
def test_claude_code_connects(host, base_dir, command):
    host.prepend_path(agents.install(base_dir / "agents"))
    host.outside(command).ok()
    assert re.search(r"^tideyard: .* Connected$", host.outside("claude mcp list").ok(), re.M)


@checks("codex mcp add .*")
def test_codex_saves_an_entry_that_starts(host, base_dir, command):
    host.prepend_path(agents.install(base_dir / "agents"))
    host.outside(command).ok()
    entry = json.loads(host.outside("codex mcp get tideyard --json").ok())["transport"]
    assert host.connect([entry["command"], *entry["args"]]).output("pwd") == str(host.workspace)


@checks("tideyard agent claude")
def test_agent_starts_without_its_key_and_sums_up(host, command):
    """test_agents_real.py has the real one."""
    host.write(stand_in(host, "claude"), "#!/bin/sh\nenv > made\n", mode=0o755)
    result = host.outside(command, env={"ANTHROPIC_API_KEY": KEY})
    assert "added    made" in result.err
    assert "ANTHROPIC_API_KEY=tideyard_" in host.read("made")


START, PS, ALLOW, EXEC, DIFF, RESTORE_ONE, RESTORE, RESUME = printed(
    "tideyard agent claude --name work",
    "tideyard ps",
    r"tideyard allow work example\.com .*",
    "tideyard exec work",
    "tideyard diff",
    r"tideyard restore --path README\.md",
    "tideyard restore",
    "tideyard agent claude .*-- --continue",
)
AGENT = """#!/bin/bash
[[ ${*: -1} == --continue ]] && exec curl -sf http://example.com/
curl -sf http://example.com/ > fetched
echo ruined > README.md; git add -A; git commit -qm Ruin
until [[ -e /tmp/quit ]]; do sleep 0.02; done
"""


@pytest.mark.needs("curl")
def test_coding_agent_guide_from_start_to_end(host, lab):
    lab.site("example.com")
    host.write("README.md", "mine\n")
    make_repository(host, host.workspace)
    host.write(stand_in(host, "claude"), AGENT, mode=0o755)
    host.env["ANTHROPIC_API_KEY"] = KEY

    agent = host.spawn(typed(START))
    assert pending(host) == ["example.com"]
    assert re.search(r"work.*example\.com", host.outside(PS).ok(), re.DOTALL)
    host.outside(ALLOW).ok()
    shell = Terminal(host).start(EXEC)
    shell.type("touch /tmp/quit; exit\n")
    shell.wait()
    assert agent.wait(PATIENCE) == 0

    assert "+ruined" in host.outside(DIFF).ok()
    host.outside(RESTORE_ONE).ok()
    assert (host.read("README.md"), host.read("fetched")) == ("mine\n", "hello\n")
    host.outside(RESTORE).ok()
    assert (git(host, "log", "--format=%s"), git(host, "status", "-s")) == ("first", "")
    assert host.outside(RESUME).ok() == "hello"


@checks("tideyard doctor")
def test_doctor(host, command):
    assert "Landlock" in host.outside(command).ok()


@checks(r"tideyard doctor --print-apparmor .*")
def test_apparmor_profile_is_written_and_loaded(host, command):
    """The stand-in for sudo moves /etc elsewhere, and that for the parser prints what it loads."""
    host.mkdir(host.elsewhere / "etc/apparmor.d")
    for name, script in {
        "sudo": f'exec "${{@/#\\/etc/{host.elsewhere}/etc}}"',
        "apparmor_parser": '[[ $1 == -r ]] && cp "$2" loaded',
    }.items():
        host.write(host.elsewhere / "bin" / name, f"#!/bin/bash\n{script}\n", mode=0o755)
    host.prepend_path(host.elsewhere / "bin")
    host.outside(command).ok()
    assert str(host.binary) in host.read("loaded")
    assert "userns," in host.read("loaded")


@checks("tideyard run")
def test_shell_can_write_only_this_directory(host, command):
    terminal = Terminal(host).start(command)
    terminal.type(f"touch here {host.elsewhere}/there; echo status=$?; exit 0\n")
    terminal.expect("status=1")
    assert terminal.wait() == 0
    assert (host.path("here").exists(), (host.elsewhere / "there").exists()) == (True, False)


@checks("tideyard run -- true")
def test_true(host, command):
    result = host.outside(command)
    assert (result.code, result.out, result.err) == (0, "", "")


@checks(r"tideyard run .*-- cargo test")
@pytest.mark.needs("cc")
def test_cargo_test_with_fetched_crates(host, command):
    toolchains.install_rustup(host)
    version = toolchains.copy_fetched_itoa(host)
    package = 'package = { name = "demo", edition = "2021" }\nlib.doctest = false\n'
    host.write("Cargo.toml", f'{package}dependencies.itoa = "={version}"\n')
    host.write("src/lib.rs", '#[test] fn f() { assert_eq!(itoa::Buffer::new().format(7), "7"); }')
    assert "1 passed" in host.outside(command).ok()


@checks(r"tideyard run --secret API_KEY@api\.example\.com -- python3 sync\.py")
def test_host_gets_the_key_and_the_script_does_not(host, lab, command):
    api = Api(lab, "api.example.com")
    lab.trust_sites()
    host.write("sync.py", SYNC)
    output = host.outside(command, env={"API_KEY": VALUE}).ok()
    assert (output.split()[-1], VALUE in output) == ("ok", False)
    assert api.sent() == [f"Bearer {VALUE}"]


@checks(r"tideyard run --hide \.env -- \./build\.sh")
def test_hidden_file_is_not_read(host, command):
    host.plant(".env")
    host.write("notes.txt", "mine")
    host.write("build.sh", "#!/bin/sh\ncat .env; cat notes.txt\n", mode=0o755)
    assert host.outside(command).ok() == "mine"


@checks(r"tideyard run --checkpoint -- \./migrate\.sh")
def test_checkpoint_then_diff_and_restore(host, command):
    host.write("notes.txt", "mine\n")
    host.write("migrate.sh", "#!/bin/sh\necho ruined > notes.txt\n", mode=0o755)
    host.outside(command).ok()
    assert "+ruined" in host.outside(DIFF).ok()
    host.outside(RESTORE).ok()
    assert host.read("notes.txt") == "mine\n"


@checks(r"tideyard explain --path ~/datasets --host \S+")
def test_explain_names_the_flags(host, command):
    host.plant(host.home / "datasets/rows.csv")
    answer = host.outside(command).ok()
    assert "--readable-root" in answer
    assert f"--allow-host {command.split()[-1]}" in answer


@checks(r"tideyard run --readable-root .* -- \./fetch\.sh")
@pytest.mark.needs("curl")
def test_granted_path_and_host_are_reached(host, lab, command):
    lab.site("example.com")
    host.write(host.home / "datasets/rows.csv", "1\n")
    script = f"#!/bin/sh\ncat {host.home}/datasets/rows.csv; curl -sf http://example.com/\n"
    host.write("fetch.sh", script, mode=0o755)
    assert host.outside(command).ok() == "1\nhello"


@checks(r"tideyard run --publish 8000 .*")
def test_published_server_serves_the_project(host, lab, command):
    def fetch():
        try:
            connection = lab.connect(8000)
            connection.sendall(b"GET /page.txt HTTP/1.0\r\n\r\n")
            return connection.makefile("rb").read()
        except ConnectionError:
            return b""

    host.write("page.txt", "published")
    host.spawn(typed(command))
    assert wait_until(fetch, "the page", pause=0.1).endswith(b"\r\n\r\npublished")


def in_workspace(host, command):
    """The harness starts servers in /, as desktop clients do."""
    return ["env", "-C", host.workspace, *typed(command)]


@checks(r"tideyard mcp .*--listen 8080 --audit-log ~/agent\.jsonl")
def test_http_server_logs_its_commands(host, command):
    server = WebServer(host, argv=in_workspace(host, command))
    assert server.port == 8080
    server.client("2025-06-18").output("touch logged")
    assert host.path("logged").exists()
    assert "touch logged" in host.read(host.home / "agent.jsonl")


@checks(r"tideyard mcp .*--template data-science")
@pytest.mark.timeout(900)
def test_data_science_has_pandas_and_plots(host, base_dir, command):
    offer_data_science(host, base_dir)
    server = host.connect(in_workspace(host, command))
    assert replies(server, cell(server, "import pandas, matplotlib.pyplot"))[-1]["error"] is None
    reply, pictures = with_pictures(server, "s = pandas.Series([1, 2]); s.plot(); int(s.sum())")
    assert (reply["result"], len(pictures)) == ("3", 1)


@checks(r"tideyard wrap -- npx -y @modelcontextprotocol/server-memory")
@pytest.mark.needs("node", "npm")
def test_memory_server_saves_and_remembers_after_a_restart(host, lab, command):
    Registry(host, lab).mirror("server-memory")
    entity = {"name": "Ada", "entityType": "person", "observations": ["likes tea"]}
    for tool, arguments in (("create_entities", {"entities": [entity]}), ("read_graph", {})):
        client = host.connect(typed(command))
        result = client.request("tools/call", {"name": tool, "arguments": arguments}).result()
        assert (result.get("isError"), "likes tea" in text_of(result)) == (None, True), result
        client.close()


@checks("tideyard serve")
def test_e2bs_sdk_runs_a_command(host, command):
    E2bServer(host, argv=typed(command))
    with Sandbox.create() as sandbox:
        assert sandbox.commands.run("echo $((6 * 7))").stdout == "42\n"


@checks(r"tideyard serve -- python main\.py")
# Only whoever runs the tests is sure to be able to read the SDK.
@pytest.mark.only_as("root" if os.geteuid() == 0 else "user")
def test_e2b_program_prints_what_the_guide_says(host, command):
    (source,) = (text for kind, text in BLOCKS if kind == "python")
    host.write("main.py", source)
    host.prepend_path(Path(sys.executable).parent)
    assert f"This prints `{host.outside(command).ok()}`" in TEXT


@checks("tideyard run --image alpine .*-- sudo id")
@pytest.mark.needs("busybox", "docker-registry")
def test_sudo_in_an_image(host, lab, command):
    registry = oci.Distribution(lab)
    registry.push("library/alpine:latest", oci.Image(images.archive(images.busybox())))
    mirrors = {"registry-mirrors": [f"http://{registry.address}"]}
    host.write(host.home / ".config/docker/daemon.json", json.dumps(mirrors))
    assert host.outside(command).ok().startswith("uid=0")


@checks(r"tideyard run --backend podman .*-- sudo id")
@pytest.mark.portable
@pytest.mark.only_on("podman")
def test_sudo_in_a_container(host, command):
    (host.home / ".config/tideyard/config.toml").unlink()
    assert host.outside(command).ok().startswith("uid=0(root)")


@checks("tideyard clean")
def test_clean_frees_what_a_killed_server_left(host, command):
    server = host.mcp("--fresh-home")
    server.output("true")
    server.process.kill()
    server.process.wait()
    assert scratch_directories(host)
    host.outside(command).ok()
    assert not scratch_directories(host)
