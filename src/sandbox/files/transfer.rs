//! Copies files and directories between the host and a sandbox, as a stream.
//!
//! No link is followed out, and no set-id bit is kept. A pulled file gets the user's umask, or the read and write
//! bits of the file that it replaces. Devices, and on a pull links that lead out of the directory, are left out with
//! a warning. Each file is replaced atomically.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tokio::sync::mpsc;

use super::{Files, code_for};
use crate::audit::WarningKind;
use crate::error::{Error, ErrorCode, Result, describe};
use crate::guest::wire::listing::MirrorStep;
use crate::guest::wire::{CHUNK, FileOperation, Outcome, Request, ToHost, Wire};
use crate::host::confined::{Confined, Copied};
use crate::host::hidden::Finder;
use crate::link::Channel;
use crate::plan::{Access, Source, is_private};
use crate::policy::paths::{self, normalize};
use crate::sandbox::advice;

/// Chunks on their way between the runtime and the thread that does the host's file work.
const QUEUE: usize = 4;
/// About a million files.
const MAX_LISTING_BYTES: u64 = 128 << 20;

struct Outgoing(mpsc::Sender<Vec<u8>>);

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.to_vec()).map(|()| bytes.len()).or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Incoming(mpsc::Receiver<Vec<u8>>, io::Cursor<Vec<u8>>);

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.position() == self.1.get_ref().len() as u64 {
            self.1 = io::Cursor::new(self.0.blocking_recv().unwrap_or_default());
        }
        self.1.read(buffer)
    }
}

impl Files<'_> {
    /// Copies a file or a directory of the host to `path`, and returns the size of its files.
    pub async fn push(&self, local: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<u64> {
        self.push_from(anywhere(local.as_ref())?, path.as_ref()).await
    }

    /// Copies a file or a directory at `path` to the host, and returns the size of its files.
    pub async fn pull(&self, path: impl AsRef<Path>, local: impl AsRef<Path>) -> Result<u64> {
        self.pull_to(path.as_ref(), anywhere(local.as_ref())?).await
    }

    pub async fn push_from(&self, local: Confined, path: &Path) -> Result<u64> {
        self.push_with(local, path, |local, mut out, copied| local.pack(&mut out, copied)).await
    }

    /// `pack` writes the archive.
    pub async fn push_with(
        &self,
        local: Confined,
        path: &Path,
        pack: impl FnOnce(&Confined, &mut dyn Write, &mut Copied) -> io::Result<()> + Send + 'static,
    ) -> Result<u64> {
        let (mut channel, path) = self.open(path, |path| FileOperation::Unpack { path }).await?;
        let ((chunks, mut packed), sender) = (mpsc::channel(QUEUE), channel.sender());
        let packing = on_host("read", local, move |local, copied| {
            pack(local, &mut BufWriter::with_capacity(CHUNK, Outgoing(chunks)), copied)
        });
        let send = async {
            while let Some(chunk) = packed.recv().await {
                if sender.write(&chunk, None).await.is_err() {
                    // The guest has stopped reading, and its outcome says why.
                    std::future::pending::<()>().await;
                }
            }
            Ok(())
        };
        let unpacking = self.answer("write", &path, &mut channel, 0);
        let (copied, (), _) = tokio::try_join!(packing, send, unpacking)?;
        Ok(self.report(&copied, "they cannot be read, or are devices, pipes or sockets"))
    }

    pub async fn pull_to(&self, path: &Path, local: Confined) -> Result<u64> {
        let (channel, path) = self.open(path, |path| FileOperation::Pack { path }).await?;
        self.pull_with(channel, &path, local, Confined::unpack).await
    }

    /// Starts a step of keeping a copy of the workspace up to date.
    pub async fn open_mirror(&self, step: MirrorStep) -> Result<Channel> {
        self.0.open(Request::Mirror { root: self.0.workspace().into(), step }).await
    }

    /// Runs such a step to its end, and returns its output.
    pub async fn mirror(&self, verb: &str, step: MirrorStep) -> Result<Vec<u8>> {
        let mut channel = self.open_mirror(step).await?;
        Ok(self.answer(verb, self.0.workspace(), &mut channel, MAX_LISTING_BYTES).await?.0)
    }

    /// Runs a step that lists the workspace, and decodes the listing.
    pub async fn listing<T: Wire>(&self, step: MirrorStep) -> Result<T> {
        let bytes = self.mirror("list", step).await?;
        T::take(&mut &bytes[..]).ok_or_else(|| ErrorCode::Io.because("the sandbox's listing is malformed"))
    }

    /// `channel` carries the archive, of what is at `path`, and `unpack` reads it.
    pub async fn pull_with(
        &self,
        mut channel: Channel,
        path: &Path,
        local: Confined,
        unpack: impl FnOnce(&Confined, &mut dyn Read, &mut Copied) -> io::Result<()> + Send + 'static,
    ) -> Result<u64> {
        let (chunks, received) = mpsc::channel(QUEUE);
        let unpacking = on_host("write", local, |local, copied| {
            unpack(local, &mut Incoming(received, Default::default()), copied)
        });
        let receive = async move {
            loop {
                match channel.answer().await? {
                    ToHost::Data { bytes, .. } => {
                        if chunks.send(bytes.0).await.is_err() {
                            // The unpacking is over, and its result says how.
                            return Ok(Outcome::Done { size: 0 });
                        }
                    }
                    ToHost::Finished { outcome } => return Ok(outcome),
                    _ => return Err(ErrorCode::Io.because("the sandbox's answer is not what was asked for")),
                }
            }
        };
        // Both run to their end, so that no temporary file is left when this returns.
        let (copied, outcome) = tokio::join!(unpacking, receive);
        self.size_or_error("read", path, &outcome?)?;
        Ok(self.report(
            &copied?,
            "they cannot be read, are devices, pipes or sockets, or are links that lead out",
        ))
    }

    fn report(&self, copied: &Copied, why: &str) -> u64 {
        if let (names, count @ 1..) = &copied.left_out {
            let names: Vec<_> = names.iter().map(|name| format!("{:.200}", name.to_string_lossy())).collect();
            self.0
                .notices()
                .add(WarningKind::Files, &format!("left out ({count}), because {why}: {}", names.join(", ")));
        }
        copied.size
    }

    /// The host's side of a path as this sandbox sees it, if it lies in a grant that allows the access.
    pub async fn granted(&self, path: &Path, write: bool) -> Result<Confined> {
        self.0.require_workspace()?;
        let hidden = self.0.hidden().await?;
        let view = &self.0.plan().view;
        let named =
            normalize(&self.0.workspace().join(paths::expand_home(self.checked_path(path).map(|_| path)?)));
        let refused = || {
            let (verb, flag) = if write { ("write", "--writable-root") } else { ("read", "--readable-root") };
            ErrorCode::PermissionDenied
                .because(format!(
                    "{} is not in a directory that the default sandbox may {verb}",
                    named.display()
                ))
                .advise(format!("use a path in the workspace, or have it granted with {flag}"))
        };

        let scratch = match view.enclosing(&self.0.plan().host_workdir) {
            Some((_, Source::Private { path })) => Some(path),
            _ => None,
        };
        let on_host = scratch
            .zip(named.strip_prefix(self.0.workspace()).ok())
            .map_or_else(|| self.0.plan().on_host(&named), |(root, rest)| root.join(rest));
        if scratch.is_some() {
            self.0.require_running()?;
        }
        let real = paths::resolve_new(&on_host).map_err(|_| refused())?;
        let is_granted = |path: &Path| self.0.policy().roots().any(|root| path.starts_with(&root.real));
        let (root, access) = match (scratch.filter(|root| real.starts_with(root)), view.enclosing(&real)) {
            (Some(root), _) => (root, Access::Write),
            (_, Some((_, Source::Host { path, access, .. }))) if is_granted(&real) => (path, *access),
            _ => return Err(refused()),
        };
        if write && access != Access::Write {
            return Err(ErrorCode::PermissionDenied
                .because(format!("{} is read-only", named.display()))
                .advise(advice::write_limit(self.0)));
        }
        if Finder::new(hidden.clone()).hides(&real, real.is_dir()) {
            return Err(ErrorCode::PermissionDenied
                .because(format!("cannot reach {}", named.display()))
                .advise(advice::HIDDEN));
        }
        let status = |path: &Path| path.symlink_metadata().ok();
        let owner =
            status(root).filter(|it| access != Access::Read || is_private(it)).map(|it| (it.uid(), it.gid()));
        let directory = if root.is_dir() { root } else { root.parent().unwrap_or(root) };
        Ok(Confined {
            path: real.strip_prefix(directory).map_err(|_| refused())?.to_owned(),
            root: directory.to_owned(),
            closed: view
                .closed_below(root, write)
                .chain(hidden.paths.keys().map(PathBuf::as_path))
                .filter_map(status)
                .map(|it| (it.dev(), it.ino()))
                .collect(),
            acting_for: rustix::process::geteuid().is_root().then_some(owner),
            hidden: Finder::new(hidden).into(),
            ..Confined::default()
        })
    }
}

