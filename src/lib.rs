//! A rootless sandbox for AI agents, to embed in a Rust program. It needs no daemon and no other binary.
//!
//! Build a [`Policy`], launch a [`Sandbox`] with it, and run [`Command`]s there:
//!
//! ```
//! use tideyard::{Command, Policy, Sandbox};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> tideyard::Result<()> {
//! let sandbox = Sandbox::launch(&Policy::builder().memory(256 << 20).build()?).await?;
//! sandbox.write_file("names.txt", "b\na\n").await?;
//! let output = sandbox.run(Command::new("sort").arg("names.txt")).await?;
//! assert_eq!(output.stdout, b"a\nb\n");
//! sandbox.close().await?;
//! # Ok(()) }
//! ```
//!
//! [`Sandbox::spawn`] gives a command's streams:
//!
//! ```
//! # use tideyard::{Command, Policy, Sandbox};
//! use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let sandbox = Sandbox::launch(&Policy::builder().build()?).await?;
//! let mut child = sandbox.spawn(Command::shell("read name; echo hello, $name")).await?;
//! let mut lines = BufReader::new(child.stdout.take().ok_or("no stdout")?).lines();
//! child.stdin.as_mut().ok_or("no stdin")?.write_all(b"world\n").await?;
//! assert_eq!(lines.next_line().await?.as_deref(), Some("hello, world"));
//! assert!(child.wait().await?.success());
//! # Ok(()) }
//! ```
//!
//! A [`ToolSet`] gives an agent framework the tools of `tideyard mcp`, without MCP.
//!
//! Everything asynchronous runs on Tokio, with its I/O and time drivers enabled. Dropping a sandbox
//! ends it, with or without a runtime. The first launch raises the process's soft limit on open files
//! to the hard one.
//!
//! The only types of other crates in this API are `serde_json`'s values and Tokio's I/O traits, both at
//! version 1.

// A type that users can reach is part of the promise, so it must be exported on purpose.
#![warn(unnameable_types)]
// A build with fewer features leaves parts of the core without a user. The whole build finds dead code.
#![cfg_attr(
    not(all(
        feature = "wrap",
        feature = "serve",
        feature = "secrets",
        feature = "images",
        feature = "containers",
        feature = "e2b",
        feature = "modal",
        feature = "kubernetes"
    )),
    allow(dead_code)
)]

mod audit;
mod backend;
mod checkpoint;
mod choice;
// For the binary alone, and no part of the API.
#[doc(hidden)]
pub mod cli;
mod diagnostics;
#[cfg(any(feature = "serve", feature = "e2b"))]
mod e2b_wire;
mod error;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
#[cfg(any(test, fuzzing))]
mod fuzz_target;
mod gateway;
mod guest;
mod host;
#[cfg(feature = "images")]
mod image;
#[cfg(any(feature = "mcp", feature = "e2b", feature = "containers"))]
mod json_limit;
mod link;
mod operator;
mod plan;
mod policy;
mod progress;
mod sandbox;
mod server;
mod session;
mod sync;
mod tools;
mod workers;

pub use audit::{Warning, WarningKind};
pub use backend::Isolation;
pub use error::{Error, ErrorCode, Result};
pub use policy::{
    Backend, Config as Policy, GitMode, IsolationLevel, NetworkMode, PolicyBuilder, SandboxMode,
};
pub use sandbox::{Command, Killed};
#[cfg(feature = "wrap")]
pub use server::wrap;
pub use session::Session as Sandbox;
pub use session::child::{Child, ChildInput, ChildOutput, ExitStatus, Output};
pub use tools::{Image, SideEffect, Tool, ToolGroup, ToolOutput, ToolSet, ToolSetBuilder};

/// Shows the name alone: these types hold handles, and variables that may be secrets.
macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug!(Child, ChildInput, ChildOutput, Command, PolicyBuilder, Sandbox, ToolSet, ToolSetBuilder);
