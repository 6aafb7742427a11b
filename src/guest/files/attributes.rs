//! Gives a file that replaces another that one's owner, extended attributes, ACL and mode.

use std::ffi::CStr;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::sys::{self, Subject};

/// These belong to the old contents, and the kernel drops or renews them at any write.
const TIED_TO_CONTENTS: [&CStr; 3] = [c"security.capability", c"security.ima", c"security.evm"];

/// Fails if anything could not be carried over, as when the old file is another user's.
pub fn copy(from: &Path, old: &Metadata, to: &File) -> io::Result<()> {
    let new = to.metadata()?;
    if (new.uid(), new.gid()) != (old.uid(), old.gid()) {
        std::os::unix::fs::fchown(to, Some(old.uid()), Some(old.gid()))?;
    }
    let (wanted, present) = (sys::attributes(Subject::Path(from))?, sys::attributes(Subject::File(to))?);
    let is_kept = |name: &CStr| !TIED_TO_CONTENTS.contains(&name);
    // The directory's default ACL has been applied to the new file.
    for name in present.keys().filter(|name| is_kept(name) && !wanted.contains_key(*name)) {
        sys::change_attribute(to, name, None)?;
    }
    for (name, value) in
        wanted.iter().filter(|(name, value)| is_kept(name) && present.get(*name) != Some(value))
    {
        sys::change_attribute(to, name, Some(value))?;
    }
    // The kernel drops the set-id bits too when a file is written.
    to.set_permissions(Permissions::from_mode(old.mode() & 0o1777))
}
