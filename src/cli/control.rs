//! `tideyard ps`, `logs`, `allow`, `deny`, `snapshot` and `stop`

use std::io::{ErrorKind, Write};

use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;
use serde_json::json;

use super::{print, printed, say};
use crate::audit::journal::Entry;
use crate::error::{ErrorCode, Result, printable};
use crate::policy::network::Rule;
use crate::server::control::client::{self, Target};
use crate::server::control::{Status, Summary};

const MAX_COMMAND_WIDTH: usize = 60;

#[derive(clap::Args)]
pub(super) struct Which {
    /// A name, an id or a unique start of one
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub sandbox: String,
}

#[derive(clap::Args)]
pub(super) struct PsArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct LogsArgs {
    #[command(flatten)]
    which: Which,

    /// Go on until the sandbox ends
    #[arg(short, long)]
    follow: bool,

    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct HostArgs {
    #[command(flatten)]
    which: Which,

    /// As for --allow-host
    #[arg(value_name = "HOST[:PORT]")]
    host: Rule,

    /// Keep this answer for the workspace's later sandboxes
    #[arg(long)]
    save: bool,
}

#[cfg(feature = "images")]
#[derive(clap::Args)]
pub(super) struct SnapshotArgs {
    #[command(flatten)]
    which: Which,

    /// The new image's, for --image
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
}

pub(super) async fn ps(args: PsArgs) -> Result<u8> {
    let (sandboxes, omissions) = client::list().await?;
    omissions.iter().for_each(|cause| say(format!("warning: some sandboxes may be missing: {cause}")));
    print(&if args.json { format!("{:#}\n", json!(sandboxes)) } else { table(&sandboxes) }).map(|()| 0)
}

fn table(sandboxes: &[Summary]) -> String {
    let heading = ["ID", "NAME", "STATUS", "BACKEND", "AGE", "MEMORY", "DENIED", "WORKSPACE", "COMMAND"];
    let rows = Vec::from_iter([heading.map(String::from)].into_iter().chain(sandboxes.iter().map(row)));
    let widths: [usize; 9] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default()
    });
    let mut text = String::new();
    for row in &rows {
        let line = String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")));
        text.extend([line.trim_end(), "\n"]);
    }
    for (sandbox, host) in sandboxes.iter().flat_map(|it| it.pending_hosts.iter().map(move |host| (it, host)))
    {
        let name = sandbox.name.clone().unwrap_or_else(|| format!("{:.12}", sandbox.id));
        text += &printable(&format!("waiting for: tideyard allow {name} {host}"));
        text.push('\n');
    }
    text
}

fn row(sandbox: &Summary) -> [String; 9] {
    let status = match sandbox.status {
        Status::Running if sandbox.detached => "detached",
        Status::Running => "running",
        Status::Paused => "paused",
        Status::Stopped => "stopped",
    };
    let age =
        sandbox.started_at.parse().ok().map(|start| match Timestamp::now().duration_since(start).as_secs() {
            seconds @ ..120 => format!("{}s", seconds.max(0)),
            seconds @ ..7200 => format!("{}m", seconds / 60),
            seconds @ ..172_800 => format!("{}h", seconds / 3600),
            seconds => format!("{}d", seconds / 86_400),
        });
    let command = sandbox.command.as_ref().map(|command| match command.chars().count() {
        ..=MAX_COMMAND_WIDTH => command.clone(),
        _ => {
            // A program's directory alone can fill the column.
            let directory = command.split(' ').next().and_then(|program| program.rfind('/'));
            let short = &command[directory.map_or(0, |at| at + 1)..];
            let cut = if short.chars().count() > MAX_COMMAND_WIDTH - 3 { "..." } else { "" };
            format!("{short:.0$}{cut}", MAX_COMMAND_WIDTH - 3)
        }
    });
    let cells = [
        Some(format!("{:.12}", sandbox.id)),
        sandbox.name.clone(),
        Some(status.into()),
        sandbox.backend.clone(),
        age,
        sandbox.memory_bytes.map(|bytes| format!("{}M", bytes.div_ceil(1 << 20))),
        Some(sandbox.denied_hosts.len()).filter(|count| *count > 0).map(|count| count.to_string()),
        sandbox.workspace.clone(),
        command,
    ];
    cells.map(|cell| printable(cell.as_deref().unwrap_or("-")))
}

pub(super) async fn logs(LogsArgs { which: Which { sandbox }, follow, json }: LogsArgs) -> Result<u8> {
    let mut next = 0;
    let mut show = |entries: Vec<Entry>| {
        if let Some(first) = entries.first().filter(|first| first.number > next) {
            say(format!("{} entries were dropped here; --audit-log keeps all", first.number - next));
        }
        next = entries.last().map_or(next, |last| last.number + 1);
        let line = |entry: &Entry| if json { json!(entry).to_string() } else { describe(entry, &sandbox) };
        let text = String::from_iter(entries.iter().map(|entry| printable(&line(entry)) + "\n"));
        match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            outcome => printed(outcome).map(|()| true),
        }
    };
    match Target::find(&sandbox).await {
        Ok(mut target) => target.logs(0, follow, show).await?,
        Err(error) if error.code() == ErrorCode::UnknownSandbox => {
            show(client::saved_log(&sandbox).ok_or(error)?)?;
        }
        Err(error) => return Err(error),
    }
    Ok(0)
}

fn describe(entry: &Entry, sandbox: &str) -> String {
    let kind = json!(entry.event);
    format!("{}  {:10}  {}", entry.time, kind.as_str().unwrap_or_default(), with_remedy(entry, sandbox))
}

pub(super) fn with_remedy(entry: &Entry, sandbox: &str) -> String {
    match &entry.remedy {
        Some(rule) => format!("{}; `tideyard allow {sandbox} {rule}` allows it", entry.message),
        None => entry.message.clone(),
    }
}

pub(super) async fn allow(args: HostArgs) -> Result<u8> {
    Target::find(&args.which.sandbox).await?.allow(&args.host, args.save).await.map(|()| 0)
}

pub(super) async fn deny(args: HostArgs) -> Result<u8> {
    Target::find(&args.which.sandbox).await?.deny(&args.host, args.save).await.map(|()| 0)
}

#[cfg(feature = "images")]
pub(super) async fn snapshot(args: SnapshotArgs) -> Result<u8> {
    Target::find(&args.which.sandbox).await?.snapshot(args.name).await.map(|()| 0)
}

pub(super) async fn stop(which: Which) -> Result<u8> {
    Target::stop(&which.sandbox).await.map(|()| 0)
}
