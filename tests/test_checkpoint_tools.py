"""The `checkpoints` tools, `from_checkpoint`, and Python's memory."""

import time

import pytest

from harness.client import warnings_of
from harness.code import cell, value
from harness.observe import wait_until
from harness.repos import git, make_repository
from harness.sandboxes import Launched
from harness.trees import changes_of, listed, tree_of

pytestmark = pytest.mark.only_as("user")
LISTING = "find . -mindepth 1 -printf '%p %M %l\\n' | sort; find . -type f | sort | xargs cat"


def interpreters(server):
    return int(server.output("grep -la '<[t]ideyard>' /proc/[0-9]*/cmdline | wc -l"))


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
def test_files_and_variables_come_back_and_forks_are_independent(host):
    make_repository(host, ".")
    host.write(".gitignore", "build/\n.env\n")
    host.write(".env", "SECRET=1")
    host.write("build/output", "built")
    server = host.mcp()
    value(server, "rows = [1, 2]; open('rows.txt', 'w').write('1 2')")
    made = server.call("create_checkpoint", name="base")
    assert (made["checkpoint"], made["contexts"], made["left_out"]) == (
        "base",
        ["default"],
        ["build"],
    )
    before = tree_of(host.workspace)

    value(server, "rows.pop()")
    server.output("rm -r rows.txt src; echo more >>README; echo 'export A=1' >.envrc")
    shown = server.call("show_changes", patch=True)
    assert changes_of(shown) == {
        ".envrc": "added",
        "README": "modified",
        "rows.txt": "deleted",
        "src/code.txt": "deleted",
    }
    assert [it["path"] for it in shown["changes"] if it["host_runs_it"]] == [".envrc"]
    assert " hello\n+more\n" in shown["patch"]
    assert (shown["not_restorable"], shown["checkpoints"]) == ([], ["base"])

    forks = [Launched(server, from_checkpoint="base") for _ in range(2)]
    assert "leaves them out: build" in warnings_of(forks[0].details)
    forks[0].output("echo fixed >src/code.txt")
    assert forks[1].output("cat src/code.txt rows.txt") == "code\n1 2"
    # Another machine gets no more than it does of the workspace itself.
    private = forks[1].run("ls -d .env .git 2>/dev/null")["output"].split()
    assert private == ([".env", ".git"] if "mounts" in host.backend.traits else [])
    fix = forks[0].call("show_changes")
    assert (changes_of(fix), fix["not_restorable"]) == ({"src/code.txt": "modified"}, [])

    restored = server.call("restore_checkpoint")
    assert (restored["restored"], restored["contexts"]) == (list(changes_of(shown)), ["default"])
    assert tree_of(host.workspace) == before
    assert server.output("cat rows.txt src/code.txt; test ! -e .envrc") == "1 2code"
    assert value(server, "rows") == "[1, 2]"
    server.call("restore_checkpoint", checkpoint=restored["undo_checkpoint"])
    assert (value(server, "rows"), host.path("rows.txt").exists()) == ("[1]", False)


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
def test_a_launched_sandbox_has_checkpoints_of_its_own(host):
    server = host.mcp()
    sandbox = Launched(server)
    sandbox.output(
        "mkdir -p .git/x a/empty kept closed; echo kept >.gitignore; echo 1 | tee .git/x/y a/f file"
        " kept/k closed/c; ln -s /etc/passwd link; chmod 555 closed; chmod 750 a; chmod 640 file"
    )
    before, name = sandbox.output(LISTING), sandbox.call("create_checkpoint")["checkpoint"]
    assert sandbox.call("show_changes")["not_restorable"] == []
    sandbox.output(
        "rm -r .git a file link; echo 2 | tee a closed/c new; mkdir -p file/x link; chmod 500 file"
    )
    sandbox.call("restore_checkpoint")
    assert sandbox.output(LISTING) == before
    sandbox.output("echo 2 >kept/k")
    shown = sandbox.call("show_changes")
    assert (shown["changes"], shown["not_restorable"]) == ([], ["kept"])

    sandbox.call("terminate_sandbox")
    assert Launched(server, from_checkpoint=name).output("cat .git/x/y; readlink link") == (
        "1\n/etc/passwd"
    )
    assert (listed(host), server.error("show_changes").code) == ([], "not_found")


def test_variables_come_back_without_namespaces_too(host):
    server = host.mcp("--isolation=landlock")
    sandbox = Launched(server)
    value(sandbox, "x = 1; open('file', 'w').close()")
    sandbox.call("create_checkpoint")
    value(sandbox, "import os; x = 2; os.remove('file')")
    assert sandbox.call("restore_checkpoint")["restored"] == ["file"]
    assert value(sandbox, "x") == "1"


