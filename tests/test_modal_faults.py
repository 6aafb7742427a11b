"""What `--backend modal` does when the answers fail, and that nothing is left to cost money."""

import itertools
import os
import signal
import socket

import pytest
from grpclib import Status
from modal_proto.api_pb2 import GenericResult

from harness.host import TIDEYARD_FAILED
from harness.modal import first, refusal
from harness.modal_service import READ, WRITE, Fault
from harness.observe import PATIENCE, Sleeper, wait_until
from harness.sandboxes import Launched

pytest_plugins = ["harness.modal"]
pytestmark = pytest.mark.only_on("modal")
both_kinds = pytest.mark.parametrize("suffix", ["V2", ""], ids=["newer", "older"])


def use_kind(host, suffix):
    host.env["MODAL_SANDBOX_V2"] = "1" if suffix else "false"


@both_kinds
def test_creation_whose_answer_was_lost_is_repeated_and_makes_one_sandbox(host, modal, suffix):
    use_kind(host, suffix)
    lost = Fault(after_acting=True)
    faults = iter(
        [
            lost,
            Fault(after_acting=True, hangs_up=True),
            Fault(Status.RESOURCE_EXHAUSTED, retry_after=0.1),
        ]
    )
    modal.choose = lambda call: (
        next(faults, None) if call.method == f"SandboxCreate{suffix}" else None
    )
    assert host.inside("echo ran").ok() == "ran"
    tries = [it.headers for it in modal.calls if it.method == f"SandboxCreate{suffix}"]
    assert [it["x-retry-attempt"] + it["x-throttle-retry-attempt"] for it in tries] == [
        "00",
        "10",
        "20",
        "21",
    ]
    assert (len({it["x-idempotency-key"] for it in tries}), len(modal.cloud.sandboxes)) == (1, 1)


@both_kinds
def test_streams_go_on_from_their_offsets_with_new_tokens(host, modal, suffix):
    use_kind(host, suffix)
    turns, hang_ups = itertools.count(), itertools.cycle([False, True, False])

    def choose(call):
        if call.method == READ:
            return Fault(pieces=5, hangs_up=next(hang_ups))
        return Fault(after_acting=True) if call.method == WRITE and next(turns) % 4 == 0 else None

    modal.choose, modal.cloud.token_life, data = choose, 0.3, os.urandom(3 << 20)
    assert host.inside("echo ran >> count; sleep 0.4; cat", input=data).stdout == data
    assert (host.read("count"), modal.running()) == ("ran\n", [])
    assert modal.injected.keys() == {"UNAVAILABLE", "cut", "hang-up", "refused"}
    # One to deliver the guest and one to attach: no break needed another.
    assert len({it.exec_id for it in modal.requests("TaskExecStart")}) == 2
    assert max(it.offset for it in modal.requests(READ)) > 1 << 20


def test_stream_that_cannot_be_resumed_is_replaced_and_the_command_goes_on(host, modal):
    server = host.mcp()
    process = server.start("read line; echo got $line")
    modal.choose = first(1, WRITE, Fault(Status.FAILED_PRECONDITION, after_acting=True))
    server.call("send_input", process_id=process, text="this\n")
    server.expect(process, "got this")
    assert len(modal.requests("TaskExecStart")) == 3


def test_refusals_are_told_at_once_and_leave_no_sandbox(host, modal):
    for method, status, words in [
        ("SandboxCreateV2", Status.RESOURCE_EXHAUSTED, "made up (ResourceExhausted); end some"),
        ("SandboxCreateV2", Status.UNIMPLEMENTED, "Modal's API has changed"),
        ("TaskExecStart", Status.PERMISSION_DENIED, "cannot take the guest"),
        (WRITE, Status.INVALID_ARGUMENT, "cannot take the guest"),
    ]:
        modal.calls.clear()
        modal.choose = first(99, method, Fault(status))
        assert words in refusal(host)
        assert (len(modal.requests(method)), modal.running()) == (1, [])


def test_end_is_retried_and_its_failure_told_as_are_modals_warnings(host, modal):
    modal.choose = first(3, "SandboxTerminateV2", Fault())
    assert (host.inside("true").err, modal.running()) == ("", [])
    modal.choose, modal.warning = first(99, "SandboxTerminateV2", Fault()), "update%20soon"
    error = host.inside("true").err
    assert "ends by itself in about 120 s" in error
    assert error.count("warning: Modal says: update soon") == 1
    modal.choose = lambda _: Fault(Status.UNIMPLEMENTED)
    assert "warning: Modal says: update soon" in refusal(host)


def deaf_router(host, modal):
    router = host.enter_context(socket.socket())
    router.bind(("127.0.0.1", 0))
    modal.cloud.router_url = f"http://127.0.0.1:{router.getsockname()[1]}"
    return router


def test_start_is_awaited_for_longer_than_a_call_is_tried(host, modal):
    use_kind(host, "")
    router = deaf_router(host, modal)
    in_queue, at_start = (first(8, it, Fault()) for it in ("SandboxGetTaskId", "TaskExecStart"))
    modal.choose = lambda call: in_queue(call) or at_start(call)
    process = host.spawn(host.run_argv("echo ran"))
    wait_until(lambda: modal.requests("SandboxWait"), "the question whether it has ended")
    router.listen()
    router.settimeout(PATIENCE)
    with router.accept()[0] as connection:
        modal.adopt(connection)
    assert process.communicate()[0] == b"ran\n"
    assert len({it.exec_id for it in modal.requests("TaskExecStart")}) == 2


