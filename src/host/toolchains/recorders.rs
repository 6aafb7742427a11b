//! Which tools keep requests in their caches, where, and what shows that one has run.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Finder;
use super::logins::has_login;
use super::pattern::{expand_all, matches};
use super::pip;
use super::records::Records;
use crate::host::children;

const UV_BUCKETS: &[&str] = &["simple-v*", "flat-index-v*", "wheels-v*", "sdists-v*", "built-wheels-v*"];
/// uv renames each file into place, and an index's pages and each download come by one of these.
const UV_WITNESSES: &[&str] =
    &["*", "simple-v*/index", "simple-v*/index/*", "flat-index-v*/*", "wheels-v*/url"];

impl Finder<'_> {
    pub(super) fn records(&self, kind: &str, real: &Path) -> Vec<Records> {
        let is_head = |name: &str| !name.ends_with(".body") && !name.ends_with(".lock");
        let (tops, is_record): (&[&str], fn(&str) -> bool) = match kind {
            "npm" => (&["_cacache/index-v5"], |_| true),
            "maven" => (&[""], |name| name.ends_with(".lastUpdated") || name == "resolver-status.properties"),
            "pip" => (&["http", "http-v2"], is_head),
            "poetry" => (&["repositories"], is_head),
            "pdm" => (&["http"], is_head),
            "uv" => {
                (&[""], |name| [".rkyv", ".msgpack", ".http", ".rev"].iter().any(|it| name.ends_with(it)))
            }
            _ => return Vec::new(),
        };
        let is_searched: fn(&Path) -> bool = if kind == "uv" { has_uvs_requests } else { |_| true };
        let tops = expand_all(real, tops).into_iter().filter(|it| it.is_dir());
        tops.map(|top| Records { top, is_searched, is_record, witnesses: self.witnesses(kind, real) })
            .collect()
    }

    /// See [`Records::witnesses`]. A login in the user's own settings is worth a look at each start.
    fn witnesses(&self, kind: &str, real: &Path) -> Option<Vec<PathBuf>> {
        // CacheControl, which pip and Poetry use, passes each response that it stores through a temporary file.
        let temporary = || [env::temp_dir(), "/tmp".into()];
        match kind {
            // Each response that npm stores, and each entry that it looks up, passes through this directory.
            "npm" => Some(real.join("_cacache/tmp")).filter(|it| it.is_dir()).map(|it| vec![it]),
            "uv" => Some(expand_all(real, UV_WITNESSES)),
            "maven" => {
                let settings = self.home.join(".m2/settings.xml");
                let options = ["MAVEN_ARGS", "MAVEN_OPTS"].into_iter().filter_map(|name| env::var(name).ok());
                let logs_in = options.chain(self.read_text(&settings)).any(has_login);
                jvm_witness().filter(|_| !logs_in).map(|jvms| vec![settings, jvms])
            }
            "pip" => {
                let files = [".pip/pip.conf", ".config/pip/pip.conf", ".netrc"].map(|it| self.home.join(it));
                (!pip::logs_in(self.untrusted)).then(|| files.into_iter().chain(temporary()).collect())
            }
            _ => Some(temporary().into()),
        }
    }
}

/// Each JVM keeps a file in one directory for as long as it runs, so that changes with each. `None` while one runs.
fn jvm_witness() -> Option<PathBuf> {
    let user = ["USER", "LOGNAME"].into_iter().find_map(|name| env::var(name).ok())?;
    let directory = PathBuf::from(format!("/tmp/hsperfdata_{user}"));
    let Ok(metadata) = directory.symlink_metadata() else { return Some("/tmp".into()) };
    let is_ours = metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw();
    (is_ours && children(&directory).next().is_none()).then_some(directory)
}

/// Not what is from PyPI, which takes no login, nor a package's unpacked source.
fn has_uvs_requests(directory: &Path) -> bool {
    let mut names = directory.iter();
    names.next().is_some_and(|bucket| UV_BUCKETS.iter().any(|it| matches(it, bucket.as_encoded_bytes())))
        && names.next().is_none_or(|source| source != "pypi")
        && names.nth(2).is_none_or(|fifth| fifth != "src")
        && names.next().is_none()
}
