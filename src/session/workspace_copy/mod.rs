//! Keeps a copy of the workspace in step with the host's, on the back ends that cannot mount it.
//!
//! The host's changes go in before a call, and the sandbox's come back after it. `.git`, and what git
//! ignores, go neither way.
//!
//! What was ignored at the launch stays so, whatever is done to `.gitignore`. A submodule or nested repository has
//! its own rules and index, and where those say nothing of an untracked file, the rules around it apply. An ignore
//! file that cannot be read, or is too large, keeps back all that is untracked, with a warning.

mod ledger;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::audit::WarningKind;
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::Blob;
use crate::guest::wire::listing::{self, MirrorStep, Stamp};
use crate::host::confined::Confined;
use crate::host::store::Store;
use crate::plan::Workspace;
use crate::policy::SandboxMode;
use crate::sandbox::Sandbox;
use crate::sync::{lock, on_thread};
use ledger::{Content, Ledger};

/// Of the paths in one request, which has a limit of its own.
const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 256;

pub(super) struct WorkspaceCopy {
    sandbox: Sandbox,
    state: tokio::sync::Mutex<State>,
    is_behind: AtomicBool,
    /// Why the latest copy back failed.
    failure: Mutex<Option<Error>>,
    /// The first change that could not be made on the host.
    loss: OnceLock<String>,
}

struct State {
    ledger: Arc<Mutex<Ledger>>,
    /// The sandbox's files, as it last listed them.
    inside: BTreeMap<PathBuf, Stamp>,
    /// Its ignored directories, which it need not list.
    skipped: BTreeSet<PathBuf>,
    has_begun: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    Back,
}

impl WorkspaceCopy {
    /// `None` unless the sandbox has a copy of a directory of the user's.
    pub fn of(sandbox: &Sandbox) -> Option<Arc<Self>> {
        let root =
            sandbox.plan().project.as_ref().filter(|_| sandbox.plan().workspace == Workspace::Copied)?;
        let state = State {
            ledger: Arc::new(Ledger::new(root).into()),
            inside: BTreeMap::new(),
            skipped: BTreeSet::new(),
            has_begun: false,
        };
        let (is_behind, failure, loss) = Default::default();
        Some(Arc::new(Self { sandbox: sandbox.clone(), state: state.into(), is_behind, failure, loss }))
    }

    pub async fn copy_in(self: &Arc<Self>) -> Result<()> {
        self.sandbox.require_workspace()?;
        self.is_behind.store(self.sandbox.is_running(), Ordering::Relaxed);
        self.synchronise(Direction::In).await
    }

    /// A failure becomes a warning.
    pub async fn copy_back(self: &Arc<Self>) {
        // Of a sandbox that has ended, say it once, and only if a call has begun since the last copy.
        if self.is_behind.swap(false, Ordering::Relaxed) || self.sandbox.is_running() {
            self.note_copy_back(self.try_copy_back().await);
        }
    }

    /// For a caller that cannot go on without the changes, so it fails whenever the sandbox has ended.
    pub async fn try_copy_back(self: &Arc<Self>) -> Result<()> {
        self.synchronise(Direction::Back).await
    }

    pub fn note_copy_back(&self, outcome: Result<()>) {
        let failure = outcome.err().map(|error| {
            error.code().because(format!("the workspace's latest changes were not copied back: {error}"))
        });
        if let Some(error) = &failure {
            self.sandbox.notices().add(WarningKind::LostChanges, &error.to_string());
        }
        *lock(&self.failure) = failure;
    }

    pub fn require_no_loss(&self) -> Result<()> {
        let loss = self.loss.get().map(|loss| ErrorCode::Io.because(loss));
        lock(&self.failure).clone().or(loss).map_or(Ok(()), Err)
    }

    /// The result takes a path and whether it is a directory, and returns true if it stays on the host.
    pub async fn withheld(&self) -> impl FnMut(&Path, bool) -> bool + Send + Sync + use<> {
        let ledger = self.state.lock().await.ledger.clone();
        lock(&ledger).refresh_rules();
        move |path: &Path, is_directory| {
            !is_plain(path) || lock(&ledger).ignored(path, is_directory).is_some()
        }
    }

