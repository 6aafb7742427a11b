//! Reads the refs of git's reftable format, and sets some by adding a table to the stack.
//!
//! The format is in git's Documentation/technical/reftable. Only its ref blocks matter here.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::refs::Refs;
use crate::checkpoint::files::Files;
use crate::host::git::take_varint;

const LIST: &str = "reftable/tables.list";
/// Of all tables of a stack, and of all names in them.
const MAX_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: usize = 4096;
const BLOCK_BYTES: usize = 16 << 10;
/// After the copy of the header: five offsets and a checksum.
const FOOTER_BYTES: usize = 44;

/// A table's header.
#[derive(Clone, Copy)]
struct Header {
    /// Version 2, which names the hash.
    is_sha256: bool,
    /// The last update that the table holds.
    update: u64,
}

#[derive(Default)]
struct Stack {
    refs: Refs,
    list: Vec<u8>,
    last: Option<Header>,
    bytes_read: u64,
}

/// Of the stack in a git directory. `None` if there is none, or it is damaged. A tag's value has two hashes.
pub(super) fn read(files: &Files<'_>, directory: &Path) -> Option<Refs> {
    Stack::read(files, directory).map(|stack| stack.refs)
}

/// The files to write, in order, for the common directory's stack to have these refs.
pub(super) fn appended(files: &Files<'_>, refs: &Refs) -> io::Result<[(PathBuf, Vec<u8>); 2]> {
    let Stack { list, last, .. } = Stack::read(files, Path::new("")).ok_or(io::ErrorKind::InvalidData)?;
    let has_long_hashes = || refs.values().any(|it| !it.starts_with("ref: ") && it.len() % 64 == 0);
    let header = Header {
        is_sha256: last.map_or_else(has_long_hashes, |it| it.is_sha256),
        update: last.map_or(1, |it| it.update.saturating_add(1)),
    };
    let random = crate::host::random_hex(4).map_err(io::Error::other)?;
    let name = format!("0x{0:012x}-0x{0:012x}-{random}.ref", header.update);
    let table = header.table(refs).ok_or(io::ErrorKind::InvalidData)?;
    Ok([(Path::new("reftable").join(&name), table), (LIST.into(), [&list, name.as_bytes(), b"\n"].concat())])
}

impl Stack {
    fn read(files: &Files<'_>, directory: &Path) -> Option<Self> {
        let (list, mut stack) = (files.read(&directory.join(LIST), 1 << 20)?, Self::default());
        for name in list.split_inclusive(|byte| *byte == b'\n') {
            let name = name.strip_suffix(b"\n").filter(|it| !it.contains(&b'/'))?;
            let path = directory.join("reftable").join(OsStr::from_bytes(name));
            stack.add(&files.read(&path, MAX_BYTES)?)?;
        }
        Some(Self { list, ..stack })
    }

    fn count(&mut self, bytes: usize) -> Option<()> {
        self.bytes_read += bytes as u64;
        (self.bytes_read <= MAX_BYTES).then_some(())
    }

    fn add(&mut self, table: &[u8]) -> Option<()> {
        self.count(table.len())?;
        let version = *table.strip_prefix(b"REFT")?.first().filter(|it| matches!(it, 1 | 2))?;
        let is_sha256 = version == 2 && table.get(24..28)? == b"s256";
        let header = table.get(..if version == 1 { 24 } else { 28 })?;
        let (blocks, footer) = table.split_at(table.len().checked_sub(header.len() + FOOTER_BYTES)?);
        let (checked, checksum) = footer.split_last_chunk()?;
        (checked.starts_with(header) && crc32(checked) == u32::from_be_bytes(*checksum)).then_some(())?;
        self.last = Some(Header { is_sha256, update: u64::from_be_bytes(*header[16..].first_chunk()?) });
        // The first block's length counts the header too.
        let (mut start, mut at) = (0, header.len());
        while let Some([b'r', a, b, c, ..]) = blocks.get(at..) {
            let end = start + u32::from_be_bytes([0, *a, *b, *c]) as usize;
            let (body, restarts) = blocks.get(at + 4..end)?.split_last_chunk()?;
            let records =
                body.get(..body.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restarts)))?)?;
            self.add_records(records, if is_sha256 { 32 } else { 20 })?;
            start = end + blocks[end..].iter().take_while(|byte| **byte == 0).count();
            at = start;
        }
        Some(())
    }

    fn add_records(&mut self, mut records: &[u8], hash_bytes: usize) -> Option<()> {
        let mut name = Vec::new();
        while !records.is_empty() {
            let (shared, length_and_kind) = (take_varint(&mut records)?, take_varint(&mut records)?);
            name.truncate(shared);
            name.extend(records.split_off(..length_and_kind >> 3)?);
            self.count(name.len()).filter(|()| name.len() <= MAX_NAME_BYTES)?;
            let (_update, path) = (take_varint(&mut records)?, PathBuf::from(OsStr::from_bytes(&name)));
            match length_and_kind & 7 {
                0 => self.refs.remove(&path),
                hashes @ (1 | 2) => {
                    let bytes = records.split_off(..hashes * hash_bytes)?;
                    self.refs.insert(path, crate::host::hex(bytes))
                }
                3 => {
                    let length = take_varint(&mut records)?;
                    let target = String::from_utf8_lossy(records.split_off(..length)?);
                    self.refs.insert(path, format!("ref: {target}"))
                }
                _ => return None,
            };
        }
        Some(())
    }
}

