"""Which sandboxes share a home, and what becomes of the homes of release 0.1.0."""

import os
import re
import time
from pathlib import Path

import pytest

from harness.host import TIDEYARD_FAILED
from harness.sandboxes import Launched
from harness.wrap import evaluate, logged, wrapped

MARK = "cat ~/mark"
HAS_MARK = "(Path.home() / 'mark').exists()"


def homes(host):
    return Path(host.env["XDG_DATA_HOME"], "tideyard/homes")


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_a_writable_workspace_has_one_home_and_a_read_only_one_does_not_get_it(host):
    host.inside("echo kept > ~/mark").ok()
    flags = ["--allow-host=api.example.test", "--env=CI=1", "--git=write", "--no-toolchains"]
    assert host.inside(MARK, *flags, "--writable-root", host.elsewhere).ok() == "kept"
    assert host.inside(MARK, cwd=host.mkdir(host.elsewhere / "project")).failed
    read_only = "--sandbox-mode=read-only"
    host.inside("test ! -e ~/mark && echo other > ~/mark", read_only).ok()
    assert host.inside(MARK, read_only).ok() == "other"
    assert host.inside(MARK, read_only, "--env=CI=1").failed


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_a_named_home_is_shared_by_those_who_name_it(host):
    host.inside("echo kept > ~/mark", "--home=work").ok()
    assert host.inside(MARK, "--home=work", cwd=host.elsewhere).ok() == "kept"
    assert host.inside(MARK).failed
    server = host.mcp("--home=work")
    assert server.output(MARK) == "kept"
    assert Launched(server).output("test -e ~/mark || echo none") == "none"


@pytest.mark.parametrize(
    "flags", [["--home=../x"], ["--home=a", "--fresh-home"], ["--home=a", "--backend=e2b"]]
)
def test_a_home_that_cannot_be_given_is_refused(host, flags):
    result = host.tideyard("run", *flags, "--", "true")
    assert (result.code, "--home" in result.err) == (TIDEYARD_FAILED, True)


def test_serve_refuses_a_home_for_its_callers(host):
    result = host.tideyard("serve", "--home=work", "--listen=127.0.0.1:0")
    assert (result.code != 0, "--home: each sandbox" in result.err) == (True, True)


def test_the_config_files_home_gives_way_to_a_flag_and_is_no_wrapped_servers(host):
    host.write(host.home / ".config/tideyard/config.toml", 'home = "work"\n')
    host.inside("echo kept > ~/mark").ok()
    assert (homes(host) / "work/files/mark").exists()
    assert re.search(r"home +work +--home in", host.tideyard("explain").ok())
    assert host.inside(MARK, "--fresh-home").failed
    assert evaluate(wrapped(host), HAS_MARK) is False


def test_a_wrapped_server_is_said_to_get_a_new_home_and_can_have_its_last(host):
    first = wrapped(host)
    evaluate(first, "(Path.home() / 'mark').write_text('x')")
    first.close()
    (name,) = os.listdir(homes(host))
    second = wrapped(host, "--env=A=1")
    assert evaluate(second, HAS_MARK) is False
    logged(second, f"has saved, add --home {name}")
    assert evaluate(wrapped(host, "--env=A=1", f"--home={name}"), HAS_MARK) is True


@pytest.mark.as_root_too
def test_a_grant_leaves_no_empty_file_in_the_home_and_keeps_its_mount_while_in_use(host):
    note = host.write(host.home / "note", "granted")
    server = host.mcp("--readable-root", note)
    assert server.output("cat ~/note") == "granted"
    host.inside(["true"]).ok()
    assert server.output("cat ~/note") == "granted"
    server.close()
    host.inside("test ! -e ~/note").ok()


def test_an_earlier_home_that_no_digest_proves_is_only_named(host):
    """As that of ~/work/app with a root in ~/src. tests/test_released_data.py has real ones."""
    host.workspace = host.mkdir(host.home / "src/app")
    home = homes(host) / f"app-{'1' * 24}"
    host.write(home / "files/mark", "token")
    host.mkdir(home / "files/src")
    for path in (home / "files", home):
        os.utime(path, (time.time() + 100,) * 2)
    result = host.inside(MARK)
    assert (result.failed, "a new one" in result.err, home.name in result.err) == (True, True, True)
    assert host.inside(MARK, "--home", home.name).ok() == "token"
