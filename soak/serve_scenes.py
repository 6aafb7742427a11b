"""What a client of `tideyard serve` does."""

import base64
import json
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from bench import serve_client
from bench.failure import expect
from bench.serve_client import FRAME_HEAD, Sandbox
from soak import image
from soak.client import Tally
from soak.servers import ON_IMAGE, Server, Stage

LIFETIME = 3600
# For each template, a file in each place that a sandbox keeps.
COMMON = ("/home/user/kept", "/workspace/kept", "/tmp/kept")
PLACES = {"base": COMMON, ON_IMAGE: (*COMMON, f"{image.WRITABLE}/kept")}


class Api:
    """One connection."""

    def __init__(self, server: Server, tally: Tally) -> None:
        self._client = serve_client.Client(server.port)
        self._key, self._tally = server.token, tally

    def close(self) -> None:
        self._client.close()

    def _send(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> bytes:
        self._tally.add("serve")
        return self._client.send(method, path, body, headers).read()

    def control(self, method: str, path: str, **body: object) -> Any:
        headers = {"X-API-Key": self._key, "Content-Type": "application/json"}
        content = json.dumps(body).encode() if body else b""
        return json.loads(self._send(method, path, content, headers) or "null")

    def create(self, template: str) -> Sandbox:
        return _sandbox(self.control("POST", "/sandboxes", templateID=template, timeout=LIFETIME))

    def connect(self, sandbox: Sandbox) -> None:
        found = self.control("POST", f"/sandboxes/{sandbox.id}/connect", timeout=LIFETIME)
        expect("a resumed sandbox", _sandbox(found), sandbox)

    def kill(self, sandbox: Sandbox) -> None:
        self.control("DELETE", f"/sandboxes/{sandbox.id}")

    def output(self, sandbox: Sandbox, script: str) -> str:
        process = {"cmd": "/bin/sh", "args": ["-c", script]}
        message = json.dumps({"process": process, "stdin": False}).encode()
        headers = sandbox.headers | {"Content-Type": "application/connect+json"}
        frame = len(message).to_bytes(FRAME_HEAD, "big") + message
        frames = self._send("POST", "/process.Process/Start", frame, headers)
        events = [it.get("event", it) for it in serve_client.messages(frames)]
        ends = [it["end"]["status"] for it in events if "end" in it]
        expect(f"the end of `{script}`", ends or events, ["exit status 0"])
        pieces = (it.get("data", {}).get("stdout", "") for it in events)
        return b"".join(map(base64.b64decode, pieces)).decode()

    def write(self, sandbox: Sandbox, template: str, word: str) -> None:
        headers = sandbox.headers | {"Content-Type": "application/octet-stream"}
        for path in PLACES[template]:
            self._send("POST", f"/files?path={path}", f"{path} {word}\n".encode(), headers)

    def expect_files(self, sandbox: Sandbox, template: str, word: str) -> None:
        wanted = [f"{path} {word}\n" for path in PLACES[template]]
        seen = self.output(sandbox, f"cat {' '.join(PLACES[template])}")
        expect("a sandbox's files", seen, "".join(wanted))
        download = self._send("GET", f"/files?path={COMMON[0]}", b"", sandbox.headers)
        expect("a download", download.decode(), wanted[0])


def _sandbox(described: Any) -> Sandbox:
    return Sandbox(described["sandboxID"], described["envdAccessToken"])


class Veterans:
    """A sandbox of each template, which lives through all restarts."""

    def __init__(self, stage: Stage, tally: Tally) -> None:
        self.word = "first"
        with closing(Api(stage.restarted, tally)) as api:
            self.sandboxes = {template: api.create(template) for template in PLACES}
            for template, sandbox in self.sandboxes.items():
                api.write(sandbox, template, self.word)


class Tenant:
    def __init__(
        self, stage: Stage, veterans: Veterans, tally: Tally, chance: random.Random
    ) -> None:
        self.stage, self.veterans, self.tally, self.chance = stage, veterans, tally, chance

    @contextmanager
    def _written(self, word: str) -> Iterator[tuple[Api, Sandbox, str]]:
        """A new sandbox with the word in its files, which must still be there in the end."""
        template = self.chance.choice(list(PLACES))
        with closing(Api(self.stage.serve, self.tally)) as api:
            sandbox = api.create(template)
            api.write(sandbox, template, word)
            yield api, sandbox, template
            api.expect_files(sandbox, template, word)
            api.kill(sandbox)

    def pause(self, word: str) -> None:
        with self._written(word) as (api, sandbox, _):
            api.control("POST", f"/sandboxes/{sandbox.id}/pause", memory=self.chance.random() < 0.5)
            api.connect(sandbox)

    def fork(self, word: str) -> None:
        with self._written(word) as (api, sandbox, template):
            (fork,) = api.control("POST", f"/sandboxes/{sandbox.id}/fork", timeout=LIFETIME)
            _use_copy(api, _sandbox(fork["sandbox"]), template, word)

    def template_from_snapshot(self, word: str) -> None:
        with self._written(word) as (api, sandbox, template):
            saved = api.control("POST", f"/sandboxes/{sandbox.id}/snapshots", memory=False)
            _use_copy(api, api.create(saved["snapshotID"]), template, word)
            api.control("DELETE", f"/templates/{saved['snapshotID']}")

    def restart(self, word: str) -> None:
        """What the server has acknowledged a moment before its SIGKILL holds after it."""
        server, veterans = self.stage.restarted, self.veterans.sandboxes
        with self.stage.restarting:
            with closing(Api(server, self.tally)) as api:
                template = self.chance.choice(list(PLACES))
                newcomer, killed = api.create(template), api.create(template)
                everyone = [*veterans.items(), (template, newcomer)]
                api.output(newcomer, "sleep 999 >/dev/null 2>&1 &")
                for template, sandbox in veterans.items():
                    api.expect_files(sandbox, template, self.veterans.word)
                for template, sandbox in everyone:
                    api.write(sandbox, template, word)
                api.kill(killed)
                server.restart()
            self.veterans.word = word
            with closing(Api(server, self.tally)) as api:
                listed = {
                    it["sandboxID"]: it["state"] for it in api.control("GET", "/v2/sandboxes")
                }
                expect("the stored sandboxes", listed, {it.id: "paused" for _, it in everyone})
                for template, sandbox in everyone:
                    api.connect(sandbox)
                    api.expect_files(sandbox, template, word)
                api.kill(newcomer)


def _use_copy(api: Api, copy: Sandbox, template: str, word: str) -> None:
    api.expect_files(copy, template, word)
    api.write(copy, template, "only in the copy")
    api.kill(copy)
