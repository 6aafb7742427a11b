//! A copy on the host of a workspace that exists only on another machine.
//!
//! Unlike the copy of a user's workspace it is exact, with `.git`, ignored files, all modes and every link, and nobody else
//! changes it. It is brought up to date before each use, which moves only the files that have changed.
//!
//! It lacks named pipes, and what the sandbox cannot read.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use crate::audit::WarningKind;
use crate::checkpoint::report::listed;
use crate::checkpoint::{Access, Change, DIRECTORY_BITS, FILE_BITS, Node, Workspace, Writer};
use crate::error::{Error, Result};
use crate::guest::wire::archive::{self, Record};
use crate::guest::wire::copy_chunks;
use crate::guest::wire::listing::{MirrorStep, Stamp};
use crate::host::confined::{Confined, Copied};
use crate::host::store::{Scratch, Store, make_private};
use crate::sandbox::Sandbox;
use crate::sync::on_thread;

const MAX_PATH_BYTES: usize = 4000;
/// So many of the longest paths still fit into a request.
const PATHS_AT_ONCE: usize = 1000;
/// After this long, the stamps of files that were just written can be relied on.
const SETTLING: Duration = Duration::from_millis(25);

pub(super) struct HostCopy {
    pub root: PathBuf,
    /// What it holds, with the stamps that the sandbox's files had then.
    known: BTreeMap<PathBuf, Stamp>,
    _scratch: Scratch,
}

/// All of the sandbox's files, and the directories that it could not read.
type Survey = (Vec<(PathBuf, Stamp)>, Vec<PathBuf>);

fn unsure(mode: u32) -> Stamp {
    Stamp { mode, size: 0, changed: 0 }
}

async fn adjust(sandbox: &Sandbox, steps: Vec<(PathBuf, Option<u32>)>) -> Result<()> {
    for steps in steps.chunks(PATHS_AT_ONCE) {
        sandbox.files().mirror("restore", MirrorStep::Adjust { steps: steps.into() }).await?;
    }
    Ok(())
}

impl HostCopy {
    pub fn new() -> Result<Self> {
        let scratch = Store::locate()?.scratch()?;
        let root = scratch.path.join("workspace");
        make_private(&root).map_err(|error| Error::io(format!("make {}", root.display()), error))?;
        Ok(Self { root, known: BTreeMap::new(), _scratch: scratch })
    }

    fn open(&self) -> Result<(Workspace, Confined)> {
        let workspace = Workspace::open(Access { root: self.root.clone(), ..Access::default() })?;
        Ok((workspace, Confined { root: self.root.clone(), ..Confined::default() }))
    }

    pub async fn pull(&mut self, sandbox: &Sandbox) -> Result<()> {
        let mut survey: Survey = sandbox.files().listing(MirrorStep::Survey).await?;
        if survey.0.iter().any(|(_, stamp)| stamp.changed == 0) {
            tokio::time::sleep(SETTLING).await;
            survey = sandbox.files().listing(MirrorStep::Survey).await?;
        }
        // The sandbox may list any path that it likes.
        let is_plain = |path: &Path| {
            (1..MAX_PATH_BYTES).contains(&path.as_os_str().len())
                && path.components().all(|part| matches!(part, Component::Normal(_)))
        };
        let (files, mut unread) = survey;
        let present: BTreeMap<_, _> = files.into_iter().filter(|(path, _)| is_plain(path)).collect();
        let is_gone = |(path, old): &(&PathBuf, &Stamp)| match present.get(*path) {
            Some(stamp) => stamp.is_directory() != old.is_directory(),
            None => !unread.iter().any(|directory| path.starts_with(directory)),
        };
        let gone: Vec<PathBuf> =
            self.known.iter().rev().filter(is_gone).map(|(path, _)| path.clone()).collect();
        let changed = present.iter().filter(|(path, stamp)| !stamp.vouches_for(self.known.get(*path)));
        let (directories, files): (Vec<_>, Vec<_>) =
            changed.map(|(path, stamp)| (path.clone(), *stamp)).partition(|(_, stamp)| stamp.is_directory());

        // So that what a failure leaves is still removed once the sandbox lacks it.
        directories
            .iter()
            .for_each(|(path, stamp)| _ = self.known.entry(path.clone()).or_insert(unsure(stamp.mode)));
        let ((workspace, _), (removed, made)) = (self.open()?, (gone.clone(), directories.clone()));
        on_thread(move || {
            let mut writer = Writer::new(&workspace);
            (removed.iter().try_for_each(|path| writer.remove(path)))
                .and_then(|()| {
                    made.iter().try_for_each(|(path, it)| writer.directory(path, it.mode & DIRECTORY_BITS))
                })
                .map_err(|error| Error::io("copy the workspace to the host", error))
        })
        .await?;
        gone.iter().for_each(|path| _ = self.known.remove(path));
        self.known.extend(directories);
        for files in files.chunks(PATHS_AT_ONCE) {
            unread.extend(self.fetch(sandbox, files).await?);
        }
        if let Some(paths) = listed(unread.iter()) {
            sandbox.notices().add(
                WarningKind::Files,
                &format!("checkpoints cannot follow what the sandbox cannot read: {paths}"),
            );
        }
        Ok(())
    }

