"""A real one-node Kubernetes, started by scripts/cluster, and its administrator's view of it."""

import contextlib
import ctypes
import json
import os
import re
import socket
import ssl
import subprocess

import httpx
import pytest

from harness.client import forward, in_background
from harness.host import REPOSITORY, require
from harness.observe import PATIENCE, wait_until

NAMESPACE = "tideyard-sandboxes"
LABEL = "tideyard.sandbox"
BUSYBOX = "localhost/busybox:1"
# The API server's service, which a pod reaches unless the node drops what pods send.
SERVICE = "10.79.0.1"
GROUPS = {
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "runtimeclasses": "apis/node.k8s.io/v1",
}
GLOBAL = {"namespaces", "nodes", "persistentvolumes", "runtimeclasses"}
CLONE_NEWNET = 0x40000000


class Door(contextlib.ExitStack):
    """A port of the loopback that leads to the API server, in the cluster's own network."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster = cluster
        self.is_open = True
        self._clients = set()
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        self.port = self._listener.getsockname()[1]
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        in_background(self._accept)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                in_background(lambda client=client: self.handle(client))

    def handle(self, client):
        """Needs a thread of its own, which it moves into that network."""
        with client, contextlib.suppress(OSError), open(self.cluster.network) as network:
            assert ctypes.CDLL(None).setns(network.fileno(), CLONE_NEWNET) == 0
            if not self.is_open:
                return
            with socket.create_connection(("127.0.0.1", 443)) as server:
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._clients.add(client)
                back = in_background(lambda: forward(server, client))
                forward(client, server)
                back.join()
                self._clients.remove(client)

    def shut(self):
        self.is_open = False
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def kubeconfig(self, user="tideyard"):
        text = (self.cluster.directory / f"{user}.yaml").read_text()
        return text.replace("localhost:443", f"localhost:{self.port}")


class Cluster(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        if os.geteuid() != 0:
            pytest.skip("needs root, to start a cluster")
        require("busybox", "containerd", "curl", "iptables", "openssl", "runc")
        for needed in "images/debian.tar", "kubernetes/bin/kubelet":
            if not (REPOSITORY / "target" / needed).exists():
                pytest.skip(f"needs target/{needed}, which scripts/test fetches")
        self.directory = directory
        script = self.enter_context(
            subprocess.Popen(
                [REPOSITORY / "scripts/cluster", directory],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        )
        assert script.stdout.readline() == b"ready\n", "the cluster did not start"
        self.network = f"/proc/{(directory / 'pid').read_text().strip()}/ns/net"
        self.door = self.enter_context(Door(self))
        token = re.search(r'token: "(.*)"', self.door.kubeconfig("admin"))[1]
        self._client = self.enter_context(
            httpx.Client(
                base_url=f"https://localhost:{self.door.port}/",
                verify=ssl.create_default_context(cafile=directory / "certificates/apiserver.crt"),
                headers={"Authorization": f"Bearer {token}"},
                timeout=PATIENCE,
                trust_env=False,
            )
        )

    def run(self, program, *arguments):
        """Runs one of the programs that scripts/cluster lists."""
        return subprocess.check_output([self.directory / program, *arguments], text=True)

    def api(self, method, path, body=None, namespace=NAMESPACE):
        """`path` starts with a resource, such as `pods`. What is not there is None."""
        resource = re.match(r"\w+", path)[0]
        place = "" if resource in GLOBAL else f"namespaces/{namespace}/"
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._client.request(
            method,
            f"{GROUPS.get(resource, 'api/v1')}/{place}{path}",
            content=body and json.dumps(body),
            headers={"Content-Type": kind},
        )
        if response.status_code == 404:
            return None
        assert response.is_success, f"{method} {path}: {response.text}"
        return response.json()

    def list(self, resource, **options):
        return self.api("GET", resource, **options)["items"]

    @contextlib.contextmanager
    def having(self, resource, name, **fields):
        """Makes an object for the length of a block."""
        self.api("POST", resource, {"metadata": {"name": name}, **fields})
        try:
            yield
        finally:
            self.api("DELETE", f"{resource}/{name}")

    @contextlib.contextmanager
    def unenforced(self):
        self.run("network", "open")
        try:
            yield
        finally:
            self.run("network", "closed")

    def pods(self):
        """Those that are not being deleted, by their sandbox's id."""
        staying = (it for it in self.list("pods") if "deletionTimestamp" not in it["metadata"])
        return {pod["metadata"]["labels"][LABEL]: pod for pod in staying}

    def path_of(self, sandbox_id):
        return f"pods/{self.pods()[sandbox_id]['metadata']['name']}"

    def add_disk(self, name):
        """There is no provisioner, so each claim needs one of these."""
        path = self.directory / "data" / name
        path.mkdir()
        on_node = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "10Gi"},
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node]}},
        }
        self.api("POST", "persistentvolumes", {"metadata": {"name": name}, "spec": spec})

    def wait_empty(self, timeout=PATIENCE):
        def is_empty():
            return not self.list("pods") and not self.list("jobs")

        slowly(is_empty, "every pod and lease to go", timeout)

    def clear(self):
        """What a Tideyard that was killed has left would last as long as its lease."""
        for resource in "jobs", "pods":
            self.api("DELETE", resource, {"propagationPolicy": "Background"})


def slowly(condition, what, timeout=PATIENCE):
    """`wait_until`, for a condition that asks the API server."""
    return wait_until(condition, what, timeout, pause=0.2)
