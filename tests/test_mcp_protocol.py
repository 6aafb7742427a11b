"""The MCP server on the wire: revisions, the tool list, bad messages, and calls in flight."""

import json
import signal

import pytest
from jsonschema import Draft202012Validator

from harness.client import DEFAULT_REVISION, HANDSHAKE_REVISIONS, REVISIONS, Client, text_of
from harness.observe import PATIENCE, Sleeper, peak_memory, wait_until

TERMINAL_TOOLS = {
    "run_command",
    "start_process",
    "read_output",
    "send_input",
    "stop_process",
    "list_processes",
    "workspace_info",
}
FILE_TOOLS = {
    "read_file",
    "write_file",
    "edit_file",
    "list_directory",
    "make_directory",
    "remove_path",
}
SANDBOX_TOOLS = {
    "launch_sandbox",
    "execute_command",
    "list_sandboxes",
    "extend_sandbox",
    "terminate_sandbox",
    "snapshot_sandbox",
    "push_file",
    "pull_file",
}
MIB = 1 << 20
PARSE_ERROR, INVALID_REQUEST, UNKNOWN_METHOD, INVALID_PARAMS = -32700, -32600, -32601, -32602
# For tests of the protocol alone, where it makes no difference who runs the server.
once = pytest.mark.only_as("user")


def assert_goes_on(server):
    assert server.output("echo alive") == "alive"


def answer_to(server, line):
    server.send_bytes(line + b"\n")
    return server.strays.get(timeout=PATIENCE)


def progress_of(server):
    return [n["params"] for n in server.notifications if n["method"] == "notifications/progress"]


@once
@pytest.mark.parametrize("revision", HANDSHAKE_REVISIONS)
def test_handshake_agrees_on_the_clients_revision(host, revision):
    server = host.mcp(revision=revision)
    assert server.greeting["protocolVersion"] == revision
    assert server.greeting["serverInfo"]["name"] == "tideyard"
    assert "tools" in server.greeting["capabilities"]
    assert server.request("ping").result() == {}
    assert_goes_on(server)


@once
def test_handshake_offers_a_known_revision_for_an_unknown_one(host):
    with Client(host.spawn(host.mcp_argv()), DEFAULT_REVISION) as server:
        assert server.initialize("2023-01-01")["protocolVersion"] in REVISIONS


@once
def test_newest_revision_has_discovery_and_cacheable_lists(host):
    server = host.mcp(revision="2026-07-28")
    assert "2026-07-28" in server.greeting["supportedVersions"]
    assert server.greeting["instructions"]
    assert {"ttlMs", "cacheScope", "resultType"} <= server.request("tools/list").result().keys()
    assert_goes_on(server)


@once
def test_newest_revision_needs_no_greeting(host):
    with Client(host.spawn(host.mcp_argv()), "2026-07-28") as server:
        assert_goes_on(server)


@once
def test_every_tool_is_fully_described(server):
    assert server.tools.keys() >= TERMINAL_TOOLS | FILE_TOOLS | SANDBOX_TOOLS | {"run_code"}
    for tool in server.tools.values():
        assert tool["description"]
        assert isinstance(tool["annotations"]["readOnlyHint"], bool)
        assert tool["inputSchema"]["additionalProperties"] is False
        for schema in (tool["inputSchema"], tool["outputSchema"]):
            Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object"


@once
def test_annotations_tell_reading_from_writing(server):
    read_only = {name for name, tool in server.tools.items() if tool["annotations"]["readOnlyHint"]}
    assert read_only >= {"read_file", "list_directory", "read_output", "workspace_info"}
    assert not read_only & {"run_command", "write_file", "edit_file", "remove_path", "send_input"}
    assert read_only & SANDBOX_TOOLS == {"list_sandboxes"}


@once
def test_descriptions_and_input_schemas_fit_in_20_kb(server):
    parts = [[tool["description"], tool["inputSchema"]] for tool in server.tools.values()]
    assert len(json.dumps(parts, separators=(",", ":")).encode()) < 20_000


@once
def test_instructions_describe_the_real_policy(host):
    writable = host.mcp().greeting["instructions"]
    read_only = host.mcp("--sandbox-mode", "read-only").greeting["instructions"]
    assert str(host.workspace) in writable
    assert "network" in writable.lower()
    assert "read-only" in read_only
    assert read_only != writable


