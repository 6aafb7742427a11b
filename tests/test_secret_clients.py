"""Real clients, with no set-up, reach a secret's host with its value."""

import json

import pytest

from harness import toolchains
from harness.api import BEARER, CURL, SECRET, VALUE, Api, basic, serve_api
from harness.host import python
from harness.index import wheel
from harness.lab import API, CA_VARIABLES, OTHER_PUBLIC, allow
from harness.mocks import authority
from harness.repos import git, make_repository

URL = f"https://{API}/"
OTHER = "other.example.test"
PYTHON = f"""
import os, ssl, urllib.request as web
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from 3.13 on.
request = web.Request("{URL}", headers={{"Authorization": "Bearer " + os.environ["KEY"]}})
print(web.urlopen(request, context=context).read().decode())
"""
NODE = f"""
fetch("{URL}", {{headers: {{authorization: "Bearer " + process.env.KEY}}}})
    .then(response => response.text()).then(console.log)
"""
GO = f"""
package main
import ("io"; "net/http"; "os")
func main() {{
    request, _ := http.NewRequest("GET", "{URL}", nil)
    request.Header.Set("Authorization", "Bearer " + os.Getenv("KEY"))
    response, err := http.DefaultClient.Do(request)
    if err != nil {{ panic(err) }}
    io.Copy(os.Stdout, response.Body)
}}
"""
JAVA = f"""
import java.net.http.*;
class Main {{
    public static void main(String[] arguments) throws Exception {{
        var request = HttpRequest.newBuilder(java.net.URI.create("{URL}"))
            .header("Authorization", "Bearer " + System.getenv("KEY")).build();
        var text = HttpResponse.BodyHandlers.ofString();
        System.out.print(HttpClient.newHttpClient().send(request, text).body());
    }}
}}
"""


@pytest.fixture
def api(host, lab):
    """Only the gateway is told of the mock's CA, so no client's variable is the user's doing."""
    api = serve_api(lab)
    for name in set(CA_VARIABLES) - {"SSL_CERT_FILE"}:
        del host.env[name]
    return api


def behind_login(api, pages, login):
    def route(handler):
        if handler.headers["Authorization"] == login:
            handler.reply(pages[handler.path.split("?")[0]], headers={"Content-Type": "text/html"})
        else:
            handler.reply(b"", 401, {"WWW-Authenticate": 'Basic realm="mock"'})

    api.routes |= dict.fromkeys(pages, route)


@pytest.mark.parametrize(
    ("file", "source", "command", "flags"),
    [
        pytest.param("main.py", PYTHON, "python3", [], id="python"),
        pytest.param("main.js", NODE, "node", [], id="node", marks=pytest.mark.needs("node")),
        pytest.param("main.go", GO, "go run", [], id="go", marks=pytest.mark.needs("go")),
        pytest.param(
            "Main.java",
            JAVA,
            "java -XX:TieredStopAtLevel=1 -Djavax.net.ssl.trustStorePassword=changeit",
            ["--network-mode=proxy"],
            id="java",
            marks=pytest.mark.needs("javac"),
        ),
    ],
)
def test_a_program(host, api, file, source, command, flags):
    host.write(file, source)
    result = host.inside(f"{command} {file}", SECRET, *flags)
    assert (result.ok(), api.sent()) == ("ok", [f"Bearer {VALUE}"])
    assert "warning" not in result.err


@pytest.mark.parametrize("installer", ["python3 -m pip", "uv pip"])
def test_a_python_installer(host, api, installer):
    name, content = wheel("pebble")
    pages = {"/simple/pebble/": f'<a href="/{name}">{name}</a>'.encode(), f"/{name}": content}
    behind_login(api, pages, basic("me", VALUE))
    toolchains.link_file(host, toolchains.find_program("uv"), host.home / ".local/bin/uv")
    host.prepend_path(host.home / ".local/bin")
    index = f"--index-url https://me:$KEY@{API}/simple"
    host.inside(
        f"PIP_CONFIG_FILE=/dev/null {installer} install --target t {index} pebble", SECRET
    ).ok()
    assert "VERSION" in host.read("t/pebble.py")


def test_git(host, api):
    origin = make_repository(host, host.elsewhere / "origin") / ".git"
    git(host, "update-server-info", cwd=origin)
    files = filter(lambda path: path.is_file(), origin.rglob("*"))
    pages = {f"/origin/{path.relative_to(origin)}": path.read_bytes() for path in files}
    behind_login(api, pages, basic("x-access-token", VALUE))
    host.inside(f"git clone https://x-access-token:$KEY@{API}/origin", SECRET).ok()
    assert host.read("origin/README") == "hello\n"


def test_cargo(host, api):
    toolchains.install_rustup(host)
    config = {"dl": URL, "api": URL[:-1], "auth-required": True}
    api.routes["/config.json"] = lambda it: it.reply(json.dumps(config).encode())
    api.routes["/api/v1/crates/pebble/owners"] = lambda it: it.reply(
        b'{"users":[{"id":1,"login":"me"}]}'
    )
    script = f"""export CARGO_REGISTRIES_MOCK_INDEX=sparse+{URL} CARGO_REGISTRIES_MOCK_TOKEN=$KEY
        export CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token
        cargo owner --list --registry mock pebble"""
    assert (host.inside(script, SECRET).ok(), api.sent()[-1]) == ("me", VALUE)


def test_the_users_own_roots_still_hold_for_other_hosts(host, lab, api):
    company = authority.__wrapped__()
    Api(lab, OTHER, address=OTHER_PUBLIC, certifier=company)
    host.env["CURL_CA_BUNDLE"] = str(host.write(host.elsewhere / "company.pem", company.bundle))
    script = f"{CURL} {BEARER} {URL} https://{OTHER}/"
    assert host.inside(script, SECRET, *allow(OTHER)).ok().split() == ["ok", "ok"]


def test_runs_that_share_a_home_each_trust_their_own_ca(host, api):
    first, second = host.mcp(SECRET), host.mcp(SECRET)
    authorities = {server.output("cat $NODE_EXTRA_CA_CERTS") for server in (first, second)}
    assert len(authorities) == 2
    assert [server.output(f"{CURL} {URL}") for server in (first, second)] == ["ok", "ok"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(f"{CURL} --cacert pinned.pem {URL}", id="curl"),
        pytest.param(["env", "SSL_CERT_FILE=pinned.pem", *python(PYTHON)], id="python"),
        pytest.param(
            ["env", "-u", "NODE_EXTRA_CA_CERTS", "-u", "SSL_CERT_FILE", "node", "-e", NODE],
            id="node",
            marks=pytest.mark.needs("node"),
        ),
    ],
)
def test_a_client_that_refuses_the_ca_is_explained(host, api, command):
    host.write("pinned.pem", authority().bundle)
    result = host.inside(command, SECRET)
    assert (result.failed, api.requests) == (True, [])
    assert f"a client refused the gateway's certificate for {API}:443" in result.err
