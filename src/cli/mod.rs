//! The command line.

mod agent;
mod checkpoint;
mod clean;
#[cfg(feature = "mcp")]
mod client_config;
mod control;
mod doctor;
mod explain;
mod help;
#[cfg(feature = "images")]
mod images;
mod logging;
#[cfg(feature = "mcp")]
mod mcp;
mod misuse;
#[cfg(test)]
mod reference;
mod run;
#[cfg(feature = "serve")]
mod serve;
#[cfg(feature = "wrap")]
mod wrap;

use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};

use crate::error::{Error, ErrorCode, Result};
use crate::operator::{self, say};
use crate::policy::{self, Config, Settings, paths};
use crate::session::Session;

/// A rootless sandbox for AI agents
#[derive(Parser)]
#[command(name = "tideyard", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    verbosity: logging::Verbosity,
}

// Only the flags of the command that is used are set up, which `run` notices.
#[derive(Subcommand)]
#[command(defer = true)]
#[allow(clippy::large_enum_variant, reason = "only one is ever made")]
enum Command {
    /// Run a coding agent in a sandbox, with its prompts off
    Agent(agent::Args),
    /// Run one command in a sandbox, or without one a shell
    Run(run::Args),
    /// Show what `run` would see and reach with these flags, and why
    Explain(explain::Args),
    /// Give an MCP client a sandboxed terminal and files
    #[cfg(feature = "mcp")]
    Mcp(mcp::Args),
    /// Run someone else's MCP server in a sandbox
    #[cfg(feature = "wrap")]
    Wrap(wrap::Args),
    /// Serve the E2B API, for its unmodified SDKs
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    /// List the running sandboxes
    Ps(control::PsArgs),
    /// Run a command or a shell in a running sandbox
    Exec(run::exec::Args),
    /// Show a sandbox's recent commands, connections and warnings
    Logs(control::LogsArgs),
    /// Let a running sandbox reach a host
    Allow(control::HostArgs),
    /// Cut a running sandbox off from a host
    Deny(control::HostArgs),
    /// Return to the terminal of a detached sandbox
    Attach(control::Which),
    /// Save a running sandbox's root file system, home and scratch workspace as an image
    #[cfg(feature = "images")]
    Snapshot(control::SnapshotArgs),
    /// End a sandbox
    Stop(control::Which),
    /// Save the workspace as it is, to come back to
    Checkpoint(checkpoint::SaveArgs),
    /// Show the changes since a checkpoint, as a summary and a patch
    Diff(checkpoint::DiffArgs),
    /// Bring back a checkpoint's files, after saving the present ones
    Restore(checkpoint::Args),
    /// List the stored container images
    #[cfg(feature = "images")]
    Images(images::ListArgs),
    /// Fetch a container image into the store, or bring it up to date
    #[cfg(feature = "images")]
    Pull(images::PullArgs),
    /// Show what this host can enforce, and the remedy for each gap
    Doctor(doctor::Args),
    /// Free the cache, and if asked other stored data
    Clean(clean::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    Man { directory: std::path::PathBuf },
}

impl Command {
    /// Whether a server's stderr is that of a user's program too.
    fn shares_stderr(&self) -> bool {
        match self {
            #[cfg(feature = "serve")]
            Self::Serve(args) => !args.command.is_empty(),
            _ => false,
        }
    }
}

const BAD_USAGE: u8 = 2;
const NO_ISOLATION: u8 = 3;
/// How long a thread waits for more work. A burst of launches makes dozens, each with its stack.
const IDLE_THREADS: std::time::Duration = std::time::Duration::from_millis(250);

/// Runs the `tideyard` command with this process's arguments, and returns its exit code.
pub fn main() -> u8 {
    crate::backend::prepare_process();
    // `run` passes on its command's exit code, so it keeps one of its own for all of its failures.
    let name = logging::from_command_on().next().unwrap_or_default();
    let is_run = ["agent", "run", "exec", "attach"].iter().any(|it| name == *it);
    let is_server = ["mcp", "serve", "wrap"].iter().any(|it| name == *it);
    if is_server {
        crate::workers::enable();
        crate::server::control::offer_all(name.to_string_lossy().into());
    }

    let outcome = match Cli::try_parse() {
        Ok(cli) => logging::start(cli.verbosity, is_server && !cli.command.shares_stderr())
            .and_then(|()| execute(cli.command)),
        Err(error) if error.use_stderr() => {
            let _ = error.print();
            if name == "agent" && error.kind() == clap::error::ErrorKind::UnknownArgument {
                say("the agent's own arguments go after `--`, as in `tideyard agent claude -- --continue`");
            }
            Ok(if is_run { run::REFUSED } else { BAD_USAGE })
        }
        Err(plain) => printed(help::requested().unwrap_or(plain).print()).map(|()| 0),
    };
    outcome.unwrap_or_else(|error| {
        say(&error);
        logging::show_causes(&error);
        match error.code() {
            _ if is_run => run::REFUSED,
            ErrorCode::InvalidArgument | ErrorCode::Unsupported => BAD_USAGE,
            ErrorCode::IsolationUnavailable => NO_ISOLATION,
            _ => 1,
        }
    })
}

fn execute(command: Command) -> Result<u8> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().thread_keep_alive(IDLE_THREADS).enable_all().build();
    let runtime = runtime.map_err(|error| Error::io("start the runtime", error))?;
    let outcome = match command {
        Command::Agent(args) => runtime.block_on(agent::run(args)),
        Command::Run(args) => runtime.block_on(run::run(args)),
        #[cfg(feature = "mcp")]
        Command::Mcp(args) => runtime.block_on(mcp::run(args)),
        #[cfg(feature = "wrap")]
        Command::Wrap(args) => runtime.block_on(wrap::run(args)),
        #[cfg(feature = "serve")]
        Command::Serve(args) => runtime.block_on(serve::run(args)),
        Command::Doctor(args) => runtime.block_on(doctor::run(&args)),
        Command::Ps(args) => runtime.block_on(control::ps(args)),
        Command::Exec(args) => runtime.block_on(run::exec::run(args)),
        Command::Logs(args) => runtime.block_on(control::logs(args)),
        Command::Allow(args) => runtime.block_on(control::allow(args)),
        Command::Deny(args) => runtime.block_on(control::deny(args)),
        Command::Attach(args) => runtime.block_on(run::attach::run(args)),
        #[cfg(feature = "images")]
        Command::Snapshot(args) => runtime.block_on(control::snapshot(args)),
        Command::Stop(args) => runtime.block_on(control::stop(args)),
        Command::Explain(args) => explain::run(args),
        Command::Checkpoint(args) => checkpoint::save(args),
        Command::Diff(args) => checkpoint::diff(args),
        Command::Restore(args) => checkpoint::restore(args),
        #[cfg(feature = "images")]
        Command::Images(args) => images::list(&args),
        #[cfg(feature = "images")]
        Command::Pull(args) => runtime.block_on(images::pull(args)),
        Command::Clean(args) => clean::run(&args),
        Command::Man { directory } => help::write_man_pages(&directory).map(|()| 0),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tideyard", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| 0)
        }
    };
    runtime.block_on(crate::server::control::close(
        *outcome.as_ref().unwrap_or(&run::REFUSED),
        outcome.as_ref().err(),
    ));
    // A thread that is blocked on stdin would hold up an orderly shutdown for ever.
    runtime.shutdown_background();
    operator::clear_progress(None);
    outcome
}

