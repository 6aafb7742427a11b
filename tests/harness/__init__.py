"""Drives the real binary from outside, as its users do.

`host` starts every process, `client` speaks MCP, and the other modules build the surroundings:
terminals, repositories, toolchains and networks.
"""
