//! Answers the host's questions about what an overlay of some layers would show.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::super::notify::caller::handle;
use super::super::sys;
use super::super::wire::{TreeEntry, TreeQuery, read_counted, write_counted};
use super::copy::Source;

struct Overlay {
    /// Uppermost first.
    layers: Vec<File>,
    /// The directory of the last path, where the next is likely to be too.
    last: Option<(PathBuf, Vec<File>)>,
}

pub fn serve(layers: &[PathBuf]) -> io::Result<()> {
    let layers = layers.iter().rev().map(|it| sys::open_place(it, false)).collect::<io::Result<_>>()?;
    let (mut overlay, mut output) = (Overlay { layers, last: None }, BufWriter::new(io::stdout()));
    loop {
        match read_counted(&mut io::stdin())? {
            TreeQuery::Entry { path } => {
                write_counted(&overlay.find(&path)?.first().map(describe).transpose()?, &mut output)?
            }
            TreeQuery::Names { path } => {
                let mut names = BTreeSet::new();
                for directory in overlay.find(&path)? {
                    for entry in fs::read_dir(handle(&directory))? {
                        names.insert(entry?.file_name());
                    }
                }
                write_counted(&Vec::from_iter(names), &mut output)?
            }
            TreeQuery::Contents { path } => {
                let file = overlay.find(&path)?.pop().ok_or(io::ErrorKind::NotFound)?;
                io::copy(&mut File::open(handle(&file))?, &mut output)?;
            }
        }
        output.flush()?;
    }
}

impl Overlay {
    fn find(&mut self, path: &Path) -> io::Result<Vec<File>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return self.layers.iter().map(File::try_clone).collect();
        };
        let directories = match self.last.take().filter(|(last, _)| last == parent) {
            Some((_, directories)) => directories,
            None => parent
                .iter()
                .try_fold(self.find("".as_ref())?, |found, name| Source::Layers.look_up(&found, name))?,
        };
        Source::Layers.look_up(&self.last.insert((parent.into(), directories)).1, name)
    }
}

fn describe(file: &File) -> io::Result<TreeEntry> {
    let it = file.metadata()?;
    Ok(TreeEntry {
        mode: it.mode(),
        ids: (it.uid(), it.gid()),
        size: it.len(),
        modified: it.mtime() as u64,
        shared_inode: (it.is_file() && it.nlink() > 1).then(|| (it.dev(), it.ino())),
        target: it.is_symlink().then(|| sys::link_target(file)).transpose()?,
    })
}
