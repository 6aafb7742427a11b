"""One web server for all of the suite's hosts: the registries, and git with LFS."""

import json
import subprocess
import threading
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from compat.home import Home
from compat.namespaces import SERVERS
from compat.registries import GIT, Registries


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, registries: Registries, repositories: Path, home: Home) -> None:
        super().__init__((SERVERS, 80), Handler)
        self.registries, self.repositories, self.home = registries, repositories, home
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Clients hang up once they have what they want, as uv does on a wheel's metadata."""


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    @property
    def host(self) -> str:
        return self.headers["Host"].partition(":")[0]

    def translate_path(self, path: str) -> str:
        self.directory = str(self.server.registries.top / self.host)
        return super().translate_path(path)

    def end_headers(self) -> None:
        if self.path.startswith("/files/"):
            self.send_header("Cache-Control", "max-age=31536000, immutable")
        super().end_headers()

    def do_GET(self) -> None:
        if self.host != GIT:
            super().do_GET()
        elif self.path.startswith("/lfs/"):
            self._reply(HTTPStatus.OK, {}, self._lfs_object(self.path).read_bytes())
        else:
            self._run_git()

    def do_POST(self) -> None:
        if self.path.endswith("/info/lfs/objects/batch"):
            self._answer_lfs_batch()
        elif self.path.endswith(("/git-upload-pack", "/git-receive-pack")):
            self._run_git()
        else:
            self._read_body()
            self._reply(HTTPStatus.NOT_FOUND, {}, b"")

    def do_PUT(self) -> None:
        self._lfs_object(self.path).write_bytes(self._read_body())
        self._reply(HTTPStatus.OK, {}, b"")

    def _run_git(self) -> None:
        url, body = urlsplit(self.path), self._read_body()
        cgi = {
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROJECT_ROOT": str(self.server.repositories),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "REMOTE_USER": "anybody",
            "REQUEST_METHOD": self.command,
        }
        pipe = subprocess.PIPE
        with self.server.home.start(
            ["git", "http-backend"], env=cgi, stdin=pipe, stdout=pipe
        ) as git:
            head, _, content = git.communicate(body)[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self._reply(int(headers.pop("Status", "200")[:3]), headers, content)

    def _answer_lfs_batch(self) -> None:
        batch = json.loads(self._read_body())
        for entry in batch["objects"]:
            if batch["operation"] == "download" or not self._lfs_object(entry["oid"]).exists():
                entry["actions"] = {
                    batch["operation"]: {"href": f"http://{GIT}/lfs/{entry['oid']}"}
                }
        answer = json.dumps({"objects": batch["objects"]}).encode()
        self._reply(HTTPStatus.OK, {"Content-Type": "application/vnd.git-lfs+json"}, answer)

    def _lfs_object(self, path: str) -> Path:
        return self.server.repositories / f"lfs-{Path(path).name}"

    def _read_body(self) -> bytes:
        """What the scenarios push is small, so git and git-lfs never send it in chunks."""
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _reply(self, status: int, headers: dict[str, str], content: bytes) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass
