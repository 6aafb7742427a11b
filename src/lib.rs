//! A rootless sandbox for AI agents.

mod audit;
mod backend;
#[doc(hidden)]
pub mod cli;
mod egress;
mod error;
mod guest;
mod host;
mod link;
#[cfg(feature = "mcp")]
mod mcp;
mod policy;
mod sandbox;
mod tools;

pub use backend::Isolation;
pub use error::{Error, ErrorCode, Result};
pub use policy::{GitMode, IsolationLevel, NetworkMode, Policy, SandboxMode};
pub use sandbox::Sandbox;
pub use sandbox::jobs::Killed;
pub use tools::{Image, SideEffect, Tool, ToolGroup, ToolOutput, ToolSet};
