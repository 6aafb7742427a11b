//! Husky writes its `_` directory anew at every `npm install`. The host's git runs what is there, so a sandbox
//! gets a copy that it can write, and that goes with it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, FileType, OFlags};

use super::{CopiedFile, Mount, Plan, Source, Workspace};
use crate::host::confined::{kind, open_at};

const MAX_FILES: usize = 64;
const MAX_BYTES: u64 = 64 << 10;

impl Plan {
    /// Comes after the view's mounts are listed, since each copy covers a guard.
    pub(super) fn copy_generated_hooks(&mut self) {
        let Some(git) = self.git.as_ref().filter(|_| self.workspace == Workspace::Mounted) else { return };
        let is_closed = |path: &Path, write| {
            self.view.closed_below(&self.host_workdir, write).any(|it| path.starts_with(it))
        };
        let generated = |hooks: &PathBuf| if hooks.ends_with("_") { hooks.clone() } else { hooks.join("_") };
        let mut directories = Vec::from_iter(git.survey.named.iter().map(generated));
        directories.dedup();
        directories.retain(|it| self.view.shows(it) && is_closed(it, true) && !is_closed(it, false));
        for directory in directories {
            // Only if git ignores it all, or a commit could hold what the host's files do not.
            let ignores_all = |it: &CopiedFile| it.name == ".gitignore" && it.contents.trim_ascii() == b"*";
            if let Some(files) = read_files(&directory).filter(|files| files.iter().any(ignores_all)) {
                self.mounts.push(Mount { target: self.inside(&directory), source: Source::Copy { files } });
            }
        }
    }
}

/// `None` unless it holds only a few small files, which anybody may read. It follows no link.
fn read_files(path: &Path) -> Option<Vec<CopiedFile>> {
    let (directory, _) = open_at(CWD, path, OFlags::DIRECTORY).ok()?;
    let mut files = Vec::new();
    for entry in Dir::read_from(&directory).ok()? {
        let name = entry.ok()?.file_name().to_str().ok()?.to_owned();
        if name == "." || name == ".." {
            continue;
        }
        let (file, status) = open_at(&directory, name.as_ref(), OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
        let is_plain = kind(&status) == FileType::RegularFile && status.st_mode & 0o4 != 0;
        (is_plain && status.st_size as u64 <= MAX_BYTES && files.len() < MAX_FILES).then_some(())?;
        let mut contents = Vec::new();
        File::from(file).take(MAX_BYTES).read_to_end(&mut contents).ok()?;
        files.push(CopiedFile { name, mode: status.st_mode & 0o777, contents });
    }
    Some(files)
}