def test_a_name_that_several_sandboxes_have_must_say_whose_it_is(server):
    sandboxes = [Launched(server) for _ in range(2)]
    for sandbox in sandboxes:
        sandbox.output(f"echo {sandbox.id} >who")
        sandbox.call("create_checkpoint", name="try")
    assert sandboxes[0].error("create_checkpoint", name="try").code == "already_exists"
    assert "say whose" in server.error("launch_sandbox", from_checkpoint="try").message
    assert server.error("launch_sandbox", from_checkpoint="tyr").code == "not_found"
    fork = Launched(server, from_checkpoint=f"{sandboxes[1].id}/try")
    assert fork.output("cat who") == sandboxes[1].id
    assert len(server.call("list_sandboxes")["sandboxes"]) == 3


def test_restore_obeys_protected_paths_and_the_mode(host):
    make_repository(host, ".")
    host.write(".git/hooks/pre-commit", "old hook")
    host.tideyard("checkpoint", "base").ok()
    git(host, "config", "user.name", "Newer")
    host.path(".git/hooks/pre-commit").unlink()
    host.write("README", "newer")

    read_only = host.mcp("--sandbox-mode=read-only")
    assert read_only.error("restore_checkpoint").code == "permission_denied"
    assert read_only.error("launch_sandbox", from_checkpoint="base").code == "permission_denied"
    value(read_only, "x = 1")
    read_only.call("create_checkpoint", name="memory")
    value(read_only, "x = 2")
    host.write("README", "newest")
    read_only.call("restore_checkpoint", contexts=["default"])
    assert (value(read_only, "x"), host.read("README")) == ("1", "newest")

    server = host.mcp("--audit-log", host.path("audit.jsonl"))
    assert server.error("restore_checkpoint", paths=["../x"]).code == "outside_workspace"
    assert server.error("restore_checkpoint", paths=[]).code == "invalid_argument"
    result = server.call("restore_checkpoint", checkpoint="base")
    assert result["restored"] == ["README"]
    assert "protected: .git/config, .git/hooks/pre-commit;" in warnings_of(result)
    assert git(host, "config", "user.name") == "Newer"
    assert '"checkpoint":"base"' in host.read("audit.jsonl")

    host.mcp("--git=write").call("restore_checkpoint", checkpoint="base", paths=[".git"])
    assert host.read(".git/hooks/pre-commit") == "old hook"


def test_the_flag_makes_one_checkpoint_for_a_server(host):
    host.write("file", "first")
    server = host.mcp("--checkpoint", "--stateless")
    for _ in range(2):
        value(server, "open('file', 'w').write('second')")
    assert listed(host) == ["before-run-1"]
    server.call("restore_checkpoint")
    assert host.read("file") == "first"


def test_after_a_restart_the_checkpoint_that_differs_is_named(host):
    make_repository(host, ".")
    for command in ("echo later >src/code.txt", "rm README", "true", "touch src/*; git status"):
        server = host.mcp("--checkpoint")
        server.output(command)
        server.close()
    assert "`tideyard diff before-run-2` goes by that" in host.tideyard("diff").ok()
    assert "`tideyard diff before-run-1` goes" in host.tideyard("diff", "--path=src").ok()
    assert "goes by" not in host.tideyard("diff", "before-run-4").ok()
    assert "`tideyard restore before-run-2` goes by that" in host.tideyard("restore").ok()
    server = host.mcp("--checkpoint")
    for tool in ("show_changes", "restore_checkpoint"):
        assert "that differs is before-run-2;" in warnings_of(server.call(tool))
    server.output("echo >new")
    assert not warnings_of(server.call("show_changes"))


def test_neither_side_takes_the_others_checkpoint_for_more_than_it_is(host):
    server = host.mcp("--checkpoint")
    value(server, "x = open('.envrc', 'w').close()")
    assert host.tideyard("diff").err == ""
    server.call("create_checkpoint", name="clean")
    assert "to go by your own, name before-run-1" in host.tideyard("diff").err
    assert host.tideyard("diff", "clean").err == ""
    restored = server.call("restore_checkpoint", checkpoint="before-run-1")
    assert "Python's variables stay as they are" in warnings_of(restored)


def test_a_flood_of_changes_is_cut_with_a_warning_and_hides_no_hook(host, server):
    server.call("create_checkpoint")
    server.output("seq 1100 | xargs touch; seq 30000 >0big; mkdir z; echo >z/.envrc")
    shown = server.call("show_changes", patch=True)
    assert (shown["changes"][0]["path"], len(shown["changes"])) == ("z/.envrc", 1000)
    assert "lists 1000 of 1102" in warnings_of(shown)
    assert "have the user run `tideyard diff`): 0big" in warnings_of(shown)
    assert "it is full (ask for them by `paths`): " in warnings_of(shown)
    host.outside(["git", "apply", "--check"], cwd=host.elsewhere, input=shown["patch"]).ok()


