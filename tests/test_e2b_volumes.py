"""E2B's volumes and their files, through the official SDKs."""

import asyncio
import inspect
import io
import tarfile
from pathlib import Path

import pytest
from e2b import (
    AsyncVolume,
    AuthenticationException,
    Sandbox,
    SandboxException,
    Volume,
    VolumeException,
    VolumeNotFoundException,
    VolumePathNotFoundException,
)

from harness.e2b import E2bServer, out, run_javascript
from harness.observe import snapshot, wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")
LARGE = bytes(range(256)) * 5000


@pytest.fixture
def volume(api):
    return Volume.create("notes")


def stored_volumes(host):
    return {it.name for it in host.home.glob(".local/share/tideyard/volumes/*")}


async def done(result):
    """Lets one test drive the synchronous client and the asynchronous one."""
    return await result if inspect.isawaitable(result) else result


async def fails(kind, words, call, *arguments, **options):
    with pytest.raises(kind, match=words):
        await done(call(*arguments, **options))


async def manage(kind):
    made = await done(kind.create("my_notes-1"))
    id = made.volume_id
    info, again = await done(kind.get_info(id)), await done(kind.connect(id))
    assert (info.name, info.token, again.token) == ("my_notes-1", made.token, made.token)
    assert [(it.volume_id, it.name) for it in await done(kind.list())] == [(id, "my_notes-1")]
    await fails(VolumeException, "409", kind.create, "my_notes-1")
    for name in "", "../x", "a b", "x" * 256:
        await fails(VolumeException, "400", kind.create, name)
    assert (await done(kind.destroy(id)), await done(kind.destroy(id))) == (True, False)
    await fails(VolumeNotFoundException, id, kind.get_info, id)
    await fails(VolumeNotFoundException, id, kind.connect, id)
    assert await done(kind.list()) == []
    assert (await done(kind.create("my_notes-1"))).volume_id != id


async def read_and_write(kind):
    volume = await done(kind.create("notes"))
    entry = await done(volume.write_file("é &?.txt", "é"))
    assert (entry.name, entry.path, entry.type.value) == ("é &?.txt", "/é &?.txt", "file")
    assert (entry.size, await done(volume.get_info("/é &?.txt"))) == (2, entry)
    await fails(VolumeException, "409.*force", volume.write_file, "/é &?.txt", "other")
    assert await done(volume.read_file("/é &?.txt")) == "é"
    await done(volume.write_file("/é &?.txt", "", force=True))
    assert await done(volume.read_file("/é &?.txt", format="bytes")) == b""
    await fails(VolumePathNotFoundException, "/a/b", volume.write_file, "/a/b/large", LARGE)
    await done(volume.write_file("/a/b/large", io.BytesIO(LARGE), force=True))
    stream = await done(volume.read_file("/a/b/large", format="stream"))
    pieces = [it async for it in stream] if kind is AsyncVolume else list(stream)
    assert b"".join(pieces) == LARGE
    await fails(VolumeException, "400.*directory", volume.read_file, "/a")
    await fails(VolumeException, "400.*directory", volume.write_file, "/a", "x", force=True)
    for call in volume.read_file, volume.get_info, volume.list, volume.remove:
        await fails(VolumePathNotFoundException, "/missing", call, "/missing")


