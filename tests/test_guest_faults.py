"""A guest of another release, and a guest that panics.

The shipped guest has no way to do either, so each test builds one from a patched copy of its source
and gives that to `--guest-binary`.
"""

import re
import shutil
import subprocess

import pytest

from harness.host import REPOSITORY, TIDEYARD_FAILED

# A container's guest sends its cgroup limits first, and E2B's runs under the relay.
pytestmark = [pytest.mark.portable, pytest.mark.only_on("docker", "e2b")]

SOURCE = REPOSITORY / "src/guest"
VERSION = re.search(r"const VERSION: u32 = (\d+);", (SOURCE / "wire/version.rs").read_text())[1]
SETGID_MODE = "2707"


def build(directory, patches):
    shutil.copytree(SOURCE, directory)
    for name, old, new in patches:
        text = (directory / name).read_text()
        assert text.count(old) == 1, f"{name} no longer has one {old!r}"
        (directory / name).write_text(text.replace(old, new))
    flags = "--edition=2024 --crate-name=guest --cfg=tideyard_guest --cap-lints=allow"
    flags += " -Cpanic=abort -Cstrip=symbols -Ctarget-feature=+crt-static"
    subprocess.run(["rustc", *flags.split(), "mod.rs", "-o", "guest"], cwd=directory, check=True)
    return directory / "guest"


def panic_after(name, line, condition):
    return name, line, f'{line} if {condition} {{ panic!("on purpose \\x1b[2J") }}'


def mentions(value, word):
    return f'format!("{{{value}:?}}").contains("{word}")'


@pytest.fixture(scope="session")
def newer_guest(base_dir):
    return build(base_dir / "newer", [("wire/version.rs", f"u32 = {VERSION};", "u32 = 999;")])


@pytest.fixture(scope="session")
def unversioned_guest(base_dir):
    """It starts as those releases did: with a frame's length, and channel 0."""
    patch = ("wire/version.rs", "(MAGIC, VERSION.to_le_bytes())", "([7, 0, 0, 0], [0; 4])")
    return build(base_dir / "unversioned", [patch])


@pytest.fixture(scope="session")
def panicking_guest(base_dir):
    patches = [
        panic_after("server/mod.rs", "Request::Spawn { spawn } => {", mentions("spawn", "in-main")),
        panic_after("command.rs", "sys::block_all_signals();", mentions("spawn", "in-reaper")),
        panic_after("files/mod.rs", "|reporter| {", mentions("operation", "in-worker")),
        panic_after("notify/mod.rs", "mode: u32) -> io::Result<()> {", f"mode == 0o{SETGID_MODE}"),
    ]
    return build(base_dir / "panicking", patches)


def assert_reports_panic(text, name):
    assert re.search(rf'panicked at "{name}:\d+:\d+": "on purpose \\u{{1b}}\[2J"', text), text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("guest", "theirs"),
    [("newer_guest", "version 999"), ("unversioned_guest", "without a version")],
)
def test_guest_of_another_release_is_refused(host, request, guest, theirs):
    guest = request.getfixturevalue(guest)
    result = host.tideyard("run", "--guest-binary", guest, "--", "touch", "ran")
    assert (result.code, host.path("ran").exists()) == (TIDEYARD_FAILED, False)
    for part in (theirs, f"this Tideyard uses version {VERSION};", "tideyard doctor --write-guest"):
        assert part in result.err


@pytest.mark.parametrize(
    ("word", "name"), [("in-main", "server/mod.rs"), ("in-reaper", "command.rs")]
)
def test_panic_at_a_commands_start_is_reported(host, panicking_guest, word, name):
    result = host.tideyard("run", "--guest-binary", panicking_guest, "--", "echo", word)
    assert (result.code, result.out) == (TIDEYARD_FAILED, "")
    assert_reports_panic(result.err, name)


@pytest.mark.requires("container")
def test_panic_of_the_notify_thread_is_reported(host, panicking_guest):
    command = ["chmod", SETGID_MODE, "/tmp"]
    result = host.tideyard("run", "--guest-binary", panicking_guest, "--", *command)
    assert result.code == TIDEYARD_FAILED
    assert_reports_panic(result.err, "notify/mod.rs")


def test_panic_of_a_file_worker_fails_that_call_alone(host, panicking_guest):
    server = host.mcp("--guest-binary", panicking_guest)
    error = server.error("read_file", path="/tmp/in-worker")
    assert error.code == "internal"
    assert_reports_panic(error.message, "files/mod.rs")
    assert server.output("echo still here") == "still here"
