"""`--secret`: where a value goes, where it does not, and where it comes from."""

import pytest

from harness.api import (
    BEARER,
    CURL,
    SECRET,
    VALUE,
    Api,
    Handler,
    basic,
    exchange,
    request,
    serve_api,
    statuses,
)
from harness.host import TIDEYARD_FAILED
from harness.lab import API, OTHER_PUBLIC, PRIVATE, PUBLIC, allow
from harness.mocks import CompanyProxy, authority
from harness.toolchains import install_nvm

OTHER = "other.example.test"
LOGIN = "Authorization: Bearer $KEY"
REAL = f"Bearer {VALUE}"


@pytest.fixture
def api(lab):
    return serve_api(lab)


@pytest.mark.portable
@pytest.mark.any_engine
def test_the_host_gets_the_value_and_the_sandbox_a_placeholder(host, api, gateway):
    script = f"""echo $KEY
        for v in 1.1 2; do {CURL} --http$v {BEARER} -H "X-Api-Key: $KEY" https://{API}/; done
        {CURL} https://{API}/"""
    placeholder, *answers = host.inside(script, SECRET, *gateway).ok().split()
    assert placeholder.startswith("tideyard_")
    assert answers == ["ok"] * 3
    assert (api.sent(), api.sent("X-Api-Key")) == ([REAL, REAL, None], [VALUE, VALUE, None])


def test_it_is_swapped_inside_basic_as_user_and_as_password(host, api):
    host.env["SECOND"] = "second-value"
    logins = ["me:$KEY", "$KEY:", "$KEY:$SECOND", "me:other"]
    script = "\n".join(f'{CURL} -u "{login}" https://{API}/' for login in logins)
    host.inside(script, SECRET, f"--secret=SECOND@{API}").ok()
    expected = [("me", VALUE), (VALUE, ""), (VALUE, "second-value"), ("me", "other")]
    assert api.sent() == [basic(*login) for login in expected]


def test_a_placeholder_that_is_split_between_writes_is_swapped(host, api):
    placeholder = host.inside("echo $KEY", SECRET).ok()
    exchange(host, [request("GET /", "X-Api-Key: " + "$PAUSE".join(placeholder))], SECRET)
    assert api.sent("X-Api-Key") == [VALUE]


def test_bodies_paths_and_headers_that_servers_pass_on_keep_the_placeholder(host, api):
    exposed = ["Cookie", "Referer", "Origin", "User-Agent", "Via", "Forwarded", "X-Forwarded-For"]
    exposed += ["X-Amz-Meta-Note", "X-Request-Id", "Content-Type", "X_Forwarded_Host"]
    headers = " ".join(f'-H "{name}: $KEY"' for name in exposed)
    script = f'echo $KEY; {CURL} {BEARER} {headers} -d "history: $KEY" "https://{API}/$KEY?k=$KEY"'
    placeholder, answer = host.inside(script, SECRET).ok().split()
    (got,) = api.requests
    assert (answer, got.headers["Authorization"]) == ("ok", REAL)
    assert (got.target, got.body) == (
        f"/{placeholder}?k={placeholder}",
        f"history: {placeholder}".encode(),
    )
    assert [got.headers[name] for name in exposed] == [placeholder] * len(exposed)


def test_a_query_gets_the_value_where_that_is_asked_for(host, api):
    host.env["KEY"] = "a value/with&signs"
    api.routes["/"] = lambda it: it.reply(it.path.encode())
    flags = [SECRET, "--secret-in-query=KEY", f"--audit-log={host.elsewhere}/log"]
    echo = host.inside(f'{CURL} "https://{API}/?key=$KEY&b=1"', *flags).ok()
    assert api.lines == ["GET /?key=a%20value%2Fwith%26signs&b=1"]
    assert echo.startswith("/?key=tideyard_")
    assert "signs" not in echo + host.read(host.elsewhere / "log")


def test_only_the_named_variable_gets_a_placeholder(host, api):
    host.env["OTHER_API_KEY"] = "not-granted"
    variables = host.inside("env", SECRET).ok().splitlines()
    assert [it.split("=")[0] for it in variables if "=tideyard_" in it or "_API_" in it] == ["KEY"]


