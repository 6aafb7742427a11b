"""What comes back from a secret's host: every protocol passes, and the value never does."""

import base64
import gzip
import hashlib
import json
import os
import re
import threading
import zlib
from pathlib import Path
from urllib.parse import quote

import pytest

from harness.api import BEARER, CURL, SECRET, VALUE, Api, basic, serve_api
from harness.host import PROBES, probe, python
from harness.lab import API
from harness.observe import PATIENCE

ECHO = f"<{VALUE}>".encode()


@pytest.fixture
def api(lab):
    return serve_api(lab)


def fetch(host, paths, *flags, options=BEARER):
    """Returns the placeholder, what curl gets from each path, and the warnings."""
    script = "; ".join(f"echo ===; {CURL} {options} https://{API}{path}" for path in paths)
    result = host.inside(f"echo $KEY; {script}; true", SECRET, *flags)
    assert VALUE not in result.out + result.err
    placeholder, *answers = (part.strip() for part in result.ok().split("==="))
    return placeholder, answers, result.err


@pytest.mark.parametrize(
    ("version", "flags"),
    [("1.1", []), ("2", []), ("1.1", [f"--secret-from=KEY=command:echo {VALUE}"])],
    ids=["http1", "http2", "of another length"],
)
def test_an_echo_gets_the_placeholder_back(host, api, version, flags):
    def coded(coding, body):
        return lambda it: it.reply(body, headers={"Content-Encoding": coding})

    def in_bytes(data):
        return [bytes([byte]) for byte in data]

    padding = b" " * 70_000
    api.routes = {
        "/whole": lambda it: it.reply(ECHO),
        "/long": lambda it: it.reply(padding + ECHO + padding),
        "/unmeasured": lambda it: (it.start(200, {"Connection": "close"}), it.wfile.write(ECHO)),
        "/bytes": lambda it: it.stream(in_bytes(ECHO)),
        "/gzip": coded("gzip", gzip.compress(ECHO)),
        "/members": coded("gzip", gzip.compress(ECHO[:9]) + gzip.compress(ECHO[9:])),
        "/deflate": coded("deflate", zlib.compress(ECHO)),
        "/both": lambda it: it.stream(in_bytes(gzip.compress(ECHO)), {"Content-Encoding": "gzip"}),
    }
    options = f"--http{version} --compressed {BEARER}"
    placeholder, answers, errors = fetch(host, api.routes, *flags, options=options)
    (warning,) = errors.splitlines()
    assert f"a response from {API}:443 was changed" in warning
    assert answers == [f"<{placeholder}>"] * len(api.routes)


def test_the_escapes_of_common_libraries_are_recognised(host, api):
    value = host.env["KEY"] = "wJalrXUtnFEMI/K7MDENG+bPxRfiCYzz9Q=="
    forms = [quote(value), value.replace("=", r"\u003d"), value.replace("+", r"\u002B")]
    api.routes["/"] = lambda it: it.reply(" ".join(forms).encode())
    placeholder, (answer,), _ = fetch(host, ["/"])
    assert [it[: len(value)] for it in answer.split()] == [placeholder] * len(forms)


def test_a_changed_download_causes_one_warning(host, api):
    host.env["KEY"] = "postgres"
    api.routes["/compose"] = lambda it: it.reply(b"image: postgres:16")
    server = host.mcp(SECRET)
    results = [server.run(f"{CURL} https://{API}/{it}") for it in ("other", "compose", "compose")]
    assert ["was changed" in str(it.get("warnings")) for it in results] == [False, True, False]
    assert ["image: tideyard_" in it["output"] for it in results] == [False, True, True]


def test_the_head_and_the_trailers_are_scrubbed(host, api):
    headers = {"Location": f"/next?key={VALUE}", f"X-{VALUE}": "1"}
    api.routes = {
        "/head": lambda it: it.reply(b"", 302, headers, reason=VALUE),
        "/trailer": lambda it: it.stream([b"x"], {"Trailer": "Echo"}, f"Echo: {VALUE}\r\n"),
    }
    options = f"--http1.1 --raw -i -H 'TE: trailers' {BEARER}"
    placeholder, (head, trailer), _ = fetch(host, api.routes, options=options)
    assert f"Location: /next?key={placeholder}" in head
    assert f"echo: {placeholder}" in trailer.lower()


