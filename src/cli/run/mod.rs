//! `tideyard run`

pub(super) mod attach;
mod detach;
mod echo;
pub(super) mod exec;
pub(super) mod signals;
mod stdio;
mod suspend;
mod terminal;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use super::{announce_ports, load_config, misuse, say};
use crate::backend::{self, Backend};
use crate::error::{Error, ErrorCode, Result};
use crate::plan::{Plan, Workspace};
use crate::policy::{Config, Settings, units};
use crate::sandbox::{BRIEF_GRACE, Command, Event, Exit, Killed, Process, Sandbox, StartError};
use crate::server::control;
use crate::session::{Session, hints, launch};
use signals::Signals;
use stdio::{Relay, Wiring};

const TIMED_OUT: u8 = 124;
pub(super) const REFUSED: u8 = 125;
const CANNOT_RUN: u8 = 126;
pub(super) const NOT_FOUND: u8 = 127;

/// How long what the command leaves behind gets to finish, as the `tee` of `exec > >(tee log)` must.
const LINGER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Kill the command, and all that it started, after this long
    #[arg(long, value_name = "SECS", value_parser = units::time_limit)]
    timeout: Option<Duration>,

    /// A name for the sandbox, for `tideyard exec`, `logs`, `allow` and the like
    #[arg(long, value_parser = control::parse_name)]
    name: Option<String>,

    /// Go on without this terminal, and print the sandbox's id; `tideyard attach` returns to it
    #[arg(long)]
    pub detach: bool,
}

impl Options {
    /// Otherwise this process only starts the one that will.
    pub fn starts_sandbox(&self) -> bool {
        !self.detach || detach::is_owner()
    }
}

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    options: Options,

    /// The program and its arguments
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    settings: Settings,
}

pub(super) fn config(flags: &Settings) -> Result<Config> {
    let reason = "`run` has none; --package installs a package, and --writable-root keeps files";
    misuse::refuse_unusable(flags, misuse::NOT_FOR_RUN, reason)?;
    load_config(flags.clone(), Settings { workspace: Some(".".into()), ..Settings::default() })
}

pub(super) async fn run(args: Args) -> Result<u8> {
    misuse::refuse_stray(&args.command)?;
    let config = config(&args.settings)?;
    in_sandbox(&config, Job { options: args.options, command: args.command, at_end: &|_| {} }).await
}

/// The one command for which this process starts a sandbox.
pub(super) struct Job<'a> {
    pub options: Options,
    /// Empty for a shell.
    pub command: Vec<OsString>,
    /// Is called after the sandbox's end and its last warnings. The session's journal has the denied hosts.
    pub at_end: &'a dyn Fn(&Session),
}

/// All of `run` after its flags. Under `--detach` this program starts anew, and all before this call is done twice.
pub(super) async fn in_sandbox(config: &Config, args: Job<'_>) -> Result<u8> {
    if let Some(name) = &args.options.name {
        control::require_free_name(name).await?;
    }
    if !args.options.starts_sandbox() {
        return detach::start_owner();
    }
    let (backend, has_started) = (backend::select(config)?, Cell::new(false));
    let work = run_on(&*backend, config, args, &has_started);
    if backend.capabilities().workspace != Workspace::Copied {
        return work.await;
    }
    // A sandbox on another machine does not end with us. Dropping its launch ends it.
    let mut endings = Signals::endings().map_err(|error| Error::io("listen for signals", error))?;
    let interrupt = async {
        let signal = endings.next().await;
        if has_started.get() { std::future::pending().await } else { Ok(Exit::Signal(signal as u8).code()) }
    };
    tokio::select! {
        outcome = work => outcome,
        interrupted = interrupt => interrupted,
    }
}

