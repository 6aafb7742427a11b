"""Clients of 2026-07-28, with servers that need the handshake and with those that do not."""

import pytest

from harness.observe import wait_until
from harness.wrap import (
    CAPABILITIES,
    STATELESS,
    WrapServer,
    begin,
    evaluate,
    heard,
    value_of,
    wrapped,
)

pytestmark = pytest.mark.only_as("user")
ASKS = {CAPABILITIES: {"sampling": {}, "elicitation": {}, "roots": {}}}
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


@pytest.fixture(params=["stdio", "http"])
def start(request, host):
    def start(*flags, **server):
        if request.param == "stdio":
            return wrapped(host, *flags, revision=STATELESS, **server)
        return WrapServer(host, *flags, **server).client(STATELESS)

    return start


def again(client, code, result, answer):
    """Repeats a call with `answer(question)` for each question in its result."""
    assert result["resultType"] == "input_required", result
    answers = {key: answer(question) for key, question in result["inputRequests"].items()}
    params = {"requestState": result["requestState"], "inputResponses": answers}
    return begin(client, code, params=params, meta=ASKS)


def test_server_sees_a_client_of_2025_and_the_client_a_server_of_2026(start):
    client = start()
    assert client.greeting["supportedVersions"] == [STATELESS]
    assert client.greeting["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "probe"
    listing = client.request("tools/list").result()
    assert (listing["resultType"], listing["ttlMs"]) == ("complete", 0)
    assert listing["cacheScope"] == "private"
    (hello,) = evaluate(client, "seen('initialize')")
    assert hello["params"]["clientInfo"]["name"] == "tideyard-tests"
    assert evaluate(client, "request['params']['_meta']", meta={"x/y": 1}) == {"x/y": 1}
    assert client.request("ping").response()["error"]["code"] == -32601


def test_missing_resource_gets_the_new_code(host):
    request = wrapped(host, revision=STATELESS).request("resources/read", {"uri": "a://b"})
    assert request.response()["error"]["code"] == -32602


def test_unknown_revision_is_told_the_known_one(host):
    meta = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    error = wrapped(host, revision=STATELESS).request("tools/list", meta=meta).response()["error"]
    assert (error["code"], error["data"]["supported"]) == (-32022, [STATELESS])


@pytest.mark.parametrize("temper", ["--touchy", "--deaf"])
def test_server_that_takes_nothing_before_the_handshake_works(start, temper):
    assert evaluate(start(arguments=[temper]), "1 + 1") == 2


def test_client_may_fall_back_to_the_handshake(host):
    client = wrapped(host, revision=STATELESS)
    client.revision = "2025-06-18"
    assert client.initialize("2025-06-18")["protocolVersion"] == "2025-06-18"
    assert evaluate(client, "len(seen('initialize'))") == 1


def test_server_of_2026_is_not_translated(start):
    client = start(arguments=["--stateless"])
    assert evaluate(client, "seen('initialize')") == []
    assert evaluate(client, "request['params']['_meta']", meta=ASKS) == client.meta() | ASKS
    assert evaluate(client, "instance", meta=ASKS) == evaluate(client, "instance")


def test_questions_become_input_required_and_the_call_runs_once(start):
    client = start()
    methods = ["elicitation/create", "sampling/createMessage", "roots/list"]
    code = f"[[ask(it, n=1) for it in {methods}], len(seen('tools/call'))]"
    call = begin(client, code, meta=ASKS)
    for _ in methods:
        call = again(client, code, call.result(), lambda question: question)
    assert value_of(call) == [[{"method": it, "params": {"n": 1}} for it in methods], 1]


def test_missing_answer_is_asked_for_again_and_a_state_counts_once(start):
    client, code = start(), "ask('elicitation/create')"
    first = begin(client, code, meta=ASKS).result()
    second = again(client, code, first, lambda _: "no object").result()
    assert second["inputRequests"] == first["inputRequests"]
    assert again(client, code, first, dict).response()["error"]["code"] == -32602
    assert value_of(again(client, code, second, lambda _: {"ok": True})) == {"ok": True}


def test_question_that_the_client_cannot_answer_is_refused(start):
    client = start()
    assert evaluate(client, "ask('sampling/createMessage')")["code"] == -32601
    assert evaluate(client, "ask('ping')") == {}


def test_roots_that_are_asked_for_between_calls_wait_for_the_next(start):
    client = start()
    later = "threading.Timer(.2, lambda: TOOLS.append(ask('roots/list'))).start()"
    call = begin(client, later, meta=ASKS)
    while (result := call.result())["resultType"] == "complete":
        call = begin(client, "0", meta=ASKS)
    again(client, "0", result, lambda _: {"roots": []}).result()
    code = "until(lambda: len(TOOLS) == 5) or TOOLS[4]"
    assert evaluate(client, code, meta=ASKS) == {"roots": []}


def test_logs_come_only_at_the_level_that_a_call_asks_for(start):
    client = start()
    code = "[notify('notifications/message', level=it, data=1) for it in ('info', 'error')]"
    evaluate(client, code)
    assert not client.notifications
    evaluate(client, code, meta={"io.modelcontextprotocol/logLevel": "warning"})
    assert [it["params"]["level"] for it in client.notifications] == ["error"]


def test_subscription_gets_what_it_asked_for_until_it_ends(start):
    client = start()
    wanted = {"toolsListChanged": True, "resourceSubscriptions": ["a://one"]}
    stream = client.request(
        "subscriptions/listen", {"notifications": wanted | {"promptsListChanged": True}}, id="s"
    )
    (receipt,) = heard(client, "notifications/subscriptions/acknowledged")
    assert receipt["params"]["notifications"] == wanted
    evaluate(client, "notify('notifications/resources/list_changed')")
    for uri in ("a://one-more", "a://one"):
        evaluate(client, f"notify('notifications/resources/updated', uri={uri!r})")
    evaluate(client, "notify('notifications/tools/list_changed')")
    heard(client, "notifications/tools/list_changed")
    assert [it["params"].get("uri") for it in client.notifications] == [None, "a://one", None]
    assert {it["params"]["_meta"][SUBSCRIPTION] for it in client.notifications} == {"s"}
    getattr(client, "hang_up", type(stream).cancel)(stream)
    evaluate(client, "until(lambda: seen('resources/unsubscribe'))")


def test_abandoned_call_is_cancelled_under_the_id_that_the_server_knows(start):
    client = start()
    call = begin(client, "time.sleep(99)", id="slow")
    wait_until(lambda: "time.sleep(99)" in evaluate(client, "str(received[-9:-1])"), "the call")
    getattr(client, "hang_up", type(call).cancel)(call)
    code = "until(lambda: seen('notifications/cancelled')) or received"
    received = evaluate(client, code)
    (slow,) = (it["id"] for it in received if "'time.sleep(99)'" in str(it))
    (cancelled,) = (it["params"] for it in received if it["method"].endswith("cancelled"))
    assert cancelled == {"requestId": slow}


def test_clients_share_a_child_for_each_set_of_capabilities(host):
    web = WrapServer(host)
    one, other = web.client(STATELESS), web.client(STATELESS)
    reordered = {CAPABILITIES: dict(reversed(ASKS[CAPABILITIES].items()))}
    assert evaluate(one, "instance") == evaluate(other, "instance")
    assert evaluate(one, "instance", meta=ASKS) == evaluate(other, "instance", meta=reordered)
    assert evaluate(one, "instance") != evaluate(one, "instance", meta=ASKS)
    code = "seen('initialize')[0]['params']['capabilities']"
    assert evaluate(one, code, meta=ASKS) == ASKS[CAPABILITIES]


def test_each_of_many_clients_gets_its_own_question(host):
    web = WrapServer(host)
    clients = [web.client(STATELESS, first_id=100) for _ in range(6)]
    codes = [f"ask('elicitation/create', message={n})" for n in range(6)]
    again(clients[0], "", begin(clients[0], codes[0], meta=ASKS).result(), dict).result()
    calls = [
        begin(client, code, meta=ASKS, id=1) for client, code in zip(clients, codes, strict=True)
    ]
    for n, (client, code, call) in reversed(
        list(enumerate(zip(clients, codes, calls, strict=True)))
    ):
        assert value_of(again(client, code, call.result(), lambda it: it["params"])) == {
            "message": n
        }


def test_questions_that_could_be_anyones_reach_no_client(host):
    web = WrapServer(host)
    code = "until(lambda: len(seen('tools/call')) == 2) or ask('elicitation/create')"
    calls = [begin(web.client(STATELESS), code, meta=ASKS) for _ in range(2)]
    assert all("several calls asked at once" in value_of(it)["message"] for it in calls)


@pytest.mark.parametrize("method", ["elicitation/create", "roots/list"])
def test_question_of_a_cancelled_call_reaches_no_other_client(host, method):
    web = WrapServer(host)
    leaver, other = web.client(STATELESS), web.client(STATELESS)
    late = f"until(lambda: len(seen('tools/call')) == 2), TOOLS.append(ask({method!r}))"
    call = begin(leaver, f"notify('started'), {late}, time.sleep(99)", meta=ASKS)
    heard(leaver, "started")
    leaver.hang_up(call)
    wait = "until(lambda: seen('notifications/cancelled') and len(TOOLS) == 5) or TOOLS[4]"
    assert "call again" in value_of(begin(other, wait, "read_note", meta=ASKS))["message"]

    own = "ask('elicitation/create')"
    question = begin(other, own, meta=ASKS).result()
    assert value_of(again(other, own, question, lambda _: {"mine": 1})) == {"mine": 1}


def test_second_question_of_a_waiting_call_reaches_no_other_client(host):
    web = WrapServer(host)
    asker, other = web.client(STATELESS), web.client(STATELESS)
    second = (
        "until(lambda: len(seen('tools/call')) == 2) or TOOLS.append(ask('elicitation/create'))"
    )
    code = f"threading.Thread(target=lambda: {second}).start() or ask('elicitation/create')"
    first = begin(asker, code, meta=ASKS).result()
    wait = "until(lambda: len(TOOLS) == 5) or TOOLS[4]"
    assert "call again" in value_of(begin(other, wait, "read_note", meta=ASKS))["message"]
    assert value_of(again(asker, code, first, lambda _: {"mine": 1})) == {"mine": 1}


def test_question_that_its_call_gave_up_on_is_not_left_to_another(host):
    web = WrapServer(host)
    slow, asker = web.client(STATELESS), web.client(STATELESS)
    wait = "[notify('started'), until(lambda: len(TOOLS) == 5), TOOLS[4]][2]"
    other = begin(slow, wait, "read_note", meta=ASKS)
    heard(slow, "started")
    ask = "threading.Thread(target=lambda: TOOLS.append(ask('elicitation/create'))).start()"
    code = f"{ask}, until(lambda: waiting), time.sleep(.3), 1 / 0"
    assert begin(asker, code, meta=ASKS).result()["isError"]
    assert "call again" in value_of(other)["message"]


def test_question_waits_until_its_owner_is_clear(host):
    web = WrapServer(host)
    slow, asker = web.client(STATELESS), web.client(STATELESS)
    wait = "[notify('started'), until(lambda: waiting), time.sleep(.3)]"
    other = begin(slow, wait, "read_note", meta=ASKS)
    heard(slow, "started")
    question = begin(asker, "ask('elicitation/create')", meta=ASKS).result()
    assert question["resultType"] == "input_required"
    assert other.result()["resultType"] == "complete"
