//! Serves one HTTP connection, and closes it if a request's headers do not arrive in time.
//!
//! hyper has one timeout for both the wait for a request and the reading of its headers. A client may keep
//! a connection for minutes between calls, so the timer here gives each its own.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::rt::{Sleep, Timer};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

/// From the connection's start, or from the first byte of a later request.
pub(super) const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// Between two requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// After `shutdown`, it ends once the open request has been answered.
pub(super) async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + 'static,
    routes: Router,
    shutdown: CancellationToken,
) {
    let (reads, has_read) = watch::channel(false);
    let (reader, writer) = tokio::io::split(socket);
    let socket = tokio::io::join(InspectReader::new(reader, move |_| _ = reads.send_replace(true)), writer);
    let connection = http1::Builder::new()
        .timer(HeaderTimer(has_read))
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes))
        .with_upgrades();
    let mut connection = pin!(connection);
    // A failure is the client's, and concerns nobody else.
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// hyper starts a sleep whenever it begins to wait for a request, and drops it once it has the headers.
struct HeaderTimer(watch::Receiver<bool>);

struct Deadline(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Timer for HeaderTimer {
    fn sleep(&self, idle_timeout: Duration) -> Pin<Box<dyn Sleep>> {
        let mut reads = self.0.clone();
        let is_reused = *reads.borrow_and_update();
        Box::pin(Deadline(Box::pin(async move {
            if !is_reused || tokio::time::timeout(idle_timeout, reads.changed()).await.is_ok() {
                tokio::time::sleep(HEADER_TIMEOUT).await;
            }
        })))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(Instant::now()))
    }
}

impl Sleep for Deadline {}

impl Future for Deadline {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}
