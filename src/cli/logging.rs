//! `-v` and `TIDEYARD_LOG`: which of our events are shown on stderr, and how.

use std::ffi::OsString;
use std::fmt;

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::filter::Targets;

use crate::diagnostics::{ERROR, Secrets, TARGETS};
use crate::error::{Error, Result};
use crate::operator;

const VARIABLE: &str = "TIDEYARD_LOG";

#[derive(clap::Args)]
pub(super) struct Verbosity {
    /// Log each step, command and connection; -vv adds each mount
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

/// Our arguments from the command's name on. Only `-v` can stand before that.
pub(super) fn from_command_on() -> impl Iterator<Item = OsString> {
    std::env::args_os().skip(1).skip_while(|word| word.as_encoded_bytes().starts_with(b"-"))
}

/// Installs no subscriber unless there is something to show.
pub(super) fn start(Verbosity { verbose }: Verbosity, is_server: bool) -> Result<()> {
    operator::enable(is_server);
    let mut levels = [if is_server { LevelFilter::INFO } else { LevelFilter::OFF }; TARGETS.len()];
    apply(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy(), &mut levels)?;
    let least = match verbose {
        0 => LevelFilter::OFF,
        1 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    };
    let levels = levels.map(|level| level.max(least));
    let Some(most) = levels.into_iter().max().filter(|most| *most != LevelFilter::OFF) else { return Ok(()) };
    // No other target can be named: the events of hyper and its kin hold headers and bodies.
    let targets = TARGETS.into_iter().zip(levels).collect();
    // A program that embeds the command line may have its own.
    let _ = tracing::subscriber::set_global_default(Printer { targets, most });
    Ok(())
}

/// Later entries win. The parser of [`Targets`] would take any slip for a target's name.
fn apply(list: &str, levels: &mut [LevelFilter]) -> Result<()> {
    let refuse = |cause: String, remedy: &str| Error::invalid(format!("{VARIABLE}: {cause}")).advise(remedy);
    let short = |target: &'static str| target.trim_start_matches("tideyard::");
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (target, level) = entry.split_once('=').unwrap_or(("tideyard", entry));
        let level = level.parse().ok().filter(|_| !level.is_empty()).ok_or_else(|| {
            refuse(format!("`{level}` is not a level"), "give off, error, warn, info, debug or trace")
        })?;
        match TARGETS.iter().position(|it| [*it, short(it)].contains(&target)) {
            Some(index) => levels[index] = level,
            None if target == "tideyard" => levels.fill(level),
            None => {
                let remedy = format!("give one of {}", TARGETS.map(short).join(", "));
                return Err(refuse(format!("`{target}` is not a target"), &remedy));
            }
        }
    }
    Ok(())
}

/// Those that say more than the message does.
pub(super) fn show_causes(error: &Error) {
    let mut said = error.to_string();
    for cause in std::iter::successors(std::error::Error::source(error), |cause| cause.source()) {
        let cause = cause.to_string();
        if !said.contains(cause.split(" (os error ").next().unwrap_or_default()) {
            tracing::debug!(target: ERROR, "caused by: {}", Secrets::default().clean(&cause));
            said += &cause;
        }
    }
}

/// Prints each event as one line, which its sender has cleaned. We have no spans.
struct Printer {
    targets: Targets,
    most: LevelFilter,
}

impl Subscriber for Printer {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.targets.would_enable(metadata.target(), metadata.level())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.most)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::default();
        event.record(&mut line);
        operator::say(line.subject + &line.message);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Line {
    subject: String,
    message: String,
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.subject = format!("{} {value}: ", field.name());
    }

    fn record_debug(&mut self, _: &Field, message: &dyn fmt::Debug) {
        self.message = format!("{message:?}");
    }
}
