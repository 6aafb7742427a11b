"""Starting a coding agent, and reaching running sandboxes from another process."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bench import mcp
from bench.failure import expect
from bench.groups.checkpoints import Project
from bench.lab import Lab
from bench.process import Command, Process, find_program
from bench.rows import Row, adds_at_most, seconds, under
from bench.sampling import medians

NAME = "bench"


def measure(lab: Lab) -> Iterator[Row]:
    yield _agent(lab)
    with named_sandbox(lab) as enter:
        (entry,) = medians(lab.size(200, quick=20), enter.time)
    yield Row("`exec -- true`", entry)
    total, ps = lab.size(1000, quick=100), lab.command(lab.binary, "ps", "--json")

    def time_ps() -> float:
        start = time.perf_counter()
        output = ps.output()
        elapsed = time.perf_counter() - start
        measured = [row for row in json.loads(output) if row["memory_bytes"]]
        expect("the number of sandboxes", len(measured), total)
        return elapsed

    with mcp.connect(mcp.server_command(lab, "--max-sandboxes", str(total))) as client:
        client.run_true()
        # The default sandbox is one of them.
        for _ in range(total - 1):
            client.call("launch_sandbox")
        (listing,) = medians(lab.size(20, quick=5), time_ps)
    yield Row(f"`ps` over {total:,} sandboxes", listing, target=under(0.1, seconds))


def _agent(lab: Lab) -> Row:
    """Claude Code's profile and a lived-in directory of settings, with `echo` as its program."""
    files, echo, top = 10_000, find_program("echo"), lab.directory / "agent"
    project = Project(lab, lab.directory, files)
    project.commit()
    server = {"command": "npx", "args": ["-y", "server"], "env": {"TOKEN": "0123456789"}}
    texts = {
        "config.toml": f"[agents.claude]\nprogram = {json.dumps(echo)}\n",
        "claude/settings.json": json.dumps({"permissions": {"allow": ["Bash(git:*)"] * 50}}),
        "claude/.claude.json": json.dumps({"mcpServers": {f"s{n}": server for n in range(5)}}),
        "claude/CLAUDE.md": "Be brief.\n" * 200,
    } | {f"claude/skills/skill{n}/SKILL.md": "Do it well.\n" * 500 for n in range(20)}
    for name, text in texts.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    flags = (f"--config={top}/config.toml", f"--workspace={project.root}")
    agent = lab.command(lab.binary, "agent", "claude", *flags, "--", "ready")
    env = {name: value for name, value in agent.env.items() if not name.startswith("ANTHROPIC_")}
    env |= {"ANTHROPIC_API_KEY": "not-a-real-key-0123456789", "CLAUDE_CONFIG_DIR": f"{top}/claude"}
    commands = (Command(agent.argv, env), lab.command(echo, "ready"))
    # The warm-up makes the first checkpoint.
    ours, bare = medians(lab.size(20, quick=5), *(partial(_until_ready, it) for it in commands))
    project.remove()
    name = f"`agent`, until the agent starts, among {files:,} files that have a checkpoint"
    return Row(name, ours, ("outside", bare), adds_at_most(0.15, seconds))


def _until_ready(command: Command) -> float:
    start = time.perf_counter()
    with Process(command) as process:
        expect("the agent's last word", process.read_line().split()[-1:], [b"ready"])
        return time.perf_counter() - start


@contextmanager
def named_sandbox(lab: Lab) -> Iterator[Command]:
    """Yields the command that runs `true` in it."""
    with Process(lab.sandboxed("sh", "-c", "echo ready; cat", flags=("--name", NAME))) as owner:
        expect("the sandbox's first line", owner.read_line(), b"ready\n")
        yield lab.command(lab.binary, "exec", NAME, "--", "true")
