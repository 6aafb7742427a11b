"""A real Docker or Podman, started by scripts/engine, and the test's own view of it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from harness.host import REPOSITORY, SYSTEM_PATH, require
from harness.observe import PATIENCE, wait_until

LABEL = "tideyard.sandbox"
DEFAULT_IMAGE = "docker.io/library/python:3.13-slim"
# These are on the engine's own loopback. The first also stands in for Docker Hub.
REGISTRY = "127.0.0.1:5000"
PRIVATE_REGISTRY = "127.0.0.1:5001"
LOGIN = {"username": "tess", "password": "canary-password"}


class Engine(contextlib.ExitStack):
    def __init__(self, kind, directory):
        super().__init__()
        if os.geteuid() != 0:
            pytest.skip("needs root, to start a container engine")
        require("dockerd" if kind == "docker" else "podman", "busybox", "docker-registry")
        if not (REPOSITORY / "target/images/debian.tar").exists():
            pytest.skip("needs the image that scripts/image builds")
        self.directory = directory
        self.socket = directory / "run/engine.sock"
        self.www = directory / "www"
        self.url = f"unix://{self.socket}"
        self._script = self.enter_context(
            subprocess.Popen(
                [REPOSITORY / "scripts/engine", kind, directory],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        )
        transport = httpx.HTTPTransport(uds=str(self.socket))
        self._client = self.enter_context(
            httpx.Client(transport=transport, base_url="http://engine/v1.41/", timeout=PATIENCE)
        )
        assert self._script.stdout.readline() == b"ready\n", f"{kind} did not start"

    def api(self, method, path, **options):
        response = self._client.request(method, path, **options)
        assert response.is_success, f"{method} {path}: {response.text}"
        return response

    def has_image(self, name):
        return self._client.get(f"images/{name}/json").is_success

    def image_ids(self):
        return {image["Id"] for image in self.api("GET", "images/json").json()}

    def containers(self, anybodys=False):
        """The ids of Tideyard's containers, running or not."""
        query = {"all": "true", "filters": json.dumps({} if anybodys else {"label": [LABEL]})}
        return [entry["Id"] for entry in self.api("GET", "containers/json", params=query).json()]

    def inspect(self, container):
        return self.api("GET", f"containers/{container}/json").json()

    def assert_no_container(self):
        """Clears up after a failure, so that the next test is not blamed for it."""
        try:
            wait_until(lambda: not self.containers(), "every container to be removed")
        except AssertionError as error:
            for container in self.containers():
                error.add_note(str(self.inspect(container)["State"]))
                self._client.delete(f"containers/{container}", params={"force": "true"})
            error.add_note((self.directory / "log/engine").read_text()[-1000:])
            raise

    def command_prefix(self):
        """Enters the engine's namespaces, where /run and the network are not the machine's."""
        return [self.directory / "enter"]

    def run(self, *argv):
        """Runs a command as root in the engine's namespaces, and returns its output."""
        argv = [*self.command_prefix(), *argv]
        return subprocess.check_output(argv, env={"PATH": SYSTEM_PATH}, text=True)

    def serve(self, pages):
        """Replaces all that builds find at the image's package source."""
        for directory in filter(Path.is_dir, self.www.iterdir()):
            shutil.rmtree(directory)
        for path, content in pages.items():
            file = self.www / re.sub("/$", "/index.html", path).lstrip("/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)

    def podman_variables(self):
        """With these, a `podman` in the engine's namespaces shares its images and containers."""
        return dict(line.split("=", 1) for line in (self.directory / "env").read_text().split())

    def services(self):
        """The ids of the processes in the engine's namespaces that serve Podman's API."""
        return set(self.run("pgrep", "--full", r"^\S*podman .*system service").split())
