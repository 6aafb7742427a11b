"""`--allow-request`: a host with rules gets those requests, and no others by any way."""

import json
from urllib.parse import urlsplit

import pytest

from harness.api import CURL, SECRET, Api, basic, exchange, request, serve_api, statuses
from harness.control import enter, logs, start
from harness.lab import API, OTHER_PUBLIC, PRIVATE, PUBLIC, allow

RULES = [f"GET,HEAD {API}/issues/**", f"POST {API}/issues/*/comments"]
FLAGS = [f"--allow-request={rule}" for rule in RULES]
WEBSOCKET = ["Upgrade: websocket", "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA=="]


@pytest.fixture
def api(lab):
    return serve_api(lab, tls=(443, 8443))


@pytest.mark.portable
@pytest.mark.any_engine
def test_a_refusal_names_the_rules_and_the_log_has_each_request(host, api, gateway):
    log = host.elsewhere / "audit.jsonl"
    send = f"{CURL} -w '%{{http_code}}\n' 'https://{API}/issues/7?token=private'"
    result = host.inside(f"{send}; {send} -X DELETE", *FLAGS, *gateway, f"--audit-log={log}")
    *allowed, refusal, status = result.ok().splitlines()
    assert (allowed, status, api.lines) == (["ok", "200"], "403", ["GET /issues/7?token=private"])
    for expected in (*RULES, f"--allow-request 'DELETE {API}/issues/7'"):
        assert expected in refusal
        assert expected in result.err
    records = [
        it for it in map(json.loads, host.read(log).splitlines()) if it["event"] == "request"
    ]
    assert [(it["method"], it["host"], it["path"], it["decision"]) for it in records] == [
        ("GET", API, "/issues/7", "allowed"),
        ("DELETE", API, "/issues/7", "denied"),
    ]


def test_no_spelling_passes_a_rule(host, api):
    paths = ["/admin", "/issuesx", "/issues/../admin", "/issues/%2e%2e/admin", "/issues/..;/admin"]
    paths += ["/issues/..%2fadmin", "/issues%2F7", "/issues/a%2Fb", "/issues/%252e%252e/admin"]
    paths += ["/issues/..%5cadmin", "/issues/..\\admin", "//issues/7", "/admin?/issues/7"]
    paths += [
        "/admin#/issues/7",
        "/issues/%00",
        "/issues/7?_method=DELETE",
        "/issues/7?%5Fmethod=put",
    ]
    refused = [request(f"GET {path}") for path in paths]
    refused += [
        request(line) for line in ("get /issues/7", "OPTIONS *", "POST /issues/7/x/comments")
    ]
    overrides = [
        "X-HTTP-Method-Override: DELETE",
        "X_Method_Override: delete",
        "X-Original-URL: /admin",
    ]
    refused += [request("POST /issues/7/comments", header) for header in overrides]
    allowed = ["GET /issues", "HEAD /%69ssues/a%20b?x=../..", "POST /issues/7/comments"]
    answers, _ = exchange(host, [*refused, *map(request, allowed)], *FLAGS)
    assert statuses(answers) == [403] * len(refused) + [200] * len(allowed)
    assert api.lines == allowed


def test_each_request_of_a_connection_is_judged(host, api):
    for version in ("1.1", "2"):
        urls = f"https://{API}/{{issues,admin,issues}}"
        script = f"{CURL} --http{version} -o /tmp/#1 -w '%{{http_code}} ' '{urls}'"
        assert host.inside(script, *FLAGS).ok() == "200 403 200"
    assert set(api.lines) == {"GET /issues"}


def test_a_request_in_a_body_does_not_pass(host, api):
    inner = request("DELETE /issues/7")
    answers, _ = exchange(
        host, [request("GET /issues", f"Content-Length: {len(inner)}", body=inner)], *FLAGS
    )
    assert (statuses(answers), api.lines) == ([None], [])

    host.write("inner", inner)
    host.inside(f"{CURL} --http2 -X GET --data-binary @inner https://{API}/issues", *FLAGS).ok()
    assert (api.lines, api.sent("Connection")) == (["GET /issues"], ["close"])


def test_rules_bind_their_host_whatever_else_allows_it(host, lab, api, gateway):
    Api(lab, "other.example.test", address=OTHER_PUBLIC)
    lab.dns.records["alias.example.test"] = PUBLIC
    delete = request("DELETE /issues/7")
    cases = [
        ({}, 403),
        ({"to": f"{API}:80", "sni": None}, 403),
        ({"to": f"{API}:8443"}, 403),
        ({"to": f"{API}:8443", "send": request("GET /issues")}, 403),
        ({"to": f"{API}:80", "sni": None, "send": "SSH-2.0-OpenSSH\r\n"}, 400),
        ({"to": f"{PUBLIC}:443", "sni": API}, None),
        ({"to": f"{PUBLIC}:443"}, None),
        ({"to": f"{PUBLIC}:80", "sni": None, "send": request("DELETE /", host=PUBLIC)}, None),
        ({"to": "alias.example.test:443"}, 403),
        ({"to": "other.example.test:443", "sni": API}, None),
        ({"to": "other.example.test:80", "sni": None}, None),
        ({"to": f"{OTHER_PUBLIC}:443"}, 200),
    ]
    others = ["--network", SECRET, *allow(API, f"{API}:8443", PUBLIC)]
    answers, warnings = exchange(
        host, [{"send": delete} | it for it, _ in cases], *FLAGS, *others, *gateway
    )
    assert (statuses(answers), api.lines) == ([status for _, status in cases], [])
    assert f"it leads to {API}, which --allow-request binds" in warnings


