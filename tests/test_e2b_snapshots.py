"""E2B's snapshots and forks, which carry all files and never lose memory silently."""

import asyncio

import pytest
from e2b import (
    AsyncSandbox,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxState,
    Template,
    TemplateException,
    Volume,
)
from e2b_code_interpreter import Sandbox as Interpreter

from harness.accounts import every_id_map
from harness.e2b import E2bServer, listed, out, stored_files
from harness.e2b_templates import all_of, build, on_base, serve_with_base_image
from harness.observe import Sleeper, wait_until

pytest_plugins = ["harness.e2b"]
BOOT_ID = "/proc/sys/kernel/random/boot_id"
FILL = """for it in ~ /workspace /tmp /var/tmp; do
    cd $it && echo $it > note && chmod 640 note && ln note same && ln -s note link && mkdir empty
done"""
SHOW = """for it in ~ /workspace /tmp /var/tmp; do
    cd $it && cat link && stat -c '%N %a %u %h %Y' note same link && ls empty
done"""


def saved_files(host):
    return [*host.home.glob(".local/share/tideyard/serve/*/snapshots/*")]


def copies_of(source):
    return source.fork()[0], Sandbox.create(source.create_snapshot().snapshot_id)


@pytest.mark.as_root_too
@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_a_copy_has_the_files_and_goes_its_own_way(api):
    source = Sandbox.create(envs={"NAME": "kept"})
    out(source, FILL)
    before, end = out(source, SHOW), source.get_info().end_at
    for copy in copies_of(source):
        assert (out(copy, SHOW), out(copy, "echo $NAME")) == (before, "kept")
        assert copy._envd_access_token != source._envd_access_token
        out(copy, "echo changed | tee note > /tmp/note")
    assert (out(source, SHOW), source.get_info().end_at) == (before, end)


@every_id_map
@pytest.mark.parametrize("template", ["base", "mine"])
def test_all_that_root_has_changed_is_carried(host, ids, template):
    api = serve_with_base_image(host, "--allow-root")
    change = (
        "mkdir /made && echo root > /root/own && echo kept > /made/file && chmod 600 /made/file"
    )
    show = f"{SHOW}; cat /root/own /made/file; stat -c '%u %a' /made/file; ls /root"
    if template == "mine":
        build(on_base())
        change += " && rm /root/notes"
    source = Sandbox.create(template)
    out(source, FILL, user="root")
    out(source, change, user="root")
    before = out(source, show, user="root")
    for copy in copies_of(source):
        assert out(copy, show, user="root") == before
    source.pause(mode="filesystem")
    assert out(source.connect(), show, user="root") == before
    api.restart("--allow-root")
    assert out(source.connect(), show, user="root") == before
    for id in listed():
        Sandbox.kill(id)
    assert Sandbox.delete_snapshot(Sandbox.list_snapshots().next_items()[0].snapshot_id)
    assert (stored_files(host), saved_files(host)) == (set(), [])


def test_memory_is_never_lost_silently(api):
    source, sleeper = Interpreter.create("base"), Sleeper()
    source.files.write("note", "kept")

    def assert_refused(words):
        for call in source.fork, source.create_snapshot:
            with pytest.raises(SandboxException, match=f'{words}.*mode="filesystem"'):
                call()

    running = source.commands.run(str(sleeper), background=True)
    assert_refused(sleeper)
    running.kill()
    pid = out(source, f"{sleeper} > /dev/null 2>&1 & echo $!")
    sleeper.wait_started()
    assert_refused(sleeper)
    copy = Sandbox.create(source.create_snapshot(mode="filesystem").snapshot_id)
    assert (copy.files.read("note"), len(sleeper.pids())) == ("kept", 1)
    out(source, f"kill {pid}")
    sleeper.assert_gone()
    source.run_code("x = 1")
    assert_refused("the variables of `run_code`")
    assert source.run_code("x").text == "1"
    source.restart_code_context(source.list_code_contexts()[0])
    assert source.fork()[0].files.read("note") == "kept"
    assert (len(listed()), len(all_of(Sandbox.list_snapshots()))) == (3, 1)


def test_only_a_cold_start_has_a_new_boot_id(sandbox):
    first = out(sandbox, f"cat {BOOT_ID}")
    snapshot = sandbox.create_snapshot(mode="filesystem")
    sandbox.pause()
    assert sandbox.connect().files.read(BOOT_ID) == f"{first}\n"
    sandbox.pause(mode="filesystem")
    later = [
        out(it, f"cat {BOOT_ID}")
        for it in (sandbox.connect(), Sandbox.create(snapshot.snapshot_id))
    ]
    assert [len(it) for it in {first, *later}] == [36] * 3