/// A path that the embedding program chose, and so may be anywhere.
fn anywhere(local: &Path) -> Result<Confined> {
    let real = paths::resolve_new(local).map_err(|error| host_error("reach", local, &error))?;
    let root = real.ancestors().skip(1).find(|it| it.is_dir()).unwrap_or(Path::new("/"));
    Ok(Confined {
        path: real.strip_prefix(root).unwrap_or(&real).to_owned(),
        root: root.to_owned(),
        ..Confined::default()
    })
}

/// Starts the work at once, on a thread of its own.
fn on_host<F>(verb: &'static str, local: Confined, work: F) -> impl Future<Output = Result<Copied>>
where
    F: FnOnce(&Confined, &mut Copied) -> io::Result<()> + Send + 'static,
{
    let task = tokio::task::spawn_blocking(move || {
        let mut copied = Copied::default();
        let outcome = work(&local, &mut copied);
        let path: PathBuf = local.root.iter().chain(&local.path).chain(&copied.current).collect();
        outcome.map(|()| copied).map_err(|error| host_error(verb, &path, &error))
    });
    async { task.await.map_err(Error::internal)? }
}

fn host_error(verb: &str, path: &Path, error: &io::Error) -> Error {
    let errno = error.raw_os_error().unwrap_or_default();
    let failed = |code: ErrorCode, cause: &str| {
        code.because(format!("cannot {verb} the host's {}: {cause}", path.display()))
    };
    match errno {
        libc::EROFS => {
            failed(ErrorCode::PermissionDenied, "it is protected or read-only").advise("copy to another path")
        }
        libc::ELOOP => failed(ErrorCode::PermissionDenied, "a link is in the way, and is not followed")
            .advise("remove it"),
        libc::ENXIO => failed(ErrorCode::InvalidArgument, "it is a device, a pipe or a socket"),
        libc::EISDIR => {
            failed(ErrorCode::InvalidArgument, "it is a directory").advise("give the new file's own path")
        }
        _ => failed(code_for(errno), &describe(error)),
    }
}