@once
def test_tools_flag_selects_groups(host):
    assert host.mcp("--tools", "terminal,files").tools.keys() >= TERMINAL_TOOLS | FILE_TOOLS
    assert not host.mcp("--tools", "terminal").tools.keys() & FILE_TOOLS
    assert host.mcp("--tools", "code").tools.keys() == {"run_code"}
    assert host.mcp("--tools", "sandboxes").tools.keys() == SANDBOX_TOOLS
    server = host.mcp("--tools", "files")
    assert server.tools.keys() == FILE_TOOLS
    hidden = {"name": "run_command", "arguments": {"command": "touch ran"}}
    assert server.request("tools/call", hidden).response()["error"]["code"] == INVALID_PARAMS
    assert not host.path("ran").exists()


@once
@pytest.mark.parametrize("groups", ["files,frobnicate", ""])
def test_unknown_or_empty_tool_group_is_refused(host, groups):
    result = host.tideyard("mcp", "--tools", groups)
    assert result.code == 2
    assert "--tools" in result.err


@once
def test_text_form_is_plain_and_complete(server):
    call = server.begin("run_command", {"command": "printf 'a \"b\"\\nc\\n'; exit 37"})
    text = text_of(call.request.result())
    assert 'a "b"\nc' in text
    assert "37" in text


@once
def test_unknown_tool_and_method(server):
    error = server.request("tools/call", {"name": "frobnicate"}).response()["error"]
    assert error["code"] == INVALID_PARAMS
    assert "frobnicate" in error["message"]
    assert server.request("frob/nicate").response()["error"]["code"] == UNKNOWN_METHOD
    assert_goes_on(server)


@once
def test_every_tool_refuses_an_unknown_argument(server):
    samples = {"string": "x", "integer": 1, "number": 1, "array": ["x"]}
    for name, tool in server.tools.items():
        schema = tool["inputSchema"]
        required = {k: samples[schema["properties"][k]["type"]] for k in schema.get("required", [])}
        error = server.error(name, **required, frobnicate=1)
        assert (name, error.code) == (name, "invalid_argument")
        assert "frobnicate" in error.message


@once
def test_arguments_may_be_left_out_where_none_is_required(server):
    assert not server.request("tools/call", {"name": "workspace_info"}).result().get("isError")


@once
@pytest.mark.parametrize(
    "line", [b"not json", b'{"jsonrpc": "2.0", "id": 9, "method": ', b'"\xff\xfe"', b"\x00"]
)
def test_malformed_json_gets_a_parse_error(server, line):
    answer = answer_to(server, line)
    assert (answer["id"], answer["error"]["code"]) == (None, PARSE_ERROR)
    assert_goes_on(server)


@once
def test_malformed_json_before_the_handshake(host):
    with Client(host.spawn(host.mcp_argv()), DEFAULT_REVISION) as server:
        assert answer_to(server, b"{oops")["error"]["code"] == PARSE_ERROR
        server.greet()
        assert_goes_on(server)


@once
@pytest.mark.parametrize("line", [b"42", b"[]", b"{}", b'{"jsonrpc":"2.0","id":"x","method":7}'])
def test_json_that_is_no_request_is_refused(server, line):
    assert answer_to(server, line)["error"]["code"] == INVALID_REQUEST
    assert_goes_on(server)


@once
@pytest.mark.parametrize("params", [{}, {"name": 7}, {"name": "run_command", "arguments": "ls"}])
def test_malformed_call_is_answered_under_its_id(server, params):
    error = server.request("tools/call", params).response()["error"]
    assert error["code"] == INVALID_PARAMS
    assert_goes_on(server)


@once
def test_blank_lines_and_split_messages_are_fine(server):
    server.send_bytes(b'\n\r\n{"jsonrpc": "2.0", "id": "split", ')
    assert answer_to(server, b'"method": "ping"}\r') == {
        "jsonrpc": "2.0",
        "id": "split",
        "result": {},
    }


@once
def test_message_over_64_mib_is_refused_without_being_kept(host, server):
    before = peak_memory(server.process.pid)
    server.send_bytes(b'{"jsonrpc":"2.0","id":"big","method":"tools/call","params":')
    server.send_bytes(b'{"name":"write_file","arguments":{"path":"big","content":"')
    for _ in range(300):
        server.send_bytes(b"x" * MIB)
    assert "64 MiB" in answer_to(server, b'"}}}')["error"]["message"]
    assert_goes_on(server)
    assert server.strays.empty()
    assert not host.path("big").exists()
    assert peak_memory(server.process.pid) - before < 200 * MIB


@once
def test_message_just_under_64_mib_is_served(host, server):
    size = 64 * MIB - 1024
    assert server.call("write_file", path="big", content="x" * size)["size"] == size
    assert host.path("big").stat().st_size == size


