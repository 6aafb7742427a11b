"""`tideyard serve`, with the E2B SDKs pointed at it by the variables that it prints."""

import json
import os
import re
import subprocess
from signal import SIGKILL

import pytest
from e2b import CommandExitException, Sandbox

from harness.host import PROBES
from harness.node import NPM_PREFIX, find_node
from harness.observe import wait_until
from harness.web import WebServer


class E2bServer(WebServer):
    def __init__(self, host, *flags, token=None, argv=None, env=None):
        argv = argv or [host.binary, "serve", "--listen", "127.0.0.1:0", *flags]
        super().__init__(host, argv=argv, token=token, env=env)
        self.printed = dict(re.findall(r"^export (\w+)=(.*)$", self.log, re.MULTILINE))
        self.env = self.printed | ({"E2B_API_KEY": token} if token else {})
        if host.lab:
            url = f"http://127.0.0.1:{self.bridge()}"
            self.env |= {f"E2B_{it}_URL": url for it in ("API", "SANDBOX", "VOLUME_API")}
        self.credentials = {"X-API-Key": self.env["E2B_API_KEY"]}

        patch = host.enter_context(pytest.MonkeyPatch.context())
        for name in [*os.environ]:
            if name.startswith("E2B_") or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name, value in self.env.items():
            if name.startswith("E2B_"):
                patch.setenv(name, value)

    def restart(self, *flags, signal=SIGKILL):
        """Ends this server, and starts another with its port and its key."""
        self.process.send_signal(signal)
        self.wait()
        argv = [self.host.binary, "serve", f"--listen={self.port}", *flags]
        return E2bServer(self.host, argv=argv, token=self.token)

    def api(self, method, path, body=None, headers=None):
        """The status and the JSON of a request with the API key."""
        reply = self.fetch(method, path, body, headers)
        return reply.status, json.loads(reply.text) if reply.text else None

    def visit(self, sandbox, port, path="/", method="GET", body=None, headers=None):
        """A request to a sandbox's port by its host name, and with no key."""
        own = {"Host": sandbox.get_host(port), "X-API-Key": None}
        return self.fetch(method, path, body, own | (headers or {}))


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def failure(sandbox, command, **options):
    """The result of a command that must fail."""
    with pytest.raises(CommandExitException) as caught:
        sandbox.commands.run(command, **options)
    return caught.value


def listed(**options):
    return [it.sandbox_id for it in Sandbox.list(**options).next_items()]


def stored_files(host):
    """The ids of the sandboxes that have files on the disk."""
    return {it.name for it in host.home.glob(".local/share/tideyard/serve/*/files/*")}


def move_into_archive(host, api, data, archive):
    """Stops the server, and packs what it has stored in `data` for tests/released/."""
    api.process.terminate()
    api.wait()
    # The CA, the preloads, the seeded settings and the mount points are this machine's.
    left_out = [
        f"--exclude={it}" for it in ("ca.*", "ca-*.pem", "port-names", "home/.[a-z]*", "ty-*")
    ]
    packed = host.outside(["tar", "-cz", "--owner=0", "--group=0", *left_out, "-C", data, "."])
    with archive.open("xb") as file:
        file.write(packed.stdout)
    host.outside(["find", data, "-mindepth", "1", "-delete"]).ok()


def run_javascript(api, name):
    """Runs the tests of a script in probes/, and returns how many there are."""
    result = subprocess.run(
        [find_node(22), "--input-type=module", "--test-reporter=tap"],
        input=(PROBES / f"{name}.mjs").read_text(),
        cwd=NPM_PREFIX,
        env={"PATH": os.environ["PATH"], **api.env},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.count("\nok ")


def serve_files(api, sandbox, port=8000):
    """Starts a web server in a sandbox's home."""
    sandbox.commands.run(f"python3 -m http.server {port}", background=True, timeout=0).disconnect()
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    wait_until(lambda: api.visit(sandbox, port, headers=token).status == 200, "the web server")


@pytest.fixture
def api(host):
    return E2bServer(host)


@pytest.fixture
def sandbox(api):
    return Sandbox.create()
