//! The `checkpoints` tools: undo for a sandbox's files and Python variables.

mod fork;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Context, Registry, Reply, SideEffect, shown};
use crate::checkpoint::report::{
    HOST_RUNS_IT, Hazards, Item, Kind, Style, counted, listed, nothing_differs, summarise, summarise_restore,
};
use crate::checkpoint::{Diff, Label, Record};
use crate::error::{Error, ErrorCode, Result};
use crate::progress::Progress;
use crate::session::Session;
use crate::session::undo::Scope;
pub(super) use fork::{fork, source};

const MAX_LISTED: usize = 1000;
const MAX_LINES: usize = 200;
const MAX_CHECKPOINTS: usize = 100;
const MAX_PATCH_BYTES: usize = 60_000;

pub(super) fn register(registry: &mut Registry) {
    let create = "Save the workspace's files (with .git, without git-ignored directories) and the Python contexts' \
                  variables, to come back to. It is cheap: use it before a risky step.";
    registry.add("create_checkpoint", SideEffect::Additive, create, create_checkpoint);
    let show = "List the files that have changed since a checkpoint, and the checkpoints.";
    registry.add("show_changes", SideEffect::ReadOnly, show, show_changes);
    let restore = "Bring back a checkpoint's files and Python variables, and remove newer files. The present is \
                   saved first, as `undo_checkpoint`. Threads, sockets and processes do not come back.";
    registry.add("restore_checkpoint", SideEffect::Destructive, restore, restore_checkpoint);
}

/// Runs work in a task, since a call that is cancelled must not leave it half done.
async fn see_through<T: Send + 'static, F>(context: &Context, work: impl FnOnce(Progress) -> F) -> Result<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let progress = Progress::quiet();
    let status = || progress.latest().unwrap_or("working on the checkpoint".into());
    let done = context.wait(None, status, tokio::spawn(work(progress.clone()))).await;
    done.and_then(Result::ok)
        .unwrap_or_else(|| Err(ErrorCode::Internal.because("the checkpoint's work broke off")))
}

fn chosen(session: &Session, paths: Option<Vec<String>>) -> Result<Vec<PathBuf>> {
    if paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::invalid("`paths` is empty; name some, or leave it out for everything"));
    }
    paths.iter().flatten().map(|path| session.undo().in_checkpoint(path.as_ref())).collect()
}

fn named(path: &Path) -> String {
    if path.parent().is_some() { shown(path) } else { ".".into() }
}

fn pointer_to(older: &Option<String>, newest: &str) -> Option<String> {
    Some(format!("{}; to go by that, name it as `checkpoint`", nothing_differs(newest, older.as_ref()?)))
}

/// Cuts a list, and warns of that.
fn bounded<T>(mut list: Vec<T>, name: &str, warnings: &mut Vec<String>) -> Vec<T> {
    warnings
        .extend((list.len() > MAX_LISTED).then(|| format!("`{name}` lists {MAX_LISTED} of {}", list.len())));
    list.truncate(MAX_LISTED);
    list
}

