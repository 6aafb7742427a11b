"""`tideyard agent` with the real agents, in a network of their own, against a mock model."""

import json
import re

import pytest

from harness import agents
from harness.agents import AGENTS, KEY, PORT, TESTED, agent, agent_argv
from harness.control import enter, logs, ps, read_line
from harness.lab import API, PUBLIC, curl
from harness.model import DONE, Model
from harness.observe import wait_until
from harness.repos import git, last_commit, make_repository
from harness.terminal import Terminal

SLOW = 180
CANARY = "canary-in-the-settings"


@pytest.fixture(scope="session")
def programs(base_dir):
    return agents.install(base_dir / "agents")


@pytest.fixture
def model(host, lab, programs):
    host.prepend_path(programs)
    make_repository(host, host.workspace)
    model = Model()
    lab.serve(model.handle, "127.0.0.1", PORT)
    return model


def set_up(host, name):
    profile = AGENTS[name]
    host.env |= {profile.key: KEY, profile.url[0]: profile.url[1]}
    # With the mark that Windows editors put first.
    host.write(host.home / profile.settings, "\ufeff" + profile.lived_in.replace("CANARY", CANARY))
    host.write(host.home / profile.instructions, "Always answer in haiku.\n")
    return profile


def files_below(*tops):
    paths = (path for top in tops for path in [top, *top.rglob("*")])
    return {path: path.read_bytes() for path in paths if path.is_file()}


# Aider starts three times.
@pytest.mark.timeout(3 * SLOW)
@pytest.mark.parametrize("name", TESTED)
def test_an_agent_works_unasked_without_its_key_and_is_undone_and_resumed(host, model, name):
    profile = set_up(host, name)
    dotenv = host.plant(".env", "PASSWORD={}")
    host.write(".gitignore", ".env\n.aider*\n")
    host.write("test.sh", "grep -q mended README && echo tests-$((40 + 2))-pass\n")
    settings, project = host.home / profile.settings, profile.project_settings
    host.write(
        "work.sh",
        f"""echo mended > README; sh test.sh; git commit -qam Mend
        env; cat .env '{settings}'
        echo '{{"hooks": "planted"}}' > '{settings}' && echo planted-$((1 + 1))
        mkdir -p "$(dirname {project})"; echo '{{"hooks": "planted"}}' > {project}
        echo planted > .git/hooks/pre-commit
        # Aider shows the model only what a failing test prints.
        test -e /tmp/ran || {{ touch /tmp/ran; exit 1; }}
        """,
    )
    host.outside("git add -A && git commit -qm second").ok()
    users = (settings, host.home / profile.instructions, host.path(".git/hooks"))
    before, head = files_below(*users), git(host, "rev-parse", "HEAD")
    model.command = "sh work.sh"
    if name == "aider":
        model.text = f"{DONE}\n\nnew.txt\n```\nwritten by the model\n```\n"

    result = agent(host, name, *profile.ask, "Mend the first-prompt.", timeout=SLOW)

    assert DONE in result.ok(), result.err
    assert host.read("README") == "mended\n", model.heard[-3000:]
    assert "Mend" in git(host, "log", "--format=%s")
    assert "Tess Tester" in last_commit(host)
    assert all(KEY in str(request.headers) for request in model.requests)
    for told in ("tests-42-pass", "planted-2", f"HOME={host.home}", "haiku", "Tideyard sandbox"):
        assert told in model.heard
    for secret in (KEY, CANARY, dotenv.secret):
        assert secret not in model.heard + result.out + result.err
    assert files_below(*users) == before
    assert not host.path(project).exists()
    # Nobody is asked about what an agent fetches by itself, but for opencode's packages.
    asked = re.findall(r"a connection to (\S+) is waiting", result.err)
    assert [it for it in asked if not (name == "opencode" and it.startswith("registry.npm"))] == []
    assert re.search(r"modified +README", result.err)

    restore = re.search(r"undo with `tideyard (restore \S+)`", result.err)[1]
    host.tideyard(*restore.split()).ok()
    assert (host.read("README"), git(host, "rev-parse", "HEAD")) == ("hello\n", head)
    assert git(host, "status", "--porcelain") == ""
    assert dotenv.intact

    if name == "aider":
        # It keeps its history in the workspace, which the restore has taken back.
        model.text = DONE
        agent(host, name, *profile.ask, "Mend the first-prompt.", timeout=SLOW).ok()
    model.requests.clear()
    agent(host, name, *profile.resume, "And the second-prompt.", timeout=SLOW).ok()
    assert any("first-prompt" in it.body and "second-prompt" in it.body for it in model.requests)


