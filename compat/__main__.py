"""Works on real projects outside and inside `tideyard run`, and prints what differs."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bench.failure import Failure
from compat.comparison import compare
from compat.lab import Lab
from compat.namespaces import run_isolated
from compat.scenario import Scenario
from compat.scenarios import SCENARIOS
from compat.table import Row, Verdict, render


def obstacle(scenario: Scenario) -> str:
    """Fetches what it needs, and returns why it cannot run, if it cannot."""
    if missing := scenario.missing_packages():
        return f"needs the system packages {' '.join(missing)}"
    try:
        for download in scenario.downloads:
            download.fetch()
    except Failure as failure:
        return str(failure)
    return ""


def report(rows: Sequence[Row]) -> int:
    failures = [row for row in rows if row.failed]
    for row in failures:
        print(f"\n--- {row.scenario}: {row.step}\n{row.evidence}\n", file=sys.stderr)
    print(render(rows))
    counts = Counter(row.verdict for row in rows)
    print("\n" + ", ".join(f"{verdict}: {counts[verdict]}" for verdict in Verdict))
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compat", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    names = parser.parse_args().names or list(SCENARIOS)
    if unknown := set(names) - SCENARIOS.keys():
        parser.error(f"no scenario is called {min(unknown)}; choose from {', '.join(SCENARIOS)}")
    obstacles = {name: obstacle(it) for name, it in SCENARIOS.items() if name in names}
    runnable = [SCENARIOS[name] for name, why in obstacles.items() if not why]
    skipped = [Row(name, "", (), Verdict.SKIPPED, why) for name, why in obstacles.items() if why]
    binary = Path(os.environ["TIDEYARD_BIN"])
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="compat-", dir="/var/tmp") as name:
        top = Path(name).resolve()
        top.chmod(0o755)
        return run_isolated(lambda: report([*compare(Lab(top, binary), runnable), *skipped]))


sys.exit(main())