/// From `has_started` on, signals are the command's.
async fn run_on(
    backend: &dyn Backend,
    config: &Config,
    args: Job<'_>,
    has_started: &Cell<bool>,
) -> Result<u8> {
    let mut wiring = Wiring::inspect(backend.capabilities().lends_descriptors && !args.options.detach)
        .map_err(|error| Error::io("inspect stdio", error))?;
    let warm = launch::start(backend, config, Some(wiring.take_lent()), Default::default()).await?;
    let session = Session::new(Sandbox::begin(warm).await?);
    // The guest gets its set-up now, and proves its confinement while we get the command ready.
    tokio::task::yield_now().await;
    announce_ports(&session);
    let mut warnings = Warnings::default();
    let outcome = run_in(&session, &args, wiring, &mut warnings, has_started).await;
    let expired = session.lifetime().has_expired();
    // What the command left in the background ends first, so that nothing is planted after the check.
    if !session.sandbox().leave().await {
        session.close_or_warn().await;
    }
    let outcome = outcome.and_then(|ended| ended.conclude(session.sandbox(), &args, &mut warnings));
    warnings.say(session.sandbox().take_warning_texts().await);
    (args.at_end)(&session);
    if expired && !outcome.as_ref().is_ok_and(|code| *code < 128) {
        say("the sandbox's --lifetime expired, and the command was killed");
        return Ok(TIMED_OUT);
    }
    if matches!(outcome, Ok(0)) && session.require_no_loss().is_err() {
        say("the command succeeded, but not all of its changes have reached the host; see the warnings");
        return Ok(REFUSED);
    }
    outcome
}

/// Says each warning once, since a program may try a denied host again and again.
#[derive(Default)]
struct Warnings(Vec<String>);

impl Warnings {
    fn say(&mut self, warnings: Vec<String>) {
        const REMEMBERED: usize = 256;
        for warning in warnings {
            if !self.0.contains(&warning) {
                say(format!("warning: {warning}"));
                self.0.insert(0, warning);
                self.0.truncate(REMEMBERED);
            }
        }
    }

    /// Reports denials as they happen.
    async fn follow(&mut self, sandbox: &Sandbox) -> std::convert::Infallible {
        loop {
            sandbox.notices().added().await;
            self.say(sandbox.notices().take_texts());
        }
    }
}

async fn run_in(
    session: &Session,
    args: &Job<'_>,
    wiring: Wiring,
    warnings: &mut Warnings,
    has_started: &Cell<bool>,
) -> Result<Ended> {
    let (sandbox, plan) = (session.sandbox(), session.plan());
    let command = match &args.command[..] {
        [] => Command::interactive_shell(),
        argv => Command::from_argv(argv),
    };
    let command = command.cwd(start_directory(plan));
    let command = args.options.timeout.into_iter().fold(command, Command::timeout);
    let command = if args.options.detach {
        command.terminal(terminal::size())
    } else {
        wiring.attach(command).with_job_control()
    };
    // Until the command starts, a signal must end us.
    let prepare = async {
        offer(session, &args.options).await?;
        session.python().installed(true).await?;
        session.copy_in().await
    };
    if let Err(error) = prepare.await {
        return sandbox.proved().await.and(Err(error));
    }
    let signals = Signals::listen().map_err(|error| Error::io("listen for signals", error))?;
    has_started.set(true);
    crate::operator::clear_progress(None);
    warnings.say(sandbox.notices().take_texts());
    let (started, proof) = tokio::join!(session.start(command), sandbox.proved());
    let mut process = match proof.map(|()| started)? {
        Ok(process) => process,
        Err(failure) => return unstarted(failure).map(Ended::With),
    };
    control::set_command(&process.handle);
    if args.options.detach {
        return detach::own(session, process, signals).await.map(Ended::With);
    }
    let handle = process.handle.clone();
    let has_terminal = wiring.has_terminal();
    let (mut relay, terminal) = wiring.connect(&handle);
    let exit = tokio::select! {
        exit = follow(&mut process, &mut relay, &terminal) => exit,
        // Its last output may be waiting for a reader that never comes.
        () = handle.killed_for(BRIEF_GRACE * 2) => Ok(Exit::KILLED),
        never = signals.forward(Some(sandbox), &handle, &terminal, has_terminal) => match never {},
        // A full-screen program's display would be garbled, so there they wait for its end.
        never = warnings.follow(sandbox), if !terminal.is_wanted() => match never {},
    };
    relay.restore_screen(exit.as_ref().map_or(Exit::KILLED, |it| *it));
    Ok(Ended::Ran { exit: exit?, relay, timed_out: handle.killed() == Some(Killed::Timeout) })
}

