"""Ctrl-Z and `fg` through `tideyard run`, in a real shell."""

import termios
from pathlib import Path

import pytest

from harness.observe import Sleeper, wait_until
from harness.terminal import Terminal

# As an editor does: it puts the terminal back, and stops itself.
EDITOR = """
import os, signal, sys, termios, tty
while True:
    former = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    print("editing", flush=True)
    key = os.read(0, 1)
    termios.tcsetattr(0, termios.TCSANOW, former)
    if key == b"q":
        sys.exit(7)
    print("screen restored", flush=True)
    os.kill(0, signal.SIGTSTP if key == b"\\x1a" else signal.SIGSTOP)
"""


@pytest.fixture
def shell(host):
    """Without line editing, so that it leaves the terminal's modes alone."""
    return Terminal(host).start(["env", "PS1=prompt>", "sh", "-i"])


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0]


@pytest.mark.portable
def test_an_editor_suspends_itself_and_gets_its_keys_back(host, shell):
    edit(host, shell)


@pytest.mark.portable
@pytest.mark.only_on("docker")
@pytest.mark.needs("runsc")
def test_it_does_under_gvisor_too(host, shell):
    edit(host, shell, "--runtime=runsc")


def edit(host, shell, *flags):
    host.write("editor.py", EDITOR)
    before = shell.settings()
    shell.type(f"{host.run_line(['python3', 'editor.py'], *flags)}\r")
    for key in "\x1as":
        shell.expect("editing")
        shell.type(key)
        shell.expect(r"(?s)screen restored.*Stopped.*prompt>")
        assert shell.settings() == before
        shell.type("fg\r")
    shell.expect("editing")
    shell.type("q")
    shell.expect("prompt>")
    shell.type("echo code $?\r")
    shell.expect("code 7")
    assert shell.settings() == before


@pytest.mark.parametrize(
    "line",
    ["{run}", "{landlock}", "{run} | cat", "sh {script}"],
    ids=["alone", "landlock", "pipeline", "script"],
)
def test_ctrl_z_stops_the_whole_sandbox_until_fg(host, shell, line):
    sleeper = Sleeper()
    command = f"setsid {sleeper} & exec {sleeper}"
    run, landlock = host.run_line(command), host.run_line(command, "--isolation=landlock")
    script = host.write("script", f"{run}; echo")
    shell.type(line.format(run=run, landlock=landlock, script=script) + "\r")
    sleeper.wait_started(2)
    shell.type("\x1a")
    shell.expect(r"(?s)Stopped.*prompt>")
    wait_until(lambda: set(map(state, sleeper.pids())) == {"T"}, "both to stop")
    shell.type("fg\r")
    wait_until(lambda: set(map(state, sleeper.pids())) == {"S"}, "both to go on")
    shell.type("\x03")
    sleeper.assert_gone()


def test_fg_after_bg_gives_the_command_its_keys_again(host, shell):
    sleeper = Sleeper()
    before = shell.settings()
    shell.type(f"{host.run_line(sleeper.argv)}\r")
    sleeper.wait_started()
    shell.type("\x1a")
    shell.expect(r"(?s)Stopped.*prompt>")
    shell.type("bg\r")
    wait_until(lambda: state(*sleeper.pids()) == "S", "it to go on")
    assert shell.settings() == before
    shell.type("fg\r")
    wait_until(lambda: not shell.settings()[3] & termios.ICANON, "raw mode")
    shell.type("\x03")
    sleeper.assert_gone()


# With the timer, it would run while the watch on the workspace is stopped.
ALARM_CLOCK = """
import ctypes, fcntl, os, signal, struct, sys
try:
    fcntl.fcntl(0, fcntl.F_SETSIG, getattr(signal, sys.argv[1]))
except PermissionError:
    print("no signal for input", flush=True)
fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGUSR1)
event = struct.pack("qii48x", 0, getattr(signal, sys.argv[1]), 0)
assert ctypes.CDLL("librt.so.1").timer_create(1, event, ctypes.byref(ctypes.c_void_p())) == 0
os.kill(0, signal.SIGTSTP)
sys.exit(7)
"""


@pytest.mark.parametrize("name", ["SIGCONT", "SIGKILL"])
def test_run_does_not_stop_while_a_process_could_wake_itself(host, shell, name):
    host.write("clock.py", ALARM_CLOCK)
    shell.type(f"{host.run_line(['python3', 'clock.py', name])}; echo code $?\r")
    shell.expect(r"(?s)no signal for input.*a timer that would wake it.*code 7")


def test_with_no_shell_to_continue_it_the_command_goes_on(host):
    terminal = Terminal(host).start(host.run_argv("kill -TSTP 0; exit 7"))
    assert terminal.wait() == 7
