//! Runs someone else's MCP server in a sandbox.
