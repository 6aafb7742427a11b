//! `tideyard mcp`

#[cfg(feature = "http")]
mod listen;
mod print;

use std::sync::Arc;
use std::time::Duration;

use super::{announce_ports, load_config, misuse, print, say, stop_signal};
use crate::choice::Choice;
use crate::error::Result;
use crate::policy::{Settings, units};
use crate::tools::{ToolGroup, ToolSet};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The groups of tools to offer [default: all]
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',', value_parser = ToolGroup::parser())]
    tools: Vec<ToolGroup>,

    /// Answer a call after this long, and leave its work running; 0 waits to the end
    #[arg(long, value_name = "SECS", default_value = "45", value_parser = units::duration)]
    yield_after: Duration,

    /// Give each call of run_code a new sandbox, and remove that afterwards
    #[arg(long)]
    stateless: bool,

    /// Print the JSON that makes an MCP client use this server with these flags
    #[arg(long)]
    print_config: bool,

    #[cfg(feature = "http")]
    #[command(flatten)]
    http: crate::server::http::Options,

    #[command(flatten)]
    settings: Settings,
}

pub(super) async fn run(args: Args) -> Result<u8> {
    let config = load_config(args.settings.clone(), Settings::default())?;
    let mut builder =
        ToolSet::builder(config.clone()).yield_after(args.yield_after).stateless(args.stateless);
    if !args.tools.is_empty() {
        refuse_flags_of_missing_tools(&args)?;
        builder = builder.groups(args.tools.iter().copied());
    }
    // Before a config is printed too, since a client would show a later refusal only in its log.
    let can = builder.check()?;
    if !can.has_gpus {
        let reason =
            format!("the {} back end has no GPUs to give; drop it, or choose another --backend", can.name);
        misuse::refuse_unusable(&args.settings, &["--max-gpus"], &reason)?;
    }
    if args.print_config {
        return print(&format!("{:#}\n", print::for_args(&args, &config)?)).map(|()| 0);
    }
    let (tools, stop) = (Arc::new(builder.build()?), stop_signal()?);
    #[cfg(feature = "http")]
    if let Some(address) = args.http.listen {
        return listen::serve(address, &args.http, tools, stop).await.map(|()| 0);
    }
    start(&tools).await?;
    let outcome = tokio::select! {
        outcome = crate::server::mcp::stdio::serve(tools.clone()) => outcome,
        () = stop => Ok(()),
    };
    close(&tools).await;
    outcome.map(|()| 0)
}

fn refuse_flags_of_missing_tools(args: &Args) -> Result<()> {
    if !args.tools.contains(&ToolGroup::Code) {
        misuse::refuse_unusable(
            &args.settings,
            &["--preload"],
            "--tools leaves out run_code; add `code` to it",
        )?;
    }
    let unusable: &[&str] = match [ToolGroup::Sandboxes, ToolGroup::Code].map(|it| args.tools.contains(&it)) {
        [true, _] => &[],
        [false, true] => &["--max-gpus", "--volume"],
        [false, false] => &["--allow-install", "--max-gpus", "--max-sandboxes", "--volume"],
    };
    misuse::refuse_unusable(
        &args.settings,
        unusable,
        "--tools leaves out launch_sandbox; add `sandboxes` to it",
    )
}

/// Starts the default sandbox before any client is served, so that a host that cannot isolate is known at once.
async fn start(tools: &ToolSet) -> Result<()> {
    tools.start().await.map(|session| session.iter().for_each(announce_ports))
}

async fn close(tools: &ToolSet) {
    tools.close().await.iter().for_each(|warning| say(format!("warning: {warning}")));
}
