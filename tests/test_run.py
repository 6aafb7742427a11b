"""`tideyard run` with pipes and files: it should behave like the command itself."""

import random
import re
import signal
import socket
import time

import pytest

from harness.host import python
from harness.observe import PATIENCE, Sleeper

pytestmark = pytest.mark.portable


@pytest.mark.parametrize("code", [0, 1, 42, 255])
def test_exit_code_is_the_commands_and_nothing_is_printed(host, code):
    result = host.inside(f"exit {code}")
    assert (result.code, result.out, result.err) == (code, "", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_death_by_signal_is_128_plus_its_number(host, number):
    assert host.inside(f"ulimit -c 0; kill -{int(number)} $$").code == 128 + number


@pytest.mark.parametrize("name", ["no-such-program", "./no-such-program"])
def test_missing_command_is_127(host, name):
    result = host.inside([name])
    assert (result.code, result.out) == (127, "")
    assert "no-such-program" in result.err


@pytest.mark.parametrize("name", ["./plain.txt", "./folder"])
def test_command_that_cannot_run_is_126(host, name):
    host.write("plain.txt", "echo hi\n")
    host.mkdir("folder")
    result = host.inside([name])
    assert (result.code, result.out) == (126, "")
    assert name[2:] in result.err


def test_script_in_the_workspace_runs(host):
    host.write("tool", "#!/usr/bin/env python3\nprint('ran')\n", mode=0o755)
    assert host.inside(["./tool"]).ok() == "ran"


def test_text_without_an_interpreter_goes_to_the_shell_and_other_bytes_do_not(host):
    host.write("text", b'echo "ran with $1"; exit\n\0', mode=0o755)
    host.write("bytes", b"\0\necho ran\n", mode=0o755)
    assert host.inside(["./text", "a b"]).ok() == "ran with a b"
    result = host.inside(["./bytes"])
    assert (result.code, result.out, "Exec format error" in result.err) == (126, "", True)


def test_arguments_arrive_unchanged(host):
    words = ["a b", "", "'q'", '"', "$HOME", "*", "--timeout", "--", "é\n", "\udcff"]
    result = host.inside(["printf", r"%s\0", *words])
    assert result.stdout.decode(errors="surrogateescape").split("\0")[:-1] == words


def test_stdout_and_stderr_stay_apart_and_untranslated(host):
    result = host.inside(r"printf 'a\nb'; printf 'c\n\033[1md' >&2")
    assert (result.stdout, result.stderr) == (b"a\nb", b"c\n\x1b[1md")


def test_pipes_are_not_terminals(host):
    assert host.inside("test -t 0 || test -t 1 || test -t 2").code == 1


def test_binary_data_passes_both_ways(host):
    data = random.randbytes(8 << 20)
    result = host.inside(["cat"], input=data)
    assert (result.code, result.stdout == data) == (0, True)


def test_output_is_not_held_back(host):
    process = host.spawn(host.run_argv(["cat"]))
    for line in (b"one\n", b"two\n"):
        process.stdin.write(line)
        process.stdin.flush()
        assert process.stdout.readline() == line


@pytest.mark.as_root_too
def test_standard_streams_open_by_name_on_pipes(host):
    line = host.run_line("cat /dev/stdin > /dev/stdout; echo err > /dev/stderr")
    assert host.outside(f"echo in | {line} 2>&1 | cat").ok() == "in\nerr"


@pytest.mark.as_root_too
def test_standard_streams_open_by_name_on_files_outside_the_workspace(host):
    host.write(host.elsewhere / "in", "in\n")
    line = host.run_line("cat /dev/stdin > /dev/stdout && echo err > /dev/stderr")
    host.outside(f"{line} <$D/in >$D/out 2>$D/err", env={"D": str(host.elsewhere)})
    assert host.read(host.elsewhere / "err") == "err\n"
    assert host.read(host.elsewhere / "out") == "in\n"


def test_process_substitution_works(host):
    assert host.inside("cat <(echo one) <(echo two)").ok() == "one\ntwo"


def test_stdin_from_a_file(host, canary):
    with canary.path.open("rb") as file:
        assert host.inside(["cat"], stdin=file).ok() == canary.secret


@pytest.mark.as_root_too
def test_file_given_as_stdin_cannot_be_written(host, canary):
    reopen = "echo changed > /proc/self/fd/0"
    with canary.path.open("rb") as file:
        host.inside(reopen, stdin=file)
        assert canary.intact
        host.outside(reopen, stdin=file).ok()
        assert not canary.intact


def test_stdin_and_stdout_on_a_socket(host):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = host.spawn(host.run_argv(["tr", "a-z", "A-Z"]), stdin=theirs, stdout=theirs)
        ours.settimeout(PATIENCE)
        ours.sendall(b"quiet")
        ours.shutdown(socket.SHUT_WR)
        assert ours.makefile("rb").read() == b"QUIET"
    assert process.wait(PATIENCE) == 0


def test_closed_stdin_is_harmless(host):
    assert host.outside(f"{host.run_line('echo hi')} <&-").ok() == "hi"


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_output_is_like_dev_null(host, closing):
    line = host.run_line("echo out && echo err >&2 && echo kept > file && exit 7")
    assert host.outside(f"{line} {closing}").code == 7
    assert (host.workspace / "file").read_text() == "kept\n"


def test_open_stdin_does_not_delay_the_exit(host):
    assert host.spawn(host.run_argv(["true"])).wait(PATIENCE) == 0


def test_reader_that_leaves_ends_the_command_quietly(host):
    result = host.outside(f"{host.run_line(['yes'])} | head -1; echo ${{PIPESTATUS[0]}}")
    assert (result.out, result.err) == (f"y\n{128 + signal.SIGPIPE}\n", "")


def test_command_starts_with_no_signal_blocked_or_ignored(host):
    grep = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    ignoring = ["bash", "-c", 'trap "" USR1 40 64; exec "$@"', "bash"]

    def masks(argv):
        return {int(mask, 16) for mask in host.outside([*ignoring, *argv]).ok().split()[1::2]}

    assert masks(host.run_argv(grep)) == {0} != masks(grep)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "USR1"])
