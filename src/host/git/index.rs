//! Reads git's index: versions 2 to 4, split or sparse, with either length of hash.
//!
//! A sandbox can write an index. So one that git might read otherwise than we do is refused, and nothing
//! here takes more memory than a stated limit.

mod skip_worktree;

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::host::read_bounded;
pub(crate) use skip_worktree::{IndexFilter, set_skip_worktree};

const MAX_BYTES: u64 = 256 << 20;
const MAX_PATH_BYTES: usize = 4096;
const MAX_GITLINKS: usize = 10_000;
const HEADER_BYTES: usize = 12;
const STAT_BYTES: usize = 40;
const KIND: u32 = 0o170000;
const GITLINK: u32 = 0o160000;
const SPARSE_DIRECTORY: u32 = 0o040000;

/// A repository's index, as its files were when they were read.
#[derive(Default)]
pub(crate) struct Index {
    /// Empty if the repository has no index yet.
    own: Vec<u8>,
    /// The `sharedindex.*` file, which has most entries of a split index.
    shared: Vec<u8>,
    hash_bytes: usize,
}

/// What an index tracks, by paths from the top of the work tree.
#[derive(Default)]
pub(crate) struct Tracked(
    /// Sorted. A gitlink or a sparse directory ends with a slash.
    Vec<Box<[u8]>>,
);

impl Index {
    /// Of the repository whose `HEAD` is in `directory`. `None` if it is there, and cannot be read.
    pub fn read(directory: &Path, hash_bytes: usize) -> Option<Self> {
        let path = directory.join("index");
        if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
            return Some(Self::default());
        }
        Self::parse(read_bounded(&path, MAX_BYTES)?, hash_bytes, |name| {
            read_bounded(&directory.join(name), MAX_BYTES)
        })
    }

    /// `read` gives a file that lies beside the index.
    pub(super) fn parse(
        own: Vec<u8>,
        hash_bytes: usize,
        read: impl FnOnce(&str) -> Option<Vec<u8>>,
    ) -> Option<Self> {
        let shared = match Entries::of(&own, hash_bytes)?.split()? {
            Some(split) => read(&format!("sharedindex.{}", crate::host::hex(split.shared)))?,
            None => Vec::new(),
        };
        Some(Self { own, shared, hash_bytes })
    }

    /// The submodules and other nested repositories. `None` if the index is damaged, or has too many.
    pub fn gitlinks(&self) -> Option<Vec<PathBuf>> {
        let mut found = Vec::new();
        self.for_each(|mode, path| {
            if mode & KIND == GITLINK {
                (found.len() < MAX_GITLINKS).then(|| found.push(OsStr::from_bytes(path).into()))?;
            }
            Some(())
        })?;
        Some(found)
    }

    /// `None` if the index is damaged, or its paths are too many.
    pub fn tracked(&self) -> Option<Tracked> {
        let (mut paths, mut room) = (Vec::new(), MAX_BYTES as usize);
        self.for_each(|mode, path| {
            room = room.checked_sub(path.len())?;
            let is_directory = matches!(mode & KIND, GITLINK | SPARSE_DIRECTORY) && !path.ends_with(b"/");
            paths.push([path, if is_directory { b"/" } else { b"" }].concat().into());
            Some(())
        })?;
        paths.sort_unstable();
        Some(Tracked(paths))
    }

    /// `each` gets a mode and a path, and can end the reading as a failure.
    fn for_each(&self, mut each: impl FnMut(u32, &[u8]) -> Option<()>) -> Option<()> {
        if self.hash_bytes == 0 {
            return Some(());
        }
        let mut own = Entries::of(&self.own, self.hash_bytes)?;
        if let Some(split) = own.clone().split()? {
            let mut shared = Entries::of(&self.shared, self.hash_bytes)?;
            shared.clone().split()?.is_none().then_some(())?;
            let mut bitmaps = split.bitmaps;
            let (deleted, replaced) =
                (bitmap(&mut bitmaps, shared.left)?, bitmap(&mut bitmaps, shared.left)?);
            for (is_deleted, is_replaced) in deleted.into_iter().zip(replaced) {
                let mode = shared.advance()?;
                // The replacements come first in the index itself, and have no names.
                let mode = if is_replaced { own.advance().filter(|_| own.path.is_empty())? } else { mode };
                if !is_deleted {
                    each(mode, &shared.path)?;
                }
            }
        }
        while own.left > 0 {
            each(own.advance()?, &own.path)?;
        }
        Some(())
    }
}

impl Tracked {
    /// A directory counts if an entry lies below it, or if it is a gitlink or a sparse directory. What is in
    /// those last two is not in the index, and so does not count.
    pub fn contains(&self, path: &Path, is_directory: bool) -> bool {
        let key = [path.as_os_str().as_bytes(), if is_directory { b"/" } else { b"" }].concat();
        let next = self.0.get(self.0.partition_point(|it| **it < *key));
        next.is_some_and(|it| if is_directory { it.starts_with(&key) } else { **it == *key })
    }
}

