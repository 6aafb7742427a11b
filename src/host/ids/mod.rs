//! The ids that the accounts of a sandbox have on the host.
//!
//! The default account is the user. Every other account has the id at its own number in a range: the user's
//! subordinate ids, or a fixed range if root starts Tideyard. A user without a range has one id, which owns all.
//!
//! An image's ids above the range become `nobody`. `newuidmap` slows a launch, so an ordinary user's sandbox runs it
//! only under `--allow-root`, or on an image that has files for the default account to write. Otherwise root's files
//! appear as `nobody`'s. Root inside can write a directory of the host's only if that has the user's uid and primary
//! group.

mod trees;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use rustix::process::Pid;

use crate::error::{ErrorCode, Result};
pub(crate) use crate::guest::wire::{Graft, Owner};
#[cfg(feature = "images")]
pub(crate) use trees::TreeReader;

/// The uid and gid of the default account in an image.
pub(crate) const USER_ID: u32 = 1000;
/// What root's sandboxes run as. It is in a range that neither distributions nor systemd assign, and low
/// enough for every archive format.
pub(crate) const RESERVED_ID: u32 = 65529;

pub(crate) const UNMAPPED_REMEDY: &str = "newuidmap and newgidmap must be set-uid or have their capabilities, and take only \
                                          a user in their primary group; or remove this user's lines from /etc/subuid, and \
                                          do with one id";

const RANGE_LENGTH: u32 = 1 << 16;
/// Above what useradd, LXD and systemd hand out to containers, and below 2^31, which some programs take as negative.
const ROOTS_RANGE: u32 = 0x7459_0000;
/// Not the `PATH`, on which a sandbox may be able to put a program.
const PROGRAM_DIRECTORIES: [&str; 4] = ["/usr/bin", "/bin", "/usr/local/bin", "/run/wrappers/bin"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ids {
    pub uid: u32,
    pub gid: u32,
}

impl Ids {
    pub const ROOT: Self = Self::both(0);

    pub const fn both(id: u32) -> Self {
        Self { uid: id, gid: id }
    }

    pub fn own() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    pub fn of(metadata: &fs::Metadata) -> Self {
        Self { uid: metadata.uid(), gid: metadata.gid() }
    }
}

/// /proc/sys belongs to the machine's root, who has another number in a rootless container.
pub(crate) fn is_real_root() -> bool {
    Ids::own().uid == 0 && !fs::metadata("/proc/sys").is_ok_and(|metadata| metadata.uid() != 0)
}

#[derive(Debug)]
pub(crate) enum IdMap {
    /// The machine's root may map any id.
    Root,
    /// With where the ranges start, and `newuidmap` and `newgidmap`.
    Subordinate { start: Ids, programs: [PathBuf; 2] },
    /// With why there is no range, and the remedy.
    One { reason: String, remedy: String },
}

impl IdMap {
    pub fn get() -> &'static Self {
        static MAP: OnceLock<IdMap> = OnceLock::new();
        MAP.get_or_init(|| if is_real_root() { Self::Root } else { Self::of_user() })
    }

    fn of_user() -> Self {
        let (uid, accounts) =
            (Ids::own().uid.to_string(), fs::read_to_string("/etc/passwd").unwrap_or_default());
        let listed = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid));
        // An account of a directory service is in no file. `newuidmap` checks the name.
        let name = listed.and_then(|line| line.split(':').next()).map(String::from);
        let name = name.or_else(|| std::env::var("USER").ok()).unwrap_or(uid.clone());
        let start = |file| range_start(&fs::read_to_string(file).ok()?, [&name, &uid]);
        let find =
            |name| PROGRAM_DIRECTORIES.iter().map(|it| Path::new(it).join(name)).find(|it| it.exists());
        let one = |reason: &str, remedy: String| Self::One { reason: reason.into(), remedy };
        match (start("/etc/subuid").zip(start("/etc/subgid")), find("newuidmap").zip(find("newgidmap"))) {
            (None, _) => one("/etc/subuid and /etc/subgid give this user no 65,536 subordinate ids", {
                let [uids, gids] = ["/etc/subuid", "/etc/subgid"]
                    .map(|file| free_range(&fs::read_to_string(file).unwrap_or_default()));
                format!("add some with `sudo usermod --add-subuids {uids} --add-subgids {gids} {name}`")
            }),
            (_, None) => one("newuidmap is missing", "install the package uidmap, or shadow-utils".into()),
            _ if rustix::thread::no_new_privs() == Ok(true) => one(
                "Tideyard runs with no-new-privileges, under which newuidmap cannot work",
                "start it without that, as with NoNewPrivileges=no in a systemd unit".into(),
            ),
            (Some((uid, gid)), Some(programs)) => {
                Self::Subordinate { start: Ids { uid, gid }, programs: programs.into() }
            }
        }
    }

    /// A file name that differs wherever the owners on disk would.
    pub fn key(&self) -> String {
        let own = Ids::own();
        match self {
            Self::Root => "root".into(),
            Self::Subordinate { start, .. } => format!("{}.{}+{}.{}", own.uid, own.gid, start.uid, start.gid),
            Self::One { .. } => format!("{}.{}", own.uid, own.gid),
        }
    }

    pub fn has_range(&self) -> bool {
        !matches!(self, Self::One { .. })
    }

    pub fn require_range(&self, what: &str) -> Result<()> {
        let Self::One { reason, remedy } = self else { return Ok(()) };
        Err(ErrorCode::Unsupported
            .because(format!("{what} takes subordinate ids, and {reason}"))
            .advise(remedy))
    }

    /// Gives a new user namespace every id that there is. The user is `inside` there, and `on_host` here.
    pub fn write(&self, pid: Pid, inside: Ids, on_host: Ids) -> io::Result<()> {
        let maps =
            |start: Ids| [map(inside.uid, on_host.uid, start.uid), map(inside.gid, on_host.gid, start.gid)];
        match self {
            Self::One { .. } => write_single(pid, inside, on_host),
            Self::Root => (["uid_map", "gid_map"].into_iter().zip(maps(Ids::both(ROOTS_RANGE))))
                .try_for_each(|(file, map)| write_proc(pid, file, &map)),
            Self::Subordinate { start, programs } => {
                let spawn = |(program, map): (&PathBuf, String)| {
                    let mut command = Command::new(program);
                    command.arg(pid.to_string()).args(map.split_whitespace()).env_clear();
                    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
                };
                // Side by side, and both are collected whatever happens.
                let running = Vec::from_iter(programs.iter().zip(maps(*start)).map(spawn));
                Vec::from_iter(running.into_iter().map(|it| output_of(it?).map(drop))).into_iter().collect()
            }
        }
    }

    /// The ids that an image has for a file's owners on the host, where they are in the range or the user's.
    pub fn in_image(&self, on_host: Ids) -> Option<Ids> {
        let (start, user) = match self {
            Self::Root => (Ids::both(ROOTS_RANGE), Ids::both(RESERVED_ID)),
            Self::Subordinate { start, .. } => (*start, Ids::own()),
            Self::One { .. } => return None,
        };
        let number = |id: u32, start, user| match id == user {
            true => Some(USER_ID),
            false => id.checked_sub(start).filter(|it| *it < RANGE_LENGTH),
        };
        Some(Ids {
            uid: number(on_host.uid, start.uid, user.uid)?,
            gid: number(on_host.gid, start.gid, user.gid)?,
        })
    }
}

