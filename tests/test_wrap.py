"""`tideyard wrap`: the relay, the server's life, and what stands between it and its client."""

import json
import re
import signal

import pytest

from harness.client import text_of
from harness.observe import PATIENCE, Sleeper, peak_memory, wait_until
from harness.sandboxes import cache_of
from harness.wrap import (
    SOURCE,
    STATELESS,
    WrapServer,
    begin,
    complaint,
    connect,
    evaluate,
    heard,
    logged,
    refusal_of,
    respond,
    ungreeted,
    value_of,
    wrap_argv,
    wrapped,
)

pytestmark = pytest.mark.only_as("user")
sessions = pytest.mark.parametrize("transport", ["stdio", "2025-11-25", "sse"])
everywhere = pytest.mark.parametrize("transport", ["stdio", "2025-11-25", "sse", STATELESS])
AWKWARD = [
    "two words",
    "it's",
    '"quoted"',
    "$HOME",
    "${x}",
    "",
    "a\nb",
    "é€",
    "--listen",
    "--",
    "~",
]


@pytest.mark.portable
@pytest.mark.as_root_too
def test_arguments_and_variables_arrive_exactly(host):
    value = " a 'b' \"c\" $d=\n"
    flags = ["--env", f"odd.name={value}", "--env", "PASSED"]
    client = wrapped(host, *flags, arguments=AWKWARD, env={"PASSED": "yes", "WITHHELD": "no"})
    assert evaluate(client, "sys.argv[1:]") == AWKWARD
    env = evaluate(client, "dict(os.environ)")
    assert (env["odd.name"], env["PASSED"], env.get("WITHHELD")) == (value, "yes", None)
    assert client.close() == 0


def test_messages_pass_byte_for_byte(host):
    odd = r'"x":[1e400,12345678901234567890123,1.10,"\ud800","é\u00e9"] ,"a":{}'
    line = f'{{"method":"vendor/odd", "params":{{{odd}}},"jsonrpc":"2.0","extra":null}}'
    process = host.spawn(wrap_argv(host, command=["cat"]))
    output, log = process.communicate(f"{line}\n".encode(), PATIENCE)
    assert output == f"{line}\n".encode()
    assert re.fullmatch(
        rb"(tideyard: sandbox \w+: )started on native\n\1ended: it was closed\n", log
    )


@sessions
def test_server_gets_just_what_the_client_sent(host, transport):
    client = connect(host, transport)
    client.notify("vendor/hello", {"x": 1})
    assert client.request("vendor/unknown", id="mine").response()["error"]["message"] == "unknown"
    received = evaluate(client, "[[it['method'], it.get('id')] for it in received]", id=7)
    assert received == [
        ["initialize", 1],
        ["notifications/initialized", None],
        ["vendor/hello", None],
        ["vendor/unknown", "mine"],
        ["tools/call", 7],
    ]


@everywhere
def test_progress_comes_under_the_clients_token_before_the_result(host, transport):
    client = connect(host, transport)
    token = "request['params']['_meta']['progressToken']"
    code = f"[notify('notifications/progress', progressToken={token}, progress=n) for n in (1, 2)]"
    evaluate(client, code, meta={"progressToken": "mine"})
    reports = [it["params"] for it in client.notifications]
    assert reports == [{"progressToken": "mine", "progress": n} for n in (1, 2)]


@sessions
@pytest.mark.parametrize("method", ["sampling/createMessage", "vendor/question"])
def test_servers_own_request_is_answered_by_the_client(host, transport, method):
    client = connect(host, transport)
    call = begin(client, f"[notify('notifications/message', data='hi'), ask({method!r}, x=1)][1]")
    (question,) = heard(client, method)
    assert (client.notifications[0]["params"], question["params"]) == ({"data": "hi"}, {"x": 1})
    respond(client, question, {"answer": 42})
    assert value_of(call) == {"answer": 42}


@sessions
def test_cancellation_reaches_the_server(host, transport):
    client = connect(host, transport)
    call = begin(client, "[notify('started'), time.sleep(99)]", id="slow")
    heard(client, "started")
    call.cancel()
    (cancellation,) = evaluate(client, "seen('notifications/cancelled')")
    assert cancellation["params"] == {"requestId": "slow"}


def test_batch_is_answered_as_one(host):
    batch = [{"jsonrpc": "2.0", "id": id, "method": "ping"} for id in (1, "1")]
    replies = host.outside(wrap_argv(host), input=json.dumps(batch) + "\n" * 2)
    assert {it["id"]: it["result"] for it in json.loads(replies.ok())} == {1: {}, "1": {}}


