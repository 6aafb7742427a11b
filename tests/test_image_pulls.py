"""Pulls from the real docker-registry, and from mocks of registries that do more or do wrong."""

import json
import os
import socket
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from harness import images, oci
from harness.engines import LOGIN
from harness.lab import PRIVATE, PUBLIC
from harness.mocks import CompanyProxy, authority
from harness.observe import PATIENCE, wait_until
from harness.oci import AUTH, Distribution, Image, MockRegistry, entry, layer, layers_of, stored

REMOTE = "registry.example.test"
MOCK = "127.0.0.1:5000/a:1"


def note(text, **options):
    return Image(layer(entry("note", text.encode())), **options)


def runnable(*layers):
    return Image(images.archive(images.only("cat")), *layers, compress=bytes)


def serve(lab, image, *misbehave, port=5000):
    mock = MockRegistry(image, *misbehave)

    def handle(connection):
        # Like a real server, it does not wait for the end of a line in a TLS greeting.
        if connection.recv(1, socket.MSG_PEEK) == b"G":
            mock.handle(connection)

    lab.serve(handle, "127.0.0.1", port)
    return mock


def serve_with_tls(lab, image, *misbehave, port=443):
    mock = MockRegistry(image, *misbehave)

    def handle(connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            mock.handle(secured)

    lab.serve(handle, PUBLIC, port)
    return mock


def log_in(host, registry):
    host.write(host.home / ".docker/config.json", json.dumps({"auths": {registry: {"auth": AUTH}}}))


def test_a_run_pulls_once_and_then_needs_no_registry(host, lab):
    registry = Distribution(lab)
    name = registry.push("team/app:1", runnable(layer(entry("note", b"pulled"))))
    first = host.inside(["cat", "/note"], "--image", name)
    assert (first.ok(), f"pulling the image {name}" in first.err) == ("pulled", True)
    registry.process.kill()
    second = host.inside(["cat", "/note"], "--image", name)
    assert (second.ok(), second.err) == ("pulled", "")


def test_tags_digests_platforms_and_compressions(host, lab):
    registry, ours = Distribution(lab), note("ours", compress=oci.zstd)
    name = registry.push("app:1", note("other", architecture=images.OTHER_ARCHITECTURE), ours)
    assert host.tideyard("pull", name).ok() == ours.id
    pinned = f"{registry.address}/app@{oci.digest(ours.manifest)}"
    assert host.tideyard("pull", pinned).ok() == ours.id
    newer = Image(layer(entry("note", b"ours")), layer(entry("more")))
    assert host.tideyard("pull", registry.push("app:1", newer)).ok() == newer.id
    assert (stored(host), len(layers_of(host))) == ({name: newer.id, pinned: ours.id}, 2)
    assert "check the name and the tag" in host.tideyard("pull", f"{registry.address}/app:2").err


def test_stored_logins_and_credential_helpers(host, lab):
    registry, image = Distribution(lab, private=True), note("private")
    name = registry.push("app:1", image)
    assert f"docker login {registry.address}" in host.tideyard("pull", name).err
    log_in(host, registry.address)
    result = host.tideyard("-vvv", "pull", name)
    assert (result.ok(), AUTH in result.err, LOGIN["password"] in result.err) == (
        image.id,
        False,
        False,
    )

    host.write(host.home / ".docker/config.json", '{"credsStore": "test"}')
    answer = json.dumps({"Username": LOGIN["username"], "Secret": LOGIN["password"]})
    helper = f"#!/bin/sh\n[ \"$(cat)\" = {registry.address} ] && echo '{answer}'"
    host.prepend_path(host.write("bin/docker-credential-test", helper, mode=0o755).parent)
    other = registry.push("other:1", runnable(layer(entry("note", b"helped"))))
    # A sandbox could have put that helper into its workspace.
    assert "without a login" in host.tideyard("run", "--image", other, "--", "true").err
    elsewhere = host.mkdir(host.home / "other")
    assert host.inside(["cat", "/note"], "--image", other, cwd=elsewhere).ok() == "helped"


def test_logins_as_other_tools_and_editors_leave_them(host, lab):
    mock, registry = serve(lab, note("any"), lambda it: it.path == "/v2/" and ask(it)), MOCK[:-4]

    def ask(request):
        return request.answer(401, WWW_Authenticate='Basic realm="tests"')

    def pull(settings, start=""):
        host.write(host.home / ".docker/config.json", start + json.dumps(settings))
        result = host.tideyard("pull", MOCK)
        result.ok()
        return mock.requests[-1][1], "".join(result.err.partition("warning: ")[2:])

    login, stored_login = (f"Basic {AUTH}", ""), {"auths": {registry: {"auth": AUTH}}}
    assert pull(stored_login, "\ufeff") == login
    assert pull({"auths": {registry: {}, f"https://{registry}/v2/": {"auth": AUTH}}}) == login
    assert pull({"auths": {registry: LOGIN | {"identitytoken": ""}}}) == login
    assert pull({"auths": {f"{registry}/other": {"auth": AUTH}}}) == (None, "")
    assert "config.json is not JSON" in pull(stored_login, ",")[1]

    host.prepend_path(host.mkdir(host.elsewhere / "bin"))
    for name, answer, warning in [
        ("missing", None, "docker-credential-missing gives no login"),
        ("locked", "echo canary; exit 1", "docker-credential-locked gives no login"),
        ("none", "echo credentials not found in native keychain; exit 1", ""),
        ("empty", """echo '{"Username": "", "Secret": ""}'""", ""),
    ]:
        if answer:
            host.write(
                host.elsewhere / f"bin/docker-credential-{name}", f"#!/bin/sh\n{answer}", 0o755
            )
        shown, said = pull({"credsStore": name})
        assert (shown, said.partition(" for ")[0], "canary" in said) == (None, warning, False)


def test_mirrors_that_cannot_be_parsed_are_not_passed_over(host, lab):
    host.write(host.home / ".config/docker/daemon.json", '{"registry-mirrors": ["a.test",]}')
    assert "daemon.json is not JSON" in host.tideyard("pull", "debian:12").err


def test_a_mirror_that_lacks_a_layer_gives_way(host, lab):
    image = Image(layer(entry("a")), layer(entry("b")))
    lacking = image.layers[0]["digest"]
    serve(lab, image, lambda it: it.path.endswith(lacking) and it.answer(404), port=5001)
    serve(lab, image)
    settings = '[[registry]]\nlocation = "127.0.0.1:5000"\nmirror = [{location = "127.0.0.1:5001"}]'
    host.write(host.home / ".config/containers/registries.conf", settings)
    result = host.tideyard("pull", MOCK)
    assert (result.ok(), "warning: the mirror 127.0.0.1:5001/" in result.err) == (image.id, True)


def test_a_registrys_passing_failure_is_outlasted(host, lab):
    image, seen = note("flaky"), {"/v2/"}
    serve(lab, image, lambda it: it.path not in seen and (seen.add(it.path) or it.answer(503)))
    assert (host.tideyard("pull", MOCK).ok(), len(seen)) == (image.id, 4)


@pytest.mark.parametrize("engine_name", ["docker", "podman"])
def test_a_mirror_stands_in_for_docker_hub(host, lab, engine_name):
    registry, image = Distribution(lab), note("mirrored")
    registry.push("library/debian:12", image)
    assert "docker.io" in host.tideyard("pull", "debian:12").err
    mirrors = ["127.0.0.1:1", registry.address]
    if engine_name == "docker":
        settings = json.dumps({"registry-mirrors": [f"http://{it}" for it in mirrors]})
        host.write(host.home / ".config/docker/daemon.json", settings)
    else:
        tables = "".join(f'[[registry.mirror]]\nlocation = "{it}"\n' for it in mirrors)
        settings = f'[[registry]]\nlocation = "docker.io"\n{tables}'
        host.write(host.home / ".config/containers/registries.conf", settings)
    result = host.tideyard("pull", "debian:12")
    assert (result.ok(), "warning: the mirror 127.0.0.1:1/" in result.err) == (image.id, True)
    assert stored(host) == {"docker.io/library/debian:12": image.id}


def test_a_companys_proxy_and_ca(host, lab):
    image, proxy = note("proxied"), CompanyProxy(lab, PUBLIC)
    serve_with_tls(lab, image)
    lab.serve(proxy.handle, PRIVATE, 3128)
    host.env |= dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://{PRIVATE}:3128")
    assert "SSL_CERT_FILE" in host.tideyard("pull", f"{REMOTE}/a").err
    own = host.write(host.home / f".config/containers/certs.d/{REMOTE}/ca.crt", authority().bundle)
    assert host.tideyard("pull", f"{REMOTE}/a").ok() == image.id
    own.unlink()
    lab.trust_sites()
    assert host.tideyard("pull", f"{REMOTE}/a").ok() == image.id
    serve(lab, image)
    assert host.tideyard("pull", MOCK).ok() == image.id
    assert {it.split()[1] for it in proxy.heads} == {f"{REMOTE}:443"}


def test_plain_http_is_for_the_loopback_alone(host, lab):
    mock = MockRegistry(note("plain"))
    lab.serve(lambda it: it.recv(1, socket.MSG_PEEK) == b"G" and mock.handle(it), PRIVATE, 5000)
    assert "only a registry on the loopback" in host.tideyard("pull", f"{PRIVATE}:5000/a").err
    assert mock.requests == []


@pytest.mark.parametrize("way", ["redirect", "token"])
def test_a_registry_cannot_lead_to_plain_http(host, lab, way):
    site = lab.site(address="127.0.0.1", ports=(5001,))
    url = "http://127.0.0.1:5001/"
    headers = {"Location": url, "WWW_Authenticate": f'Bearer realm="{url}"'}
    status = 307 if way == "redirect" else 401
    mock = serve_with_tls(lab, note("unused"), lambda it: it.answer(status, **headers))
    lab.dns.records[REMOTE] = PUBLIC
    lab.trust_sites()
    log_in(host, REMOTE)
    assert "only a registry on the loopback" in host.tideyard("pull", f"{REMOTE}/a").err
    assert (len(mock.requests), site.requests) == (1, [])


def test_a_token_goes_to_the_registry_and_not_where_it_redirects(host, lab):
    image = note("redirected")
    storage = serve_with_tls(lab, image, port=8443)

    def like_docker_hub(request):
        shown = request.headers["Authorization"]
        if request.path.startswith("/token"):
            return request.answer(200 if shown == f"Basic {AUTH}" else 401, b'{"token": "canary"}')
        if shown != "Bearer canary":
            return request.answer(401, WWW_Authenticate=f'Bearer realm="https://{REMOTE}/token"')
        return request.blob and request.answer(307, Location=f"https://{REMOTE}:8443{request.path}")

    serve_with_tls(lab, image, like_docker_hub)
    lab.dns.records[REMOTE] = PUBLIC
    lab.trust_sites()
    log_in(host, REMOTE)
    assert host.tideyard("pull", f"{REMOTE}/a").ok() == image.id
    assert [shown for _, shown in storage.requests] == [None, None]


def test_a_redirect_that_goes_on_elsewhere_gets_no_login_and_asks_for_none(host, lab):
    def elsewhere(request):
        if request.path == "/first":
            return request.answer(307, Location="/second")
        return request.answer(401, WWW_Authenticate='Bearer realm="http://127.0.0.1:5001/token"')

    def redirect(request):
        if not request.headers["Authorization"]:
            return request.answer(401, WWW_Authenticate='Basic realm="tests"')
        return request.answer(307, Location="http://127.0.0.1:5001/first")

    storage = serve(lab, note("unused"), elsewhere, port=5001)
    serve(lab, note("unused"), redirect)
    log_in(host, MOCK[:-4])
    assert "does not show it to this login" in host.tideyard("pull", MOCK).err
    assert storage.requests == [("/first", None), ("/second", None)]


@pytest.mark.parametrize("key", ["token", "access_token"])
def test_a_token_that_expires_in_a_pull_is_renewed(host, lab, key):
    image, valid = note("long"), set()
    challenge = 'Basic realm="x", Bearer service="a, \\"b",realm="http://127.0.0.1:5000/token?c=d"'

    def each_token_serves_once(request):
        if request.path.startswith("/token"):
            valid.add(f"Bearer {len(mock.requests)}")
            return request.answer(200, json.dumps({key: str(len(mock.requests))}).encode())
        if request.headers["Authorization"] in valid:
            return valid.clear()
        return request.answer(401, WWW_Authenticate=challenge)

    mock = serve(lab, image, each_token_serves_once)
    assert host.tideyard("pull", MOCK).ok() == image.id
    asked = [parse_qs(urlsplit(path).query) for path, _ in mock.requests if "/token" in path]
    assert asked == [{"c": ["d"], "scope": ["repository:a:pull"], "service": ['a, "b']}] * 3


@pytest.mark.parametrize(
    ("part", "status", "words"),
    [
        ("token", 200, "its token is larger than the limit of 64 KiB"),
        ("token", 401, "without a login"),
        ("manifest", 200, "its manifest is larger than the limit of 8 MiB"),
        ("manifest", 404, "does not have it"),
        ("config", 200, "its config is larger than the limit of 8 MiB"),
        ("layer", 200, "bytes that its manifest says"),
        ("layer", 400, "it answers with the status 400"),
    ],
)
def test_a_reply_without_end_is_refused(host, lab, part, status, words):
    image = note("endless", compress=bytes)
    digests = {"config": image.id, "layer": image.layers[0]["digest"]}

    def endless(request):
        if request.path == "/v2/":
            return request.answer(
                401, WWW_Authenticate='Bearer realm="http://127.0.0.1:5000/token"'
            )
        if digests.get(part, part) in request.path:
            return request.answer_without_end(status, request.blob or b"")
        return request.path.startswith("/token") and request.answer(200, b'{"token": "t"}')

    mock = serve(lab, image, endless)
    assert words in host.tideyard("pull", MOCK).err
    assert (mock.was_read_to_the_end, stored(host), layers_of(host)) == (False, {}, [])


def test_redirects_and_the_size_that_a_layer_claims_have_limits(host, lab):
    image = note("huge")
    image.layers[0]["size"] = 1 << 60
    mock = serve(lab, image, lambda it: "/loop/" in it.path and it.answer(307, Location=it.path))
    assert "the limit of 10 times" in host.tideyard("pull", "127.0.0.1:5000/loop").err
    assert "the limit of 200 GiB" in host.tideyard("pull", MOCK).err
    assert mock.downloads(image.layers[0]) == 0


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_what_does_not_match_its_digest_is_refused(host, lab, part):
    image, other = note("real", compress=bytes), note("fake", compress=bytes)
    name = f"127.0.0.1:5000/a@{oci.digest(image.manifest)}"
    if part != "manifest":
        key, fake = (
            (it.config if part == "config" else it.layers[0])["digest"] for it in (image, other)
        )
        image.blobs[key] = other.blobs[fake]
    serve(lab, other if part == "manifest" else image)
    assert "match its digest" in host.tideyard("pull", name).err
    assert (stored(host), layers_of(host)) == ({}, [])


def test_a_manifest_cannot_send_the_host_elsewhere(host, lab):
    image = note("foreign")
    elsewhere = serve(lab, image, port=5001)
    wanted = image.layers[0]["digest"]
    image.layers[0]["urls"] = [f"http://127.0.0.1:5001/{wanted}"]
    serve(lab, image, lambda it: it.path.endswith(wanted) and it.answer(404))
    assert "does not have it" in host.tideyard("pull", MOCK).err
    assert elsewhere.requests == []


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_that_breaks_off_goes_on(host, lab, has_ranges):
    image = Image(layer(entry("noise", os.urandom(300_000))))

    def break_off(request):
        if not request.path.endswith(image.layers[0]["digest"]):
            return False
        if not (wanted := request.headers["Range"]):
            return request.answer(200, request.blob[:100_000], Content_Length=len(request.blob))
        return has_ranges and request.answer(206, request.blob[int(wanted[6:-1]) :])

    mock = serve(lab, image, break_off)
    assert (host.tideyard("pull", MOCK).ok(), mock.downloads(image.layers[0])) == (image.id, 2)


class TestASlowPull:
    @pytest.fixture
    def mock(self, host, lab):
        """The last layer stops half way, until `go` is set."""
        image, go = (
            runnable(layer(entry("note", b"whole"), entry("pad", bytes(400_000)))),
            threading.Event(),
        )

        def stall(request):
            if not request.path.endswith(image.layers[1]["digest"]):
                return False
            request.answer(200, request.blob[:300_000], Content_Length=len(request.blob))
            go.wait(PATIENCE)
            return request.wfile.write(request.blob[300_000:])

        mock = serve(lab, image, stall)
        mock.go = go
        host.callback(go.set)
        return mock

    def start(self, host):
        process = host.spawn([host.binary, "pull", MOCK])
        half = "staging/*/files/note"
        wait_until(lambda: layers_of(host) and list(oci.store_of(host).glob(half)), "half a layer")
        return process

    def test_a_kill_leaves_nothing_that_is_used(self, host, mock):
        process = self.start(host)
        process.kill()
        process.wait()
        assert (stored(host), len(layers_of(host))) == ({}, 1)
        mock.go.set()
        assert host.inside(["cat", "/note"], "--image", MOCK).ok() == "whole"
        assert [mock.downloads(it) for it in mock.image.layers] == [1, 2]
        assert list(oci.store_of(host).glob("staging/*")) == []

    def test_a_second_pull_waits_and_a_clean_takes_nothing(self, host, mock):
        first, second = self.start(host), host.spawn([host.binary, "pull", MOCK])
        assert b"#-" in first.stderr.readline() + first.stderr.readline()
        assert "under way" in host.tideyard("clean", "--images").ok()
        mock.go.set()
        assert [it.communicate()[0].decode().strip() for it in (first, second)] == [
            mock.image.id
        ] * 2
        assert [mock.downloads(it) for it in mock.image.layers] == [1, 1]

    def test_a_server_says_that_it_is_still_preparing(self, host, mock):
        server = host.mcp("--image", MOCK, "--yield-after=1")
        error = server.error("read_file", path="/note")
        assert (error.code, "pulling the image" in error.message) == ("still_preparing", True)
        mock.go.set()
        wait_until(lambda: stored(host), "the pull to end")
        assert server.call("read_file", path="/note")["content"] == "whole"
