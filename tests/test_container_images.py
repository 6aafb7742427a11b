"""Images that are pulled or built. Every registry and package source is in the engine's rig."""

import base64
import json
import secrets
from pathlib import Path

import pytest

from harness import debs, images
from harness.engines import DEFAULT_IMAGE, LOGIN, PRIVATE_REGISTRY, REGISTRY
from harness.host import TIDEYARD_FAILED
from harness.index import wheel
from harness.lab import PRIVATE
from harness.observe import PATIENCE, wait_until
from harness.sandboxes import Launched, statuses

pytestmark = [pytest.mark.portable, pytest.mark.requires("container")]
podman = pytest.mark.only_on("podman", "podman-rootless")


@pytest.fixture
def word():
    """Makes an image new to the engine, which other tests have used."""
    return f"w{secrets.token_hex(4)}"


def publish(engine, name, word):
    return images.publish(engine, name, images.busybox() | {"word": word.encode()})


def refusal(host, *flags):
    """What `run` says, having run nothing anywhere."""
    result = host.tideyard("run", *flags, "--", "touch", "ran")
    assert (result.code, result.out, host.path("ran").exists()) == (TIDEYARD_FAILED, "", False)
    return result.err


def logins(password=LOGIN["password"]):
    token = base64.b64encode(f"{LOGIN['username']}:{password}".encode()).decode()
    return json.dumps({"auths": {PRIVATE_REGISTRY: {"auth": token}}})


class TestPull:
    def test_missing_image_is_pulled_once_with_progress_on_stderr(self, host, engine, word):
        image = publish(engine, f"{REGISTRY}/{word}:1", word)
        first = host.inside(["cat", "/word"], "--image", image)
        assert first.out == word
        assert image in first.err
        assert not set(first.err) & {"\x1b", "\r"}, "stderr is no terminal"
        second = host.inside(["cat", "/word"], "--image", image)
        assert (second.out, second.err) == (word, "")

    def test_name_without_a_tag_means_latest_alone(self, host, engine, word):
        name = f"{REGISTRY}/{word}"
        publish(engine, f"{name}:latest", word)
        other = publish(engine, f"{name}:other", "other")
        assert host.inside(["cat", "/word"], "--image", name).ok() == word
        assert not engine.has_image(other)

    def test_digest(self, host, engine, word):
        publish(engine, f"{REGISTRY}/{word}:1", word)
        tag = engine.directory / f"registry-5000/docker/registry/v2/repositories/{word}"
        digest = (tag / "_manifests/tags/1/current/link").read_text()
        assert host.inside(["cat", "/word"], "--image", f"{REGISTRY}/{word}@{digest}").ok() == word

    def test_short_name_is_docker_hubs(self, host, engine, word):
        publish(engine, f"{REGISTRY}/library/{word}:1", word)
        assert host.inside(["cat", "/word"], "--image", f"{word}:1").ok() == word

    def test_server_pulls_for_launches_at_once(self, host, engine, word):
        image = publish(engine, f"{REGISTRY}/{word}:1", word)
        server = host.mcp("--config", host.config("c.toml", f'[templates.t]\nimage = "{image}"\n'))
        assert not engine.has_image(image), "only the template in use is fetched"
        calls = [server.begin("launch_sandbox", {"template": "t"}) for _ in range(3)]
        for call in calls:
            assert server.output("cat /word", sandbox_id=call.data()["sandbox_id"]) == word

    def test_python_version_picks_the_official_image(self, host, engine, word):
        publish(engine, f"{REGISTRY}/library/python:3.12-slim", word)
        server = host.mcp("--allow-install")
        assert Launched(server, python_version="3.12").output("cat /word") == word
        assert engine.has_image("docker.io/library/python:3.12-slim")

    @pytest.mark.only_on("docker")
    @pytest.mark.parametrize("version", ["", "latest", "3.12-slim@x", "../evil:3", "3\nRUN x"])
    def test_python_version_is_only_a_version(self, host, version):
        error = host.mcp("--allow-install").error("launch_sandbox", python_version=version)
        assert error.code == "invalid_argument"
        assert "python_version" in error.message

    @pytest.mark.parametrize("image", [f"{REGISTRY}/absent:1", "127.0.0.1:9/unreachable:1"])
    def test_image_that_cannot_be_had_is_named(self, host, image):
        assert image in refusal(host, "--image", image)

    @pytest.mark.parametrize("image", ["", "Not A Name", "../../containers/json", "a?b=c"])
    def test_malformed_name_is_refused(self, host, image):
        assert "image" in refusal(host, f"--image={image}")

    def test_server_goes_on_after_a_missing_image(self, host):
        config = host.config("c.toml", f'[templates.t]\nimage = "{REGISTRY}/absent:1"\n')
        server = host.mcp("--config", config, "--max-sandboxes=1")
        assert "absent:1" in server.error("launch_sandbox", template="t").message
        assert Launched(server).output("echo ran") == "ran"

    def test_other_architecture_names_both_and_the_flag(self, host, engine):
        image = images.load(engine, architecture=images.OTHER_ARCHITECTURE)
        message = refusal(host, "--image", image)
        assert all(part in message for part in (image, images.OTHER_ARCHITECTURE, "--guest-binary"))