def test_nothing_turns_into_a_tunnel_unless_a_rule_says_so(host, api):
    api.routes["/issues/live"] = lambda it: it.accept_websocket()
    api.routes["/issues/raw"] = lambda it: it.start(
        101, {"Upgrade": "raw", "Connection": "upgrade"}
    )
    websocket = request("GET /issues/live", *WEBSOCKET)
    cases = [websocket, request(f"CONNECT {API}:443"), request("GET /issues/raw", "Upgrade: raw")]
    assert statuses(exchange(host, cases, *FLAGS)[0]) == [403, 403, 502]
    assert (api.lines, api.sent("Upgrade")) == (["GET /issues/raw"], [None])

    rule = f"--allow-request=WEBSOCKET {API}/issues/live"
    assert statuses(exchange(host, [websocket], rule)[0]) == [101]


def test_a_host_with_rules_alone_keeps_its_ranges_and_encodings(host, api):
    host.inside(f"{CURL} -r 0-1 -H 'Accept-Encoding: br' https://{API}/issues", *FLAGS).ok()
    assert (api.sent("Range"), api.sent("Accept-Encoding")) == (["bytes=0-1"], ["br"])


def test_each_port_of_the_loopback_is_a_server_of_its_own(host, lab):
    local = Api(lab, address="127.0.0.1", tls=(), plain=(8080, 8081))
    script = f"{CURL} -X DELETE -o /tmp/#1 -w '%{{http_code}} ' 'localhost:{{8080,8081}}/'"
    flags = ["--allow-request=GET localhost:8080/**", *allow("localhost:8081")]
    assert (host.inside(script, *flags).ok(), local.sent("Host")) == ("403 200", ["localhost:8081"])


def test_a_wildcards_rule_binds_each_of_its_hosts_and_their_addresses(host, api):
    delete, bare = request("DELETE /issues/7"), {"to": f"{PUBLIC}:443"}
    cases = [bare | {"send": delete}, delete, request("GET /issues"), bare | {"send": delete}]
    answers, _ = exchange(host, cases, "--allow-request=GET *.example.test/issues/**", "--network")
    assert (statuses(answers), api.lines) == ([403, 403, 200, None], ["GET /issues"])


def test_rules_hold_behind_a_proxy_that_gives_no_tunnel_to_port_80(host, lab):
    proxy = Api(lab, address=PRIVATE, tls=(), plain=(3128,))
    proxy.routes[urlsplit(f"{API}:80").path] = lambda it: it.reply(b"", 403)
    host.env["HTTP_PROXY"] = f"http://me:word@{PRIVATE}:3128"
    script = f"{CURL} -o /tmp/#1 -w '%{{http_code}} ' 'http://{API}/{{issues,admin}}'"
    assert host.inside(script, *FLAGS).ok() == "200 403"
    assert proxy.lines == [f"CONNECT {API}:80", f"GET http://{API}:80/issues"]
    assert proxy.sent("Proxy-Authorization") == [basic("me", "word")] * 2


def test_allow_is_not_offered_for_a_ruled_host_and_says_that_the_rules_bind(host, api):
    start(host, *FLAGS, "--ask")
    assert enter(host, "web", f"{CURL} https://{API}:8443/issues/1").failed
    (denial,) = logs(host, "web", "denial", "question")
    assert "--allow-request binds this host" in denial["message"]
    assert "remedy" not in denial
    for rule in (f"{API}:22", API):
        result = host.tideyard("allow", "web", rule)
        assert result.failed
        assert f"the request rules still bind {rule}" in result.err
    host.tideyard("deny", "web", API).ok()
    host.tideyard("allow", "web", API).ok()
    assert enter(host, "web", f"{CURL} https://{API}/issues/1").ok() == "ok"


def test_a_refusal_does_not_wait_for_a_server_that_is_silent_in_its_handshake(host, lab, api):
    def listen(connection):
        while connection.recv(4096):
            pass

    lab.serve(listen, PUBLIC, 9443)
    case = {"to": f"{API}:9443", "send": request("DELETE /issues/7", host=f"{API}:9443")}
    answers, _ = exchange(host, [case], f"--allow-request=GET {API}:9443/issues/**")
    assert statuses(answers) == [403]
