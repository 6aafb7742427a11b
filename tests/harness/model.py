"""A mock model, in four APIs. It has a coding agent run one command, and then says `DONE`."""

import json
import secrets
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from harness.mocks import authority

DONE = "The mock has finished."
# Of the tools that run a command, each with its arguments for one.
SHELLS = {
    "Bash": lambda command: {"command": command},
    "bash": lambda command: {"command": command, "description": "Work"},
    "exec_command": lambda command: {"cmd": command, "yield_time_ms": 30000},
    "run_shell_command": lambda command: {"command": command},
}


@dataclass
class Request:
    path: str
    headers: dict
    body: str


class Model:
    def __init__(self):
        self.requests = []
        self.command = None
        # For an agent that has no tools, and takes its edits from the text.
        self.text = DONE

    @property
    def heard(self):
        return "".join(request.body for request in self.requests)

    def handle(self, connection):
        _Handler(connection, ("lab", 0), self)

    def handle_tls(self, connection):
        with authority().server.wrap_socket(connection, server_side=True) as secured:
            self.handle(secured)

    def next_call(self, request):
        """The tool and its arguments, if a command is due and this request offers a shell."""
        tools = json.dumps(request.get("tools", []))
        name = next((name for name in SHELLS if f'"name": "{name}"' in tools), None)
        if not (name and self.command):
            return None
        command, self.command = self.command, None
        return name, SHELLS[name](command)


def _anthropic(call, text, id):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": "mock"}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{id}", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    reason = "tool_use" if call else "end_turn"
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def _responses(call, text, id):
    content = [{"type": "output_text", "text": text}]
    item = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": content}
    if call:
        arguments = json.dumps(call[1])
        item = {"type": "function_call", "call_id": id, "name": call[0], "arguments": arguments}
    return [
        {"type": "response.created", "response": {"id": id}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"id": id}},
    ]


def _chat(_call, text, id):
    chunk = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    return [
        chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": text}}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ]


def _whole_chat(text):
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    reply = {"id": "whole", "object": "chat.completion", "created": 1, "model": "mock"}
    return reply | {"choices": [choice], "usage": usage}


def _gemini(call, text, _id):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": text}
    content = {"role": "model", "parts": [part]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


APIS = {
    "/messages": _anthropic,
    "/responses": _responses,
    "/chat/completions": _chat,
    ":streamGenerateContent": _gemini,
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        # On this status Codex gives up its WebSocket at once.
        self._reply(426 if "Upgrade" in self.headers else 404, "application/json", "{}")

    def do_POST(self):
        model, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        model.requests.append(Request(path, headers, body))
        api = next((api for end, api in APIS.items() if path.endswith(end)), None)
        if not api:
            return self._reply(404, "application/json", "{}")
        # Aider asks so for a commit's message, and would retry for minutes.
        if api is _chat and not json.loads(body).get("stream"):
            return self._reply(200, "application/json", json.dumps(_whole_chat(DONE)))
        events = api(model.next_call(json.loads(body)), model.text, secrets.token_hex(8))
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        text = "".join(f"{n}data: {json.dumps(e)}\n\n" for n, e in zip(names, events, strict=True))
        return self._reply(200, "text/event-stream", text)

    def _reply(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
