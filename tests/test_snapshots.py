"""`tideyard snapshot`, `snapshot_sandbox` and `from_snapshot`."""

import pytest

from harness import control
from harness.accounts import every_id_map, sh, small_image, with_a_range, with_ids
from harness.index import Index, wheel
from harness.repos import make_repository
from harness.sandboxes import Launched, data_of

ROOT = "--allow-root"
FILL = "echo work > work; mkdir ~/d; echo home > ~/d/home; ln -s /etc ~/link"
SHOW = "cat work ~/d/home; readlink ~/link"


def take(sandbox, **arguments):
    return sandbox.call("snapshot_sandbox", **arguments)["snapshot"]


@pytest.mark.portable(sampled=False)
@pytest.mark.requires("mounts")
def test_sandboxes_from_a_snapshot_each_have_their_own_copy(host):
    server = host.mcp()
    source = Launched(server)
    source.output(FILL)
    running = source.start("read line; echo $line")
    snapshot = take(source)
    source.output("echo later > work")
    first, second = (Launched(server, from_snapshot=snapshot) for _ in range(2))
    assert first.output(SHOW).split() == ["work", "home", "/etc"]
    first.output("echo first > work; rm -r ~/d")
    assert second.output(SHOW).split() == ["work", "home", "/etc"]
    source.call("send_input", process_id=running, text="goes on\n")
    assert "goes on" in source.call("read_output", process_id=running, wait_seconds=30)["output"]
    third = Launched(server, from_snapshot=take(first))
    assert third.output("cat work; ls ~").split() == ["first", "link"]


@pytest.mark.portable(sampled=False)
@pytest.mark.requires("container")
def test_an_engine_saves_the_root(host):
    server = host.mcp(ROOT)
    source = Launched(server)
    source.output("sudo sh -c 'echo root > /usr/made'")
    copy = Launched(server, from_snapshot=take(source, name="mine"))
    assert copy.output("cat /usr/made; grep -c ^user: /etc/passwd").split() == ["root", "1"]
    refusal = host.tideyard("run", "--backend=native", "--image=mine", "--", "true")
    assert f"--backend {host.backend.name}" in refusal.err


@every_id_map
def test_the_root_is_saved_with_its_deletions_links_and_holes(host, ids):
    change = """rm /bin/ping; rm -r /var/db; mkdir /var/db; echo new > /var/db/new
        ln /var/db/new /hard; chmod 4750 /hard; truncate -s 10G /sparse; mkfifo /pipe"""
    flags = [small_image(host), ROOT, "--fresh-home"]
    control.detach(host, ["sleep", "99"], *flags)
    control.enter(host, "web", ["sudo", *sh(change)]).ok()
    host.tideyard("snapshot", "web", "saved").ok()
    show = (
        "ls /bin/ping || ls /var/db; stat -c '%h %a' /hard; stat -c '%s %b' /sparse; test -p /pipe"
    )
    found = host.inside(["sudo", *sh(show)], "--image=saved", ROOT).ok()
    assert found.splitlines() == ["new", "2 4750", f"{10 << 30} 0"]
    assert control.enter(host, "web", ["cat", "/etc/hosts"]).ok()
    assert "saved" in host.tideyard("images").ok()


@with_a_range
def test_owners_are_kept(host, ids):
    server = host.mcp(small_image(host), ROOT)
    source = Launched(server)
    source.output(
        "sudo -u db touch /var/db/new; sudo mkdir -m 700 ~/roots; sudo touch ~/roots/file"
    )
    copy = Launched(server, from_snapshot=take(source))
    owners = copy.output("sudo stat -c %U /var/db/new ~/roots/file ~ /workspace /home")
    assert owners.split() == ["db", "root", "user", "user", "root"]


@with_ids("one")
def test_nothing_of_the_hosts_gets_into_one(host, ids):
    make_repository(host, host.workspace)
    host.env |= {"KEY": "canary-of-a-secret", "PLAIN": "canary-of-a-variable"}
    host.plant(".env")
    host.plant(host.elsewhere / "granted")
    flags = ["--hide=.env", "--secret=KEY@api.example.test", "--env=PLAIN", ROOT]
    control.detach(
        host, ["sleep", "99"], small_image(host), *flags, "--readable-root", host.elsewhere
    )
    control.enter(host, "web", sh(f"echo kept > ~/kept; ln -s {host.elsewhere} ~/link")).ok()
    host.tideyard("snapshot", "web", "saved").ok()
    stored = [path for path in (data_of(host) / "images").rglob("*") if not path.is_symlink()]
    contents = b"".join(path.read_bytes() for path in stored if path.is_file())
    assert [it for it in (b"kept\n", b"canary-", b"Tess Tester") if it in contents] == [b"kept\n"]
    assert {"README", ".tideyard", "hosts"}.isdisjoint(path.name for path in stored)


@pytest.mark.only_as("user")
def test_python_packages_are_kept_however_they_were_installed(host, lab):
    index = Index(lab).add(wheel("sand"), wheel("moss"))
    host.env["PIP_INDEX_URL"] = index.url
    file = host.write(host.elsewhere / wheel("mine")[0], wheel("mine")[1])
    server = host.mcp("--allow-install", "--readable-root", host.elsewhere)
    source = Launched(server, pip_packages=["sand"])
    source.call("run_code", code="import moss", packages=["moss"])
    source.output(f"pip install --quiet --no-index {file}")
    index.requests.clear()
    copy = Launched(server, from_snapshot=take(source))
    second = Launched(server, from_snapshot=take(copy))
    assert second.output("sand; moss; mine").split()[::2] == ["sand", "moss", "mine"]
    assert index.requests == []


@with_ids("one")
def test_a_new_snapshot_of_the_same_name_brings_its_home(host, ids):
    control.detach(host, ["sleep", "99"], small_image(host))
    for version in ("1", "2"):
        control.enter(host, "web", sh(f"echo {version} > ~/version")).ok()
        host.tideyard("snapshot", "web", "saved").ok()
        assert host.inside(sh("cat ~/version"), "--image=saved").ok() == version


def test_the_workspace_keeps_its_path_unless_another_is_named(host):
    server = host.mcp()
    source = Launched(server, workdir="/app")
    source.output("echo work > work")
    snapshot = take(source)
    assert Launched(server, from_snapshot=snapshot).output("cat /app/work") == "work"
    assert Launched(server, from_snapshot=snapshot, workdir="/b").output("cat /b/work") == "work"


def test_a_caller_cannot_take_an_operators_name_or_pass_for_a_registry(host):
    server = host.mcp()
    sandbox = Launched(server)
    host.tideyard("snapshot", sandbox.id, "operators").ok()
    assert sandbox.error("snapshot_sandbox", name="operators").code == "already_exists"
    for name in ("docker.io/library/debian", "../up", "oci:/etc"):
        assert sandbox.error("snapshot_sandbox", name=name).code == "invalid_argument"
    assert [take(sandbox, name="ubuntu") for _ in range(2)] == ["ubuntu"] * 2
    assert "a client has taken" in host.inside(["true"], "--image=ubuntu").err
    assert host.inside(["true"], "--image=localhost/ubuntu").err == ""
    assert server.error("launch_sandbox", from_snapshot="missing").code == "not_found"


@pytest.mark.only_on("user", "e2b")
def test_where_there_are_none_that_is_said(host):
    flags = ["--isolation=landlock"] if host.backend.is_plain else []
    refusal = Launched(host.mcp(*flags)).error("snapshot_sandbox")
    assert refusal.code == "unsupported"
    assert f"the {host.backend.name} back end has no snapshots" in refusal.message
