"""E2B's `network.rules` and stored secrets, through the official SDK."""

import pytest
from e2b import Sandbox, Secret, SecretException, SecretNotFoundException

from harness.api import CURL, SECRET, VALUE, serve_api
from harness.e2b import E2bServer, out
from harness.lab import API, allow
from harness.observe import wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("curl")]
OTHER = "other.example.test"


def rule(**headers):
    return [{"transform": {"headers": headers}}]


@pytest.fixture
def service(lab):
    service = serve_api(lab, API, OTHER)
    service.routes["/"] = lambda it: it.reply(str(it.headers["Authorization"]).encode())
    return service


def test_secrets_are_kept_and_never_returned(api):
    made = Secret.create("My-Key", VALUE, {"team": "a"})
    assert (made.name, made.version, made.placeholder) == ("my-key", 1, "${e2b.secrets.my-key}")
    assert Secret.get_info("my-key") == Secret.get_info(made.secret_id) == made
    assert Secret.get_info("my-key", include_placeholder=False).placeholder is None
    updated = Secret.update("my-key", "second")
    assert (updated.version, updated.metadata, updated.placeholder) == (2, {"team": "a"}, None)
    assert Secret.update(made.secret_id, VALUE, {}).metadata == {}

    others = [Secret.create(f"k{it}", VALUE, randomized_placeholder=True) for it in range(2)]
    assert len({Secret.fill(it) for it in others}) == 2
    pages = Secret.list(limit=2)
    names = [it.name for it in pages.next_items() + pages.next_items()]
    assert (sorted(names), pages.has_next) == (["k0", "k1", "my-key"], False)
    assert VALUE not in str(api.api("GET", "/secrets"))
    assert api.fetch("GET", "/secrets", None, {"X-API-Key": None}).status == 401

    for status, arguments in [
        (409, ("MY-KEY", "x")),
        (400, ("sec_1", "x")),
        (400, ("a}", "x")),
        (400, ("a", "two\r\nlines")),
        (400, ("a", "x", {"k": "v" * 1025})),
    ]:
        with pytest.raises(SecretException, match=str(status)):
            Secret.create(*arguments)
    assert (Secret.destroy("my-key"), Secret.destroy("my-key")) == (True, False)
    with pytest.raises(SecretNotFoundException):
        Secret.update("my-key", "x")

    key = {"Idempotency-Key": "once"}
    first, again, other = (
        api.api("POST", "/secrets", {"name": name, "value": value}, key)
        for name, value in [("a", "1"), ("a", "2"), ("b", "1")]
    )
    assert (first[0], again, other[0]) == (201, first, 409)


@pytest.mark.portable
def test_a_rule_sets_a_header_from_a_secret_that_stays_outside(host, service):
    E2bServer(host, *allow(API, OTHER))
    header = f"Bearer {Secret.fill(Secret.create('key', VALUE))}"
    rules = {"*.test": rule(Broad="1"), "*.example.test": rule(Narrow="1")}
    sandbox = Sandbox.create(network={"rules": rules | {API.upper(): rule(Authorization=header)}})
    call = f"{CURL} -H 'Authorization: own' https://{API}/"
    assert out(sandbox, call) == header
    out(sandbox, f"{CURL} https://{OTHER}/ http://{API}/")
    assert service.sent() == [f"Bearer {VALUE}", None, None]
    assert (service.sent("Narrow"), service.sent("Broad")) == ([None, "1", None], [None] * 3)
    assert sandbox.get_info().network["rules"][API] == rule(Authorization=header)
    assert out(Sandbox.create(), call) == "own"

    Secret.update("key", "second-value")
    assert (out(sandbox, call), service.sent()[-1]) == (header, "Bearer second-value")
    Secret.destroy("key")
    assert "does not exist" in out(sandbox, call)
    assert service.sent()[-1] == "Bearer second-value"


