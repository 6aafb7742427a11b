#!/usr/bin/env python3
"""An MCP server on stdio that does what a test tells it: its tools evaluate the argument `code`.

It knows the handshake alone, unless its arguments say otherwise:
--stateless   it speaks 2026-07-28
--touchy      it exits if anything comes before `initialize`
--deaf        it ignores whatever comes before `initialize`
"""

import itertools
import json
import os
import queue
import socket
import sys
import threading
import time
from pathlib import Path

TOOLS = ["eval", "read_note", "write_note", "delete_note"]
INFO = {"name": "probe", "version": "1"}
CAPABILITIES = {
    "tools": {"listChanged": True},
    "resources": {"subscribe": True, "listChanged": True},
    "logging": {},
}
lines, received, waiting = [], [], {}
ids, writing = itertools.count(1), threading.Lock()
instance = os.urandom(8).hex()


def write(line):
    with writing:
        sys.stdout.write(line + "\n")
        sys.stdout.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}))


def notify(method, **params):
    send(method=method, params=params)


def ask(method, **params):
    """Sends the client a request, and returns the response's result or error."""
    answer = waiting[id := next(ids)] = queue.Queue()
    send(id=id, method=method, params=params)
    response = answer.get()
    return response.get("result", response.get("error"))


def seen(method):
    return [message for message in received if message.get("method") == method]


def until(condition):
    while not condition():
        time.sleep(0.01)


def reach(port):
    try:
        socket.create_connection(("localhost", port), 10).close()
    except OSError:
        return False
    return True


def call(request):
    names = {"request": request, "Path": Path, **globals()}
    try:
        value = eval(request["params"]["arguments"]["code"], names)
    except Exception as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def answer(request):
    params = request.get("params", {})
    match request["method"]:
        case "server/discover" if "--stateless" in sys.argv:
            return {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
        case "initialize":
            version = min(params["protocolVersion"], "2025-11-25")
            return {"protocolVersion": version, "capabilities": CAPABILITIES, "serverInfo": INFO}
        case "tools/list":
            return {"tools": [{"name": it, "inputSchema": {"type": "object"}} for it in TOOLS]}
        case "tools/call":
            return call(request)
        case "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe":
            return {}
    return None


def serve(request):
    if (result := answer(request)) is not None:
        send(id=request["id"], result=result)
    else:
        code = -32002 if request["method"] == "resources/read" else -32601
        send(id=request["id"], error={"code": code, "message": "unknown"})


def main():
    for line in sys.stdin:
        lines.append(line.rstrip("\n"))
        received.append(message := json.loads(line))
        if not seen("initialize") and "--touchy" in sys.argv:
            sys.exit("expected initialize")
        if not seen("initialize") and "--deaf" in sys.argv:
            continue
        if "method" not in message:
            waiting.pop(message["id"], queue.Queue()).put(message)
        elif "id" in message and message["method"] == "tools/call":
            threading.Thread(target=serve, args=[message], daemon=True).start()
        elif "id" in message:
            serve(message)
    # Python aborts if it exits while a daemon thread is writing.
    writing.acquire()


if __name__ == "__main__":
    main()