#[derive(Deserialize, JsonSchema)]
struct Create {
    name: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Created {
    checkpoint: String,
    files: u64,
    contexts: Vec<String>,
    /// What it does not hold.
    left_out: Vec<String>,
}

fn with_contexts(files: String, contexts: &[String]) -> String {
    match contexts {
        [] => files,
        names => format!("{files}, and the Python variables of {}", names.join(", ")),
    }
}

async fn create_checkpoint(Call { session, context }: Call, args: Create) -> Result<Reply<Created>> {
    let (saved, contexts) =
        see_through(&context, |progress| async move { session.undo().save(args.name, progress).await })
            .await?;
    let (checkpoint, files) = (saved.record.label.name.clone(), saved.record.files);
    let held = with_contexts(counted(files, "file"), &contexts.names);
    let lines = [vec![format!("Checkpoint {checkpoint} holds {held}.")], saved.omissions()].concat();
    let mut warnings = [contexts.warnings, saved.warnings].concat();
    let left_out = saved.left_out.iter().map(|(path, _)| shown(path)).collect();
    let left_out = bounded(left_out, "left_out", &mut warnings);
    let created = Created { checkpoint, files, contexts: contexts.names, left_out };
    Ok(Reply::new(lines.join("\n"), created).with_warnings(warnings))
}

#[derive(Deserialize, JsonSchema)]
struct Show {
    /// By default, the newest that no restore made.
    checkpoint: Option<String>,
    /// Add a patch for `git apply`.
    patch: Option<bool>,
    /// Only these.
    paths: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
struct Changed {
    path: String,
    change: Kind,
    /// The user's git, shell, editor or agent may run it unasked.
    host_runs_it: bool,
}

#[derive(Serialize, JsonSchema)]
struct Changes {
    /// The one that was compared with.
    checkpoint: String,
    changes: Vec<Changed>,
    /// What the checkpoint leaves out, and has changed.
    not_restorable: Vec<String>,
    patch: Option<String>,
    /// Oldest first.
    checkpoints: Vec<String>,
}

async fn show_changes(Call { session, context }: Call, args: Show) -> Result<Reply<Changes>> {
    let which = (args.checkpoint, chosen(&session, args.paths)?);
    let read = move |record: &Record, diff: &Diff<'_>, hazards: &Hazards, labels: Vec<Label>| {
        let (mut patch, mut warnings) = (args.patch.unwrap_or(false).then(String::new), Vec::new());
        if let Some(patch) = &mut patch {
            warnings = diff.patch(Style::Exact, MAX_PATCH_BYTES, |text| {
                patch.push_str(text);
                Ok(())
            })?;
        }
        warnings.extend(diff.warning.clone().into_iter().chain(pointer_to(&diff.older, &record.label.name)));
        let mut items = summarise(&diff.changes, hazards);
        // No flood of changes may hide the ones that matter most.
        if items.len() > MAX_LINES {
            items.sort_by_key(|item| !item.host_runs_it);
        }
        let mut lines: Vec<_> = items.iter().take(MAX_LINES).map(Item::line).collect();
        lines.extend((items.len() > MAX_LINES).then(|| format!("and {} more", items.len() - MAX_LINES)));
        let (run, rest) = diff.not_restorable.iter().partition::<Vec<_>, _>(|path| hazards.include(path));
        warnings.extend(
            listed(run.iter()).map(|paths| format!("changed, and not restorable: {paths}{HOST_RUNS_IT}")),
        );
        lines.extend(
            listed(run.iter().chain(&rest)).map(|paths| format!("changed, and not restorable: {paths}")),
        );
        let older = labels.len().saturating_sub(MAX_CHECKPOINTS);
        warnings.extend((older > 0).then(|| format!("`checkpoints` leaves out the oldest {older}")));
        let changed =
            |it: &Item| Changed { path: named(&it.path), change: it.kind, host_runs_it: it.host_runs_it };
        let not_restorable = diff.not_restorable.iter().map(|path| shown(path)).collect();
        let changes = Changes {
            checkpoint: record.label.name.clone(),
            changes: bounded(items.iter().map(changed).collect(), "changes", &mut warnings),
            not_restorable: bounded(not_restorable, "not_restorable", &mut warnings),
            patch,
            checkpoints: labels.into_iter().skip(older).map(|label| label.name).collect(),
        };
        let head = if lines.is_empty() { "No changes" } else { "Changes" };
        lines.insert(0, format!("{head} since {}", changes.checkpoint));
        lines.push(format!("Checkpoints: {}", changes.checkpoints.join(", ")));
        lines.extend(changes.patch.clone());
        Ok(Reply::new(lines.join("\n"), changes).with_warnings(warnings))
    };
    see_through(&context, |progress| async move { session.undo().diff(which, progress, read).await }).await
}

#[derive(Deserialize, JsonSchema)]
struct Restore {
    /// By default, the newest that no restore made.
    checkpoint: Option<String>,
    /// With this or `contexts`, only what they name is restored.
    paths: Option<Vec<String>>,
    /// Python contexts, such as "default".
    contexts: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
struct Restored {
    checkpoint: String,
    restored: Vec<String>,
    /// It holds what was there before.
    undo_checkpoint: String,
    contexts: Vec<String>,
}

async fn restore_checkpoint(Call { session, context }: Call, args: Restore) -> Result<Reply<Restored>> {
    let scope = match (args.paths, args.contexts) {
        (None, None) => Scope::Everything,
        (paths, Some(contexts)) if !contexts.is_empty() => {
            Scope::Only { paths: chosen(&session, paths.filter(|it| !it.is_empty()))?, contexts }
        }
        // No contexts, and so all files unless some are named.
        (paths, _) => {
            Scope::Only { paths: chosen(&session, paths.or(Some(vec![".".into()])))?, contexts: vec![] }
        }
    };
    let work = |progress| async move { session.undo().restore(args.checkpoint, scope, progress).await };
    let (checkpoint, restored, contexts) = see_through(&context, work).await?;
    let mut warnings = [restored.moves, restored.warnings, contexts.warnings].concat();
    warnings.extend(pointer_to(&restored.older, &checkpoint));
    let items = summarise_restore(&restored.changes, &Hazards::default());
    let [files, removed] = [false, true].map(|is_gone| {
        listed(items.iter().filter(|it| (it.kind == Kind::Deleted) == is_gone).map(|it| &it.path))
    });
    let summary = with_contexts(files.unwrap_or("no file".into()), &contexts.names);
    let undo_checkpoint = restored.undo.label.name;
    let mut lines =
        vec![format!("Restored from {checkpoint}: {summary}. Restoring {undo_checkpoint} undoes this.")];
    lines.extend(removed.map(|paths| format!("removed, since they are newer: {paths}")));
    lines.extend(restored.untouched);
    let restored = bounded(items.iter().map(|item| named(&item.path)).collect(), "restored", &mut warnings);
    let result = Restored { checkpoint, restored, undo_checkpoint, contexts: contexts.names };
    Ok(Reply::new(lines.join("\n"), result).with_warnings(warnings))
}
