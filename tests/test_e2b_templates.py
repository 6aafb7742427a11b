"""E2B's templates: their names, tags and builds, the operator's ceiling, and what is stored."""

import asyncio
import os
import signal

import pytest
from e2b import (
    AsyncSandbox,
    AsyncTemplate,
    BuildException,
    RateLimitException,
    Sandbox,
    SandboxException,
    Template,
    TemplateBuildStatus,
    TemplateException,
    TemplateNotFoundException,
)

from harness.e2b import E2bServer, listed, move_into_archive, out, run_javascript, stored_files
from harness.e2b_templates import (
    all_of,
    base_layer,
    build,
    build_failure,
    on_base,
    serve_with_base_image,
    store_base_image,
)
from harness.engines import LOGIN
from harness.host import REPOSITORY
from harness.lab import API, allow
from harness.observe import Sleeper, wait_until
from harness.oci import Distribution, Image, layer, layers_of, tar_of

pytestmark = pytest.mark.only_as("user")
ARCHIVE = REPOSITORY / "tests/released/serve-templates-1.tgz"
KEY = "e2b_" + "1" * 40


def saying(word):
    return on_base().run_cmd(f"echo WORD={word} >> ~/.profile")


def word_of(template):
    with Sandbox.create(template) as sandbox:
        return out(sandbox, "echo $WORD")


def tags_of(name):
    return {it.tag: it.build_id for it in Template.get_tags(name)}


def test_tags(host):
    serve_with_base_image(host)
    one = Template.build(saying("one"), "Mine:v1", tags=["stable"])
    assert one.tags == ["v1", "stable"]
    with pytest.raises(SandboxException, match="404: tag 'default' does not exist for template"):
        Sandbox.create("mine")
    two = Template.build(saying("two"), alias="mine")
    assert (two.template_id, two.tags) == (one.template_id, ["default"])
    names = ["mine", "team/mine:v1", f"mine:{one.build_id}", f"{two.template_id}:default"]
    assert [word_of(it) for it in names] == ["two", "one", "one", "two"]

    moved = Template.assign_tags("mine", ["stable", "v2.0"])
    assert (moved.build_id, moved.tags) == (two.build_id, ["stable", "v2.0"])
    assert word_of("mine:stable") == "two"
    Template.assign_tags("mine:v1", "default")
    Template.remove_tags("mine", ["stable", "v1"])
    assert tags_of("mine") == {"default": one.build_id, "v2.0": two.build_id}
    assert [Template.exists(it) for it in ("mine", "mine:v2.0", "mine:v1")] == [True, True, False]
    # A build that fails takes no tag away.
    build_failure(on_base().run_cmd("false"), "mine")
    assert word_of("mine") == "one"

    for words, call in [
        ("invalid tag", lambda: Template.assign_tags("mine", ":a")),
        ("names a build", lambda: Template.assign_tags("mine", one.build_id)),
        ("'v9' does not exist", lambda: Template.assign_tags("mine:v9", "a")),
        ("cannot be removed", lambda: Template.remove_tags("mine", "default")),
        ("not found", lambda: Template.remove_tags("other", "a")),
        ("404", lambda: Template.get_tags("other")),
        ("the operator's", lambda: Template.assign_tags("base", "a")),
        ("other tags too", lambda: Template.delete("mine:v2.0")),
    ]:
        with pytest.raises(TemplateException, match=words):
            call()