def test_a_users_own_login_is_not_displaced_by_a_dummy_key(host, api):
    host.env["ANTHROPIC_API_KEY"] = "not-granted"
    script = f"""{CURL} -H "Authorization: Bearer subscription" https://{API}/ > /dev/null
        env | grep -E '=tideyard_|API_KEY' | cut -d= -f1"""
    assert host.inside(script, SECRET).ok() == "KEY"
    assert api.sent() == ["Bearer subscription"]
    assert VALUE not in str(api.requests[0].headers)


@pytest.mark.needs("node")
def test_a_file_that_the_sandbox_would_see_once_replaced_is_refused(host, api):
    in_toolchain = host.write(install_nvm(host) / "lib/node_modules/key", VALUE)
    # The lab has its own /etc/hosts, of one line.
    for file in ("/etc/hosts", in_toolchain):
        result = host.outside(host.run_argv("true", SECRET, f"--secret-from=KEY=file:{file}"))
        assert result.code == TIDEYARD_FAILED, file
        assert f"{file} is in a system or toolchain directory" in result.err


def test_another_allowed_host_gets_the_placeholder_and_stays_unopened(host, lab, api, gateway):
    other = Api(lab, OTHER, address=OTHER_PUBLIC)
    api.routes["/away"] = lambda it: it.reply(b"", 302, {"Location": f"https://{OTHER}/"})
    script = f"""echo $KEY; {CURL} -v {BEARER} https://{OTHER}/
        {CURL} {BEARER} --location-trusted https://{API}/away"""
    result = host.inside(script, SECRET, *allow(OTHER), *gateway)
    assert other.sent() == [f"Bearer {result.ok().split()[0]}"] * 2
    assert api.sent() == [REAL]
    assert "issuer: CN=Tideyard test CA" in result.err


def test_each_secret_goes_to_its_own_hosts(host, lab):
    api = serve_api(lab, API, OTHER)
    host.env["SECOND"] = "second-value"
    script = f'for h in {API} {OTHER}; do {CURL} -H "A: $KEY" -H "B: $SECOND" https://$h/; done'
    host.inside(script, SECRET, f"--secret=SECOND@{OTHER},localhost:1").ok()
    assert [it == VALUE for it in api.sent("A")] == [True, False]
    assert [it == "second-value" for it in api.sent("B")] == [False, True]


def test_the_sni_the_host_and_the_address_must_agree(host, lab, gateway):
    api = serve_api(lab, API, OTHER)
    plain = request("GET /", LOGIN)
    cases = [
        (request("GET /", LOGIN, host=OTHER), 403),
        (request("GET /", LOGIN, host=f"{API}:8443"), 403),
        (request("GET /", LOGIN, host=f"{API}@{OTHER}"), None),
        (request("GET /", LOGIN, f"Host: {OTHER}"), None),
        (request(f"GET http://{OTHER}/", LOGIN), 403),
        (request(f"CONNECT {API}:443", LOGIN), 403),
        ({"send": plain, "sni": OTHER}, None),
        ({"send": plain, "sni": PUBLIC}, None),
        ({"send": plain, "to": f"{OTHER}:443", "sni": API}, None),
        ({"send": plain, "to": f"{PUBLIC}:443", "sni": API}, None),
        (request("GET /twin", LOGIN, host=f"{API.upper()}.:443"), 200),
    ]
    answers, _ = exchange(host, [it for it, _ in cases], SECRET, "--network", *gateway)
    assert statuses(answers) == [status for _, status in cases]
    assert (api.lines, api.sent(), api.sent("Host")) == (["GET /twin"], [REAL], [f"{API}:443"])

    forged = host.inside(
        f'{CURL} --http2 {BEARER} -H "Host: {OTHER}" https://{API}/', SECRET, *gateway
    )
    assert "its Host is not the one that was dialled" in forged.ok()
    assert len(api.requests) == 1


