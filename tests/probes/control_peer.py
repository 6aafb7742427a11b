"""One end of a control socket, which cannot give the proof.

`client PATH` prints whether the server's secret can be read, and its answer to a guess.
`server PATH` listens until its input ends, and prints whatever a client sends after the handshake.
"""

import json
import os
import socket
import sys
import threading


def say(stream, message):
    stream.write(json.dumps(message) + "\n")
    stream.flush()


def client(connection, path):
    connection.connect(path)
    stream = connection.makefile("rw")
    pid = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    reply = json.loads(stream.readline())
    if challenge := reply.get("challenge"):
        try:
            os.readlink(f"/proc/{pid}/fd/{challenge['descriptor']}")
            print("secret readable")
        except OSError:
            pass
        say(stream, {"proof": "0" * 64, "descriptor": 0})
        reply = json.loads(stream.readline())
    print(reply["failed"]["message"])


def server(listener):
    while True:
        with listener.accept()[0] as connection, connection.makefile("rw") as stream:
            say(stream, {"challenge": {"version": 1, "descriptor": 0}})
            if stream.readline():
                say(stream, {"proof": "0" * 64})
                print(stream.readline(), end="", flush=True)


role, path = sys.argv[1:]
os.chdir(os.path.dirname(path))
with socket.socket(socket.AF_UNIX) as end:
    if role == "client":
        client(end, os.path.basename(path))
    else:
        end.bind(os.path.basename(path))
        end.listen()
        threading.Thread(target=server, args=(end,), daemon=True).start()
        print("listening", flush=True)
        sys.stdin.read()