def test_client_that_sends_all_and_then_reads_gets_its_answers(host):
    slow = """read line; sleep 3; echo '{"jsonrpc":"2.0","id":1,"result":{}}'"""
    request = '{"jsonrpc":"2.0","id":1,"method":"ping"}\n'
    assert json.loads(host.outside(wrap_argv(host, command=slow), input=request).ok())["id"] == 1


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b"{not json", -32700, "not valid JSON"),
        (b'{"id": 9, "method": "a", "params": ' + b"[" * 200 + b"]" * 200 + b"}", -32600, "128"),
        (b'{"id": 9, "method": "a", "params": "' + b"x" * (64 << 20) + b'"}', -32600, "64 MiB"),
    ],
    ids=["syntax", "depth", "size"],
)
def test_bad_input_is_refused_and_the_session_goes_on(host, line, code, words):
    client = wrapped(host)
    client.send_bytes(line + b"\n")
    error = client.strays.get(timeout=PATIENCE)["error"]
    assert error["code"] == code
    assert words in error["message"]
    assert evaluate(client, "1 + 1") == 2


def test_large_messages_pass_both_ways(host):
    text = "0123456789" * 500_000
    assert evaluate(wrapped(host), repr(text)) == text


def test_endless_output_takes_no_more_memory_than_one_message(host):
    client = wrapped(host)
    start = """'{"jsonrpc":"2.0","id":%d,"result":"' % request['id']"""
    flood = f"[sys.stdout.write({start}), *(sys.stdout.write('x' * 2**20) for _ in range(200))]"
    error = begin(client, f"""[{flood}, write('"}}'), time.sleep(99)]""").response()["error"]
    assert "64 MiB" in error["message"]
    assert peak_memory(client.process.pid) < 190 << 20
    assert evaluate(client, "1 + 1") == 2


def test_banner_and_stderr_go_to_the_log(host):
    banner = """print('Server v1 ready'); print('{"level":"info"}', flush=True)\n"""
    noise = "import sys; print('\\x1b[2J\\ntideyard: forged', file=sys.stderr)\n"
    script = host.write(host.elsewhere / "noisy.py", banner + noise + SOURCE)
    client = wrapped(host, command=["python3", script])
    assert evaluate(client, "1 + 1") == 2
    for line in ("Server v1 ready", '{"level":"info"}', r"\u{1b}[2J", "tideyard: forged"):
        logged(client, f"[noisy.py] {line}\n")


def test_banner_without_a_line_break_does_not_swallow_the_first_answer(host):
    script = host.write(host.elsewhere / "noisy.py", "print(end='Starting...')\n" + SOURCE)
    logged(wrapped(host, command=["python3", script]), "[noisy.py] Starting...\n")


def test_log_line_with_an_id_is_no_response_and_a_broken_response_is_an_error(host):
    client = wrapped(host)
    assert evaluate(client, "write(json.dumps({'id': request['id'], 'level': 30})) or 1") == 1
    broken = begin(client, "[send(result=float('nan'), id=request['id']), time.sleep(99)]")
    assert "not valid JSON" in broken.response()["error"]["message"]


# A server that dies or never answers.


@pytest.mark.portable
def test_server_that_exits_at_start_gives_its_code_and_stderr(host):
    sleeper = Sleeper()
    command = f"{sleeper} & seq 5000 >&2; echo 'API_KEY is missing' >&2; exit 3"
    error, code = refusal_of(host, wrap_argv(host, command=command))
    assert re.search(r"exited with code 3.*\n5000\nAPI_KEY is missing$", error["message"], re.S)
    assert len(error["message"]) < 8000
    assert (error["data"]["exitCode"], code) == (3, 1)
    assert not sleeper.pids()
    assert not list(cache_of(host).glob("scratch/*"))


def test_client_that_asks_after_the_server_has_died_is_still_told(host):
    client = ungreeted(host, wrap_argv(host, command="exit 3"))
    logged(client, "exited with code 3")
    assert client.request("ping").response()["error"]["data"]["exitCode"] == 3


@pytest.mark.parametrize("transport", ["2025-11-25", "sse", STATELESS])
def test_http_client_is_told_of_an_exit_at_start(host, transport):
    web = WrapServer(host, command="echo broken >&2; exit 3")
    with pytest.raises(AssertionError, match=r"exited with code 3.*broken"):
        web.client(transport)
    wait_until(lambda: not web.children(), "the sandbox to end")
    assert web.fetch("GET", "/healthz").status == 200


