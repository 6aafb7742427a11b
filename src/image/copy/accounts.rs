//! An image's users and groups.

use super::super::fetch::unusable;
use super::super::unpack::at;
use super::tree::{ImageFiles, Tree};
use crate::error::{Error, Result};
use crate::host::ids::{IdMap, USER_ID};

const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;

#[cfg(feature = "serve")]
impl super::Image {
    /// The text of its /etc/passwd.
    pub fn accounts(&self) -> Result<String> {
        let path = std::path::Path::new("/etc/passwd");
        let text = ImageFiles::open(self).and_then(|mut files| files.read_small(path, MAX_ACCOUNTS_BYTES));
        let text = text.map_err(|error| unusable(&at(path, &error)))?;
        Ok(String::from_utf8_lossy(&text.unwrap_or_default()).into())
    }
}

/// Without a group, a name has its account's, and a number the same number.
pub(super) fn look_up_owner(files: &mut ImageFiles, owner: &str) -> Result<(u32, u32)> {
    let mut ids = |name: &str, file: &str| -> Result<(u32, u32)> {
        if let Some(id) = name.parse::<u32>().ok().or((name == "root").then_some(0)) {
            return Ok((id, id));
        }
        let text = files
            .read_small(file.as_ref(), MAX_ACCOUNTS_BYTES)
            .map_err(|error| unusable(&at(file.as_ref(), &error)))?;
        let text = String::from_utf8_lossy(text.as_deref().unwrap_or_default());
        let found = text.lines().find_map(|line| {
            let mut fields =
                line.strip_prefix(name)?.strip_prefix(':')?.split(':').skip(1).map(str::parse::<u32>);
            let id = fields.next()?.ok()?;
            Some((id, fields.next().and_then(Result::ok).unwrap_or(id)))
        });
        found.ok_or_else(|| {
            Error::invalid(format!("the image's {file} has no {name:.64}"))
                .advise("add it first, or give its number")
        })
    };
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, gid) = ids(user, "/etc/passwd")?;
    let gid = if group.is_empty() { gid } else { ids(group, "/etc/group")?.0 };
    if ![uid, gid].iter().all(|id| [0, USER_ID].contains(id)) {
        IdMap::get().require_range(&format!("giving files to {owner:.64}"))?;
    }
    Ok((uid, gid))
}
