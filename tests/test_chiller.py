"""The data-science template with its real packages, and the example that uses it."""

import asyncio
import importlib.util
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import mcp
import pytest

from harness.code import cell, replies, size_of, value, with_pictures
from harness.host import REPOSITORY
from harness.index import offer_data_science

# Whichever test comes first installs the template.
pytestmark = [
    pytest.mark.only_as("user"),
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("data-science"),
]
EXAMPLE = REPOSITORY / "examples/chiller"
SAMPLE = "chiller6_june2020_sensordata_couchdb.json"


@pytest.fixture
def science(host, base_dir):
    offer_data_science(host, base_dir)
    server = host.mcp("--template", "data-science", "--yield-after", "20")
    imports = "import numpy as np, pandas as pd, matplotlib.pyplot as plt"
    assert replies(server, cell(server, imports))[-1]["error"] is None
    return server


def test_template_has_its_pins_and_shows_tables_and_figures(science):
    pins = set(
        re.findall(
            r"^(\S+)==([\d.]+)", (REPOSITORY / "src/policy/data_science.txt").read_text(), re.M
        )
    )
    described = str(science.request("tools/list").result())
    named = {name for name, version in pins if f"{name} {version}" in described}
    assert named == {name for name, _ in pins}
    assert len(named) == 14
    others = "import pyarrow, pydantic, seaborn, sklearn.linear_model"
    assert replies(science, cell(science, others))[-1]["error"] is None

    table = value(science, "pd.DataFrame({f'column_{n}': [n] for n in range(12)})")
    assert table.split() == [*(f"column_{n}" for n in range(12)), "0", *map(str, range(12))]

    figures = {
        "plt.plot([1, 2]);": 1,
        "1": 0,
        "plt.plot([1]); plt.show(); plt.plot([2]); plt.show(); plt.close('all')": 2,
        "figure, axes = plt.subplots(); axes.bar([1], [1]); figure": 1,
        "figure": 1,
        "plt.plot([1]); plt.savefig('/tmp/a.png'); plt.close()": 0,
        "import matplotlib; matplotlib.use('Agg'); plt.plot([1]); plt.gcf().show(); plt.close()": 1,
        "seaborn.histplot(np.arange(9))": 1,
        "from PIL import Image; Image.new('CMYK', (9, 9)).show(); Image.new('F', (9, 9))": 2,
    }
    for code, count in figures.items():
        result, pictures = with_pictures(science, code)
        assert (len(pictures), result["error"], result["stderr"]) == (count, None, ""), code

    assert size_of(with_pictures(science, "Image.new('RGB', (8000, 400))")[1][0]) == (2000, 100)
    assert max(size_of(with_pictures(science, "plt.subplots(figsize=(90, 9));")[1][0])) <= 2100
    broken, _ = with_pictures(science, r"plt.title('$\\frac$');")
    assert broken["error"]["name"] == "ValueError"
    assert with_pictures(science, "1")[0]["error"] is None


def test_a_restore_brings_back_a_dropped_column_and_a_deleted_file(host, science):
    host.write("readings.csv", "hour,load\n1,20\n2,40\n")
    value(science, "frame = pd.read_csv('readings.csv'); np.ones((200, 200)) @ np.ones(200);")
    assert science.call("create_checkpoint")["contexts"] == ["default"]
    for _ in range(2):
        value(science, "import os; frame.pop('load'); os.remove('readings.csv')")
        assert science.call("restore_checkpoint")["restored"] == ["readings.csv"]
        assert value(science, "frame.equals(pd.read_csv('readings.csv'))") == "True"
    assert value(science, "int((np.ones((600, 600)) @ np.ones((600, 600)))[0, 0])") == "600"
    assert len(with_pictures(science, "frame.plot();")[1]) == 1


