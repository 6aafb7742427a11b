//! What may be asked of the installer.

use std::path::PathBuf;

use crate::error::{Error, ErrorCode, Result};
use crate::policy::Policy;
use crate::policy::paths::expand_home;

const MAX_REQUESTED: usize = 200;
const MAX_CHARACTERS: usize = 256;
/// pip takes a name that ends like this for a file.
const FILE_ENDINGS: &str = ".whl .zip .tar .gz .tgz .bz2 .tbz .xz .txz .tlz .lz .lzma";

/// A package's name as indexes compare it.
pub(super) fn normalised(name: &str) -> String {
    let parts: Vec<_> = name.split(['-', '_', '.']).filter(|part| !part.is_empty()).collect();
    parts.join("-").to_lowercase()
}

fn split_name(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_at(
        text.find(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it)).unwrap_or(text.len()),
    )
}

pub(crate) fn name_of(requirement: &str) -> String {
    normalised(split_name(requirement).0)
}

/// Whether it is a name with at most extras, versions and markers, and so can only come from the index.
pub(super) fn is_by_name(requirement: &str) -> bool {
    let (name, rest) = split_name(requirement);
    let (versions, markers) = rest.split_once(';').unwrap_or((rest, ""));
    let is_file = |text: &str| FILE_ENDINGS.split(' ').any(|it| text.trim_end().to_lowercase().ends_with(it));
    let only =
        |text: &str, signs: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it));
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && versions.trim_start().chars().next().is_none_or(|first| "[(<>=!~".contains(first))
        && only(versions, " []()<>=!~,.*+_-")
        && only(markers, " ()<>=!~._-'\"")
        && !(is_file(name) || is_file(versions) || versions.contains(" -") || markers.contains(" -"))
}

impl Policy {
    /// Whether a caller may have these installed.
    pub(crate) fn check_packages(&self, requirements: &[String]) -> Result<()> {
        if !requirements.is_empty() && !self.allow_install {
            return Err(ErrorCode::PermissionDenied
                .because("the operator has not allowed callers to install packages")
                .advise("they can do so with --allow-install, or name the packages with --package"));
        }
        check_requested(requirements)
    }
}

/// Checks what a caller asks for.
pub(crate) fn check_requested(requirements: &[String]) -> Result<()> {
    if requirements.len() > MAX_REQUESTED {
        return Err(ErrorCode::TooLarge.because(format!("at most {MAX_REQUESTED} packages can be asked for")));
    }
    match requirements.iter().find(|it| it.len() > MAX_CHARACTERS || !is_by_name(it)) {
        Some(bad) => Err(Error::invalid(format!("{bad:.100?} is not one package's name and version"))
            .advise("write it like \"rich\" or \"rich==13.7.1\"; URLs, paths and options are refused")),
        None => Ok(()),
    }
}

pub(crate) enum Requirement {
    /// By name, or the URL of a wheel.
    Remote(String),
    /// A wheel on the host.
    File(PathBuf),
}

impl Requirement {
    /// The operator may also name a wheel itself.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let is_wheel = text.split(['#', '?', ';']).next().is_some_and(|it| it.trim_end().ends_with(".whl"));
        let is_url = ["http://", "https://"].iter().any(|scheme| text.contains(scheme));
        if is_by_name(text) || (is_wheel && is_url && !text.starts_with('-')) {
            Ok(Self::Remote(text.into()))
        } else if text.ends_with(".whl") && !is_url {
            let path = text.split_once("file://").map_or(text, |(_, path)| path);
            Ok(Self::File(expand_home(path.as_ref())))
        } else {
            let shown = super::without_credentials(text);
            Err(Error::invalid(format!("--package {shown:.200?} is not a requirement or a wheel")).advise(
                "write one like rich==13.7.1, or the path or URL of a .whl file; `pip wheel` makes one from \
                 a repository or a directory",
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_name_packages_and_nothing_else() {
        let check = |text: &str| check_requested(&[text.into()]).is_ok();
        for good in
            ["six", " A.b_c == 1.0 ", "a[x,y]>=1,<2", "a==1.*", "a==1+cpu", "a; python_version < '3.11'"]
        {
            assert!(check(good), "{good}");
        }
        let bad = "|-e .|--pre|./a|/a|a b|a @ http://x/a.whl|a@file:a|git+https://x/a|a.whl|a.tar.gz|a\n--pre|a --pre|\
                   a==1 --hash=x|a; os_name --pre|a.zip[x]|é|${HOME}";
        for bad in bad.split('|') {
            assert!(!check(bad), "{bad}");
        }
    }

    #[test]
    fn names_are_compared_as_indexes_do() {
        assert_eq!(name_of(" Scikit__Learn[x]>=1"), "scikit-learn");
    }
}
