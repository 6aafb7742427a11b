//! The protocols that Tideyard serves, and what they share.

#[cfg(feature = "serve")]
pub(crate) mod e2b;
#[cfg(feature = "http")]
pub(crate) mod http;
pub(crate) mod mcp;
pub(crate) mod rpc;
#[cfg(feature = "wrap")]
pub mod wrap;
