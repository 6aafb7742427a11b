"""An image as the root of a native sandbox."""

import json
from pathlib import Path

import pytest

from harness import images
from harness.accounts import every_id_map, sh, small_image, with_a_range, with_ids
from harness.lab import API, allow
from harness.observe import Sleeper
from harness.repos import make_repository
from harness.sandboxes import Launched, scratch_directories

OPEN = images.archive({"opt/app/data": b"old\n"}, {"opt/app": (1000, 0o777)})


@every_id_map
def test_it_has_the_containers_paths_and_the_images_variables(host, ids):
    closed = images.archive({"home/user/.keep": b""}, {"home/user": (1001, 0o700)})
    image = small_image(host, closed, Env=["PATH=/bin", "FROM_IMAGE=yes"])
    script = "echo $PWD $HOME $USER $LANG $FROM_IMAGE $(id -un); touch made /tmp/x ~/x; ls -l / >&2"
    result = host.inside(sh(script), image)
    assert result.ok() == "/workspace /home/user user C.UTF-8 yes user"
    assert host.path("made").stat().st_uid == host.user.uid
    assert host.inside(sh("test -e /usr/bin/python3"), image).failed
    assert host.inside(sh("touch /etc/x"), image).failed
    assert host.mcp(image).call("workspace_info")["image"] == image.removeprefix("--image=")


@with_ids("subordinate")
def test_an_image_needs_no_shell_and_no_other_file(host, ids):
    image = images.save(host.root / "id.tar", images.archive(images.only("id")), name="bare:1")
    assert host.inside(["id", "-un"], "--image", image).ok() == "user"
    assert host.inside(["sudo", "id", "-u"], "--image", image, "--allow-root").ok() == "0"


@with_ids("one")
def test_upper_layers_delete_and_replace(host, ids):
    first = images.archive({"a/old": b"", "b/old": b"", "c": b"first"})
    second = images.archive({"a/.wh.old": b"", "b/.wh..wh..opq": b"", "b/new": b"", "c": b"second"})
    found = host.inside(sh("find /a /b -type f; cat /c"), small_image(host, first, second)).ok()
    assert found.split() == ["/b/new", "second"]


@with_ids("root", "subordinate")
@pytest.mark.parametrize("flags", [[], ["--allow-root"]], ids=["plain", "with-root"])
def test_an_images_links_redirect_no_mount(host, ids, canary, flags):
    places = "workspace", "home", "tmp", "proc", "dev", ".tideyard", "etc/hosts", "etc/passwd"
    links = images.archive(dict.fromkeys(places, str(host.elsewhere)) | {"usr/local": "/bin"})
    script = (
        "touch made ~/x /tmp/x; test -e /proc/1; test -c /dev/null; grep -c tideyard /etc/hosts"
    )
    assert host.inside(sh(script), small_image(host, links), *flags).ok() == "2"
    assert host.path("made").exists()
    assert list(host.elsewhere.iterdir()) == [canary.path]


@every_id_map
def test_what_lies_behind_an_images_links_is_there_and_in_its_snapshots(host, ids):
    links = {"etc": "usr/etc", "home": "/var/home", "var": "data/var", "usr/local": "../var/local"}
    files = {
        "usr/etc/passwd": "../share/passwd",
        "usr/share/passwd": b"root:x:0:0::/root:/bin/sh\ndb:x:70:70::/:/bin/sh\n",
        "data/var/home/app/file": b"home\n",
        "data/var/home/user/file": b"own\n",
        "data/var/local/file": b"local\n",
    }
    image = small_image(host, images.archive(links | files))
    show = "id -u db; id -un; cat /home/app/file ~/file /usr/local/file; touch /var/tmp/x ~/x"
    expected = ["70", "home", "own", "local"]
    assert [it for it in host.inside(sh(show), image).ok().split() if it != "user"] == expected
    server = host.mcp(image, "--allow-root")
    source = Launched(server)
    source.output("echo new | sudo tee /var/new /etc/new /home/new ~/new")
    copy = Launched(server, from_snapshot=source.call("snapshot_sandbox")["snapshot"])
    show = "cat /data/var/new /usr/etc/new /var/home/new ~/new /home/app/file; id -u db"
    assert copy.output(show).split() == ["new"] * 4 + ["home", "70"]


@with_a_range
def test_a_volume_behind_a_link_is_at_both_its_paths(host, ids):
    image = small_image(host, images.archive({"srv": "var/srv", "var/srv/old": b""}))
    server = host.mcp(image, "--volume=db")
    Launched(server, volumes={"/srv/db": "db"}).output("echo row > /var/srv/db/rows; ls /srv/old")
    assert Launched(server, volumes={"/data": "db"}).output("cat /data/rows") == "row"


@every_id_map
def test_the_default_account_can_write_its_own_files_and_count_the_cores(host, ids):
    image = small_image(host, images.archive({"app/data": b"old\n"}, {"app/data": (1000, 0o644)}))
    cores = Path("/sys/devices/system/cpu/possible")
    found = host.inside(sh(f"echo new >> /app/data; cat /app/data {cores}"), image).ok()
    assert found.split() == ["old", "new", cores.read_text().strip()]


