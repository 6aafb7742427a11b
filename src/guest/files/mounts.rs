//! The mounts that this process sees.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

const REMOTE_KINDS: [&str; 7] = ["9p", "autofs", "ceph", "cifs", "fuse", "nfs", "smb"];

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub path: PathBuf,
    pub is_writable: bool,
    /// Its server or daemon may be gone, and any call on it would then hang.
    pub is_remote: bool,
}

pub fn read() -> io::Result<Vec<Mount>> {
    Ok(fs::read("/proc/self/mountinfo")?.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ').skip(4);
    // White space and backslashes come as a backslash and three octal digits.
    let mut pieces = fields.next()?.split(|byte| *byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    let is_writable = fields.next()?.starts_with(b"rw");
    let kind = fields.skip_while(|field| *field != b"-").nth(1)?;
    let is_remote = REMOTE_KINDS.iter().any(|start| kind.starts_with(start.as_bytes()));
    Some(Mount { path: OsString::from_vec(path).into(), is_writable, is_remote })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_unescaped() {
        let mount = parse(br"36 35 98:0 / /a\040b\134040 ro,noatime master:1 - fuse.sshfs a:/ rw");
        assert_eq!(mount, Some(Mount { path: r"/a b\040".into(), is_writable: false, is_remote: true }));
    }
}