def test_rules_come_and_go_while_it_runs(host, service):
    E2bServer(host, "--network")
    secret = Secret.create("key", VALUE, randomized_placeholder=True)
    header = f"Bearer {Secret.fill(secret)}"
    sandbox = Sandbox.create(envs={"HEADER": header})
    calls = [f'{CURL} -H "Authorization: {it}" https://{API}/' for it in ("$HEADER", "guess")]
    sandbox.update_network({"rules": {API: rule(Authorization=f" {header}", Plain="1")}})
    assert [out(sandbox, call) for call in calls] == [header, "None"]
    assert service.sent() == [f"Bearer {VALUE}", None]
    assert sandbox.get_info().network["rules"] == {API: rule(Plain="1")}

    sandbox.update_network({"rules": {API: rule(Authorization=Secret.fill("key"))}})
    assert "does not exist" in out(sandbox, calls[0])
    sandbox.update_network({})
    out(sandbox, calls[0])
    assert service.sent()[2:] == [header]


def test_rules_stay_under_the_operators_ceiling(host, service):
    E2bServer(host, SECRET, f"--allow-request=GET {OTHER}/")
    sandbox = Sandbox.create(network={"rules": {OTHER: rule(Authorization="mine")}})
    for rules, refusal in [
        ({"evil.test": rule(A="1")}, "403.*--allow-host"),
        ({API: rule(A="1")}, "403.*--secret"),
        ({"*.example.test": rule(A="1")}, "403.*--secret"),
        ({OTHER: rule(Host="evil.test")}, "400.*routed"),
        ({OTHER: rule(X_HTTP_Method_Override="DELETE")}, "400.*routed"),
        ({OTHER: rule(A="1\r\nB: 2")}, "400.*one line"),
        ({OTHER: rule(A="${e2b.secrets.v2.1}", a="1")}, "400.*cannot repeat"),
        ({"*": rule(A="1")}, "400.*no domain"),
        ({f"{OTHER}:8443": rule(A="1")}, "400.*no domain"),
        ({"80-a.localhost:1": rule(A="1")}, "400.*no domain"),
        ({OTHER: rule(A="${e2b.identity.tokens.a}")}, "501.*workload identity"),
    ]:
        with pytest.raises(Exception, match=refusal):
            Sandbox.create(network={"rules": rules})
        with pytest.raises(Exception, match=refusal):
            sandbox.update_network({"rules": rules})
    assert out(sandbox, f"{CURL} https://{OTHER}/") == "mine"
    assert "--allow-request allows only" in out(sandbox, f"{CURL} -X DELETE https://{OTHER}/")
    assert service.lines == ["GET /"]


# Answers with the Authorization of every request so far.
RECALL = """
import http.server
seen = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        seen.append(str(self.headers["Authorization"]))
        self.do_GET()
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(" ".join(seen).encode())
http.server.HTTPServer(("", 8000), Handler).serve_forever()
"""


def start_recalling(api):
    sandbox = Sandbox.create()
    sandbox.commands.run(f"python3 -c '{RECALL}'", background=True).disconnect()
    wait_until(lambda: api.visit(sandbox, 8000).status == 200, "the web server")
    return sandbox


@pytest.mark.usefixtures("lab")
def test_a_sandbox_reaches_a_sibling_and_a_rule_is_for_that_one_alone(host):
    api = E2bServer(host, argv=[host.binary, "serve", *allow("localhost:49980")])
    meant, other = start_recalling(api), start_recalling(api)
    name, secret = meant.get_host(8000), Secret.fill(Secret.create("key", VALUE))
    sandbox = Sandbox.create()
    assert out(sandbox, f"{CURL} -X POST https://{name}/") == "None"

    sandbox.update_network({"rules": {name: rule(Authorization=secret)}})
    assert out(sandbox, f"{CURL} -X POST https://{name}/") == f"None {secret}"
    assert api.visit(meant, 8000).text == f"None {VALUE}"
    out(sandbox, f"{CURL} -X POST https://{other.get_host(8000)}/")
    out(sandbox, f"{CURL} -X POST -H 'Host: {other.get_host(8000)}' https://{name}/")
    assert api.visit(other, 8000).text == "None None"
    assert out(sandbox, f"{CURL} https://0{name}/") == "None [redacted]"


@pytest.mark.usefixtures("lab")
def test_public_addresses_do_not_include_siblings(host):
    api = E2bServer(host, "--network")
    name, sandbox = start_recalling(api).get_host(8000), Sandbox.create()
    assert out(sandbox, f"curl -s http://{name}/; echo $?") == "7"
    with pytest.raises(Exception, match=f"403.*--allow-host localhost:{api.port}"):
        sandbox.update_network({"rules": {name: rule(A="1")}})