async def directories_and_metadata(kind):
    volume = await done(kind.create("notes"))

    async def paths(path, **options):
        return [it.path for it in await done(volume.list(path, **options))]

    def access(entry):
        return entry.uid, entry.gid, entry.mode

    await fails(VolumePathNotFoundException, "/a/b", volume.make_dir, "/a/b")
    made = await done(volume.make_dir("/a/b", uid=1001, gid=1002, mode=0o750, force=True))
    assert (made.type.value, access(made)) == ("directory", (1001, 1002, 0o750))
    await fails(VolumeException, "409", volume.make_dir, "/a/b")
    assert access(await done(volume.make_dir("/a/b", force=True))) == access(made)
    await done(volume.write_file("/a/b/c", "c", uid=5, gid=6, mode=0o400))
    assert access(await done(volume.update_metadata("/a/b/c", gid=7))) == (5, 7, 0o400)
    assert access(await done(volume.update_metadata("/a/b/c", mode=0o755))) == (5, 7, 0o755)
    await fails(VolumeException, "set-id", volume.update_metadata, "/a/b/c", mode=0o4755)
    await fails(VolumeException, "set-id", volume.write_file, "/d", "d", mode=0o2755)
    await fails(VolumePathNotFoundException, "/d", volume.update_metadata, "/d", mode=0o600)
    assert (await paths("/"), await paths("a", depth=2)) == (["/a"], ["/a/b", "/a/b/c"])
    await fails(VolumeException, "depth", volume.list, "/", depth=11)
    await fails(VolumeException, "400", volume.list, "/a/b/c")
    assert [await done(volume.exists(it)) for it in ("/a/b/c", "/a/b/c/d")] == [True, False]
    await fails(VolumeException, "root", volume.remove, "/a/..")
    await done(volume.remove("/a"))
    assert await paths("/") == []


@pytest.mark.parametrize("kind", [Volume, AsyncVolume])
@pytest.mark.parametrize("scenario", [manage, read_and_write, directories_and_metadata])
def test_python(api, scenario, kind):
    asyncio.run(scenario(kind))


def test_javascript(api):
    assert run_javascript(api, "e2b_storage") == 3


@pytest.mark.as_root_too
def test_sandboxes_and_callers_see_each_others_files(host, api, volume):
    volume.write_file("/in/note", "one\n", mode=0o600, uid=1234, force=True)
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "notes", "path": "/data"}]
    assert out(sandbox, "echo two >> /data/in/note; stat -c %U /data/in/note") == "user"
    api = api.restart()
    assert volume.read_file("/in/note") == "one\ntwo\n"

    # A new volume of that name is another, and the sandbox has the old one to its end.
    assert Volume.destroy(volume.volume_id)
    new = Volume.create("notes")
    api.restart()
    assert out(sandbox.connect(), "cat /data/in/note") == "one\ntwo"
    assert out(Sandbox.create(volume_mounts={"/data": "notes"}), "ls /data") == ""
    sandbox.kill()
    wait_until(lambda: stored_volumes(host) == {new.volume_id}, "the old files to go")


def test_only_its_own_token_opens_a_volume(api, volume):
    other = Volume.create("other")
    for token in other.token, api.token, "x":
        with pytest.raises(AuthenticationException):
            volume.list("/", token=token)
    status, reply = api.api("GET", f"/volumecontent/{volume.volume_id}/dir?path=/")
    assert (status, reply["code"]) == (401, "unauthorized")
    assert api.api("GET", "/volumes", headers={"X-API-Key": volume.token})[0] == 401
    assert volume.list("/") == []