    /// Returns those that did not come.
    async fn fetch(&mut self, sandbox: &Sandbox, files: &[(PathBuf, Stamp)]) -> Result<BTreeSet<PathBuf>> {
        self.known.extend(files.iter().map(|(path, stamp)| (path.clone(), unsure(stamp.mode))));
        let mut awaited: BTreeSet<PathBuf> = files.iter().map(|(path, _)| path.clone()).collect();
        let step = MirrorStep::Pack { paths: awaited.iter().cloned().collect() };
        let ((workspace, local), (report, reported)) = (self.open()?, tokio::sync::oneshot::channel());
        let unpack = move |_: &Confined, mut input: &mut dyn Read, copied: &mut Copied| {
            let mut writer = Writer::new(&workspace);
            while let Some(Record { path, node }) = archive::read_record(&mut input)? {
                path.clone_into(&mut copied.current);
                match node {
                    archive::Node::File { mode } if awaited.remove(&path) => {
                        writer
                            .file(&path, mode & FILE_BITS, |file| copy_chunks(&mut input, file).map(drop))?
                    }
                    archive::Node::Symlink { target } if awaited.remove(&path) => {
                        writer.link(&path, &target)?
                    }
                    archive::Node::File { .. } => return Err(io::ErrorKind::InvalidData.into()),
                    _ => {}
                }
            }
            workspace.settle();
            report.send(awaited).or(Ok(()))
        };
        let channel = sandbox.files().open_mirror(step).await?;
        sandbox.files().pull_with(channel, sandbox.workspace(), local, unpack).await?;
        let missing: BTreeSet<PathBuf> = reported.await.unwrap_or_default();
        self.known.extend(files.iter().filter(|(path, _)| !missing.contains(path)).cloned());
        Ok(missing)
    }

    /// Undoes in the sandbox the changes that were undone here.
    pub async fn push(&mut self, sandbox: &Sandbox, changes: &[Change]) -> Result<()> {
        let mode_of = |path: &Path| {
            self.known.get(path).filter(|it| it.is_directory()).map(|it| it.mode & DIRECTORY_BITS)
        };
        let parents: BTreeSet<&Path> =
            changes.iter().flat_map(|change| change.path.ancestors().skip(1)).collect();
        let closed = parents.into_iter().filter_map(|path| Some((path.to_owned(), mode_of(path)?)));
        let mut modes: BTreeMap<PathBuf, u32> = closed.filter(|(_, mode)| mode & 0o700 != 0o700).collect();
        let mut steps: Vec<_> = modes.iter().map(|(path, mode)| (path.clone(), Some(mode | 0o700))).collect();
        for Change { path, .. } in changes.iter().rev().filter(|change| change.is_in_the_way()) {
            modes.remove(path);
            steps.push((path.clone(), None));
        }
        let mut written = Vec::new();
        for Change { path, then, .. } in changes.iter().filter(|change| change.path.parent().is_some()) {
            let Some(node) = then else {
                self.known.remove(path);
                continue;
            };
            if let Node::Directory { mode, .. } = node {
                modes.insert(path.clone(), *mode);
            }
            self.known.insert(path.clone(), unsure(if node.is_directory() { libc::S_IFDIR } else { 0 }));
            written.push((path.clone(), node.clone()));
        }
        adjust(sandbox, steps).await?;
        let (workspace, local) = self.open()?;
        let files = sandbox.files();
        let pack = files.push_with(local, sandbox.workspace(), move |_, mut out, copied| {
            for (path, node) in written {
                path.clone_into(&mut copied.current);
                match node {
                    Node::File { mode, .. } => {
                        _ = archive::write_file(&path, mode, &mut workspace.open_file(&path)?, &mut out)?
                    }
                    Node::Directory { mode, .. } => {
                        archive::write_record(path, archive::Node::Directory { mode }, &mut out)?
                    }
                    Node::Link { target } => {
                        archive::write_record(path, archive::Node::Symlink { target }, &mut out)?
                    }
                    Node::Pipe { .. } | Node::LeftOut(_) => {}
                }
            }
            workspace.settle();
            archive::write_record("", archive::Node::End, &mut out)?;
            out.flush()
        });
        pack.await?;
        adjust(sandbox, modes.into_iter().rev().map(|(path, mode)| (path, Some(mode))).collect()).await
    }
}
