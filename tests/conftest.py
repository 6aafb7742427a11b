"""Fixtures shared by the whole suite. The machinery behind them is in `harness`."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import zlib
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.accounts import give_ids  # noqa: E402
from harness.backends import BACKENDS, TRAITS  # noqa: E402
from harness.host import REPOSITORY, Host, remove_tree, require  # noqa: E402
from harness.lab import Lab  # noqa: E402

MAY_SKIP_IN_CI = ("live_cloud", "optional_data")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=["native", *BACKENDS],
        help="run all the tests on this back end, and no others; repeatable",
    )


def pytest_configure():
    """A shell starts background jobs with some signals ignored, which every child would inherit."""
    # With Python's own handler, an interrupted run still prints its report.
    defaults = {signal.SIGINT: signal.default_int_handler}
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, defaults.get(number, signal.SIG_DFL))


def applies(test, backend):
    """Whether a test's markers give it to this back end."""
    required = {trait for marker in test.iter_markers("requires") for trait in marker.args}
    assert required <= TRAITS.keys(), f"{test.nodeid} requires an unknown trait"
    if not required <= backend.traits:
        return False
    if only := test.get_closest_marker("only_on"):
        return backend.id in only.args
    # The nearer of the two decides.
    users = next((it for it in test.iter_markers() if it.name in ("only_as", "as_root_too")), None)
    only = users if users and users.name == "only_as" else None
    right_user = not only or backend.user_name in only.args
    if backend.is_plain:
        return right_user
    # Any other back end has one user, and "user" says no more than that one is enough.
    return bool(test.get_closest_marker("portable")) and (right_user or "user" in only.args)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", BACKENDS, indirect=True)


def is_in_sample(test, backend):
    """Whether a test that applies to this back end runs there without `--backend`."""
    if backend.id == "root":
        return bool(test.get_closest_marker("as_root_too")) or not applies(test, BACKENDS["user"])
    if backend.is_plain:
        return True
    rigs = [it for it in BACKENDS.values() if it.runs_one_in and not it.is_plain]
    rigs = [it for it in rigs if applies(test, it)]
    if test.get_closest_marker("any_engine"):
        rigs = [it for it in rigs if not it.is_second_engine] or rigs
    if backend not in rigs:
        return False
    # The same number on every back end.
    turn = zlib.crc32(test.name.replace(f"[{backend.id}", "[").encode())
    portable = test.get_closest_marker("portable")
    options = portable.kwargs if portable else {}
    if not options.get("sampled", True):
        return True
    if options.get("in_turn") or test.get_closest_marker("only_on") or not is_native_too(test):
        return backend is rigs[turn % len(rigs)]
    # Neighbours in `BACKENDS` get different tests.
    return (turn + list(BACKENDS).index(backend.id)) % backend.runs_one_in == 0


def is_native_too(test):
    return any(applies(test, BACKENDS[id]) for id in ("user", "root"))


def backend_of(item):
    return BACKENDS[item.callspec.params["backend"]] if "backend" in item.fixturenames else None


def rig_of(item):
    backend = backend_of(item)
    return backend.id if backend and not backend.is_plain else ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each test on the back ends that it applies to, and that `--backend` asks for."""
    named = config.getoption("backend")
    names = set(named or ["native", *BACKENDS])

    def wanted(item):
        if not (backend := backend_of(item)):
            return "native" in names
        chosen = backend.id in names or (backend.is_plain and "native" in names)
        return chosen and applies(item, backend) and (named or is_in_sample(item, backend))

    # One worker runs all of a rig's tests in a row, so that each rig is started once.
    items[:] = sorted(filter(wanted, items), key=rig_of)
    for item in filter(rig_of, items):
        item.add_marker(pytest.mark.xdist_group(rig_of(item)))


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


@pytest.fixture(scope="session")
def start_backend(base_dir):
    """Returns a back end by its id. One runs at a time, since even an idle rig takes CPU."""
    running, starts = {}, itertools.count()

    def start(id):
        if id not in running:
            running.clear()
            stack.close()
            running[id] = stack.enter_context(BACKENDS[id](base_dir / f"{id}{next(starts)}"))
        return running[id]

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def backend(request, start_backend):
    return start_backend(request.param)


@pytest.fixture
def user(backend):
    return backend.user


@pytest.fixture
def engine(backend):
    return backend.engine


@pytest.fixture
def host(base_dir, binary, backend):
    """One user's view of a machine, with a new home and an empty workspace."""
    require("bash", "python3")
    with Host(base_dir, binary, backend) as host:
        yield host


@pytest.fixture
def server(host):
    """A client connected to `tideyard mcp` on the workspace, with no other flag."""
    return host.mcp()


@pytest.fixture
def canary(host):
    """A secret file outside the workspace that the user can read and write."""
    return host.plant(host.elsewhere / "secret.txt")


@pytest.fixture(params=["absolute", "dot-dot", "link"])
def way_out(request, host):
    """A path that leads from the workspace to the canary's directory."""
    host.symlink("link", host.elsewhere)
    upward = os.path.relpath(host.elsewhere, host.seen())
    ways = {"absolute": str(host.elsewhere), "dot-dot": upward, "link": "link"}
    return ways[request.param]


@pytest.fixture
def lab(host):
    """Moves the host into a network of its own, where only the test's mocks exist."""
    return Lab(host)


@pytest.fixture(
    params=[pytest.param("transparent", marks=pytest.mark.requires("transparent_gateway")), "proxy"]
)
def gateway(request):
    """The flags that select each of the gateway's modes."""
    return ["--network-mode=proxy"] if request.param == "proxy" else []


@pytest.fixture
def ids(request, host):
    """Gives the host's user the kind of id map that `harness.accounts.with_ids` names."""
    return give_ids(host, request.param)
