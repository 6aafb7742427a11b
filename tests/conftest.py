"""Fixtures shared by the whole suite. The machinery behind them is in `harness`."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.host import Host, remove_tree, require  # noqa: E402
from harness.lab import Lab  # noqa: E402
from harness.users import USER_NAMES, find_user  # noqa: E402

REPOSITORY = Path(__file__).resolve().parent.parent
MAY_SKIP_IN_CI = ("live_cloud", "optional_data")


def pytest_configure():
    """A shell starts background jobs with some signals ignored, which every child would inherit."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def pytest_generate_tests(metafunc):
    if "user" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_as")
        metafunc.parametrize("user", only.args if only else USER_NAMES, indirect=True)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every prerequisite, so a skip there means that a test has stopped running."""
    report = yield
    excused = any(item.get_closest_marker(name) for name in MAY_SKIP_IN_CI)
    if report.skipped and os.environ.get("CI") == "true" and not excused:
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def base_dir():
    """A directory that every user can reach. Not in /tmp, which a sandbox replaces anyway."""
    parent = os.environ.get("TIDEYARD_TEST_DIR", "/var/tmp")
    path = Path(tempfile.mkdtemp(prefix="ty-", dir=parent)).resolve()
    path.chmod(0o755)
    umask = os.umask(0o022)
    yield path
    os.umask(umask)
    remove_tree(path)


@pytest.fixture(scope="session")
def binary(base_dir):
    """A copy of the binary under test, since the checkout may be closed to other users."""
    built = Path(os.environ.get("TIDEYARD_BIN", REPOSITORY / "target/debug/tideyard"))
    if not built.is_file():
        pytest.fail(f"{built} does not exist: run scripts/test, or set TIDEYARD_BIN")
    copy = base_dir / "bin/tideyard"
    copy.parent.mkdir()
    shutil.copyfile(built, copy)
    copy.chmod(0o755)
    return copy


@pytest.fixture
def user(request):
    return find_user(request.param)


@pytest.fixture
def host(base_dir, binary, user):
    """One user's view of a machine, with a new home and an empty workspace."""
    require("bash", "python3")
    with Host(base_dir, binary, user) as host:
        yield host


@pytest.fixture
def server(host):
    """A client connected to `tideyard mcp` on the workspace, with no other flag."""
    return host.mcp()


@pytest.fixture
def canary(host):
    """A secret file outside the workspace that the user can read and write."""
    return host.plant(host.elsewhere / "secret.txt")


@pytest.fixture
def lab(host):
    """Moves the host into a network of its own, where only the test's mocks exist."""
    return Lab(host)


@pytest.fixture(params=["transparent", "proxy"])
def gateway(request):
    """The flags that select each of the gateway's modes."""
    return ["--network-mode=proxy"] if request.param == "proxy" else []