def test_the_basic_form_is_scrubbed_also_in_a_later_response(host, api):
    api.routes["/"] = lambda it: it.reply(api.sent()[0].encode())
    script = f"echo $KEY; {CURL} -u me:$KEY https://{API}/; echo; {CURL} https://{API}/"
    placeholder, at_once, later = host.inside(script, SECRET).ok().splitlines()
    assert (api.sent()[0], at_once) == (basic("me", VALUE), basic("me", placeholder))
    assert placeholder[:-1].encode() in base64.b64decode(later.split()[1])


def test_no_range_or_encoding_gets_an_echo_past_it(host, api):
    api.routes = {
        "/range": lambda it: it.reply(ECHO[:-3], 206, {"Content-Range": "bytes 0-9/99"}),
        "/brotli": lambda it: it.reply(ECHO[::-1], headers={"Content-Encoding": "br"}),
        "/twice": lambda it: it.reply(ECHO[::-1], headers={"Content-Encoding": "gzip, gzip"}),
        "/transfer": lambda it: it.stream([ECHO[::-1]], {"Transfer-Encoding": "gzip, chunked"}),
        "/cut": lambda it: (
            it.start(200, {"Content-Length": 99, "Connection": "close"}),
            it.wfile.write(ECHO[:-3]),
        ),
        "/utf-16": lambda it: it.reply(ECHO.decode().encode("utf-16-be")),
    }
    tricks = ["Range: bytes=0-9", "Request-Range: bytes=0-9", "Accept-Charset: cp500", "TE: gzip"]
    options = " ".join([BEARER, "--http1.1 --compressed", *(f"-H '{it}'" for it in tricks)])
    placeholder, (*refused, cut, wide), warnings = fetch(host, api.routes, options=options)
    assert [answer.startswith("tideyard: GET") for answer in refused] == [True] * 4
    assert (cut.strip("<"), wide.replace("\0", "")) == ("", f"<{placeholder}>")
    assert "could not be recognised" in warnings
    assert set(api.sent("Accept-Encoding")) == {"identity"}
    assert {value for it in tricks for value in api.sent(it.split(":")[0])} == {None}


@pytest.mark.parametrize(("version", "coding"), [("1.1", "identity"), ("2", "deflate")])
def test_each_event_arrives_before_the_next_is_sent(host, api, gateway, version, coding):
    received, packer = threading.Semaphore(0), zlib.compressobj()

    def events():
        for text in ("one", VALUE[:-1], VALUE):
            event = f"data: {text}\n\n".encode()
            yield packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) if is_packed else event
            assert received.acquire(timeout=PATIENCE)
        yield packer.flush() if is_packed else b"\n"

    is_packed = coding == "deflate"
    headers = {"Content-Type": "text/event-stream", "Content-Encoding": coding}
    api.routes["/"] = lambda it: it.stream(events(), headers)
    script = f"{CURL} --http{version} -N {BEARER} https://{API}/"
    client, lines = host.spawn(host.run_argv(script, SECRET, *gateway)), []
    for line in filter(bytes.strip, client.stdout):
        lines.append(line.decode().strip()[:15])
        received.release()
    assert (client.wait(), lines) == (0, ["data: one", f"data: {VALUE[:9]}", "data: tideyard_"])


def test_each_side_negotiates_its_protocol_by_itself(host, api):
    for offered in ("http/1.1", "h2"):
        api.speak(offered)
        for version in ("1.1", "2"):
            options = f"--http{version} {BEARER} -o /dev/null -w '%{{http_version}} %{{http_code}}'"
            assert fetch(host, ["/"], options=options)[1] == [f"{version} 200"]
    assert [it.protocol for it in api.requests] == ["http/1.1"] * 2 + ["h2"] * 2
    assert api.sent() == [f"Bearer {VALUE}"] * 4


def test_a_connection_is_kept_and_a_closed_one_replaced(host, api):
    api.routes["/last"] = lambda it: it.reply(b"ok\n", headers={"Connection": "close"})
    script = f"{CURL} --http1.1 {BEARER} -w '%{{num_connects}}\n' https://{API}/{{a,b,last,c}}"
    assert host.inside(script, SECRET).ok().split() == ["ok", "1"] + ["ok", "0"] * 3
    assert api.connections == 2


