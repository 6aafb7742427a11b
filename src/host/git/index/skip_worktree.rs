//! Sets and clears the flag with which git takes a file for unchanged, and does not look at it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use sha1::{Digest, Sha1};

use super::{Entries, HEADER_BYTES, STAT_BYTES, number};

const EXTENDED: u16 = 0x4000;
const STAGE: u16 = 0x3000;
/// Among the extended flags.
const SKIP_WORKTREE: u16 = 0x4000;

type Filter =
    dyn Fn(&Path, &dyn Fn() -> io::Result<File>, &dyn Fn() -> io::Result<()>) -> io::Result<()> + Send + Sync;

/// Has its say when the broker replaces an index. It gets the index's path, a way to open the new contents, and
/// the rename, which it must make.
#[derive(Clone)]
pub(crate) struct IndexFilter(pub Arc<Filter>);

impl IndexFilter {
    pub fn new<F>(filter: F) -> Self
    where
        F: Fn(&Path, &dyn Fn() -> io::Result<File>, &dyn Fn() -> io::Result<()>) -> io::Result<()>,
        F: Send + Sync + 'static,
    {
        Self(Arc::new(filter))
    }
}

impl std::fmt::Debug for IndexFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("IndexFilter")
    }
}

/// The index with each entry's flag as `wanted` says, which gets the path and the present flag. `None` if the
/// index is damaged, or split.
pub(crate) fn set_skip_worktree(
    index: &[u8],
    mut wanted: impl FnMut(&[u8], bool) -> bool,
) -> Option<Vec<u8>> {
    let whole =
        |hash_bytes| Entries::of(index, hash_bytes).filter(|it| matches!(it.clone().split(), Some(None)));
    let mut entries = whole(20).or_else(|| whole(32))?;
    let (mut new, mut has_extended) = (index.get(..HEADER_BYTES)?.to_vec(), false);
    while entries.left > 0 {
        let start = entries.at;
        entries.advance()?;
        let (head, rest) =
            entries.file.get(start..entries.at)?.split_at_checked(STAT_BYTES + entries.hash_bytes)?;
        let (flags, rest) = take_flags(rest)?;
        let (mut extended, name) = if flags & EXTENDED == 0 { (0, rest) } else { take_flags(rest)? };
        if flags & STAGE == 0 {
            let is_set = wanted(&entries.path, extended & SKIP_WORKTREE != 0);
            extended = if is_set { extended | SKIP_WORKTREE } else { extended & !SKIP_WORKTREE };
        }
        let begin = new.len();
        new.extend(head);
        match extended {
            0 => new.extend((flags & !EXTENDED).to_be_bytes()),
            _ => new.extend([flags | EXTENDED, extended].map(u16::to_be_bytes).as_flattened()),
        }
        has_extended |= extended != 0;
        if entries.has_prefixes {
            new.extend(name);
        } else {
            new.extend(&entries.path);
            new.resize(begin + (new.len() - begin + 1).next_multiple_of(8), 0);
        }
    }
    if !entries.has_prefixes {
        *new.get_mut(7)? = if has_extended { 3 } else { 2 };
    }
    let mut extensions = entries.file.get(entries.at..)?;
    while !extensions.is_empty() {
        let length = number(&mut extensions.get(4..)?)?;
        let extension = extensions.split_off(..length.checked_add(8)?)?;
        // These two hold offsets, and only save git time.
        if !extension.starts_with(b"EOIE") && !extension.starts_with(b"IEOT") {
            new.extend(extension);
        }
    }
    match entries.hash_bytes {
        20 => new.extend(Sha1::digest(&new).to_vec()),
        // As `index.skipHash` leaves it.
        length => new.resize(new.len() + length, 0),
    }
    Some(new)
}

fn take_flags(bytes: &[u8]) -> Option<(u16, &[u8])> {
    bytes.split_first_chunk().map(|(flags, rest)| (u16::from_be_bytes(*flags), rest))
}