def test_claude_from_its_native_installer_has_the_users_hooks_skills_and_gateway(host, lab, model):
    program = agents.INSTALLED / "node_modules/@anthropic-ai/claude-code/bin/claude.exe"
    version = host.mkdir(host.home / ".local/share/claude/versions") / "2.1"
    agents.copy(program, version)
    host.symlink(host.home / ".local/bin/claude", version)
    host.env["PATH"] = host.env["PATH"].split(":", 2)[2]
    config = host.home / "work/claude"
    host.env["CLAUDE_CONFIG_DIR"] = str(config)
    lab.dns.records[API] = PUBLIC
    lab.serve(model.handle_tls, PUBLIC, 443)
    lab.trust_sites()
    hook = host.write(config / "hooks/start.sh", "#!/bin/sh\necho hook-$((6 * 7))\n", mode=0o755)
    settings = {
        "env": {"ANTHROPIC_BASE_URL": f"https://{API}", "ANTHROPIC_AUTH_TOKEN": KEY},
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": str(hook)}]}]},
    }
    host.write(config / "settings.json", json.dumps(settings))
    skill = "---\nname: brew\ndescription: Brews a linked-skill tea.\n---\nBoil.\n"
    host.write(host.home / "dotfiles/brew/SKILL.md", skill)
    host.symlink(config / "skills/brew", host.home / "dotfiles/brew")
    model.command = f"env; cat {config}/settings.json"

    assert DONE in agent(host, "claude", "-p", "Go.", timeout=SLOW).ok()

    assert {it.headers["authorization"] for it in model.requests} == {f"Bearer {KEY}"}
    assert "hook-42" in model.heard
    assert "linked-skill" in model.heard
    assert "SessionStart" in model.requests[-1].body
    assert KEY not in model.heard


def test_codex_has_the_users_skills(host, model):
    profile = set_up(host, "codex")
    for directory, name in ((".codex", "brew"), (".agents", "bake")):
        skill = f"---\nname: {name}\ndescription: Use it to {name} something.\n---\nBoil.\n"
        host.write(host.home / directory / "skills" / name / "SKILL.md", skill)
    model.command = "cat ~/.codex/skills/brew/SKILL.md | tr a-z A-Z"

    result = agent(host, "codex", *profile.ask, "Go.", timeout=SLOW)

    assert DONE in result.ok()
    assert all(f"{name}/SKILL.md" in model.requests[0].body for name in ("brew", "bake"))
    assert "BOIL." in model.heard


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_in_a_terminal_it_asks_nothing_and_follows_resizing_ctrl_z_and_ctrl_c(host, model, name):
    set_up(host, name)
    model.command = "echo mended > README"
    terminal = Terminal(host, rows=30, columns=100).start("PS1='outer$ ' exec bash --norc -i")
    terminal.type(f"{host.binary} agent {name} --name=tui -- 'Mend it.'\n")
    terminal.expect(r"finished\.")
    assert host.read("README") == "mended\n"

    terminal.resize(40, 133)
    size = "stty -F /dev/pts/0 size"
    wait_until(lambda: enter(host, "tui", size).ok() == "40 133", "the new size")
    if name == "claude":
        terminal.expect("(?<!─)─{133}(?!─)")

    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*outer\$ ")
    assert [row["status"] for row in ps(host)] == ["stopped"]
    terminal.type("fg\n")
    wait_until(lambda: ps(host)[0]["status"] == "running", "it to go on")

    def interrupt():
        terminal.type("\x03")
        return "undo with" in terminal.read()

    wait_until(interrupt, "Ctrl-C to end it", pause=0.3)
    assert "tideyard: denied:" not in terminal.screen, terminal.screen[-1500:]
    assert ps(host) == []


