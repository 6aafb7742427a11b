//! A copy of a cached directory in a sandbox's home, where a program can write beside its own files.
//!
//! It is a plain directory and no overlay, so sandboxes that share the home see each other's writes. A new
//! version goes into the same place, as a package manager's does: only files that are as they were shipped
//! are replaced. The sandbox can change anything there, so the guest does all reading and writing.
//!
//! A wrapped server's is at `~/.tideyard/servers/NAME`, and counts towards `--disk`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::cache::{Cached, digest, lock};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::archive::{self, Node};
use crate::guest::wire::{FileOperation, Request, copy_chunks};
use crate::host::confined::Confined;
use crate::host::store::{Store, make_private};
use crate::plan::Workspace;
use crate::progress::Progress;
use crate::sandbox::Sandbox;

const MAX_ENTRIES: usize = 1_000_000;
const NAMED: usize = 5;

pub(crate) struct OwnCopy {
    name: String,
    /// It is updated only once, so that a server that runs for long never undoes a later update.
    was_updated: AtomicBool,
}

pub(crate) struct Placed {
    /// Inside the sandbox.
    pub path: PathBuf,
    pub warnings: Vec<String>,
}

/// What was last put into a copy. It lies beside it.
#[derive(Default, Deserialize, Serialize)]
struct Record {
    version: String,
    fingerprints: BTreeSet<String>,
}

#[derive(Clone)]
struct Entry {
    node: Node,
    /// Of its path, its kind and its contents.
    fingerprint: String,
}

/// A directory comes before what is in it.
type Tree = BTreeMap<PathBuf, Entry>;

impl OwnCopy {
    pub fn new(name: &str) -> Self {
        let plain = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
        Self { name: name.chars().take(100).map(plain).collect(), was_updated: false.into() }
    }

    /// Makes the copy, or brings it to the version that is `cached`.
    pub async fn place(&self, sandbox: &Sandbox, cached: &Cached) -> Result<Placed> {
        let files = sandbox.files();
        if sandbox.plan().workspace == Workspace::Copied {
            // There, what is shared is a copy already, and no home lasts.
            return Ok(Placed { path: files.share(&cached.path).await?, warnings: Vec::new() });
        }
        let path = sandbox.plan().home.join(".tideyard/servers").join(&self.name);
        let (record_path, version) = (path.with_extension("json"), cached.version());
        let _turn = self.take_turn().await?;
        let record: Option<Record> = match files.read(&record_path).await {
            Err(error) if error.code() == ErrorCode::NotFound => None,
            bytes => serde_json::from_slice(&bytes?).ok(),
        };
        let may_stay = |it: &Record| it.version == version || self.was_updated.load(Ordering::Relaxed);
        let mut warnings = Vec::new();
        if !(record.as_ref().is_some_and(may_stay) && files.list(&path, 1, 1).await.is_ok()) {
            let earlier = record.unwrap_or_default().fingerprints;
            let fingerprints;
            (fingerprints, warnings) = Box::pin(update(sandbox, &cached.path, &path, &earlier)).await?;
            let record = serde_json::to_vec(&Record { version, fingerprints }).map_err(Error::internal)?;
            files.write(&record_path, record).await?;
        }
        self.was_updated.store(true, Ordering::Relaxed);
        Ok(Placed { path, warnings })
    }

    async fn take_turn(&self) -> Result<File> {
        let directory = Store::locate()?.cache.join("locks");
        let failed = |error| Error::io(format!("use {}", directory.display()), error);
        make_private(&directory).map_err(failed)?;
        lock(&directory.join(digest(&self.name)), &Progress::default()).await.map_err(failed)
    }
}

/// Returns the fingerprints of what is shipped now, and the warnings. It can be repeated if it is cut short.
async fn update(
    sandbox: &Sandbox,
    source: &Path,
    copy: &Path,
    earlier: &BTreeSet<String>,
) -> Result<(BTreeSet<String>, Vec<String>)> {
    let top = source.to_owned();
    let shipped = tokio::task::spawn_blocking(move || read_tree(&top)).await.map_err(Error::internal)?;
    let shipped = shipped.map_err(|error| Error::io(format!("read {}", source.display()), error))?;
    let on_host = || Confined { root: source.into(), ..Confined::default() };
    let mut present = read_copy(sandbox, copy, on_host()).await?;

    let is_current =
        |path: &Path, it: &Entry| shipped.get(path).is_some_and(|new| new.fingerprint == it.fingerprint);
    let outdated =
        |path: &PathBuf, it: &mut Entry| earlier.contains(&it.fingerprint) && !is_current(path, it);
    let outdated: Tree = present.extract_if(.., outdated).collect();
    for (path, entry) in outdated.iter().rev() {
        let is_replaced = !entry.is_directory() && shipped.get(path).is_some_and(|it| !it.is_directory());
        if !is_replaced {
            match sandbox.files().remove(&copy.join(path), false).await {
                // The program has files of its own in it.
                Err(_) if entry.is_directory() => _ = present.insert(path.clone(), entry.clone()),
                removed => removed?,
            }
        }
    }
    let is_taken = |path: &Path| {
        present.contains_key(path)
            || path.ancestors().any(|it| present.get(it).is_some_and(|it| !it.is_directory()))
    };
    let missing = shipped.iter().filter(|(path, _)| !is_taken(path));
    let missing: Tree = missing.map(|(path, it)| (path.clone(), it.clone())).collect();
    let pack = move |from: &Confined, out: &mut dyn Write, _: &mut _| pack(&from.root, &missing, out);
    sandbox.files().push_with(on_host(), copy, pack).await?;

    let is_bytecode = |path: &Path| path.extension().is_some_and(|it| it == "pyc");
    let own = || {
        present.iter().filter(|(path, it)| !(it.is_directory() || is_current(path, it) || is_bytecode(path)))
    };
    let overriding =
        own().filter(|(path, _)| shipped.get(*path).is_some_and(|it| !earlier.contains(&it.fingerprint)));
    let stranded = own().filter(|(path, _)| path.ancestors().skip(1).any(|it| outdated.contains_key(it)));
    let warnings = [
        name_some(copy, overriding).map(|names| {
            format!("it has changed {names}, which the new version changes too; its own is kept, so delete that and use --refresh to get the package's")
        }),
        name_some(copy, stranded).map(|names| {
            format!("the new version no longer has the directory where it saved {names}; that is kept, but move it to where this version looks")
        }),
    ];
    let fingerprints = shipped.values().map(|it| it.fingerprint.clone()).collect();
    Ok((fingerprints, warnings.into_iter().flatten().collect()))
}

