//! Each end of a control socket proves to the other that it is the same user's, and in no sandbox.
//!
//! The uid says too little, since a sandbox has its user's. So each side holds a memfd with a random name, which
//! the other must read from `/proc/PID/fd`. The kernel shows that only to a process that may inspect this one, and
//! a user namespace, a PID namespace and a Landlock domain each take that right away. Unlike a look at the peer's
//! own `/proc`, this cannot be raced by reusing a pid, and it does not matter what a sandbox has mounted.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::fs::MemfdFlags;
use rustix::process::{Pid, geteuid, getpid};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use super::protocol::{Connection, Reply, VERSION, garbled};
use crate::error::{Error, ErrorCode, Result};
use crate::host::random_hex;

/// The memfd, and its link's text.
static SECRET: LazyLock<Result<(OwnedFd, PathBuf)>> = LazyLock::new(|| {
    let failed = |error: std::io::Error| Error::io("make the control socket's secret", error);
    let memfd =
        rustix::fs::memfd_create(random_hex(16)?, MemfdFlags::CLOEXEC).map_err(|it| failed(it.into()))?;
    let link = std::fs::read_link(format!("/proc/self/fd/{}", memfd.as_raw_fd())).map_err(failed)?;
    Ok((memfd, link))
});

#[derive(Serialize, Deserialize)]
struct Response {
    proof: String,
    descriptor: i32,
}

fn secret() -> Result<(i32, &'static Path)> {
    SECRET.as_ref().map(|(memfd, link)| (memfd.as_raw_fd(), link.as_path())).map_err(Error::clone)
}

fn stranger() -> Error {
    ErrorCode::PermissionDenied
        .because("permission denied: one end of the control socket is another user's, or is in a sandbox or container")
        .advise("run this where the sandbox was started, as the same user and group")
}

/// It names the prover, so that it cannot be passed on.
fn digest(secret: &Path, prover: Pid) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&prover.as_raw_nonzero().get().to_le_bytes()).update(secret.as_os_str().as_encoded_bytes());
    hasher.finalize()
}

fn prove(peer: Pid, descriptor: i32) -> Result<String> {
    let secret = std::fs::read_link(format!("/proc/{peer}/fd/{descriptor}")).map_err(|_| stranger())?;
    Ok(digest(&secret, getpid()).to_string())
}

fn verify(peer: Pid, proof: &str) -> Result<()> {
    let expected = digest(secret()?.1, peer);
    // Hashes compare in constant time.
    blake3::Hash::from_hex(proof).is_ok_and(|proof| proof == expected).then_some(()).ok_or_else(stranger)
}

/// Refuses another user, and a process that our PID namespace does not show.
pub(super) fn identify(stream: &UnixStream) -> Result<Pid> {
    let peer = stream.peer_cred().ok().filter(|it| it.uid() == geteuid().as_raw());
    peer.and_then(|it| Pid::from_raw(it.pid()?)).ok_or_else(stranger)
}

/// The server's part. It proves nothing to a client that has not.
pub(super) async fn admit(stream: UnixStream) -> Result<Connection> {
    let (peer, mut connection) = (identify(&stream), Connection::new(stream));
    let check = async {
        let peer = peer?;
        connection.send(&Reply::Challenge { version: VERSION, descriptor: secret()?.0 }).await?;
        let Response { proof, descriptor } = connection.receive().await?;
        verify(peer, &proof).and_then(|()| prove(peer, descriptor))
    };
    match check.await {
        Ok(proof) => connection.send(&Reply::Proof(proof)).await?,
        Err(error) => return connection.send(&Reply::from(error.clone())).await.and(Err(error)),
    }
    connection.trust();
    Ok(connection)
}

/// The client's part.
pub(super) async fn introduce(stream: UnixStream) -> Result<Connection> {
    let (peer, mut connection) = (identify(&stream)?, Connection::new(stream));
    let descriptor = match connection.reply().await.map_err(distrust)? {
        Reply::Challenge { version: VERSION, descriptor } => descriptor,
        _ => return Err(garbled()),
    };
    connection.send(&Response { proof: prove(peer, descriptor)?, descriptor: secret()?.0 }).await?;
    let Reply::Proof(proof) = connection.reply().await.map_err(distrust)? else { return Err(garbled()) };
    verify(peer, &proof)?;
    connection.trust();
    Ok(connection)
}

/// A stranger's words are not shown.
fn distrust(error: Error) -> Error {
    if error.code() == ErrorCode::SandboxNotRunning { error } else { stranger() }
}
