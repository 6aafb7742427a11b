"""The second terminal. Each `Host` has a store of its own, and so sees only its own sandboxes."""

import contextlib
import json
import os
import select
import signal

from harness.host import as_argv
from harness.observe import PATIENCE, wait_until


def ps(host):
    return json.loads(host.tideyard("ps", "--json").ok())


def sockets(host):
    return [path for path in host.home.glob(".cache/tideyard/control/*/*") if path.is_socket()]


def logs(host, sandbox, *events):
    lines = host.tideyard("logs", sandbox, "--json").ok().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["event"] in events]


def read_line(process):
    """For a process that was started with `bufsize=0`."""
    assert select.select([process.stdout], [], [], PATIENCE)[0], "no line came"
    return process.stdout.readline().decode()


def enter(host, sandbox, command, **options):
    return host.tideyard("exec", sandbox, "--", *as_argv(command), **options)


def start(host, *flags, name="web", command="cat"):
    """A `run` that has started, and goes on until its input ends."""
    named = [f"--name={name}"] if name else []
    process = host.spawn(host.run_argv(f"echo ready; {command}", *named, *flags), bufsize=0)
    assert read_line(process) == "ready\n", process.stderr.read()
    return process


def detach(host, command, *flags, name="web"):
    """Returns its row of `ps`. Its Tideyard is no child of the test's, so we end it by pid."""
    id = host.tideyard("run", "--detach", f"--name={name}", *flags, "--", *as_argv(command)).ok()
    (row,) = (row for row in ps(host) if row["id"] == id)
    process = os.pidfd_open(row["pid"])

    def end():
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, signal.SIGKILL)
        select.select([process], [], [], PATIENCE)
        os.close(process)

    host.callback(end)
    return row


def pending(host, count=1):
    """Waits until the one sandbox has that many open questions, and returns their hosts."""

    def hosts():
        found = [name for row in ps(host) for name in row["pending_hosts"]]
        return len(found) >= count and found

    return wait_until(hosts, f"{count} questions", pause=0.05)
