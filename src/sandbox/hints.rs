//! Explains failures that the sandbox caused.
//!
//! The kernel tells a program "Read-only file system", and nobody why. So the end of a command's
//! output is searched for such words, and the result names the rule and the flag that lifts it.

use std::path::Path;

use super::Sandbox;
use crate::audit::WarningKind;
use crate::host::clients::SETTINGS_FILES;
use crate::host::git::{Repository, WorkTree};
use crate::policy::paths::normalize;
use crate::policy::units::show_size;
use crate::policy::{GitMode, SandboxMode};

/// How much of the end of the output is searched.
pub(crate) const TAIL_BYTES: usize = 4096;

const READ_ONLY: &str = "Read-only file system";
const BUSY: &str = "Device or resource busy";
const NO_MORE: &str = "Resource temporarily unavailable";
const LOOKUP_FAILURES: &[&str] =
    &["Could not resolve", "in name resolution", "Temporary failure resolving", "EAI_AGAIN", "bad address"];
const MISSING_OBJECTS: &[&str] = &["alternate object", "info/alternates", "bad object"];
const CONFIG_FAILURES: &[&str] =
    &["could not write config file", "could not lock config file", "update of config-file failed"];

impl Sandbox {
    pub(crate) fn hints(&self, output: &[u8]) -> Vec<String> {
        let output = String::from_utf8_lossy(output);
        let mut hints = Vec::new();
        if output.contains("not a git repository") {
            hints.extend(self.missing_repository());
        }
        if MISSING_OBJECTS.iter().any(|words| output.contains(words)) {
            hints.extend(self.missing_objects());
        }
        // Where the gateway gets the queries, it names the host itself.
        let unheard = if self.capabilities().shows_host && !self.capabilities().in_place {
            &[]
        } else {
            LOOKUP_FAILURES
        };
        if !self.policy().network.is_on()
            && ["Network is unreachable", "ENETUNREACH"]
                .iter()
                .chain(unheard)
                .any(|words| output.contains(words))
        {
            hints.push(match self.capabilities().in_place {
                false => {
                    "the sandbox has no network; start Tideyard with --allow-host HOST to allow a host".into()
                }
                true => "at this level of --isolation the sandbox has no network, not even a loopback".into(),
            });
        }
        if output.contains(NO_MORE)
            && ["fork", "thread", "BlockingIOError"].iter().any(|word| output.contains(word))
        {
            self.notices().add(WarningKind::Limit, &self.process_limit_words());
        }
        if let Some(bytes) =
            self.policy().limits.memory.filter(|_| output.contains("No space left on device"))
        {
            hints.push(format!(
                "files in /tmp and /dev/shm are memory, and may take a half and a quarter of --memory {}; the \
                 workspace and the home are on disk",
                show_size(bytes)
            ));
        }
        let refusals = || output.lines().filter(|line| line.contains(READ_ONLY) || line.contains(BUSY));
        let names_protected = |line: &str| {
            let mut names = self
                .protected_paths()
                .filter_map(|path| Some(path.strip_prefix(self.workspace()).ok()?.to_str()?.to_owned()));
            line.contains(".git") || names.any(|name| line.contains(&name))
        };
        // The broker says itself what it has refused, and why.
        let has_broker =
            self.git_guard().is_some_and(|it| it.has_broker()) && self.policy().git == GitMode::Protect;
        if let Some(line) =
            refusals().find(|line| names_protected(line) || client_settings_in(line).is_some())
        {
            hints.extend((!(has_broker && line.contains(".git/"))).then(|| self.protection(line)));
        } else if !has_broker && CONFIG_FAILURES.iter().any(|words| output.contains(words)) {
            hints.push(self.protection(""));
        } else if output.contains(READ_ONLY) {
            hints.push(self.write_limit());
        }
        if self.capabilities().in_place && output.contains("Permission denied") {
            hints.push(self.write_limit());
        }
        hints
    }

    /// For a failed command whose output went straight to the caller, so that only its words are known.
    pub(crate) fn hints_without_output(&self, command: &str) -> Vec<String> {
        let mentions =
            |word: &str| command.split(|it: char| it.is_whitespace() || it == '/').any(|it| it == word);
        let guarded = || (self.policy().git == GitMode::ReadOnly).then(|| self.protection(""));
        let missing = || self.missing_repository().or_else(|| self.missing_objects());
        mentions("git").then(|| missing().or_else(guarded)).flatten().into_iter().collect()
    }

