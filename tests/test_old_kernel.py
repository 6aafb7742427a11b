"""What depends on the kernel, on Debian's 6.1: Landlock ABI 2, and cgroup v2 with its controllers.

Emulation is slow, so one boot tries everything (probes/old_kernel.py), and these tests judge that.
"""

import json
import tempfile
from pathlib import Path

import pytest

from harness.host import TIDEYARD_FAILED
from harness.machine import boot
from harness.promises import assert_kept

BOOT_PATIENCE = 900
pytestmark = [pytest.mark.xdist_group("old-kernel"), pytest.mark.timeout(BOOT_PATIENCE + 60)]
levels = pytest.mark.parametrize("level", ["namespaces", "landlock"])


@pytest.fixture(scope="module")
def outcome(base_dir, binary):
    with tempfile.TemporaryDirectory(dir=base_dir) as directory:
        console = boot(Path(directory), binary, "old_kernel.py", BOOT_PATIENCE)
    lines = console.splitlines()
    steps = dict(json.loads(line[5:]) for line in lines if line.startswith("step "))
    rest = "\n".join(line for line in lines if not line.startswith("step "))
    print(rest)

    def find(name):
        assert name in steps, rest
        return steps[name]

    assert find("kernel").startswith("6.1.")
    return find


@levels
@pytest.mark.parametrize("who", ["user", "root"])
def test_every_way_out_is_closed_and_everyday_work_goes_on(outcome, level, who):
    report = outcome(f"{level} as {who}")
    assert "inside" in report, report
    assert_kept(report)


def test_every_way_out_is_closed_to_root_inside_too(outcome):
    report = outcome("root inside")
    assert "inside" in report, report
    assert_kept(report, as_root=True)


@pytest.mark.parametrize(("who", "owner"), [("user", 1000), ("root", 65529)])
def test_root_can_change_an_image_and_lift_no_guard(outcome, who, owner):
    result = outcome(f"image as {who}")
    assert result["out"].split() == ["0", "new", "rows", "4755", "755"], result
    assert (result["code"], result["owners"]) == (0, [owner])


def test_git_is_guarded(outcome):
    result = outcome("git")
    assert (result["code"], result["config"]) == (0, ""), result
    assert result["files"] == ["HEAD", "config", "hooks", "index", "objects", "refs"]
    assert ".git/hooks/x was refused" in result["err"]


@levels
def test_delegated_cgroup_enforces_memory_and_a_fraction_of_a_core(outcome, level):
    found = outcome(f"{level} limits")
    limits = found["info"]["limits"]
    assert {limits[name]["enforced_by"] for name in ("memory", "cpus")} == {"cgroup v2"}
    assert found["settings"] == [str(64 << 20), "0", "90000 100000"]
    assert found["members"] == ["tideyard-guest"]
    assert found["over"].get("killed") == "memory_limit", found["over"]
    assert found["under"]["exit_code"] == 0, found["under"]
    assert int(found["cpu"]["nr_throttled"]) > 0
    assert found["left"] == []


def test_root_makes_a_cgroup_at_the_top_and_removes_it(outcome):
    result = outcome("root's run")
    assert (result["code"], "--memory" in result["err"], result["left"]) == (137, True, []), result


@pytest.mark.parametrize(
    ("runaway", "reason"),
    [
        ("endless allocation", "memory_limit"),
        ("endless log in /tmp", "memory_limit"),
        ("endless log", "disk_limit"),
    ],
)
def test_runaway_is_killed_and_named_while_the_host_works_on(outcome, runaway, reason):
    result = outcome(runaway)
    assert (result["code"], reason in result["err"]) == (137, True), result
    assert (result["outside"], result["kernel kills"]) == (f"{1 << 20}\n", 0), result


def test_cgroup_that_is_not_delegated_is_left_alone(outcome):
    result = outcome("managed cgroup")
    assert (result["code"], result["made"]) == (TIDEYARD_FAILED, [])
    assert "Delegate=yes" in result["err"]


def test_what_this_kernel_lacks_is_refused_with_a_remedy(outcome):
    for step, cause in (("root's own workspace", "ID-mapped"), ("no user namespaces", "max_user")):
        result = outcome(step)
        assert result["code"] == TIDEYARD_FAILED
        assert cause in result["err"]
        assert "--isolation landlock" in result["err"]


@levels
def test_doctor_names_this_kernels_gaps(outcome, level):
    checks = outcome(f"{level} doctor")
    assert (checks["native"]["status"], checks["landlock"]["detail"]) == ("ok", "ABI 2")
    assert checks["unix sockets"]["status"] == "warn"
    if level == "landlock":
        assert checks["signals"]["detail"] in outcome("landlock limits")["info"]["gaps"]
