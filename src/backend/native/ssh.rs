//! Inside, root's files seem to be nobody's, and ssh refuses to start if its config includes such a file. So the
//! system's config is shown with includes of copies, which belong to the sandbox's user.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::children;
use crate::policy::paths::is_system_path;

/// openSUSE has the second.
const CONFIGS: [&str; 2] = ["/etc/ssh/ssh_config", "/usr/etc/ssh/ssh_config"];
pub(super) const COPIES: &str = "/.tideyard/ssh";
/// A file may include itself.
const MAX_INCLUDED: usize = 128;

#[derive(Default)]
pub(super) struct SshConfig {
    pub path: &'static str,
    pub text: String,
    /// By their paths inside.
    pub copies: Vec<(PathBuf, String)>,
    included: usize,
}

impl SshConfig {
    /// `None` if the host's includes no file, and so will do as it is.
    pub fn read() -> Option<Self> {
        let (path, text) =
            CONFIGS.into_iter().find_map(|path| Some((path, fs::read_to_string(path).ok()?)))?;
        let mut config = Self { path, ..Self::default() };
        config.text = config.rewrite(&text);
        (config.included > 0 && public(Path::new(path)).is_some()).then_some(config)
    }

    fn rewrite(&mut self, text: &str) -> String {
        let mut rewritten = String::new();
        for line in text.lines() {
            match line.trim_start().split_once([' ', '\t', '=']) {
                Some((keyword, patterns)) if keyword.eq_ignore_ascii_case("include") => {
                    let patterns = patterns.trim_start_matches([' ', '\t', '=']).split_whitespace();
                    for pattern in patterns.take_while(|it| !it.starts_with('#')) {
                        rewritten.extend(self.include(pattern).iter().map(|it| format!("Include {it}\n")));
                    }
                }
                _ => rewritten.extend([line, "\n"]),
            }
        }
        rewritten
    }

    /// What to include in place of a pattern. A file that the sandbox could not read is left out.
    fn include(&mut self, pattern: &str) -> Vec<String> {
        let Some(files) = matches(pattern.trim_matches('"')) else { return vec![pattern.into()] };
        let mut copies = Vec::new();
        for file in files {
            self.included += 1;
            let copy = format!("{COPIES}/{}", self.included);
            let real = public(&file).filter(|_| self.included <= MAX_INCLUDED);
            if let Some(bytes) = real.and_then(|real| fs::read(real).ok()) {
                let text = self.rewrite(&String::from_utf8_lossy(&bytes));
                self.copies.push((copy.clone().into(), text));
                copies.push(copy);
            }
        }
        copies
    }
}

/// In ssh's order. `None` for what only ssh can expand.
fn matches(pattern: &str) -> Option<Vec<PathBuf>> {
    let path = Path::new("/etc/ssh").join(pattern);
    let (directory, name) = (path.parent()?, path.file_name()?.to_str()?);
    if pattern.contains(['?', '[', '%', '$', '~'])
        || pattern.matches('*').count() > usize::from(name.contains('*'))
    {
        return None;
    }
    let Some((start, end)) = name.split_once('*') else {
        return Some(Vec::from_iter(path.exists().then(|| path.clone())));
    };
    let fits =
        |name: &str| !name.starts_with('.') && name.strip_prefix(start).is_some_and(|it| it.ends_with(end));
    let mut files: Vec<_> = children(directory)
        .filter(|it| it.file_name().and_then(|name| name.to_str()).is_some_and(fits))
        .collect();
    files.sort();
    Some(files)
}

/// The real path of a file in the system's directories that any user may read.
fn public(path: &Path) -> Option<PathBuf> {
    let real = path.canonicalize().ok().filter(|it| is_system_path(it) && it.is_file())?;
    let allows = |path: &Path, bits| path.metadata().is_ok_and(|it| it.mode() & bits != 0);
    (allows(&real, 0o4) && real.ancestors().skip(1).all(|it| allows(it, 0o1))).then_some(real)
}
