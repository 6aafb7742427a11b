"""Answers "give me the mean and max temperature for Chiller 6" as an agent would."""

import argparse
import asyncio
import base64
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import CallToolResult, ImageContent, TextContent

# The two cells that a model would write. They run in the sandbox, and the second uses the first's
# variables.
SUMMARISE = """
import sys
import pandas as pd

asset = sys.argv[1]
readings = pd.read_json("readings.json", precise_float=True).set_index("timestamp").sort_index()
temperatures = readings.filter(like="Temperature").rename(columns=lambda it: it.removeprefix(asset))
assert not temperatures.empty, f"{asset} has no temperature readings"
summary = temperatures.agg(["count", "mean", "max"]).T.astype({"count": int})
print(summary.rename(index=str.strip).to_string(float_format="{:.6f}".format))
"""
PLOT = """
import matplotlib.pyplot as plt

count = len(summary)
figure, rows = plt.subplots(count, sharex=True, squeeze=False, figsize=(10, 1 + 1.7 * count))
for (axes,), (name, values) in zip(rows, temperatures.items()):
    axes.plot(values.dropna(), linewidth=0.4)
    axes.axhline(values.mean(), color="black", label=f"mean {values.mean():.1f}")
    axes.plot(values.idxmax(), values.max(), "o", color="crimson", label=f"max {values.max():.1f}")
    axes.set_title(name.strip(), loc="left", fontsize=10)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
figure.suptitle(asset)
figure.supylabel("temperature (the data states no unit)", fontsize=10)
figure.autofmt_xdate()
figure.tight_layout()
"""


class Failure(Exception):
    pass


async def call(server: Client, tool: str, **arguments: object) -> CallToolResult:
    result = await server.call_tool(tool, arguments)
    if result.is_error:
        raise Failure(" ".join(it.text for it in result.content if isinstance(it, TextContent)))
    return result


async def ask(server: Client, tool: str, **arguments: object) -> Any:
    return (await call(server, tool, **arguments)).structured_content


async def fetch(iot: Client, asset: str) -> list[object]:
    """Every page: the first alone gives a wrong mean."""
    (site, *_) = (await ask(iot, "sites"))["result"]
    assets = (await ask(iot, "assets", site_name=site))["result"]
    if asset not in assets:
        raise Failure(f"{site} has no {asset}; --asset can be: {', '.join(assets)}")
    sensors = (await ask(iot, "sensors", site_name=site, asset_id=asset))["result"]
    readings, offset = [], 0
    while offset is not None:
        page = await ask(iot, "history", site_name=site, asset_id=asset, offset=offset)
        readings += page["readings"]
        offset = page["next_offset"]
    print(f"{asset} at {site}: {len(readings)} readings of {len(sensors)} sensors\n")
    return readings


async def run(sandbox: Client, code: str, *args: str) -> list[bytes]:
    """Prints a cell's output, and returns its pictures. The first cell may wait for an install."""
    pictures, arguments = [], {"code": code, "args": args}
    while True:
        result = await call(sandbox, "run_code", **arguments)
        cell: Any = result.structured_content
        print(cell["stdout"], end="")
        pictures += [base64.b64decode(it.data) for it in result.content if type(it) is ImageContent]
        if cell["error"]:
            raise Failure(cell["error"]["traceback"])
        if not cell["running"]:
            return pictures
        arguments = {}


async def answer(options: argparse.Namespace) -> None:
    data = ["--data", str(options.data)] if options.data else []
    server = [str(Path(__file__).with_name("server.py")), *data]
    async with Client(StdioServerParameters(command=sys.executable, args=server)) as iot:
        readings = await fetch(iot, options.asset)
    # With the whole environment, Tideyard finds this user's Python and package index.
    flags = ["mcp", "--template", "data-science"]
    tideyard = StdioServerParameters(command=options.tideyard, args=flags, env=dict(os.environ))
    async with Client(tideyard) as sandbox:
        await call(sandbox, "write_file", path="readings.json", content=json.dumps(readings))
        await run(sandbox, SUMMARISE, options.asset)
        (picture,) = await run(sandbox, PLOT)
    options.plot.write_bytes(picture)
    print(f"\nThe plot is in {options.plot}")


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="default: generated readings")
    parser.add_argument("--asset", default="Chiller 6", help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default="chiller.png", help="default: %(default)s")
    parser.add_argument("--tideyard", default="tideyard", help="the binary; default: from PATH")
    options = parser.parse_args()
    if not shutil.which(options.tideyard):
        parser.error(f"cannot find {options.tideyard}; install it, or name it with --tideyard")
    try:
        asyncio.run(answer(options))
    except* (Failure, MCPError, OSError) as errors:
        print(f"error: {first_cause(errors)}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
