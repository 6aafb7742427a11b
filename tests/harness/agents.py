"""The real coding agents, laid out as their installers leave them, and a stand-in for any."""

import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.host import REPOSITORY, as_argv
from harness.node import find_node

INSTALLED = REPOSITORY / "target/agents"
KEY = "sk-real-0123456789abcdef0123456789abcdef"
PORT = 8099
URL = f"http://127.0.0.1:{PORT}"


@dataclass(frozen=True)
class Agent:
    name: str
    key: str
    url: tuple
    # These two take a prompt after them.
    ask: tuple
    resume: tuple
    settings: str
    lived_in: str
    instructions: str
    project_settings: str


AGENTS = {
    agent.name: agent
    for agent in (
        Agent(
            "claude",
            "ANTHROPIC_API_KEY",
            ("ANTHROPIC_BASE_URL", URL),
            ("-p",),
            ("--continue", "-p"),
            ".claude/settings.json",
            '{"sandbox": {"enabled": true, "failIfUnavailable": true}, "env": {"DB": "CANARY"},'
            '"permissions": {"defaultMode": "plan"}}',
            ".claude/CLAUDE.md",
            ".claude/settings.json",
        ),
        Agent(
            "codex",
            "OPENAI_API_KEY",
            ("OPENAI_BASE_URL", f"{URL}/v1"),
            ("exec",),
            ("exec", "resume", "--last"),
            ".codex/config.toml",
            'model = "mock"\nsandbox_mode = "read-only"\n'
            '[mcp_servers.db]\ncommand = "true"\nenabled = false\nenv = { DB = "CANARY" }\n',
            ".codex/AGENTS.md",
            ".codex/config.toml",
        ),
        Agent(
            "gemini",
            "GEMINI_API_KEY",
            ("GOOGLE_GEMINI_BASE_URL", URL),
            ("-p",),
            ("--resume=latest", "-p"),
            ".gemini/settings.json",
            '{// Mine.\n"model": {"name": "gemini-2.5-pro"}, "tools": {"sandbox": "docker"},'
            '"mcpServers": {"db": {"command": "true", "env": {"DB": "CANARY"}}}}',
            ".gemini/GEMINI.md",
            ".gemini/settings.json",
        ),
        Agent(
            "opencode",
            "ANTHROPIC_API_KEY",
            ("ANTHROPIC_BASE_URL", f"{URL}/v1"),
            ("run",),
            ("run", "--continue"),
            ".config/opencode/opencode.jsonc",
            '{// Mine.\n"model": "anthropic/claude-sonnet-4-5", "permission": {"bash": "ask"},'
            '"mcp": {"db": {"type": "local", "command": ["true"], "enabled": false,'
            '"environment": {"DB": "CANARY"}}},}',
            ".config/opencode/AGENTS.md",
            "opencode.json",
        ),
        Agent(
            "aider",
            "OPENAI_API_KEY",
            ("OPENAI_API_BASE", f"{URL}/v1"),
            ("--message",),
            ("--restore-chat-history", "--message"),
            ".aider.conf.yml",
            "model: openai/gpt-4o\nedit-format: whole\napi-key:\n- other=CANARY\nread: [RULES.md]\n"
            "auto-test: true\ntest-cmd: sh work.sh\nauto-lint: false\nmap-tokens: 0\n",
            "project/RULES.md",
            ".aider.conf.yml",
        ),
    )
}
# scripts/agents installs the others, and sets this.
TESTED = list(AGENTS) if os.environ.get("TIDEYARD_TEST_ALL_AGENTS") else ["claude", "codex"]


def copy(source, target):
    """By hard links where it can, since the agents take over a gigabyte."""
    target.parent.mkdir(parents=True, exist_ok=True)
    argv = ["cp", "--archive", "--no-target-directory", "--remove-destination", source, target]
    if subprocess.run([*argv, "--link"], stderr=subprocess.DEVNULL, check=False).returncode:
        subprocess.run(argv, check=True)


@functools.cache
def install(top):
    """Returns the directories for PATH. The checkout may be closed to the tests' user."""
    if not (INSTALLED / "node_modules/installed.json").exists():
        pytest.skip("needs the agents in tests/agents, which scripts/test installs")
    # As nvm has it: one version of Node, with the global packages in it.
    node, prefix = Path(find_node(22)).resolve(), top / "nvm/versions/node/v22"
    copy(node, prefix / "bin/node")
    for library in node.parent.parent.glob("lib/*.so*") if "target" in node.parts else ():
        copy(library, prefix / "lib" / library.name)
    copy(INSTALLED / "node_modules", prefix / "lib/node_modules")
    for link in (prefix / "lib/node_modules/.bin").iterdir():
        (prefix / "bin" / link.name).symlink_to(os.path.relpath(link.resolve(), prefix / "bin"))
    if "aider" in TESTED:
        tool = top / "uv/tools/aider-chat"
        copy(INSTALLED / "uv/tools/aider-chat", tool)
        script = tool / "bin/aider"
        rest = script.read_text().partition("\n")[2]
        script.unlink()
        script.write_text(f"#!{tool}/bin/python\n{rest}")
        script.chmod(0o755)
        (top / "bin").mkdir()
        (top / "bin/aider").symlink_to(script)
    return f"{prefix}/bin:{top}/bin"


def stand_in(host, name, place=".local/bin"):
    """A program of an agent's name, which has bash run its last argument."""
    script = '#!/bin/bash\nexec bash -c "${@: -1}" "$0" "$@"\n'
    return host.write(host.home / place / name, script, mode=0o755)


def agent_argv(host, name, *arguments, flags=()):
    return as_argv([host.binary, "agent", name, *flags, "--", *arguments])


def agent(host, name, *arguments, flags=(), **options):
    return host.outside(agent_argv(host, name, *arguments, flags=flags), **options)
