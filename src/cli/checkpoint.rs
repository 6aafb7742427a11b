//! `tideyard checkpoint`, `tideyard diff` and `tideyard restore`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::{load_config, print, say};
use crate::checkpoint::report::{
    HOST_RUNS_IT, Hazards, Style, counted, nothing_differs, spelled, summarise, summarise_restore,
};
use crate::checkpoint::{
    Access, Checkpoints, History, Origin, Record, Target, check_name, relative, unknown,
};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::Settings;

#[derive(clap::Args)]
struct Place {
    /// The project directory [default: the current directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct SaveArgs {
    /// What to call it [default: checkpoint-N]
    name: Option<String>,

    /// List the workspace's checkpoints, oldest first, and make none
    #[arg(long, conflicts_with = "name")]
    list: bool,

    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// The checkpoint [default: the newest that no restore has made]
    name: Option<String>,

    /// Only this file or directory, from the top of the workspace (repeatable)
    #[arg(long, value_name = "PATH")]
    path: Vec<PathBuf>,

    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub(super) struct DiffArgs {
    #[command(flatten)]
    which: Args,

    /// Print the summary, and no patch
    #[arg(long)]
    summary: bool,
}

impl Place {
    /// The same workspace as `run` would take.
    fn access(self) -> Result<Access> {
        let flags = Settings { workspace: self.workspace, ..Settings::default() };
        let policy =
            load_config(flags, Settings { workspace: Some(".".into()), ..Settings::default() })?.policy;
        let root = policy.workspace.clone().ok_or_else(|| Error::invalid("there is no workspace"))?.real;
        Access::for_user(&policy, root)
    }
}

impl Args {
    fn open(self) -> Result<(Checkpoints, Target)> {
        let access = self.place.access()?;
        let paths = self
            .path
            .iter()
            .map(|path| relative(&access.root, &respelled(&access.root, path)).map_err(bad_usage))
            .collect::<Result<_>>()?;
        let Some(history) = History::existing(&access.root)? else {
            let has_some = |it: &&Path| History::existing(it).is_ok_and(|it| it.is_some());
            let remedy = access.root.ancestors().find(has_some).map_or_else(
                || "`tideyard checkpoint` makes one".into(),
                |outer| format!("{} has some: run this there, or name it with --workspace", outer.display()),
            );
            return Err(bad_usage(unknown(None, &[]).advise(remedy)));
        };
        let record = history.find(self.name.as_deref()).map_err(bad_usage)?;
        if self.name.is_none() {
            warn(passed_over(&history, &record)?);
        }
        Ok((Checkpoints::for_user(history, access)?, Target { record, paths, is_named: self.name.is_some() }))
    }
}

/// `$PWD` may reach the workspace through a link. No link in the workspace is followed.
fn respelled(root: &Path, path: &Path) -> PathBuf {
    let tops = path.ancestors().filter(|it| it.is_absolute() && it.canonicalize().is_ok_and(|it| it == root));
    tops.last().and_then(|top| path.strip_prefix(top).ok()).map_or_else(|| path.into(), |it| root.join(it))
}

/// An agent's own checkpoint must not hide from the user what the agent did before it.
fn passed_over(history: &History, newest: &Record) -> Result<Option<String>> {
    if !newest.is_by_tool() {
        return Ok(None);
    }
    let labels = history.labels()?;
    let candidates = labels.iter().rev().filter(|it| it.origin != Origin::Restore);
    let own = candidates.filter_map(|it| history.read(it).ok()).find(|it| !it.is_by_tool());
    Ok(own.map(|own| {
        let (newest, own) = (&newest.label.name, own.label.name);
        format!("{newest} is the newest checkpoint, but an MCP client made it; to go by your own, name {own}")
    }))
}

fn pointer_to(older: &Option<String>, newest: &Record, command: &str) -> Option<String> {
    let older = older.as_ref()?;
    Some(format!("{}: `tideyard {command} {older}` goes by that", nothing_differs(&newest.label.name, older)))
}

/// On the command line, a wrong name or path is bad usage.
fn bad_usage(error: Error) -> Error {
    match error.code() {
        ErrorCode::NotFound | ErrorCode::AlreadyExists | ErrorCode::OutsideWorkspace => Error::invalid(error),
        _ => error,
    }
}

fn warn(warnings: impl IntoIterator<Item = String>) {
    warnings.into_iter().for_each(|warning| say(format!("warning: {warning}")));
}

fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    print(&lines.into_iter().map(|line| line + "\n").collect::<String>())
}

