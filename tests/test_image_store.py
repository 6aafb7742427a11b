"""Images from files, hostile layers, and what keeps and removes the stored ones."""

import gzip
import json
import os
import stat
import tarfile
from pathlib import Path

import pytest

from harness import images, oci
from harness.accounts import every_id_map, sh, small_image, with_ids
from harness.observe import Sleeper, snapshot
from harness.oci import Image, entry, hard_link, layer, layers_of, store_of, stored, symlink
from harness.scarcity import MIB, SmallDisk

RELEASED = Path(__file__).with_name("released") / "images-1.tgz"


def pull(host, *entries, **options):
    image = Image(layer(*entries), **options)
    return host.tideyard("pull", oci.write_layout(host, host.root / "oci", only=image))


def assert_nothing_stored(host):
    assert (stored(host), layers_of(host), list(store_of(host).glob("staging/*"))) == ({}, [], [])


@pytest.mark.needs("busybox", "zstd")
def test_every_kind_of_file_gives_the_same_image(host):
    image = Image(images.archive(images.only("echo")), compress=oci.zstd)
    packed = oci.tar_of(oci.layout(one=image))
    files = {"plain": packed, "a b.tgz": gzip.compress(packed), "x.zst": oci.zstd(packed)}
    references = [f"oci-archive:{host.write(name, data).name}" for name, data in files.items()]
    references.append(oci.write_layout(host, "two", one=image, other=Image(layer())) + ":one")
    for reference in references:
        assert host.inside(["echo", "hello"], "--image", reference).ok() == "hello"
    assert (list(stored(host).values()), len(layers_of(host))) == ([image.id] * 4, 1)
    assert "several images, [one, other]; add :NAME" in host.tideyard("pull", "oci:two").err
    assert "no such image, only [one, other]" in host.tideyard("pull", "oci:two:third").err


def test_an_archive_is_read_again_only_when_it_has_changed(host):
    for text in ("first", "second"):
        files = images.only("cat") | {"note": text.encode()}
        reference = images.save(host.root / "a.tar", images.archive(files), name="a:1")
        results = [host.inside(["cat", "/note"], "--image", reference) for _ in range(2)]
        assert [(it.ok(), "reading" in it.err) for it in results] == [(text, True), (text, False)]


def test_only_a_pull_gives_an_image_the_name_that_its_archive_claims(host):
    reference = images.save(
        host.path("a.tar"), images.archive(images.only("true")), name="debian:12"
    )
    host.inside(["true"], "--image", reference).ok()
    assert list(stored(host)) == [reference]
    image = host.tideyard("pull", reference).ok()
    assert stored(host) == {reference: image, "docker.io/library/debian:12": image}
    host.inside(["true"], "--image=debian:12").ok()


def test_a_link_in_the_workspace_brings_in_no_other_archive(host):
    private = images.save(host.elsewhere / "a.tar", images.archive(images.only("true")), name="a:1")
    host.symlink("a.tar", host.elsewhere / "a.tar")
    refused = host.tideyard("run", "--image=docker-archive:a.tar", "--", "true")
    assert "a link that a sandbox could have made" in refused.err
    host.inside(["true"], "--image", private).ok()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "index.json"), (b"text" * 200, "no tar file"), (b"\xfd7zXZ\0", "xz"), (None, "No such")],
    ids=["empty", "text", "xz", "missing"],
)
def test_a_file_that_is_no_image_is_refused(host, content, cause):
    if content is not None:
        host.write("a.tar", content)
    result = host.tideyard("pull", "docker-archive:a.tar")
    assert (result.failed, cause in result.err) == (True, True), result.err


@pytest.mark.parametrize("flag", ["--image=oci:dir", "--allow-registry=docker.io"])
def test_an_engine_refuses_what_is_for_the_store(host, flag):
    refusal = host.tideyard("run", "--backend=docker", flag, "--", "true").err
    assert ("cannot honour" in refusal, flag.split("=")[0] in refusal) == (True, True)


def test_another_architecture_is_refused(host):
    result = pull(host, architecture=images.OTHER_ARCHITECTURE)
    assert f"for the architecture linux/{images.OTHER_ARCHITECTURE}" in result.err


