//! Control of running sandboxes from another terminal. There is no daemon: each Tideyard process that has a
//! sandbox answers on a Unix socket of its own, and a client asks them all.

pub(crate) mod client;
mod console;
mod directory;
mod endpoint;
#[cfg(feature = "http")]
pub(crate) mod metrics;
mod peer;
mod protocol;
pub(crate) mod questions;
mod requests;
mod summary;

pub(crate) use console::{Console, reset_modes};
pub(crate) use directory::parse_name;
pub(crate) use endpoint::{close, offer_all, offer_one, require_free_name, set_command, set_console};
pub(crate) use protocol::{Status, Summary};
#[cfg(feature = "serve")]
pub(crate) use summary::Log;
