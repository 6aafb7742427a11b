//! Confines a guest without namespaces, and stays above it.
//!
//! The supervisor does what PID 1 and read-only mounts do elsewhere. It adopts every orphan, and kills all
//! below it when the guest or the host ends. By seccomp notification, it answers the calls that Landlock
//! does not govern. Nothing in the sandbox can signal or trace it.

mod files;
mod seccomp_notify;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::notify::caller::path_of;
use super::notify::{self, openat2};
use super::oom::OomScore;
use super::tree::{self, Tree};
use super::wire::supervisor::Orders;
use super::wire::{self, CONTROL, MAX_HOST_FRAME, ToHost};
use super::{panic, server, sys};
use seccomp_notify::Responder;

static IS_SUPERVISED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a guest that a supervisor started, or a fork of one.
pub fn is_supervised() -> bool {
    IS_SUPERVISED.load(Ordering::Relaxed)
}

pub fn run() -> io::Result<()> {
    sys::close_inherited();
    sys::new_session();
    let link = Arc::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    // For the guest too, so that it comes first whichever of the two has something to say.
    (&*link).write_all(&wire::GREETING)?;
    let hook_link = link.clone();
    panic::report_with(move |report| {
        // If the guest is in the middle of a frame, the host sees a broken stream instead.
        let _ = send(&hook_link, report);
        end_all_below();
    });
    let outcome = supervise(&link);
    end_all_below();
    if let Err(reason) = outcome {
        send(&link, &ToHost::Refused { reason })?;
        // Had we exited before the host read that, its next write would fail first.
        io::copy(&mut &*link, &mut io::sink())?;
    }
    Ok(())
}

fn send(mut link: &File, message: &ToHost) -> io::Result<()> {
    let mut frame = Vec::new();
    wire::put_frame(CONTROL, message, &mut frame);
    link.write_all(&frame)
}

/// Returns once the guest or the host has ended.
fn supervise(link: &File) -> Result<(), String> {
    let orders = read_orders(link).map_err(cannot("read the supervisor's orders"))?;
    if fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
        return Err("/proc is missing, or shows another PID namespace".into());
    }
    let mut children = sys::child_events().map_err(cannot("watch for children"))?;
    sys::adopt_orphans().map_err(cannot("adopt orphans"))?;
    let cgroups = orders.cgroups.iter().map(|path| File::options().write(true).open(path));
    let cgroups = cgroups.collect::<io::Result<Vec<_>>>().map_err(cannot("open the sandbox's cgroup"))?;
    let oom_score = OomScore::open();
    sys::forgo_privileges();
    sys::drop_capabilities().map_err(cannot("drop the capabilities"))?;
    // `pkill tideyard` passes over this name, so the supervisor is still there to clean up.
    sys::hide(c"sandbox-supervisor").map_err(cannot("hide the supervisor"))?;

    // The guest's domain lies inside ours. So we may look into its processes and no others, and
    // they cannot look into us.
    let terminals = Path::new("/dev/pts").is_dir().then(|| ("/dev/pts".into(), orders.terminal_rights));
    restrict(&orders, terminals)?;
    // The sandbox's home may be in any state, and these are conveniences.
    orders.links.iter().for_each(|(path, target)| _ = make_link(path, target));

    // Landlock and seccomp bind one thread and what it forks, while descriptors belong to all threads.
    // The guest cannot write to /proc, so it gets the OOM score that its commands are to inherit.
    let start = || {
        thread::scope(|scope| {
            let confined = thread::Builder::new().spawn_scoped(scope, || start_guest(&orders));
            confined.map_err(cannot("start a thread"))?.join().unwrap_or(Err("the supervisor failed".into()))
        })
    };
    let (responder, mut gate) = oom_score.for_command(start)?;
    let guest = responder.guest;
    for mut cgroup in cgroups {
        cgroup.write_all(guest.to_string().as_bytes()).map_err(cannot("join the sandbox's cgroup"))?;
    }
    thread::Builder::new().spawn(move || responder.serve()).map_err(cannot("start a thread"))?;
    gate.write_all(&[0]).map_err(cannot("start the guest"))?;

    loop {
        let watched = [(link.as_raw_fd(), sys::POLLRDHUP), (children.as_raw_fd(), sys::POLLIN)];
        let mut fds = watched.map(|(fd, events)| sys::PollFd { fd, events, revents: 0 });
        let mut has_ended = sys::poll(&mut fds, -1).is_err() || fds[0].revents != 0;
        let mut signal = [0; 128];
        while children.read(&mut signal).is_ok() {
            has_ended |= signal[0] == sys::SIGTERM as u8;
        }
        while let Some((pid, _)) = sys::reap(false) {
            has_ended |= pid == guest;
        }
        if has_ended {
            return Ok(());
        }
        // A command may have stopped it through a pidfd or with SIGIO, and it keeps the time limits.
        sys::kill(guest, sys::SIGCONT);
    }
}

