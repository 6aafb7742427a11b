//! Undoes a list of changes in a directory.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::compare::Change;
use super::report::listed;
use super::stamps::Stamp;
use super::store::Objects;
use super::tree::Node;
use super::workspace::Workspace;
use super::writer::Writer;
use crate::error::{Error, ErrorCode, describe};
use crate::progress::Progress;

/// Goes on past a path that fails, and returns those that did.
pub(super) fn apply(
    workspace: &Workspace,
    objects: &Objects,
    changes: &[Change],
    progress: &Progress,
) -> Vec<(PathBuf, io::Error)> {
    let (mut writer, mut failures) = (Writer::new(workspace), Vec::new());
    progress.counting("restoring");
    for Change { path, stamp, .. } in changes.iter().rev().filter(|change| change.is_in_the_way()) {
        let outcome = writer.expect(path, *stamp).and_then(|()| writer.remove(path));
        failures.extend(outcome.err().map(|error| (path.clone(), error)));
        progress.count(1, 0);
    }
    for Change { path, then, stamp, .. } in changes {
        let outcome = match then {
            None | Some(Node::LeftOut(_)) => continue,
            Some(Node::Directory { mode, .. }) => writer.directory(path, *mode),
            Some(node) => writer.expect(path, *stamp).and_then(|()| match node {
                Node::File { mode, content, .. } => writer.file(path, *mode, |file| {
                    objects.copy_to(content, file, progress)?;
                    outdate_bytecode(path, file, *stamp)
                }),
                Node::Link { target } => writer.link(path, target),
                Node::Pipe { mode } => writer.pipe(path, *mode),
                _ => Ok(()),
            }),
        };
        failures.extend(outcome.err().map(|error| (path.clone(), error)));
        progress.count(1, 0);
    }
    failures.extend(workspace.settle());
    failures
}

/// Python trusts a module's bytecode while the source has the same size, and the same time to the second.
fn outdate_bytecode(path: &Path, file: &File, replaced: Option<Stamp>) -> io::Result<()> {
    let Some(replaced) = replaced.filter(|_| path.extension().is_some_and(|it| it == "py")) else {
        return Ok(());
    };
    let new = Stamp::of(&rustix::fs::fstat(file)?);
    if (new.size, new.second()) != (replaced.size, replaced.second()) {
        return Ok(());
    }
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(new.second() + 1))
}

pub(super) fn explain(failures: &[(PathBuf, io::Error)]) -> Option<Error> {
    let (first, error) = failures.first()?;
    let others = listed(failures.iter().map(|(path, _)| path).filter(|path| *path != first));
    let others = others.map(|paths| format!(", nor {paths}")).unwrap_or_default();
    Some(
        ErrorCode::Io
            .because(format!("cannot restore {} ({}){others}", first.display(), describe(error)))
            .advise("all else was restored; remove the cause, and restore again"),
    )
}
