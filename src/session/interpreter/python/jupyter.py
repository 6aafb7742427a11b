"""The program of a context for a Jupyter kernel: it starts the kernel, and translates for it."""

from __future__ import annotations

import hmac
import json
import os
import re
import select
import shutil
import signal
import socket
import string
import subprocess
import sys
import tempfile
import time
from typing import Any, NoReturn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .display import Display
    from .kernel_specs import FIRST_CODE, VARIABLES, find_spec, installed
    from .link import Link, attempt, encode
    from .zmtp import Peer

NEEDS_DOWNLOAD, NO_KERNEL = 93, 94  # program.rs knows them.
PORTS = ("shell", "iopub", "control", "stdin", "hb")
DELIMITER = b"<IDS|MSG>"
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# A kernel drops messages that are not read in time, and may drop the one that ends a cell.
LAST_MESSAGE_SECONDS = 10
EXIT_SECONDS = 3
LOG_BYTES = 4000


class Bridge:
    def __init__(self, link: Link, spec: dict[str, Any]) -> None:
        self.link, self.spec, self.shown = link, spec, Display(link)
        self.key, self.session = os.urandom(16).hex(), os.urandom(16).hex()
        self.is_up = self.is_running = self.has_failed = False
        # The kernel's own stdout and stderr go here until it is up.
        self.log, self.is_logging = b"", True

    def open(self) -> None:
        with tempfile.NamedTemporaryFile("w", prefix="kernel-", suffix=".json") as file:
            ports = free_ports()
            address = {"transport": "tcp", "ip": "127.0.0.1", "signature_scheme": "hmac-sha256"}
            json.dump({**address, "key": self.key, **{f"{k}_port": ports[k] for k in PORTS}}, file)
            file.flush()
            self.start(file.name)
            self.shell = self.connect(ports["shell"], b"DEALER")
            self.iopub = self.connect(ports["iopub"], b"SUB")
            self.control = self.connect(ports["control"], b"DEALER")
        # What it publishes before the subscription has reached it is lost.
        while self.iopub not in self.wait([self.iopub], 0.05):
            self.send(self.shell, "kernel_info_request")
            self.wait([self.shell])
            self.shell.receive()
        # This also takes what it has said while it started, which belongs to no cell.
        self.execute(FIRST_CODE.get(self.spec["language"], ""), is_silent=True)
        self.is_up = True
        # ipykernel publishes all that is written there, so it would come twice.
        self.log, self.is_logging = b"", "ipykernel" in " ".join(self.spec["argv"])

    def start(self, connection_file: str) -> None:
        places = {
            "connection_file": connection_file,
            "resource_dir": self.spec["directory"],
            "prefix": sys.prefix,
        }
        argv = [
            re.sub(r"\{(\w+)\}", lambda it: places.get(it[1], it[0]), word)
            for word in self.spec["argv"]
        ]
        if argv[0] in ("python", "python3"):
            argv[0] = sys.executable
        own = self.spec["env"].items()
        env = {name: string.Template(it).safe_substitute(os.environ) for name, it in own}
        pipe = subprocess.PIPE
        try:
            self.process = subprocess.Popen(
                argv, env={**os.environ, **env}, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            sys.exit(f"cannot run {argv[0]}: {error.strerror}")
        self.pipes: dict[Any, Any] = {self.process.stdout: sys.stdout}
        self.pipes[self.process.stderr] = sys.stderr

    def connect(self, port: int, kind: bytes) -> Peer:
        while True:
            try:
                return Peer(port, kind)
            except OSError:
                self.wait([], 0.02)

    def wait(self, sources: list[Any], seconds: float | None = None) -> list[Any]:
        """Returns those that can be read, and passes on the kernel's own output meanwhile."""
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while True:
            pause = min(max(deadline - time.monotonic(), 0), 1)
            ready = select.select([*sources, *self.pipes], [], [], pause)[0]
            for pipe in filter(self.pipes.__contains__, ready):
                self.copy(pipe)
            if found := [it for it in ready if it in sources]:
                return found
            if not ready and self.process.poll() is not None:
                self.exit()
            if time.monotonic() >= deadline:
                return []

    def copy(self, pipe: Any) -> None:
        data = os.read(pipe.fileno(), 1 << 16)
        if not data:
            del self.pipes[pipe]
        elif self.is_logging:
            self.log = (self.log + data)[-LOG_BYTES:]
        else:
            write(self.pipes[pipe], data)

    def exit(self) -> NoReturn:
        """Ends as the kernel did."""
        code = attempt(self.process.wait, EXIT_SECONDS)
        for pipe in select.select(list(self.pipes), [], [], 0)[0]:
            self.copy(pipe)
        if code != 0:
            write(sys.stderr, self.log)
        if code is not None and code < 0:
            attempt(signal.signal, -code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        sys.exit(1 if code is None else code)

    def send(self, peer: Peer, kind: str, **content: object) -> str:
        name = os.urandom(16).hex()
        header = {"msg_id": name, "msg_type": kind, "session": self.session, "version": "5.3"}
        header |= {"username": "user", "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
        parts = [json.dumps(it, ensure_ascii=False).encode() for it in (header, {}, {}, content)]
        signature = hmac.digest(self.key.encode(), b"".join(parts), "sha256").hex()
        peer.send([DELIMITER, signature.encode(), *parts])
        return name

    def receive(self, peer: Peer) -> tuple[str, str | None, dict[str, Any]]:
        """A message's kind, the request that it answers, and its content."""
        parts = peer.receive()
        start = parts.index(DELIMITER) + 2
        header, parent, _, content = (
            json.loads(it.decode(errors="replace")) or {} for it in parts[start : start + 4]
        )
        return header["msg_type"], parent.get("msg_id"), content

    def interrupt(self, *_: object) -> None:
        if self.is_running and self.spec.get("interrupt_mode") == "message":
            self.send(self.control, "interrupt_request")
        elif self.is_running:
            attempt(os.killpg, self.process.pid, signal.SIGINT)

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.interrupt)
        self.link.send("ready")
        while True:
            if self.iopub in self.wait([self.link.requests, self.iopub]):
                kind, _, content = self.receive(self.iopub)
                self.show(kind, content)
                continue
            cell = self.link.cell(self.link.receive())
            if cell:
                self.run(cell)
            if not cell or "last" in cell:
                self.send(self.control, "shutdown_request", restart=False)
                attempt(self.process.wait, EXIT_SECONDS)
                return
            self.link.send("done", descriptor=self.link.stderr)
            self.link.send("done")

    def run(self, cell: dict[str, list[str]]) -> None:
        self.shown.all_forms, self.has_failed = "all_forms" in cell, False
        variables = dict(it.split("=", 1) for it in cell.get("env", []))
        if variables and self.spec["language"] not in VARIABLES:
            known = ", ".join(VARIABLES)
            cause = f"a cell can have variables of its own only in kernels for {known}"
            return self.fail({"ename": "UsageError", "evalue": f"{cause}; set them in the code"})
        if "path" in cell:
            with open(cell["path"][0], encoding="utf-8-sig", errors="replace") as script:
                cell["code"] = [script.read()]
        self.set_variables(variables)
        self.is_running = True
        self.execute(cell["code"][0])
        self.is_running = False
        self.set_variables({name: os.environ.get(name) for name in variables})

    def set_variables(self, variables: dict[str, Any]) -> None:
        lines = [
            VARIABLES[self.spec["language"]][value is None].format(
                json.dumps(name, ensure_ascii=False), json.dumps(value, ensure_ascii=False)
            )
            for name, value in variables.items()
        ]
        if lines:
            self.execute("\n".join(lines), is_silent=True)

    def execute(self, code: str, is_silent: bool = False) -> None:
        options = {"silent": is_silent, "store_history": not is_silent, "user_expressions": {}}
        options |= {"allow_stdin": False, "stop_on_error": False}
        request = self.send(self.shell, "execute_request", code=code, **options)
        reply, is_idle = None, False
        while reply is None or not is_idle:
            ready = self.wait([self.iopub, self.shell], LAST_MESSAGE_SECONDS if reply else None)
            if not ready:
                write(sys.stderr, b"[the kernel may have dropped some of this cell's output]\n")
                break
            kind, parent, content = self.receive(ready[0])
            if parent == request and kind == "execute_reply":
                reply = content
            elif parent == request and kind == "status":
                is_idle = content.get("execution_state") == "idle"
            elif self.is_up and (kind == "error" or not (is_silent and parent == request)):
                self.show(kind, content)
        if self.is_up and reply and reply.get("status") != "ok" and not self.has_failed:
            self.fail({"ename": "Interrupt", "evalue": "the cell was interrupted", **reply})

    def show(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            stream = sys.stderr if content.get("name") == "stderr" else sys.stdout
            write(stream, encode(content.get("text", "")))
            # Any reply ends a piece of output, so callers get the kernel's own, as from E2B.
            self.link.send("piece", descriptor=stream.fileno())
        elif kind == "error":
            self.fail(content)
        elif kind in ("execute_result", "display_data", "update_display_data"):
            forms, is_main = content.get("data") or {}, kind == "execute_result"
            text = forms.get("text/plain")
            # The E2B API gives a string without its quotes.
            if is_main and self.shown.all_forms and re.fullmatch(r"(?s)(['\"]).*\1", str(text)):
                forms["text/plain"] = str(text)[1:-1]
            if forms:
                self.shown.send("result" if is_main else "display", forms)

    def fail(self, content: dict[str, Any]) -> None:
        self.has_failed = True
        name, value = str(content.get("ename")), str(content.get("evalue"))
        lines = content.get("traceback") or [f"{name}: {value}"]
        text = "".join(f"{str(it).rstrip()}\n" for it in lines)
        self.shown.error(*(COLOURS.sub("", it) for it in (name, value, text)))


def write(stream: Any, data: bytes) -> None:
    while data:
        data = data[os.write(stream.fileno(), data) :]


def free_ports() -> dict[str, int]:
    listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in PORTS}
    ports = {name: it.getsockname()[1] for name, it in listeners.items()}
    for listener in listeners.values():
        listener.close()
    return ports


def bridge() -> None:
    name, downloaded = sys.argv[1:]
    link, spec = Link(), find_spec(name, downloaded)
    # The kernel runs cells in JShell, which a JRE lacks.
    if spec is None and name == "java" and not downloaded and shutil.which("jshell"):
        sys.exit(NEEDS_DOWNLOAD)
    if spec is None:
        print(", ".join(installed(downloaded)) or "none", file=sys.stderr)
        sys.exit(NO_KERNEL)
    running = Bridge(link, spec)
    try:
        running.open()
        running.serve()
    except ConnectionError:
        running.exit()


bridge()
