//! Finds the files in a cache that record a request together with its credentials.
//!
//! Each version of a file is read once. A launch looks at the cache only if its tool may have run since the last
//! look, and lists it only if something in it has changed.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::AtFlags;
use serde::{Deserialize, Serialize};

use super::logins::has_login;
use crate::host::read_bounded;
use crate::host::store::make_private;

const MAX_FILE_BYTES: u64 = 64 << 20;
/// A change this recent may be under way, or be followed by another with the same timestamp.
const SETTLE_SECONDS: i64 = 5;
/// For a tool that has run where no witness sees it, as in a container.
const RESCAN_SECONDS: i64 = 3600;

/// A file's inode and change time.
type Version = (u64, i64, i64);
/// The directories that were listed and the records that were clean, from the top. One that had not settled has no
/// version.
type Seen = Vec<(PathBuf, Option<Version>)>;

#[derive(Debug)]
pub(crate) struct Records {
    pub top: PathBuf,
    /// Takes a directory's path from the top.
    pub(super) is_searched: fn(&Path) -> bool,
    pub(super) is_record: fn(&str) -> bool,
    /// While none of these changes, no credential is added. `None` if one may be added at any time.
    pub(super) witnesses: Option<Vec<PathBuf>>,
}

#[derive(Default, Deserialize, Serialize)]
struct Scan {
    time: i64,
    witnessed: Option<Vec<Option<Version>>>,
    found: BTreeSet<PathBuf>,
}

/// One file, so that launches at the same time cannot mix one's finds with another's versions.
#[derive(Default, PartialEq, Deserialize, Serialize)]
struct Walk {
    seen: Seen,
    found: BTreeSet<PathBuf>,
}

impl Records {
    /// The files that hold credentials, and whether any is a new find. `memory` is a directory of ours.
    pub fn with_credentials(&self, memory: &Path, is_dry: bool) -> (BTreeSet<PathBuf>, bool) {
        let name = blake3::hash(self.top.as_os_str().as_encoded_bytes()).to_hex();
        let [summary, details] = ["scan", "clean"].map(|it| memory.join(format!("{name:.32}.{it}")));
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs() as i64);
        let witnessed = self.witnessed(now);
        let last: Scan = load(&summary);
        if witnessed.is_some()
            && witnessed == last.witnessed
            && (0..RESCAN_SECONDS).contains(&(now - last.time))
        {
            return (last.found, false);
        }
        let mut walk: Walk = load(&details);
        if !self.is_unchanged(&walk.seen) {
            let new = self.walk(&walk.seen.iter().filter_map(|it| it.1).collect(), now);
            // Until a change has settled, each launch finds the same.
            if !is_dry && new != walk {
                save(&details, &new);
            }
            walk = new;
        }
        let scan = Scan { time: now, witnessed, found: walk.found };
        if !is_dry && (scan.witnessed.is_some() || last.witnessed.is_some() || scan.found != last.found) {
            save(&summary, &scan);
        }
        let is_news = !scan.found.is_subset(&last.found);
        (scan.found, is_news)
    }

    fn witnessed(&self, now: i64) -> Option<Vec<Option<Version>>> {
        let paths = self.witnesses.as_ref()?.iter().chain([&self.top]);
        let versions = Vec::from_iter(paths.map(|it| it.metadata().ok().as_ref().map(version)));
        versions.iter().flatten().all(|it| is_settled(it, now)).then_some(versions)
    }

    /// A new file changes its directory, so this needs no listing.
    fn is_unchanged(&self, seen: &Seen) -> bool {
        let Ok(top) = File::open(&self.top) else { return false };
        let is_same = |(path, old): &(PathBuf, Option<Version>)| {
            let status = rustix::fs::statat(&top, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH);
            status.is_ok_and(|it| *old == Some((it.st_ino, it.st_ctime, it.st_ctime_nsec as i64)))
        };
        !seen.is_empty() && seen.iter().all(is_same)
    }

    /// A file that cannot be examined is not clean. The `known` versions are.
    fn walk(&self, known: &BTreeSet<Version>, now: i64) -> Walk {
        let (mut walk, mut pending) = (Walk::default(), vec![PathBuf::new()]);
        let settled = |it: Version| is_settled(&it, now).then_some(it);
        while let Some(directory) = pending.pop() {
            let whole = self.top.join(&directory);
            walk.seen
                .push((directory.clone(), whole.metadata().ok().as_ref().map(version).and_then(settled)));
            for entry in fs::read_dir(whole).into_iter().flatten().flatten() {
                let name = entry.file_name();
                if entry.file_type().is_ok_and(|it| it.is_dir()) {
                    pending.extend(Some(directory.join(name)).filter(|it| (self.is_searched)(it)));
                } else if (self.is_record)(&name.to_string_lossy()) {
                    let is_clean = |it: &Version| {
                        known.contains(it)
                            || read_bounded(&entry.path(), MAX_FILE_BYTES)
                                .is_some_and(|it| !has_credential(&it))
                    };
                    match entry.metadata().ok().as_ref().map(version).filter(is_clean) {
                        Some(it) => walk.seen.push((directory.join(name), settled(it))),
                        None => _ = walk.found.insert(entry.path()),
                    }
                }
            }
        }
        walk
    }
}

fn version(metadata: &Metadata) -> Version {
    (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}

fn is_settled(version: &Version, now: i64) -> bool {
    now - version.1 > SETTLE_SECONDS
}

/// A login in a URL, or the value of a request's header, which is kept if the response had `Vary: Authorization`.
fn has_credential(record: &[u8]) -> bool {
    const HEADER: &str = "uthorization";
    let has_value = |at: usize| {
        let rest = &record[at + HEADER.len()..];
        // In MessagePack, the length of the value comes first. In uv's files, nothing does.
        let is_scheme = |it: &[u8]| it.starts_with(b"Basic ") || it.starts_with(b"Bearer ");
        rest.starts_with(b"\":") || (0..=3).filter_map(|skip| rest.get(skip..)).any(is_scheme)
    };
    has_login(record) || memchr::memmem::find_iter(record, HEADER).any(has_value)
}

fn load<T: Default + for<'a> Deserialize<'a>>(file: &Path) -> T {
    fs::read(file).ok().and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default()
}

/// What is not saved is found again.
fn save(file: &Path, value: &impl Serialize) -> Option<()> {
    make_private(file.parent()?).ok()?;
    let draft = file.with_extension(crate::host::random_hex(8).ok()?);
    let saved = fs::write(&draft, serde_json::to_vec(value).ok()?).and_then(|()| fs::rename(&draft, file));
    saved.or_else(|_| fs::remove_file(&draft)).ok()
}