    pub(super) fn process_limit_words(&self) -> String {
        format!(
            "the sandbox reached its limit of {} processes and threads (--max-processes); a command that holds \
             most of them is killed when another needs room",
            self.policy().limits.processes
        )
    }

    pub(super) fn memory_limit_words(&self) -> String {
        let limit = self.policy().limits.memory.map(show_size).unwrap_or_default();
        format!(
            "the sandbox went over its memory limit of {limit} (--memory), so what held the most was killed"
        )
    }

    /// Why `path` could not be changed.
    pub(super) fn write_refusal(&self, path: &Path) -> String {
        let path = normalize(path);
        if path == self.workspace() {
            "the workspace itself cannot be removed; remove what is in it".into()
        } else if self.protected_paths().any(|it| path.starts_with(&it) || it.starts_with(&path)) {
            self.protection(&path.to_string_lossy())
        } else {
            self.write_limit()
        }
    }

    fn missing_repository(&self) -> Option<String> {
        match &self.0.layout.repository {
_ if self.0.mirror.is_some() => Some("the workspace is a copy without .git, so use git on the host, where the changes arrive".into()),
            Repository::Above { root } => Some(format!(
                "the workspace is a subfolder of the git repository {0}, which the sandbox cannot see; to use \
                 git, start Tideyard with --workspace {0}",
                root.display()
            )),
            Repository::Unverified => Some(
                "the workspace's .git points at a repository that does not point back, so that was not granted; \
                 run `git worktree repair` on the host, or grant it with --writable-root"
                    .into(),
            ),
            _ => None,
        }
    }

    /// They are not granted unasked, since a sandbox can write the file that names them.
    fn missing_objects(&self) -> Option<String> {
        let borrowed = WorkTree::at(&self.policy().workspace.as_ref()?.real).borrowed_objects();
        let unseen = borrowed.iter().filter(|objects| !self.shows(objects));
        let flags: Vec<_> = unseen.map(|objects| format!("--readable-root {}", objects.display())).collect();
        (!flags.is_empty()).then(|| {
            format!(
                "the git repository borrows objects from another, which the sandbox cannot see; start Tideyard with {}",
                flags.join(" ")
            )
        })
    }

    /// `refusal` is the text that names the path.
    fn protection(&self, refusal: &str) -> String {
        if let Some(file) =
            client_settings_in(refusal).filter(|_| self.policy().mode != SandboxMode::ReadOnly)
        {
            return format!(
                "{file} is read-only, since an editor or an agent on the host starts the programs that it names; \
                 change it on the host, or start Tideyard with --writable-root {file}"
            );
        }
        match (self.policy().mode, self.policy().git) {
            (SandboxMode::ReadOnly, _) => self.write_limit(),
            (_, GitMode::ReadOnly) => {
                "the git repository is read-only; --git protect allows commits, and --git write everything".into()
            }
            (_, GitMode::Protect) => "a protected path was hit: git's hooks, the settings that make it run a program, and \
                                      Tideyard's own files are read-only, because the host runs what they say. Everyday \
                                      git works; make this change on the host, or start Tideyard with --git write"
                .into(),
            (_, GitMode::Write) => "a protected path was hit: Tideyard's own files cannot be changed from inside".into(),
        }
    }

    pub(super) fn write_limit(&self) -> String {
        match self.policy().mode {
            SandboxMode::ReadOnly if self.capabilities().in_place => {
                "the workspace is read-only, and all but the grants, the home and $TMPDIR is closed; \
                 --sandbox-mode workspace-write, --readable-root or --writable-root would allow more"
                    .into()
            }
            _ if self.capabilities().in_place => {
                "at this level of --isolation, all but the grants, the home and $TMPDIR is closed, /tmp and /dev/shm too; \
                 --readable-root and --writable-root open another path"
                    .into()
            }
            SandboxMode::ReadOnly => {
                "the workspace is read-only, and only /tmp, the home and the writable roots are \
                                      not; --sandbox-mode workspace-write or --writable-root would allow more"
                    .into()
            }
            SandboxMode::WorkspaceWrite => format!(
                "only the workspace ({}), /tmp, the home and the writable roots can be written; --writable-root \
                 grants another path",
                self.workspace().display()
            ),
        }
    }
}

fn client_settings_in(text: &str) -> Option<&'static str> {
    SETTINGS_FILES.iter().copied().filter(|name| text.contains(name)).max_by_key(|name| name.len())
}
