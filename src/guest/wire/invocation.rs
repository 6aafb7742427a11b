//! How a back end starts the guest's program, and what that prints outside the stream.

use super::codec::{Wire, wire};

/// The descriptor on which the guest finds its stream.
pub const LINK_FD: i32 = 3;
/// With this argument, it finds it on stdin and stdout, where it first writes a frame of [`CgroupLimits`].
pub const ON_STDIO: &str = "--stdio";
/// With this and a name, it outlives the host's connections, each of which is a run with [`ATTACH`].
pub const SERVE: &str = "--serve";
pub const ATTACH: &str = "--attach";
/// What the first prints once the second can be run.
pub const READY_LINE: &[u8] = b"ready\n";
/// What the second says on stderr if the first has ended.
pub const GUEST_GONE: &str = "the guest has ended";
/// Runs a program as the user of a number, if there is one and the guest is root.
pub const AS_USER: &str = "--as";
/// With this, and addresses that each have a port after them, it prints one of [`reach`] for each.
pub const REACH: &str = "--reach";
/// With this, an engine's address and a container's name, it removes that container once its stdin ends.
pub const CLEAN_UP: &str = "--clean-up";
/// Where a container has the guest, which under the name `sudo` is that.
pub const GUEST_PATH: &str = "/.tideyard/guest";
/// Where it then puts a link of that name.
pub const SUDO_DIRECTORY: &str = "/usr/local/bin";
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
