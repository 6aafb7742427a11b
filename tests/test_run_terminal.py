"""`tideyard run` on a real terminal."""

import signal
import termios

import pytest

from harness.host import probe, python
from harness.observe import Sleeper, wait_until
from harness.terminal import Terminal

pytestmark = pytest.mark.portable


@pytest.fixture
def terminal(host):
    return Terminal(host, rows=31, columns=97)


@pytest.mark.as_root_too
def test_command_has_a_controlling_terminal_of_the_same_size(host, terminal):
    script = "test -t 0 && test -t 1 && test -t 2 && tty && stty size < /dev/tty && echo $TERM"
    assert terminal.start(host.run_argv(script)).wait() == 0, terminal.screen
    assert terminal.screen.endswith("31 97\r\nxterm\r\n")


def test_typed_line_is_echoed_once(host, terminal):
    terminal.start(host.run_argv("echo ready; read line; echo got ${#line}")).expect("ready")
    terminal.type("marker\r")
    terminal.expect("got 6")
    assert terminal.screen.count("marker") == 1


def test_ctrl_d_ends_input(host, terminal):
    terminal.start(host.run_argv("echo ready; cat; exit 5")).expect("ready")
    terminal.type("\x04")
    assert terminal.wait() == 5


def test_ctrl_c_interrupts_the_command(host, terminal):
    sleeper = Sleeper()
    terminal.start(host.run_argv(sleeper.argv))
    sleeper.wait_started()
    terminal.type("\x03")
    assert terminal.wait() == 128 + signal.SIGINT


def test_ctrl_c_is_a_plain_key_in_raw_mode(host, terminal):
    source = "import os, tty; tty.setraw(0); print('ready', flush=True); print(os.read(0, 1))"
    terminal.start(host.run_argv(python(source))).expect("ready")
    terminal.type("\x03")
    assert terminal.wait() == 0
    assert r"b'\x03'" in terminal.screen


def test_resize_reaches_the_command(host, terminal):
    script = "trap 'stty size' WINCH; echo ready; while :; do sleep 0.05; done"
    terminal.start(host.run_argv(script)).expect("ready")
    terminal.resize(50, 132)
    assert terminal.expect("50 132")


@pytest.mark.parametrize(
    ("ending", "flags", "code"),
    [("exit 0", [], 0), ("kill -KILL $$", [], 137), ("sleep 99", ["--timeout", "1"], 124)],
    ids=["exit", "killed", "timeout"],
)
def test_terminal_settings_are_restored(host, terminal, ending, flags, code):
    before = terminal.settings()
    assert terminal.start(host.run_argv(f"stty raw -echo; {ending}", *flags)).wait() == code
    assert terminal.settings() == before


def test_terminal_settings_are_restored_after_sigterm(host, terminal):
    before = terminal.settings()
    terminal.start(host.run_argv("stty raw -echo; echo ready; exec sleep 99")).expect("ready")
    terminal.process.terminate()
    assert terminal.wait() == 128 + signal.SIGTERM
    assert terminal.settings() == before


def test_last_output_is_not_lost(host, terminal):
    assert terminal.start(host.run_argv(["seq", "20000"])).wait() == 0
    assert terminal.screen.split() == [str(n) for n in range(1, 20001)]


def test_redirected_stdout_stays_clean(host, terminal):
    line = host.run_line(r"printf 'a\nb\n'; echo note >&2")
    assert terminal.start(f"{line} | cat > out").wait() == 0
    assert host.path("out").read_bytes() == b"a\nb\n"
    assert "note" in terminal.screen