@pytest.mark.as_root_too
def test_signals_reach_the_command(host, name):
    source = f"""
import signal, sys, time
signal.signal(signal.SIG{name}, lambda *_: sys.exit(7))
print("ready", flush=True)
while True:
    time.sleep(0.05)
"""
    process = host.spawn(host.run_argv(python(source)))
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait(PATIENCE) == 7


def test_unhandled_signal_ends_the_command(host):
    sleeper = Sleeper()
    process = host.spawn(host.run_argv(sleeper.argv))
    sleeper.wait_started()
    process.terminate()
    assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    sleeper.assert_gone()


def test_timeout_ends_the_whole_tree_and_keeps_the_output(host):
    sleeper = Sleeper()
    process = host.spawn(host.run_argv(f"echo so far; setsid {sleeper} & {sleeper}", "--timeout=1"))
    assert process.stdout.readline() == b"so far\n"
    started = time.monotonic()
    assert process.wait(PATIENCE) == 124
    assert time.monotonic() - started < 2
    assert not sleeper.pids()


def test_timeout_ends_a_command_that_ignores_sigterm(host):
    sleeper = Sleeper()
    assert host.inside(f"trap '' TERM; {sleeper}", "--timeout", "1").code == 124
    assert not sleeper.pids()


def test_timeout_that_is_not_reached_changes_nothing(host):
    assert host.inside("exit 3", "--timeout", "600").code == 3


def test_background_child_ends_with_the_run(host):
    sleeper = Sleeper()
    assert host.inside(f"{sleeper} & echo hi").ok() == "hi"
    sleeper.assert_gone(within=2)


@pytest.mark.requires("ends_with_tideyard")
@pytest.mark.as_root_too
def test_sigkill_of_tideyard_ends_every_process(host):
    sleeper = Sleeper()
    process = host.spawn(host.run_argv(f"setsid {sleeper} & ({sleeper} &); {sleeper}"))
    sleeper.wait_started(3)
    process.kill()
    sleeper.assert_gone(within=2)


def test_runs_in_one_workspace_can_overlap(host):
    processes = [host.spawn(host.run_argv(f"echo {n} > {n}.txt; cat")) for n in range(8)]
    for process in processes:
        out, err = process.communicate(b"x", PATIENCE)
        # The first to need an image says that it is being built.
        assert (out, re.sub(b"tideyard: building.*\n", b"", err)) == (b"x", b"")
    assert len(list(host.workspace.iterdir())) == 8


def test_no_command_runs_a_shell_on_stdin(host):
    assert host.tideyard("run", input="echo $((6 * 7))\n").ok() == "42"


def test_last_output_through_a_process_substitution_arrives(host):
    assert host.inside(["bash", "-c", "exec > >(tee log); echo done"]).ok() == "done"
    assert host.read("log") == "done\n"


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_signal_to_its_reaper_does_not_let_a_command_outlive_the_timeout(host, name):
    sleeper = Sleeper()
    # The pauses put the signal after the reaper's report of the start, and before the shell's exit.
    script = f"setsid {sleeper} & sleep 0.3; kill -{name} $PPID; sleep 0.3"
    assert host.inside(script, "--timeout", "3").code == 137
    sleeper.assert_gone(within=2)


@pytest.mark.requires("mounts")
def test_background_writer_is_dead_when_the_run_returns(host):
    sleeper = Sleeper()
    script = f"setsid sh -c 'trap \"\" TERM HUP; {sleeper}' & (yes >&2 &); exit 3"
    assert host.inside(script).code == 3
    sleeper.assert_gone(within=0)


@pytest.mark.needs("unshare")
@pytest.mark.requires("native")
@pytest.mark.only_as("user")
def test_no_zombie_is_left_in_a_container_whose_first_process_collects_none(host):
    first = """
import glob, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(glob.glob("/proc/[0-9]*"))
"""
    container = ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    argv = [*container, "python3", "-c", first, *host.run_argv(["true"])]
    assert host.outside(argv).ok() == "['/proc/1']"