def test_listing_and_deletion(host):
    serve_with_base_image(host)
    ready = Template.build(saying("one"), "mine", cpu_count=1, memory_mb=256)
    build_failure(on_base().run_cmd("false"), "mine")
    sandbox = Sandbox.create("mine")
    assert (sandbox.get_info().cpu_count, sandbox.get_info().memory_mb) == (1, 256)

    info = Template.get_info("mine")
    assert (info.names, info.build_count, info.spawn_count) == (["mine"], 2, 1)
    assert (info.build_status, info.default_build.build_id) == ("error", ready.build_id)
    assert Template.get_info(ready.template_id) == info
    every = all_of(Template.list(limit=1))
    assert (every[0].names, every[0].memory_mb, every[0].is_default) == (["mine"], 256, False)
    assert {"base", "code-interpreter-v1"} <= {it.template_id for it in every if it.is_default}
    assert [it.status for it in all_of(Template.list_builds("mine", limit=1))] == ["error", "ready"]
    (found,) = all_of(Template.list_builds("mine", statuses=[TemplateBuildStatus.READY]))
    assert (found.build_id, found.tags) == (ready.build_id, ["default"])
    assert all_of(Template.list_builds("mine", tags=["v1"])) == []
    assert Template.alias_exists("code-interpreter-v1")
    assert (Template.get_info("base").build_status, "default" in tags_of("base")) == ("ready", True)

    with pytest.raises(TemplateException, match=f"kill {sandbox.sandbox_id}"):
        Template.delete("mine")
    with pytest.raises(TemplateException, match=r"403.*the operator's"):
        Template.delete("base")
    sandbox.kill()
    before = len(layers_of(host))
    assert [Template.delete("mine"), Template.delete("mine")] == [True, False]
    assert (Template.exists("mine"), len(layers_of(host))) == (False, before - 1)
    for call in Template.get_info, lambda name: Template.list_builds(name).next_items():
        with pytest.raises(TemplateNotFoundException):
            call("mine")
    for name, words in ("base", "the operator's"), ("a b", "invalid template name"):
        assert words in build_failure(on_base(), name)


def test_a_build_in_the_background(host):
    serve_with_base_image(host, "--max-sandboxes=1")
    failing = Template.build_in_background(on_base().set_envs({"A": "b"}).run_cmd("ls /no"), "bad")
    status = wait_until(lambda: (it := Template.get_build_status(failing)).reason and it, "its end")
    assert (status.status, status.reason.step) == ("error", "2")
    assert any("/no: No such file" in it.message for it in status.reason.log_entries)
    count = len(status.log_entries)
    assert Template.get_build_status(failing, count - 1).log_entries == status.log_entries[-1:]

    for template in on_base().run_cmd, lambda it: on_base().set_start_cmd(it, "false"):
        sleeper = Sleeper()
        endless = Template.build_in_background(template(f"echo so far; {sleeper}"), "endless")
        sleeper.wait_started()
        status = Template.get_build_status(endless)
        assert status.status == "building"
        assert "so far" in [it.message for it in status.log_entries]
        with pytest.raises(RateLimitException, match="--max-sandboxes"):
            Sandbox.create(retries=0)
        assert Template.delete("endless")
        sleeper.assert_gone()
        wait_until(lambda: not stored_files(host), "its files to go")
        with pytest.raises(BuildException, match="not found"):
            Template.get_build_status(endless)


def test_a_build_takes_a_place(host):
    api = E2bServer(host, "--max-sandboxes=1")
    made = api.api("POST", "/v3/templates", {"name": "mine"})[1]
    path, sandbox = "/templates/{templateID}/builds/{buildID}".format(**made), Sandbox.create()
    status, refusal = api.api("POST", "/v3/templates", {"name": "other"})
    assert (status, "maximum number of concurrent" in refusal["message"]) == (429, True)
    assert api.api("POST", path, {"fromTemplate": "base"})[0] == 202
    wait_until(lambda: "waiting, since" in api.fetch("GET", f"{path}/status").text, "the wait")
    sandbox.kill()
    wait_until(lambda: Template.exists("mine:default"), "the build")


def test_a_build_stays_under_the_ceiling(host, lab, canary):
    lab.site(API)
    host.env["HOSTS_OWN"] = canary.secret
    api = serve_with_base_image(host, "--memory=256M", "--cpus=1", *allow(API))
    assert "--memory" in build_failure(on_base(), memory_mb=512)
    assert "--cpus" in build_failure(on_base(), cpu_count=2)
    assert "exited with" in build_failure(on_base().run_cmd(f"cat {canary.path}"))
    assert canary.secret not in "".join(build(on_base().run_cmd("env")))
    archive = Template().from_image(f"docker-archive:{host.root}/base.tar")
    assert "only the operator may name a file" in build_failure(archive)
    request = f"printf 'GET / HTTP/1.0\\r\\nHost: {API}\\r\\n\\r\\n' | nc {API} 80 | grep hello"
    build(on_base().run_cmd(request))

    # Nor does another server get what this one has fetched.
    E2bServer(host, "--lifetime=3")
    assert "exited with 1" in build_failure(on_base().run_cmd(request))
    assert "--lifetime" in build_failure(on_base().run_cmd("sleep 99"))
    assert api.process.poll() is None


