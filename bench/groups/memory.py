"""The MCP server's memory, idle and under a flood of output."""

import time
from collections.abc import Iterator
from functools import partial

from bench import mcp, usage
from bench.failure import expect
from bench.lab import Lab
from bench.rows import GIB, MB, Row, megabytes, under
from bench.sampling import medians


def measure(lab: Lab) -> Iterator[Row]:
    samplers = (partial(sampler, lab) for sampler in (_idle, _foreground, _background))
    idle, foreground, background = medians(lab.size(3, quick=1), *samplers)
    for name, value, limit in (
        ("idle server, private memory", idle, 6),
        ("server's peak while `run_command` floods it", foreground, 50),
        ("server's peak while a background process floods it", background, 50),
    ):
        yield Row(name, value, target=under(limit * MB, megabytes), unit=megabytes)


def _idle(lab: Lab) -> float:
    with mcp.connect(mcp.server_command(lab)) as client:
        client.run_true()
        time.sleep(0.2)
        return usage.private(client.pid)


def _foreground(lab: Lab) -> float:
    with mcp.connect(mcp.server_command(lab)) as client:
        result = client.call("run_command", command="yes")
        expect("what ended the flood", result.get("killed"), "output_limit")
        return usage.peak_resident(client.pid)


def _background(lab: Lab) -> float:
    size = lab.size(GIB, quick=GIB // 16)
    with mcp.connect(mcp.server_command(lab)) as client:
        process = client.call("start_process", command=f"yes | head -c {size}")["process_id"]
        read = partial(client.call, "read_output", process_id=process, wait_seconds=1)
        page = read()
        while page["running"] or page["output"]:
            page = read(since=page["next_offset"])
        expect(
            "the flood's exit code and size", (page["exit_code"], page["next_offset"]), (0, size)
        )
        return usage.peak_resident(client.pid)
