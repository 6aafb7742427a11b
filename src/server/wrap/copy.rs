//! A server's own files, for a sandbox that cannot see the host's.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::arguments::is_executable;
use crate::error::{Error, Result};
use crate::host::store::{Scratch, Store};
use crate::host::toolchains::Finder;
use crate::policy::{Policy, paths};

/// The directory of the scratch space that holds each file under its whole path.
pub(super) const COPY: &str = "program";

/// Copies what a sandbox on the host would be shown for these programs.
pub(super) fn copy_of(programs: &[PathBuf], policy: &Policy) -> Result<Option<Scratch>> {
    let home = paths::resolve_partly(&paths::home().unwrap_or_default()).0.real;
    let untrusted = policy.untrusted();
    let mut finder = Finder::new(&untrusted, &home, &home, &|_| false);
    programs.iter().for_each(|program| finder.add_program(program));
    if let Some((root, kind)) = finder.exposure.found.first_key_value() {
        return Err(Error::invalid(format!(
            "{} is a {kind} toolchain of this host, and would not run in an image",
            root.display()
        ))
        .advise(
            "name the image's own interpreter and add --package, use uvx or npx, or use --backend native",
        ));
    }
    if finder.exposure.binds.is_empty() {
        return Ok(None);
    }
    let scratch = Store::locate()?.scratch()?;
    for source in finder.exposure.binds.values().map(|it| &it.real) {
        let target = scratch.path.join(COPY).join(source.strip_prefix("/").unwrap_or(source));
        copy_tree(source, &target, &scratch.path)
            .map_err(|error| Error::io(format!("copy {}", source.display()), error))?;
    }
    Ok(Some(scratch))
}

/// Whatever user the image has can read the copy. `top` keeps others out.
fn copy_tree(source: &Path, target: &Path, top: &Path) -> io::Result<()> {
    let open_up = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
    if let Some(parent) = target.parent().filter(|parent| !parent.exists()) {
        fs::create_dir_all(parent)?;
        parent.ancestors().take_while(|it| *it != top).try_for_each(|it| open_up(it, 0o755))?;
    }
    let metadata = source.symlink_metadata()?;
    if target.symlink_metadata().is_ok() && !metadata.is_dir() {
        Ok(())
    } else if metadata.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(source)?, target)
    } else if metadata.is_dir() {
        if target.symlink_metadata().is_err() {
            fs::create_dir(target).and_then(|()| open_up(target, 0o755))?;
        }
        fs::read_dir(source)?
            .try_for_each(|it| it.and_then(|it| copy_tree(&it.path(), &target.join(it.file_name()), top)))
    } else if metadata.is_file() {
        fs::copy(source, target)?;
        open_up(target, if is_executable(source) { 0o755 } else { 0o644 })
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_directory_is_copied_too() {
        let (source, top) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::create_dir(source.path().join("empty")).unwrap();
        let target = top.path().join("a/b");
        copy_tree(source.path(), &target, top.path()).unwrap();
        assert_eq!(target.join("empty").metadata().unwrap().permissions().mode() & 0o777, 0o755);
    }
}
