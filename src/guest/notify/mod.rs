//! Answers the system calls that a seccomp filter cannot judge by their numbers alone.
//!
//! One thread of the guest does that. It is confined as every command is, but for the filter that notifies
//! it, which only the main thread and its forks have. It makes `openat2` and the `chmod` of a setgid
//! directory itself, refuses hidden names, and passes writes in a git directory on to the host's broker.

mod arguments;
pub mod caller;
mod git;
mod hidden;
mod nested;
pub mod openat2;
mod set_id;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use super::root;
use super::sys::{self, Listener, Notification, Verdict, refusal};
use super::wire::notify::{FOR_WRITING, FileCall, Notify};
use arguments::{Arguments, DirectoryLinks};
use caller::{Caller, handle};
use git::BrokerClient;
pub use hidden::HiddenPaths;
use nested::MountNamespace;

const SETGID: u32 = 0o2000;
const SET_ID: u32 = 0o6000;

struct Handler {
    listener: Arc<Listener>,
    calls: Vec<(u32, FileCall)>,
    broker: Option<BrokerClient>,
    hidden: Arc<HiddenPaths>,
    links: DirectoryLinks,
    /// Present if commands may have others.
    namespace: Option<MountNamespace>,
    /// Commands may become other users, and may set any mode.
    has_root: bool,
    guest: i32,
}

/// Loads the filter into the calling thread. Returns whether another thread now answers for it.
///
/// `inherited` is the broker's socket, unless the set-up has its address.
pub fn start(
    notify: Notify,
    inherited: Option<UnixStream>,
    hidden: Arc<HiddenPaths>,
    has_root: bool,
) -> Result<bool, String> {
    let Notify { filter, calls, fallback, allows_nested, broker } = notify;
    let namespace =
        allows_nested.then(|| MountNamespace::own().ok_or("cannot list the mounts")).transpose()?;
    let needs_listener = broker.is_some();
    let no_broker = |error: io::Error| format!("cannot reach the git broker: {error}");
    let broker = broker.map(|setup| {
        let inherited = || inherited.ok_or(io::ErrorKind::NotFound.into());
        let socket = setup.address.map_or_else(inherited, UnixStream::connect)?;
        Ok(BrokerClient::new(socket, setup.directories))
    });
    let broker = broker.transpose().map_err(no_broker)?;
    let (hand_over, handed) = mpsc::sync_channel(1);
    let guest = std::process::id() as i32;
    let serve = move || {
        if let (Ok(()), Ok(listener)) = (root::drop_admin_capability(), handed.recv()) {
            let (listener, links) = (Arc::new(listener), DirectoryLinks::default());
            Handler { listener, calls, broker, hidden, links, namespace, has_root, guest }.serve();
        }
    };
    spawn(serve).map_err(|error| format!("cannot start a thread: {error}"))?;
    match Listener::load(&filter.0) {
        Ok(listener) => Ok(hand_over.send(listener).is_ok()),
        Err(error) if needs_listener => Err(format!("the git broker needs a seccomp listener: {error}")),
        Err(error) if allows_nested => Err(format!("--allow-nested needs a seccomp listener: {error}")),
        Err(_) => match sys::load_filter(&fallback.0) {
            Ok(()) => Ok(false),
            Err(error) => Err(format!("cannot load the seccomp filter: {error}")),
        },
    }
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(128 << 10).spawn(work).map(drop)
}

/// A setgid program in the workspace would give its group's rights to any user of the host. On a directory,
/// the bit only passes the group on to new files, which shared projects rely on.
pub fn set_mode(file: &fs::File, mode: u32) -> io::Result<()> {
    if mode & SETGID != 0 && !file.metadata()?.is_dir() {
        return refusal(sys::EPERM);
    }
    fs::set_permissions(handle(file), Permissions::from_mode(mode))
}

fn only_reads(notification: &Notification, call: FileCall) -> bool {
    matches!(call, FileCall::Open { is_at } if notification.argument(1 + u8::from(is_at)) as i32 & FOR_WRITING == 0)
}

impl Handler {
    fn serve(mut self) {
        while let Some(notification) = self.listener.next() {
            let call = self.calls.iter().find(|(number, _)| *number == notification.call).map(|it| it.1);
            let verdict = match call.map(|call| self.admit(&notification, call).map(|()| call)) {
                None => refusal(sys::ENOSYS),
                Some(Err(error)) => Err(error),
                Some(Ok(call)) if only_reads(&notification, call) => Ok(Verdict::Proceed),
                // This thread has more rights than the caller.
                Some(Ok(FileCall::Openat2)) if self.has_root => Ok(Verdict::Proceed),
                Some(Ok(FileCall::Openat2)) if self.namespace.is_some() => {
                    openat2::screen(Caller(&notification))
                }
                Some(Ok(FileCall::Openat2)) => {
                    openat2::answer(&self.listener, notification);
                    continue;
                }
                Some(Ok(call)) => self.judge(Caller(&notification), call),
            };
            self.listener.answer(&notification, verdict);
        }
    }

    /// No hidden name is used, and nothing is written unless the host, which watches for what was planted, knows of it.
    fn admit(&mut self, notification: &Notification, call: FileCall) -> io::Result<()> {
        if notification.thread == self.guest {
            return Ok(());
        }
        self.hidden.screen(Arguments::of(Caller(notification), &mut self.links), call)?;
        let may_write = !matches!(call, FileCall::Access { .. }) && !only_reads(notification, call);
        self.broker.as_mut().filter(|_| may_write).map_or(Ok(()), BrokerClient::announce_write)
    }

    fn judge(&mut self, caller: Caller<'_>, call: FileCall) -> io::Result<Verdict> {
        match (self.forward(caller, call)?, call) {
            (Verdict::Proceed, FileCall::Chmod { subject, mode_at })
                if caller.argument(mode_at) as u32 & SETGID != 0 && !self.has_root =>
            {
                let file = caller.locate(subject)?;
                self.listener.check_pending(caller.0)?;
                set_mode(&file, caller.argument(mode_at) as u32).map(|()| Verdict::Done)
            }
            (Verdict::Proceed, FileCall::Chmod { subject, mode_at })
                if caller.argument(mode_at) as u32 & SET_ID != 0 && root::is_set_uid() =>
            {
                let file = caller.locate(subject)?;
                self.listener.check_pending(caller.0)?;
                set_id::set_mode(caller, &file, caller.argument(mode_at) as u32).map(|()| Verdict::Done)
            }
            (Verdict::Proceed, _) => self
                .namespace
                .as_ref()
                .map_or(Ok(Verdict::Proceed), |it| it.judge(&self.listener, caller, call)),
            (verdict, _) => Ok(verdict),
        }
    }

    fn forward(&mut self, caller: Caller<'_>, call: FileCall) -> io::Result<Verdict> {
        let Some(broker) = self.broker.as_mut().filter(|_| caller.0.thread != self.guest) else {
            return Ok(Verdict::Proceed);
        };
        let mut attempt = || broker.forward(&self.listener, Arguments::of(caller, &mut self.links), call);
        let outcome = attempt().or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied if self.has_root => as_user_of(caller, attempt),
            _ => Err(error),
        });
        outcome.unwrap_or(Ok(Verdict::Proceed))
    }
}

/// For a command under `sudo`, whose memory only its own user may read.
fn as_user_of<T: Send>(caller: Caller<'_>, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let owner = caller.process().metadata()?;
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || {
            sys::set_file_system_ids(owner.uid(), owner.gid());
            work()
        });
        worker?.join().unwrap_or(refusal(sys::EACCES))
    })
}
