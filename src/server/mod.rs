//! The protocols that Tideyard serves, and what they share.

pub(crate) mod control;
#[cfg(feature = "serve")]
pub(crate) mod e2b;
#[cfg(feature = "http")]
pub(crate) mod http;
#[cfg(feature = "mcp")]
pub(crate) mod mcp;
#[cfg(feature = "mcp")]
pub(crate) mod rpc;
#[cfg(feature = "wrap")]
pub mod wrap;