@pytest.mark.parametrize("redirect", ["> out", "| cat > out", "2> errors > out"])
def test_password_is_not_echoed_when_output_is_redirected(host, terminal, redirect):
    source = "import getpass; print(input('Name: '), getpass.getpass()[::-1])"
    before = terminal.settings()
    terminal.start(f"{host.run_line(python(source))} {redirect}")
    terminal.type("tess\r")
    terminal.expect("Password: ")
    terminal.type("hunter2\r")
    assert terminal.wait() == 0
    assert host.read("out").endswith("tess 2retnuh\n")
    assert (terminal.screen.count("tess"), terminal.screen.count("hunter2")) == (1, 0)
    assert terminal.settings() == before


@pytest.mark.requires("native")
@pytest.mark.parametrize("flags", [[], ["--isolation=landlock"]], ids=["namespaces", "landlock"])
def test_echo_goes_off_even_without_a_prompt(host, terminal, flags):
    terminal.start(f"{host.run_line('sleep .2; read -rs word; echo ${#word}', *flags)} > out")
    wait_until(lambda: not terminal.settings()[3] & termios.ECHO, "echo to go off")
    terminal.type("hunter2\r")
    assert (terminal.wait(), host.read("out")) == (0, "7\n")
    assert "hunter2" not in terminal.screen


def test_redirected_command_leaves_line_editing_to_the_users_terminal(host, terminal):
    before = terminal.settings()
    terminal.start(f"{host.run_line('echo ready >&2; cat; cat')} > out").expect("ready")
    assert terminal.settings() == before
    terminal.type("onx\x7fe\r\x04two\x04\x04")
    assert (terminal.wait(), host.read("out")) == (0, "one\ntwo")
    assert terminal.screen.count("two") == 1


def test_piped_stdin_is_read_while_output_goes_to_the_terminal(host, terminal):
    assert terminal.start(f"echo piped | {host.run_line(['tr', 'a-z', 'A-Z'])}").wait() == 0
    assert terminal.screen == "PIPED\r\n"


def test_no_command_opens_a_shell_with_job_control(host, terminal, canary):
    sleeper = Sleeper()
    terminal.start([host.binary, "run"]).expect(r"[$#] ")
    terminal.type(f"cat {canary.path}; {sleeper}\r")
    sleeper.wait_started()
    terminal.type("\x03")
    sleeper.assert_gone()
    terminal.type("echo $((6 * 7))x; exit 9\r")
    terminal.expect("42x")
    assert terminal.wait() == 9
    assert "job control" not in terminal.screen
    assert canary.secret not in terminal.screen


@pytest.mark.needs("vim")
def test_vim_edits_a_file(host, terminal):
    host.write("note.txt", "first line\n")
    terminal.start(host.run_argv(["vim", "-u", "NONE", "-N", "note.txt"])).expect("first line")
    terminal.type("osecond line\x1b:wq\r")
    assert terminal.wait() == 0
    assert host.read("note.txt") == "first line\nsecond line\n"


@pytest.mark.parametrize("redirect", ["", "< /dev/null", "| cat", "< /dev/null 2>&1 | cat"])
@pytest.mark.as_root_too
def test_keystrokes_cannot_be_pushed_into_the_users_terminal(host, terminal, redirect):
    twin = Terminal(host).start(probe("push_keys"))
    twin.wait()
    if "pushed" not in twin.unread_input():
        pytest.skip("this kernel has TIOCSTI turned off")

    terminal.start(f"{host.run_line(probe('push_keys'))} {redirect}").wait()
    assert "tried" in terminal.screen
    assert terminal.unread_input() == ""


def test_keys_reach_a_pager_whose_stdin_is_a_pipe(host, terminal):
    source = """
import sys, tty
keys = open("/dev/tty")
tty.setcbreak(keys)
print("page", sys.stdin.read().strip(), flush=True)
sys.exit(6 if keys.read(1) == "q" else 1)
"""
    pipeline = ["bash", "-c", 'echo text | "$@"', "bash", *host.run_argv(python(source))]
    before = terminal.settings()
    terminal.start(pipeline).expect("page text")
    terminal.type("q")
    assert terminal.wait() == 6
    assert terminal.settings() == before
