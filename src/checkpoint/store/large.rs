//! Large files, which are never held in memory. Their blocks are shared where the file system can, and their
//! holes are neither read nor filled.
//!
//! A file is hashed in chunks of 256 KiB: plainly, up to and including the chunk at which its all-zero chunks pass 16
//! MiB. If they do, its hash is BLAKE3's key derivation with the context `tideyard sparse file 1`, over the hash so
//! far, each later chunk that is not all zeros after its offset (8 bytes), and the file's size (8 bytes). Such a file
//! is also accepted under its plain hash.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use blake3::{Hash, Hasher};
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::progress::Progress;

/// These three are a part of the stored format.
const CHUNK_BYTES: u64 = 256 << 10;
pub(in crate::checkpoint) const MAX_HASHED_ZEROS: u64 = 16 << 20;
const SPARSE_CONTEXT: &str = "tideyard sparse file 1";

static ZEROS: [u8; CHUNK_BYTES as usize] = [0; CHUNK_BYTES as usize];

/// The hash of a file's contents, wherever its holes are. Hashing a terabyte of zeros would take minutes, so once
/// the chunks of zeros pass [`MAX_HASHED_ZEROS`], only the other chunks count, with their offsets.
#[derive(Default)]
struct Digest {
    hasher: Hasher,
    zeros: u64,
}

impl Digest {
    fn is_sparse(&self) -> bool {
        self.zeros > MAX_HASHED_ZEROS
    }

    /// Only a file's last chunk may be short.
    fn add_zeros(&mut self, mut bytes: u64) {
        while bytes > 0 && !self.is_sparse() {
            let length = bytes.min(CHUNK_BYTES);
            self.hasher.update(&ZEROS[..length as usize]);
            (bytes, self.zeros) = (bytes - length, self.zeros + length);
            if self.is_sparse() {
                let so_far = std::mem::replace(&mut self.hasher, Hasher::new_derive_key(SPARSE_CONTEXT));
                self.hasher.update(so_far.finalize().as_bytes());
            }
        }
    }

    /// Marks where the next chunk starts, or where the file ends.
    fn at(&mut self, offset: u64) -> &mut Hasher {
        if self.is_sparse() { self.hasher.update(&offset.to_le_bytes()) } else { &mut self.hasher }
    }
}

/// Fills as much of the buffer as the file has.
pub(in crate::checkpoint) fn read_fully(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match file.read_at(&mut buffer[length..], offset + length as u64)? {
            0 => break,
            more => length += more,
        }
    }
    Ok(length)
}

/// Hashes up to `size` bytes, and shows `each` the chunks that are not all zeros, with their offsets.
pub(in crate::checkpoint) fn pass<E: From<io::Error>>(
    file: &File,
    size: u64,
    progress: &Progress,
    mut each: impl FnMut(&[u8], u64) -> Result<(), E>,
) -> Result<(Hash, u64), E> {
    let size = size.min(file.metadata()?.len());
    let (mut buffer, mut digest, mut offset) = (vec![0; CHUNK_BYTES as usize], Digest::default(), 0);
    while offset < size {
        let data = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) => (data - data % CHUNK_BYTES).clamp(offset, size),
            Err(Errno::NXIO) => size,
            // The file system does not tell.
            Err(_) => offset,
        };
        digest.add_zeros(data - offset);
        let wanted = (size - data).min(CHUNK_BYTES) as usize;
        let length = read_fully(file, &mut buffer[..wanted], data)?;
        if buffer[..length] == ZEROS[..length] {
            digest.add_zeros(length as u64);
        } else {
            each(&buffer[..length], data)?;
            digest.at(data).update(&buffer[..length]);
        }
        progress.count(0, length as u64);
        offset = data + length as u64;
        if length < wanted {
            break;
        }
    }
    Ok((digest.at(offset).finalize(), offset))
}

/// The hash that a stored file has, of which [`pass`] has `found` one. Version 0.1.0 hashed every zero.
pub(super) fn stored_hash(mut file: &File, found: Hash, expected: &Hash) -> io::Result<Hash> {
    if found == *expected || file.metadata()?.len() <= MAX_HASHED_ZEROS {
        return Ok(found);
    }
    io::Seek::rewind(&mut file)?;
    Ok(Hasher::new().update_reader(file)?.finalize())
}

/// Fills an empty file from another, and returns the hash and the size of what it now holds. Holes stay
/// holes. `blame` is for what goes wrong with the new file.
pub(super) fn copy<E: From<io::Error>>(
    (from, size): (&File, u64),
    to: &File,
    progress: &Progress,
    blame: impl Fn(io::Error) -> E,
) -> Result<Copied, E> {
    let is_shared = rustix::fs::ioctl_ficlone(to, from).is_ok();
    let (hash, size) = if is_shared {
        pass(to, size, progress, |_, _| Ok(())).map_err(&blame)?
    } else {
        require_room(from, to).map_err(&blame)?;
        pass(from, size, progress, |chunk, offset| to.write_all_at(chunk, offset).map_err(&blame))?
    };
    to.set_len(size).map(|()| Copied { hash, size, is_shared }).map_err(blame)
}

pub(super) struct Copied {
    pub hash: Hash,
    pub size: u64,
    /// It is a reflink, and so has taken no room.
    pub is_shared: bool,
}

/// A copy that cannot fit must not fill the disk first, for everyone who uses it.
fn require_room(from: &File, to: &File) -> io::Result<()> {
    let (needed, disk) = (from.metadata()?.blocks() * 512, rustix::fs::fstatvfs(to)?);
    // Some file systems give no size at all.
    if disk.f_blocks > 0 && needed > disk.f_bfree.saturating_mul(disk.f_frsize) {
        return Err(Errno::NOSPC.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {

    use super::*;

    /// Of a file with a byte at each of these offsets, whose zeros are holes or are written out.
    fn hash(size: u64, marks: &[u64], has_holes: bool) -> (Hash, File) {
        let file = tempfile::tempfile().unwrap();
        if has_holes { file.set_len(size) } else { file.write_all_at(&vec![0; size as usize], 0) }.unwrap();
        marks.iter().for_each(|at| file.write_all_at(b"x", *at).unwrap());
        let (hash, read) = pass::<io::Error>(&file, u64::MAX, &Progress::quiet(), |_, _| Ok(())).unwrap();
        assert_eq!(read, size);
        (hash, file)
    }

    #[test]
    fn the_hash_goes_by_the_contents_and_not_by_the_holes() {
        let (size, late) = ((18 << 20) + 5, 17 << 20);
        let cases =
            [(size, &[][..]), (size + 1, &[]), (size, &[3]), (size, &[late]), (size, &[late + CHUNK_BYTES])];
        let hashes = cases.map(|(size, marks)| hash(size, marks, true).0);
        assert_eq!(hashes, cases.map(|(size, marks)| hash(size, marks, false).0));
        assert_eq!(std::collections::HashSet::from(hashes).len(), hashes.len());
    }

    #[test]
    fn a_file_with_few_zeros_has_the_plain_hash_and_any_may_be_stored_under_that() {
        assert_eq!(hash(MAX_HASHED_ZEROS, &[], true).0, blake3::hash(&vec![0; MAX_HASHED_ZEROS as usize]));
        let ((found, file), plain) = (hash(17 << 20, &[], true), blake3::hash(&vec![0; 17 << 20]));
        assert_ne!(found, plain);
        assert_eq!(stored_hash(&file, found, &plain).unwrap(), plain);
    }
}
