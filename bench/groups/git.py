"""What guarding git costs, and how soon the watch undoes what no mount can prevent."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from bench import mcp
from bench.failure import expect
from bench.lab import Lab
from bench.process import Command
from bench.rows import Row, at_most
from bench.sampling import medians

GIT = "git -c user.name=Bench -c user.email=bench@example.test -c commit.gpgSign=false -c gc.auto=0"

# Plants one file, and prints how many seconds passed until the host had taken it away.
PLANT = """
import os, time
for name in ("objects", "refs", "hooks"):
    os.makedirs("{directory}/" + name, exist_ok=True)
open("{directory}/HEAD", "w").write("ref: refs/heads/main")
time.sleep({pause})
with open("{directory}/staged", "w") as file:
    file.write("[core]\\nfsmonitor = planted")
inode = os.stat("{directory}/staged").st_ino
start = time.perf_counter()
os.rename("{directory}/staged", "{directory}/{name}")
while os.access("{directory}/{name}", os.F_OK) and time.perf_counter() < start + 5:
    try:
        if os.stat("{directory}/{name}").st_ino != inode:
            break
    except FileNotFoundError:
        pass
    time.sleep(0.00005)
print(time.perf_counter() - start)
"""
PLANTS = {
    "a nested repository's config": ("nested/.git", "config"),
    "a nested repository's hook": ("nested/.git", "hooks/pre-commit"),
    "a look-alike at the top": (".", "config"),
}
# More plants than this would end the sandbox.
PLANTS_A_SANDBOX = 5


def measure(lab: Lab) -> Iterator[Row]:
    yield _commit(lab)
    for name, (directory, file) in PLANTS.items():
        windows = _windows(lab, directory, file)
        yield Row(f"until {name} is undone: median of {len(windows):,}", median(windows))
        yield Row("the same: 99th percentile", quantiles(windows, n=100)[-1])
        yield Row("the same: longest", max(windows))


def _commit(lab: Lab) -> Row:
    files, tree = lab.size(1000, quick=100), lab.workspace / "committed"
    script = f"{GIT} add {tree.name} && {GIT} commit --quiet --no-verify --message=More"
    start = lab.command("git", "rev-parse", "HEAD").output().strip()

    def time_commit(commit: Command) -> float:
        for number in range(files):
            path = tree / str(number // 50) / f"{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(os.urandom(50 + number % 1000).hex())
        os.sync()
        seconds = commit.time()
        listed = lab.command("git", "ls-tree", "-r", "--name-only", "HEAD", tree.name).output()
        expect("the number of committed files", len(listed.split()), files)
        undo = f"git reset -q --hard {start} && git reflog expire --expire=all --all && git prune"
        lab.command("sh", "-c", undo).output()
        return seconds

    inside, outside = medians(
        lab.size(31, quick=3),
        partial(time_commit, lab.sandboxed("sh", "-c", script)),
        partial(time_commit, lab.command("sh", "-c", script)),
    )
    name = f"`git add` and `commit` of {files:,} files"
    return Row(name, inside, ("outside", outside), at_most(1.3))


def _windows(lab: Lab, directory: str, name: str) -> list[float]:
    windows: list[float] = []
    script = lab.workspace / "plant.py"
    while len(windows) < lab.size(1000, quick=20):
        with mcp.connect(mcp.server_command(lab)) as client:
            for number in range(PLANTS_A_SANDBOX):
                # Some come right after the directory, before the watch has reached it.
                script.write_text(PLANT.format(directory=directory, name=name, pause=number / 500))
                result = client.call("run_command", command=f"/usr/bin/python3 -IS {script.name}")
                windows.append(float(result["output"]))
                for made in ("nested", "objects", "refs", "hooks", "HEAD", "config"):
                    _remove(lab.workspace / made)
    script.unlink()
    expect("the plants that were left in place", sum(window >= 5 for window in windows), 0)
    return windows


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
