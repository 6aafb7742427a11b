//! Passes writes in a read-only git directory on to the host's broker.
//!
//! Nothing here confines. A call that is let go on meets the read-only mount, and the broker takes no
//! request on trust. So a caller gains nothing by making us misread its arguments.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use super::super::sys::{self, Listener, Verdict, refusal};
use super::super::wire::notify::{BrokerRequest, FileCall, WRITING_INTERVAL_MS};
use super::super::wire::supervisor::Subject;
use super::super::wire::{self, CONTROL};
use super::arguments::Arguments;
use super::caller::as_path;

pub struct BrokerClient {
    socket: UnixStream,
    /// Innermost first.
    directories: Vec<(PathBuf, bool)>,
    last_told: Option<Instant>,
    shown: BTreeSet<PathBuf>,
    /// Present while one thread writes loose objects that need no broker: the thread, its directory's descriptor, and
    /// its name for `objects`.
    open_store: Option<(i32, i32, Vec<u8>)>,
}

/// What a call does with a name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Makes,
    Finds,
}

impl BrokerClient {
    pub fn new(socket: UnixStream, mut directories: Vec<(PathBuf, bool)>) -> Self {
        directories.sort_by(|a, b| b.cmp(a));
        Self { socket, directories, last_told: None, shown: BTreeSet::new(), open_store: None }
    }

    /// Tells the host that the sandbox writes files. The first time, it starts its watch before it answers.
    pub fn announce_write(&mut self) -> io::Result<()> {
        match self.last_told {
            Some(told) if told.elapsed() < Duration::from_millis(WRITING_INTERVAL_MS) => return Ok(()),
            Some(_) => self.send(&BrokerRequest::Writing)?,
            None => _ = self.ask(&BrokerRequest::Writing)?,
        }
        self.last_told = Some(Instant::now());
        Ok(())
    }

    /// The outer error says that the caller's arguments could not be read.
    pub fn forward(
        &mut self,
        listener: &Listener,
        arguments: Arguments<'_>,
        call: FileCall,
    ) -> io::Result<io::Result<Verdict>> {
        let caller = arguments.caller;
        let Some(request) = self.translate(arguments, call)? else {
            return Ok(Ok(Verdict::Proceed));
        };
        listener.check_pending(caller.0)?;
        Ok(self.ask(&request).map(|file| match (file, request) {
            (Some(file), BrokerRequest::Open { flags, .. }) => {
                Verdict::Descriptor { file, flags: flags & sys::O_CLOEXEC }
            }
            _ => Verdict::Done,
        }))
    }

    /// `None` if the call is not for the broker.
    fn translate(
        &mut self,
        mut arguments: Arguments<'_>,
        call: FileCall,
    ) -> io::Result<Option<BrokerRequest>> {
        const CREAT_FLAGS: i32 = 0o1101;
        const AT_REMOVEDIR: u64 = 0x200;
        Ok(match call {
            FileCall::Open { is_at } => self.next_path(&mut arguments, is_at, Use::Makes)?.and_then(|path| {
                let (flags, mode) = (arguments.number() as i32, arguments.number() as u32);
                let is_named = flags & sys::O_PATH == 0 && flags & sys::O_TMPFILE != sys::O_TMPFILE;
                is_named.then_some(BrokerRequest::Open { path, flags, mode })
            }),
            FileCall::Creat => self.next_path(&mut arguments, false, Use::Makes)?.map(|path| {
                BrokerRequest::Open { path, flags: CREAT_FLAGS, mode: arguments.number() as u32 }
            }),
            FileCall::Mkdir { is_at } => self
                .next_path(&mut arguments, is_at, Use::Makes)?
                .map(|path| BrokerRequest::Mkdir { path, mode: arguments.number() as u32 }),
            FileCall::Unlink { is_at } => self.next_path(&mut arguments, is_at, Use::Finds)?.map(|path| {
                BrokerRequest::Remove { path, is_directory: is_at && arguments.number() & AT_REMOVEDIR != 0 }
            }),
            FileCall::Rmdir => self
                .next_path(&mut arguments, false, Use::Finds)?
                .map(|path| BrokerRequest::Remove { path, is_directory: true }),
            FileCall::Rename { is_at, has_flags } => self
                .next_path(&mut arguments, is_at, Use::Finds)?
                .zip(self.next_path(&mut arguments, is_at, Use::Makes)?)
                .map(|(from, to)| {
                    let flags = if has_flags { arguments.number() as u32 } else { 0 };
                    BrokerRequest::Rename { from, to, flags }
                }),
            FileCall::Chmod { subject: Subject::Descriptor, .. } => None,
            FileCall::Chmod { subject, .. } => self
                .next_path(&mut arguments, subject != Subject::Path, Use::Finds)?
                .map(|path| BrokerRequest::Chmod { path, mode: arguments.number() as u32 }),
            FileCall::Access { is_at } => self
                .next_path(&mut arguments, is_at, Use::Finds)?
                .map(|path| BrokerRequest::MayWrite { path }),
            FileCall::Utimensat => {
                let Some(path) = self.next_path(&mut arguments, true, Use::Finds)? else { return Ok(None) };
                let address = arguments.number();
                let bytes = arguments.caller.fill(address, vec![0; if address == 0 { 0 } else { 32 }])?;
                let times = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
                Some(BrokerRequest::SetTimes { path, times })
            }
            FileCall::Symlink { is_at } => {
                let (caller, target) = (arguments.caller, arguments.number());
                let Some(path) = self.next_path(&mut arguments, is_at, Use::Makes)? else { return Ok(None) };
                Some(BrokerRequest::Symlink { path, target: as_path(&caller.string(target)?).into() })
            }
            FileCall::Openat2 | FileCall::Link { .. } | FileCall::Other => None,
        })
    }

