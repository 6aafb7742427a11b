"""Images in the OCI's format, entry by entry, and registries that serve them."""

import base64
import gzip
import hashlib
import http.client
import json
import subprocess
import tarfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from harness.engines import LOGIN
from harness.host import require
from harness.images import ARCHITECTURE
from harness.observe import wait_until

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
AUTH = base64.b64encode("{username}:{password}".format(**LOGIN).encode()).decode()
HTPASSWD = "tess:$2b$04$RQaup0OIKaCpptsaRknZMuVnZmYnkYtg2ZTwtNborJTtHqj87yCVa\n"


def entry(name, content=b"", type=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = type, len(content), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT) + content + bytes(-len(content) % 512)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target, **fields):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target), **fields)


def layer(*entries):
    return b"".join(entries) + bytes(1024)


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def zstd(data):
    require("zstd")
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


class Image:
    """`blobs` has all but the manifest, by digest."""

    def __init__(
        self,
        *layers,
        compress=gzip.compress,
        architecture=ARCHITECTURE,
        diff_ids=None,
        env=("PATH=/bin",),
    ):
        self.blobs = {}
        self.platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(it) for it in layers]}
        config = self.platform | {"config": {"Env": env}, "rootfs": rootfs}
        self.config = self._add("config.v1+json", json.dumps(config).encode())
        self.id = self.config["digest"]
        self.layers = [self._add("layer.v1.tar+gzip", compress(it)) for it in layers]

    def _add(self, kind, blob):
        self.blobs[digest(blob)] = blob
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": digest(blob), "size": len(blob)}

    @property
    def manifest(self):
        parts = {"config": self.config, "layers": self.layers}
        return json.dumps({"schemaVersion": 2, "mediaType": MANIFEST} | parts).encode()

    def descriptor(self):
        sized = {"digest": digest(self.manifest), "size": len(self.manifest)}
        return {"mediaType": MANIFEST, "platform": self.platform} | sized


def index(descriptors):
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": descriptors}).encode()


def layout(**images):
    """The files of an OCI directory, with an image for each tag."""
    files, tag_key = (
        {"oci-layout": b'{"imageLayoutVersion":"1.0.0"}'},
        "org.opencontainers.image.ref.name",
    )
    for image in images.values():
        for blob in (*image.blobs.values(), image.manifest):
            files[f"blobs/{digest(blob).replace(':', '/')}"] = blob
    tagged = [it.descriptor() | {"annotations": {tag_key: tag}} for tag, it in images.items()]
    return files | {"index.json": index(tagged)}


def write_layout(host, directory, **images):
    for name, content in layout(**images).items():
        host.write(host.path(directory) / name, content)
    return f"oci:{host.path(directory)}"


def store_of(host):
    return Path(host.env["XDG_DATA_HOME"], "tideyard/images")


def stored(host):
    """The id of each name."""
    return {it["name"]: it["id"] for it in json.loads(host.tideyard("images", "--json").ok())}


def layers_of(host):
    return [it for it in store_of(host).glob("layers/*") if it.is_dir()]


class Distribution:
    """The real docker-registry, on the loopback of the test's own network."""

    def __init__(self, lab, port=5000, *, private=False):
        require("docker-registry")
        self.lab, self.port, self.address = lab, port, f"127.0.0.1:{port}"
        host, directory = lab.host, lab.host.mkdir(lab.host.root / f"registry-{port}")
        settings = {
            "version": 0.1,
            "http": {"addr": self.address},
            "storage": {"filesystem": {"rootdirectory": str(directory)}},
        }
        if private:
            accounts = host.write(directory / "htpasswd", HTPASSWD)
            settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(accounts)}}
        file, self.log = (
            host.write(directory / "config.yml", json.dumps(settings)),
            directory / "log",
        )
        with self.log.open("w") as log:
            self.process = host.spawn(["docker-registry", "serve", file], stdout=log, stderr=log)
        wait_until(lambda: "listening on" in self.log.read_text(), "the registry to listen")

    def push(self, name, *images):
        """Several images are one's platforms. Returns the full name."""
        repository, tag = name.split(":")
        for image in images:
            for key, blob in image.blobs.items():
                place = self._request("POST", f"/v2/{repository}/blobs/uploads/")
                self._request("PUT", f"{place}&digest={key}", blob)
            known_as = digest(image.manifest) if images[1:] else tag
            self._request("PUT", f"/v2/{repository}/manifests/{known_as}", image.manifest, MANIFEST)
        if images[1:]:
            platforms = index([it.descriptor() for it in images])
            self._request("PUT", f"/v2/{repository}/manifests/{tag}", platforms, INDEX)
        return f"{self.address}/{name}"

    def _request(self, method, path, body=b"", kind="application/octet-stream"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = self.lab.connect(self.port)
        headers = {"Authorization": f"Basic {AUTH}", "Content-Type": kind}
        connection.request(method, path.removeprefix(f"http://{self.address}"), body, headers)
        response = connection.getresponse()
        assert response.status < 300, response.read()
        return response.getheader("Location")


class MockRegistry:
    """Serves one image under any name. `misbehave` may answer a request in its place."""

    def __init__(self, image, misbehave=lambda request: False):
        self.image, self.misbehave, self.requests = image, misbehave, []
        self.was_read_to_the_end = False

    def handle(self, connection):
        _Handler(connection, ("lab", 0), self)

    def downloads(self, descriptor):
        return sum(path.endswith(descriptor["digest"]) for path, _ in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        image = self.server.image
        self.server.requests.append((self.path, self.headers["Authorization"]))
        self.blob = image.blobs.get(self.path.rpartition("/")[2])
        if not self.server.misbehave(self):
            self.answer(200, image.manifest if "/manifests/" in self.path else self.blob or b"")

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def answer_without_end(self, status, start=b""):
        """Until the client hangs up, which raises. One that takes 256 MiB has no limit."""
        self.send_response(status)
        self.end_headers()
        self.wfile.write(start)
        for _ in range(256):
            self.wfile.write(bytes(1 << 20))
        self.server.was_read_to_the_end = True
        return True

    def log_message(self, *_):
        pass


def tar_of(files):
    return layer(*(entry(name, content) for name, content in files.items()))
