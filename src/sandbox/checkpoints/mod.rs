//! Checkpoints of a sandbox: its workspace, under its own rules, and its Python contexts.
//!
//! The files are always worked on from the host: in the user's directory, in a scratch one, or in a
//! stand-in for a workspace that exists only on another machine.

mod memory;
mod stand_in;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::Sandbox;
use crate::audit::WarningKind;
use crate::backend::Source;
use crate::checkpoint::report::{Hazards, counted};
use crate::checkpoint::{
    Access, Checkpoints, Diff, History, Label, Origin, Record, Restored, Saved, Target, Workspace,
    check_name, unknown,
};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{GitMode, Policy, SandboxMode};
use crate::progress::{Progress, announce};
pub(crate) use memory::Contexts;
use stand_in::StandIn;

pub(super) struct State {
    /// It is locked while a checkpoint is made, compared or restored.
    stand_in: tokio::sync::Mutex<Option<Box<StandIn>>>,
    started: u64,
    /// Keeps `tideyard clean` from the sandbox's history.
    hold: OnceLock<File>,
}

impl Default for State {
    fn default() -> Self {
        Self { stand_in: Default::default(), started: crate::checkpoint::now(), hold: OnceLock::new() }
    }
}

impl State {
    pub fn hold(&self, history: &History) {
        if let Some(hold) = history.hold() {
            self.hold.get_or_init(|| hold);
        }
    }

    /// For whoever offers its checkpoints after the sandbox has ended.
    pub fn share_hold(&self) -> Option<File> {
        self.hold.get()?.try_clone().ok()
    }
}

/// What a restore is to bring back.
pub(crate) enum Scope {
    Everything,
    Only { paths: Vec<PathBuf>, contexts: Vec<String> },
}

/// A checkpoint that a sandbox can start from.
pub(crate) struct Seed {
    pub history: History,
    pub record: Record,
    /// The sandbox whose workspace it is of, if that is the user's. A copy gets no more of it.
    pub owner: Option<Sandbox>,
}

pub(crate) async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ErrorCode::Internal.because(error))?
}

/// The audit log, if it is in the workspace. A restore must not take back the record of what was done.
pub(crate) fn log_in_workspace(policy: &Policy) -> Option<PathBuf> {
    Some(policy.audit_log.as_ref()?.strip_prefix(&policy.workspace.as_ref()?.real).ok()?.to_owned())
}

/// `--checkpoint`: once for a policy, however many sandboxes are made from it.
pub(super) async fn before_first_run(policy: &Policy) -> Result<()> {
    let Some((once, workspace)) = policy.checkpoint.as_ref().zip(policy.workspace.as_ref()) else {
        return Ok(());
    };
    let is_read_only = policy.mode == SandboxMode::ReadOnly;
    let hidden = Vec::from_iter(log_in_workspace(policy));
    let access = Access { root: workspace.real.clone(), hidden, is_read_only, ..Access::default() };
    let save = || {
        let checkpoints = Checkpoints::for_user(History::open(&access.root)?, access)?;
        let saved = checkpoints.save(None, Origin::Run, None)?;
        announce(format!(
            "checkpoint {} holds {}",
            saved.record.label.name,
            counted(saved.record.files, "file")
        ));
        saved.omissions().iter().for_each(announce);
        saved.warnings.iter().for_each(|warning| announce(format!("warning: {warning}")));
        Ok(checkpoints.history.hold())
    };
    let done = once.get_or_try_init(|| on_thread(save)).await;
    done.map(drop)
        .map_err(|error| error.advise("nothing was run, since --checkpoint asks for a checkpoint first"))
}

impl Sandbox {
    /// What its history goes by.
    pub(crate) fn history_owner(&self) -> PathBuf {
        self.policy().workspace.as_ref().map_or_else(|| self.id().into(), |it| it.real.clone())
    }

    /// What lies in the workspace, and is not a part of it for this sandbox.
    fn hidden_paths(&self) -> Vec<PathBuf> {
        let volumes = self.policy().mounts.keys().filter_map(|it| it.strip_prefix(self.workspace()).ok());
        self.closed_paths(false)
            .into_iter()
            .chain(volumes.filter(|it| it.parent().is_some()).map(Into::into))
            .chain(log_in_workspace(self.policy()))
            .collect()
    }

