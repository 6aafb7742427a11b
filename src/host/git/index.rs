//! Finds the nested repositories that git's index lists, since `git status` runs git in each.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const STAT_BYTES: usize = 40;
const GITLINK: u32 = 0o160000;

/// `None` if the bytes are no index of version 2, 3 or 4.
pub(super) fn gitlinks(index: &[u8], hash_bytes: usize) -> Option<Vec<PathBuf>> {
    let number = |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
    let (version, count) = (number(index, 4).filter(|it| (2..=4).contains(it))?, number(index, 8)?);
    let mut rest = index.strip_prefix(b"DIRC")?.get(8..)?;
    let (mut path, mut found) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let mode = number(rest, 24)?;
        let extended = rest.get(STAT_BYTES + hash_bytes)? & 0x40 != 0;
        let mut at = STAT_BYTES + hash_bytes + if extended { 4 } else { 2 };
        // Version 4 gives how much to cut from the previous path, and then what to append.
        let cut = if version == 4 { varint(rest, &mut at)? } else { path.len() };
        path.truncate(path.len().saturating_sub(cut));
        let name = std::ffi::CStr::from_bytes_until_nul(rest.get(at..)?).ok()?.to_bytes();
        path.extend_from_slice(name);
        at += name.len() + 1;
        rest = rest.get(if version == 4 { at } else { at.next_multiple_of(8) }..)?;
        if mode & 0o170000 == GITLINK {
            if path.len() > 4096 || found.len() == 10_000 {
                return None;
            }
            found.push(OsStr::from_bytes(&path).into());
        }
    }
    Some(found)
}

fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value = value.checked_mul(128)? | usize::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_index_version_that_git_writes_is_read() {
        for (version, format, hash_bytes) in [("2", "sha1", 20), ("3", "sha256", 32), ("4", "sha1", 20)] {
            let root = tempfile::tempdir().unwrap();
            let git = |args: &[&str]| {
                assert!(Command::new("git").current_dir(&root).args(args).output().unwrap().status.success());
            };
            git(&["init", "--object-format", format]);
            let hash = "1".repeat(hash_bytes * 2);
            for (mode, path) in
                [("100644", &"a".repeat(200)[..]), ("160000", "lib/one"), ("160000", "lib/other")]
            {
                git(&["update-index", "--add", "--cacheinfo", mode, &hash, path]);
            }
            git(&["update-index", "--skip-worktree", "lib/one"]);
            git(&["update-index", "--index-version", version]);
            let index = std::fs::read(root.path().join(".git/index")).unwrap();
            assert_eq!(gitlinks(&index, hash_bytes).unwrap(), ["lib/one", "lib/other"].map(PathBuf::from));
        }
    }

    proptest! {
        #[test]
        fn a_damaged_index_yields_no_more_than_it_claims(
            version in 2u8..5,
            body in prop::collection::vec(prop::sample::select(vec![0u8, 1, 0x40, 0xe0, 0xff]), 0..300),
        ) {
            let index = [b"DIRC\0\0\0".as_slice(), &[version, 0, 0, 0, 2], &body].concat();
            prop_assert!(gitlinks(&index, 20).is_none_or(|found| found.len() <= 2));
        }
    }
}