    /// The call's next path without links, if it lies where the broker makes the writes.
    ///
    /// Nearly all of git's calls are about loose objects, so the answer for one holds for those that follow it directly.
    /// A thread that changed its directory in between could only meet the read-only mount.
    fn next_path(
        &mut self,
        arguments: &mut Arguments<'_>,
        is_at: bool,
        usage: Use,
    ) -> io::Result<Option<PathBuf>> {
        let (name, thread) = (arguments.name(is_at)?, arguments.caller.0.thread);
        let store = object_store(name.text.as_bytes()).map(|it| (thread, name.directory, it.to_vec()));
        if store.is_some() && store == self.open_store {
            return Ok(None);
        }
        let path = arguments.absolute(&name)?;
        self.open_store = store.filter(|_| {
            let real = || path.ancestors().find(|it| it.ends_with("objects"))?.canonicalize().ok();
            usage == Use::Makes && real().is_some_and(|real| self.innermost(&real) != Some(true))
        });
        Ok(match usage {
            _ if !self.may_be_gits(&path) => None,
            Use::Makes => self.made(path),
            Use::Finds => self.resolve(path),
        })
    }

    /// Like [`Self::resolve`], for a name that the call makes. The host cannot watch every directory of a
    /// large tree, so it is shown each other repository before that is first written.
    fn made(&mut self, path: PathBuf) -> Option<PathBuf> {
        const MAX_SHOWN: usize = 1024;
        let mark =
            path.ancestors().find(|it| it.ends_with(".git")).or(path.ends_with("HEAD").then_some(&path));
        let site = mark.and_then(Path::parent).map(Path::to_owned);
        let brokered = self.resolve(path);
        if let Some(path) = site.filter(|site| brokered.is_none() && self.shown.insert(site.clone())) {
            let _ = self.ask(&BrokerRequest::Repository { path });
        }
        if self.shown.len() > MAX_SHOWN {
            self.shown.clear();
        }
        brokered
    }

    /// The path without links, if it lies where the broker makes the writes.
    fn resolve(&self, path: PathBuf) -> Option<PathBuf> {
        match self.innermost(&normalize(&path)) {
            Some(true) => {}
            None if path.iter().any(|name| name.as_bytes().ends_with(b".git")) => {}
            _ => return None,
        }
        let real = match path.parent().zip(path.file_name()) {
            Some((parent, name)) => parent.canonicalize().ok()?.join(name),
            None => path.canonicalize().ok()?,
        };
        self.innermost(&real)?.then_some(real)
    }

    /// Every write of the sandbox comes by here, and most are settled by one pass over their bytes.
    fn may_be_gits(&self, path: &Path) -> bool {
        let brokered = self.directories.iter().filter(|it| it.1).map(|it| it.0.as_os_str().as_bytes());
        let mut names = path.as_os_str().as_bytes().split(|byte| *byte == b'/').filter(|it| !it.is_empty());
        names
            .any(|it| it.ends_with(b".git") || it == b"HEAD" || brokered.clone().any(|dir| dir.ends_with(it)))
    }

    fn innermost(&self, path: &Path) -> Option<bool> {
        self.directories.iter().find(|(directory, _)| path.starts_with(directory)).map(|it| it.1)
    }

    fn send(&self, request: &BrokerRequest) -> io::Result<()> {
        let mut frame = Vec::new();
        wire::put_frame(CONTROL, request, &mut frame);
        (&self.socket).write_all(&frame)
    }

    fn ask(&self, request: &BrokerRequest) -> io::Result<Option<fs::File>> {
        self.send(request)?;
        match sys::receive_answer(&self.socket)? {
            (0, file) => Ok(file),
            (errno, _) => refusal(errno),
        }
    }
}

/// The start of a name up to `objects/`, if the rest is git's for a loose object, its temporary file or its directory.
fn object_store(name: &[u8]) -> Option<&[u8]> {
    let is_hex = |part: &[u8]| part.iter().all(u8::is_ascii_hexdigit);
    let last = name.rsplit(|byte| *byte == b'/').next()?;
    let is_file = last.starts_with(b"tmp_obj_") || (last.len() > 2 && is_hex(last));
    let directory = if is_file { name.strip_suffix(last)?.strip_suffix(b"/")? } else { name };
    let (store, digits) = directory.split_last_chunk::<2>()?;
    (is_hex(digits) && store.ends_with(b"/objects/")).then_some(store)
}

fn normalize(path: &Path) -> PathBuf {
    let mut plain = PathBuf::with_capacity(path.as_os_str().len());
    for part in path.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    plain
}