    fn closed_paths(&self, write: bool) -> Vec<PathBuf> {
        let Some(root) = self.policy().workspace.as_ref().map(|it| &it.real) else { return Vec::new() };
        let closed = self.0.layout.view.closed_below(root, write).filter_map(|it| it.strip_prefix(root).ok());
        closed.filter(|it| it.parent().is_some()).map(Into::into).collect()
    }

    /// Without whole git directories, which the layout lists for the control files that they lack.
    fn guarded_git_paths(&self) -> Vec<PathBuf> {
        let paths = self.0.layout.git_paths.iter().filter(|_| !self.capabilities().in_place);
        paths.filter(|it| !it.join("HEAD").exists()).cloned().collect()
    }

    /// What a command cannot change. In a git directory that is mounted read-only, git itself still can change
    /// all but its control files.
    fn unwritable_paths(&self) -> Vec<PathBuf> {
        let (mut paths, layout) = (self.closed_paths(true), &self.0.layout);
        let relative = |path: &PathBuf| Some(path.strip_prefix(&layout.host_workspace).ok()?.to_owned());
        if self.policy().git == GitMode::Protect
            && let Some(git) = layout.repository.directory(&layout.host_workspace).as_ref().and_then(relative)
            && paths.extract_if(.., |it| *it == git).count() > 0
        {
            paths.extend(
                self.guarded_git_paths().iter().filter_map(relative).filter(|it| it.starts_with(&git)),
            );
        }
        paths
    }

    /// Brings the host's side of the workspace up to date, and opens it.
    async fn open_checkpoints(
        &self,
        stand_in: &mut Option<Box<StandIn>>,
        progress: Progress,
    ) -> Result<Checkpoints> {
        self.require_running()?;
        let root = match (&self.policy().workspace, self.0.layout.view.enclosing(self.workspace())) {
            (Some(workspace), _) => {
                self.try_copy_back().await?;
                workspace.real.clone()
            }
            (None, Some((_, Source::Private { path }))) => {
                path.canonicalize().map_err(|error| Error::io("find the workspace", error))?
            }
            _ => {
                let stand_in = match stand_in {
                    Some(stand_in) => stand_in,
                    none => none.insert(StandIn::new()?.into()),
                };
                // Where the host's directories are mounted, only an empty, read-only workspace has none.
                if !self.capabilities().mounts_host {
                    stand_in.pull(self).await?;
                }
                stand_in.root.clone()
            }
        };
        let is_scratch = self.policy().workspace.is_none();
        let access = Access {
            root,
            hidden: self.hidden_paths(),
            protected: self.unwritable_paths(),
            is_read_only: self.policy().mode == SandboxMode::ReadOnly,
            sandbox_started: Some(self.0.checkpoints.started),
            git: self.policy().git,
            git_paths: self.guarded_git_paths(),
            is_scratch,
        };
        // So that a name alone says whose checkpoint it is.
        let prefix = if is_scratch { format!("{:.8}-", self.id()) } else { String::new() };
        let (history, workspace) = (History::open(&self.history_owner())?, Workspace::open(access)?);
        // Only now, so that it is the directory that was opened.
        self.require_workspace()?;
        self.0.checkpoints.hold(&history);
        Ok(Checkpoints { history, workspace, prefix, progress })
    }

    fn find_checkpoint(&self, name: Option<&str>) -> Result<Record> {
        let history = History::existing(&self.history_owner())?;
        history.ok_or_else(|| unknown(name, &[]).advise("create_checkpoint makes one"))?.find(name)
    }

    pub(crate) async fn save_checkpoint(
        &self,
        name: Option<String>,
        progress: Progress,
    ) -> Result<(Saved, Contexts)> {
        name.as_deref().map(check_name).transpose()?;
        let mut stand_in = self.0.checkpoints.stand_in.lock().await;
        let checkpoints = self.open_checkpoints(&mut stand_in, progress).await?;
        let (parking, memory) = self.park(self.contexts(), false).await?;
        let saved = on_thread(move || checkpoints.save(name.as_deref(), Origin::Asked, Some(memory))).await?;
        Ok((saved, parking.keep()))
    }

