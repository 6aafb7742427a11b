//! `tideyard mcp`

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use serde_json::{Map, Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::{announce_ports, own_path, parse_seconds, print, say};
use crate::error::{Error, Result};
use crate::policy::{Policy, Settings, paths};
use crate::tools::{ToolGroup, ToolSet};

/// Flags whose values are paths, which a client would resolve from some other directory.
const PATH_FLAGS: &[&str] = &["--workspace", "--readable-root", "--writable-root", "--audit-log"];
/// Variables that say where things are, and that a desktop client would not pass on.
const LOCATIONS: &[&str] =
    &["PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CARGO_HOME", "RUSTUP_HOME"];

#[derive(clap::Args)]
pub(super) struct Args {
    /// The groups of tools to offer [default: all]
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
    tools: Vec<ToolGroup>,

    /// Answer a call after this long, and leave its work running; 0 waits to the end
    #[arg(long, value_name = "SECS", default_value = "45", value_parser = parse_seconds)]
    yield_after: Duration,

    /// Print the JSON that makes an MCP client start this server with these flags
    #[arg(long)]
    print_config: bool,

    #[command(flatten)]
    settings: Settings,
}

pub(super) async fn run(args: Args) -> Result<u8> {
    let policy = Policy::new(&args.settings)?;
    if args.print_config {
        return print(&format!("{:#}\n", client_config(&args.settings)?)).map(|()| 0);
    }
    let stop = stop_signal()?;
    let groups = if args.tools.is_empty() { ToolGroup::value_variants() } else { &args.tools };
    let tools =
        Arc::new(ToolSet::with(policy, groups, Some(args.yield_after).filter(|after| !after.is_zero()))?);
    announce_ports(&tools.sandbox().await?);
    tokio::select! {
        () = crate::mcp::stdio::serve(tools.clone()) => {}
        () = stop => {}
    }
    tools.close().await.iter().for_each(|warning| say(format!("warning: {warning}")));
    Ok(0)
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).map_err(|error| Error::io("listen for signals", error));
    let (mut terminate, mut interrupt, mut hangup) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?, listen(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

fn text(value: impl Into<OsString>) -> Result<String> {
    value.into().into_string().map_err(|value| {
        Error::invalid(format!(
            "{} is not UTF-8, which a client's JSON cannot hold; rename it",
            value.display()
        ))
    })
}

fn client_config(settings: &Settings) -> Result<Value> {
    let absolute = |path: &str| {
        let path = paths::expand_home(Path::new(path));
        text(
            path.canonicalize()
                .or_else(|_| std::path::absolute(&path))
                .map_err(|error| Error::io("resolve a path", error))?,
        )
    };
    let mut args = Vec::<String>::new();
    for word in env::args_os().skip(1).filter(|word| word != "--print-config").map(text) {
        let word = word?;
        args.push(match word.split_once('=') {
            _ if args.last().is_some_and(|flag| PATH_FLAGS.contains(&flag.as_str())) => absolute(&word)?,
            Some((flag, path)) if PATH_FLAGS.contains(&flag) => format!("{flag}={}", absolute(path)?),
            _ => word,
        });
    }
    let passed_on =
        settings.env.iter().filter_map(|entry| entry.to_str()).filter(|entry| !entry.contains('='));
    let mut variables = Map::new();
    for name in LOCATIONS.iter().copied().chain(passed_on) {
        if let Some(value) = env::var_os(name) {
            variables.insert(name.into(), text(value)?.into());
        }
    }
    Ok(json!({"mcpServers": {"tideyard": {"command": text(own_path()?)?, "args": args, "env": variables}}}))
}