/// Maps the user alone, which takes no privilege and no other program.
pub(crate) fn write_single(pid: Pid, inside: Ids, on_host: Ids) -> io::Result<()> {
    // Root's child drops its groups itself; anyone else must renounce that first.
    if on_host == Ids::own() {
        write_proc(pid, "setgroups", "deny")?;
    }
    write_proc(pid, "uid_map", &format!("{} {} 1", inside.uid, on_host.uid))?;
    write_proc(pid, "gid_map", &format!("{} {} 1", inside.gid, on_host.gid))
}

pub(crate) fn write_proc(pid: Pid, name: &str, text: &str) -> io::Result<()> {
    fs::File::options().write(true).open(format!("/proc/{pid}/{name}"))?.write_all(text.as_bytes())
}

/// Its stdout, or as an error its stderr.
fn output_of(child: Child) -> io::Result<Vec<u8>> {
    let output = child.wait_with_output()?;
    match String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("tideyard-guest: ") {
        _ if output.status.success() => Ok(output.stdout),
        "" => Err(io::Error::other(output.status.to_string())),
        words => Err(io::Error::other(words)),
    }
}

/// The first range in the text of /etc/subuid that is long enough, and is for one of these names.
fn range_start(text: &str, names: [&str; 2]) -> Option<u32> {
    text.lines().find_map(|line| {
        let [name, start, length] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
        let start = start.parse::<u32>().ok().filter(|it| it.checked_add(RANGE_LENGTH).is_some())?;
        (names.contains(&name) && length.parse::<u64>().ok()? >= RANGE_LENGTH.into()).then_some(start)
    })
}

/// As `usermod` takes it, and above all in the text of /etc/subuid. Two users of one range could reach each other's files.
fn free_range(text: &str) -> String {
    let end = |line: &str| {
        let mut numbers = line.trim().split(':').skip(1).map(|it| it.parse::<u32>().ok().map(u64::from));
        Some(numbers.next()?? + numbers.next()??)
    };
    let start = text.lines().filter_map(end).fold(100_000, u64::max);
    format!("{start}-{}", start + u64::from(RANGE_LENGTH) - 1)
}

/// The text of an id map: the range from `start` on, but for the user's own id.
fn map(inside: u32, on_host: u32, start: u32) -> String {
    let (below, above) = (inside.min(RANGE_LENGTH), inside.saturating_add(1).min(RANGE_LENGTH));
    let ranges = [
        (0, start, below),
        (inside, on_host, 1),
        (above, start + above, RANGE_LENGTH - above),
        // A sandbox whose user has another number can make files with this id, and a job must reach those too.
        (RANGE_LENGTH, start + USER_ID, u32::from(inside == USER_ID)),
    ];
    map_text(&ranges)
}

/// As `uid_map` takes it, from each range's first id inside, its first id outside, and its length.
pub(crate) fn map_text(ranges: &[(u32, u32, u32)]) -> String {
    ranges
        .iter()
        .filter(|range| range.2 > 0)
        .map(|(from, to, count)| format!("{from} {to} {count}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_keeps_their_id_wherever_it_lies() {
        assert_eq!(map(1000, 501, 100_000), "0 100000 1000\n1000 501 1\n1001 101001 64535\n65536 101000 1\n");
        assert_eq!(map(70_000, 70_000, 100_000), "0 100000 65536\n70000 70000 1\n");
    }

    #[test]
    fn a_range_that_is_too_short_is_passed_over() {
        let text = "other:100000:65536\nme:200000:1000\r\n501:300000:65536";
        assert_eq!(range_start(text, ["me", "501"]), Some(300_000));
        assert_eq!(range_start(text, ["me", "502"]), None);
    }
}
