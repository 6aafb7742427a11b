//! `tideyard exec`

use std::ffi::OsString;

use super::signals::Signals;
use super::stdio::Wiring;
use super::{Warnings, follow, unstarted};
use crate::audit::journal::{Entry, Kind};
use crate::cli::control::Which;
use crate::error::{Error, Result};
use crate::sandbox::{Command, Exit};
use crate::server::control::client::{self, Target};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    which: Which,

    /// The program and its arguments [default: a shell]
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(in crate::cli) async fn run(args: Args) -> Result<u8> {
    let mut target = Target::find(&args.which.sandbox).await?;
    // The sandbox outlasts this command, so it gets none of our descriptors.
    let wiring = Wiring::inspect(false).map_err(|error| Error::io("inspect stdio", error))?;
    let command = match &args.command[..] {
        [] => Command::interactive_shell(),
        argv => Command::from_argv(argv),
    };
    // The sandbox has the values of the terminal that it was started in, if any.
    let ours = ["TERM", "COLORTERM"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let (mut process, position) =
        match target.exec(wiring.attach(command.envs(ours)).with_job_control()).await {
            Ok(started) => started,
            Err(failure) => return unstarted(failure),
        };
    let signals = Signals::listen().map_err(|error| Error::io("listen for signals", error))?;
    let (handle, has_terminal) = (process.handle.clone(), wiring.has_terminal());
    let (mut relay, terminal) = wiring.connect(&handle);
    let exit = tokio::select! {
        exit = follow(&mut process, &mut relay, &terminal) => exit,
        never = signals.forward(None, &handle, &terminal, has_terminal) => match never {},
    };
    relay.restore_screen(exit.as_ref().map_or(Exit::KILLED, |it| *it));
    drop(terminal);
    let exit = exit?;
    relay.finish()?;
    if process.shortage().is_some() {
        crate::cli::say("the command was killed, since its output would have filled the disk");
    }
    say_warnings(&mut target, position).await;
    Ok(exit.code())
}

/// The sandbox's warnings and denials from `position` on. Its owner reports them too.
pub(super) async fn say_warnings(target: &mut Target, position: u64) {
    let mut entries = Vec::new();
    let collect = |more: Vec<Entry>| {
        entries.extend(more);
        Ok(true)
    };
    if target.logs(position, false, collect).await.is_err() {
        entries = client::saved_log(&target.id).unwrap_or_default();
    }
    entries.retain(|it| it.number >= position && matches!(it.event, Kind::Denial | Kind::Warning));
    let with_remedy = |entry: Entry| crate::cli::control::with_remedy(&entry, &format!("{:.12}", target.id));
    Warnings::default().say(entries.into_iter().map(with_remedy).collect());
}
