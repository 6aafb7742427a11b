//! The archives that the host unpacks for `pull_file` and for a copied workspace.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::fuzz_target::Target;
use crate::guest::wire::archive::{self, Node};
use crate::host::confined::{Confined, Copied};
use crate::host::store::remove_tree;
use crate::host::{children, random_hex};

pub(super) const TARGETS: &[Target] = &[Target { name: "archive", run: unpack, samples }];

/// Nothing appears beside the named path, no link below it leads out, and no file is set-id.
fn unpack(mut input: &[u8]) {
    let top = std::env::temp_dir().canonicalize().unwrap();
    let top = top.join(format!("tideyard-fuzz-{}", random_hex(8).unwrap()));
    let (root, out) = (top.join("root"), top.join("root/out"));
    fs::create_dir_all(&root).unwrap();
    let place = Confined { root: root.clone(), path: "out".into(), ..Confined::default() };
    let _ = place.unpack(&mut input, &mut Copied::default());

    assert!(children(&top).eq([root.clone()]) && children(&root).all(|path| path == out));
    let mut pending: Vec<_> = children(&root).collect();
    while let Some(path) = pending.pop() {
        // A path may be too long to name.
        let Ok(metadata) = path.symlink_metadata() else { continue };
        assert!(path.canonicalize().ok().is_none_or(|real| real.starts_with(&out)), "{path:?} leads out");
        assert!(metadata.is_dir() || metadata.mode() & 0o6000 == 0);
        pending.extend(metadata.is_dir().then(|| children(&path)).into_iter().flatten());
    }
    remove_tree(&top).unwrap();
}

fn samples() -> Vec<Vec<u8>> {
    let (directory, link) =
        (|| Node::Directory { mode: 0o755 }, |to: &str| Node::Symlink { target: to.into() });
    let records = [
        ("", directory()),
        ("a", directory()),
        ("a/b", directory()),
        ("a/b/up", link("../..")),
        ("a/next", link("b/up/a")),
        ("c", Node::LeftOut),
    ];
    let (mut tree, mut file) = (Vec::new(), Vec::new());
    records.into_iter().for_each(|(path, node)| archive::write_record(path, node, &mut tree).unwrap());
    for (path, out) in [("a/file", &mut tree), ("", &mut file)] {
        archive::write_file(path, 0o755, &mut &b"text"[..], out).unwrap();
        archive::write_record("", Node::End, out).unwrap();
    }
    vec![tree, file]
}