def test_a_request_of_ambiguous_length_goes_nowhere(host, api):
    chunked, inner = "Transfer-Encoding: chunked", "0\r\n\r\n"
    lengths = [
        ("Content-Length: 5", chunked),
        (chunked, "Content-Length: 5"),
        ("Content-Length: 5", "Content-Length: 0"),
        ("Content-Length: +5",),
        ("Transfer-Encoding: gzip, chunked",),
        ("Transfer-Encoding : chunked",),
        ("Transfer_Encoding: chunked", "Content-Length: 5"),
        (chunked,),
    ]
    cases = [request("POST /", LOGIN, *headers, body=inner) for headers in lengths]
    answers, warnings = exchange(host, cases, SECRET)
    assert statuses(answers) == [None] * 7 + [200]
    assert api.sent() == [REAL]
    assert "unclear length" in warnings


@pytest.mark.parametrize("fault", ["unknown issuer", "another name"])
def test_a_server_with_a_bad_certificate_gets_nothing(host, lab, fault):
    name, certifier = (
        (API, authority.__wrapped__()) if fault == "unknown issuer" else ("a.test", None)
    )
    api = serve_api(lab, name, certifier=certifier)
    result = host.inside(f"{CURL} -ki {BEARER} https://{name}/", f"--secret=KEY@{name}")
    assert (result.ok().split()[1], api.requests) == ("502", [])
    assert "certificate is not trusted" in result.err


def test_a_sandbox_cannot_add_to_the_roots_that_its_gateway_trusts(host, lab):
    stranger = authority.__wrapped__()
    api = serve_api(lab, certifier=stranger)
    host.env["SSL_CERT_FILE"] = str(host.write("roots.pem", authority().bundle))
    host.env["SSL_CERT_DIR"] = str(host.workspace)
    host.write("stranger.pem", stranger.bundle)
    script = f"cat stranger.pem >> roots.pem; {CURL} -i {BEARER} https://{API}/"
    assert (host.inside(script, SECRET).ok().split()[1], api.requests) == ("502", [])


def test_plain_http_carries_the_value_only_to_the_loopback(host, lab, api, gateway):
    local = Api(lab, address="127.0.0.1", tls=(), plain=(8080,))
    script = (
        f"echo $KEY; {CURL} {BEARER} http://{API}/ http://localhost:8080/ http://127.0.0.1:8080/"
    )
    result = host.inside(script, f"{SECRET},localhost:8080", *gateway)
    assert (api.sent(), local.sent()) == ([f"Bearer {result.ok().split()[0]}"], [REAL, REAL])
    assert f"KEY was not sent to {API}:80, since the request is plain HTTP" in result.err


def test_a_companys_proxy_carries_it_unread(host, lab, api, gateway):
    proxy = CompanyProxy(lab, PUBLIC)
    lab.serve(proxy.handle, PRIVATE, 3128)
    del lab.dns.records[API]
    host.env["HTTPS_PROXY"] = f"http://me:word@{PRIVATE}:3128"
    assert host.inside(f"{CURL} {BEARER} https://{API}/", SECRET, *gateway).ok() == "ok"
    assert (api.sent(), api.sent("Proxy-Authorization")) == ([REAL], [None])
    assert [head.split()[:2] for head in proxy.heads] == [["CONNECT", f"{API}:443"]]


def test_a_file_is_read_again_and_its_earlier_value_still_scrubbed(host, api):
    del host.env["KEY"]
    file = host.write(host.elsewhere / "key", f"{VALUE}\n")

    def rotate(handler):
        file.write_text("rotated-value")
        handler.reply(b"")

    api.routes = {"/rotate": rotate, "/old": lambda it: it.reply(VALUE.encode())}
    script = f"echo $KEY; {CURL} {BEARER} https://{API}/rotate https://{API}/old"
    placeholder, echo = host.inside(script, SECRET, f"--secret-from=KEY=file:{file}").ok().split()
    assert (api.sent(), echo) == ([REAL, "Bearer rotated-value"], placeholder)