def test_sandbox_that_ends_before_it_answers_is_not_awaited(host, modal):
    deaf_router(host, modal)
    process = host.spawn(host.run_argv("true"))
    wait_until(modal.running, "the sandbox")
    modal.do(modal.cloud.end(modal.running()[0], GenericResult.GENERIC_STATUS_INIT_FAILURE))
    error = process.communicate()[1].decode()
    assert f"(Modal could not start it): {modal.cloud.router_url}: Connection refused" in error


def test_gpu_is_not_given_out_again_until_modal_has_ended_its_holder(host, modal):
    server = host.mcp("--max-gpus=1")
    server.run("true")
    holder = Launched(server, gpu_type="T4")
    modal.choose = first(1, "SandboxTerminate", Fault(Status.RESOURCE_EXHAUSTED, retry_after=2))
    server.begin("terminate_sandbox", {"sandbox_id": holder.id})
    wait_until(lambda: modal.requests("SandboxTerminate"), "the first try")
    Launched(server, gpu_type="T4")
    methods = [
        it.method for it in modal.calls if it.method in ("SandboxCreate", "SandboxTerminate")
    ]
    assert methods == ["SandboxCreate", "SandboxTerminate", "SandboxTerminate", "SandboxCreate"]


def test_sandbox_that_ends_there_is_reported_with_the_reason(host, modal):
    server = host.mcp("--max-gpus=1")
    server.run("true")
    for gpus, status, words in [
        ({}, GenericResult.GENERIC_STATUS_TERMINATED, "it was terminated at Modal"),
        ({"gpu_type": "T4"}, GenericResult.GENERIC_STATUS_KERNEL_OOM_KILL, "lack of memory"),
    ]:
        sandbox = Launched(server, **gpus)
        modal.do(modal.cloud.end(modal.running()[-1], status))
        sandbox.wait_stopped()
        assert words in sandbox.error("run_command", command="true").message


def test_sandbox_in_modals_queue_is_awaited_and_ended_if_nobody_wants_it(host, modal):
    def queue(**gpus):
        modal.cloud.has_capacity = False
        modal.calls.clear()
        call = server.begin("launch_sandbox", gpus)
        wait_until(lambda: modal.requests("SandboxGetTaskId", "SandboxGetTaskIdV2"), "the queue")
        return call

    server = host.mcp("--max-gpus=1")
    server.run("true")
    call = queue()
    modal.cloud.has_capacity = True
    assert call.data()["status"] == "running"
    call = queue(gpu_type="H100")
    modal.do(modal.cloud.end(modal.running()[-1], GenericResult.GENERIC_STATUS_INIT_FAILURE))
    assert "Modal could not start it" in call.error().message
    queue(gpu_type="H100").request.cancel()
    wait_until(lambda: len(modal.running()) == 2, "the cancelled one to end")
    queue(gpu_type="H100")
    server.process.terminate()
    server.process.wait()
    assert modal.running() == []


def test_launch_that_outlasts_its_call_is_there_for_the_next_one(host, modal):
    server = host.mcp("--max-gpus=1", "--yield-after=1")
    wait_until(lambda: not server.begin("workspace_info", {}).request.result()["isError"], "it")
    modal.cloud.has_capacity = False
    assert server.error("launch_sandbox", gpu_type="H200").code == "still_preparing"
    modal.cloud.has_capacity = True

    def launch():
        return server.begin("launch_sandbox", {"gpu_type": "H200"}).request.result()

    wait_until(lambda: not launch()["isError"], "the launch")
    assert len(modal.requests("SandboxCreate")) == 1


def test_run_that_is_interrupted_in_the_queue_leaves_nothing_there(host, modal):
    modal.cloud.has_capacity = False
    process = host.spawn(host.run_argv("true"))
    wait_until(lambda: modal.requests("SandboxGetTaskIdV2"), "the queue")
    process.send_signal(signal.SIGINT)
    assert (process.wait(), modal.running()) == (128 + signal.SIGINT, [])


@both_kinds
def test_launch_that_is_given_up_before_the_answer_leaves_nothing_there(host, modal, suffix):
    use_kind(host, suffix)
    modal.cloud.has_capacity = False
    modal.choose = first(1, f"SandboxCreate{suffix}", Fault(stalls=True))
    process = host.spawn(host.run_argv("true"))
    wait_until(modal.running, "the sandbox")
    process.send_signal(signal.SIGINT)
    assert (process.wait(), len(modal.cloud.sandboxes)) == (128 + signal.SIGINT, 1)
    assert modal.running() == []
    tries = [it.headers for it in modal.calls if it.method == f"SandboxCreate{suffix}"]
    assert [it["x-retry-attempt"] for it in tries] == ["0", "1"]


def test_sandbox_lasts_no_longer_than_its_guest(host, modal):
    """That is the lease: the guest gives up on a Tideyard that was killed."""
    sleeper = Sleeper()
    # The command's parent is its reaper, whose parent is the guest.
    guest = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    relay = f"$(cut -d' ' -f4 /proc/{guest}/stat)"
    process = host.spawn(host.run_argv(f"{sleeper} & read go; kill -KILL {relay}; wait"))
    sleeper.wait_started()
    (sandbox,) = modal.running()
    _, error = process.communicate(b"\n")
    assert (process.returncode, b"its guest process ended" in error) == (TIDEYARD_FAILED, True)
    assert sandbox.result.status == GenericResult.GENERIC_STATUS_FAILURE
    sleeper.assert_gone()