/// Lets `tideyard ps` and its kin reach the sandbox. A run that has not asked for that can do without.
async fn offer(session: &Session, options: &Options) -> Result<()> {
    let asks = session.policy().network.ask.is_some();
    match control::offer_one(session, options.name.as_deref()).await {
        Err(error) if options.name.is_some() || options.detach => return Err(error),
        Err(error) if asks => say(format!("warning: nobody can be asked, so new hosts are denied: {error}")),
        Err(error) => {
            session.sandbox().diagnostics().start_or_end(format_args!("not listed by `ps`: {error}"))
        }
        Ok(()) if asks && std::io::stderr().is_terminal() => {
            let name = control::questions::short_name(session.id());
            say(format!("connections to other hosts will wait until you run `tideyard allow {name} HOST`"));
        }
        Ok(()) => {}
    }
    Ok(())
}

/// The exit code for a program that is to blame itself.
fn unstarted(StartError { error, program_failed }: StartError) -> Result<u8> {
    if !program_failed {
        return Err(error);
    }
    say(&error);
    Ok(if error.code() == ErrorCode::NotFound { NOT_FOUND } else { CANNOT_RUN })
}

/// Ours, if that lies in the workspace.
fn start_directory(plan: &Plan) -> PathBuf {
    let cwd = std::env::current_dir().ok().filter(|cwd| plan.view.shows(cwd)).map(|cwd| plan.inside(&cwd));
    cwd.filter(|cwd| cwd.starts_with(&plan.workdir)).unwrap_or(".".into())
}

enum Ended {
    /// With this exit code, and nothing to explain.
    With(u8),
    Ran {
        exit: Exit,
        relay: Relay,
        timed_out: bool,
    },
}

impl Ended {
    /// Explains what there is to explain, and returns our exit code.
    fn conclude(self, sandbox: &Sandbox, args: &Job<'_>, warnings: &mut Warnings) -> Result<u8> {
        let (exit, tail, timed_out) = match self {
            Self::With(code) => return Ok(code),
            Self::Ran { exit, relay, timed_out } => (exit, relay.finish()?, timed_out),
        };
        if tail.as_ref().map_or(exit != Exit::Code(0), |it| !it.is_empty()) {
            let (line, cwd) = (args.command.join(" ".as_ref()), start_directory(sandbox.plan()));
            let attempt = hints::Attempt { command: &line.to_string_lossy(), cwd: &cwd };
            warnings.say(match tail {
                Some(tail) => hints::for_attempt(sandbox, &attempt, &tail),
                None => hints::for_command(sandbox, &attempt, exit.code()),
            });
        }
        if let Some(timeout) = args.options.timeout.filter(|_| timed_out) {
            say(format!("the command timed out after {} s, and was killed", timeout.as_secs_f64()));
            return Ok(TIMED_OUT);
        }
        Ok(exit.code())
    }
}

/// Returns once the command's whole tree is gone, and all its output has been relayed.
async fn follow(process: &mut Process, relay: &mut Relay, terminal: &terminal::RawMode) -> Result<Exit> {
    let Some(exit) = relay_output(process, relay, terminal).await? else { return Ok(Exit::KILLED) };
    let handle = process.handle.clone();
    let kill_the_rest = async {
        tokio::time::sleep(LINGER).await;
        // After a timeout, the guest kills them when their grace is over.
        if handle.killed().is_none() {
            handle.kill_background();
        }
        std::future::pending().await
    };
    tokio::select! {
        // The exit code stands, even if the sandbox ends meanwhile.
        _ = relay_output(process, relay, terminal) => Ok(exit),
        never = kill_the_rest => never,
    }
}

/// Until the command exits, or with `None` until its channel closes.
async fn relay_output(
    process: &mut Process,
    relay: &mut Relay,
    terminal: &terminal::RawMode,
) -> Result<Option<Exit>> {
    loop {
        match process.next().await? {
            Event::Output(stream, bytes) => match relay.overfull_file(stream, bytes.len()) {
                Some(file) => process.kill_for_space(file),
                None => relay.write(stream, bytes).await,
            },
            Event::WantsKeys => relay.pass_keys(terminal),
            Event::Exited(exit) => return Ok(Some(exit)),
            Event::Closed => return Ok(None),
        }
    }
}
