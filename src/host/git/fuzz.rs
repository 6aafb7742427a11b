//! Git's index, which a sandbox can write and the host then reads; see [`crate::fuzz`].

use super::index::{Index, set_skip_worktree};
use crate::fuzz_target::Target;

pub(crate) const TARGETS: &[Target] = &[Target { name: "git-index", run, samples }];

fn run(bytes: &[u8]) {
    // An entry gains two bytes of flags, and up to six of padding.
    assert!(set_skip_worktree(bytes, |_, _| true).is_none_or(|marked| marked.len() <= 2 * bytes.len() + 32));
    for hash_bytes in [20, 32] {
        let Some(index) = Index::parse(bytes.into(), hash_bytes, |_| Some(sample(2, b"a\0", b""))) else {
            continue;
        };
        let found = index.gitlinks().unwrap_or_default();
        assert!(found.len() <= 2 + bytes.len() / hash_bytes);
        assert!(found.iter().all(|it| it.as_os_str().len() <= 4096));
        index.tracked();
    }
}

/// With two gitlinks.
fn sample(version: u8, name: &[u8], extensions: &[u8]) -> Vec<u8> {
    let entry = [&[0; 24][..], &0o160000u32.to_be_bytes(), &[0; 33], &[1]].concat();
    let first = if version == 4 { &b"\0a\0"[..] } else { name };
    [&b"DIRC\0\0\0"[..], &[version, 0, 0, 0, 2], &entry, first, &entry, name, extensions, &[0; 20]].concat()
}

fn samples() -> Vec<Vec<u8>> {
    let bitmap = |bits: u64| {
        [&[0, 0, 0, 2, 0, 0, 0, 2][..], &(1u64 << 33).to_be_bytes(), &bits.to_be_bytes(), &[0; 4]].concat()
    };
    let link = [&b"link\0\0\0\x4c"[..], &[1; 20], &bitmap(1), &bitmap(0)].concat();
    vec![sample(2, b"a\0", b""), sample(4, b"\x01b\0", b""), sample(2, b"b\0", &link)]
}
