"""Runs the chosen groups and prints their table."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from bench import machine, table
from bench.failure import Failure, deadline
from bench.groups import GROUPS
from bench.lab import Lab, open_lab
from bench.rows import Row

# Far more than a group needs: it only ends a hang.
GROUP_SECONDS = 600


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measures Tideyard beside its peers.",
        epilog="Exits with 1 if something could not be measured. A missed target is a result.",
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of: {', '.join(GROUPS)}")
    parser.add_argument("--quick", action="store_true", help="take fewer samples, for tuning")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="BINARY",
        help="another build of Tideyard, to compare start-up with",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}; choose from {', '.join(GROUPS)}")
    arguments.binary = Path(os.environ.get("TIDEYARD_BIN", "target/release/tideyard"))
    for binary in (arguments.binary, arguments.baseline):
        if binary and not binary.is_file():
            parser.error(f"{binary} is not a file")
    return arguments


def run_group(name: str, lab: Lab) -> Iterator[Row]:
    print(f"bench: measuring {name}", file=sys.stderr)
    try:
        with deadline(GROUP_SECONDS):
            yield from GROUPS[name](lab)
    except (Failure, OSError) as error:
        yield Row(f"the rest of the {name} group", failure=str(error))


def main() -> int:
    arguments = parse_arguments()
    # Unwinds, so that processes and scratch files go too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with open_lab(arguments.binary, arguments.baseline, quick=arguments.quick) as lab:
        heading = machine.describe(lab)
        rows = [row for name in arguments.groups or GROUPS for row in run_group(name, lab)]
    print(heading, table.render(rows), sep="\n\n")
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