def test_images_come_only_from_allowed_registries(host, lab):
    registry = Distribution(lab, private=True)
    name = registry.push("tools:1", Image(base_layer(), compress=bytes))
    api = E2bServer(host)
    for template, image in [
        (Template().from_base_image(), "e2bdev/base"),
        (Template().from_debian_image(), "debian:stable"),
        (Template().from_ubuntu_image(), "ubuntu:latest"),
        (Template().from_fedora_image("42"), "fedora:42"),
        (Template().from_alpine_image("3"), "alpine:3"),
        (Template().from_arch_image(), "archlinux:latest"),
        (Template().from_python_image(), "python:3"),
        (Template().from_node_image(), "node:lts"),
        (Template().from_bun_image(), "oven/bun:latest"),
    ]:
        refusal = build_failure(template)
        assert (image in refusal, "--allow-registry docker.io" in refusal) == (True, True)
    assert f"--allow-registry {registry.address}" in build_failure(Template().from_image(name))
    assert "GET /v2/tools" not in registry.log.read_text()

    api.restart(f"--allow-registry={registry.address}")
    for template, words in [
        (Template().from_image(name, "tess", "wrong"), "login"),
        (Template().from_gcp_registry(name, {"type": "service_account"}), "login"),
        (Template().from_aws_registry(name, "id", "key", "region"), "ACCOUNT.dkr.ecr.REGION"),
    ]:
        assert words in build_failure(template)
    log = build(Template().from_image(name, **LOGIN).run_cmd("echo WORD=pulled >> ~/.profile"))
    assert (word_of("mine"), LOGIN["password"] in "".join(log)) == ("pulled", False)


def test_uploads_need_their_signature_and_stay_in_their_image(host, canary):
    api = E2bServer(host)
    made = api.api("POST", "/v3/templates", {"name": "mine"})[1]
    files = f"/templates/{made['templateID']}/files"
    assert api.api("GET", f"{files}/short")[0] == 400
    offer = api.api("GET", f"{files}/{'a' * 64}")[1]
    url, no_key = offer["url"].removeprefix(api.url), {"X-API-Key": None}

    def put(url, body):
        return api.fetch("PUT", url, body, no_key).status

    assert put(url.replace("a" * 64, "b" * 64), layer()) == 403
    assert put(url.replace("expires=", "expires=1"), layer()) == 403
    for body in b"no tar file" * 99, tar_of({f"{'../' * 20}{canary.path}": b"changed"}):
        assert put(url, body) == 400
    assert (api.api("GET", f"{files}/{'a' * 64}")[1]["present"], canary.intact) == (False, True)
    assert put(url, tar_of({"note": b"text"})) == 200
    assert api.api("GET", f"{files}/{'a' * 64}")[1]["present"]


def test_a_request_that_is_repeated_is_performed_once(host):
    api = E2bServer(host)
    key, start = {"Idempotency-Key": "once"}, {"fromTemplate": "base"}
    first = api.api("POST", "/v3/templates", {"name": "mine"}, key)
    assert api.api("POST", "/v3/templates", {"name": "mine"}, key) == first
    assert api.api("POST", "/v3/templates", {"name": "other"}, key)[0] == 409
    path = "/v2/templates/{templateID}/builds/{buildID}".format(**first[1])
    assert [api.api("POST", path, start, it)[0] for it in (key, key, None)] == [202, 202, 400]
    path = f"/sandboxes/{Sandbox.create().sandbox_id}/fork"
    assert api.api("POST", path, {}, key) == api.api("POST", path, {}, key)
    assert (len(listed()), Template.get_info("mine").build_count) == (2, 1)


