//! What a checkpoint is stored as; see [`crate::fuzz`]. Checksums are made to fit, to get past them.

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports a finding")]

use std::fs::File;
use std::io::Write;
use std::path::{Component, Path};

use super::pack::{self, Span};
use super::record::{Label, Record};
use crate::checkpoint::stamps::{Cache, Stamp, remember};
use crate::checkpoint::tree::{self, Node};
use crate::fuzz_target::Target;

pub(crate) const TARGETS: &[Target] = &[Target { name: "checkpoint", run, samples }];

fn samples() -> Vec<Vec<u8>> {
    let hash = [7; 32];
    let listing =
        [&b"a\0f\xa4\x01\x02\0\0\0\0\0\0\0"[..], &hash, b"b\0d\xed\x01", &hash, b"c\0l../a\0d\0x\x04"];
    let record = format!(
        r#"{{"workspace": "/w", "taken": 5, "mode": 493, "tree": "{}", "files": 1, "bytes": 2,
        "outer_rules": [{{"workspace": "", "rules": "target\n"}}],
        "memory": {{"sandbox": "s", "tag": "t", "parked": ["default"], "missed": []}}}}"#,
        "ab".repeat(32)
    );
    let index = pack::encode_index([(hash.into(), Span { offset: 0, length: 3 })].into_iter());
    let stamps = [&b"d\0"[..], &66u64.to_le_bytes(), &entry(&hash.into())];
    vec![
        listing.concat(),
        record.into(),
        [b"abc", &index[..]].concat(),
        stamps.concat(),
        b"3.before-run.a b".into(),
    ]
}

fn run(input: &[u8]) {
    listing(input);
    record(input);
    packed(input);
    stamps(input);
}

/// It has one stored form, each name leads one step down, and no file is set-id.
fn listing(input: &[u8]) {
    let Some(entries) = tree::decode(input) else { return };
    assert_eq!(tree::encode(&entries), input);
    for entry in entries {
        assert!(Path::new(&entry.name).components().eq([Component::Normal(&entry.name)]));
        assert!(!matches!(entry.node, Node::File { mode, .. } if mode & 0o6000 != 0));
    }
}

fn record(input: &[u8]) {
    if let Some(label) = str::from_utf8(input).ok().and_then(Label::parse) {
        assert_eq!(Path::new(&label.file_name()).components().count(), 1);
    }
    let stored = [blake3::hash(input).to_hex().as_bytes(), b"\n", input].concat();
    if let Some(record) = Record::parse(Label::default(), &stored) {
        assert!(record.taken() >= std::time::UNIX_EPOCH);
        assert_eq!(Record::parse(Label::default(), &record.encode().unwrap()), Some(record));
    }
}

/// Every object that an index lists lies in its pack.
fn packed(input: &[u8]) {
    let mut file = File::from(rustix::fs::memfd_create("pack", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all(input).unwrap();
    assert!(
        pack::read_index(&file).unwrap().entries.iter().all(|(_, span)| pack::read(&file, *span).is_ok())
    );
}

/// The cache vouches for a file only if it holds that very name, stamp and content in a row.
fn stamps(input: &[u8]) {
    let stored = [blake3::hash(input).as_bytes(), input].concat();
    if let Some(content) = Cache::parse(&stored).directory("d".as_ref()).content("a".as_ref(), Stamp::SAMPLE)
    {
        let entry = entry(&content);
        assert!(input.windows(entry.len()).any(|it| it == entry));
    }
}

fn entry(content: &blake3::Hash) -> Vec<u8> {
    let mut entry = Vec::new();
    remember("a".as_ref(), Stamp::SAMPLE, content, &mut entry);
    entry
}
