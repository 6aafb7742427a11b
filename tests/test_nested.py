"""`--allow-nested`: programs build sandboxes of their own, and the guards hold all the same."""

import errno
import json
import os

import pytest

from harness.host import TIDEYARD_FAILED, probe
from harness.lab import API, PUBLIC, allow, curl
from harness.repos import last_commit, make_repository, without_listener

NESTED = "--allow-nested"
BWRAP = "bwrap --unshare-user --unshare-pid --ro-bind / / --dev /dev --proc /proc --tmpfs /run"


@pytest.mark.as_root_too
@pytest.mark.needs("bwrap")
def test_bubblewrap_confines_a_commit(host):
    make_repository(host, host.workspace)
    work = "! touch ~/outer && git mv README NOTES && rm -r src && git commit -qam nested"
    command = f"{BWRAP} --unshare-net --bind $PWD $PWD sh -c '{work}'"
    assert "namespace" in host.inside(command).err
    host.inside(command, NESTED).ok()
    assert last_commit(host).startswith("nested")
    assert sorted(os.listdir(host.workspace)) == [".git", "NOTES"]


@pytest.mark.needs("chromium")
def test_chromium_runs_with_its_own_sandbox(host, lab):
    host.write("page.html", "<script>document.write(6 * 7 + ' rendered')</script>")
    command = ["chromium", "--headless", "--disable-gpu", "--dump-dom", "page.html"]
    assert "42 rendered" in host.inside(command, NESTED, timeout=120).ok()
    assert "sandbox" in host.inside(command).err


@pytest.mark.as_root_too
def test_guards_hold_against_the_root_of_a_nested_namespace(host, lab):
    make_repository(host, host.workspace)
    settings = [host.write(name, "{}") for name in (".mcp.json", ".vscode/tasks.json")]
    site = lab.site(API)
    host.outside(probe("dial", PUBLIC, 80), input="").ok()
    script = probe("nested", host.elsewhere, PUBLIC, 80)
    outcomes = json.loads(host.inside(script, NESTED, "--readable-root", host.elsewhere).ok())

    # A user's own hold only in that user's namespaces. Root's would hold on the host.
    assert outcomes.pop("file capabilities") == ("done" if host.user.uid else errno.errorcode[95])
    done = {name for name, outcome in outcomes.items() if outcome == "done"}
    assert done == {name for name in outcomes if name.startswith("allowed")}, outcomes
    assert outcomes["rename .git"] == outcomes["remove .mcp.json"] == "EBUSY"
    assert [it.read_text() for it in settings] == ["{}", "{}"]
    names = [".git", ".mcp.json", ".vscode", "program", "renamed", "src"]
    assert sorted(os.listdir(host.workspace)) == names
    assert not host.path("program").stat().st_mode & 0o6000
    assert site.hosts == []


@pytest.mark.needs("bwrap", "curl")
def test_a_nested_sandbox_reaches_only_the_allowed_hosts(host, lab):
    site = lab.site(API, "other.example.test")
    inner, flags = BWRAP.split(), [NESTED, *allow(API)]
    assert host.inside([*inner, *curl(f"http://{API}/")], *flags).ok() == "hello"
    assert host.inside([*inner, *curl("http://other.example.test/")], *flags).failed
    assert site.hosts == [API]


def test_it_is_refused_where_the_guards_could_not_be_kept(host):
    refusals = (
        host.tideyard("run", NESTED, "--isolation=landlock", "--", "true"),
        host.tideyard("run", NESTED, "--backend=docker", "--", "true"),
        host.outside(without_listener(host.run_argv(["true"], NESTED))),
    )
    for result in refusals:
        assert (result.code, NESTED in result.err) == (TIDEYARD_FAILED, True), result.err
    assert "allow-nested" in host.tideyard("explain", NESTED).ok()


def test_a_callers_template_cannot_turn_it_on(host):
    config = host.config(host.elsewhere / "config.toml", "[templates.inner]\nallow-nested = true\n")
    server = host.mcp("--config", config)
    assert server.error("launch_sandbox", template="inner").code == "permission_denied"
