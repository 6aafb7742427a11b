"""Git's own HTTP server behind TLS and Basic authentication, with just enough of LFS."""

import base64
import json
import subprocess
from urllib.parse import urlsplit

from harness.host import SYSTEM_PATH
from harness.lab import PUBLIC
from harness.mocks import _Handler, authority


class GitServer:
    """Serves the repositories in `root` to whoever sends `login`, which is USER:PASSWORD."""

    def __init__(self, lab, name, root, login, port=443):
        self.root, self.login = root, login
        self.user = lab.host.user
        self.url = f"https://{name}" if port == 443 else f"https://{name}:{port}"
        self.large_files = {}
        lab.dns.records[name] = PUBLIC
        lab.serve(self._handle, PUBLIC, port)

    def _handle(self, connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            _GitHandler(secured, ("lab", 0), self)


class _GitHandler(_Handler):
    def do_GET(self):
        server, body, path = self.server, self._read_body(), urlsplit(self.path).path
        login = "Basic " + base64.b64encode(server.login.encode()).decode()
        if self.headers["Authorization"] != login:
            self._reply(401, {"WWW-Authenticate": 'Basic realm="git"'})
        elif path.endswith("/info/lfs/objects/batch"):
            # As Gitea does, it tells the client to send the same login again.
            request = json.loads(body)
            for item in request["objects"]:
                href = f"{server.url}/large/{item['oid']}"
                action = {"href": href, "header": {"Authorization": login}}
                item["actions"] = {request["operation"]: action}
            kind = {"Content-Type": "application/vnd.git-lfs+json"}
            self._reply(200, kind, json.dumps({"objects": request["objects"]}).encode())
        elif path.startswith("/large/"):
            stored = server.large_files.setdefault(path, body)
            self._reply(200, {}, stored if self.command == "GET" else b"")
        elif "/info/lfs/" in path:
            self._reply(404, {})
        else:
            self._run_backend(path, body)

    do_POST = do_PUT = do_GET

    def _run_backend(self, path, body):
        env = {f"HTTP_{name.upper().replace('-', '_')}": it for name, it in self.headers.items()}
        env |= {
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROJECT_ROOT": str(self.server.root),
            "PATH": SYSTEM_PATH,
            "PATH_INFO": path,
            "QUERY_STRING": urlsplit(self.path).query,
            "REMOTE_USER": "user",
            "REQUEST_METHOD": self.command,
        }
        as_user = self.server.user.popen_arguments()
        output = subprocess.check_output(
            ["git", "http-backend"], input=body, env=env, cwd="/", **as_user
        )
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self._reply(int(headers.pop("Status", "200").split()[0]), headers, content)

    def _reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