class TestHostileLayers:
    @pytest.mark.parametrize(
        ("entries", "cause"),
        [
            ([entry("../../../x")], "`..`"),
            ([entry("a/../../x")], "`..`"),
            ([hard_link("a", "../../FORMAT")], "`..`"),
            ([hard_link("a", "/etc/passwd")], "not in its layer"),
            ([symlink("e", "/etc"), hard_link("a", "e/passwd")], "not in its layer"),
            ([symlink("a", "a"), entry("a/x")], "Too many levels"),
            ([entry("a"), entry("a/x")], "Not a directory"),
            ([entry("a/.wh...")], "whiteout of no name"),
            ([entry("a/" * 2100 + "x")], "4,095 bytes"),
            ([entry("a", pax_headers={"comment": "x" * 300_000})], "256 KiB"),
            ([entry("a", pax_headers={"GNU.sparse.major": "1"})], "sparse"),
            ([entry("a", size=1 << 40)], "100 times its size"),
            ([entry("a", size=1 << 20)], "cut short"),
            ([entry("a", uid=1 << 40)], "out of range"),
            ([b"junk" * 128], "layer"),
        ],
        ids=lambda it: it if isinstance(it, str) else "",
    )
    def test_it_is_refused_and_leaves_nothing(self, host, entries, cause):
        result = pull(host, entry("first", b"fine"), *entries)
        assert (result.failed, cause in result.err) == (True, True), result.err
        assert_nothing_stored(host)

    @every_id_map
    def test_links_lead_nowhere_but_into_the_layer(self, host, ids, canary):
        before, name = snapshot(host.elsewhere), canary.path.name
        entries = [
            symlink("absolute", host.elsewhere),
            symlink("up", "../" * 40 + str(host.elsewhere)),
        ]
        entries += [entry(f"{link}/{name}", b"changed") for link in ("absolute", "up")]
        entries += [entry("absolute/.wh.gone"), symlink("file", canary.path), entry("file", b"new")]
        # The owner and the mode of a directory are set last, when a link has taken its place.
        entries += [entry("late", type=tarfile.DIRTYPE, mode=0o777), entry(f"late/{name}", uid=7)]
        pull(host, *entries, symlink("late", host.elsewhere), entry(str(canary.path), b"last")).ok()
        assert (snapshot(host.elsewhere), canary.path.stat().st_uid) == (before, host.user.uid)
        (files,) = layers_of(host)
        assert (files / canary.path.relative_to("/")).read_bytes() == b"last"

    @pytest.mark.as_root_too
    def test_devices_and_attributes_are_dropped(self, host):
        orders = ("user.overlay.opaque", "user.overlay.redirect", "trusted.overlay.opaque")
        attributes = {f"SCHILY.xattr.{name}": "y" for name in (*orders, "security.capability")}
        pull(
            host,
            entry("disk", type=tarfile.BLKTYPE, devmajor=8),
            entry("whiteout", type=tarfile.CHRTYPE),
            entry("etc", type=tarfile.DIRTYPE, pax_headers=attributes),
            entry("set-id", mode=0o4755),
        ).ok()
        (files,) = layers_of(host)
        assert (sorted(os.listdir(files)), os.listxattr(files / "etc")) == (["etc", "set-id"], [])
        assert (files / "set-id").stat().st_uid != 0
        assert stat.S_IMODE(store_of(host).stat().st_mode) == 0o700

    def test_a_bomb_is_refused_within_the_allowance(self, host):
        """Each file is small, and each way through the links takes thousands of steps."""
        detour = "/".join(["a", ".."] * 800)
        links = [symlink(f"l{it}", f"{detour}/l{it + 1}") for it in range(39)]
        files = [entry(f"l0/{it}/x") for it in range(100)]
        image = oci.write_layout(host, host.root / "oci", only=Image(layer(*links, *files)))
        result = host.outside(["prlimit", f"--data={200 * MIB}", host.binary, "pull", image])
        assert "1 GiB plus 100 times its size" in result.err
        assert_nothing_stored(host)

    def test_a_layer_cannot_pass_for_another(self, host):
        real = layer(entry("bin/sh", b"real"))
        result = pull(host, entry("bin/sh", b"fake"), diff_ids=[oci.digest(real)])
        assert "do not match its digest" in result.err
        assert_nothing_stored(host)

    def test_too_many_layers_are_refused_before_any_is_read(self, host):
        image = Image(*[layer()] * 128)
        assert (
            "limit of 127 layers" in host.tideyard("pull", oci.write_layout(host, "a", a=image)).err
        )

    def test_the_reserve_of_the_disk_stays_free(self, host):
        disk = SmallDisk(host, Path(host.env["XDG_DATA_HOME"]), mebibytes=16)
        result = pull(host, entry("large", b"x" * 16 * MIB), compress=bytes)
        assert "down to the host's reserve" in result.err
        assert disk.free() > 15 * MIB
        pull(host, entry("small", b"x" * MIB), compress=bytes).ok()


@with_ids("one")
def test_layers_that_overlayfs_would_refuse_or_misread_still_work(host, ids):
    first, gone = layer(entry("a", b"first")), layer(entry("gone"))
    fresh = entry(".wh..wh..opq") + images.archive(images.busybox())
    layers = gone, fresh, first, layer(entry("a", b"2")), first
    image = oci.write_layout(host, host.root / "oci", only=Image(*layers, compress=bytes))
    assert host.inside(sh("test ! -e /gone; cat /a"), "--image", image).ok() == "first"


class TestRemoval:
    @every_id_map
    def test_clean_keeps_what_runs_and_frees_the_rest(self, host, ids):
        running, idle = small_image(host), small_image(host, images.archive({"own": b""}))
        host.inside(["true"], idle).ok()
        sleeper = Sleeper()
        process = host.spawn(host.run_argv(sh(f"{sleeper}; :"), running))
        sleeper.wait_started()
        host.tideyard("clean").ok()
        host.tideyard("clean", "--images", "--older-than=1h").ok()
        assert (len(stored(host)), len(layers_of(host))) == (2, 3)
        assert "it is in use" in host.tideyard("clean", "--images").ok()
        assert (list(stored(host)), len(layers_of(host))) == ([running.split("=")[1]], 2)
        process.terminate()
        process.wait()
        host.tideyard("clean", "--images").ok()
        assert_nothing_stored(host)

    def test_an_image_goes_with_its_last_name(self, host):
        reference = images.save(host.path("a.tar"), layer(entry("a")), name="a:1")
        host.tideyard("pull", reference).ok()
        host.tideyard("images", "--remove=docker-archive:a.tar").ok()
        assert (list(stored(host)), len(layers_of(host))) == (["docker.io/library/a:1"], 1)
        host.tideyard("images", "--remove=a:1").ok()
        assert_nothing_stored(host)
        assert "no stored image is named a:1" in host.tideyard("images", "--remove=a:1").err

    def test_the_id_that_the_table_shows_names_the_image(self, host):
        pull(host, images.archive(images.only("true"))).ok()
        short = host.tideyard("images").ok().splitlines()[1].split()[1]
        assert host.inside(["true"], "--image", short).err == ""
        host.tideyard("images", "--remove", short).ok()
        assert_nothing_stored(host)

    def test_a_store_of_a_newer_format_is_left_alone(self, host):
        pull(host, entry("a")).ok()
        (store_of(host) / "FORMAT").write_text("2\n")
        before = snapshot(store_of(host))
        for command in (
            ["images"],
            ["clean", "--images"],
            ["pull", "oci:" + str(host.root / "oci")],
        ):
            assert "upgrade Tideyard" in host.tideyard(*command).err
        assert snapshot(store_of(host)) == before


@with_ids("one")
def test_the_store_of_a_release_still_opens(host, ids):
    """The archive is never rewritten. Its image has a layer that deletes files."""
    data = host.mkdir(Path(host.env["XDG_DATA_HOME"]))
    if os.environ.get("WRITE_RELEASED") == RELEASED.stem:
        lower = layer(entry("kept", b"kept\n"), entry("deleted"), entry("emptied/old"))
        upper = layer(entry(".wh.deleted"), entry("emptied/.wh..wh..opq"), entry("emptied/new"))
        pulled = images.save(host.root / "a.tar", lower, upper, name="pulled:1", Env=["A=b"])
        host.tideyard("pull", pulled).ok()
        host.tideyard("images", "--remove", pulled).ok()
        pack = ["tar", "-cz", "--xattrs", "--owner=0", "--group=0", "-C", data, "tideyard"]
        RELEASED.write_bytes(host.outside(pack).stdout)
        host.outside(["rm", "-r", data / "tideyard"]).ok()
    host.outside(["tar", "-xzp", "--xattrs", "-C", data], input=RELEASED.read_bytes()).ok()
    (listed,) = json.loads(host.tideyard("images", "--json").ok())
    assert (listed["name"], listed["size_bytes"] > 0) == ("docker.io/library/pulled:1", True)
    host.write("busybox", images.busybox()["bin/busybox"], mode=0o755)
    script = "echo $A; ./busybox cat /kept; ./busybox ls /emptied; test ! -e /deleted"
    result = host.inside(["./busybox", *sh(script)], "--image=pulled:1")
    assert result.ok().split() == ["b", "kept", "new"]