def test_a_command_runs_once_and_again_after_a_401(host, api):
    api.routes["/expired"] = lambda it: it.reply(b"", 401)
    # What the sandbox plants on the user's PATH must not run on the host.
    host.prepend_path(host.write("bin/wc", "#!/bin/sh\necho planted", 0o755).parent)
    command = "echo >> runs; echo token-$(wc -l < runs)"
    script = f"{CURL} {BEARER} https://{API}/{{,,expired,,}}"
    host.inside(script, SECRET, f"--secret-from=KEY=command:{command}").ok()
    assert api.sent() == ["Bearer token-1"] * 3 + ["Bearer token-2"] * 2
    assert (host.home / "runs").exists()


def test_a_command_that_fails_stops_only_the_requests_that_need_it(host, api):
    source = f"--secret-from=KEY=command:echo {VALUE}; echo {VALUE} >&2; exit 3"
    answers, warnings = exchange(host, [request("GET /", LOGIN), request("GET /")], SECRET, source)
    assert (statuses(answers), api.sent()) == ([502, 200], [None])
    assert "the command gives no value for KEY: it ended with exit status: 3" in warnings
    assert VALUE not in answers[0] + warnings


def test_what_cannot_work_is_refused_by_name(host):
    host.env |= {"KEY": VALUE, "TWIN": VALUE, "LINES": f"{VALUE}\nmore"}
    host.write("key", VALUE)
    host.symlink("link", host.write(host.elsewhere / "key", VALUE))
    for flags, expected in [
        (["--secret=KEY"], "write NAME@HOST"),
        (["--secret=KEY@*"], "only to hosts that are named"),
        (["--secret=KEY@localhost"], "needs a port"),
        ([f"--secret=UNSET@{API}"], "--secret UNSET: that variable is not set"),
        ([f"--secret=LINES@{API}"], "not one line"),
        ([SECRET, "--env=KEY"], "--env sets KEY too"),
        ([SECRET, "--env=TWIN"], "--env TWIN holds the same value"),
        ([SECRET, f"--env=HEADER=Bearer {VALUE}"], "--env HEADER holds the same value"),
        ([SECRET, "--no-network"], "--no-network contradicts"),
        ([SECRET, "--isolation=landlock"], "cannot honour --secret"),
        (["--secret=KEY@localhost:8080", "--publish=8080:9000"], "into the sandbox"),
        (["--secret-from=KEY=command:true"], "there is no such secret"),
        (["--secret-in-query=KEY"], "there is no such secret"),
        ([SECRET, "--secret-from=KEY=vault:x"], "write NAME=file:PATH"),
        ([SECRET, "--secret-from=KEY=file:missing"], "No such file"),
        ([SECRET, "--secret-from=KEY=file:key"], "is in the workspace"),
        ([SECRET, "--secret-from=KEY=file:link"], "is in the workspace"),
        ([f"--allow-request=GET {API}"], "add a path"),
        ([f"--allow-request={API}/**"], "write 'METHOD HOST/PATH'"),
        ([f"--allow-request=GET {API}/a?b=c"], "leave out the query"),
        ([f"--allow-request=CONNECT {API}/**"], "CONNECT"),
        ([f"--allow-request=* {API}/**", "--isolation=landlock"], "cannot honour --allow-request"),
    ]:
        result = host.outside(host.run_argv("true", *flags))
        assert result.code == TIDEYARD_FAILED, flags
        assert expected in result.err
        assert VALUE not in result.err


def test_a_server_that_drops_an_unused_connection_is_dialled_again(host, lab, api):
    dropped = []

    def drop_the_first(connection):
        with api.context.wrap_socket(connection, server_side=True) as secured:
            if dropped:
                Handler(secured, ("lab", 0), api)
            dropped.append(True)

    lab.serve(drop_the_first, PUBLIC, 9443)
    client = f"""import http.client, os, time
connection = http.client.HTTPSConnection("{API}", 9443)
connection.connect()
time.sleep(2.1)
connection.request("GET", "/", headers={{"Authorization": "Bearer " + os.environ["KEY"]}})
print(connection.getresponse().status)"""
    assert host.inside(["python3", "-c", client], f"{SECRET}:9443").ok().strip() == "200"
    assert api.sent() == [REAL]