pub(super) fn save(args: SaveArgs) -> Result<u8> {
    let access = args.place.access()?;
    if args.list {
        return History::existing(&access.root)?.map_or(Ok(0), |history| list(&history));
    }
    args.name.as_deref().map(check_name).transpose()?;
    let checkpoints = Checkpoints::for_user(History::open(&access.root)?, access)?;
    let saved = checkpoints.save(args.name.as_deref(), Origin::Asked, None).map_err(bad_usage)?;
    let head = format!("{} holds {}", saved.record.label.name, counted(saved.record.files, "file"));
    print_lines([head].into_iter().chain(saved.omissions()))?;
    warn(saved.warnings);
    Ok(0)
}

fn list(history: &History) -> Result<u8> {
    let labels = history.labels()?;
    let width = labels.iter().map(|label| label.name.chars().count()).max().unwrap_or_default();
    let describe = |record: Record| {
        let taken = jiff::Timestamp::try_from(record.taken()).unwrap_or_default();
        format!("{taken:.0}  {}, {:.1} MB", counted(record.files, "file"), record.bytes as f64 / 1e6)
    };
    let line = |label| (label, history.read(label).map_or_else(|error| error.to_string(), describe));
    print_lines(labels.iter().map(line).map(|(label, facts)| format!("{:width$}  {facts}", label.name)))
        .map(|()| 0)
}

/// `git apply` passes over the summary, as it does over a commit's message.
pub(super) fn diff(args: DiffArgs) -> Result<u8> {
    let (checkpoints, target) = args.which.open()?;
    let (diff, record) = (checkpoints.diff(&target).map_err(bad_usage)?, &target.record);
    warn(diff.warning.clone());
    let is_terminal = std::io::stdout().is_terminal();
    let is_coloured = is_terminal
        && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
        && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
    let marked =
        |line, is_marked| if is_marked && is_coloured { format!("\x1b[1;33m{line}\x1b[m") } else { line };

    let hazards = Hazards::of(&checkpoints.workspace.access);
    let items = summarise(&diff.changes, &hazards);
    let head = format!("{} since {}", counted(items.len(), "change"), record.label.name);
    let lost = diff.not_restorable.iter().map(|path| {
        let flag = if hazards.include(path) { HOST_RUNS_IT } else { "" };
        marked(format!("changed, and not restorable: {}{flag}", spelled(path)), !flag.is_empty())
    });
    let lines = items.iter().map(|it| marked(it.line(), it.host_runs_it)).chain(lost);
    print_lines([head].into_iter().chain(lines).chain(pointer_to(&diff.older, record, "diff")))?;
    if !args.summary {
        let (style, mut gap) =
            (if is_terminal { Style::Terminal { is_coloured } } else { Style::Exact }, "\n");
        warn(
            diff.patch(style, usize::MAX, |text| print(std::mem::take(&mut gap)).and_then(|()| print(text)))?,
        );
    }
    Ok(0)
}

pub(super) fn restore(args: Args) -> Result<u8> {
    let (checkpoints, target) = args.open()?;
    let (restored, record) = (checkpoints.restore(&target, None).map_err(bad_usage)?, &target.record);
    let items = summarise_restore(&restored.changes, &Hazards::of(&checkpoints.workspace.access));
    let head = format!("undid {} since {}", counted(items.len(), "change"), record.label.name);
    let undo = &restored.undo.label.name;
    let tail = format!("`tideyard restore {undo}` undoes this");
    let lines = items.iter().map(|it| it.line_of_restore()).chain(restored.moves).chain(restored.untouched);
    print_lines([head].into_iter().chain(lines).chain([tail]).chain(pointer_to(
        &restored.older,
        record,
        "restore",
    )))?;
    warn(restored.warnings);
    restored.failure.map_or(Ok(0), Err)
}
