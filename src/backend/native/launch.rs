//! The parent's part in running a plan.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags};
use rustix::process::{Signal, WaitId, WaitIdOptions};

use super::cgroup::Cgroup;
use super::executor::{self, Failure, Resources};
use super::failure::SetupError;
use super::identity::{Identity, Ids};
use super::step::{Origin, Ownership, Step};
use super::sys::Child;

/// Runs `steps` in a child in new `namespaces`, and returns once it has executed the guest or exited.
/// With it come the sockets that the steps offered.
pub(super) fn run(
    steps: &[Step],
    namespaces: i32,
    identity: &Identity,
    cgroup: Option<&Cgroup>,
    resources: Resources<'_>,
) -> Result<(Child, Vec<OwnedFd>), SetupError> {
    let trees = if identity.leaves_root { clone_trees(steps, identity)? } else { Vec::new() };
    let resources = Resources { trees: &trees, ..resources };
    let guest = resources
        .guest
        .iter()
        .flat_map(|(program, descriptors)| descriptors.iter().chain([program]).copied());
    let kept = trees.iter().flatten().map(AsFd::as_fd).chain(guest).chain(resources.sandbox);
    let mut keep: Vec<RawFd> = kept.map(|fd| fd.as_raw_fd()).collect();
    keep.sort_unstable();

    let mut body = |socket: BorrowedFd<'_>| executor::run(steps, &resources, &keep, socket);
    let supervise = |child: &Child, socket: BorrowedFd<'_>| {
        if namespaces & libc::CLONE_NEWUSER != 0 {
            identity.write_maps(child.pid).map_err(|errno| SetupError::IdMaps(errno.into()))?;
        }
        cgroup.map(|it| it.admit(child.pid)).transpose().map_err(|errno| SetupError::Cgroup(errno.into()))?;
        rustix::net::send(socket, &[1], SendFlags::NOSIGNAL)
            .map_err(|errno| SetupError::Namespaces(errno.into()))?;
        match listen(socket).map_err(|errno| SetupError::Descriptors(errno.into()))? {
            (_, Some(Failure { step, errno })) => {
                Err(SetupError::Step(Box::new(steps[step].clone()), errno.into()))
            }
            (sockets, None) => Ok(sockets),
        }
    };
    let (child, outcome) = Child::spawn(namespaces, &mut body, supervise)
        .map_err(|errno| SetupError::Namespaces(errno.into()))?;
    if outcome.is_err() {
        kill_and_collect(child.pidfd.as_fd());
    }
    outcome.map(|sockets| (child, sockets))
}

/// Takes the child's messages until it has gone or has executed the guest.
fn listen(socket: BorrowedFd<'_>) -> rustix::io::Result<(Vec<OwnedFd>, Option<Failure>)> {
    let mut sockets = Vec::new();
    loop {
        let (mut report, mut space) = ([0; 16], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            rustix::net::recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut report)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let received = rustix::io::retry_on_intr(receive)?;
        match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(offered)) => sockets.extend(offered),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => return Err(rustix::io::Errno::MFILE),
            _ => return Ok((sockets, Failure::decode(&report[..received.bytes]))),
        }
    }
}

/// For a guest, this returns only when every process in its namespace is gone.
pub(super) fn kill_and_collect(pidfd: BorrowedFd<'_>) {
    // Either call fails only if the process is gone and collected already.
    let _ = rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
    let _ =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(pidfd), WaitIdOptions::EXITED));
}

/// Root clones the host's trees itself: only it can map their ids, and the child's uid may not be
/// able to reach them.
fn clone_trees(steps: &[Step], identity: &Identity) -> Result<Vec<Option<OwnedFd>>, SetupError> {
    let clone = |step: &Step| {
        let (Step::Bind { origin: Origin::Host(source, ownership), flags, .. }
        | Step::Rebind { origin: Origin::Host(source, ownership), flags, .. }) = step
        else {
            return Ok(None);
        };
        let path = || PathBuf::from(OsStr::from_bytes(source.as_bytes()));
        let failed = |error: io::Error| SetupError::Tree(path(), error);
        let source = File::from(executor::open_source(source).map_err(|errno| failed(errno.into()))?);
        let metadata = source.metadata().map_err(failed)?;
        let mapped = metadata.uid() != identity.on_host.uid
            && match ownership {
                Ownership::Unchanged => false,
                Ownership::OwnerIfPrivate => crate::backend::is_private(&metadata),
                Ownership::Owner => true,
            };
        if !mapped {
            return executor::clone_tree(source.as_fd(), *flags, None)
                .map(Some)
                .map_err(|errno| failed(errno.into()));
        }
        let mapping = identity.mapping_from(Ids::of(&metadata)).map_err(SetupError::Namespaces)?;
        let tree = executor::clone_tree(source.as_fd(), *flags, Some(mapping.as_fd()));
        tree.map(Some).map_err(|errno| SetupError::MappedTree(path(), errno.into()))
    };
    // Where user namespaces are forbidden, say that, and not that a mount was refused.
    steps.iter().map(clone).collect::<Result<_, _>>().map_err(|error| {
        let root = Ids { uid: 0, gid: 0 };
        identity.mapping_from(root).err().map_or(error, SetupError::Namespaces)
    })
}
