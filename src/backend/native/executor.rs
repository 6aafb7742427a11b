//! Runs a list of steps in the cloned child.
//!
//! The child shares the memory of a host that has threads, so nothing here allocates, locks or panics.

use std::ffi::CStr;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySets, ThreadNameSpaceType, UnshareFlags};

use super::control::{self, Message};
use super::identity::Ids;
use super::landlock::{self, Rights};
use super::netlink::Messages;
use super::step::{MountPoint, Node, Origin, STAGE, Step, Transport};
use super::sys;

/// What a step fails with when the parent has given up.
pub(super) const ABANDONED: Errno = Errno::CANCELED;

struct Executor<'a> {
    host: BorrowedFd<'a>,
    root: Option<OwnedFd>,
    /// The sandbox's root, while the stage has its place.
    set_aside: Option<OwnedFd>,
    /// The directory in which the last node was made, or the mount point that was last found. The next step often
    /// needs it too.
    opened: Option<(&'a CStr, OwnedFd)>,
    /// The one that is not in force.
    umask: Mode,
}

/// The parts of a list of steps after the first. The parent sets each before it lets the child past the
/// `AwaitHost` that ends the one before.
pub(super) type Later = [OnceLock<Vec<Step>>; 3];

/// All the steps. A part is looked at only when the iterator gets there.
pub(super) fn steps<'a>(first: &'a [Step], later: &'a Later) -> impl Iterator<Item = &'a Step> {
    first.iter().chain(later.iter().filter_map(OnceLock::get).flatten())
}

/// The child's whole life.
pub(super) fn run(first: &[Step], later: &Later, host: BorrowedFd<'_>) -> Result<()> {
    let mut executor =
        Executor { host, root: None, set_aside: None, opened: None, umask: Mode::WGRP | Mode::WOTH };
    let mut last = Ok(());
    for (step, action) in (0..).zip(steps(first, later)) {
        if matches!(action, Step::Otherwise(_)) && last.is_ok() {
            continue;
        }
        last = executor.perform(action);
        if let Err(errno) = last {
            control::send(host, &Message::Failed { step, errno })?;
            if !matches!(action, Step::Optional(_)) {
                return Err(errno);
            }
        }
    }
    Ok(())
}

