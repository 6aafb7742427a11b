//! What a sandbox sees of git repositories and of the user's git settings, and what of that it cannot change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Access, Guard, Plan, Rootfs, Source, Workspace};
use crate::error::Result;
use crate::host::children;
use crate::host::clients::{PROGRAM_DIRECTORIES, SETTINGS_FILES};
use crate::host::git::{self, Brokered, Repository, Right, Rules, Scope, Survey, UserConfig, WorkTree};
use crate::policy::paths::{self, Untrusted};
use crate::policy::{GitMode, Policy, SandboxMode};

/// Of a main repository, what a linked worktree needs to commit where there is no broker.
const WORKTREE_WRITES: &[&str] = &["objects", "refs", "logs", "reftable", "lfs"];
const WORKTREE_READS: &[&str] = &["hooks", "info"];

/// What the host's side of a running sandbox needs in order to guard its repositories.
#[derive(Clone)]
pub(crate) struct GitPlan {
    pub scope: Scope,
    /// Present if there is a broker.
    pub rules: Option<Rules>,
    /// What the host's git would load or run, as it was at the start.
    pub(super) survey: Arc<Survey>,
}

/// What was found before the rest of the plan is made.
pub(super) struct Repositories {
    user: UserConfig,
    untrusted: Untrusted,
    /// The workspace and the writable roots. Empty if the sandbox can write no work tree.
    tops: Vec<PathBuf>,
    survey: Survey,
    has_broker: bool,
    /// Commits inside are signed as the user's own would be.
    signs_inside: bool,
}

impl Repositories {
    /// The programs that the user's filters start.
    pub fn programs(&self, policy: &Policy) -> Vec<PathBuf> {
        policy.workspace.iter().flat_map(|_| self.user.programs(&self.untrusted)).collect()
    }
}

fn is_repository(top: &Path) -> bool {
    top.join(".git").symlink_metadata().is_ok() || git::looks_bare(top)
}

impl Plan {
    /// Shows the parts of the workspace's repository that lie outside it.
    pub(super) fn add_repository(&mut self, policy: &Policy, has_broker: bool) -> Repositories {
        let mut untrusted = policy.untrusted();
        if policy.workspace.is_some() {
            self.repository = Repository::locate(&self.host_workdir, &untrusted);
        }
        let tree = self.repository.directory(&self.host_workdir).map(|_| WorkTree::at(&self.host_workdir));
        let user = UserConfig::read(&tree.unwrap_or_default());
        let commits = policy.mode == SandboxMode::WorkspaceWrite && policy.git != GitMode::ReadOnly;
        let is_whole = policy.git == GitMode::Write || (commits && has_broker);
        untrusted.0.extend(
            self.add_outer_parts(if commits { Access::Write } else { Access::ReadAsOwner }, is_whole),
        );

        let roots = policy.workspace.iter().chain(&policy.writable_roots).filter(|it| it.is_directory);
        let mut tops: Vec<PathBuf> = roots.map(|root| root.real.clone()).collect();
        let is_exposed = match policy.workspace {
            Some(_) => policy.mode == SandboxMode::WorkspaceWrite || !policy.writable_roots.is_empty(),
            None => tops.iter().any(|top| is_repository(top)),
        };
        tops.retain(|_| is_exposed);
        let survey = Survey::of(tops.iter().map(PathBuf::as_path), &user, &untrusted);
        Repositories { user, untrusted, tops, survey, has_broker, signs_inside: false }
    }

