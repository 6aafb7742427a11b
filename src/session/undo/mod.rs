//! Checkpoints of a sandbox: its workspace, under its own rules, and its Python contexts.
//!
//! The files are always worked on from the host: in the user's directory, in a scratch one, or in a
//! host copy of a workspace that exists only on another machine.

mod host_copy;
mod memory;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::interpreter::Contexts;
use super::workspace_copy::WorkspaceCopy;
use crate::audit::{Audit, WarningKind};
use crate::checkpoint::report::{Hazards, counted};
use crate::checkpoint::{
    Access, Checkpoints, Diff, History, Label, Origin, Record, Restored, Saved, Target, Tracker, Workspace,
    check_name, unknown,
};
use crate::error::{Error, ErrorCode, Result};
use crate::host::hidden::Finder;
use crate::operator;
use crate::plan::{self, Source};
use crate::policy::{Config, GitMode, SandboxMode};
use crate::progress::Progress;
use crate::sandbox::Sandbox;
use crate::sync::on_thread;
use host_copy::HostCopy;
pub(crate) use memory::ContextReport;

pub(crate) struct Undo {
    sandbox: Sandbox,
    copy: Option<Arc<WorkspaceCopy>>,
    contexts: Arc<Contexts>,
    /// It is locked while a checkpoint is made, compared or restored.
    host_copy: tokio::sync::Mutex<Option<Box<HostCopy>>>,
    tracker: Arc<Tracker>,
    started: u64,
    /// Keeps `tideyard clean` from the sandbox's history.
    hold: OnceLock<File>,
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
    /// Present if it is of the user's workspace, of which a fork gets no more than the default sandbox does.
    pub withheld: Option<Withheld>,
}

/// Takes a path and whether it is a directory, and returns true if a sandbox does not get it.
pub(crate) type Withheld = Box<dyn FnMut(&Path, bool) -> bool + Send + Sync>;

/// `--checkpoint`: once for a config, however many sandboxes are made from it.
pub(super) async fn checkpoint_first(config: &Config) -> Result<()> {
    let policy = &config.policy;
    let Some((once, workspace)) = config.first_checkpoint.as_ref().zip(policy.workspace.as_ref()) else {
        return Ok(());
    };
    // So that the log exists, to be left out.
    Audit::open(policy)?;
    let is_read_only = policy.mode == SandboxMode::ReadOnly;
    let (policy, root) = (policy.clone(), workspace.real.clone());
    let save = move || {
        let access = Access { is_read_only, ..Access::for_user(&policy, root)? };
        let checkpoints = Checkpoints::for_user(History::open(&access.root)?, access)?;
        let saved = checkpoints.save(None, Origin::Run, None)?;
        operator::tell(format!(
            "checkpoint {} holds {}",
            saved.record.label.name,
            counted(saved.record.files, "file")
        ));
        saved.omissions().iter().for_each(operator::tell);
        saved.warnings.iter().for_each(operator::warn);
        Ok((saved.record.label.name, checkpoints.history.hold()))
    };
    let done = once.get_or_try_init(|| on_thread(save)).await;
    done.map(drop).map_err(|error| match config.policy.agent {
        Some(_) => error.advise("nothing was run; --checkpoint=false starts the agent without a checkpoint"),
        None => error.advise("nothing was run, since --checkpoint asks for a checkpoint first"),
    })
}

impl Undo {
    pub(super) fn new(sandbox: Sandbox, copy: Option<Arc<WorkspaceCopy>>, contexts: Arc<Contexts>) -> Self {
        let (host_copy, tracker, hold) = Default::default();
        Self { sandbox, copy, contexts, host_copy, tracker, started: crate::checkpoint::now(), hold }
    }

    pub fn hold(&self, history: &History) {
        if let Some(hold) = history.hold() {
            self.hold.get_or_init(|| hold);
        }
    }

    /// For whoever offers its checkpoints after the sandbox has ended.
    pub fn share_hold(&self) -> Option<File> {
        self.hold.get()?.try_clone().ok()
    }

    /// The key of its history in the store: the user's workspace, or else the sandbox's id.
    pub fn history_owner(&self) -> PathBuf {
        match &self.sandbox.policy().workspace {
            Some(workspace) => workspace.real.clone(),
            None => self.sandbox.id().into(),
        }
    }

