"""One server scores the same on the official conformance suite through `wrap` as directly."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.host import PROBES
from harness.node import PACKAGES, find_node
from harness.observe import wait_until
from harness.wrap import WrapServer

# The server needs the tests' own Python, which may be closed to others.
pytestmark = [pytest.mark.only_as("root"), pytest.mark.timeout(900)]
SUITE = PACKAGES / "conformance"
SERVER = [sys.executable, PROBES / "conformance_server.py"]
PORT = 8000
# They are about the transport, so they count here although the suite does not score them yet.
UNSCORED = {
    "2025-11-25": ["server-session-lifecycle"],
    "2026-07-28": ["http-header-validation", "http-custom-header-server-validation"],
}


def scores(host, lab, revision, url):
    """For each scenario that counts, its checks and their outcomes."""

    def run(*choice):
        results = Path(tempfile.mkdtemp(dir=host.root))
        suite = [*lab.command_prefix(), find_node(22), SUITE / "dist/index.js", "server"]
        argv = [*suite, "--url", url, *choice, "--output-dir", results]
        host.spawn_as_tester(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).wait()
        return results

    def score(results, scenario, attempts=3):
        (report,) = results.glob(f"server-{scenario}-[0-9]*/checks.json")
        checks = json.loads(report.read_text())
        checks = sorted((it["id"], it["status"], it.get("errorMessage")) for it in checks)
        # A busy machine can take longer to start Python than the suite waits.
        if attempts and re.search("timeout|timed out", str(checks)):
            again = run("--scenario", scenario, "--spec-version", revision)
            return score(again, scenario, attempts - 1)
        return checks

    requirements = (SUITE / f"requirements/{revision}.yaml").read_text()
    required = re.search(r"^server:\n((?:  - .+\n)+)", requirements, re.MULTILINE)[1]
    results = run("--requirements", revision)
    return {it: score(results, it) for it in [*required.split()[1::2], *UNSCORED[revision]]}


@pytest.mark.parametrize("revision", UNSCORED)
def test_score_is_the_same_through_wrap(host, lab, revision):
    def answers():
        with contextlib.suppress(OSError):
            return lab.connect(PORT)

    host.spawn([*SERVER, PORT], stdout=None, stderr=None)
    wait_until(answers, "the server to listen", 120)
    direct = scores(host, lab, revision, f"http://127.0.0.1:{PORT}/mcp")
    web = WrapServer(host, "--no-auth", "--ready-timeout=120", "--max-sandboxes=4", command=SERVER)
    assert scores(host, lab, revision, f"{web.url}/mcp") == direct
    # Two scores of nothing would be equal too.
    assert [it for checks in direct.values() for it in checks if it[1] == "FAILURE"] == []
