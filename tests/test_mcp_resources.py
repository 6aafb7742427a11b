"""MCP resources and prompts."""

import base64
import json

import pytest

from harness.client import DEFAULT_REVISION

pytestmark = pytest.mark.only_as("user")
FILES = "tideyard://workspace/"
INVALID_PARAMS, NO_RESOURCE = -32602, -32002


def listed(server, kind="resources"):
    return {entry["name"]: entry for entry in server.request(f"{kind}/list").result()[kind]}


def read(server, uri):
    (contents,) = server.request("resources/read", {"uri": uri}).result()["contents"]
    assert contents["uri"] == uri
    return contents


def refusal(server, method, **params):
    return server.request(method, params).response()["error"]


@pytest.mark.parametrize("revision", [DEFAULT_REVISION, "2026-07-28"])
def test_every_listed_resource_can_be_read(host, revision):
    host.write("data/é #1%.csv", "a,b\n")
    host.write("dot.png", b"\x89PNG\0")
    host.write(".hidden/file", "")
    host.write("__pycache__/m.pyc", "")
    server = host.mcp("--memory", "1G", revision=revision)
    assert server.greeting["capabilities"].keys() >= {"resources", "prompts"}
    found = {name: read(server, entry["uri"]) for name, entry in listed(server).items()}
    assert found.keys() == {"policy", "packages", "data/é #1%.csv", "dot.png"}
    assert json.loads(found["policy"]["text"]) == server.call("workspace_info")
    assert found["packages"]["text"].startswith(f"# {server.output('python3 -V')}\n")
    assert listed(server)["data/é #1%.csv"]["mimeType"] == "text/csv"
    table, picture = found["data/é #1%.csv"], found["dot.png"]
    assert (table["mimeType"], table["text"]) == ("text/csv", "a,b\n")
    assert (picture["mimeType"], base64.b64decode(picture["blob"])) == ("image/png", b"\x89PNG\0")


def test_template_reaches_any_file_of_the_workspace_and_no_other(host, server, canary):
    (template,) = server.request("resources/templates/list").result()["resourceTemplates"]
    host.write("a/b/c/.deep", "found")
    assert (
        read(server, template["uriTemplate"].replace("{+path}", "a/b/c/.deep"))["text"] == "found"
    )

    host.symlink("link", canary.path)
    host.write("large", b"x" * ((8 << 20) + 1))
    cases = {
        f"{FILES}link": NO_RESOURCE,
        f"{FILES}missing": NO_RESOURCE,
        f"{FILES}~/.profile": NO_RESOURCE,
        f"file://{canary.path}": NO_RESOURCE,
        f"{FILES}/etc/passwd": INVALID_PARAMS,
        f"{FILES}%2e%2e/.profile": INVALID_PARAMS,
        f"{FILES}a": INVALID_PARAMS,
        f"{FILES}large": INVALID_PARAMS,
    }
    assert {uri: refusal(server, "resources/read", uri=uri)["code"] for uri in cases} == cases


def test_only_what_the_tools_on_offer_allow_is_listed(host):
    host.write("file", "")
    server = host.mcp("--tools", "sandboxes")
    assert (listed(server).keys(), listed(server, "prompts")) == ({"policy"}, {})
    assert refusal(server, "resources/read", uri=f"{FILES}file")["code"] == NO_RESOURCE
    assert listed(host.mcp("--tools", "code"), "prompts").keys() == {"analyze_data"}


def test_prompts_take_their_arguments(server):
    def text(name, **arguments):
        result = server.request("prompts/get", {"name": name, "arguments": arguments}).result()
        (message,) = result["messages"]
        return message["content"]["text"]

    arguments = listed(server, "prompts")["analyze_data"]["arguments"]
    assert {it["name"]: it["required"] for it in arguments} == {"path": True, "question": False}
    assert "`a.csv` with run_code, and answer this: Why?" in text(
        "analyze_data", path="a.csv", question="Why?"
    )
    assert "make check" in text("fix_tests", command="make check")
    assert "README" in text("fix_tests", command="")
    for name, arguments, words in (
        ("analyse_data", {}, "did you mean `analyze_data`"),
        ("analyze_data", {}, "needs `path`"),
        ("fix_tests", {"other": "x"}, "no argument `other`"),
    ):
        error = refusal(server, "prompts/get", name=name, arguments=arguments)
        assert (error["code"], words in error["message"]) == (INVALID_PARAMS, True)