    async fn synchronise(self: &Arc<Self>, direction: Direction) -> Result<()> {
        self.sandbox.require_workspace()?;
        let this = self.clone();
        // In a task, since a call that is cancelled must not leave it half done.
        let work = tokio::spawn(async move {
            let mut state = this.state.lock().await;
            let outcome = match direction {
                Direction::In => this.send_changes(&mut state).await,
                Direction::Back => this.fetch_changes(&mut state).await,
            };
            for (kind, warning) in lock(&state.ledger).warnings.drain(..) {
                this.sandbox.notices().add(kind, &warning);
                if kind == WarningKind::LostChanges {
                    this.loss.get_or_init(|| warning);
                }
            }
            outcome
        });
        work.await.map_err(Error::internal)?
    }

    /// Runs the host's file work on a thread of its own.
    async fn with_ledger<T: Send + 'static>(
        &self,
        state: &State,
        write: bool,
        work: impl FnOnce(&mut Ledger, &Confined) -> T + Send + 'static,
    ) -> Result<T> {
        let (ledger, host) =
            (state.ledger.clone(), self.sandbox.files().granted(self.sandbox.workspace(), write).await?);
        on_thread(move || Ok(work(&mut lock(&ledger), &host))).await
    }

    async fn send_changes(&self, state: &mut State) -> Result<()> {
        let is_first = !std::mem::replace(&mut state.has_begun, true);
        let mut outgoing = self.with_ledger(state, false, Ledger::outgoing).await?;
        if outgoing.written.is_empty() && outgoing.removed.is_empty() {
            return Ok(());
        }
        if !is_first {
            // The sandbox may have changed the same files.
            self.fetch_changes(state).await?;
            outgoing = self.with_ledger(state, false, Ledger::outgoing).await?;
        }
        let (files, workspace) = (self.sandbox.files(), self.sandbox.workspace());
        for path in &outgoing.removed {
            // It is gone already, or is a directory that holds files of the sandbox's own.
            let _ = files.remove(path, false).await;
        }
        let (host, packed) = (files.granted(workspace, false).await?, outgoing.clone());
        files.push_with(host, workspace, move |host, out, _| packed.pack(host, out)).await?;
        lock(&state.ledger).sent(outgoing);
        // Git has come to track a file in it, which would seem deleted if the directory were not listed.
        state.skipped.retain(|directory| !lock(&state.ledger).agreed().contains_key(directory));
        if is_first {
            // Nothing has run yet, so all that is there is what was sent.
            state.inside = self.list_copy(state).await?.0;
        }
        Ok(())
    }

    /// The sandbox's files, and the directories of which it could not tell.
    async fn list_copy(&self, state: &State) -> Result<(BTreeMap<PathBuf, Stamp>, Vec<PathBuf>)> {
        let step = MirrorStep::List {
            skip: within_limit(state.skipped.iter().cloned()),
            digests: listing::digests(state.inside.iter(), 1),
        };
        type Listing = ((Blob, Vec<PathBuf>), Vec<(PathBuf, Stamp)>);
        let ((Blob(differing), unreadable), items): Listing = self.sandbox.files().listing(step).await?;
        let differing: BTreeSet<u8> = differing.into_iter().collect();
        let mut files = state.inside.clone();
        files.retain(|path, _| !differing.contains(&listing::bucket(path)));
        // An item adds only to a bucket that was emptied, or each answer could make the list longer.
        let fits = |path: &Path| is_plain(path) && differing.contains(&listing::bucket(path));
        files.extend(items.into_iter().filter(|(path, _)| fits(path)));
        Ok((files, unreadable))
    }

    async fn fetch_changes(&self, state: &mut State) -> Result<()> {
        let (files, unreadable) = self.list_copy(state).await?;
        let is_new = |(path, stamp): &(&PathBuf, &Stamp)| !stamp.vouches_for(state.inside.get(*path));
        let changed: Vec<(PathBuf, bool)> =
            files.iter().filter(is_new).map(|(path, stamp)| (path.clone(), stamp.is_directory())).collect();
        let is_gone = |(path, content): &(&PathBuf, &Content)| match files.get(*path) {
            Some(stamp) => stamp.is_directory() != (**content == Content::Directory),
            None => !unreadable.iter().any(|directory| path.starts_with(directory)),
        };
        let removed: Vec<PathBuf> =
            lock(&state.ledger).agreed().iter().rev().filter(is_gone).map(|(path, _)| path.clone()).collect();
        if self.sandbox.policy().mode == SandboxMode::ReadOnly {
            if !removed.is_empty()
                || changed.iter().any(|(path, _)| state.inside.get(path).is_none_or(|old| old.changed != 0))
            {
                self.sandbox.notices().add(WarningKind::Files, "the workspace is read-only (--sandbox-mode), so changes to the sandbox's copy of it are not copied back");
            }
        } else if !(changed.is_empty() && removed.is_empty()) {
            let release = self.sandbox.git_guard().map(|guard| guard.enter()).transpose()?;
            let copied = async {
                self.with_ledger(state, true, move |ledger, host| {
                    removed.iter().for_each(|path| ledger.take_removal(host, path))
                })
                .await?;
                // The rules first, since they say which of the rest stay where they are.
                let (rules, rest) = changed.into_iter().partition(|(path, _)| path.ends_with(".gitignore"));
                self.fetch(state, rules).await?;
                self.fetch(state, rest).await
            };
            let copied = copied.await;
            release.into_iter().for_each(|release| release());
            copied?;
        }
        state.inside = files;
        Ok(())
    }

    /// Each path comes with whether it is a directory.
    async fn fetch(&self, state: &mut State, mut changed: Vec<(PathBuf, bool)>) -> Result<()> {
        if changed.is_empty() {
            return Ok(());
        }
        let (mut files, skipped) = self
            .with_ledger(state, true, move |ledger, host| {
                ledger.refresh_rules();
                let (mut skipped, mut left) = (BTreeSet::new(), BTreeSet::new());
                changed.retain(|(path, is_directory)| {
                    if host.hides(path, *is_directory) {
                        ledger.tell_of_hidden(path);
                        return false;
                    }
                    let ignored = ledger.ignored(path, *is_directory);
                    skipped.extend(ignored.filter(|it| *is_directory || it != path).map(Path::to_owned));
                    left.extend(ignored.map(Path::to_owned));
                    ignored.is_none()
                });
                ledger.tell_of_ignored(left);
                // Not one that was agreed on before it came to be ignored, whose files would seem deleted.
                skipped.retain(|directory| !ledger.agreed().contains_key(directory));
                let (directories, files): (Vec<_>, Vec<_>) =
                    changed.into_iter().partition(|(_, is_directory)| *is_directory);
                directories.iter().for_each(|(path, _)| ledger.take_change(host, path, None));
                (files.into_iter().map(|(path, _)| path).collect::<Vec<_>>(), skipped)
            })
            .await?;
        state.skipped.extend(skipped);
        while !files.is_empty() {
            let (paths, scratch) = (within_limit(files.iter().cloned()), Store::locate()?.scratch()?);
            files.drain(..paths.len());
            let staged = || Confined { root: scratch.path.clone(), ..Confined::default() };
            let channel = self.sandbox.files().open_mirror(MirrorStep::Pack { paths: paths.clone() }).await?;
            self.sandbox
                .files()
                .pull_with(channel, self.sandbox.workspace(), staged(), Confined::unpack)
                .await?;
            let staged = staged();
            self.with_ledger(state, true, move |ledger, host| {
                paths.iter().for_each(|path| ledger.take_change(host, path, Some(&staged)));
                drop(scratch);
            })
            .await?;
        }
        Ok(())
    }
}

/// The sandbox may list any path that it likes. Some file systems take `.GIT` for `.git`.
fn is_plain(path: &Path) -> bool {
    let is_name = |part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git"));
    (1..=MAX_DEPTH).contains(&path.components().count())
        && path.as_os_str().len() < 4096
        && path.components().all(is_name)
}

/// As many of the first paths as fit into one request.
fn within_limit(paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut bytes = 0;
    paths
        .take_while(|path| {
            bytes += path.as_os_str().len() + 4;
            bytes <= MAX_REQUEST_BYTES
        })
        .collect()
}
