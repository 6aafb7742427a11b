"""The client of Kubernetes, against a mock of an API server."""

import base64
import json

from harness.host import TIDEYARD_FAILED
from harness.lab import PRIVATE, PUBLIC
from harness.mocks import CompanyProxy, authority

SERVER = "registry.example.test"


def test_a_reply_through_a_proxy_is_read_only_up_to_the_limit(host, lab):
    read_to_the_end, proxy = [], CompanyProxy(lab, PUBLIC)

    def answer_without_end(connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            secured.recv(1 << 16)
            secured.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for _ in range(256):
                secured.sendall(bytes(1 << 20))
            read_to_the_end.append(True)

    lab.serve(answer_without_end, PUBLIC, 443)
    lab.serve(proxy.handle, PRIVATE, 3128)
    cluster = {
        "server": f"https://{SERVER}",
        "certificate-authority-data": base64.b64encode(authority().bundle).decode(),
        "proxy-url": f"http://tess:p%40ss@{PRIVATE}:3128",
    }
    settings = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": "any"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    host.env["KUBECONFIG"] = str(host.write(host.home / "kubeconfig", json.dumps(settings)))
    result = host.tideyard("run", "--backend=kubernetes", "--", "true")
    assert "larger than the limit of 32 MiB" in result.err
    assert (result.code, read_to_the_end) == (TIDEYARD_FAILED, [])
    assert proxy.heads[0].startswith(f"CONNECT {SERVER}:443 ")
    assert f"Basic {base64.b64encode(b'tess:p@ss').decode()}" in proxy.heads[0]
