//! The unpacker of layers, and the readers of manifests and names.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a panic is how a target reports a finding")]

use std::fs;
use std::path::Path;

use tar::EntryType;

use super::budget::Budget;
use super::manifest::{Document, Manifest, parse};
use super::stream::decompressed;
use super::unpack::Unpacker;
use crate::fuzz_target::Target;
use crate::host::store::remove_tree;
use crate::host::{children, random_hex};
use crate::policy::image::reference::Name;

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "image-layer", run: layer, samples: layers },
    Target { name: "image-manifest", run: manifest, samples: manifests },
];

/// Nothing beside the layer changes, and each path whose owner is to be set is in it, with no link on the way.
fn layer(input: &[u8]) {
    let top = std::env::temp_dir()
        .canonicalize()
        .unwrap()
        .join(format!("tideyard-fuzz-{}", random_hex(8).unwrap()));
    let (root, bait) = (top.join("layer"), top.join("bait"));
    fs::create_dir(&top).and_then(|()| fs::write(&bait, "bait")).unwrap();
    let (input, budget) = (with_checksums(input), Budget::new(Some(0), Default::default()));
    let mut unpacker = Unpacker::new(&root, &budget).unwrap();
    let outcome = decompressed(&input[..], &budget).and_then(|tar| unpacker.add_layer(tar));
    for owner in outcome.and_then(|()| unpacker.finish()).unwrap_or_default() {
        let path = root.join(&owner.path);
        // A path may be too long to name.
        if owner.path != Path::new("") && path.as_os_str().len() < 4096 {
            path.symlink_metadata().unwrap();
            assert_eq!(path.parent().unwrap().canonicalize().unwrap(), path.parent().unwrap());
        }
    }
    let links = std::os::unix::fs::MetadataExt::nlink(&bait.metadata().unwrap());
    assert_eq!((children(&top).count(), links, fs::read(&bait).unwrap()), (2, 1, b"bait".into()));
    remove_tree(&top).unwrap();
}

/// Without this, no change to a header would get past the tar reader.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut mended = input.to_vec();
    for block in mended.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    mended
}

fn layers() -> Vec<Vec<u8>> {
    let pack = |entries: &[(EntryType, &str, &str)]| {
        let mut tar = tar::Builder::new(Vec::new());
        for (kind, path, text) in entries {
            let (mut header, is_link) = (tar::Header::new_ustar(), kind.is_symlink() || kind.is_hard_link());
            let (target, contents) = if is_link { (*text, "") } else { ("", *text) };
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_size(contents.len() as u64);
            header.set_mode(0o755);
            header.set_cksum();
            tar.append(&header, contents.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap()
    };
    let (file, link) = (EntryType::Regular, EntryType::Symlink);
    vec![
        pack(&[
            (link, "up", ".."),
            (file, "up/bait", "a"),
            (EntryType::Link, "b", "up/bait"),
            (link, "bait", "../bait"),
        ]),
        pack(&[
            (EntryType::Directory, "a", ""),
            (file, "a/b/c", "d"),
            (link, "a", "/.."),
            (file, "a/bait", "e"),
        ]),
        pack(&[(file, "a/.wh.b", ""), (file, "a/b/.wh..wh..opq", ""), (EntryType::Fifo, "a/b", "")]),
        pack(&[(EntryType::XHeader, "x", "16 path=../bait\n"), (file, "a", "b")]),
    ]
}

/// A name that is taken is the same one when it is read again in full.
fn manifest(input: &[u8]) {
    let fetch = |_: &str| Ok(input.to_vec());
    let _ = parse::<Document>("manifest", input).and_then(|it| it.resolve(fetch, fetch));
    let _ = Manifest::new(input, Vec::new());
    if let Ok(name) = Name::parse(&String::from_utf8_lossy(input)).map(|it| it.to_string()) {
        assert_eq!(Name::parse(&name).unwrap().to_string(), name);
    }
}

fn manifests() -> Vec<Vec<u8>> {
    let entry = format!(r#"{{"digest":"sha256:{}","size":1,"platform":{{"os":"linux"}}}}"#, "0".repeat(64));
    let config = r#"{"os":"linux","architecture":"amd64","config":{"Env":["A=b"]},"rootfs":{}}"#;
    let (index, manifest) =
        (format!(r#"{{"manifests":[{entry}]}}"#), format!(r#"{{"config":{entry},"layers":[{entry}]}}"#));
    [&index, &manifest, config, "a.io:5000/b/c:1"].map(Vec::from).into()
}