def test_streams_of_http2_run_at_once_against_a_server_of_http1(host, api):
    together = threading.Barrier(8)
    api.routes["/"] = lambda it: (together.wait(PATIENCE), it.reply(b"ok\n"))
    script = f"{CURL} --http2 --parallel -H 'Cookie: a=1' -H 'Cookie: b=2' 'https://{API}/?[1-8]'"
    assert host.inside(script, SECRET).ok().split() == ["ok"] * 8
    assert set(api.sent("Cookie")) == {"a=1; b=2"}


@pytest.mark.needs("node")
@pytest.mark.parametrize("url", [f"https://{API}", "http://127.0.0.1:8080"])
def test_grpc_streams_both_ways_with_trailers(host, lab, api, url):
    api.speak("h2", "http/1.1")
    lab.serve(api.handle_plain, "127.0.0.1", 8080)
    host.write("client.mjs", (PROBES / "grpc_client.mjs").read_text())
    seen = json.loads(host.inside(["node", "client.mjs", url], f"{SECRET},localhost:8080").ok())
    login = f"Bearer {seen['key']}"
    assert seen["body"] == f"\0\0\0\0\x06ask-re\0\0\0\0{chr(len(login))}{login}"
    assert seen["trailers"] == {"grpc-status": "0", "grpc-message": login}
    assert (api.sent(), api.sent("te")) == ([f"Bearer {VALUE}"], ["trailers"])
    assert api.requests[0].trailers == {"checksum": "1"}


def test_a_websocket_gets_the_value_and_its_messages_are_scrubbed(host, api):
    long = b"." * ((1 << 20) - 9)

    def talk(handler):
        handler.accept_websocket()
        handler.send_frame(0x81, handler.rfile.read(8)[-2:])
        for first, payload in [
            (0x01, ECHO[:9]),
            (0x89, ECHO),
            (0x80, ECHO[9:]),
            (0x82, long + ECHO),
        ]:
            handler.send_frame(first, payload)

    api.routes = {
        "/": talk,
        "/compressed": lambda it: (
            it.accept_websocket(),
            it.rfile.read(8),
            it.send_frame(0xC1, ECHO),
        ),
    }
    api.speak("h2", "http/1.1")
    key, messages = json.loads(host.inside(probe("websocket_client", API, "/"), SECRET).ok())
    assert messages == ["hi", f"<{key}>", f"<{key}>", f"{long.decode()}<{key}>"]
    assert (api.sent(), api.sent("Sec-WebSocket-Extensions")) == ([f"Bearer {VALUE}"], [None])

    cut = host.inside(probe("websocket_client", API, "/compressed"), SECRET)
    assert json.loads(cut.ok())[1] == []
    assert "a WebSocket to" in cut.err


@pytest.mark.parametrize(("version", "mode"), [("1.1", "proxy"), ("2", "transparent")])
def test_large_bodies_pass_both_ways_in_little_memory(host, api, version, mode):
    size = 48 << 20
    host.write("body", body := os.urandom(size))
    api.routes["/"] = lambda it: it.reply(it.body)
    server = host.mcp(SECRET, f"--network-mode={mode}")

    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    send = f"curl -sS --http{version} {BEARER} https://{API}/"
    server.output(send)
    before = peak()
    digest = server.output(f"{send} --data-binary @body | sha1sum")
    assert digest.split()[0] == hashlib.sha1(body).hexdigest()
    assert peak() - before < size / 3


def test_a_response_that_was_cut_does_not_pass_for_a_whole_one(host, api):
    def cut(handler):
        handler.start(200, {"Transfer-Encoding": "chunked", "Connection": "close"})
        handler.wfile.write(b"5\r\npart\n\r\n")

    api.routes["/"] = cut
    for version in ("1.1", "2"):
        assert host.inside(f"{CURL} --http{version} https://{API}/", SECRET).failed
    assert len(api.requests) == 2


def test_a_client_that_has_finished_sending_gets_its_answer(host, lab, gateway):
    host.env["KEY"] = VALUE
    local = Api(lab, address="127.0.0.1", tls=(), plain=(8080,))
    source = """if 1:
        import socket
        client = socket.create_connection(("127.0.0.1", 8080))
        client.sendall(b"GET / HTTP/1.1\\r\\nHost: localhost:8080\\r\\n\\r\\n")
        client.shutdown(socket.SHUT_WR)
        print(client.makefile().read())"""
    assert host.inside(python(source), "--secret=KEY@localhost:8080", *gateway).ok().endswith("ok")
    assert local.lines == ["GET /"]
