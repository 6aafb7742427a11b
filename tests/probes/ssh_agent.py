"""Sends each argument, which is a message in hex, to the ssh agent, and prints the replies so."""

import os
import socket
import sys

agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["SSH_AUTH_SOCK"])
for message in map(bytes.fromhex, sys.argv[1:]):
    agent.sendall(len(message).to_bytes(4, "big") + message)
    length = int.from_bytes(agent.recv(4, socket.MSG_WAITALL), "big")
    print(agent.recv(length, socket.MSG_WAITALL).hex())