    /// `read` gets what has changed, what the host may run, and all checkpoints.
    pub(crate) async fn diff_checkpoint<T: Send + 'static>(
        &self,
        (name, paths): (Option<String>, Vec<PathBuf>),
        progress: Progress,
        read: impl FnOnce(&Record, &Diff<'_>, &Hazards, Vec<Label>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut stand_in = self.0.checkpoints.stand_in.lock().await;
        let record = self.find_checkpoint(name.as_deref())?;
        let checkpoints = self.open_checkpoints(&mut stand_in, progress).await?;
        on_thread(move || {
            let target = Target { record, paths, is_named: name.is_some() };
            let (diff, hazards) = (checkpoints.diff(&target)?, Hazards::of(&checkpoints.workspace.access));
            read(&target.record, &diff, &hazards, checkpoints.history.labels()?)
        })
        .await
    }

    /// Also returns the checkpoint's name.
    pub(crate) async fn restore_checkpoint(
        &self,
        name: Option<String>,
        scope: Scope,
        progress: Progress,
    ) -> Result<(String, Restored, Contexts)> {
        let mut stand_in = self.0.checkpoints.stand_in.lock().await;
        let record = self.find_checkpoint(name.as_deref())?;
        let is_named = name.is_some();
        let (plan, name) = (self.plan_revival(&record, &scope)?, record.label.name.clone());
        let checkpoints = self.open_checkpoints(&mut stand_in, progress).await?;
        let (parking, memory) = self.park(self.contexts(), true).await?;
        let mut restored = on_thread(move || match scope {
            Scope::Everything => {
                checkpoints.restore(&Target { record, paths: vec![], is_named }, Some(memory))
            }
            Scope::Only { paths, .. } if paths.is_empty() => {
                let Saved { record: undo, warnings, .. } =
                    checkpoints.save(None, Origin::Restore, Some(memory))?;
                Ok(Restored {
                    undo,
                    changes: vec![],
                    moves: vec![],
                    untouched: None,
                    older: None,
                    warnings,
                    failure: None,
                })
            }
            Scope::Only { paths, .. } => {
                checkpoints.restore(&Target { record, paths, is_named }, Some(memory))
            }
        })
        .await?;
        let sent = match &mut *stand_in {
            Some(stand_in) => stand_in.push(self, &restored.changes).await,
            None => self.copy_in().await,
        };
        let undo = &restored.undo.label.name;
        let sent =
            sent.map_err(|error| error.advise(format!("{undo} has what was there before the restore")));
        if let Err(error) = restored.failure.take().map_or(sent, Err) {
            parking.keep();
            restored.warnings.iter().for_each(|it| self.notices().add(WarningKind::Files, it));
            return Err(error);
        }
        let contexts = self.revive(plan, &parking).await;
        parking.keep();
        Ok((name, restored, contexts))
    }

    /// Fills its empty workspace.
    pub(crate) async fn start_from(&self, seed: Seed, progress: Progress) -> Result<()> {
        if self.policy().mode == SandboxMode::ReadOnly {
            return Err(ErrorCode::PermissionDenied
                .because("`from_checkpoint` writes the new workspace, which is read-only")
                .advise("--sandbox-mode workspace-write would allow it"));
        }
        let mut stand_in = self.0.checkpoints.stand_in.lock().await;
        let checkpoints = self.open_checkpoints(&mut stand_in, progress).await?;
        let (hidden, mut is_withheld) = match &seed.owner {
            Some(owner) => (owner.hidden_paths(), owner.withheld_from_copy().await),
            None => (Vec::new(), None),
        };
        let mut is_hidden = move |path: &Path, is_directory| {
            hidden.iter().any(|it| it == path)
                || is_withheld.as_mut().is_some_and(|it| it(path, is_directory))
        };
        let (changes, warning) =
            on_thread(move || checkpoints.fork(&seed.history, &seed.record, &mut is_hidden)).await?;
        warning.iter().for_each(|warning| self.notices().add(WarningKind::Files, warning));
        match &mut *stand_in {
            Some(stand_in) => stand_in.push(self, &changes).await,
            None => Ok(()),
        }
    }

    /// A path as a caller wrote it, relative to the workspace.
    pub(crate) fn in_checkpoint(&self, path: &Path) -> Result<PathBuf> {
        crate::checkpoint::relative(self.workspace(), &self.checked_path(path)?)
    }
}
