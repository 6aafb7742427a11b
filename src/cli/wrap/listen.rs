//! `tideyard wrap --listen`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::join_all;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Args;
use crate::cli::say;
use crate::error::{Error, ErrorCode, Result};
use crate::server::http::Listener;
use crate::server::wrap::launcher::Launcher;
use crate::server::wrap::{Server, http};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const LAST_CONNECTIONS: Duration = Duration::from_secs(1);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// Clients leave these as they are.
const ESCAPED_BY_ALL: &AsciiSet =
    &ESCAPED.remove(b'@').remove(b'+').remove(b',').remove(b'=').remove(b'(').remove(b')');

/// Where a server of a file is found.
pub(super) fn path_of(name: &str) -> String {
    format!("/{}", utf8_percent_encode(name, ESCAPED))
}

async fn prepare(server: &Server) -> Result<Arc<Launcher>> {
    let launcher = Launcher::prepare(server).await?;
    launcher.check().await.map(|()| launcher)
}

pub(super) async fn serve(
    address: SocketAddr,
    args: &Args,
    servers: &[Server],
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (listener, mut stop) = (Listener::bind(address, &args.http).await?, std::pin::pin!(stop));
    let prepared = tokio::select! {
        prepared = join_all(servers.iter().map(prepare)) => prepared,
        () = &mut stop => return Ok(()),
    };
    let idle_timeout = args.idle_timeout.unwrap_or(IDLE_TIMEOUT);
    let any_works = prepared.iter().any(Result::is_ok);
    let (mut routes, mut launchers) = (Router::new(), Vec::new());
    for (server, launcher) in servers.iter().zip(prepared) {
        let (name, path) = (server.label(), args.mcp_config.as_ref().map(|_| path_of(&server.label())));
        let prefix = [args.http.path_prefix(), path.as_deref().unwrap_or_default()].concat();
        let own = match launcher {
            Ok(launcher) => http::routes(launchers.push_mut(launcher).clone(), prefix, idle_timeout),
            Err(error) if !any_works || error.code() == ErrorCode::IsolationUnavailable => {
                return Err(error.code().because(format!("{name}: {error}")));
            }
            // One server that cannot be fetched does not take the others with it.
            Err(error) => unavailable(&name, error),
        };
        routes = match path {
            Some(path) => {
                say(format!("{name} is at {}{path}/mcp", args.http.url(listener.address)));
                let plain =
                    Some(format!("/{}", utf8_percent_encode(&name, ESCAPED_BY_ALL))).filter(|it| *it != path);
                plain.into_iter().chain([path]).fold(routes, |routes, path| routes.nest(&path, own.clone()))
            }
            None => own,
        };
    }
    if args.mcp_config.is_some() {
        let paths: String = servers.iter().map(|it| format!("{}/mcp\n", path_of(&it.label()))).collect();
        routes =
            routes.fallback((axum::http::StatusCode::NOT_FOUND, format!("the servers are at:\n{paths}")));
    }
    listener.made_token.iter().for_each(|token| say(format!("token: {token}")));
    say(format!("listening on http://{}", listener.address));

    let closed = async {
        stop.await;
        join_all(launchers.iter().map(|launcher| launcher.stop())).await;
    };
    listener.serve(routes, closed, LAST_CONNECTIONS).await
}

fn unavailable(name: &str, error: Error) -> Router {
    say(format!("{name}: {error}"));
    http::unavailable(error.into())
}