impl Header {
    fn encode(self) -> Vec<u8> {
        let (version, hash) = if self.is_sha256 { (2, &b"s256"[..]) } else { (1, &b""[..]) };
        let update = self.update.to_be_bytes();
        [&b"REFT"[..], &[version], &three_bytes(BLOCK_BYTES), &update, &update, hash].concat()
    }

    /// With no index, which blocks of one size may do without.
    fn table(self, refs: &Refs) -> Option<Vec<u8>> {
        let mut sorted: Vec<_> =
            refs.iter().map(|(name, value)| (name.as_os_str().as_bytes(), value)).collect();
        sorted.sort_unstable();
        let records: Vec<_> =
            sorted.into_iter().map(|(name, value)| self.record(name, value)).collect::<Option<_>>()?;
        let (mut out, mut start, mut records) = (self.encode(), 0, records.into_iter().peekable());
        while records.peek().is_some() {
            let (head, mut restarts) = (out.len(), Vec::new());
            out.extend(b"r\0\0\0");
            while let Some(record) =
                records.next_if(|it| out.len() - start + it.len() + restarts.len() + 5 <= BLOCK_BYTES)
            {
                restarts.extend(three_bytes(out.len() - start));
                out.extend(record);
            }
            let count = u16::try_from(restarts.len() / 3).ok().filter(|count| *count > 0)?;
            out.extend(restarts.into_iter().chain(count.to_be_bytes()));
            let length = three_bytes(out.len() - start);
            out[head + 1..head + 4].copy_from_slice(&length);
            if records.peek().is_some() {
                start += BLOCK_BYTES;
                out.resize(start, 0);
            }
        }
        let footer = [self.encode(), vec![0; FOOTER_BYTES - 4]].concat();
        Some([&out[..], &footer, &crc32(&footer).to_be_bytes()].concat())
    }

    /// It shares no prefix with the one before.
    fn record(self, name: &[u8], value: &str) -> Option<Vec<u8>> {
        let (kind, value) = match value.strip_prefix("ref: ") {
            Some(target) => (3, [&varint(target.len()), target.as_bytes()].concat()),
            None => {
                let byte = |at| u8::from_str_radix(value.get(at..at + 2)?, 16).ok();
                let bytes: Vec<u8> = (0..value.len()).step_by(2).map(byte).collect::<Option<_>>()?;
                let hash_bytes = if self.is_sha256 { 32 } else { 20 };
                ([1, 2].into_iter().find(|hashes| hashes * hash_bytes == bytes.len())?, bytes)
            }
        };
        Some([&[0][..], &varint(name.len() << 3 | kind), name, &[0], &value].concat())
    }
}

fn three_bytes(number: usize) -> [u8; 3] {
    let [.., a, b, c] = number.to_be_bytes();
    [a, b, c]
}

/// What [`take_varint`] reads.
fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8 & 0x7f];
    while number >= 0x80 {
        number = (number >> 7) - 1;
        bytes.insert(0, number as u8 | 0x80);
    }
    bytes
}

fn crc32(bytes: &[u8]) -> u32 {
    let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0xedb8_8320 } else { 0 };
    !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step))
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    //! A sandbox can write a table; see [`crate::fuzz`].

    use super::*;
    use crate::fuzz_target::Target;

    pub(crate) const TARGETS: &[Target] = &[Target { name: "git-reftable", run, samples }];

    /// What is read can be written, and then reads the same.
    fn run(table: &[u8]) {
        let (mut stack, mut again) = (Stack::default(), Stack::default());
        if let Some(written) = stack.add(table).and(stack.last).and_then(|header| header.table(&stack.refs)) {
            assert_eq!((again.add(&written), again.refs), (Some(()), stack.refs));
        }
    }

    fn samples() -> Vec<Vec<u8>> {
        let values = [
            ("HEAD", "ref: refs/heads/a".into()),
            ("refs/heads/a", "ab".repeat(20)),
            ("refs/tags/b", "cd".repeat(40)),
        ];
        let refs = values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        Vec::from_iter(Header { is_sha256: false, update: 7 }.table(&refs))
    }
}