    /// Returns the writable ones. With `is_whole`, a linked worktree gets all of the main git directory.
    fn add_outer_parts(&mut self, access: Access, is_whole: bool) -> Vec<PathBuf> {
        let mut parts = Vec::new();
        match self.repository.clone() {
            Repository::Submodule { directory } => parts.push((directory, access)),
            Repository::Worktree { common, .. } if is_whole => parts.push((common, access)),
            Repository::Worktree { entry, common } => {
                if !self.view.shows(&common) {
                    // Git takes its locks next to these files. Without a packed-refs that it cannot
                    // replace, `git pack-refs` would move the branches into this short-lived directory.
                    self.view.mount(&common, Source::Empty { writable: access == Access::Write });
                    let always = ["HEAD", "config", "packed-refs"].map(|name| common.join(name));
                    for path in
                        always.into_iter().chain(Some(common.join("shallow")).filter(|it| it.exists()))
                    {
                        self.view.mount(&path.clone(), Source::Tracked { path });
                    }
                    self.view.scaffold(&self.home, &common);
                }
                parts.extend(WORKTREE_WRITES.iter().map(|name| (common.join(name), access)));
                parts.extend(WORKTREE_READS.iter().map(|name| (common.join(name), Access::ReadAsOwner)));
                parts.push((entry, access));
            }
            _ => {}
        }
        parts.retain(|(path, _)| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()));
        for (path, access) in &parts {
            self.view.mount(path, Source::Host { path: path.clone(), is_directory: true, access: *access });
            self.view.scaffold(&self.home, path);
        }
        parts.into_iter().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path).collect()
    }

    /// The workspace must have its place inside by now.
    pub(super) fn add_git_settings(&mut self, policy: &Policy, found: &mut Repositories) -> Result<()> {
        let has_repository = policy.workspace.is_some() && self.workspace != Workspace::Copied;
        let hooks = if has_repository { found.user.hooks(&found.untrusted) } else { Default::default() };
        for hook in &hooks.shown {
            if !self.view.shows(&hook.real) {
                self.view.grant(hook, Access::Read);
            }
            self.links.extend(hook.links.iter().cloned());
            // An image has none of the host's links, and git would pass over the hook without a word.
            let lost =
                hook.links.iter().find(|it| self.rootfs == Rootfs::Image && !self.view.shows(&it.path));
            if let Some(link) = lost.filter(|it| it.path.is_file()) {
                let source =
                    Source::Host { path: hook.real.clone(), is_directory: false, access: Access::Read };
                self.view.mount(&link.path, source);
            }
        }
        let directory = hooks.directory.map(|path| self.inside(&path));
        let is_partial = matches!(self.repository, Repository::Worktree { .. });
        let signing = self.add_ssh_agent(policy, &found.user, &found.untrusted)?;
        found.signs_inside = signing.is_some();
        let credentials = [signing.unwrap_or_default(), super::git_credential::settings(policy)?].concat();
        self.seeds.extend(found.user.seeds(&found.untrusted, directory.as_deref(), is_partial, &credentials));
        Ok(())
    }

    /// Comes last, since a git directory's guard takes the place of those in it.
    pub(super) fn guard_repositories(
        &mut self,
        policy: &Policy,
        Repositories { user, untrusted, tops, survey, has_broker, signs_inside }: Repositories,
    ) -> Option<GitPlan> {
        tops.first()?;
        let directory = self.repository.directory(&self.host_workdir);
        let client_settings = self.guard_client_settings(policy);
        let mut rules = Rules::default();
        if policy.git != GitMode::Write {
            let spellings = |path: &PathBuf| [paths::normalize(path), paths::resolve_partly(path).0.real];
            // A root's repository is guarded in every sandbox that has it.
            let is_in_root = |path: &PathBuf| {
                tops[1..].iter().any(|top| {
                    path.starts_with(top.join(".git")) || (git::looks_bare(top) && path.starts_with(top))
                })
            };
            let own =
                survey.configs.union(&survey.standard).filter(|it| !is_in_root(it)).chain(&survey.named);
            self.git_paths = own.filter(|_| policy.workspace.is_some()).flat_map(spellings).collect();
        }
        // Without mounts, all of this is only watched.
        if policy.git != GitMode::Write && self.workspace != Workspace::InPlace {
            if policy.git == GitMode::ReadOnly {
                directory.iter().for_each(|directory| self.view.protect(directory));
            }
            // Hooks kept at the top of a work tree can only be watched.
            let is_top =
                |path: &Path| paths::real(path).is_ok_and(|real| tops.iter().any(|it| it.starts_with(&real)));
            survey.named.iter().filter(|path| !is_top(path)).for_each(|path| self.view.protect(path));
            if has_broker {
                rules = self.broker_repositories(policy, &survey);
            }
            survey.repositories.iter().for_each(|directory| self.view.guard(directory, Guard::Pin));
            // With neither a broker nor a copy, git must be able to write its config, and that is watched.
            let configs = survey.configs.iter().filter(|_| self.workspace == Workspace::Copied);
            survey.standard.iter().chain(configs).for_each(|path| self.view.protect(path));
        }
        let mut reach = self.view.reach();
        if self.workspace == Workspace::Copied {
            // A copy brings nothing back there.
            reach.0.extend(survey.repositories.iter().map(|it| (it.clone(), Right::Read)));
        }
        let is_tree = |top: &&PathBuf| **top == self.host_workdir || is_repository(top);
        let scope = Scope {
            trees: tops.iter().filter(is_tree).cloned().collect(),
            brokered: rules.repositories.iter().map(|it| it.directory.clone()).collect(),
            undoes_git: policy.git != GitMode::Write,
            signed_log: directory
                .filter(|_| user.signs_commits() && !signs_inside)
                .map(|it| it.join("logs/HEAD")),
            guards: reach.guards(),
            reach: reach.clone(),
            untrusted: untrusted.clone(),
            tops,
            user,
            client_settings,
            opened: (policy.writable_roots.iter().map(|it| it.real.clone()))
                .filter(|it| !self.host_workdir.starts_with(it))
                .collect(),
        };
        let workspace = (self.workdir.clone(), self.host_workdir.clone());
        let rules = has_broker.then_some(Rules { reach, untrusted, workspace, ..rules });
        self.brokered = rules.as_ref().map(|_| self.view.brokered(&self.host_workdir, &self.workdir));
        Some(GitPlan { scope, rules, survey: survey.into() })
    }

    fn broker_repositories(&mut self, policy: &Policy, survey: &Survey) -> Rules {
        let mut rules = Rules::default();
        rules.closed.extend(survey.named.iter().filter_map(|path| paths::resolve_new(path).ok()));
        // One that holds a whole git directory is a directory of hooks at the top of a work tree.
        rules
            .closed
            .retain(|path| !survey.repositories.iter().any(|it| it.starts_with(path)) || is_entry(path));
        for directory in &survey.repositories {
            if self.view.writable_root(directory).is_none() || !git::looks_bare(directory) {
                continue;
            }
            let worktree = match &self.repository {
                Repository::Worktree { entry, common } if common == directory => Some(entry.clone()),
                _ => None,
            };
            if let Some(entry) = &worktree
                && !policy.roots().any(|root| directory.starts_with(&root.real))
            {
                self.hide_main_work_tree(directory, entry, &survey.named);
            }
            rules.closed.extend(self.view.broker(directory));
            rules.repositories.push(Brokered { directory: directory.clone(), worktree });
        }
        rules
    }

    /// From a linked worktree: the other worktrees' entries, the submodules, and what other tools keep there.
    fn hide_main_work_tree(&mut self, common: &Path, entry: &Path, needed: &BTreeSet<PathBuf>) {
        let is_needed = |path: &Path| needed.iter().any(|it| paths::normalize(it).starts_with(path));
        let others = children(common).filter(|it| !git::is_for_worktrees(it) && !is_needed(it));
        for path in others.chain(children(&common.join("worktrees")).filter(|it| it != entry)) {
            // What a link leads to is not there anyway.
            if !path.is_symlink() {
                self.view.hide(&path);
            }
        }
    }

    /// Returns those that the operator has not opened, whether they exist or not.
    fn guard_client_settings(&mut self, policy: &Policy) -> Vec<PathBuf> {
        let Some(top) = policy.workspace.as_ref().map(|it| &it.real) else { return Vec::new() };
        let mut guarded = Vec::new();
        for file in SETTINGS_FILES.iter().chain(PROGRAM_DIRECTORIES).map(|name| top.join(name)) {
            let is_opened =
                |root: &&paths::Resolved| !top.starts_with(&root.real) && file.starts_with(&root.real);
            match policy.writable_roots.iter().find(is_opened) {
                // A mount of its own could not be replaced, which is how editors save.
                Some(root) if root.real == file && policy.mode == SandboxMode::WorkspaceWrite => {
                    self.view.unmount(&file)
                }
                Some(_) => {}
                None => {
                    let is_programs = |it: &&str| file.ends_with(it) && file.is_dir();
                    let exists = file.is_file() || PROGRAM_DIRECTORIES.iter().any(is_programs);
                    if exists && self.workspace != Workspace::InPlace {
                        self.view.protect(&file);
                    }
                    guarded.push(file);
                }
            }
        }
        guarded
    }
}

fn is_entry(path: &Path) -> bool {
    path.parent().is_some_and(|it| it.ends_with("worktrees"))
}