def test_variables_come_back_any_number_of_times_whatever_became_of_the_interpreter(server):
    value(server, "import os, random, time; x = [1]")
    value(server, "y = 'other'", context="other")
    assert server.call("create_checkpoint", name="base")["contexts"] == ["default", "other"]
    drawn = value(server, "random.random()")
    value(server, "z = 1", context="later")
    spoilers = [
        {"code": "x.append(2); os.system('setsid sleep 777 &'); os.chdir('/')"},
        {"code": "os._exit(3)"},
        {"code": "x = None", "restart": True},
        {"code": "os.kill(os.getpid(), 11)"},
        {"code": "time.sleep(99)", "timeout_seconds": 0.2},
    ]
    errors = []
    for turn, spoiler in enumerate(spoilers):
        errors.append((server.call("run_code", **spoiler)["error"] or {}).get("value"))
        result = server.call("restore_checkpoint")
        assert result["contexts"] == ["default", "other"], result
        assert ('"later" is empty again' in warnings_of(result)) == (turn == 0)
        back = cell(server, "x, os.getcwd() != '/', random.random()")
        assert (back["result"], back.get("state_lost")) == (f"([1], True, {drawn})", None)
    assert errors[1:] == [
        "the interpreter exited with code 3",
        None,
        "the interpreter was ended by signal 11 (segmentation fault)",
        "",
    ]
    assert server.run("grep -qa '77[7]' /proc/[0-9]*/cmdline")["exit_code"] != 0
    assert cell(server, "z", context="later")["error"]["name"] == "NameError"

    value(server, "x.append(3)")
    assert server.call("restore_checkpoint", paths=["."])["contexts"] == []
    assert value(server, "x") == "[1, 3]"


def test_an_interpreter_that_dies_as_a_restore_begins_gets_its_variables_back(server):
    pid = value(server, "import os; x = 1; os.getpid()")
    server.call("create_checkpoint")
    server.output(f"kill -STOP {pid}")
    server.call("start_process", command=f"sleep 0.5; kill -KILL {pid}")
    assert server.call("restore_checkpoint")["contexts"] == ["default"]
    back = cell(server, "x")
    assert (back["result"], back.get("state_lost")) == ("1", None)


def test_a_copy_holds_nothing_open_and_says_what_does_not_come_back(host, server):
    host.write("input.txt", "one\ntwo\n")
    setup = """
        import asyncio, concurrent.futures, fcntl, socket, sqlite3, subprocess
        listener = socket.create_server(("127.0.0.1", 8123))
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(int).result()
        source = open("input.txt", "rb", 0); source.read(4); fcntl.flock(source, fcntl.LOCK_EX)
        db = sqlite3.connect("db"); db.execute("create table t as select 1 as n"); db.commit()
        await asyncio.sleep(0)
    """
    value(server, setup)
    lost = "without 1 thread, 2 socket or pipe ends"
    assert lost in warnings_of(server.call("create_checkpoint"))
    going_on = """
        listener.close(); socket.create_server(("127.0.0.1", 8123))
        child.communicate(); source.read(); source.close()
        fcntl.flock(open("input.txt"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        db.execute("update t set n = 2"); db.commit()
    """
    value(server, going_on, timeout_seconds=20)
    server.output("rm input.txt")
    assert lost in warnings_of(server.call("restore_checkpoint"))
    again = """
        rows = db.execute("select n from t").fetchall()
        source.read(), pool.submit(abs, -1).result(), await asyncio.sleep(0, 2), rows
    """
    assert value(server, again, timeout_seconds=20) == "(b'two\\n', 1, 2, [(1,)])"


def test_copies_are_bounded_and_a_busy_context_is_left_alone(host):
    server = host.mcp("--yield-after=1")
    for number in range(10):
        while cell(server, f"x = {number}")["running"]:
            time.sleep(1)
        server.call("create_checkpoint", name=f"c{number}")
    wait_until(lambda: interpreters(server) == 9, "the oldest copies to end")
    old = server.call("restore_checkpoint", checkpoint="c1")
    assert (old["contexts"], "only its last 8" in warnings_of(old)) == ([], True)
    for _ in range(4):
        assert server.call("restore_checkpoint", checkpoint="c2")["contexts"] == ["default"]
    wait_until(lambda: interpreters(server) == 11, "the oldest copies to end")

    assert cell(server, "import time; time.sleep(99)")["running"]
    assert "running a cell" in server.error("restore_checkpoint", checkpoint="c3").message
    busy = server.call("create_checkpoint")
    assert (busy["contexts"], "running a cell" in warnings_of(busy)) == ([], True)
    assert value(server, "x", interrupt=True) == "2"
    assert "stays as it is" in warnings_of(server.call("restore_checkpoint"))

    server.output("kill -9 $(grep -la '<[t]ideyard>' /proc/[0-9]*/cmdline | cut -d/ -f3)")
    assert "was killed" in warnings_of(server.call("restore_checkpoint", checkpoint="c9"))
    later = host.mcp().call("restore_checkpoint", checkpoint="c9")
    assert "those of another sandbox" in warnings_of(later)
