//! A directory's listing, and its stored form. docs/storage.md describes the bytes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use blake3::Hash;

use super::stamps::Stamp;

/// Without the set-id bits: a sandbox must not be able to have the host make such a file.
pub(crate) const FILE_BITS: u32 = 0o1777;
pub(crate) const DIRECTORY_BITS: u32 = 0o7777;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    File { mode: u32, size: u64, content: Hash },
    Directory { mode: u32, tree: Hash },
    Link { target: PathBuf },
    Pipe { mode: u32 },
    LeftOut(Reason),
}

/// Why a checkpoint does not hold what is at a path. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    Ignored = 0,
    /// A socket or a device.
    Special = 1,
    /// Or there was no room for it, in the checkpoint that a restore makes.
    Unreadable = 2,
    TooDeep = 3,
    /// No sandbox sees it.
    Hidden = 4,
    /// What is mounted there lives elsewhere, and others may be working on it.
    Mounted = 5,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub name: OsString,
    pub node: Node,
    /// Of what a scan found. It is not stored.
    pub stamp: Option<Stamp>,
}

impl Node {
    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    /// The object that it refers to.
    pub(super) fn object(&self) -> Option<&Hash> {
        match self {
            Self::File { content: hash, .. } | Self::Directory { tree: hash, .. } => Some(hash),
            _ => None,
        }
    }
}

/// In a listing, which is sorted by name.
pub(super) fn find<'a>(entries: &'a [Entry], name: &OsStr) -> Option<&'a Node> {
    entries.binary_search_by(|entry| entry.name.as_os_str().cmp(name)).ok().map(|at| &entries[at].node)
}

/// Takes values off the front of stored bytes.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub fn number(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn hash(&mut self) -> Option<Hash> {
        self.array().map(Hash::from_bytes)
    }

    pub fn name(&mut self) -> Option<&'a OsStr> {
        let name = self.0.split_off(..memchr::memchr(0, self.0)?)?;
        self.0.split_off_first().map(|_| OsStr::from_bytes(name))
    }

    fn mode(&mut self, allowed: u32) -> Option<u32> {
        Some(u16::from_le_bytes(self.array()?).into()).filter(|mode| mode & !allowed == 0)
    }
}

pub(super) fn put_name(name: &OsStr, out: &mut Vec<u8>) {
    out.extend_from_slice(name.as_bytes());
    out.push(0);
}

pub(super) fn encode(entries: &[Entry]) -> Vec<u8> {
    let mut out = Vec::with_capacity(entries.len() * 64);
    let start = |kind: u8, mode: u32| [kind, mode as u8, (mode >> 8) as u8];
    for Entry { name, node, .. } in entries {
        put_name(name, &mut out);
        match node {
            Node::File { mode, size, .. } => {
                out.extend_from_slice(&start(b'f', *mode));
                out.extend_from_slice(&size.to_le_bytes());
            }
            Node::Directory { mode, .. } => out.extend_from_slice(&start(b'd', *mode)),
            Node::Pipe { mode } => out.extend_from_slice(&start(b'p', *mode)),
            Node::Link { target } => {
                out.push(b'l');
                put_name(target.as_os_str(), &mut out);
            }
            Node::LeftOut(reason) => out.extend_from_slice(&[b'x', *reason as u8]),
        }
        out.extend_from_slice(node.object().map_or(&[], |hash| hash.as_bytes()));
    }
    out
}

/// Accepts only what [`encode`] makes of a real directory, so no name can lead anywhere but down.
pub(super) fn decode(bytes: &[u8]) -> Option<Vec<Entry>> {
    use Reason::*;
    let (mut input, mut entries) = (Reader(bytes), Vec::<Entry>::new());
    while !input.0.is_empty() {
        let name = input.name()?;
        let is_plain = !matches!(name.as_bytes(), b"" | b"." | b"..") && !name.as_bytes().contains(&b'/');
        if !is_plain || entries.last().is_some_and(|last| last.name.as_os_str() >= name) {
            return None;
        }
        let node = match &input.array()? {
            b"f" => {
                Node::File { mode: input.mode(FILE_BITS)?, size: input.number()?, content: input.hash()? }
            }
            b"d" => Node::Directory { mode: input.mode(DIRECTORY_BITS)?, tree: input.hash()? },
            b"p" => Node::Pipe { mode: input.mode(FILE_BITS)? },
            b"l" => Node::Link { target: input.name().filter(|target| !target.is_empty())?.into() },
            b"x" => {
                let [number] = input.array()?;
                Node::LeftOut(
                    *[Ignored, Special, Unreadable, TooDeep, Hidden, Mounted].get(usize::from(number))?,
                )
            }
            _ => return None,
        };
        entries.push(Entry { name: name.into(), node, stamp: None });
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn listing(names: [&[u8]; 5]) -> Vec<Entry> {
        let nodes = [
            Node::File { mode: 0o644, size: 2, content: [0x11; 32].into() },
            Node::Directory { mode: 0o2755, tree: [0x22; 32].into() },
            Node::Link { target: "../a".into() },
            Node::Pipe { mode: 0o600 },
            Node::LeftOut(Reason::Hidden),
        ];
        let entry = |(name, node)| Entry { name: OsStr::from_bytes(name).into(), node, stamp: None };
        names.into_iter().zip(nodes).map(entry).collect()
    }

    const NAMES: [&[u8]; 5] = [b"a", b"b", b"c\n", b"d", b"\xff"];

    #[test]
    fn the_stored_form_stays_as_it_was_released() {
        let parts: [&[u8]; 5] = [
            b"a\0f\xa4\x01\x02\0\0\0\0\0\0\0",
            &[0x11; 32],
            b"b\0d\xed\x05",
            &[0x22; 32],
            b"c\n\0l../a\0d\0p\x80\x01\xff\0x\x04",
        ];
        assert_eq!(encode(&listing(NAMES)), parts.concat());
        assert_eq!(decode(&parts.concat()), Some(listing(NAMES)));
    }

    #[test]
    fn a_name_that_leads_elsewhere_or_comes_twice_is_refused() {
        for first in [&b""[..], b".", b"..", b"../x", b"/etc", b"b", b"z"] {
            assert_eq!(decode(&encode(&listing([first, b"b", b"c", b"d", b"e"]))), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn whatever_is_accepted_has_one_stored_form(
            edits in prop::collection::vec((0..101usize, any::<u8>()), 0..4),
            length in 0..130usize,
        ) {
            let mut bytes = encode(&listing(NAMES));
            edits.into_iter().for_each(|(at, byte)| bytes.get_mut(at).into_iter().for_each(|it| *it = byte));
            bytes.truncate(length);
            prop_assert!(decode(&bytes).is_none_or(|entries| encode(&entries) == bytes));
        }
    }
}
