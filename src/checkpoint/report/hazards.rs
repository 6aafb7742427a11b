//! Knows the files that the host's programs run or obey without being asked to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::checkpoint::{Access, Change, Node};
use crate::host::git::{Survey, UserConfig, WorkTree};
use crate::policy::paths::{self, Untrusted};

/// Wherever they are in the workspace, with all that is below them.
const NAMES: &[&[&str]] = &[
    // Git's hooks, and what installs them.
    &[".githooks", ".husky", ".pre-commit-config.yaml", ".pre-commit-config.yml", ".lefthook", ".gitmodules"],
    &["lefthook.yml", "lefthook.yaml", ".lefthook.yml", "lefthook-local.yml", ".overcommit.yml"],
    // What a shell loads on entering a directory.
    &[".envrc", ".autoenv", ".autoenv.zsh", ".mise.toml", "mise.toml", "mise.local.toml", ".mise", ".rvmrc"],
    // Editors.
    &[".vscode", ".idea", ".zed", ".run", ".helix", ".devcontainer", ".devcontainer.json", ".dir-locals.el"],
    &[".exrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".vimrc", ".lvimrc", ".gdbinit", ".lldbinit"],
    // Agents, and the MCP servers that they start.
    &[".mcp.json", "mcp.json", ".claude", ".codex", ".cursor", ".gemini", ".continue", ".windsurf", ".roo"],
    &[".kiro", ".amazonq", ".opencode", "opencode.json", "opencode.jsonc", ".aider.conf.yml", ".clinerules"],
];
/// Below a `.git`.
const GIT_FILES: &[&str] = &["config", "config.worktree", "commondir", "git-rebase-todo"];

/// What the workspace's own git settings add to the usual names, such as a `core.hooksPath`.
#[derive(Default)]
pub(crate) struct Hazards(BTreeSet<PathBuf>);

impl Hazards {
    pub fn of(access: &Access) -> Self {
        let (root, untrusted) = (&access.root, Untrusted(vec![access.root.clone()]));
        if access.is_scratch {
            return Self::default();
        }
        let loaded = Survey::of([root.as_path()], &UserConfig::read(&WorkTree::at(root)), &untrusted);
        let spellings =
            loaded.paths().flat_map(|it| [Some(paths::normalize(it)), it.canonicalize().ok()]).flatten();
        let inside = spellings.filter_map(|path| Some(path.strip_prefix(root).ok()?.to_owned()));
        Self(inside.filter(|path| path.parent().is_some()).collect())
    }

    /// Whether the host may run what is at a path, or below it.
    pub fn include(&self, path: &Path) -> bool {
        // Some file systems take any case.
        let lower = path.to_string_lossy().to_ascii_lowercase();
        let names: Vec<&str> = lower.split('/').collect();
        let in_git = names.iter().position(|name| *name == ".git").map(|at| &names[at + 1..]);
        let by_name = match in_git {
            Some([]) => true,
            Some(["refs" | "logs", ..]) => false,
            Some(inner) => inner.contains(&"hooks") || inner.last().is_some_and(|it| GIT_FILES.contains(it)),
            None => {
                names.iter().any(|name| NAMES.iter().any(|group| group.contains(name)))
                    || lower.ends_with(".code-workspace")
                    || matches!(names[..], [.., ".cargo", "config" | "config.toml"])
            }
        };
        // A `.git` that is loaded as a pointer says nothing of what lies below its name.
        (by_name || path.ancestors().any(|it| self.0.contains(it) && !it.ends_with(".git")))
            && !(in_git.is_some() && lower.ends_with(".sample"))
    }

    /// A directory runs nothing, though a link in its place can.
    pub(super) fn cover(&self, change: &Change) -> bool {
        !change.then.iter().chain(&change.now).all(Node::is_directory) && self.include(&change.path)
    }
}
