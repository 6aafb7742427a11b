//! The kernel's table of TCP sockets, which says whether a process still holds a client's socket.

use std::collections::HashMap;
use std::time::Duration;

use crate::guest::wire::{FileOperation, Request, ToHost};
use crate::link::Link;

const FILES: [&str; 2] = ["/proc/self/net/tcp", "/proc/self/net/tcp6"];
/// Some 100,000 sockets.
const MAX_FILE_BYTES: usize = 16 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection's ports, as its client sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ports {
    pub local: u16,
    pub remote: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// The socket is long gone, or the table could not be read.
    Unlisted,
    /// The socket was closed, and the kernel is winding the connection down.
    Nobody,
    Process,
}

#[derive(Default)]
pub(super) struct SocketTable(HashMap<Ports, Owner>);

/// Whose network namespace a table is of.
pub(super) enum TableSource {
    Host,
    /// A guest that lies here can only lose its own connections.
    Sandbox(Link),
}

impl TableSource {
    pub async fn read(&self) -> SocketTable {
        let mut table = SocketTable::default();
        for file in FILES {
            let text = match self {
                Self::Host => tokio::task::spawn_blocking(move || std::fs::read(file).ok()).await.ok(),
                Self::Sandbox(link) => tokio::time::timeout(READ_TIMEOUT, read_inside(link, file)).await.ok(),
            };
            table.add(&String::from_utf8_lossy(&text.flatten().unwrap_or_default()));
        }
        table
    }
}

/// Whether the port has listeners in the sandbox, and none of them is bound to a single address.
#[cfg(feature = "serve")]
pub(super) async fn listens_on_every_address(link: &Link, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let (ending, mut addresses) = (format!(":{port:04X}"), Vec::new());
    for file in FILES {
        let text = match tokio::time::timeout(READ_TIMEOUT, read_inside(link, file)).await {
            Ok(Some(text)) => text,
            // A kernel without IPv6 has no table of it.
            Ok(None) if file.ends_with('6') => continue,
            _ => return false,
        };
        for row in String::from_utf8_lossy(&text).lines() {
            if let [_, local, _, LISTEN, ..] = Vec::from_iter(row.split_ascii_whitespace())[..] {
                addresses.extend(local.strip_suffix(ending.as_str()).map(String::from));
            }
        }
    }
    !addresses.is_empty() && addresses.iter().all(|it| it.bytes().all(|digit| digit == b'0'))
}

async fn read_inside(link: &Link, file: &str) -> Option<Vec<u8>> {
    let operation =
        FileOperation::Read { path: file.into(), skip_lines: 0, max_bytes: MAX_FILE_BYTES as u64 };
    let (mut channel, mut text) =
        (link.open(Request::File { operation, user: None, overrides_modes: false }).ok()?, Vec::new());
    while text.len() < MAX_FILE_BYTES
        && let ToHost::Data { bytes, .. } = channel.next().await.ok()?
    {
        text.extend(bytes.0);
    }
    Some(text)
}

impl SocketTable {
    /// Of several sockets with the same ports, one that is held counts.
    fn add(&mut self, text: &str) {
        for (ports, owner) in text.lines().filter_map(parse_row) {
            let known = self.0.entry(ports).or_insert(owner);
            *known = owner.max(*known);
        }
    }

    pub fn owner(&self, ports: Ports) -> Owner {
        self.0.get(&ports).copied().unwrap_or(Owner::Unlisted)
    }
}

fn parse_row(row: &str) -> Option<(Ports, Owner)> {
    let mut fields = row.split_ascii_whitespace().skip(1);
    let mut port = || u16::from_str_radix(fields.next()?.rsplit_once(':')?.1, 16).ok();
    let ports = Ports { local: port()?, remote: port()? };
    let inode = fields.nth(6)?;
    Some((ports, if inode == "0" { Owner::Nobody } else { Owner::Process }))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn a_closed_socket_is_told_from_a_half_closed_one() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        let ports = Ports { local: client.local_addr().unwrap().port(), remote: address.port() };
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(TableSource::Host.read().await.owner(ports), Owner::Process);
        drop(client);
        // A process that another test is starting may hold a copy for a moment.
        let closed = async { while TableSource::Host.read().await.owner(ports) != Owner::Nobody {} };
        tokio::time::timeout(READ_TIMEOUT, closed).await.unwrap();
    }
}
