//! Probes whether connections can leave the sandbox, before anything runs in it.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::sys;
use super::wire::reach::{BLOCKED, CONNECTED, NO_ROUTE};

/// Several, so that a lost packet is not taken for a dropped one.
const TRIES: u32 = 3;
/// Many times what an answer takes within a cluster.
const PAUSE: Duration = Duration::from_millis(100);

/// `words` are addresses, each followed by a port. Prints a line for each.
pub fn probe(words: &[&str]) -> io::Result<()> {
    let address = |pair: &[&str]| Some(SocketAddr::new(pair[0].parse().ok()?, pair.get(1)?.parse().ok()?));
    let mut targets: Vec<_> = words.chunks(2).map(|pair| (address(pair), Vec::new())).collect();
    for _ in 0..if targets.is_empty() { 0 } else { TRIES } {
        for (address, tries) in &mut targets {
            tries.extend(address.map(sys::start_connecting));
        }
        std::thread::sleep(PAUSE);
    }
    targets.into_iter().try_for_each(|(_, tries)| writeln!(io::stdout(), "{}", outcome(tries)))
}

fn outcome(tries: Vec<io::Result<TcpStream>>) -> &'static str {
    if tries.iter().flatten().any(|stream| stream.peer_addr().is_ok()) {
        return CONNECTED;
    }
    // A filter drops, or rejects. Any other error says only that this address is no test of it.
    use io::ErrorKind::{ConnectionRefused, HostUnreachable, PermissionDenied};
    let is_filtered = |attempt: io::Result<TcpStream>| {
        let error = attempt.and_then(|stream| stream.take_error()).unwrap_or_else(Some);
        error.is_none_or(|it| matches!(it.kind(), ConnectionRefused | HostUnreachable | PermissionDenied))
    };
    if !tries.is_empty() && tries.into_iter().all(is_filtered) { BLOCKED } else { NO_ROUTE }
}