impl<'a> Executor<'a> {
    fn perform(&mut self, step: &'a Step) -> Result<()> {
        match step {
            Step::Unshare(namespaces) => sys::unshare(*namespaces),
            Step::AwaitHost => control::receive(self.host)?.map(drop).ok_or(ABANDONED),
            Step::BecomeUser(ids) => rustix::thread::set_thread_groups(&[]).and_then(|()| become_user(*ids)),
            Step::NewSession => rustix::process::setsid().map(drop),
            Step::BindToCores(cores) => rustix::thread::sched_setaffinity(None, cores),
            Step::SetHostname(name) => rustix::system::sethostname(name.as_bytes()),
            Step::ConfigureLoopback(messages) => configure(None, messages),
            Step::Offer(transport, address) => self.offer(*transport, address),
            Step::Redirect { rules, route, listener, proxies, required } => {
                match configure(Some(rustix::net::netlink::NETFILTER), rules) {
                    Ok(()) => configure(None, route).and_then(|()| self.offer(Transport::Tcp, listener)),
                    Err(errno) if *required => Err(errno),
                    // Without the listener the gateway is a proxy, which lets no more through, only fewer programs.
                    Err(_) => proxies.iter().try_for_each(|address| self.offer(Transport::Tcp, address)),
                }
            }
            Step::EnterNetwork => {
                let namespaces = ThreadNameSpaceType::USER | ThreadNameSpaceType::NETWORK;
                rustix::thread::move_into_thread_name_spaces(self.supplied()?.as_fd(), namespaces)
            }
            Step::AddRedirects(rules) => configure(Some(rustix::net::netlink::NETFILTER), rules),
            Step::Sysctl(path, value) => {
                let root = self.root.as_ref().ok_or(Errno::BADF)?;
                let file = rustix::fs::openat(root, *path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
                // None of them confines.
                let _ = file.and_then(|file| rustix::io::write(file, value.as_bytes()));
                Ok(())
            }
            Step::NewRoot(options) => {
                let root = new_mount(c"tmpfs", options, libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV)?;
                // On top of the old root, it hides nothing: absolute paths go on starting underneath.
                rustix::mount::move_mount(&root, c"", CWD, c"/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
                (self.root, self.opened) = (Some(root), None);
                Ok(())
            }
            Step::Make { parent, name, node } => {
                let known = self.opened.take().filter(|(path, _)| *path == parent.as_c_str());
                let directory = known.map_or_else(|| self.open(parent), |(_, directory)| Ok(directory))?;
                make(self.opened.insert((parent, directory)).1.as_fd(), name, node)
            }
            Step::MakeIfMissing { path, steps } => match self.open(path) {
                Ok(found) => {
                    self.opened = Some((path.as_c_str(), found));
                    Ok(())
                }
                Err(_) => steps.iter().try_for_each(|step| self.perform(step)),
            },
            Step::Bind { origin, target, flags } => self.attach(self.tree(origin, *flags)?, target),
            Step::Mount { kind, options, target, flags } => {
                self.attach(new_mount(kind, options, *flags)?, target)
            }
            Step::ImageRoot { options, target, has_set_id } => {
                rustix::process::fchdir(self.root.as_ref().ok_or(Errno::BADF)?)?;
                let flags =
                    MountFlags::NODEV | if *has_set_id { MountFlags::empty() } else { MountFlags::NOSUID };
                // Unlike the newer calls, this one takes more than 256 bytes of layers on every kernel.
                rustix::mount::mount(c"overlay", relative(target)?, c"overlay", flags, options.as_c_str())?;
                (self.root, self.opened) = (Some(self.open(target)?), None);
                Ok(())
            }
            Step::OpenUmask | Step::RestoreUmask => {
                self.umask = rustix::process::umask(self.umask);
                Ok(())
            }
            Step::Own { path, owner, mode } => {
                let (root, path) = (self.root.as_ref().ok_or(Errno::BADF)?, relative(path)?);
                let (uid, gid) = (Uid::from_raw_unchecked(owner.uid), Gid::from_raw_unchecked(owner.gid));
                rustix::fs::chownat(root, path, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
                rustix::fs::chmodat(root, path, Mode::from_raw_mode(*mode), AtFlags::empty())
            }
            Step::Stage(options) => {
                let stage = new_mount(c"tmpfs", options, libc::MOUNT_ATTR_NOSUID)?;
                rustix::mount::move_mount(&stage, c"", CWD, STAGE, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
                (self.set_aside, self.opened) = (self.root.replace(stage), None);
                Ok(())
            }
            Step::Unstage => {
                (self.root, self.opened) = (self.set_aside.take(), None);
                Ok(())
            }
            Step::Optional(step) => self.perform(step).inspect_err(|_| {
                // Or a later step would take the bare mount point for what should have been mounted there.
                if let (Step::Mount { target, .. }, Some(root)) = (&**step, &self.root) {
                    let _ = relative(target).map(|it| rustix::fs::unlinkat(root, it, AtFlags::REMOVEDIR));
                }
            }),
            Step::Otherwise(step) => self.perform(step),
            Step::IfPresent(step) => match self.perform(step) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
                outcome => outcome,
            },
            Step::Seal(target) => {
                sys::restrict_mount(self.open(target)?.as_fd(), libc::MOUNT_ATTR_RDONLY, None, false)
            }
            Step::PivotRoot => {
                rustix::process::fchdir(self.root.as_ref().ok_or(Errno::BADF)?)?;
                rustix::process::pivot_root(c".", c".")?;
                rustix::mount::unmount(c".", UnmountFlags::DETACH)
            }
            Step::DropPrivileges => {
                sys::drop_capability_bounds(0).and_then(|()| rustix::thread::set_no_new_privs(true))
            }
            Step::KeepPrivileges { root, guest } => {
                let held = rustix::thread::capabilities(None)?;
                rustix::thread::set_capabilities(None, CapabilitySets { inheritable: *guest, ..held })?;
                guest
                    .iter()
                    .try_for_each(|it| rustix::thread::configure_capability_in_ambient_set(it, true))?;
                sys::drop_capability_bounds(root.bits())
            }
            Step::Landlock { abi, rules } => self.landlock(*abi, rules),
            Step::Seccomp(filter) => sys::load_filter(filter),
            Step::Execute => {
                let next = || self.supplied();
                let descriptors = [next()?, next()?, next()?, next()?, next()?];
                let program = next()?;
                // Their numbers may be among those that the guest gets.
                (self.root, self.opened) = (None, None);
                sys::execute(program, c"tideyard-guest", descriptors)
            }
            Step::Rebind { origin, target, flags, make } => {
                self.rebind(origin, target, *flags, make.as_ref())
            }
            Step::Cover(owner, steps) => super::cover::perform(self.supplied()?.as_fd(), *owner, steps),
        }
    }

    fn offer(&self, transport: Transport, address: &SocketAddrV4) -> Result<()> {
        let kind = if transport == Transport::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            kind,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        rustix::net::bind(&socket, address)?;
        if transport == Transport::Tcp {
            rustix::net::listen(&socket, i32::MAX)?;
        }
        control::send(self.host, &Message::Descriptor(socket.as_fd()))
    }

    fn supplied(&self) -> Result<OwnedFd> {
        match control::receive(self.host)? {
            Some(Message::Descriptor(fd)) => Ok(fd),
            _ => Err(ABANDONED),
        }
    }

    /// Opens a path in the sandbox. A lasting home holds whatever the last run left, so no link is
    /// followed; one at the very end is opened itself.
    fn open(&self, path: &CStr) -> Result<OwnedFd> {
        open_exactly(self.root.as_ref().ok_or(Errno::BADF)?.as_fd(), relative(path)?)
    }

    fn tree(&self, origin: &Origin, flags: u64) -> Result<OwnedFd> {
        let source = match origin {
            Origin::Supplied(..) => return self.supplied(),
            Origin::Host(path) => open_source(path)?,
            Origin::Inside(path) => self.open(path)?,
        };
        clone_tree(source.as_fd(), flags, None)
    }

    fn attach(&mut self, tree: OwnedFd, target: &CStr) -> Result<()> {
        // Like `open`, these flags follow no link at the end.
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        match self.opened.as_ref().and_then(|(path, place)| Some((place, name_in(path, target)?))) {
            Some((place, name)) => rustix::mount::move_mount(tree, c"", place, name, flags)?,
            None => rustix::mount::move_mount(tree, c"", self.open(target)?, c"", flags)?,
        }
        // The mount may have come to lie over it.
        self.opened.take_if(|(path, _)| path.to_bytes().starts_with(target.to_bytes()));
        Ok(())
    }

    fn landlock(&self, abi: u32, rules: &[(std::ffi::CString, Rights)]) -> Result<()> {
        let ruleset = sys::landlock_ruleset(landlock::handled_rights(abi), landlock::scopes(abi))?;
        for (path, rights) in rules {
            sys::landlock_allow(ruleset.as_fd(), self.open(path)?.as_fd(), rights.bits(abi))?;
        }
        sys::landlock_enforce(ruleset.as_fd())
    }

    fn rebind(
        &mut self,
        origin: &Origin,
        target: &CStr,
        flags: u64,
        point: Option<&MountPoint>,
    ) -> Result<()> {
        let supplied = matches!(origin, Origin::Supplied(..)).then(|| self.supplied()).transpose()?;
        let pidfd = self.supplied()?;
        let sandbox = pidfd.as_fd();
        rustix::thread::move_into_thread_name_spaces(sandbox, ThreadNameSpaceType::USER)?;
        let from_host = match origin {
            // Cloning a tree takes a mount namespace that we own, and that still shows the host.
            Origin::Host(_) => {
                Some(sys::unshare(UnshareFlags::NEWNS).and_then(|()| self.tree(origin, flags))?)
            }
            _ => supplied,
        };
        rustix::thread::move_into_thread_name_spaces(sandbox, ThreadNameSpaceType::MOUNT)?;
        (self.root, self.opened) = (Some(open_exactly(CWD, c"/")?), None);
        if let Some(MountPoint { parent, name, owner }) = point {
            // The root is sealed, but a copy of its mount, which only we see, need not be.
            let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH;
            let parent = rustix::mount::open_tree(self.open(parent)?, c"", how)?;
            sys::unseal_mount(parent.as_fd())?;
            become_user(*owner)?;
            make(parent.as_fd(), name, &Node::Directory)?;
        }
        self.attach(from_host.map_or_else(|| self.tree(origin, flags), Ok)?, target)
    }
}

fn relative(path: &CStr) -> Result<&CStr> {
    let rest = path.to_bytes_with_nul().get(1..).and_then(|rest| CStr::from_bytes_with_nul(rest).ok());
    rest.map(|rest| if rest.is_empty() { c"." } else { rest }).ok_or(Errno::INVAL)
}

/// The last name of `path` if it lies directly in `place`, and an empty one if it is `place`.
fn name_in<'a>(place: &CStr, path: &'a CStr) -> Option<&'a CStr> {
    if path == place {
        return Some(c"");
    }
    let place = place.to_bytes().strip_suffix(b"/").unwrap_or(place.to_bytes());
    let name = path.to_bytes_with_nul().strip_prefix(place)?.strip_prefix(b"/")?;
    CStr::from_bytes_with_nul(name).ok().filter(|_| !name.contains(&b'/'))
}

pub(super) fn become_user(ids: Ids) -> Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(ids.uid), Gid::from_raw_unchecked(ids.gid));
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)
}

