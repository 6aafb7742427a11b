"""Python packages that a test makes, an index for them, and the real data-science wheels."""

import base64
import io
import re
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest

from harness.host import REPOSITORY
from harness.mocks import authority
from harness.observe import PATIENCE

# scripts/setup.sh fetches them.
WHEELS = REPOSITORY / "target/wheels"


def wheel(name, version="1.0", *, requires=(), files=None):
    """Its name and contents. It has a module with `VERSION`, and a script that prints that."""
    info = f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {it}" for it in requires)]
    contents = {
        f"{name}.py": f"VERSION = {version!r}\ndef main():\n    print({name!r}, VERSION)\n",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **(files or {}),
    }
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        for path, text in contents.items():
            members.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", archive.getvalue()


def sdist(name, files, version="1.0"):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(f"{name}-{version}/{path}")
            member.size = len(data)
            members.addfile(member, io.BytesIO(data))
    return f"{name}-{version}.tar.gz", archive.getvalue()


class Index:
    """In a lab, on its loopback unless it is given an address."""

    def __init__(self, lab, port=8099, *, address="127.0.0.1", name=None, password=None):
        secure = port == 443
        self.authority = f"{name or address}:{port}"
        self.origin = f"http{'s' if secure else ''}://{self.authority}"
        self.url = f"{self.origin}/simple/"
        self.password = password
        self.knows_head = True
        self.headers = {}
        self.files, self.links, self.requests = {}, {}, []
        # While this is cleared, files are held back.
        self.flowing = threading.Event()
        self.flowing.set()
        lab.host.callback(self.flowing.set)
        lab.dns.records |= {name: address} if name else {}
        lab.serve(self._handle_tls if secure else self._handle, address, port)

    def add(self, *packages, file_host=None):
        for name, content in packages:
            (file_host or self).files[name] = content
            self.links[name] = f"{file_host.origin if file_host else ''}/files/{name}"
        return self

    @property
    def downloads(self):
        return [path.removeprefix("/files/") for path in self.requests if "/files/" in path]

    def _handle(self, connection):
        _Handler(connection, ("lab", 0), self)

    def _handle_tls(self, connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            self._handle(secured)

    def page(self, path):
        if match := re.fullmatch(r"/simple/(.+)/", path):
            starts = (f"{match[1]}-", f"{match[1].replace('-', '_')}-")
            links = [(n, url) for n, url in self.links.items() if n.startswith(starts)]
            anchors = "".join(f'<a href="{url}">{name}</a>' for name, url in links)
            return f"<!DOCTYPE html>{anchors}".encode() if links else None
        self.flowing.wait(4 * PATIENCE)
        return self.files.get(path.removeprefix("/files/"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server
        index.requests += [self.path] * (self.command == "GET")
        login = base64.b64encode(f"me:{index.password}".encode()).decode()
        if index.password and self.headers.get("Authorization") != f"Basic {login}":
            return self.send_error(401)
        page = index.page(self.path)
        if page is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if "/simple/" in self.path else "binary/x")
        self.send_header("Content-Length", str(len(page)))
        for name, value in index.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(page if self.command == "GET" else b"")

    def do_HEAD(self):
        return self.do_GET() if self.server.knows_head else self.send_error(501)

    def log_message(self, *_):
        pass


def offer_data_science(host, base_dir):
    """Lets the built-in templates install from the real wheels, into a cache that tests share."""
    if not (WHEELS / "requirements.txt").exists():
        pytest.skip("needs the data-science wheels, which scripts/test fetches")
    shared = base_dir / f"data-science-{host.backend.id}"
    if not shared.exists():
        shutil.copytree(WHEELS, shared / "wheels")
        host.mkdir(shared / "cache")
    host.env |= {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(shared / "wheels"),
        "XDG_CACHE_HOME": str(shared / "cache"),
    }
