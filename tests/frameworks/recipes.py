"""A user who follows docs/guides/e2b.md, in a network that has only a registry and a mock model."""

import json
import re
import shlex
import subprocess
from http.server import BaseHTTPRequestHandler
from xml.etree import ElementTree

from harness import oci
from harness.agents import copy
from harness.host import REPOSITORY
from harness.images import DEBIAN

SOURCES = REPOSITORY / "tests/frameworks"
MODEL_PORT = 8099
TIMEOUT = 600


def make_venv(top, name):
    """Returns its directory of programs. The checkout may be closed to the tests' user."""
    python, venv = top / "python", top / name
    if not python.exists():
        copy(REPOSITORY / "target/python", python)
    if not venv.exists():
        subprocess.run([python / "bin/python3", "-m", "venv", "--without-pip", venv], check=True)
        (packages,) = venv.glob("lib/python3.*/site-packages")
        copy(REPOSITORY / "target/frameworks" / name, packages)
        for script in (packages / "bin").iterdir():
            rest = script.read_bytes().partition(b"\n")[2]
            (venv / "bin" / script.name).write_bytes(f"#!{venv}/bin/python\n".encode() + rest)
            (venv / "bin" / script.name).chmod(0o755)
    return venv / "bin"


class Model:
    """OpenAI's Responses API. It makes the calls in `script`; at None it says the last result."""

    def __init__(self, lab):
        self.script = []
        self.results = []
        lab.serve(lambda it: _Handler(it, ("lab", 0), self), "127.0.0.1", MODEL_PORT)

    def answer(self, request):
        self.results += [str(it["output"]) for it in request["input"][-1:] if "output" in it]
        item = {"id": f"item_{len(self.script)}", "status": "completed"}
        # Inspect first asks something without tools, to see what the account supports.
        if call := request.get("tools") and self.script.pop(0):
            name, arguments = call
            item |= {"type": "function_call", "call_id": item["id"], "name": name}
            item |= {"arguments": json.dumps(arguments)}
        else:
            text = {"type": "output_text", "text": "".join(self.results[-1:]), "annotations": []}
            item |= {"type": "message", "role": "assistant", "content": [text]}
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        usage |= {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
        response = {"id": "response", "object": "response", "created_at": 1, "status": "completed"}
        return response | {"model": request["model"], "output": [item], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.server.answer(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def mirror_python_image(lab):
    """Has the stand-in for python:3.13-slim on the loopback, as the user's mirror of Docker Hub."""
    registry, host = oci.Distribution(lab), lab.host
    path = "PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
    image = oci.Image(DEBIAN.read_bytes(), compress=bytes, env=[path])
    registry.push("library/python:3.13-slim", image)
    mirrors = {"registry-mirrors": [f"http://{registry.address}"]}
    host.write(host.home / ".config/docker/daemon.json", json.dumps(mirrors))


class Recipe:
    """A section of the page, with its files written and its packages installed."""

    def __init__(self, host, title):
        self.host, name = host, title.split()[0].lower()
        page = (REPOSITORY / "docs/guides/e2b.md").read_text()
        self.text = page.split(f"\n### {title}\n")[1].split("\n### ")[0]
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", self.text, re.M | re.S):
            first, _, rest = block.partition("\n")
            if language == "sh":
                install, self.commands = first, rest
            else:
                host.write(first.removeprefix("# "), block)
        pinned = (SOURCES / f"{name}.txt").read_text().partition("\n")[0].split()
        assert set(shlex.split(install.removeprefix("pip install "))) <= set(pinned)
        host.prepend_path(
            f"{make_venv(host.root.parent / 'frameworks', name)}:{host.binary.parent}"
        )
        host.env["OPENAI_API_KEY"] = "sk-mock"
        host.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{MODEL_PORT}/v1"
        host.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

    def run(self, script):
        result = self.host.outside(["bash", "-ec", script], input=b"", timeout=TIMEOUT)
        print(result.out[-20_000:], result.err)
        assert "panicked at" not in result.err
        return result

    def follow(self):
        return self.run(self.commands).ok()

    def serve(self, command, *flags):
        """Runs another command against the recipe's server."""
        server = re.search(r"^(tideyard serve .*?) -- ", self.commands, re.MULTILINE)[1]
        return self.run(f"{server} {shlex.join(flags)} -- {command}")

    def run_suite(self, name):
        """Runs a module with the framework's pytest, and gives each test's failure or None."""
        self.host.write(name, (SOURCES / name).read_text())
        self.serve(f"pytest -q --tb=short --asyncio-mode=auto --junit-xml=report.xml {name}")
        report = ElementTree.parse(self.host.path("report.xml"))
        assert not report.findall(".//skipped")
        return {
            case.get("name").removeprefix("test_"): next((it.get("message") for it in case), None)
            for case in report.iter("testcase")
        }
