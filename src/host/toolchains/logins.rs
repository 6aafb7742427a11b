//! Finds the credentials that sit in files which are otherwise harmless: in URLs, and in git clones.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::host::{children, read_bounded};

const MAX_FILE_BYTES: u64 = 8 << 20;
/// Git's settings whose values are secrets, or commands that print them.
const SECRET_KEYS: &[&str] = &["extraheader", "helper", "password", "token", "askpass"];

/// Why an installer may have been refused.
pub(super) const WITHHELD_FROM_IMAGE: &str = "your logins were not used, since a sandbox has had a hand in this \
    image and so in its installer; install on an image that no sandbox can change";

/// Where each `user:password@` or `token@` is. An ssh URL's user alone is no secret.
fn logins(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    memchr::memmem::find_iter(text, "://").filter_map(|at| {
        let (start, rest) = (at + 3, &text[at + 3..]);
        let is_end = |byte: &u8| !byte.is_ascii_graphic() || b"/\"<>".contains(byte);
        let authority = rest.split(is_end).next()?;
        let login = &authority[..=authority.iter().rposition(|byte| *byte == b'@')?];
        let is_user_alone = text[..at].ends_with(b"ssh") && !login.contains(&b':');
        (!is_user_alone).then_some(start..start + login.len())
    })
}

pub(super) fn has_login(text: impl AsRef<[u8]>) -> bool {
    logins(text.as_ref()).next().is_some()
}

pub(super) fn without_logins(text: &str) -> String {
    let (mut kept, mut from) = (String::new(), 0);
    for login in logins(text.as_bytes()) {
        kept += text.get(from..login.start).unwrap_or_default();
        from = login.end;
    }
    kept + text.get(from..).unwrap_or_default()
}

/// The file with its logins overwritten, if it has any. Its length stays, so a database still opens. One that
/// cannot be examined counts as full of them.
pub(super) fn blanked(file: &Path) -> Option<Vec<u8>> {
    let Some(mut text) = read_bounded(file, MAX_FILE_BYTES) else { return file.is_file().then(Vec::new) };
    let found: Vec<_> = logins(&text).collect();
    found.iter().for_each(|login| text[login.start..login.end - 1].fill(b'x'));
    (!found.is_empty()).then_some(text)
}

/// The files of a git directory and of its submodules that hold credentials, each with its contents without them.
pub(super) fn in_clone(directory: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let file = directory.join("config");
    let Some(config) = read_bounded(&file, MAX_FILE_BYTES) else { return Vec::new() };
    let config = String::from_utf8_lossy(&config);
    let is_secret = |line: &str| {
        let key = line.split_once('=').map(|(key, _)| key.trim().to_lowercase());
        key.is_some_and(|key| SECRET_KEYS.iter().any(|it| key.ends_with(it)))
    };
    let clean: String =
        config.split_inclusive('\n').filter(|it| !is_secret(it)).map(without_logins).collect();
    let mut found = Vec::from_iter((clean != config).then(|| (file, clean.into_bytes())));
    let fetched = directory.join("FETCH_HEAD");
    found.extend(blanked(&fetched).map(|contents| (fetched, contents)));
    if config.contains("[submodule") {
        // A submodule's name may have slashes in it.
        let mut pending = vec![directory.join("modules")];
        while let Some(next) = pending.pop() {
            match next.join("config").is_file() {
                true => found.extend(in_clone(&next)),
                false => pending.extend(children(&next).filter(|it| !it.is_symlink())),
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_logins_go() {
        for (text, clean) in [
            ("url = https://me:p@ss@host/a@b", "url = https://host/a@b"),
            ("https://token@a,https://b:c@d/", "https://a,https://d/"),
            ("ssh://me:secret@host/r", "ssh://host/r"),
        ] {
            assert_eq!(without_logins(text), clean);
        }
        for text in ["git+ssh://git@host/r", "https://host/@scope/name", "me@example.test", "://"] {
            assert!(!has_login(text), "{text}");
        }
    }
}
