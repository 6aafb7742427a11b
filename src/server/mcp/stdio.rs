//! MCP over stdin and stdout.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::BufReader;

use super::{Server, transport};
use crate::error::Result;
use crate::server::rpc::framing;
use crate::server::rpc::stdio::{stdin, stdout};
use crate::tools::ToolSet;

/// How long calls may go on after the input has ended, for a client that sends all and then reads.
const LAST_REPLIES_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves one client until it closes either stream.
pub(crate) async fn serve(tools: Arc<ToolSet>) -> Result<()> {
    let (inbox, replies, session) = transport::session(Server(tools));
    let read = async move {
        let mut input = BufReader::with_capacity(64 << 10, stdin());
        while let Some(line) = framing::read_from_client(&mut input).await? {
            let line = line.map_err(|oversize| framing::too_long(oversize.id));
            inbox.deliver(line.and_then(|line| framing::parse(&line))).await;
        }
        drop(inbox);
        tokio::time::sleep(LAST_REPLIES_TIMEOUT).await;
        Ok(())
    };
    let write = framing::write_lines(replies, stdout());
    tokio::spawn(session);
    tokio::select! {
        outcome = read => outcome,
        outcome = write => outcome,
    }
}
