"""The table's heading: what was measured, and on what."""

import os
import platform
import re
from pathlib import Path

from bench.lab import Lab
from bench.peers import PEERS


def describe(lab: Lab) -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores = len(os.sched_getaffinity(0))
    lines = [
        f"Kernel: Linux {platform.release()}, {platform.machine()}",
        f"CPU: {model[1] if model else 'unknown model'}, {cores} cores",
        f"Load average at the start: {os.getloadavg()[0]:.2f}",
        f"User: {user()}",
        f"Measured: {lab.command(lab.binary, '--version').output().strip()}",
        f"Peers: {', '.join(peer.describe(lab) for peer in PEERS)}",
    ]
    if lab.quick:
        lines.append("A quick run: too few samples to quote")
    return "\n".join(f"- {line}" for line in lines)


def user() -> str:
    return f"uid {os.geteuid()}" if os.geteuid() else "root"