@pytest.mark.as_root_too
def test_no_link_leads_out_of_a_volume(host, volume, canary):
    sandbox, before = Sandbox.create(volume_mounts={"/data": volume}), snapshot(host.elsewhere)
    out(
        sandbox,
        f"""cd /data; mkdir real; echo inside > real/note; mkfifo pipe
        ln -s {host.elsewhere} absolute; ln -s {"../" * 20}{host.elsewhere} relative
        ln -s /proc/self/root{host.elsewhere} magic; ln -s {canary.path} file; ln -s loop loop
        ln -s /real rooted; ln -s ../real/note real/near; ln -s {host.elsewhere} real/out""",
    )
    for way in "absolute", "relative", "magic", "real/out", f"{'../' * 20}{host.elsewhere}":
        path = f"/{way}/secret.txt"
        for call in volume.read_file, volume.get_info, volume.remove:
            with pytest.raises(VolumePathNotFoundException):
                call(path)
        with pytest.raises(VolumePathNotFoundException):
            volume.list(f"/{way}")
        with pytest.raises(VolumePathNotFoundException):
            volume.update_metadata(path, mode=0o600)
        with pytest.raises(VolumePathNotFoundException):
            volume.write_file(f"/{way}/new", "x")
    with pytest.raises(VolumePathNotFoundException):
        volume.make_dir("/absolute/new/deep", force=True)
    with pytest.raises(VolumePathNotFoundException):
        volume.read_file("/file")
    for path, words in ("/pipe", "regular file"), ("/loop", "symbolic links"):
        with pytest.raises(VolumeException, match=words):
            volume.read_file(path)

    assert volume.read_file("/rooted/note") == volume.read_file("/real/near") == "inside\n"
    found = {it.path: (it.type.value, it.target) for it in volume.list("/", depth=5)}
    assert (found["/rooted"], found["/pipe"]) == (("symlink", "/real"), ("unknown", None))
    assert not [it for it in found if it.endswith("secret.txt")]
    assert volume.write_file("/file", "replaced", force=True).type.value == "file"
    volume.remove("/absolute")
    volume.remove("/real")
    assert (snapshot(host.elsewhere), canary.intact) == (before, True)


def test_removal_takes_a_tree_that_is_deep_and_read_only(host, volume):
    step = "os.mkdir('d' * 40); os.chmod('.', 0o500); os.chdir('d' * 40)"
    dig = f"import os\nfor _ in range(150): {step}"
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    out(sandbox, f'mkdir /data/top; cd /data/top; python3 -c "{dig}"')
    volume.remove("/top")
    assert volume.list("/") == []
    assert not list(host.home.glob(".local/share/tideyard/volumes/*/staging-*/*"))


def test_an_upload_that_is_cut_or_too_large_changes_nothing(host):
    api = E2bServer(host, "--disk=1m")
    volume = Volume.create("notes")
    volume.write_file("/note", "old")
    with pytest.raises(VolumeException, match="--disk"):
        volume.write_file("/note", LARGE, force=True)

    def staged():
        return list(host.home.glob(".local/share/tideyard/volumes/*/staging-*/*"))

    wait_until(lambda: not staged(), "the refused upload to go")
    headers = {"Authorization": f"Bearer {volume.token}", "Content-Length": "100"}
    path = f"/volumecontent/{volume.volume_id}/file?path=/note&force=true"
    connection = api.send("PUT", path, "half", headers)
    wait_until(staged, "the upload to begin")
    connection.close()
    wait_until(lambda: not staged(), "the cut upload to go")
    assert volume.read_file("/note") == "old"


def test_a_released_volume_opens_only_where_the_operator_names_it(host):
    archive = Path(__file__).with_name("released") / "format-1.tar.gz"
    with tarfile.open(archive) as tar:
        assert "home/.local/share/tideyard/volumes/models/files/mark" in tar.getnames()
    host.outside(["tar", "-xzp", "-C", host.root, "home/.local"], input=archive.read_bytes()).ok()
    api = E2bServer(host)
    with pytest.raises(VolumeNotFoundException):
        Volume.connect("models")
    with pytest.raises(SandboxException, match="--volume"):
        Sandbox.create(volume_mounts={"/v": "models"})
    namesake = Volume.create("models")
    assert namesake.list("/") == []
    api.process.kill()
    api.wait()
    result = host.tideyard("serve", "--listen=0", "--volume=models")
    assert (result.code, "a caller has made a volume of that name" in result.err) == (2, True)
    api = api.restart()
    Volume.destroy(namesake.volume_id)

    api.restart("--volume=models")
    volume = Volume.connect("models")
    assert volume.read_file("/mark") == "kept\n"
    volume.write_file("/new", "added")
    assert out(Sandbox.create(volume_mounts={"/v": volume}), "cat /v/*") == "kept\nadded"
    with pytest.raises(VolumeException, match="operator's"):
        Volume.destroy("models")
