//! What the host and the guest say to each other.
//!
//! Each side starts with the [`GREETING`], which holds the format's version. Then comes
//! a sequence of frames: a 32-bit length, a channel number and one message. Channel 0
//! is about the sandbox as a whole. The host opens every other channel, each for one [`Request`], and
//! the guest ends it with [`ToHost::Closed`]. In each direction a channel may have [`WINDOW`] bytes
//! of data under way, so a slow reader holds up its own channel only.

pub mod archive;
mod codec;
mod files;
mod framing;
mod invocation;
pub mod listing;
pub mod notify;
mod reserve;
pub mod session;
pub mod supervisor;
mod trees;
mod version;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use codec::wire;
pub use codec::{Blob, Wire};
pub use files::*;
pub use framing::*;
pub use invocation::*;
pub use reserve::*;
pub use trees::*;
pub use version::*;

/// The channel that belongs to no request.
pub const CONTROL: u32 = 0;
/// Bytes of data that may be sent on a channel before the other side gives credit.
pub const WINDOW: u32 = 256 * 1024;
/// A frame of output counts as no less against the window, since it takes that much of the host's memory.
pub const MIN_FRAME_COST: u32 = 128;
/// The most data in one frame.
pub const CHUNK: usize = 64 * 1024;
/// The longest frame from a guest.
pub const MAX_GUEST_FRAME: usize = CHUNK + 1024;
/// The longest frame from the host, which is more than `execve` takes.
pub const MAX_HOST_FRAME: usize = 8 << 20;

wire! {
    enum ToGuest {
        /// It comes before any request. Answered by `Ready` or `Refused`.
        0 => Setup { setup: Setup },
        1 => Open { request: Request },
        2 => Data { bytes: Blob },
        3 => EndOfInput,
        4 => Credit { bytes: u32 },
        /// Signals the command itself, or its whole process group.
        5 => Signal { signal: i32, group: bool },
        6 => Resize { size: TerminalSize },
        /// Sends TERM to the whole tree, and KILL once the grace is over (at once, if there is none).
        7 => Stop { grace_ms: u32 },
        /// Closes the read ends of the output, so that the command's next write raises SIGPIPE.
        8 => CloseOutput { stream: Stream },
        /// Kills whatever serves the channel and discards its output.
        9 => Close,
        /// Kills every process, and answers `Closed` on the control channel once all are gone. Connections go on.
        10 => Shutdown,
        /// Like `Signal`, for another process of the command's tree.
        11 => SignalMember { pid: i32, signal: i32, group: bool },
        /// Kills the whole tree but these very processes. This channel's next frame, and every new
        /// request, waits until they alone are left.
        12 => Prune { spared: Vec<i32> },
        /// The command's time is up. Answered by `InTime`, or by `TimedOut` and what `Stop` does.
        13 => Expire { grace_ms: u32 },
        /// How much memory the cgroup that holds Tideyard has left. It is about the whole sandbox.
        14 => CgroupMemory { level: Level },
        /// This process is an interpreter's parked copy, which gives way when memory runs short. `memory` is
        /// the sandbox's limit, whoever enforces it.
        15 => Parked { pid: i32, memory: Option<u64> },
        /// Answered by `Members`.
        16 => ListMembers,
        /// From now on, no call may name these, whatever is there. It is about the whole sandbox.
        17 => Hide { paths: Vec<PathBuf> },
    }
}

