"""The host moves, deletes or replaces a directory while a sandbox has it."""

import os

import pytest

from harness.client import warnings_of
from harness.code import value
from harness.sandboxes import Launched

pytestmark = pytest.mark.only_as("user")
REPLACEMENTS = {
    "moved": "mv project old; mkdir project",
    "deleted": "rm -r project; mkdir project",
    "linked": "mv project old; mkdir new; ln -s new project",
}


def replace(host, how="moved"):
    host.outside(f"{REPLACEMENTS[how]}; echo mine >project/fresh", cwd=host.home).ok()


@pytest.mark.portable
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_no_call_touches_the_old_directory_or_the_new(host, server, how):
    server.output("echo first >file")
    server.call("create_checkpoint")
    replace(host, how)
    calls = {
        "write_file": {"path": "new", "content": "x"},
        "run_command": {"command": "touch new"},
        "restore_checkpoint": {},
        "create_checkpoint": {},
    }
    for tool, arguments in calls.items():
        message = server.error(tool, **arguments).message
        assert "was moved, deleted or replaced on the host; only a restart" in message
    server.close()
    assert (os.listdir(host.workspace), (host.home / "old/new").exists()) == (["fresh"], False)


def test_an_interpreter_and_a_transfer_are_stopped_too(host, server):
    value(server, "x = 1")
    launched = Launched(server)
    launched.output("echo theirs >fresh")
    replace(host)
    assert (
        "replaced" in launched.error("pull_file", sandbox_path="fresh", local_path="fresh").message
    )
    assert "replaced" in server.error("run_code", code="open('new', 'w')").message
    assert (host.read("fresh"), os.listdir(host.home / "old")) == ("mine\n", [])
    assert launched.output("cat fresh") == "theirs"


@pytest.mark.portable
def test_a_command_that_was_running_meanwhile_is_told_of(host):
    process = host.spawn(host.run_argv("echo; read go; echo theirs >fresh"))
    process.stdout.readline()
    replace(host)
    _, errors = process.communicate(b"\n")
    assert "was moved, deleted or replaced on the host" in errors.decode()
    assert (os.listdir(host.workspace), host.read("fresh")) == (["fresh"], "mine\n")


def test_a_replaced_writable_root_is_named_once(host):
    root = host.mkdir(host.elsewhere / "out")
    server = host.mcp("--writable-root", root)
    server.output("true")
    host.outside("mv out old; mkdir out", cwd=host.elsewhere).ok()
    assert f"{root} was moved" in warnings_of(server.run(f"touch {root}/new"))
    assert not warnings_of(server.run("true"))


def test_an_earlier_directorys_checkpoint_overwrites_files_only_if_the_user_names_it(host):
    host.write("file", "first")
    host.tideyard("checkpoint", "base").ok()
    replace(host)
    refusal = host.tideyard("restore")
    assert (refusal.code, "anyway with `tideyard restore base`" in refusal.err) == (1, True)
    assert host.mcp().error("restore_checkpoint", checkpoint="base").code == "permission_denied"
    host.tideyard("restore", "--path=file").ok()
    assert sorted(os.listdir(host.workspace)) == ["file", "fresh"]
    host.tideyard("restore", "base").ok()
    assert os.listdir(host.workspace) == ["file"]
