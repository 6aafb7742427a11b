//! Refuses a guest with another version of the wire format.

use std::io;

use tokio::io::AsyncReadExt;

use super::Reader;
use crate::guest::wire::{GREETING, VERSION, version_in};

/// Reads a greeting, and nothing after it. For another version, the error has the kind
/// [`Unsupported`](io::ErrorKind::Unsupported), and a message for the user that starts with "its guest".
pub(crate) async fn read_greeting(reader: &mut Reader) -> io::Result<()> {
    let mut greeting = [0; GREETING.len()];
    reader.read_exact(&mut greeting).await?;
    let theirs = match version_in(greeting) {
        Some(VERSION) => return Ok(()),
        Some(version) => format!("version {version} of the wire format"),
        None => "a wire format without a version".into(),
    };
    let message = format!(
        "its guest uses {theirs}, and this Tideyard uses version {VERSION}; write the file for --guest-binary \
         with `tideyard doctor --write-guest FILE` of the same release, {}",
        env!("CARGO_PKG_VERSION")
    );
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}
