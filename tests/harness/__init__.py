"""Drives the real binary from outside, as its users do.

`host` starts every process, `client` speaks MCP, `web` carries that over HTTP, and the other
modules build the surroundings: terminals, repositories, toolchains and networks.
"""
