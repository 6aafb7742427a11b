//! JSON-RPC and its transports, as far as the MCP server and the relay share them.

pub(crate) mod batch;
pub(crate) mod framing;
#[cfg(feature = "http")]
pub(crate) mod http;
pub(crate) mod stdio;
