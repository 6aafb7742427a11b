//! The files that go to the engine for a build.

use std::io;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub(super) const FILE_NAME: &str = ".tideyard.Containerfile";
const IGNORE_FILES: [&str; 2] = [".containerignore", ".dockerignore"];
const MAX_BYTES: u64 = 256 << 20;

/// A `.dockerignore`: each pattern starts at the top and covers what lies below its match, and the last
/// one that matches decides. Each comes with whether it is an exception.
struct Exclusions(Vec<(Gitignore, bool)>);

impl Exclusions {
    fn parse(text: &str) -> io::Result<Self> {
        let rule = |line: &str| {
            let (pattern, is_exception) =
                line.strip_prefix('!').map_or((line, false), |rest| (rest.trim(), true));
            let anchored = crate::policy::paths::normalize(&Path::new("/").join(pattern));
            let mut builder = GitignoreBuilder::new("");
            builder.add_line(None, &anchored.to_string_lossy())?.build().map(|rule| (rule, is_exception))
        };
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let rules = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(rule);
        rules.collect::<Result<_, _>>().map(Self).map_err(io::Error::other)
    }

    fn exclude(&self, path: &Path) -> bool {
        let matches = |rule: &Gitignore| rule.matched_path_or_any_parents(path, false).is_ignore();
        self.0.iter().rfind(|(rule, _)| matches(rule)).is_some_and(|(_, is_exception)| !is_exception)
    }
}

/// The same files give the same bytes, whatever their times and owners.
pub(super) fn pack(containerfile: &str, directory: Option<&Path>) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    // The second keeps both out of the image.
    for (name, text) in
        [(FILE_NAME, containerfile), (".dockerignore", &format!("{FILE_NAME}\n.dockerignore\n"))]
    {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    let Some(root) = directory else { return archive.into_inner() };
    let rules = IGNORE_FILES
        .iter()
        .map(|name| root.join(name))
        .find(|file| file.exists())
        .map(std::fs::read_to_string);
    let exclusions = Exclusions::parse(&rules.transpose()?.unwrap_or_default())?;
    let has_exceptions = exclusions.0.iter().any(|(_, is_exception)| *is_exception);
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        let mut entries = std::fs::read_dir(root.join(&directory))?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(std::fs::DirEntry::file_name);
        for entry in entries {
            let (path, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
            if IGNORE_FILES.iter().chain(&[".git"]).any(|name| path == Path::new(name)) {
                continue;
            }
            let is_excluded = exclusions.exclude(&path);
            pending.extend((metadata.is_dir() && (has_exceptions || !is_excluded)).then(|| path.clone()));
            if is_excluded {
                continue;
            }
            if archive.get_ref().len() as u64 + metadata.len() > MAX_BYTES {
                return Err(io::Error::other(format!(
                    "{} holds more than 256 MiB; leave some out with a .containerignore",
                    root.display()
                )));
            }
            archive.append_path_with_name(entry.path(), path)?;
        }
    }
    archive.into_inner()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(rules: &str) -> Vec<&'static str> {
        let exclusions = Exclusions::parse(rules).unwrap();
        let files = ["secret", "build/a", "src/build/b", "src/c.log"];
        files.into_iter().filter(|path| !exclusions.exclude(Path::new(path))).collect()
    }

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        assert_eq!(kept("./secret\nbuild/\n*.log"), ["src/build/b", "src/c.log"]);
        assert_eq!(kept("*\n!src\n**/*.log"), ["src/build/b"]);
    }
}
