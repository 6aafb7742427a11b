"""A real pseudo-terminal, with the test at the keyboard."""

import os
import re
import select
import termios

from harness.host import as_argv
from harness.observe import PATIENCE, wait_until


class Terminal:
    def __init__(self, host, rows=24, columns=80):
        self.host = host
        self.keyboard, self.device = os.openpty()
        host.callback(os.close, self.keyboard)
        host.callback(os.close, self.device)
        os.fchown(self.device, host.user.uid, host.user.gid)
        self.resize(rows, columns)
        self.screen = ""
        self.process = None
        self._seen = 0

    def start(self, command):
        """Runs a command with this as its controlling terminal."""
        # A session's leader gains a controlling terminal by opening one.
        argv = ["bash", "-c", 'exec 0<>"$(tty)"; exec "$@"', "bash", *as_argv(command)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = self.host.spawn(argv, env={"TERM": "xterm"}, **streams)
        return self

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.keyboard, (rows, columns))

    def settings(self):
        return termios.tcgetattr(self.device)

    def expect(self, pattern):
        """Waits for `pattern` to appear after the previous match."""

        def find():
            self._drain()
            return re.compile(pattern).search(self.screen, self._seen)

        try:
            match = wait_until(find, repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen shows {self.screen!r}") from None
        self._seen = match.end()
        return match

    def read(self):
        """All that has been shown so far."""
        self._drain()
        return self.screen

    def wait(self):
        def ended():
            self._drain()
            return self.process.poll() is not None

        wait_until(ended, "the command to end", PATIENCE)
        self._drain()
        return self.process.returncode

    def unread_input(self):
        """What the user's shell would read next."""
        ready, _, _ = select.select([self.device], [], [], 0)
        return os.read(self.device, 4096).decode() if ready else ""

    def _drain(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.screen += os.read(self.keyboard, 65536).decode(errors="replace")
