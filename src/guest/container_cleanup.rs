//! Removes a container whose Tideyard was killed before it could start it. This runs on the host.
//!
//! A running container exits when its stdin closes. One that was only created would stay for ever.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The engine may still be making the container.
const TRIES: u32 = 30;
const PAUSE: Duration = Duration::from_millis(100);

/// Waits until stdin closes, which it does when Tideyard dies.
pub fn run(engine: &str, container: &str) -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let request = format!("DELETE /containers/{container}?force=1&v=1 HTTP/1.0\r\nHost: engine\r\n\r\n");
    for _ in 0..TRIES {
        let removed = match engine.strip_prefix("unix://") {
            Some(socket) => ask(UnixStream::connect(socket)?, &request),
            // No name is looked up, since a static program cannot.
            None => {
                let address = engine.trim_start_matches("tcp://").replace("localhost", "127.0.0.1");
                ask(
                    TcpStream::connect(address.parse::<std::net::SocketAddr>().map_err(io::Error::other)?)?,
                    &request,
                )
            }
        };
        if removed? {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

fn ask(mut stream: impl Read + Write, request: &str) -> io::Result<bool> {
    let mut status = [0; 12];
    stream.write_all(request.as_bytes())?;
    stream.read_exact(&mut status).map(|()| status.ends_with(b"204"))
}