    /// What lies in the workspace, and is not a part of it for this sandbox.
    fn hidden_paths(&self) -> Vec<PathBuf> {
        let (policy, mut hidden) = (self.sandbox.policy(), self.closed_paths(false));
        let volumes = policy.volumes.keys().filter_map(|it| it.strip_prefix(self.sandbox.workspace()).ok());
        hidden.extend(volumes.filter(|it| it.parent().is_some()).map(PathBuf::from));
        hidden.extend(policy.log_in_workspace());
        hidden
    }

    fn closed_paths(&self, write: bool) -> Vec<PathBuf> {
        let Some(workspace) = &self.sandbox.policy().workspace else { return Vec::new() };
        let closed = self.sandbox.plan().view.closed_below(&workspace.real, write);
        let relative = closed.filter_map(|it| it.strip_prefix(&workspace.real).ok());
        relative.filter(|it| it.parent().is_some()).map(Into::into).collect()
    }

    /// Without whole git directories, which the plan lists for the control files that they lack.
    fn guarded_git_paths(&self) -> Vec<PathBuf> {
        let plan = self.sandbox.plan();
        let paths = plan.git_paths.iter().filter(|_| plan.workspace != plan::Workspace::InPlace);
        paths.filter(|it| !it.join("HEAD").exists()).cloned().collect()
    }

    /// What a command cannot change. In a git directory that is mounted read-only, git itself still can change
    /// all but its control files.
    fn unwritable_paths(&self) -> Vec<PathBuf> {
        let (mut paths, plan) = (self.closed_paths(true), self.sandbox.plan());
        let relative = |path: &PathBuf| Some(path.strip_prefix(&plan.host_workdir).ok()?.to_owned());
        if self.sandbox.policy().git == GitMode::Protect
            && let Some(git) = plan.repository.directory(&plan.host_workdir).as_ref().and_then(relative)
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
        host_copy: &mut Option<Box<HostCopy>>,
        progress: Progress,
    ) -> Result<Checkpoints> {
        self.sandbox.require_running()?;
        let (policy, plan) = (self.sandbox.policy(), self.sandbox.plan());
        let root = match (&policy.workspace, plan.view.enclosing(self.sandbox.workspace())) {
            (Some(workspace), _) => {
                if let Some(copy) = &self.copy {
                    copy.try_copy_back().await?;
                }
                workspace.real.clone()
            }
            (None, Some((_, Source::Private { path }))) => {
                path.canonicalize().map_err(|error| Error::io("find the workspace", error))?
            }
            _ => {
                let host_copy = match host_copy {
                    Some(host_copy) => host_copy,
                    none => none.insert(HostCopy::new()?.into()),
                };
                // Where the host's directories are mounted, only an empty, read-only workspace has none.
                if plan.workspace == plan::Workspace::Copied {
                    host_copy.pull(&self.sandbox).await?;
                }
                host_copy.root.clone()
            }
        };
        let is_scratch = policy.workspace.is_none();
        let access = Access {
            root,
            hidden: self.hidden_paths(),
            hide: if is_scratch { Default::default() } else { self.sandbox.hidden().await? },
            protected: self.unwritable_paths(),
            is_read_only: policy.mode == SandboxMode::ReadOnly,
            sandbox_started: Some(self.started),
            git: policy.git,
            git_paths: self.guarded_git_paths(),
            is_scratch,
        };
        // So that a name alone says whose checkpoint it is.
        let prefix = if is_scratch { format!("{:.8}-", self.sandbox.id()) } else { String::new() };
        let (history, workspace) = (History::open(&self.history_owner())?, Workspace::open(access)?);
        // Only now, so that it is the directory that was opened.
        self.sandbox.require_workspace()?;
        self.hold(&history);
        Ok(Checkpoints { history, workspace, prefix, progress, tracker: Some(self.tracker.clone()) })
    }

    fn find_checkpoint(&self, name: Option<&str>) -> Result<Record> {
        let history = History::existing(&self.history_owner())?;
        history.ok_or_else(|| unknown(name, &[]).advise("create_checkpoint makes one"))?.find(name)
    }

    pub async fn save(&self, name: Option<String>, progress: Progress) -> Result<(Saved, ContextReport)> {
        name.as_deref().map(check_name).transpose()?;
        let mut host_copy = self.host_copy.lock().await;
        let checkpoints = self.open_checkpoints(&mut host_copy, progress).await?;
        let (parking, memory) = self.park(self.contexts.all(), false).await?;
        let saved = on_thread(move || checkpoints.save(name.as_deref(), Origin::Asked, Some(memory))).await?;
        Ok((saved, parking.keep()))
    }