fn name_some<'a>(copy: &Path, mut entries: impl Iterator<Item = (&'a PathBuf, &'a Entry)>) -> Option<String> {
    let name = |(path, _): (&PathBuf, _)| format!("{:.300}", copy.join(path).to_string_lossy());
    let mut names: Vec<_> = entries.by_ref().take(NAMED).map(name).collect();
    names.extend(Some(entries.count()).filter(|count| *count > 0).map(|count| format!("{count} more")));
    (!names.is_empty()).then(|| names.join(", "))
}

impl Entry {
    fn new(
        path: &Path,
        node: Node,
        contents: impl FnOnce(&mut blake3::Hasher) -> io::Result<u64>,
    ) -> io::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(path.as_os_str().as_bytes());
        match &node {
            Node::Directory { .. } => _ = hasher.update(b"\0d"),
            Node::File { .. } => _ = contents(hasher.update(b"\0f"))?,
            Node::Symlink { target } => _ = hasher.update(b"\0l").update(target.as_os_str().as_bytes()),
            Node::LeftOut | Node::End => _ = hasher.update(b"\0x"),
        }
        Ok(Self { node, fingerprint: hasher.finalize().to_hex()[..32].into() })
    }

    fn is_directory(&self) -> bool {
        matches!(self.node, Node::Directory { .. })
    }
}

/// A sandbox made the tree, so no link in it is followed.
fn read_tree(top: &Path) -> io::Result<Tree> {
    let (mut tree, mut pending) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(path) = pending.pop() {
        let full = top.join(&path);
        let metadata = full.symlink_metadata()?;
        let mode = metadata.mode() & 0o777;
        let node = match metadata.file_type() {
            kind if kind.is_file() => Node::File { mode: mode | 0o200 },
            kind if kind.is_symlink() => Node::Symlink { target: fs::read_link(&full)? },
            kind if kind.is_dir() => {
                for child in fs::read_dir(&full)? {
                    pending.push(path.join(child?.file_name()));
                }
                Node::Directory { mode }
            }
            _ => continue,
        };
        let entry = Entry::new(&path, node, |hasher| io::copy(&mut File::open(&full)?, hasher))?;
        tree.insert(path, entry);
    }
    Ok(tree)
}

async fn read_copy(sandbox: &Sandbox, copy: &Path, on_host: Confined) -> Result<Tree> {
    let (sender, receiver) = std::sync::mpsc::channel();
    let read = move |_: &Confined, mut input: &mut dyn Read, _: &mut _| {
        let mut tree = Tree::new();
        while let Some(archive::Record { path, node }) = archive::read_record(&mut input)? {
            if tree.len() == MAX_ENTRIES {
                return Err(io::Error::other("its copy has over a million files"));
            }
            let entry = Entry::new(&path, node, |hasher| copy_chunks(&mut input, hasher))?;
            tree.insert(path, entry);
        }
        sender.send(tree).map_err(|_| io::ErrorKind::BrokenPipe.into())
    };
    let channel = sandbox
        .open(Request::File {
            operation: FileOperation::Pack { path: copy.into() },
            user: None,
            overrides_modes: false,
        })
        .await?;
    match sandbox.files().pull_with(channel, copy, on_host, read).await {
        Err(error) if error.code() != ErrorCode::NotFound => Err(error),
        _ => Ok(receiver.try_recv().unwrap_or_default()),
    }
}

fn pack(top: &Path, entries: &Tree, mut out: &mut dyn Write) -> io::Result<()> {
    for (path, Entry { node, .. }) in entries {
        match node {
            Node::File { mode } => {
                _ = archive::write_file(path, *mode, &mut File::open(top.join(path))?, &mut out)?
            }
            other => archive::write_record(path, other.clone(), &mut out)?,
        }
    }
    archive::write_record("", Node::End, &mut out)?;
    out.flush()
}