def test_the_config_files_templates_need_no_restart(host):
    config = host.config(host.elsewhere / "c.toml")
    serve_with_base_image(host, f"--config={config}")
    assert not Template.exists("blue")
    wide = "[templates.wide]\nnetwork = true\n"
    host.config(config, f'[templates.blue]\nenv = ["WORD=blue"]\n{wide}')
    assert (Template.exists("blue"), word_of("blue")) == (True, "blue")
    build(Template().from_template("blue").run_cmd("touch made"))
    assert out(Sandbox.create("mine"), "echo $WORD made*") == "blue made"
    with pytest.raises(SandboxException, match=r"403.*--network"):
        Sandbox.create("wide")
    assert "--network" in build_failure(Template().from_template("wide").run_cmd("true"))

    config.write_text('[templates.blue]\nenv = ["WORD=private')
    with pytest.raises(SandboxException, match="cannot be read now") as caught:
        Sandbox.create("blue")
    assert ("private" in str(caught.value), word_of("base")) == (False, "")


def test_templates_outlast_the_server_and_a_cleaning(host):
    api, sleeper = serve_with_base_image(host), Sleeper()
    made = Template.build(saying("kept").run_cmd("echo in the log"), "mine", tags=["default", "v1"])
    cut = Template.build_in_background(on_base().run_cmd(str(sleeper)), "cut")
    sleeper.wait_started()
    api = api.restart()
    sleeper.assert_gone()
    host.tideyard("clean", "--images").ok()
    assert word_of("mine:v1") == "kept"
    assert "in the log" in [it.message for it in Template.get_build_status(made).log_entries]
    assert "the server was stopped" in Template.get_build_status(cut).reason.message
    api.restart(signal=signal.SIGTERM)
    assert Template.get_info("mine").spawn_count == 1
    E2bServer(host)
    assert not Template.exists("mine")


def test_what_a_release_has_built_still_opens(host):
    """`WRITE_RELEASED_TEMPLATES=1` writes the archive, if there is none. It is never rewritten."""
    data = host.mkdir(host.home / ".local/share/tideyard")
    if os.environ.get("WRITE_RELEASED_TEMPLATES"):
        api = E2bServer(host, token=KEY)
        template = Template().from_template("base").set_start_cmd("echo up >> log", "test -e log")
        Template.build(template, "mine:v1", memory_mb=256)
        with Sandbox.create("mine:v1", envs={"WORD": "kept"}) as sandbox:
            sandbox.files.write("/tmp/note", "text")
            sandbox.create_snapshot("saved")
        move_into_archive(host, api, data, ARCHIVE)
    host.outside(["tar", "-xzp", "-C", data], input=ARCHIVE.read_bytes()).ok()

    E2bServer(host, token=KEY)
    assert Sandbox.create("mine:v1").files.read("log") == "up\n"
    sandbox = Sandbox.create("saved")
    assert out(sandbox, "echo $WORD; cat /tmp/note") == "kept\ntext"
    assert sandbox.get_info().memory_mb == 256


def test_async_client(host):
    serve_with_base_image(host)
    host.write("note", "copied")

    async def run():
        template = AsyncTemplate(file_context_path=host.workspace).from_base_image()
        made = await AsyncTemplate.build(template.copy("note", "note"), "mine")
        assert (await AsyncTemplate.get_build_status(made)).status == "ready"
        assert (await AsyncTemplate.assign_tags("mine", ["a", "b"])).build_id == made.build_id
        await AsyncTemplate.remove_tags("mine", "a")
        assert {it.tag for it in await AsyncTemplate.get_tags("mine")} == {"default", "b"}
        async with await AsyncSandbox.create("mine:b") as sandbox:
            assert await sandbox.files.read("note") == "copied"
        assert (await AsyncTemplate.get_info("mine")).spawn_count == 1
        assert (await AsyncTemplate.list().next_items())[0].names == ["mine"]
        with pytest.raises(BuildException, match="exited with 1"):
            await AsyncTemplate.build(AsyncTemplate().from_base_image().run_cmd("false"), "mine")
        later = await AsyncTemplate.build_in_background(template, "mine")
        assert (await AsyncTemplate.list_builds("mine").next_items())[0].build_id == later.build_id
        assert [await AsyncTemplate.exists("mine"), await AsyncTemplate.delete("mine")] == [
            True
        ] * 2
        assert not await AsyncTemplate.alias_exists("mine")
        with pytest.raises(TemplateNotFoundException):
            await AsyncTemplate.get_info("mine")

    asyncio.run(run())


def test_javascript_client(host, lab):
    store_base_image(host)
    assert run_javascript(E2bServer(host, "--allow-root"), "e2b_templates") == 4