fn cannot(what: &str) -> impl Fn(io::Error) -> String {
    move |error| format!("cannot {what}: {error}")
}

/// Reads the greeting and one frame, and no more, since the rest is the guest's.
fn read_orders(mut link: &File) -> io::Result<Orders> {
    let mut greeting = [0; wire::GREETING.len()];
    link.read_exact(&mut greeting)?;
    if greeting != wire::GREETING {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut length = [0; 4];
    link.read_exact(&mut length)?;
    let mut frame = length.to_vec();
    link.take(u32::from_le_bytes(length).into()).read_to_end(&mut frame)?;
    let frame = wire::take_frame(&mut &frame[..], MAX_HOST_FRAME).ok().flatten();
    frame.map(|(_, orders)| orders).ok_or(io::ErrorKind::InvalidData.into())
}

fn restrict(orders: &Orders, more: Option<(PathBuf, u64)>) -> Result<(), String> {
    let ruleset =
        sys::landlock_ruleset(orders.handled, orders.scopes).map_err(cannot("make Landlock rules"))?;
    for (path, rights) in orders.rules.iter().chain(&more) {
        let allowed = sys::open_place(path, false).and_then(|place| {
            // Another sandbox may have put a link on the way since the policy was checked.
            if path_of(&place)? != *path || place.metadata()?.is_symlink() {
                return Err(io::Error::from_raw_os_error(sys::ELOOP));
            }
            sys::landlock_allow(&ruleset, &place, *rights)
        });
        match allowed {
            // What is gone needs no rule.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.map_err(cannot(&format!("grant {}", path.display())))?,
        }
    }
    sys::landlock_enforce(&ruleset).map_err(cannot("apply the Landlock rules"))
}

fn make_link(path: &Path, target: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    std::os::unix::fs::symlink(target, path)
}

/// Confines the calling thread, and forks it. Returns what answers the guest's calls, and a pipe on which
/// the guest waits for a byte.
fn start_guest(orders: &Orders) -> Result<(Responder, io::PipeWriter), String> {
    restrict(orders, None)?;
    sys::load_filter(&orders.filter.0).map_err(cannot("load the seccomp filter"))?;
    let (opener, opens) = mpsc::channel();
    let open_all = move || opens.into_iter().for_each(|(listener, call)| openat2::answer(&listener, call));
    notify::spawn(open_all).map_err(cannot("start a thread"))?;
    let listener =
        sys::Listener::load(&orders.referring_filter.0).map_err(|error| match error.raw_os_error() {
            Some(sys::EBUSY) => "another program already answers this process's seccomp notifications".into(),
            _ => cannot("load the seccomp filter")(error),
        })?;
    let (mut waiting, gate) = io::pipe().map_err(cannot("make a pipe"))?;
    // The other threads hold no lock but the allocator's, which the C library takes around a fork.
    let guest = sys::fork(vec![waiting.as_raw_fd()], move || {
        if waiting.read_exact(&mut [0]).is_err() {
            return;
        }
        drop(waiting);
        IS_SUPERVISED.store(true, Ordering::Relaxed);
        // No process can join a group of another session, so a group is the sandbox's wholly or not at all.
        sys::new_session();
        let _ = sys::standard_link().and_then(|link| server::serve(link, None));
    });
    let (guest, listener) = (guest.map_err(cannot("start the guest"))?, listener.into());
    Ok((
        Responder { guest, listener, opener, calls: orders.calls.clone(), writable: orders.writable.clone() },
        gate,
    ))
}

/// Every orphan becomes our child, so having none left shows that the sandbox is empty.
fn end_all_below() {
    while sys::has_children() {
        tree::kill(&Tree::scan().take_descendants(std::process::id() as i32));
        thread::sleep(Duration::from_micros(500));
        while sys::reap(false).is_some() {}
    }
}

/// Lets the supervisor read this process's arguments and descriptors. Its filter keeps commands from tracing us.
pub fn reveal() -> io::Result<()> {
    sys::set_dumpable(true)
}
