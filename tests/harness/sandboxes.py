"""Sandboxes that a client launches, and what they leave in Tideyard's store."""

from pathlib import Path

from harness.observe import matches, wait_until


class Launched:
    """A new sandbox of a server. Its methods are the client's, with `sandbox_id` filled in."""

    def __init__(self, server, **arguments):
        self.server = server
        self.details = server.call("launch_sandbox", **arguments)
        self.id = self.details["sandbox_id"]

    def begin(self, tool, **arguments):
        plain = {k: str(v) if isinstance(v, Path) else v for k, v in arguments.items()}
        return self.server.begin(tool, {"sandbox_id": self.id, **plain})

    def call(self, tool, **arguments):
        return self.begin(tool, **arguments).data()

    def error(self, tool, **arguments):
        return self.begin(tool, **arguments).error()

    def run(self, command, **arguments):
        return self.server.run(command, sandbox_id=self.id, **arguments)

    def output(self, command, **arguments):
        return self.server.output(command, sandbox_id=self.id, **arguments)

    def start(self, command, **arguments):
        return self.server.start(command, sandbox_id=self.id, **arguments)

    def execute(self, *argv, **arguments):
        return self.call("execute_command", command=list(argv), **arguments)

    def listed(self):
        """This sandbox's entry in `list_sandboxes`."""
        entries = self.server.call("list_sandboxes")["sandboxes"]
        (entry,) = (entry for entry in entries if entry["sandbox_id"] == self.id)
        return entry

    def wait_stopped(self):
        wait_until(lambda: self.listed()["status"] == "stopped", f"{self.id} to stop")


def cache_of(host):
    return Path(host.env["XDG_CACHE_HOME"], "tideyard")


def data_of(host):
    return Path(host.env["XDG_DATA_HOME"], "tideyard")


def scratch_directories(host):
    """One for each sandbox that has throw-away files, below one for each running Tideyard."""
    return matches(cache_of(host), "scratch/*/*")


def statuses(server):
    return {s["sandbox_id"]: s["status"] for s in server.call("list_sandboxes")["sandboxes"]}