def test_server_that_never_answers_is_ended(host):
    sleeper = Sleeper()
    argv = wrap_argv(host, "--ready-timeout=2", command=f"trap '' TERM; echo hmm >&2; {sleeper}")
    error, code = refusal_of(host, argv)
    assert re.search(r"did not answer within 2 s.*--ready-timeout.*hmm", error["message"], re.S)
    assert code == 1
    assert not sleeper.pids()


def test_server_that_we_stop_is_not_said_to_have_exited(host):
    client = ungreeted(host, wrap_argv(host, command="read request; echo asked >&2; sleep 99"))
    client.request("ping")
    logged(client, "asked")
    client.process.terminate()
    logged(client, "the server was stopped before it answered")
    assert client.close() == 0


@pytest.mark.parametrize(
    ("then", "words"), [("exit 3", "code 3"), ("sleep 99", "did not answer within 3 s")]
)
def test_failure_after_the_clients_input_has_ended_is_reported(host, then, words):
    pings = "".join(f'{{"jsonrpc":"2.0","id":{id},"method":"ping"}}\n' for id in (1, 2))
    answer = """echo '{"jsonrpc":"2.0","id":1,"result":{}}';""" * ("exit" in then)
    argv = wrap_argv(host, "--ready-timeout=3", command=f"cat >/dev/null; {answer} {then}")
    result = host.outside(argv, input=pings)
    assert words in json.loads(result.out.splitlines()[-1])["error"]["message"]
    assert result.code == 1


def test_error_names_what_the_command_line_shows_to_be_wrong(host):
    for command, words in [
        (["sh", "-c", "exit 1", host.elsewhere / "new.db"], f"--writable-root {host.elsewhere} "),
        (["sh", "-c", "exit 1", host.home], "private home in place of yours"),
        (["sh", "-c", "exit 1; npx -y x"], "drop what stands before it"),
        (["uvx", "--index-url=x", "y"], "cannot follow --index-url"),
    ]:
        assert words in refusal_of(host, wrap_argv(host, command=command))[0]["message"]


def test_slow_call_is_not_held_to_the_ready_timeout(host):
    command = """read a; echo '{"id":1,"result":{},"jsonrpc":"2.0"}'; read b; sleep 4
                 echo '{"id":2,"result":{},"jsonrpc":"2.0"}'; cat"""
    client = ungreeted(host, wrap_argv(host, "--ready-timeout=3", command=command))
    assert [client.request("ping").result() for _ in range(2)] == [{}, {}]


@everywhere
def test_server_that_dies_in_a_call_fails_every_open_request(host, transport):
    client = connect(host, transport)
    waiting = begin(client, "time.sleep(99)")
    last = "[until(lambda: len(seen('tools/call')) == 2), os.write(2, b'oh no'), os._exit(7)]"
    for call in (begin(client, last), waiting):
        error = call.response()["error"]
        assert re.search(r"exited with code 7.*oh no", error["message"], re.S)


def test_missing_program_is_named(host):
    error, code = refusal_of(host, wrap_argv(host, command=["no-such-server"]))
    assert "no-such-server: command not found" in error["message"]
    assert code == 1


def test_memory_limit_is_named(host):
    client = wrapped(host, "--memory=64m")
    call = begin(client, "[b'x' * 2**20 for _ in range(500)] and time.sleep(99)")
    assert "--memory" in call.response()["error"]["message"]


