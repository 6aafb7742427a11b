//! Goes through the files of one source, and hashes them on the way.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::super::unpack::{Kind, at};
use super::tree::{Node, Tree, resolve};

/// Takes each file of a source, by its path in that source.
type Sink<'a> = dyn FnMut(&Path, &Node, &mut dyn Read) -> io::Result<()> + 'a;

/// Hands `sink` what is at `top`, where a link is followed if it `follows`, and then all below it, where none is.
pub(super) fn walk(
    tree: &mut dyn Tree,
    top: &Path,
    follows: bool,
    mut hash: Option<&mut blake3::Hasher>,
    sink: &mut Sink,
) -> io::Result<()> {
    let mut find = || -> io::Result<_> {
        let (Some(parent), Some(name), false) = (top.parent(), top.file_name(), follows) else {
            return resolve(|it| tree.entry(it), top);
        };
        let real = resolve(|it| tree.entry(it), parent)?.0.join(name);
        let node = tree.entry(&real)?.ok_or(rustix::io::Errno::NOENT)?;
        Ok((real, Some(node)))
    };
    let (real, node) = find().map_err(|error| at(top, &error))?;
    let mut pending = vec![(PathBuf::new(), node)];
    while let Some((inner, node)) = pending.pop() {
        let Some(node) = node else { continue };
        let path: PathBuf = real.iter().chain(&inner).collect();
        let mut visit = || -> io::Result<()> {
            let (size, target) = match &node.kind {
                Kind::File { size } => (Some(*size), None),
                Kind::Symlink(target) => (None, Some(target)),
                _ => (None, None),
            };
            if let Some(hash) = &mut hash {
                let facts = (top, &inner, node.is_directory(), size, target, node.attributes.mode);
                hash.update(format!("{facts:?}").as_bytes());
            }
            let contents: Box<dyn Read + '_> = match size {
                Some(size) => tree.open(&path, size)?,
                None => Box::new(io::empty()),
            };
            let mut contents = Hashed(contents, hash.as_deref_mut());
            sink(&inner, &node, &mut contents)?;
            io::copy(&mut contents, &mut io::sink())?;
            drop(contents);
            let names = if node.is_directory() { tree.names(&path)? } else { Vec::new() };
            for name in names.iter().rev() {
                pending.push((inner.join(name), tree.entry(&path.join(name))?));
            }
            Ok(())
        };
        visit().map_err(|error| at(&path, &error))?;
    }
    Ok(())
}

struct Hashed<'a, R>(R, Option<&'a mut blake3::Hasher>);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.iter_mut().for_each(|hash| _ = hash.update(&buffer[..length]));
        Ok(length)
    }
}
