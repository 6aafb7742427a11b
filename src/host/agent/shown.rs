//! Finds the skills, commands and plugins that a sandbox is shown, and the files among them that hold keys.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::UserFiles;
use crate::host::children;
use crate::policy::agent::Below;
use crate::policy::paths::{self, Resolved};

/// Each takes a mount. A directory with more is shown whole, and so the agent can add nothing to it.
const MAX_ENTRIES: usize = 256;
const TEXT_AND_CODE: &[&str] = &["bash", "cjs", "js", "md", "mjs", "py", "rb", "rules", "sh", "ts", "txt"];
const DATA: &[&str] = &["cfg", "conf", "env", "ini", "json", "key", "pem", "toml", "yaml", "yml"];
/// The directories that hold what others have published.
const INSTALLED: &[&str] = &["extensions", "packages", "cache", "marketplaces"];
/// The files that define MCP servers.
const MANIFESTS: &[&str] = &[".mcp.json", "mcp.json", "gemini-extension.json", "plugin.json"];
const CREDENTIALS: &[&str] =
    &[".env", ".git-credentials", ".netrc", ".npmrc", "credentials.json", "token.json"];

/// A file or directory of the user's.
pub(crate) struct Entry {
    /// Its path in a home.
    pub name: PathBuf,
    pub source: Resolved,
    /// These three are below it, or empty for the file itself.
    pub manifests: Vec<PathBuf>,
    pub credentials: Vec<PathBuf>,
    /// What the user may have written, and put a key in.
    pub texts: Vec<PathBuf>,
    /// The files that links lead to, as a dotfile manager leaves them.
    pub linked: Vec<Resolved>,
}

impl UserFiles<'_> {
    /// The names of what is shown. A directory's entries come one by one, so that links among them lead somewhere.
    pub fn shown_names(&self, pattern: &Below) -> Vec<PathBuf> {
        let with_entries = |name: PathBuf| {
            let place = self.place(&name);
            // The agent's own, such as Codex's `.system`, which it makes anew.
            let is_users =
                |it: &PathBuf| it.file_name().is_some_and(|it| !it.as_encoded_bytes().starts_with(b"."));
            let mut entries = Vec::from_iter(children(&place).filter(is_users));
            entries.sort();
            match place.is_dir() && entries.len() <= MAX_ENTRIES {
                true => entries.iter().filter_map(|it| Some(name.join(it.file_name()?))).collect(),
                false => Vec::from_iter(place.exists().then_some(name)),
            }
        };
        self.matching(pattern).into_iter().flat_map(with_entries).collect()
    }

    /// `None` if a sandbox could have chosen it, or if it is a link to something that is no skill, prompt or script.
    /// A directory of skills may be a stranger's repository, with a link to `~/.ssh`.
    pub fn entry(&self, name: PathBuf) -> Option<Entry> {
        let place = self.place(&name);
        let source = self.untrusted.trusted(&place)?;
        let stays_inside = || {
            place.parent().and_then(|it| paths::real(it).ok()).is_some_and(|it| source.real.starts_with(it))
        };
        let is_fit = || match source.is_directory {
            true => {
                !self.home.starts_with(&source.real) && children(&source.real).any(|it| is_description(&it))
            }
            false => {
                is_text_or_code(&source.real)
                    || source.real.file_name() == name.file_name() && is_json_of_agent(&name)
            }
        };
        (!place.is_symlink() || stays_inside() || is_fit()).then_some(())?;
        let (manifests, credentials, texts, linked) = Default::default();
        let mut entry = Entry { name, source, manifests, credentials, texts, linked };
        self.search(&mut entry);
        Some(entry)
    }

    fn search(&self, entry: &mut Entry) {
        let top = &entry.source.real;
        let is_users = !entry.name.iter().any(|name| INSTALLED.iter().any(|it| name == *it));
        entry.texts.extend((!entry.source.is_directory).then(PathBuf::new));
        let mut pending = Vec::from_iter(entry.source.is_directory.then(PathBuf::new));
        while let Some(directory) = pending.pop() {
            for child in std::fs::read_dir(top.join(&directory)).into_iter().flatten().flatten() {
                let (Ok(kind), name) = (child.file_type(), child.file_name()) else { continue };
                let (below, name) = (directory.join(&name), name.to_string_lossy());
                match &*name {
                    "node_modules" | "site-packages" => {}
                    // A remote's URL may hold a token.
                    ".git" if kind.is_dir() => {
                        let config = below.join("config");
                        let text = crate::host::read_bounded(&top.join(&config), 1 << 20).unwrap_or_default();
                        if has_login(&String::from_utf8_lossy(&text)) && !top.join(&config).is_symlink() {
                            entry.credentials.push(config);
                        }
                    }
                    _ if kind.is_dir() => pending.push(below),
                    _ if kind.is_symlink() => {
                        let target =
                            self.untrusted.trusted(&child.path()).filter(|it| !it.real.starts_with(top));
                        let is_same = |it: &Resolved| {
                            !it.is_directory && it.real.ends_with(&*name) && is_text_or_code(&it.real)
                        };
                        entry.linked.extend(target.filter(is_same));
                    }
                    _ if !kind.is_file() => {}
                    _ if MANIFESTS.contains(&&*name) => entry.manifests.push(below),
                    _ if CREDENTIALS.contains(&&*name) || is_env_file(&name) => entry.credentials.push(below),
                    _ if is_users && is_text(&below) => entry.texts.push(below),
                    _ => {}
                }
            }
        }
    }
}

fn is_env_file(name: &str) -> bool {
    name.strip_prefix(".env.").is_some_and(|rest| !["example", "sample", "template"].contains(&rest))
}

fn has_login(git_config: &str) -> bool {
    git_config
        .lines()
        .any(|line| (line.contains("http") && line.contains('@')) || line.contains("extraheader"))
}

fn is_description(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "md") || MANIFESTS.iter().any(|it| path.ends_with(it))
}

/// One that lies directly in the agent's directory, where only the user makes links.
fn is_json_of_agent(name: &Path) -> bool {
    name.extension().is_some_and(|it| it == "json") && name.iter().count() == 2
}

fn is_text(name: &Path) -> bool {
    name.extension().is_none_or(|extension| TEXT_AND_CODE.iter().chain(DATA).any(|it| extension == *it))
}

pub(super) fn is_text_or_code(path: &Path) -> bool {
    path.extension().is_some_and(|extension| TEXT_AND_CODE.iter().any(|it| extension == *it))
        || path.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0)
}
