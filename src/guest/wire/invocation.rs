//! How a back end starts the guest's program, and what that prints outside the stream.

use super::codec::{Wire, wire};

/// The descriptor on which the guest finds its stream.
pub const LINK_FD: i32 = 3;
/// With this argument, it finds its stream on stdin and stdout, where it first writes the greeting and a frame of
/// [`CgroupLimits`].
pub const ON_STDIO: &str = "--stdio";
/// With this and a name, it outlives the host's connections, each of which is a run with [`ATTACH`].
pub const SERVE: &str = "--serve";
pub const ATTACH: &str = "--attach";
/// What [`SERVE`] prints once [`ATTACH`] can be run.
pub const READY_LINE: &[u8] = b"ready\n";
/// What [`ATTACH`] says on stderr if [`SERVE`] has ended.
pub const GUEST_GONE: &str = "the guest has ended";
/// With this, a uid and a command, it runs the command as that user, if the uid is not empty and it is root.
pub const AS_USER: &str = "--as";
/// With this, and addresses that each have a port after them, it prints one of [`reach`] for each.
pub const REACH: &str = "--reach";
/// With this, an engine's address and a container's name, it removes that container once its stdin ends.
pub const CLEAN_UP: &str = "--clean-up";
/// The guest's path in a container. Under the name `sudo`, it acts as that program.
pub const GUEST_PATH: &str = "/.tideyard/guest";
/// Where it puts the link named `sudo`.
pub const SUDO_DIRECTORY: &str = "/usr/local/bin";
/// Holds the native back end's `sudo`, which is a set-uid copy of the guest's program.
pub const OWN_PROGRAMS: &str = "/.tideyard/bin";
/// The user's uid and gid, and the directories whose files must be theirs even if root made them. NUL ends each.
pub const OWNED_LIST: &str = "/.tideyard/owned";

wire! {
    /// The lowest of each that the guest's cgroup and its visible ancestors have.
    struct CgroupLimits {
        memory_bytes: Option<u64>,
        processes: Option<u64>,
        millicores: Option<u64>,
    }
}

pub mod reach {
    pub const CONNECTED: &str = "connected";
    pub const BLOCKED: &str = "blocked";
    pub const NO_ROUTE: &str = "no route";
}