/// A position among the entries of one file.
#[derive(Clone)]
struct Entries<'a> {
    /// Without the checksum at its end.
    file: &'a [u8],
    hash_bytes: usize,
    has_prefixes: bool,
    at: usize,
    left: usize,
    /// Of the entry that was read last, and how much of it came from the one before.
    path: Vec<u8>,
    inherited: usize,
}

/// The `link` extension.
struct Split<'a> {
    /// The hash that names the shared file.
    shared: &'a [u8],
    /// Which entries of that are deleted, and which replaced.
    bitmaps: &'a [u8],
}

impl<'a> Entries<'a> {
    fn of(file: &'a [u8], hash_bytes: usize) -> Option<Self> {
        let file = file.get(..file.len().checked_sub(hash_bytes)?)?;
        let mut header = file.strip_prefix(b"DIRC")?;
        let version = number(&mut header).filter(|it| (2..=4).contains(it))?;
        let left = number(&mut header).filter(|count| *count <= file.len() / STAT_BYTES)?;
        let has_prefixes = version == 4;
        Some(Self { file, hash_bytes, has_prefixes, at: HEADER_BYTES, left, path: Vec::new(), inherited: 0 })
    }

    /// Reads the next entry, and returns its mode.
    fn advance(&mut self) -> Option<u32> {
        self.left = self.left.checked_sub(1)?;
        let entry = self.file.get(self.at..)?;
        let mode = u32::from_be_bytes(*entry.get(24..)?.first_chunk()?);
        let flags = u16::from_be_bytes(*entry.get(STAT_BYTES + self.hash_bytes..)?.first_chunk()?);
        let mut rest = entry.get(STAT_BYTES + self.hash_bytes + if flags & 0x4000 == 0 { 2 } else { 4 }..)?;
        // Version 4 gives how much to cut from the previous path, and then what to append.
        self.inherited =
            if self.has_prefixes { self.path.len().checked_sub(take_varint(&mut rest)?)? } else { 0 };
        let name = CStr::from_bytes_until_nul(rest).ok()?.to_bytes();
        self.path.truncate(self.inherited);
        self.path.extend_from_slice(name);
        let at = entry.len() - rest.len() + name.len() + 1;
        self.at += if self.has_prefixes { at } else { at.next_multiple_of(8) };
        // Git goes by the stated length, and not by the NUL.
        let length = self.path.len();
        (length <= MAX_PATH_BYTES && usize::from(flags & 0xfff) == length.min(0xfff)).then_some(mode)
    }

    /// Checks the entries and the extensions, and returns the one that makes an index split.
    fn split(mut self) -> Option<Option<Split<'a>>> {
        let (start, mut split) = (self.clone(), None);
        while self.left > 0 {
            self.advance()?;
        }
        // Git looks for this one at a fixed distance from the end, and takes the others from where it says.
        for length in [20, self.hash_bytes] {
            let last = &self.file[self.file.len().saturating_sub(12 + length)..];
            if let Some(mut offset) = last.strip_prefix(b"EOIE").and_then(|it| it.get(4..)) {
                (number(&mut offset)? == self.at).then_some(())?;
            }
        }
        let (mut rest, mut has_blocks) = (self.file.get(self.at..)?, false);
        while !rest.is_empty() {
            let (name, length) = (rest.split_off(..4)?, number(&mut rest)?);
            let body = rest.split_off(..length)?;
            match name {
                b"link" => {
                    let (shared, bitmaps) = body.split_at_checked(self.hash_bytes)?;
                    split = shared.iter().any(|byte| *byte != 0).then_some(Split { shared, bitmaps });
                }
                b"IEOT" if !std::mem::replace(&mut has_blocks, true) => start.clone().check_blocks(body)?,
                // One that starts with a capital is optional.
                b"sdir" | [b'A'..=b'Z', ..] => {}
                _ => return None,
            }
        }
        Some(split)
    }

    /// Git's threads each read a block of entries from an offset in this table.
    fn check_blocks(mut self, table: &[u8]) -> Option<()> {
        let mut table = table.get(4..)?;
        while !table.is_empty() {
            (number(&mut table)? == self.at).then_some(())?;
            for position in 0..number(&mut table)? {
                self.advance().filter(|_| position > 0 || self.inherited == 0)?;
            }
        }
        (self.left == 0).then_some(())
    }
}

fn number(bytes: &mut &[u8]) -> Option<usize> {
    u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?).try_into().ok()
}

/// Takes a number in git's variable-length form off the front.
pub(crate) fn take_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.split_off_first()?;
        value = value.checked_mul(128)? | usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

