"""Who gets a secret, and that its value is nowhere that a sandbox or a log could show."""

import base64
import json
import os
from pathlib import Path

import pytest

from harness.api import BEARER, CURL, SECRET, VALUE, serve_api
from harness.lab import API
from harness.sandboxes import Launched

CALL = f"{CURL} {BEARER} https://{API}/"
RULE = f"GET {API}/open/**"


@pytest.fixture
def api(lab):
    return serve_api(lab)


def memory_of(pid):
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            if rights.startswith("rw"):
                start, end = (int(it, 16) for it in span.split("-"))
                yield os.pread(memory.fileno(), end - start, start)


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield child
            yield from descendants(child)


@pytest.mark.as_root_too
def test_the_value_is_nowhere_to_be_found(host, api):
    api.routes["/"] = lambda it: it.reply(str(it.headers).encode(), headers={"Echo": VALUE})
    log = host.elsewhere / "audit.jsonl"
    server = host.mcp(SECRET, "-vv", f"--audit-log={log}")
    search = f"""{CALL} -iv > echo 2>&1; {CURL} -u me:$KEY https://{API}/ >> echo; env
        cat /proc/[0-9]*/{{environ,cmdline,mountinfo}} 2> /dev/null | tr '\\0' '\\n'
        find . ~ /tmp /dev/shm /.tideyard -type f -readable -exec cat {{}} + > /tmp/all 2> /dev/null
        cp /tmp/all everything; cat echo"""
    results = [server.run(search), server.call("workspace_info"), server.greeting]
    results += [server.call("create_checkpoint"), server.call("read_file", path="echo")]
    server.close()
    assert api.sent()[0] == f"Bearer {VALUE}"
    assert "Bearer tideyard_" in host.read("echo")
    assert "CERTIFICATE" in host.path("everything").read_text(errors="replace")
    assert f"allowed GET {API}:443/" in server.log

    explained = host.tideyard("explain", "--json", SECRET).ok()
    files = [path.read_bytes() for path in host.root.rglob("*") if path.is_file()]
    everything = b"".join([*files, (json.dumps(results) + server.log + explained).encode()])
    for form in (VALUE.encode(), base64.b64encode(f"me:{VALUE}".encode()), b"PRIVATE KEY"):
        assert form not in everything


@pytest.mark.only_as("root")
def test_nor_is_it_in_the_memory_of_the_sandboxs_first_process(host, api):
    server = host.mcp(SECRET)
    placeholder = server.output(f"{CALL} > /dev/null; echo $KEY")
    assert any(VALUE.encode() in part for part in memory_of(server.process.pid))
    guests = list(descendants(server.process.pid))
    memory = b"".join(part for pid in guests for part in memory_of(pid))
    assert placeholder.encode() in memory
    assert VALUE.encode() not in memory
    assert {Path(f"/proc/{pid}/environ").read_bytes() for pid in guests} == {b""}


def test_a_callers_template_gets_only_the_secrets_that_it_lists_and_the_operator_has(host, api):
    host.env["SECOND"] = "second-value"
    config = host.config(
        host.elsewhere / "config.toml",
        f"""
        [templates]
        silent = {{ memory = "1G" }}
        listing = {{ secret = "KEY@{API}" }}
        more = {{ secret = "SECOND@{API}" }}
        elsewhere = {{ secret = "KEY@other.test" }}
        query = {{ secret = "KEY@{API}", secret-in-query = "KEY" }}
        command = {{ secret = "KEY@{API}", secret-from = "KEY=command:touch ran" }}
        wider = {{ allow-request = "DELETE {API}/**" }}
        unruled = {{ network = false, allow-host = "{API}" }}
        """,
    )
    flags = [f"--config={config}", SECRET, f"--allow-request=GET {API}/", "--allow-host=other.test"]
    server = host.mcp(*flags)
    for arguments in ({}, {"template": "listing"}, {"template": "silent"}):
        assert Launched(server, **arguments).output(CALL) == "ok"
    assert [login.strip() for login in api.sent()] == [f"Bearer {VALUE}"] * 2 + ["Bearer"]

    flags = dict.fromkeys(["more", "elsewhere", "query", "command"], "secret")
    for template, flag in (flags | dict.fromkeys(["wider", "unruled"], "allow-request")).items():
        error = server.error("launch_sandbox", template=template)
        assert (error.code, f"sets {flag} beyond" in error.message) == ("permission_denied", True)
    assert not (host.home / "ran").exists()


def test_explain_and_workspace_info_name_the_secrets_and_the_rules(host):
    flags = [SECRET, "--secret-from=KEY=command:touch ran", f"--allow-request={RULE}"]
    report = json.loads(host.tideyard("explain", "--json", *flags).ok())
    one_host = json.loads(host.tideyard("explain", "--json", f"--host={API}", *flags).ok())
    for row in (report["network"][0], one_host["network"][0]):
        assert (row["name"], row["origin"]) == (API, "--secret, --allow-request")
        assert {f"only the requests '{RULE}'", "it gets the secret KEY, in headers"} <= {
            *row["notes"]
        }
    (variable,) = (row for row in report["variables"] if row["name"] == "KEY")
    assert (variable["value"], variable["origin"]) == ("a placeholder", "--secret")

    info = host.mcp(*flags).call("workspace_info")
    assert (info["secrets"], info["request_rules"]) == ({"KEY": [API]}, [RULE])
    assert not (host.home / "ran").exists()


def test_a_config_file_has_the_same_keys_and_no_network_drops_them(host, api):
    del host.env["KEY"]
    host.write(host.elsewhere / "key", VALUE)
    settings = f'secret = ["KEY@{API}"]\nsecret-from = "KEY=file:key"\nallow-request = "GET {API}/"'
    config = f"--config={host.config(host.elsewhere / 'config.toml', settings)}"
    assert (host.inside(CALL, config).ok(), api.sent()) == ("ok", [f"Bearer {VALUE}"])
    assert host.inside("echo ${KEY-unset}", config, "--no-network").ok() == "unset"
