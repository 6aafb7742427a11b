//! What the host tells a supervisor, which confines a guest where there are no namespaces.

use std::path::PathBuf;

use super::codec::{Blob, Wire, wire};

/// With this argument the program is a supervisor. It finds the guest's stream on stdin and stdout, and
/// its [`Orders`] in the first frame after a greeting.
pub const SUPERVISOR: &str = "--supervisor";

wire! {
    struct Orders {
        /// Landlock's rights and scopes that are denied unless a rule allows them.
        handled: u64,
        scopes: u64,
        /// Paths without links, each with the rights allowed beneath it.
        rules: Vec<(PathBuf, u64)>,
        /// The rights that the supervisor needs to open a terminal.
        terminal_rights: u64,
        /// Where modes, owners, times and attributes may be changed.
        writable: Vec<PathBuf>,
        /// Links to make in the home, each with its target.
        links: Vec<(PathBuf, PathBuf)>,
        /// The `cgroup.procs` files for the guest. The supervisor stays out, where no kill for memory can pick it.
        cgroups: Vec<PathBuf>,
        /// The seccomp filter of every sandbox.
        filter: Blob,
        /// A second one, which notifies the supervisor of the `calls`.
        referring_filter: Blob,
        calls: Vec<(u32, Call)>,
    }
}

wire! {
    /// What a system call is aimed at. Each number is the position of an argument.
    #[derive(Copy)]
    enum Call {
        /// A process or thread, or with 0 the caller.
        0 => Process { at: u8 },
        /// As for `kill`, the first argument may also name a group.
        1 => Signal,
        /// The second argument is a process if the first is this value, and otherwise many.
        2 => Priority { one_process: u32 },
        /// Opens the other side of the terminal in the first argument.
        3 => TerminalPeer,
        /// `at` is the first of the arguments that describe the change.
        4 => File { subject: Subject, change: Change, at: u8 },
        5 => Openat2,
    }
}

wire! {
    /// How a call's first arguments name a file.
    #[derive(Copy)]
    enum Subject {
        0 => Descriptor,
        1 => Path,
        /// A path, of which a last link is not followed.
        2 => Link,
        /// A directory's descriptor and a path.
        3 => Relative { flags_at: Option<u8> },
    }
}

wire! {
    #[derive(Copy)]
    enum Change {
        0 => Mode,
        1 => Owner,
        2 => Times,
        3 => SetAttribute,
        4 => RemoveAttribute,
        5 => Length,
    }
}