/// Takes an EWAH bitmap of `count` bits off the front. Each marker word gives a run of equal words, and how
/// many literal words follow.
fn bitmap(bytes: &mut &[u8], count: usize) -> Option<Vec<bool>> {
    let mut bits = vec![false; count];
    if bytes.is_empty() {
        return Some(bits);
    }
    let (_length, words) = (number(bytes)?, number(bytes)?);
    let words = bytes.split_off(..words.checked_mul(8)?)?.as_chunks().0;
    let _last_marker = number(bytes)?;
    let (mut words, mut at) = (words.iter().map(|word| u64::from_be_bytes(*word)), 0usize);
    while let Some(marker) = words.next() {
        let end = at.checked_add(usize::try_from((marker >> 1 & 0xffff_ffff) * 64).ok()?)?;
        if marker & 1 == 1 && end > at {
            bits.get_mut(at..end)?.fill(true);
        }
        at = end;
        for _ in 0..marker >> 33 {
            let word = words.next()?;
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                *bits.get_mut(at.checked_add(bit)?)? = true;
            }
            at = at.checked_add(64)?;
        }
    }
    Some(bits)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs a script in a new repository, and checks what is read against what git lists.
    fn agrees_with_git(format: &str, script: &str) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let script = format!(
            "set -e; git init -q --object-format {format}; hash=$(git hash-object -w /dev/null)
             add() {{ for path in $2; do printf '%s %s\\t%s\\n' $1 $hash $path; done | git update-index --index-info; }}
             {script}
             git ls-files --stage --sparse"
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).current_dir(&root).env("GIT_CONFIG_GLOBAL", "/dev/null");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let listed = String::from_utf8(output.stdout).unwrap();
        let mut expected: Vec<_> = listed
            .lines()
            .map(|line| format!("{} {}", &line[..6], line.split_once('\t').unwrap().1))
            .collect();
        let index = Index::read(&root.path().join(".git"), if format == "sha1" { 20 } else { 32 }).unwrap();
        let mut found = Vec::new();
        let note = |mode, path: &[u8]| {
            found.push(format!("{mode:06o} {}", path.escape_ascii()));
            Some(())
        };
        index.for_each(note).unwrap();
        found.sort();
        expected.sort();
        assert_eq!(found, expected);
        root
    }

    fn index_of(root: &tempfile::TempDir) -> Option<Index> {
        Index::read(&root.path().join(".git"), 20)
    }

    #[test]
    fn every_version_is_read_whole_and_split() {
        for (version, format) in [(2, "sha1"), (3, "sha256"), (4, "sha1"), (4, "sha256")] {
            for split in ["--no-split-index", "--split-index"] {
                let script = format!(
                    "git config splitIndex.maxPercentChange 100; git config index.threads 3
                     add 100644 \"$(seq -f dir/%g 300) $(printf %0200d 0)\"; add 160000 'lib/one lib/gone'
                     git update-index --skip-worktree lib/one; git update-index --index-version {version} {split}
                     add 0 \"lib/gone $(seq -f dir/%g 100 270)\"; add 160000 'dir/7 lib/new'; add 100755 dir/99"
                );
                agrees_with_git(format, &script);
            }
        }
    }

    #[test]
    fn a_split_index_gives_its_gitlinks_and_needs_its_shared_file() {
        let script = "git config splitIndex.maxPercentChange 100; add 100644 'a b'; add 160000 'gone kept'
                      git update-index --split-index; add 160000 a; add 0 gone";
        let root = agrees_with_git("sha1", script);
        assert_eq!(index_of(&root).unwrap().gitlinks().unwrap(), ["a", "kept"].map(PathBuf::from));
        let shared = crate::host::children(&root.path().join(".git"));
        shared
            .filter(|it| it.to_string_lossy().contains("sharedindex"))
            .for_each(|it| std::fs::remove_file(it).unwrap());
        assert!(index_of(&root).is_none());
    }

    #[test]
    fn a_sparse_directory_is_tracked_and_vouches_for_nothing_in_it() {
        let script = "mkdir in in-not out; touch in/a out/b; git add .; git -c user.name=a -c user.email=a commit -qm a
                      git sparse-checkout set --sparse-index in";
        let tracked = index_of(&agrees_with_git("sha1", script)).unwrap().tracked().unwrap();
        let ask = |(path, is_directory): (&str, bool)| tracked.contains(path.as_ref(), is_directory);
        assert_eq!([("in", true), ("in/a", false), ("out", true)].map(ask), [true; 3]);
        assert_eq!([("i", true), ("in", false), ("in-not", true), ("out/b", false)].map(ask), [false; 4]);
    }

    #[test]
    fn an_index_that_git_would_read_otherwise_is_refused() {
        let root = agrees_with_git("sha1", "git config index.threads 2; add 100644 'abc def'");
        let sound = std::fs::read(root.path().join(".git/index")).unwrap();
        let after = |text: &[u8]| memchr::memmem::find(&sound, text).unwrap() + text.len();
        // The length of a name, a block's offset, and where the entries end.
        for at in [HEADER_BYTES + STAT_BYTES + 21, after(b"IEOT") + 11, after(b"EOIE") + 7] {
            let mut bytes = sound.clone();
            bytes[at] ^= 1;
            assert!(Index::parse(bytes, 20, |_| None).is_none(), "{at}");
        }
    }
}