pub(super) fn open_exactly(directory: BorrowedFd<'_>, path: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(directory, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// The path had no links when the policy was checked. Another sandbox may have put one there since.
pub(super) fn open_source(path: &CStr) -> Result<OwnedFd> {
    rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

pub(super) fn clone_tree(
    source: BorrowedFd<'_>,
    flags: u64,
    idmap: Option<BorrowedFd<'_>>,
) -> Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(source, c"", how)?;
    sys::restrict_mount(tree.as_fd(), flags, idmap, true)?;
    Ok(tree)
}

fn new_mount(kind: &CStr, options: &[(&CStr, impl AsRef<CStr>)], flags: u64) -> Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match value.as_ref() {
            flag if flag.is_empty() => rustix::mount::fsconfig_set_flag(&context, *key)?,
            value => rustix::mount::fsconfig_set_string(&context, *key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    rustix::mount::fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::from_bits_retain(flags as u32),
    )
}

fn make(parent: BorrowedFd<'_>, name: &CStr, node: &Node) -> Result<()> {
    let create = |mode: u32, contents: &[u8]| -> Result<()> {
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(mode))?;
        (rustix::io::write(file, contents)? == contents.len()).then_some(()).ok_or(Errno::NOSPC)
    };
    let result = match node {
        Node::Directory | Node::MountDirectory => {
            rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))
        }
        Node::StickyDirectory => rustix::fs::mkdirat(parent, name, Mode::RWXU)
            .and_then(|()| rustix::fs::chmodat(parent, name, Mode::from_raw_mode(0o1777), AtFlags::empty())),
        Node::MountPoint => {
            rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
        }
        Node::File { contents, mode } => return create(*mode, contents),
        Node::SharedFile(contents) => return create(0o644, contents),
        Node::Program(contents) => return create(0o700, contents),
        Node::Whiteout => rustix::fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0),
        Node::Symlink(target) => {
            let link = || rustix::fs::symlinkat(target.as_c_str(), parent, name);
            link().or_else(|errno| {
                let mut old = [0; 512];
                match rustix::fs::readlinkat_raw(parent, name, &mut old[..]) {
                    Ok(length) if old.get(..length) != Some(target.as_bytes()) => {
                        let _ = rustix::fs::unlinkat(parent, name, AtFlags::empty());
                        link()
                    }
                    // The mount point of an earlier run, when the host had a file here.
                    Err(_)
                        if rustix::fs::statat(parent, name, AtFlags::empty())
                            .is_ok_and(|it| it.st_size == 0) =>
                    {
                        let _ = rustix::fs::unlinkat(parent, name, AtFlags::empty());
                        link()
                    }
                    _ => Err(errno),
                }
            })
        }
    };
    // An earlier run with the same home has made it already.
    result.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
}