    /// `read` gets what has changed, what the host may run, and all checkpoints.
    pub async fn diff<T: Send + 'static>(
        &self,
        (name, paths): (Option<String>, Vec<PathBuf>),
        progress: Progress,
        read: impl FnOnce(&Record, &Diff<'_>, &Hazards, Vec<Label>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut host_copy = self.host_copy.lock().await;
        let record = self.find_checkpoint(name.as_deref())?;
        let checkpoints = self.open_checkpoints(&mut host_copy, progress).await?;
        on_thread(move || {
            let target = Target { record, paths, is_named: name.is_some() };
            let (diff, hazards) = (checkpoints.diff(&target)?, Hazards::of(&checkpoints.workspace.access));
            read(&target.record, &diff, &hazards, checkpoints.history.labels()?)
        })
        .await
    }

    /// Also returns the checkpoint's name.
    pub async fn restore(
        &self,
        name: Option<String>,
        scope: Scope,
        progress: Progress,
    ) -> Result<(String, Restored, ContextReport)> {
        let mut host_copy = self.host_copy.lock().await;
        let record = self.find_checkpoint(name.as_deref())?;
        let is_named = name.is_some();
        let (revival, name) = (self.plan_revival(&record, &scope)?, record.label.name.clone());
        let checkpoints = self.open_checkpoints(&mut host_copy, progress).await?;
        let (parking, memory) = self.park(self.contexts.all(), true).await?;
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
        let sent = match (&mut *host_copy, &self.copy) {
            (Some(host_copy), _) => host_copy.push(&self.sandbox, &restored.changes).await,
            (None, Some(copy)) => copy.copy_in().await,
            (None, None) => self.sandbox.require_workspace(),
        };
        let undo = &restored.undo.label.name;
        let sent =
            sent.map_err(|error| error.advise(format!("{undo} has what was there before the restore")));
        if let Err(error) = restored.failure.take().map_or(sent, Err) {
            parking.keep();
            restored.warnings.iter().for_each(|it| self.sandbox.notices().add(WarningKind::Files, it));
            return Err(error);
        }
        let contexts = self.revive(revival, &parking).await;
        parking.keep();
        Ok((name, restored, contexts))
    }

    pub async fn withheld(&self) -> Result<Withheld> {
        let (hidden, mut finder) = (self.hidden_paths(), Finder::new(self.sandbox.hidden().await?));
        let root = self.sandbox.plan().project.clone();
        let mut uncopied = match &self.copy {
            Some(copy) => Some(copy.withheld().await),
            None => None,
        };
        Ok(Box::new(move |path, is_directory| {
            hidden.iter().any(|it| it == path)
                || root.as_ref().is_some_and(|root| finder.hides(&root.join(path), is_directory))
                || uncopied.as_mut().is_some_and(|it| it(path, is_directory))
        }))
    }

    /// Fills its empty workspace.
    pub async fn start_from(&self, seed: Seed, progress: Progress) -> Result<()> {
        if self.sandbox.policy().mode == SandboxMode::ReadOnly {
            return Err(ErrorCode::PermissionDenied
                .because("`from_checkpoint` writes the new workspace, which is read-only")
                .advise("--sandbox-mode workspace-write would allow it"));
        }
        let mut host_copy = self.host_copy.lock().await;
        let checkpoints = self.open_checkpoints(&mut host_copy, progress).await?;
        let mut is_hidden = seed.withheld.unwrap_or_else(|| Box::new(|_, _| false));
        let (changes, warning) =
            on_thread(move || checkpoints.fork(&seed.history, &seed.record, &mut is_hidden)).await?;
        warning.iter().for_each(|warning| self.sandbox.notices().add(WarningKind::Files, warning));
        match &mut *host_copy {
            Some(host_copy) => host_copy.push(&self.sandbox, &changes).await,
            None => Ok(()),
        }
    }

    /// A path as a caller wrote it, relative to the workspace.
    pub fn in_checkpoint(&self, path: &Path) -> Result<PathBuf> {
        crate::checkpoint::relative(self.sandbox.workspace(), &self.sandbox.files().checked_path(path)?)
    }
}