wire! {
    enum ToHost {
        0 => Ready,
        /// The guest could not prove its confinement, and will run nothing.
        1 => Refused { reason: String },
        2 => Started { pid: u32, cwd: PathBuf },
        3 => Data { stream: Stream, bytes: Blob },
        4 => Credit { bytes: u32 },
        /// Nothing reads the input any more.
        5 => InputClosed,
        /// Comes after all the output that was written before it. Processes that the command left in
        /// the background may still write more.
        6 => Finished { outcome: Outcome },
        /// Every process of the channel is gone, and all their output was sent.
        7 => Closed,
        /// An `Accept` has got its connection.
        8 => Connected { client_port: u16 },
        /// The command is being killed, because the sandbox is over its memory limit and it holds the most.
        9 => OverMemory,
        /// The sandbox is at its limit of processes, and this command holds the most.
        10 => OutOfProcesses,
        /// The command has turned off echo or line editing on a terminal that is not both its stdin and its
        /// stdout. Input now goes there.
        11 => WantsKeys,
        /// The kernel has killed a process for memory while the command ran.
        12 => KernelKilled,
        /// `Expire` has found the command still running.
        13 => TimedOut,
        /// `Expire` has found that it had ended, though its output may still be waiting.
        14 => InTime,
        /// The command is being killed, because it kept growing into the host's reserve or past `--disk`.
        15 => Exhausted { shortage: Shortage },
        /// The command has ended by itself, and left the host in its reserve.
        16 => RunningLow { shortage: Shortage },
        /// The fork that served this channel has panicked, or on the control channel the guest itself.
        17 => Panicked { location: String, message: String },
        /// A signal has stopped a command that has job control. It comes after the output so far, and says how many
        /// SIGCONTs the host had sent it by then.
        18 => Stopped { resumes: u32 },
        /// The first of the processes in the command's tree, parents before their children, and how many there are.
        19 => Members { first: Vec<Member>, count: u32 },
        /// No process holds a command's output open any more, and all of it was sent. It comes before `Finished`,
        /// unless the command has left such a process behind.
        20 => OutputEnded,
    }
}

wire! {
    struct Member {
        pid: u32,
        /// The start of its command line.
        command: String,
    }
}

wire! {
    struct Setup {
        /// For every command. The guest's own variables are not passed on.
        env: Vec<(OsString, OsString)>,
        /// Where relative paths start.
        workdir: PathBuf,
        /// Files to write before anything runs.
        seeds: Vec<(PathBuf, Blob)>,
        max_processes: u32,
        /// How far past it the kernel's limit for the user is set. That limit is exact only where no
        /// other process of the user counts towards it; with slack, the guest kills what goes over.
        process_slack: u32,
        /// A seccomp filter for the guest to load, or nothing.
        filter: Blob,
        notify: Option<notify::Notify>,
        /// The guest sets no-new-privileges itself, so that the image's `sudo` does not work.
        forgoes_privileges: bool,
        /// Closes the host's Unix sockets but for these, where the kernel can.
        host_sockets: Option<Vec<PathBuf>>,
        /// Present if commands may become root.
        account: Option<Account>,
        /// The limit in bytes, if it is for the guest to enforce.
        memory: Option<u64>,
        /// By the guest or by the back end.
        memory_is_limited: bool,
        resources: Resources,
        /// Ports of the loopback to listen on, for `Accept`.
        ports: Vec<u16>,
        /// A Unix socket of the host's. Each of those listeners that can be sent there is the host's from then on.
        handover: Option<PathBuf>,
        /// A Unix socket to listen on, for `AcceptAgent`.
        agent_socket: Option<PathBuf>,
        /// The soft limit on descriptors that commands start with.
        descriptor_limit: u64,
        /// What must hold before the guest takes a request.
        claims: Vec<Claim>,
    }
}

wire! {
    /// How commands become root.
    enum Account {
        /// The guest starts as root, and becomes this user. It adds a line to each file, such as /etc/passwd. Every
        /// command keeps its capabilities.
        0 => Ambient { uid: u32, gid: u32, entries: Vec<(PathBuf, String)> },
        /// The guest starts as the user, with capabilities that no command keeps. Set-uid programs work.
        1 => SetUid,
    }
}

wire! {
    /// A part of the confinement that can be checked from inside.
    enum Claim {
        0 => OwnProcessNamespace,
        1 => Capabilities { at_most: u64 },
        2 => NoNewPrivileges,
        3 => SyscallFilter,
        4 => LoopbackOnly,
        /// The file is visible and world-readable, so only Landlock can refuse to open it.
        5 => Landlocked { tripwire: PathBuf },
        6 => NoSockets { family: u8 },
        /// A supervisor is above the guest, and answers for the calls that Landlock does not govern.
        7 => Supervised,
        /// No program can get other capabilities than these.
        8 => BoundingSet { at_most: u64 },
        /// Where the root file system is open to Landlock, it still refuses to make a device at this path.
        9 => LandlockedDevices { tripwire: PathBuf },
    }
}

