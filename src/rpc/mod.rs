//! JSON-RPC framing and transports, which the MCP front doors share.
