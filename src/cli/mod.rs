//! The command line.

mod doctor;
#[cfg(feature = "mcp")]
mod mcp;
mod run;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

use crate::error::{Error, ErrorCode, Result, printable};

/// A rootless sandbox for AI agents
#[derive(Parser)]
#[command(name = "tideyard", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one command in a sandbox, or without one a shell
    Run(run::Args),
    /// Give an MCP client a sandboxed terminal and files
    #[cfg(feature = "mcp")]
    Mcp(mcp::Args),
    /// Show what this host can enforce, and the remedy for each gap
    Doctor(doctor::Args),
}

const BAD_USAGE: u8 = 2;
const NO_ISOLATION: u8 = 3;

/// Runs the `tideyard` command with this process's arguments.
pub fn main() -> ExitCode {
    // `run` passes on its command's exit code, so it keeps one of its own for all of its failures.
    let is_run = std::env::args_os().nth(1).is_some_and(|command| command == "run");
    let outcome = match Cli::try_parse() {
        Ok(cli) => execute(cli.command),
        Err(error) => return usage(&error, if is_run { run::REFUSED } else { BAD_USAGE }),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(&error);
        match error.code() {
            _ if is_run => run::REFUSED,
            ErrorCode::InvalidArgument | ErrorCode::Unsupported => BAD_USAGE,
            ErrorCode::IsolationUnavailable => NO_ISOLATION,
            _ => 1,
        }
    }))
}

fn usage(error: &clap::Error, code: u8) -> ExitCode {
    let _ = error.print();
    ExitCode::from(if error.use_stderr() { code } else { 0 })
}

fn execute(command: Command) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::io("start the runtime", error))?;
    let outcome = match command {
        Command::Run(args) => runtime.block_on(run::run(args)),
        #[cfg(feature = "mcp")]
        Command::Mcp(args) => runtime.block_on(mcp::run(args)),
        Command::Doctor(args) => runtime.block_on(doctor::run(&args)),
    };
    // A thread that is blocked on stdin would hold up an orderly shutdown for ever.
    runtime.shutdown_background();
    outcome
}

/// One line on stderr. Unlike `eprintln`, it does not panic if that is closed.
fn say(message: impl std::fmt::Display) {
    let _ =
        std::io::stderr().write_all(format!("tideyard: {}\n", printable(&message.to_string())).as_bytes());
}

fn announce_ports(sandbox: &crate::Sandbox) {
    sandbox.gateway().published().for_each(|(port, url)| say(format!("port {port} is published at {url}")));
}

fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("write to stdout", error))
        }
        _ => Ok(()),
    }
}

fn own_path() -> Result<std::path::PathBuf> {
    std::env::current_exe().map_err(|error| Error::io("find this program's path", error))
}

/// Up to a century, which is safe to add to any clock.
fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..3.2e9).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "expected a number of seconds, such as 30 or 0.5".into())
}

fn parse_positive_seconds(text: &str) -> Result<Duration, String> {
    let duration = parse_seconds(text)?;
    if duration.is_zero() {
        Err("expected more than 0 seconds; leave the flag out for no limit".into())
    } else {
        Ok(duration)
    }
}