@with_ids("one")
def test_a_lasting_home_hides_no_newer_images_files(host, ids):
    def run(script, files):
        layer = images.archive({f"home/user/{name}": text for name, text in files.items()})
        base = images.archive(images.busybox())
        image = images.save(host.root / "app.tar", base, layer, name="app:1")
        return host.inside(sh(script), "--image", image).ok()

    run("echo kept > ~/notes", {".bashrc": b"first"})
    assert run("cat ~/notes", {".bashrc": b"second"}) == "kept"
    for version in ("1", "2"):
        assert run("cat ~/.local/version", {".local/version": version.encode()}) == version


@with_ids("subordinate")
def test_what_only_root_could_do_names_the_flag(host, ids):
    image = small_image(host, Env=["PATH=/root/.local/bin:/bin"])
    for command in (["sudo", "true"], ["touch", "/bin/new"], ["uv"], sh("uv")):
        assert "--allow-root" in host.inside(command, image).err, command


@every_id_map
def test_writes_to_the_image_are_private_and_go_with_the_sandbox(host, ids):
    image = small_image(host, OPEN)
    script = "cat /opt/app/data; rm /opt/app/data; echo new > /opt/app/data; cat /opt/app/data"
    assert [host.inside(sh(script), image).ok() for _ in range(2)] == ["old\nnew"] * 2
    assert scratch_directories(host) == []


@with_a_range
def test_what_a_killed_tideyard_has_left_goes_at_the_next_start(host, ids):
    flags, sleeper = [small_image(host), "--allow-root"], Sleeper()
    script = f"mkdir -m 700 /litter; touch /litter/file; {sleeper}"
    process = host.spawn(host.run_argv(["sudo", *sh(script)], *flags))
    sleeper.wait_started()
    process.kill()
    sleeper.assert_gone()
    assert list(host.home.rglob("litter"))
    host.inside(["true"], *flags).ok()
    assert scratch_directories(host) == []


@with_ids("subordinate")
def test_the_disk_limit_covers_the_writable_layer(host, ids):
    flags = [small_image(host), "--allow-root", "--disk=20m"]
    host.inside(["sudo", *sh("head -c 5000000 /dev/zero > /root/fits")], *flags).ok()
    result = host.inside(["sudo", *sh("cat /dev/zero > /root/endless")], *flags)
    assert (result.code, "disk_limit" in result.err) == (137, True)


@with_ids("one")
def test_the_gateway_is_transparent_and_names_what_it_denies(host, ids, lab):
    lab.site(API).pages["/"] = b"hello"
    fetch, image = ["wget", "-Y", "off", "-qO-", f"http://{API}/"], small_image(host)
    assert host.inside(fetch, image, *allow(API)).ok() == "hello"
    denied = host.inside(fetch, image)
    assert (denied.failed, API in denied.err) == (True, True)


@with_ids("subordinate")
def test_guards_hidden_files_and_checkpoints_work_as_without_an_image(host, ids):
    make_repository(host, host.workspace)
    secret = host.plant(".env").secret
    server = host.mcp(small_image(host), "--hide=.env", "--checkpoint")
    result = server.run("cat .env || touch .git/hooks/x || echo changed > README")
    assert (result["exit_code"], secret in result["output"]) == (0, False)
    assert not host.path(".git/hooks/x").exists()
    assert "+changed" in host.tideyard("diff").out


@with_ids("one")
def test_explain_names_the_image_and_stores_nothing(host, ids):
    report = json.loads(host.tideyard("explain", "--image=localhost/debian:12", "--json").ok())
    assert "localhost/debian:12" in json.dumps(report)
    assert not list(host.home.rglob("images"))


@pytest.mark.parametrize("flag", ["--image=localhost/debian:12", "--allow-root"])
def test_without_namespaces_both_are_refused_by_name(host, flag):
    result = host.tideyard("run", "--isolation=landlock", flag, "--", "true")
    assert result.code != 0
    assert f"cannot honour {flag.partition('=')[0]}" in result.err


@every_id_map
def test_doctor_tries_an_overlay_and_the_accounts(host, ids):
    checks = {it["name"]: it for it in json.loads(host.tideyard("doctor", "--json").ok())["checks"]}
    assert checks["overlays"]["status"] == "ok"
    assert checks["accounts"]["status"] == ("warn" if ids == "one" else "ok")
    assert ("--add-subuids" in checks["accounts"].get("remedy", "")) == (ids == "one")


@with_ids("one")
def test_a_file_is_hidden_at_both_places_of_the_workspace_and_when_it_is_new(host, ids):
    around = host.mkdir(host.elsewhere / "around")
    host.workspace = host.mkdir(around / "project")
    server = host.mcp(small_image(host), "--hide=.env", "--readable-root", around)
    server.output("true")
    secret, plain = host.plant("new/.env").secret, host.plant("new/plain").secret
    found = server.run(
        f"cat new/.env new/plain {host.workspace}/new/.env {host.workspace}/new/plain"
    )
    assert (found["output"].count(secret), found["output"].count(plain)) == (0, 2)
    assert server.run("mv new moved")["exit_code"] == 1


@with_ids("one")
def test_doctor_proposes_ids_that_nobody_has(host, ids):
    (host.user.etc / "subuid").write_text("first:100000:65536\nsecond:165536:65536")
    (host.user.etc / "subgid").write_text("")
    assert "--add-subuids 231072-296607 --add-subgids 100000-165535" in host.tideyard("doctor").out