def nested_ping(depth):
    # The message, its params and their _meta are the first three levels.
    nest = b"[" * (depth - 3) + b"]" * (depth - 3)
    return b'{"jsonrpc":"2.0","id":"deep","method":"ping","params":{"_meta":{"x":%s}}}' % nest


@once
@pytest.mark.parametrize("depth", [129, 1_000_000])
def test_message_nested_over_128_deep_is_refused(server, depth):
    assert "128" in answer_to(server, nested_ping(depth))["error"]["message"]
    assert_goes_on(server)


@once
def test_nesting_under_the_limit_and_brackets_in_strings_are_served(server):
    assert "result" in answer_to(server, nested_ping(120))
    assert server.output("cat", stdin='\\"' + "[{" * 500) == '\\"' + "[{" * 500


@once
def test_unknown_ids_and_notifications_are_ignored(server):
    server.notify("notifications/cancelled", {"requestId": 98765})
    server.notify("notifications/frobnicated")
    server.send({"id": 98765, "result": {}})
    assert_goes_on(server)
    assert server.strays.empty()


@once
def test_string_and_number_ids_are_different_ids(server):
    calls = [server.begin("run_command", {"command": f"echo {i!r}x"}, id=i) for i in (70, "70")]
    assert [call.data()["output"] for call in calls] == ["70x\n", "70x\n"]
    assert server.strays.empty()


def test_calls_run_concurrently(server):
    server.output("mkfifo /tmp/meet")
    reader = server.begin("run_command", {"command": "cat /tmp/meet"})
    server.output("echo met > /tmp/meet")
    assert reader.data()["output"] == "met\n"


def test_many_calls_at_once_each_get_their_own_output(server):
    calls = [server.begin("run_command", {"command": f"seq {n}"}) for n in range(1, 101)]
    assert [len(call.data()["output"].split()) for call in calls] == list(range(1, 101))


@pytest.mark.parametrize("revision", [DEFAULT_REVISION, "2026-07-28"])
def test_cancelling_a_call_ends_its_process_tree_and_no_other(host, revision):
    server = host.mcp(revision=revision)
    cancelled, bystander = Sleeper(), Sleeper()
    server.start(bystander)
    script = f"trap '' TERM; setsid {cancelled} & ({cancelled} &); {cancelled}"
    call = server.begin("run_command", {"command": script})
    cancelled.wait_started(3)
    call.request.cancel()
    cancelled.assert_gone()
    assert bystander.pids()
    assert_goes_on(server)


def test_cancelling_a_read_leaves_the_process_running(server):
    process_id = server.start("read line; echo got $line")
    server.begin("read_output", {"process_id": process_id, "wait_seconds": 30}).request.cancel()
    server.call("send_input", process_id=process_id, text="it\n")
    assert server.finish(process_id) == ("got it\n", 0)


@once
@pytest.mark.parametrize("revision", [DEFAULT_REVISION, "2026-07-28"])
def test_progress_is_reported_only_where_asked_for(host, revision):
    server = host.mcp(revision=revision)
    arguments = {"command": "until test -e done; do echo working; sleep 0.1; done"}
    silent = server.begin("run_command", arguments)
    call = server.begin("run_command", arguments, meta={"progressToken": "job"})
    wait_until(lambda: len(progress_of(server)) >= 2, "two progress reports")
    host.write("done", "")
    assert (call.data()["exit_code"], silent.data()["exit_code"]) == (0, 0)
    assert {report["progressToken"] for report in progress_of(server)} == {"job"}
    values = [report["progress"] for report in progress_of(server)]
    assert values == sorted(set(values))


@pytest.mark.parametrize("ending", ["stdin", signal.SIGTERM, signal.SIGKILL], ids=str)
@pytest.mark.as_root_too
def test_end_of_the_server_ends_every_process(server, ending):
    sleeper = Sleeper()
    server.start(f"setsid {sleeper} & {sleeper}")
    server.output(f"{sleeper} & true")
    server.begin("run_command", {"command": str(sleeper)})
    sleeper.wait_started(4)
    if ending == "stdin":
        assert server.close() == 0
    else:
        server.process.send_signal(ending)
    sleeper.assert_gone(within=2 if ending == signal.SIGKILL else PATIENCE)


@once
def test_client_that_leaves_without_a_word_is_no_failure(host):
    result = host.outside(host.mcp_argv())
    assert (result.code, result.out) == (0, "")