class TestCredentials:
    @pytest.fixture
    def image(self, engine, word):
        return publish(engine, f"{PRIVATE_REGISTRY}/{word}:1", word)

    def assert_pulls(self, host, image):
        result = host.inside(
            ["sh", "-c", "env; cat ~/.docker/* ~/.config/*/*; true"], "--image", image
        )
        assert "PATH=" in result.ok()
        assert "canary" not in result.out + result.err
        assert "auths" not in result.out

    def test_login_is_needed_and_must_be_right(self, host, image):
        assert "login" in refusal(host, "--image", image)
        host.write(host.home / ".docker/config.json", logins("canary-wrong"))
        message = refusal(host, "--image", image)
        assert (image in message, "canary" in message) == (True, False)
        host.write(host.home / ".docker/config.json", logins())
        self.assert_pulls(host, image)

    @podman
    @pytest.mark.parametrize("place", ["XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "REGISTRY_AUTH_FILE"])
    def test_podmans_own_files(self, host, image, place):
        if place == "REGISTRY_AUTH_FILE":
            host.env[place] = str(host.write(host.elsewhere / "auth.json", logins()))
        else:
            host.write(Path(host.env[place], "containers/auth.json"), logins())
        self.assert_pulls(host, image)

    @pytest.mark.only_on("docker")
    @pytest.mark.parametrize(
        "setting", [{"credsStore": "vault"}, {"credHelpers": {PRIVATE_REGISTRY: "vault"}}], ids=min
    )
    def test_credential_helper(self, host, image, setting):
        answer = json.dumps({"Username": LOGIN["username"], "Secret": LOGIN["password"]})
        script = f"#!/bin/sh\n[ $1 = get ] && grep -q {PRIVATE_REGISTRY} && echo '{answer}'\n"
        host.write(host.elsewhere / "docker-credential-vault", script, mode=0o755)
        host.prepend_path(host.elsewhere)
        host.write(host.home / ".docker/config.json", json.dumps(setting))
        self.assert_pulls(host, image)

    @pytest.mark.only_on("docker")
    def test_helper_that_a_sandbox_could_have_written_is_not_run(self, host, image):
        marker = host.elsewhere / "ran-on-host"
        host.write("bin/docker-credential-vault", f"#!/bin/sh\ntouch {marker}\n", mode=0o755)
        host.prepend_path(host.path("bin"))
        host.write(host.home / ".docker/config.json", json.dumps({"credsStore": "vault"}))
        refusal(host, "--image", image)
        assert not marker.exists()
        host.outside(["docker-credential-vault"]).ok()
        assert marker.exists()

    @pytest.mark.parametrize("start", ["FROM {}", "ARG BASE={}\nFROM $BASE"], ids=["name", "arg"])
    def test_build_pulls_its_base_with_them(self, host, image, word, start):
        host.write(host.home / ".docker/config.json", logins())
        flags = template(host, f"{start.format(image)}\nRUN cp /word /copy\n")
        assert host.inside(["cat", "/copy"], *flags).ok() == word


def template(host, containerfile, directory=None):
    """The flags for a template that has this Containerfile."""
    host.write((directory or host.elsewhere / "image") / "Containerfile", containerfile)
    path = directory or "image"
    settings = f'[templates.built]\ncontainerfile = "{path}/Containerfile"\n'
    return ["--config", host.config(host.elsewhere / "config.toml", settings), "--template=built"]


class TestContainerfile:
    @pytest.fixture
    def base(self, engine):
        return f"FROM {images.load(engine)}\n"

    def test_image_is_built_once_for_each_content(self, host, base):
        def run(text):
            stamp = "RUN cat /proc/sys/kernel/random/uuid > /stamp\n"
            flags = template(host, f"{base}ENV TEXT={text}\n{stamp}")
            result = host.inside(["sh", "-c", "echo $TEXT; cat /stamp"], *flags)
            assert result.ok().startswith(f"{text}\n")
            return result.out, "building" if result.err else "quiet"

        first, second = run("one"), run("two")
        assert (first[1], second[1]) == ("building", "building")
        assert run("one") == (first[0], "quiet")

    def test_change_to_a_copied_file_rebuilds(self, host, base):
        flags = template(host, f"{base}COPY data /data\n")
        for text in ("one", "two"):
            host.write(host.elsewhere / "image/data", text)
            assert host.inside(["cat", "/data"], *flags).ok() == text

    @pytest.mark.parametrize(
        ("rules", "copied"),
        [
            ("./secret\nbuild\nContainerfile\n", ["src/build/b", "src/c.log"]),
            ("*\n!src\n**/*.log\n", ["src/build/b"]),
        ],
        ids=["anchored", "exception"],
    )
    def test_dockerignore_means_what_it_does_to_docker(self, host, base, rules, copied):
        for name in ("secret", "build/a", "src/build/b", "src/c.log"):
            host.write(host.elsewhere / "image" / name, "")
        host.write(host.elsewhere / "image/.dockerignore", rules)
        flags = template(host, f"{base}COPY . /app/\n")
        found = host.inside(["find", "/app", "-type", "f"], *flags).ok().split()
        assert sorted(found) == [f"/app/{name}" for name in copied]

    def test_new_base_image_rebuilds(self, host, engine, word):
        flags = template(host, f"FROM localhost/{word}:1\nRUN cp /word /copy\n")
        for text in (b"one", b"two"):
            images.load(engine, images.busybox() | {"word": text}, name=f"localhost/{word}:1")
            assert host.inside(["cat", "/copy"], *flags).stdout == text

    def test_image_that_was_removed_is_built_again(self, host, engine, base):
        flags, before = template(host, f"{base}RUN touch /made\n"), engine.image_ids()
        for _ in range(2):
            host.inside(["cat", "/made"], *flags).ok()
            engine.assert_no_container()
            (built,) = engine.image_ids() - before
            engine.api("DELETE", f"images/{built}", params={"force": "true"})

    def test_only_the_template_in_use_is_built(self, host, engine, base):
        config, before = template(host, f"{base}RUN touch /made\n")[:2], engine.image_ids()
        server = host.mcp(*config)
        assert Launched(server).run("cat /made")["exit_code"] == 1
        assert engine.image_ids() == before
        assert Launched(server, template="built").output("cat /made") == ""

    def test_runs_that_build_at_once_all_work(self, host, base):
        argv = host.run_argv(["cat", "/made"], *template(host, f"{base}RUN echo made > /made\n"))
        runs = [host.spawn(argv) for _ in range(3)]
        assert [run.communicate(b"", PATIENCE)[0] for run in runs] == [b"made\n"] * 3

    def test_slow_build_is_reported_as_preparing(self, host, engine, word):
        wait = f"RUN until curl -sf {PRIVATE}/{word} -o /word; do sleep 0.2; done"
        server = host.mcp(*template(host, f"FROM {DEFAULT_IMAGE}\n{wait}\n"), "--yield-after=1")
        early = server.begin("run_command", {"command": "true"}).request.result()
        (engine.www / word).write_text(word)
        assert "prepar" in early["content"][0]["text"].lower()

        def answer():
            result = server.begin("run_command", {"command": "cat /word"}).request.result()
            return result.get("structuredContent", {}).get("output")

        assert wait_until(answer, "the build to end") == word

    def test_failed_build_shows_its_output_and_leaves_no_container(self, host, engine, base):
        flags = template(host, base + r"RUN printf 'it %s \033[2J\n' broke; exit 3" + "\n")
        message = refusal(host, *flags)
        assert ("it broke" in message, "\x1b" in message) == (True, False)
        server = host.mcp(*flags[:2])
        assert "it broke" in server.error("launch_sandbox", template="built").message
        assert "running" not in statuses(server).values()
        server.close()
        wait_until(lambda: not engine.containers(anybodys=True), "every container to go")

    @pytest.mark.parametrize(
        "lines",
        [
            "RUN cat <<EOF > /made\nEOF",
            "COPY <<EOF /made\ntext\nEOF",
            "RUN \\\n <<-'E'\n\ttrue\n\tE",
        ],
        ids=["redirect", "copy", "script"],
    )
    def test_heredoc_is_refused_by_name_before_anything_is_built(self, host, engine, base, lines):
        before = engine.image_ids()
        assert "a heredoc on line 2" in refusal(host, *template(host, f"{base}{lines}\n"))
        assert engine.image_ids() == before

    @pytest.mark.only_on("docker")
    def test_what_needs_buildkit_is_refused_by_name(self, host, base):
        for text, name in {
            f"{base}RUN \\\n  --mount=type=cache,target=/c true": "`RUN --mount` on line 2",
            f"{base}RUN --network=none true": "`RUN --network`",
            f"{base}COPY --chown=1 --chmod=600 a /a": "`COPY --chmod`",
            f"{base}ONBUILD COPY --exclude=*.key . /": "`COPY --exclude`",
            f"# syntax=localhost/frontend\n{base}": "`# syntax=localhost/frontend`",
        }.items():
            message = refusal(host, *template(host, text))
            assert (name in message, "BuildKit" in message) == (True, True), message

    def test_repository_is_not_downloaded_as_a_file(self, host, engine, base):
        engine.serve({"/a.git": b"a page"})
        flags = template(host, f"{base}ADD http://{PRIVATE}/a.git#main /a\n")
        assert "`ADD` of a git repository" in refusal(host, *flags)

    @podman
    def test_podman_builds_with_the_flags_that_it_has(self, host, base):
        host.write(host.elsewhere / "image/a", "")
        lines = "COPY --chmod=604 a /a\nRUN --mount=type=tmpfs,target=/t stat -c %a /a > /mode\n"
        assert host.inside(["cat", "/mode"], *template(host, base + lines)).ok() == "604"
        for line in "RUN --network=none true", "COPY --exclude=a . /", "ADD --checksum=a a /":
            assert "only supports" in refusal(host, *template(host, base + line))

    def test_plain_syntax_is_built_and_knows_its_platform(self, host, base):
        lines = "ARG TARGETARCH\nRUN echo $TARGETARCH $((1 << 4)) '<<EOF' --mount=a > /made\n"
        flags = template(host, f"# syntax=docker/dockerfile:1\n{base}{lines}")
        made = host.inside(["cat", "/made"], *flags).ok()
        assert made == f"{images.ARCHITECTURE} 16 <<EOF --mount=a"

    def test_missing_file_is_named(self, host):
        flags = template(host, "")
        (host.elsewhere / "image/Containerfile").unlink()
        assert "image/Containerfile" in refusal(host, *flags)

    def test_sandbox_cannot_choose_what_the_next_build_runs(self, host, base):
        """A build has the engine's network, and its image decides what later sandboxes run."""
        flags = template(host, base, directory=host.workspace)
        host.tideyard("run", *flags, "--", "sh", "-c", "echo RUN true >> Containerfile; touch ran")
        assert (host.read("Containerfile"), host.path("ran").exists()) == (base, True)

    def test_context_that_a_sandbox_can_write_is_refused(self, host, base):
        flags = template(host, f"{base}COPY . /app/\n")
        assert "image" in refusal(host, *flags, "--writable-root", host.elsewhere / "image")
        host.inside(["ls", "/app/Containerfile"], *flags).ok()

    def test_link_in_the_context_brings_in_nothing_of_the_hosts(self, host, base, canary):
        host.symlink(host.elsewhere / "image/link", canary.path)
        flags = template(host, f"{base}COPY . /context/\n")
        result = host.inside(["sh", "-c", "ls /context; cat /context/link"], *flags)
        assert ("Containerfile" in result.out, canary.secret in result.out) == (True, False)


class TestPackages:
    @pytest.fixture
    def server(self, host, engine):
        """In the engine's network, where the package source is."""
        host.lab = engine
        host.env |= {"PIP_INDEX_URL": f"http://{PRIVATE}/simple", "PIP_TRUSTED_HOST": PRIVATE}
        return host.mcp("--allow-install")

    def test_apt_packages_are_built_in_once(self, engine, server, word):
        engine.serve(debs.repository(word))
        assert Launched(server, apt_packages=[word]).output(word) == f"{word} is installed"
        engine.serve(debs.repository("another"))
        before = engine.image_ids()
        assert Launched(server, apt_packages=[word]).output(word) == f"{word} is installed"
        assert engine.image_ids() == before
        assert Launched(server).run(word)["exit_code"] == 127

    def test_apt_packages_scripts_have_no_network(self, engine, server, word):
        urls = f"http://{REGISTRY}/v2/ http://{PRIVATE}/debian/Packages"
        reach = f"for url in {urls}; do curl -sfm 20 -o /dev/null $url && echo yes || echo no; done"
        engine.serve(debs.repository(word, f"{reach} > /reached"))
        assert engine.run("sh", "-c", reach).split() == ["yes", "yes"]
        assert Launched(server, apt_packages=[word]).output("cat /reached").split() == ["no", "no"]

    def test_pip_packages_are_installed_once(self, engine, server, word):
        name, content = wheel("pebble")
        link = f'<!DOCTYPE html><a href="/files/{name}">{name}</a>'.encode()
        engine.serve({"/simple/pebble/": link, f"/files/{name}": content})
        show = "python3 -c 'import pebble; print(pebble.VERSION)'"
        assert Launched(server, pip_packages=["pebble==1.0"]).output(show) == "1.0"
        engine.serve({})
        assert Launched(server, pip_packages=["pebble==1.0"]).output(show) == "1.0"
        assert Launched(server).run(show)["exit_code"] == 1

    def test_unknown_apt_package_is_named(self, engine, server, word):
        engine.serve(debs.repository("another"))
        assert word in server.error("launch_sandbox", apt_packages=[word]).message
        assert "running" not in statuses(server).values()

    @pytest.mark.only_on("docker")
    def test_apt_packages_need_the_operators_consent(self, host):
        error = host.mcp().error("launch_sandbox", apt_packages=["jq"])
        assert error.code == "permission_denied"
        assert "--allow-install" in error.message

    @pytest.mark.only_on("docker")
    def test_apt_package_is_only_a_name(self, server):
        for name in ("", "a; touch /x", "a\nRUN touch /x", "$(id)", "-oA=b", "./local.deb", "a b"):
            error = server.error("launch_sandbox", apt_packages=[name])
            assert (name, error.code) == (name, "invalid_argument")