def run_client(host, base_dir, *arguments):
    """The client runs as the tester, who has the MCP package, and Tideyard as the host's user."""
    offer_data_science(host, base_dir)
    as_user = shlex.join(map(str, [*host.user.command_prefix(), host.binary]))
    launcher = host.write(host.elsewhere / "tideyard", f'#!/bin/sh\nexec {as_user} "$@"\n', 0o755)
    argv = [sys.executable, EXAMPLE / "client.py", "--tideyard", launcher, *arguments]
    return subprocess.run(argv, env=host.env, cwd=host.elsewhere, capture_output=True, text=True)


def answer_of(result):
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^(.+) Temperature +(\d+) +([\d.]+) +([\d.]+)$", result.stdout, re.M)
    return {name: figures for name, *figures in rows}


@pytest.mark.needs("setpriv")
def test_example_on_generated_readings(host, base_dir):
    spec = importlib.util.spec_from_file_location("iot", EXAMPLE / "server.py")
    spec.loader.exec_module(iot := importlib.util.module_from_spec(spec))
    readings, expected = iot.generate(), {}
    for name in ("Supply", "Return", "Setpoint"):
        key = f"Chiller 6 {name} Temperature"
        values = [it[key] for it in readings if key in it]
        expected[name] = [str(len(values)), f"{statistics.fmean(values):.6f}", f"{max(values):.6f}"]
    assert len(readings) > 2 * iot.PAGE_ROWS

    assert answer_of(run_client(host, base_dir)) == expected
    assert min(size_of((host.elsewhere / "chiller.png").read_bytes())) > 400


@pytest.mark.optional_data
@pytest.mark.needs("setpriv")
def test_example_on_the_published_sample(host, base_dir):
    data = Path(os.environ.get("TIDEYARD_TEST_DATA", REPOSITORY.parent / "shared/data"), SAMPLE)
    if not data.exists():
        pytest.skip(f"needs AssetOpsBench's {SAMPLE} in $TIDEYARD_TEST_DATA")
    assert answer_of(run_client(host, base_dir, "--data", data)) == {
        "Supply": ["2875", "61.034841", "146.250862"],
        "Return": ["2875", "61.899418", "131.874527"],
        "Condenser Water Return To Tower": ["2876", "76.298901", "165.371523"],
        "Liquid Refrigerant Evaporator": ["2876", "59.651928", "147.654787"],
        "Setpoint": ["2876", "44.976104", "91.917007"],
    }


@pytest.mark.needs("setpriv")
def test_example_explains_bad_input(host, base_dir):
    file = host.write(host.elsewhere / "bad.json", '[{"timestamp": "2020-06-01"}]')
    for arguments, words in (
        (["--data", file], "lacks an asset_id"),
        (["--asset", "7"], "Chiller 6"),
    ):
        result = run_client(host, base_dir, *arguments)
        assert (result.returncode, words in result.stderr) == (1, True), result.stderr
        assert "Traceback" not in result.stderr


def test_history_pages_in_order_and_says_so(tmp_path):
    times = [f"2020-06-01T00:{n // 60:02}:{n % 60:02}" for n in range(1500)]
    file = tmp_path / "data.json"
    file.write_text(json.dumps([{"asset_id": "A", "timestamp": it} for it in reversed(times)]))
    arguments = [str(EXAMPLE / "server.py"), "--data", str(file)]

    async def pages(*requests):
        async with mcp.Client(
            mcp.StdioServerParameters(command=sys.executable, args=arguments)
        ) as iot:
            asset = {"site_name": "MAIN", "asset_id": "A"}
            return [
                (await iot.call_tool("history", asset | it)).structured_content for it in requests
            ]

    period = {"start": times[5], "final": times[7]}
    first, second, part = asyncio.run(pages({}, {"offset": 1000}, period))
    assert (first["next_offset"], second["next_offset"], first["total"]) == (1000, None, 1500)
    assert "INCOMPLETE" in first["message"]
    assert [it["timestamp"] for it in first["readings"] + second["readings"]] == times
    assert [it["timestamp"] for it in part["readings"]] == times[5:7]
