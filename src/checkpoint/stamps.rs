//! Remembers each file's hash by its metadata, so that a scan reads only what has changed.
//!
//! It is a cache: one that is lost or damaged costs time, and nothing else.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use blake3::Hash;
use rustix::fs::Stat;

use super::tree::{Reader, put_name};

/// File times may tick this coarsely, so a younger stamp could stay the same through another change.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// The same on file systems that keep no fractions of a second.
const WHOLE_TICK: Duration = Duration::from_millis(2020);
const SECOND: u64 = 1_000_000_000;

/// Times are nanoseconds. No program can set `changed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    inode: u64,
    pub(super) size: u64,
    modified: u64,
    changed: u64,
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

impl Stamp {
    #[cfg(any(test, fuzzing))]
    pub(super) const SAMPLE: Self = Self { inode: 1, size: 2, modified: 3, changed: 5 * SECOND };

    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    pub(super) fn of(status: &Stat) -> Self {
        let time = |seconds: u64, fraction: u64| seconds.wrapping_mul(SECOND).wrapping_add(fraction);
        Self {
            inode: status.st_ino,
            size: status.st_size as u64,
            modified: time(status.st_mtime as u64, status.st_mtime_nsec as u64),
            changed: time(status.st_ctime as u64, status.st_ctime_nsec as u64),
        }
    }

    /// In which it was last written.
    pub(super) fn second(&self) -> u64 {
        self.modified / SECOND
    }

    pub(super) fn age(&self, now: u64) -> Duration {
        Duration::from_nanos(now.saturating_sub(self.changed))
    }

    /// Whether any change after `now` is sure to give another stamp.
    pub(super) fn is_settled(&self, now: u64) -> bool {
        self.age(now) > if self.changed.is_multiple_of(SECOND) { WHOLE_TICK } else { CLOCK_TICK }
    }

    pub(super) fn is_after(&self, time: u64) -> bool {
        self.changed.saturating_add(if self.changed.is_multiple_of(SECOND) { SECOND } else { 0 }) > time
    }

    /// Whether it is the same file, and has not been written. Its mode or its links may have changed.
    pub(super) fn has_contents_of(&self, earlier: &Self) -> bool {
        *self == Self { changed: self.changed, ..*earlier }
    }

    fn to_bytes(self) -> [[u8; 8]; 4] {
        [self.inode, self.size, self.modified, self.changed].map(u64::to_le_bytes)
    }
}

/// The cache's file is a checksum, and then for each directory its path, a length, and its files by name.
pub(super) struct Cache<'a>(HashMap<&'a OsStr, &'a [u8]>);

/// What is left to look at of one directory's files.
pub(super) struct Known<'a>(pub &'a [u8]);

impl<'a> Cache<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let mut input = Reader(bytes);
        let is_sound = input.hash().is_some_and(|checksum| checksum == blake3::hash(input.0));
        let directories = std::iter::from_fn(|| {
            let (path, length) = (input.name()?, input.number()?);
            Some((path, input.0.split_off(..usize::try_from(length).ok()?)?))
        });
        Self(directories.take_while(|_| is_sound).collect())
    }

    pub fn directory(&self, path: &Path) -> Known<'a> {
        Known(self.0.get(path.as_os_str()).copied().unwrap_or_default())
    }

    /// From each directory's path, and what [`remember`] has made of its files.
    pub fn encode<'b>(directories: impl Iterator<Item = (&'b Path, &'b [u8])>) -> Vec<u8> {
        let mut out = vec![0; blake3::OUT_LEN];
        for (path, files) in directories.filter(|(_, files)| !files.is_empty()) {
            put_name(path.as_os_str(), &mut out);
            out.extend_from_slice(&(files.len() as u64).to_le_bytes());
            out.extend_from_slice(files);
        }
        let (checksum, rest) = out.split_at_mut(blake3::OUT_LEN);
        checksum.copy_from_slice(blake3::hash(rest).as_bytes());
        out
    }
}

impl Known<'_> {
    /// Names must be asked for in their order.
    pub fn content(&mut self, name: &OsStr, stamp: Stamp) -> Option<Hash> {
        loop {
            let mut input = Reader(self.0);
            let known = input.name().filter(|known| *known <= name)?;
            let (old, content) = (input.array::<32>()?, input.hash()?);
            self.0 = input.0;
            if known == name {
                return (old == stamp.to_bytes().as_flattened()).then_some(content);
            }
        }
    }
}

pub(super) fn remember(name: &OsStr, stamp: Stamp, content: &Hash, files: &mut Vec<u8>) {
    put_name(name, files);
    files.extend_from_slice(stamp.to_bytes().as_flattened());
    files.extend_from_slice(content.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAMP: Stamp = Stamp::SAMPLE;

    #[test]
    fn a_stamp_is_not_trusted_until_its_file_systems_clock_has_moved_on() {
        let fine = Stamp { changed: STAMP.changed + 1, ..STAMP };
        let settled = |after| [fine, STAMP].map(|it| it.is_settled(STAMP.changed + after));
        assert_eq!([SECOND / 100, SECOND, 3 * SECOND].map(settled), [[false; 2], [true, false], [true; 2]]);
    }

    #[test]
    fn only_a_sound_cache_with_the_very_stamp_vouches_for_a_file() {
        let (mut files, content) = (Vec::new(), blake3::hash(b"x"));
        ["a", "c"].iter().for_each(|name| remember(name.as_ref(), STAMP, &content, &mut files));
        let mut bytes = Cache::encode([(Path::new("d"), &files[..])].into_iter());
        let ask = |bytes: &[u8], stamp| {
            let mut known = Cache::parse(bytes).directory(Path::new("d"));
            ["b", "c"].map(|name| known.content(name.as_ref(), stamp))
        };
        assert_eq!(ask(&bytes, STAMP), [None, Some(content)]);
        assert_eq!(ask(&bytes, Stamp { changed: 6, ..STAMP }), [None, None]);
        *bytes.last_mut().unwrap() ^= 1;
        assert_eq!(ask(&bytes, STAMP), [None, None]);
    }
}
