//! A file or a directory tree as a stream: records, each file's followed by its contents.

use std::io::{self, Read, Write};
use std::path::{Component, PathBuf};

use super::codec::{Wire, wire};
use super::{CHUNK, write_chunk};

const MAX_RECORD_BYTES: u32 = 16 << 10;

wire! {
    struct Record {
        /// Relative to what is being copied, whose own record comes first, with an empty path.
        path: PathBuf,
        node: Node,
    }
}

wire! {
    enum Node {
        0 => Directory { mode: u32 },
        /// Its chunks follow.
        1 => File { mode: u32 },
        2 => Symlink { target: PathBuf },
        /// Something that cannot be read, or is no file.
        3 => LeftOut,
        4 => End,
    }
}

pub fn write_record(path: impl Into<PathBuf>, node: Node, out: &mut impl Write) -> io::Result<()> {
    let mut bytes = Vec::new();
    Record { path: path.into(), node }.put(&mut bytes);
    write_chunk(&bytes, out)
}

/// Refuses a path that could lead anywhere but down. `None` at the stream's proper end.
pub fn read_record(input: &mut impl Read) -> io::Result<Option<Record>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = Some(u32::from_le_bytes(length))
        .filter(|it| *it <= MAX_RECORD_BYTES)
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes)?;
    let leads_down =
        |record: &Record| record.path.components().all(|part| matches!(part, Component::Normal(_)));
    let record = Record::take(&mut &bytes[..]).filter(leads_down).ok_or(io::ErrorKind::InvalidData)?;
    Ok(Some(record).filter(|record| record.node != Node::End))
}

/// Writes a file's record and its contents, and returns its size. Set-id bits do not travel.
pub fn write_file(
    path: impl Into<PathBuf>,
    mode: u32,
    file: &mut impl Read,
    out: &mut impl Write,
) -> io::Result<u64> {
    write_record(path, Node::File { mode: mode & 0o777 }, out)?;
    let (mut buffer, mut size) = ([0; CHUNK - 4], 0);
    loop {
        let length = file.read(&mut buffer)?;
        write_chunk(&buffer[..length], out)?;
        if length == 0 {
            return Ok(size);
        }
        size += length as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_does_not_lead_down_is_refused() {
        for (path, accepted) in
            [("a/b", true), ("", true), ("/etc", false), ("a/../../b", false), ("./a", false)]
        {
            let mut stream = Vec::new();
            write_record(path, Node::Directory { mode: 0 }, &mut stream).unwrap();
            assert_eq!(read_record(&mut &stream[..]).is_ok(), accepted, "{path}");
        }
    }
}