/// The kernel handles the messages during `send`, so any complaint is waiting when that returns.
fn configure(protocol: Option<Protocol>, messages: &Messages) -> Result<()> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::send(&socket, &messages.0, SendFlags::empty())?;
    let mut reply = [0; 20];
    match (rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT), reply) {
        (Err(Errno::AGAIN), _) => Ok(()),
        (Err(errno), _) => Err(errno),
        (Ok(_), [.., a, b, c, d]) => {
            Err(Errno::from_raw_os_error(i32::from_ne_bytes([a, b, c, d]).saturating_neg().clamp(1, 4095)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_of_more_than_one_name_is_never_left_to_move_mount() {
        assert_eq!(name_in(c"/a", c"/a"), Some(c""));
        assert_eq!(name_in(c"/a", c"/a/b"), Some(c"b"));
        assert_eq!(name_in(c"/", c"/a"), Some(c"a"));
        for path in [c"/a/b/c", c"/a/b/", c"/ab", c"/ab/c", c"/"] {
            assert_eq!(name_in(c"/a", path), None);
        }
    }

    #[test]
    fn a_link_replaces_an_earlier_runs_link_but_no_file() {
        let home = tempfile::tempdir().unwrap();
        let directory = std::fs::File::open(home.path()).unwrap();
        std::fs::write(home.path().join("file"), "kept").unwrap();
        for target in [c"first", c"first", c"second"] {
            for name in [c"link", c"file"] {
                make(directory.as_fd(), name, &Node::Symlink(target.into())).unwrap();
            }
            assert_eq!(home.path().join("link").read_link().unwrap().to_str(), target.to_str().ok());
        }
        assert_eq!(std::fs::read_to_string(home.path().join("file")).unwrap(), "kept");
    }
}
