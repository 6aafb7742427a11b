"""An MCP server for sensor readings, with the tools of AssetOpsBench's IoT server."""

import argparse
import json
import math
import random
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

Reading = dict[str, Any]
SITE = "MAIN"
PAGE_ROWS = 1000
KEYS = {"asset_id", "timestamp"}


class Page(BaseModel):
    readings: list[Reading]
    total: int = Field(description="How many readings the whole period has.")
    next_offset: int | None = Field(description="Null on the last page.")
    message: str


def generate() -> list[Reading]:
    """A month of a chiller that follows the day's heat, with a gap now and then."""
    chance = random.Random(6)
    readings = []
    for step in range(30 * 96):
        heat = math.sin((step % 96 - 36) / 96 * math.tau)
        values = {
            "Supply Temperature": 44 + heat + chance.gauss(0, 0.4),
            "Return Temperature": 54 + 3 * heat + step / 900 + chance.gauss(0, 0.6),
            "Setpoint Temperature": 44 if step < 1500 else 42,
            "Tonnage": 600 + 250 * heat + chance.gauss(0, 30),
        }
        time = datetime(2020, 6, 1) + timedelta(minutes=15 * step)
        kept = {f"Chiller 6 {name}": it for name, it in values.items() if chance.random() > 0.005}
        readings.append({"asset_id": "Chiller 6", "timestamp": time.isoformat(), **kept})
    return readings


def parse_time(text: str) -> datetime:
    """The readings have no time zone, so that of a bound is dropped."""
    return datetime.fromisoformat(text).replace(tzinfo=None)


def by_asset(readings: Any) -> dict[str, list[Reading]]:
    """Each asset's readings, oldest first."""
    if not isinstance(readings, list) or not readings:
        raise ValueError("expected a JSON array of readings")
    for number, reading in enumerate(readings, 1):
        if not (isinstance(reading, dict) and all(type(reading.get(it)) is str for it in KEYS)):
            raise ValueError(f"reading {number} lacks an asset_id or a timestamp")
    assets = defaultdict(list)
    for reading in sorted(readings, key=lambda it: parse_time(it["timestamp"])):
        assets[reading["asset_id"]].append(reading)
    return dict(assets)


def make_server(data: dict[str, list[Reading]]) -> MCPServer:
    server = MCPServer("iot", log_level="WARNING")

    def check_site(site_name: str) -> None:
        if site_name != SITE:
            raise ToolError(f"there is no site {site_name!r}; there is {SITE}")

    def readings_of(site_name: str, asset_id: str) -> list[Reading]:
        check_site(site_name)
        if asset_id not in data:
            raise ToolError(f"there is no asset {asset_id!r}; there are: {', '.join(data)}")
        return data[asset_id]

    @server.tool()
    def sites() -> list[str]:
        """List the sites."""
        return [SITE]

    @server.tool()
    def assets(site_name: str) -> list[str]:
        """List a site's assets."""
        check_site(site_name)
        return sorted(data)

    @server.tool()
    def sensors(site_name: str, asset_id: str) -> list[str]:
        """List an asset's sensors."""
        return sorted({name for it in readings_of(site_name, asset_id) for name in it} - KEYS)

    @server.tool()
    def history(
        site_name: str,
        asset_id: str,
        start: str | None = None,
        final: str | None = None,
        offset: int = 0,
    ) -> Page:
        """Get readings from `start` up to but not including `final` (ISO 8601), oldest first.

        A page holds at most 1000. While `next_offset` is not null there are more: call again with
        it as `offset`. A sensor that gave no value is left out of a reading.
        """
        try:
            first = parse_time(start) if start else datetime.min
            last = parse_time(final) if final else datetime.max
        except ValueError as error:
            raise ToolError(f"{error}; write a time like 2020-06-01T00:00:00") from None
        if offset < 0:
            raise ToolError("offset cannot be negative")
        everything = readings_of(site_name, asset_id)
        period = [it for it in everything if first <= parse_time(it["timestamp"]) < last]
        page = period[offset : offset + PAGE_ROWS]
        more = offset + len(page) if offset + len(page) < len(period) else None
        rest = f"INCOMPLETE: call again with offset={more}." if more else "This is the last page."
        message = f"{len(page)} of {len(period)} readings. {rest}"
        return Page(readings=page, total=len(period), next_offset=more, message=message)

    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="default: generated readings")
    file = parser.parse_args().data
    try:
        data = by_asset(json.loads(file.read_bytes()) if file else generate())
    except (OSError, ValueError) as error:
        parser.exit(2, f"cannot read {file}: {error}\n")
    make_server(data).run()


if __name__ == "__main__":
    main()