@pytest.mark.parametrize("ending", ["close", signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_wrapper(host, ending):
    sleeper = Sleeper()
    client = ungreeted(host, wrap_argv(host, command=f"trap '' TERM; setsid {sleeper} & {sleeper}"))
    sleeper.wait_started(2)
    if ending == "close":
        assert client.close() == 0
    else:
        client.process.send_signal(ending)
    sleeper.assert_gone()


def test_server_may_save_its_work_when_its_input_ends(host):
    argv = wrap_argv(host, "--workspace", host.workspace, command="cat; sleep .2; echo ok >saved")
    host.outside(argv).ok()
    assert host.read("saved") == "ok\n"


# What the server may do.


@pytest.mark.as_root_too
def test_path_that_it_lacks_is_named_with_its_flag(host, canary):
    read = f"open({str(canary.path)!r}).read()"
    client = wrapped(host)
    assert canary.secret not in complaint(client, read)
    logged(client, f"--readable-root {canary.path}")
    assert evaluate(wrapped(host, "--readable-root", canary.path), read) == canary.secret


def test_path_that_it_dies_for_is_named_in_the_error(host, canary):
    error, _ = refusal_of(host, wrap_argv(host, command=["cat", canary.path]))
    assert f"--readable-root {canary.path}" in error["message"]


def test_host_that_it_lacks_is_named_with_its_flag(host, lab):
    fetch = "__import__('socket').create_connection(('api.example.test', 443))"
    client = wrapped(host)
    complaint(client, fetch)
    logged(client, "--allow-host api.example.test")
    error, _ = refusal_of(host, wrap_argv(host, command=["python3", "-c", fetch]))
    assert "--allow-host api.example.test" in error["message"]


@pytest.mark.needs("git")
def test_git_config_stays_protected_after_the_host_has_replaced_it(host):
    host.outside("git init -q").ok()
    client = wrapped(host, "--workspace", host.workspace)
    host.outside("git config user.name Someone").ok()
    assert "Read-only" in complaint(client, "open('.git/config', 'a')")
    assert "Read-only" in complaint(client, "Path('.git/commondir').write_text('..')")
    logged(client, "commondir")


@pytest.mark.portable
@pytest.mark.requires("mounts")
def test_home_lasts_and_is_the_servers_own(host):
    notes = "(Path.home() / 'notes')"
    first = wrapped(host)
    evaluate(first, f"{notes}.write_text('mine')")
    first.close()
    assert evaluate(wrapped(host), f"{notes}.read_text()") == "mine"
    for other in (wrapped(host, arguments=["other"]), wrapped(host, "--name=other")):
        assert evaluate(other, f"{notes}.exists()") is False
    assert not (host.home / "notes").exists()


# Tools that are hidden, and the audit log.


@everywhere
def test_hidden_tools_are_neither_listed_nor_called(host, transport):
    flags = ["--allow-tool=*_note", "--deny-tool=delete_{a,note}, write_note"]
    client = connect(host, transport, *flags)
    assert list(client.tools) == ["read_note"]
    for tool, flag in [("eval", "--allow-tool"), ("delete_note", "--deny-tool")]:
        assert flag in begin(client, "1", tool).response()["error"]["message"]
    assert evaluate(client, "len(seen('tools/call'))", tool="read_note") == 1


@pytest.mark.parametrize(
    "line",
    [
        '{"method":"tools/call","params":{"name":"delete_note"}}',
        '[{"id":5,"method":"tools/call","params":{"name":"delete_note"}},{"method":"x"}]',
        r'{"id":5,"method":"tools\/call","params":{"name":"delete\u005fnote"}}',
        '{"id":5,"method":"tools/call","params":{"name":"Delete_Note"}}',
        '{"id":5,"method":"tools/call","params":{"name":"delete_note","name":"eval"}}',
        '{"id":5,"method":"tools/call","params":{"name":"eval","Name":"delete_note"}}',
        '{"id":5,"method":"tools/call","params":{"name":["delete_note"]}}',
        '{"id":5,"method":"tools/call","method":"ping","params":{"name":"delete_note"}}',
    ],
)
def test_no_spelling_of_a_denied_call_reaches_the_server(host, line):
    echo = wrap_argv(host, "--deny-tool=delete_*", command="cat >&2")
    assert "elete" not in host.outside(echo, input=f"{line}\n").err
    allowed = '{"method":"tools/call","params":{"name":"read_note"}}'
    assert "read_note" in host.outside(echo, input=f"{allowed}\n").err


def test_bad_glob_is_refused(host):
    result = host.outside(wrap_argv(host, "--deny-tool=[a"))
    assert result.code == 2
    assert "--deny-tool [a" in result.err


def test_audit_log_has_each_call_and_no_secret(host):
    log = host.root / "audit.jsonl"
    flags = ["--audit-log", log, "--env", "TOKEN=hunter22", "--deny-tool=delete_*", "--name=notes"]
    client = wrapped(host, *flags)
    assert "my password" in text_of(begin(client, "'my password'").result())
    begin(client, "1", "delete_note").response()
    command, allowed, denied = map(json.loads, log.read_text().splitlines())
    assert (command["event"], command["argv"][0]) == ("command", "python3")
    assert allowed["arguments"] == {"code": {"bytes": 13}}
    assert [(it["server"], it["tool"], it["decision"]) for it in (allowed, denied)] == [
        ("notes", "eval", "allowed"),
        ("notes", "delete_note", "denied"),
    ]
    assert allowed["sandbox"] == command["sandbox"]
    assert not re.search("hunter22|password", log.read_text())