wire! {
    enum Request {
        0 => Spawn { spawn: Spawn },
        /// With `overrides_modes`, the default account of a sandbox with root is stopped by no owner or mode.
        1 => File { operation: FileOperation, user: Option<String>, overrides_modes: bool },
        /// Tries what a command must not be able to do, and sends a line for each try that worked.
        2 => Probe { file: PathBuf, variables: Vec<OsString>, port: u16 },
        /// Carries a connection to a port of the loopback. `Done` says that the other side sends no more.
        3 => Connect { port: u16 },
        /// The same for the next connection that a program makes to one of our ports.
        4 => Accept { port: u16 },
        5 => Mirror { root: PathBuf, step: listing::MirrorStep },
        /// Does nothing, and is closed at once.
        6 => Ping,
        /// Like `Accept`, for the socket that stands for the host's ssh agent.
        7 => AcceptAgent,
    }
}

wire! {
    struct Spawn {
        program: Program,
        /// Relative to the workdir.
        cwd: PathBuf,
        /// The resolved `cwd` must lie in this directory.
        cwd_within: Option<PathBuf>,
        env: Vec<(OsString, OsString)>,
        stdin: Attach,
        stdout: Attach,
        stderr: Attach,
        /// Present if any of the three is attached to a terminal.
        terminal: Option<Terminal>,
        /// `USER[:GROUP]`, only where the policy allows root.
        user: Option<String>,
        /// It is a job in its reaper's session, so that Ctrl-Z can stop it, and its stops are reported.
        has_job_control: bool,
    }
}

wire! {
    enum Program {
        0 => Argv { argv: Vec<OsString> },
        /// Arguments for bash, or for sh where there is no bash.
        1 => Shell { args: Vec<OsString> },
    }
}

wire! {
    /// What one of a command's standard descriptors is connected to.
    #[derive(Copy)]
    enum Attach {
        0 => Null,
        /// A pipe that the channel carries.
        1 => Channel,
        /// The terminal, whose output the channel carries: as stdout, if that is attached to it.
        2 => Terminal,
        /// The guest's own descriptor of the same number, which the host lent it at launch.
        3 => Lent,
        /// For stderr: wherever stdout goes.
        4 => Stdout,
    }
}

wire! {
    #[derive(Copy)]
    struct Terminal {
        size: TerminalSize,
        /// Leaves newlines alone, for output that will pass through a second terminal.
        raw_output: bool,
    }
}

wire! {
    #[derive(Copy)]
    struct TerminalSize {
        rows: u16,
        columns: u16,
    }
}

wire! {
    #[derive(Copy)]
    enum Stream {
        0 => Stdout,
        1 => Stderr,
        /// What is written to a terminal that is not stdout.
        2 => Terminal,
    }
}

wire! {
    enum Outcome {
        0 => Exited { code: u8 },
        1 => Signaled { signal: u8 },
        2 => Done { size: u64 },
        3 => Failed { stage: Stage, errno: i32 },
    }
}

wire! {
    /// Where a request failed.
    #[derive(Copy)]
    enum Stage {
        /// Making pipes, a terminal or a process.
        0 => Prepare,
        1 => ChangeDirectory,
        2 => DirectoryOutside,
        3 => Execute,
        4 => FileOperation,
        /// The path names a device, a pipe or a socket.
        5 => NotRegularFile,
        /// The account is unknown, or has no id on the host.
        6 => Account,
    }
}

impl Outcome {
    pub fn of(status: std::process::ExitStatus) -> Self {
        match std::os::unix::process::ExitStatusExt::signal(&status) {
            Some(signal) => Self::Signaled { signal: signal as u8 },
            None => Self::Exited { code: status.code().unwrap_or_default() as u8 },
        }
    }

    pub fn failed(stage: Stage, error: &io::Error) -> Self {
        const EINVAL: i32 = 22;
        Self::Failed { stage, errno: error.raw_os_error().unwrap_or(EINVAL) }
    }
}

impl Request {
    /// Whether it can change files.
    pub fn may_write(&self) -> bool {
        match self {
            Self::Spawn { .. } => true,
            Self::File { operation, .. } => operation.written_path().is_some(),
            _ => false,
        }
    }
}

impl FileOperation {
    pub fn written_path(&self) -> Option<&PathBuf> {
        match self {
            Self::Write { path }
            | Self::MakeDirectory { path, .. }
            | Self::Remove { path, .. }
            | Self::Unpack { path }
            | Self::Save { path, .. }
            | Self::Move { to: path, .. } => Some(path),
            _ => None,
        }
    }
}

/// The guest, its thread for notifications and a reaper count towards a limit of the kernel's too.
pub fn own_processes(has_thread: bool) -> u32 {
    2 + u32::from(has_thread)
}
