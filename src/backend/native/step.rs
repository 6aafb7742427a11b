//! The steps with which the cloned child builds a sandbox.

use std::ffi::{CStr, CString};
use std::fmt;
use std::net::SocketAddrV4;

use super::cover::CoverStep;
use super::identity::Ids;
use super::landlock::Rights;
use super::netlink::Messages;

/// Of a new file system. One with an empty value is a flag.
pub(super) type Options = Vec<(&'static CStr, CString)>;

/// No grant can lie here, so a mount over it hides nothing that a later step needs.
pub(super) const STAGE: &CStr = c"/proc";

/// Paths in the sandbox are absolute, as its programs will see them, and have no links in them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Unshare(rustix::thread::UnshareFlags),
    /// Waits until the parent has done its part.
    AwaitHost,
    /// Drops the supplementary groups too.
    BecomeUser(Ids),
    /// Leaves the terminal's session, so that only the host gets its signals.
    NewSession,
    BindToCores(Box<rustix::thread::CpuSet>),
    SetHostname(&'static str),
    ConfigureLoopback(Messages),
    /// Makes a socket in the sandbox's network, and sends it to the host.
    Offer(Transport, SocketAddrV4),
    /// Also offers the listener, if the kernel takes the rules, and else the proxy's.
    Redirect {
        rules: Messages,
        route: Messages,
        listener: SocketAddrV4,
        proxies: Vec<SocketAddrV4>,
        required: bool,
    },
    /// Joins the network of a sandbox that is already running. The parent supplies its pidfd.
    EnterNetwork,
    /// Makes the table and the chain of `Redirect` if they are missing, and appends these rules.
    AddRedirects(Messages),
    /// An empty file system in memory with these options, which the later steps fill.
    NewRoot(Options),
    /// Mounts an overlay on the stage, where its options' paths start, and makes that the root of the later steps.
    ImageRoot {
        options: CString,
        target: CString,
        has_set_id: bool,
    },
    /// Sets the usual umask, so that every account can use what the later steps make.
    OpenUmask,
    RestoreUmask,
    /// For a node that an earlier step has made.
    Own {
        path: CString,
        owner: Ids,
        mode: u32,
    },
    /// Sets one of the namespaces' sysctls, where the kernel has it and allows that.
    Sysctl(&'static CStr, &'static str),
    Make {
        parent: CString,
        name: CString,
        node: Node,
    },
    /// The `Make`s of a path and its parents, which are left out if it is there.
    MakeIfMissing {
        path: CString,
        steps: Vec<Step>,
    },
    Bind {
        origin: Origin,
        target: CString,
        flags: u64,
    },
    Mount {
        kind: &'static CStr,
        options: Options,
        target: CString,
        flags: u64,
    },
    /// Until `Unstage`, paths are in a file system in memory at the host's [`STAGE`], which goes with the host's root.
    Stage(Options),
    Unstage,
    /// The sandbox can do without it, so a failure is reported and does not end the launch.
    Optional(Box<Step>),
    /// Takes the place of the `Optional` step before it, if that has failed.
    Otherwise(Box<Step>),
    /// A mount over a file in an overlay. Where the sandbox's own copy has no such file, the host's does not show.
    IfPresent(Box<Step>),
    /// Makes one mount read-only, and not those below it.
    Seal(CString),
    /// Switches to the new root, and lets go of the host's.
    PivotRoot,
    DropPrivileges,
    /// Bounds what root can get, and hands the guest its own capabilities.
    KeepPrivileges {
        root: rustix::thread::CapabilitySet,
        guest: rustix::thread::CapabilitySet,
    },
    Landlock {
        abi: u32,
        rules: Vec<(CString, Rights)>,
    },
    Seccomp(Vec<crate::backend::seccomp::Instruction>),
    /// The parent supplies the guest's descriptors, and then its program.
    Execute,
    /// A `Bind` into a sandbox that is already running. The parent supplies its pidfd, after any tree.
    Rebind {
        origin: Origin,
        target: CString,
        flags: u64,
        /// The mount point, if it has to be made first.
        make: Option<MountPoint>,
    },
    /// In a sandbox that is already running, and belongs to these ids. The parent supplies its pidfd.
    Cover(Ids, Vec<CoverStep>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct MountPoint {
    pub parent: CString,
    pub name: CString,
    pub owner: Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Node {
    Directory,
    /// One that a mount will cover, so that its owner and mode do not matter.
    MountDirectory,
    /// With the mode of /tmp.
    StickyDirectory,
    /// An empty file, unless there is one already.
    MountPoint,
    File {
        contents: Vec<u8>,
        mode: u32,
    },
    /// A file whose contents are too large to copy at each launch.
    SharedFile(std::sync::Arc<Vec<u8>>),
    /// For its owner alone.
    Program(&'static [u8]),
    Symlink(CString),
    /// Hides its name in an overlay's lower layers.
    Whiteout,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Host(CString),
    /// Root clones the host's trees itself: only it can map their ids, and the child's uid may not be
    /// able to reach them.
    Supplied(CString, Ownership),
    Inside(CString),
}

/// Whose files a bind shows as the sandbox's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    Unchanged,
    OwnerIfPrivate,
    Owner,
}

/// Completes "cannot ...".
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |path: &CStr| path.to_string_lossy().into_owned();
        match self {
            Self::Unshare(_) => write!(f, "create the namespaces in the user namespace"),
            Self::AwaitHost => write!(f, "hear from the host"),
            Self::BecomeUser(ids) => write!(f, "switch to uid {}", ids.uid),
            Self::NewSession => write!(f, "start a session"),
            Self::BindToCores(_) => write!(f, "set the CPU affinity"),
            Self::SetHostname(_) => write!(f, "set the host name"),
            Self::ConfigureLoopback(_) => write!(f, "bring up the loopback interface"),
            Self::Offer(_, address) => write!(f, "listen on {address} for the gateway"),
            Self::EnterNetwork => write!(f, "enter the sandbox's network"),
            Self::Redirect { .. } | Self::AddRedirects(_) => {
                write!(f, "redirect connections to the gateway with nftables")
            }
            Self::NewRoot(_) => write!(f, "mount the root file system"),
            Self::ImageRoot { .. } => write!(f, "mount the image as an overlay"),
            Self::OpenUmask | Self::RestoreUmask => write!(f, "set the umask"),
            Self::Own { path, owner, .. } => write!(f, "give {} to uid {}", text(path), owner.uid),
            Self::Sysctl(path, value) => write!(f, "set {} to {value}", text(path)),
            Self::Make { parent, name, .. } => {
                write!(f, "make {}/{}", text(parent).trim_end_matches('/'), text(name))
            }
            Self::MakeIfMissing { path, .. } => write!(f, "make {}", text(path)),
            Self::Bind { origin, target, .. } | Self::Rebind { origin, target, .. } => match origin {
                Origin::Host(source) | Origin::Supplied(source, _) => {
                    write!(f, "mount {} at {}", text(source), text(target))
                }
                Origin::Inside(_) => write!(f, "protect {}", text(target)),
            },
            Self::Mount { kind, target, .. } => write!(f, "mount {} at {}", text(kind), text(target)),
            Self::Stage(_) | Self::Unstage => write!(f, "make room for the overlays"),
            Self::Optional(step) | Self::Otherwise(step) | Self::IfPresent(step) => step.fmt(f),
            Self::Seal(target) => write!(f, "make {} read-only", text(target)),
            Self::PivotRoot => write!(f, "switch to the new root (pivot_root)"),
            Self::DropPrivileges | Self::KeepPrivileges { .. } => write!(f, "drop the capabilities"),
            Self::Landlock { .. } => write!(f, "apply the Landlock rules"),
            Self::Seccomp(_) => write!(f, "load the seccomp filter"),
            Self::Cover(..) => write!(f, "cover what --hide matches"),
            Self::Execute => write!(f, "start the guest"),
        }
    }
}