fn announce_ports(session: &Session) {
    session
        .sandbox()
        .gateway()
        .published()
        .for_each(|(port, url)| say(format!("port {port} is published at {url}")));
}

fn print(text: &str) -> Result<()> {
    operator::clear_progress(None);
    printed(std::io::stdout().write_all(text.as_bytes()))
}

/// A reader may leave once it has seen enough.
fn printed(outcome: std::io::Result<()>) -> Result<()> {
    match outcome.and_then(|()| std::io::stdout().flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("write to stdout", error))
        }
        _ => Ok(()),
    }
}

fn own_path() -> Result<std::path::PathBuf> {
    std::env::current_exe().map_err(|error| Error::io("find this program's path", error))
}

/// From the flags, and from the config file that they name or else the user's own.
fn load_config(flags: Settings, defaults: Settings) -> Result<Config> {
    let git = flags.git;
    let config = with_own_config(flags, defaults)?;
    misuse::refuse_git_without_workspace(git, &config.policy)?;
    let saved = config.policy.workspace.as_ref().map(|it| crate::host::saved_hosts::load(&it.real));
    let saved = saved.unwrap_or_default();
    Ok(config.with_saved_hosts(saved.allowed).with_saved_denials(saved.denied))
}

fn with_own_config(mut flags: Settings, defaults: Settings) -> Result<Config> {
    if let Some(file) = policy::default_config_path().filter(|file| flags.config.is_none() && file.exists()) {
        let workspace = flags.workspace.as_ref().or(defaults.workspace.as_ref());
        let workspace = workspace.and_then(|path| paths::expand_home(path).canonicalize().ok());
        if paths::Untrusted(workspace.into_iter().collect()).trusted(&file).is_some() {
            flags.config = Some(file);
        } else {
            // First of all, the workspace may be one that is refused.
            let config = Config::with_defaults(flags, defaults)?;
            say(format!(
                "warning: {} is in the workspace, so it was not loaded; --config loads it",
                file.display()
            ));
            return Ok(config);
        }
    }
    Config::with_defaults(flags, defaults)
}

/// Completes when a server is asked to stop.
#[cfg(feature = "mcp")]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| signal(kind).map_err(|error| Error::io("listen for signals", error));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let (mut hangup, mut quit) = (listen(SignalKind::hangup())?, listen(SignalKind::quit())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
            _ = quit.recv() => {}
        }
    })
}
