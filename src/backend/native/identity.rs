//! Who a sandbox's processes are on the host.
//!
//! For an ordinary user they are that user. Root cannot do the same: even without capabilities, uid 0
//! opens root's files and sockets, writes sysctls and escapes the process limit. So root's sandboxes
//! run under an unprivileged uid, and ID-mapped mounts make the granted directories appear as its own.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, WaitId, WaitIdOptions};

use super::sys::Child;
pub(super) use crate::host::ids::Ids;
use crate::host::ids::{self, IdMap, RESERVED_ID, USER_ID, write_proc};
use crate::plan::Plan;
use crate::sync::lock;

fn without_root(ids: Ids) -> Ids {
    let replace = |id| if id == 0 { RESERVED_ID } else { id };
    Ids { uid: replace(ids.uid), gid: replace(ids.gid) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    /// Programs that think they are root try things that then fail, such as tar's `chown`. So this is 0 only where
    /// root is allowed, and there is no other id for it.
    pub inside: Ids,
    pub on_host: Ids,
    /// The machine's real root started us.
    pub leaves_root: bool,
    /// The other accounts have ids too.
    pub has_range: bool,
}

impl Identity {
    pub fn choose(workspace: Option<&Path>) -> Self {
        if !ids::is_real_root() {
            return Self {
                inside: without_root(Ids::own()),
                on_host: Ids::own(),
                leaves_root: false,
                has_range: false,
            };
        }
        // Another user's workspace needs no mapping, so it works on every file system.
        let owner = workspace.and_then(|path| fs::metadata(path).ok()).map(|metadata| Ids::of(&metadata));
        let ids = without_root(owner.filter(|owner| owner.uid != 0).unwrap_or(Ids::ROOT));
        Self { inside: ids, on_host: ids, leaves_root: true, has_range: false }
    }

    pub fn for_plan(plan: &Plan) -> Self {
        // An image's files have their owners on the disk, so the user's id on the host cannot follow the workspace.
        let usual = Self::choose(plan.project.as_deref().filter(|_| plan.layers.is_none()));
        // It costs a user two more programs, and without it an overlay cannot copy root's directories up.
        let wants_range = plan.allow_root
            || plan.layers.as_ref().is_some_and(|it| it.writable.is_some() || usual.leaves_root);
        let has_range = wants_range && IdMap::get().has_range();
        let inside = match plan.layers {
            _ if plan.allow_root && !has_range => Ids::ROOT,
            Some(_) => Ids::both(USER_ID),
            None => usual.inside,
        };
        Self { inside, has_range, ..usual }
    }

    /// Who stands for root as the owner of files.
    pub fn root(&self) -> Ids {
        if self.has_range { Ids::ROOT } else { self.inside }
    }

    pub fn write_maps(&self, pid: Pid) -> io::Result<()> {
        match self.has_range {
            true => IdMap::get().write(pid, self.inside, self.on_host),
            false => ids::write_single(pid, self.inside, self.on_host),
        }
    }

    /// A user namespace that shows `owner`'s files as the sandbox's, and all others as they are.
    pub fn mapping_from(&self, owner: Ids) -> io::Result<Arc<OwnedFd>> {
        static MADE: Mutex<BTreeMap<(Ids, Ids), Arc<OwnedFd>>> = Mutex::new(BTreeMap::new());
        let mut made = lock(&MADE);
        if let Some(namespace) = made.get(&(owner, self.on_host)) {
            return Ok(namespace.clone());
        }
        let child = Child::hold_user_namespace()?;
        let namespace = write_proc(child.pid, "uid_map", &exchange(owner.uid, self.on_host.uid))
            .and_then(|()| write_proc(child.pid, "gid_map", &exchange(owner.gid, self.on_host.gid)))
            .and_then(|()| fs::File::open(format!("/proc/{}/ns/user", child.pid)).map(OwnedFd::from));
        let any_child = WaitIdOptions::from_bits_retain(libc::__WALL as u32) | WaitIdOptions::EXITED;
        let _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::PidFd(child.pidfd.as_fd()), any_child)
        });
        Ok(made.entry((owner, self.on_host)).or_insert(Arc::new(namespace?)).clone())
    }
}

/// An id map in which `a` and `b` change places.
fn exchange(a: u32, b: u32) -> String {
    let (low, high) = (a.min(b), a.max(b));
    let ranges = match high - low {
        0 => vec![(0, 0, u32::MAX)],
        gap => vec![
            (0, 0, low),
            (low, high, 1),
            (low + 1, low + 1, gap - 1),
            (high, low, 1),
            (high + 1, high + 1, u32::MAX - high - 1),
        ],
    };
    ids::map_text(&ranges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exchange_maps_every_id_once() {
        assert_eq!(exchange(0, 5), "0 5 1\n1 1 4\n5 0 1\n6 6 4294967289\n");
        assert_eq!(exchange(7, 7), "0 0 4294967295\n");
    }
}