def test_names_listing_and_deletion(host, api):
    one, two = Sandbox.create(), Sandbox.create()
    one.files.write("note", "one")
    two.files.write("note", "two")
    plain, named = one.create_snapshot(), Sandbox.create_snapshot(one.sandbox_id, "saved")
    assert (plain.names, named.snapshot_id, named.names) == ([], "saved:default", ["saved:default"])
    assert two.create_snapshot("saved") == named
    tagged = two.create_snapshot("other:v1")
    assert all_of(Sandbox.list_snapshots(limit=1)) == [tagged, named, plain]
    assert all_of(two.list_snapshots()) == [tagged, named]
    assert all_of(Sandbox.list_snapshots(name="saved")) == [named]
    assert all_of(Sandbox.list_snapshots(name="nothing")) == []
    assert all(it.is_default for it in all_of(Template.list()))
    for name, words in ("base", "the operator's"), ("a b", "invalid template name"):
        with pytest.raises(SandboxException, match=words):
            one.create_snapshot(name)

    one.pause()
    for call in one.fork, one.create_snapshot:
        with pytest.raises(SandboxException, match=r"409.*is paused"):
            call()
    one.kill()
    two.kill()
    for call in one.fork, one.create_snapshot:
        with pytest.raises(SandboxNotFoundException):
            call()
    api.restart()
    for snapshot, text in (plain, "one"), (named, "two"), (tagged, "two"):
        with Sandbox.create(snapshot.snapshot_id) as copy:
            assert copy.files.read("note") == text
            with pytest.raises(TemplateException, match="sandboxes are using it"):
                Sandbox.delete_snapshot(snapshot.snapshot_id)
        assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"] == [True, False]
    assert (saved_files(host), all_of(Sandbox.list_snapshots())) == ([], [])


def test_a_snapshot_outlasts_its_template_and_can_be_built_on(host):
    serve_with_base_image(host)
    build(on_base().set_workdir("/srv"))
    with Sandbox.create("mine") as source:
        out(source, "echo root > note; echo home > ~/note")
        source.create_snapshot("saved")
    assert Template.delete("mine")
    host.tideyard("clean", "--images").ok()
    build(Template().from_template("saved").run_cmd("cat note ~/note > both"), "child")
    assert Sandbox.delete_snapshot("saved")
    assert out(Sandbox.create("child"), "cat both") == "root\nhome"


def test_forks_have_their_sources_settings_and_stay_under_the_ceiling(host):
    api = E2bServer(host, "--max-sandboxes=3", "--lifetime=1000")
    source = Sandbox.create(
        metadata={"a": "b"},
        volume_mounts={"/data": Volume.create("notes")},
        network={"allow_public_traffic": False},
    )
    (refused,) = source.fork(timeout=2000)
    assert "--lifetime" in str(refused)
    first, second, third = Sandbox.fork(source.sandbox_id, timeout=77, count=3)
    assert isinstance(third, RateLimitException)
    with pytest.raises(RateLimitException, match="--max-sandboxes"):
        source.fork(retries=0)
    assert stored_files(host) == set(listed())
    info = second.get_info()
    assert (info.metadata, round((info.end_at - info.started_at).total_seconds())) == (
        {"a": "b"},
        77,
    )
    assert api.visit(second, 8000).status == 403
    out(first, "echo shared > /data/note")
    assert source.files.read("/data/note") == "shared\n"
    assert api.api("POST", f"/sandboxes/{source.sandbox_id}/fork", {"count": 0})[0] == 400


def test_a_snapshot_is_of_one_moment(sandbox):
    sandbox.commands.run(
        "i=0; while :; do : > a$((++i)); : > /tmp/a$i; sleep 0.001; done", background=True
    )
    wait_until(lambda: sandbox.files.exists("a9"), "the writer")
    copy = Sandbox.create(sandbox.create_snapshot(mode="filesystem").snapshot_id)
    in_home, in_tmp = map(int, out(copy, "ls | wc -l; ls /tmp | wc -l").split())
    assert 0 <= in_home - in_tmp <= 1
    wait_until(lambda: sandbox.files.exists(f"a{in_home + 2}"), "the writer to go on")
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_async_client(api):
    async def run():
        source = await AsyncSandbox.create()
        await source.files.write("note", "kept")
        forks = await asyncio.gather(source.fork(count=2), AsyncSandbox.fork(source.sandbox_id))
        snapshot = await source.create_snapshot("saved", mode="filesystem")
        assert await AsyncSandbox.list_snapshots().next_items() == [snapshot]
        for copy in *forks[0], *forks[1], await AsyncSandbox.create(snapshot.snapshot_id):
            assert await copy.files.read("note") == "kept"
            await copy.kill()
        assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
        with pytest.raises(SandboxNotFoundException):
            await AsyncSandbox.create_snapshot(copy.sandbox_id)

    asyncio.run(run())
