"""Drives the real binary from outside, as its users do.

`host` starts every process, `backends` says where its sandboxes run, `client` speaks MCP, `web`
carries that over HTTP, and the other modules build the surroundings: terminals, repositories,
toolchains, networks, container engines and images.
"""
