//! `tideyard mcp --listen`

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::cli::say;
use crate::error::Result;
use crate::server::http::{Listener, Options};
use crate::tools::ToolSet;

/// How long the calls that a shutdown has cut short get to say so.
const LAST_REPLIES: Duration = Duration::from_millis(200);
const LAST_CONNECTIONS: Duration = Duration::from_secs(2);

pub(super) async fn serve(
    address: SocketAddr,
    options: &Options,
    tools: Arc<ToolSet>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let listener = Listener::bind(address, options).await?;
    super::start(&tools).await?;
    listener.made_token.iter().for_each(|token| say(format!("token: {token}")));
    say(format!("listening on http://{}", listener.address));

    let shutdown = CancellationToken::new();
    let routes = crate::server::mcp::http::routes(tools.clone(), options.path_prefix(), shutdown.clone());
    let closed = async {
        stop.await;
        super::close(&tools).await;
        tokio::time::sleep(LAST_REPLIES).await;
        shutdown.cancel();
    };
    listener.serve(routes, closed, LAST_CONNECTIONS).await
}
