//! The readers between a layer's source and its unpacker.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use sha2::{Digest, Sha256};

use super::budget::Budget;

pub(super) const CHUNK_BYTES: usize = 128 << 10;
const CHUNKS_AHEAD: usize = 16;
/// Enough to tell the formats apart.
pub(super) const MAGIC_BYTES: usize = 6;

#[derive(PartialEq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// By the first bytes, since media types are often wrong and Docker's archives have none.
    pub fn of(start: &[u8]) -> io::Result<Self> {
        match start {
            [0x1f, 0x8b, ..] => Ok(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
                Err(io::Error::new(io::ErrorKind::Unsupported, "bzip2 and xz are not read; use gzip or zstd"))
            }
            _ => Ok(Self::None),
        }
    }
}

/// Counts the bytes against the budget, before and after.
pub(crate) fn decompressed<'a>(packed: impl Read + 'a, budget: &'a Budget) -> io::Result<impl Read + 'a> {
    let mut packed = Counted(packed, |bytes| budget.add_packed(bytes));
    let mut start = Vec::new();
    packed.by_ref().take(MAGIC_BYTES as u64).read_to_end(&mut start)?;
    let compression = Compression::of(&start)?;
    let whole = io::Cursor::new(start).chain(packed);
    let plain: Box<dyn Read> = match compression {
        Compression::None => Box::new(whole),
        Compression::Gzip => {
            Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(CHUNK_BYTES, whole)))
        }
        Compression::Zstd => Box::new(zstd::Decoder::new(whole)?),
    };
    Ok(Counted(plain, |bytes: usize| budget.add_unpacked(bytes as u64)))
}

/// Tells the function of each read, which it can fail.
pub(super) struct Counted<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(usize) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1(length).map(|()| length)
    }
}

/// Decompresses and hashes on a thread of its own, while `consume` makes the files. Returns the hash of all that
/// there was, too.
pub(super) fn pipelined<T>(
    packed: impl Read + Send,
    budget: &Budget,
    consume: impl FnOnce(&mut Chunks) -> io::Result<T>,
) -> io::Result<(T, Sha256)> {
    let (sender, receiver) = sync_channel(CHUNKS_AHEAD);
    let produce = move || {
        let (mut plain, mut hash) = (decompressed(packed, budget)?, Sha256::new());
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            plain.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
            hash.update(&chunk);
            if chunk.is_empty() || sender.send(chunk).is_err() {
                return io::Result::Ok(hash);
            }
        }
    };
    std::thread::scope(|scope| {
        let producer = std::thread::Builder::new().spawn_scoped(scope, produce)?;
        let mut chunks = Chunks { receiver, current: Default::default() };
        let consumed = consume(&mut chunks).inspect(|_| chunks.receiver.iter().for_each(drop));
        drop(chunks);
        // The producer's failure looks like an early end to the consumer.
        let hash = producer.join().map_err(|_| io::Error::other("the decompressor has failed"))??;
        Ok((consumed?, hash))
    })
}

pub(super) struct Chunks {
    receiver: Receiver<Vec<u8>>,
    current: io::Cursor<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty() {
            self.current = io::Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}