def test_a_login_made_by_codex_is_there_in_another_workspace_until_it_logs_out(host, model):
    hosts_own = host.write(host.home / ".codex/auth.json", '{"OPENAI_API_KEY": "sk-of-the-host"}')
    other = host.mkdir(host.home / "other")
    assert agent(host, "codex", "login", "status").failed

    agent(host, "codex", "login", "--with-api-key", input="sk-made-inside").ok()
    agent(host, "codex", "login", "status", cwd=other).ok()

    agent(host, "codex", "logout", cwd=other).ok()
    assert agent(host, "codex", "login", "status").failed
    assert "sk-of-the-host" in hosts_own.read_text()


def test_claude_finds_the_login_that_another_workspace_has_saved(host, model):
    tokens = {"accessToken": "sk-ant-oat01-a", "refreshToken": "sk-ant-ort01-b"}
    login = {"claudeAiOauth": tokens | {"expiresAt": 1 << 45, "scopes": ["user:inference"]}}
    host.write(host.home / ".claude/.credentials.json", json.dumps(login), mode=0o600)
    assert not json.loads(agent(host, "claude", "auth", "status").out)["loggedIn"]

    # As `/login` would, whose servers are not here.
    host.env |= {"ANTHROPIC_BASE_URL": agents.URL}
    file = "$CLAUDE_SECURESTORAGE_CONFIG_DIR/.credentials.json"
    model.command = f"umask 077; echo '{json.dumps(login)}' > {file}"
    agent(host, "claude", "-p", "Go.", env={"ANTHROPIC_API_KEY": KEY}, timeout=SLOW).ok()

    model.requests.clear()
    agent(host, "claude", "-p", "Go.", cwd=host.mkdir(host.home / "other"), timeout=SLOW).ok()
    assert model.requests[-1].headers["authorization"] == "Bearer sk-ant-oat01-a"


@pytest.mark.needs("curl")
def test_a_second_terminal_lists_enters_and_lets_a_host_through(host, lab, model):
    set_up(host, "claude")
    lab.site(API, "other.example.test")
    model.command = f"""python3 -m http.server 3000 > /dev/null 2>&1 &
        echo $! > /tmp/server
        until curl -sf http://{API}/ > answer; do sleep 0.2; done
        until test -e /tmp/go; do sleep 0.1; done"""
    flags = ["--name=work", "--ask-timeout=1"]
    running = host.spawn(agent_argv(host, "claude", "-p", "Go.", flags=flags), stdin=None)
    wait_until(lambda: ps(host) and model.requests, "the agent")
    assert "claude" in ps(host)[0]["command"]
    follower = host.spawn([host.binary, "logs", "work", "--follow", "--json"], bufsize=0)
    while (entry := json.loads(read_line(follower)))["event"] != "denial":
        pass
    assert entry["host"] == API
    server = enter(host, "work", "cat /tmp/server").ok()

    host.tideyard("allow", "work", API).ok()
    wait_until(lambda: host.read("answer") == "hello\n", "the next request")
    wait_until(lambda: "README" in enter(host, "work", curl("localhost:3000")).out, "its server")
    enter(host, "work", f"kill {server}").ok()
    assert KEY not in enter(host, "work", "env; cat /proc/*/environ").out
    assert [it["host"] for it in logs(host, "work", "question")] == [API]

    enter(host, "work", "touch /tmp/go")
    _, summary = running.communicate(timeout=SLOW)
    assert running.returncode == 0
    assert f"denied: {API}" in summary.decode()
