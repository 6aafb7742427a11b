//! A sandbox's files as an API offers them: of any size, with all their details, and as root if allowed.

use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use super::records::{Change, Labels, Metadata, Record};
use super::{code_for, send_chunk};
use crate::error::{Error, ErrorCode, Result, describe};
use crate::guest::wire::{self, CHUNK, FileOperation, MAX_RECORD, Outcome, Request, Stage, ToHost};
use crate::link::{Channel, Sender};
use crate::policy::paths::is_system_path;
use crate::sandbox::{Sandbox, account_error, advice};

pub(crate) struct FileApi {
    sandbox: Sandbox,
    user: Option<String>,
    overrides_modes: bool,
}

/// An operation under way. Dropping it ends it.
pub(crate) struct Operation {
    sandbox: Sandbox,
    channel: Channel,
    verb: &'static str,
    path: PathBuf,
    user: Option<String>,
}

/// The records that an operation sends.
pub(crate) struct Records<T> {
    operation: Operation,
    received: Vec<u8>,
    taken: usize,
    kind: PhantomData<fn() -> T>,
}

/// A file that is being written. It stays as it was unless [`Self::finish`] is reached.
pub(crate) struct Upload(Operation);

impl FileApi {
    pub fn new(sandbox: &Sandbox, as_root: bool) -> Result<Self> {
        Self::for_user(sandbox, as_root.then_some("root"))
    }

    /// Every operation has that account's rights, as [`Command::user`](crate::sandbox::Command::user) names it. In a
    /// container with root, the default account has root's.
    pub fn for_user(sandbox: &Sandbox, user: Option<&str>) -> Result<Self> {
        user.iter().try_for_each(|user| sandbox.require_root("files cannot be used as", user))?;
        Ok(Self { sandbox: sandbox.clone(), user: user.map(String::from), overrides_modes: false })
    }

    /// Where the default account has `sudo`, lets it do whatever root could. What it makes is still its own,
    /// and a file of its own that it has made unreadable stays so.
    pub fn overriding_modes(self) -> Self {
        Self { overrides_modes: self.user.is_none() && self.sandbox.policy().allow_root, ..self }
    }

    pub(in crate::sandbox) async fn begin(
        &self,
        verb: &'static str,
        path: &Path,
        operation: impl FnOnce(PathBuf) -> FileOperation,
    ) -> Result<Operation> {
        let (path, user) = (self.sandbox.files().checked_path(path)?, self.user.clone());
        let operation = operation(path.clone());
        let overrides_modes = self.overrides_modes;
        let channel =
            self.sandbox.open(Request::File { operation, user: user.clone(), overrides_modes }).await?;
        Ok(Operation { channel, sandbox: self.sandbox.clone(), verb, path, user })
    }

    pub async fn read(&self, path: &Path) -> Result<Operation> {
        self.begin("read", path, |path| FileOperation::Read { path, skip_lines: 0, max_bytes: u64::MAX })
            .await
    }

    pub async fn write(&self, path: &Path, labels: Labels) -> Result<Upload> {
        self.begin("write", path, |path| FileOperation::Save { path, labels }).await.map(Upload)
    }

    pub async fn describe(&self, path: &Path) -> Result<Metadata> {
        self.begin("find", path, |path| FileOperation::Describe { path }).await?.records().first().await
    }

    pub async fn walk(&self, path: &Path, depth: u32) -> Result<Records<Metadata>> {
        self.begin("list", path, |path| FileOperation::Walk { path, depth }).await.map(Operation::records)
    }

    pub async fn make_directory(&self, path: &Path) -> Result<()> {
        self.begin("make", path, |path| FileOperation::MakeDirectory { path, parents: true })
            .await?
            .done()
            .await
    }

    pub async fn remove(&self, path: &Path) -> Result<()> {
        self.begin("remove", path, |path| FileOperation::Remove { path, recursive: true }).await?.done().await
    }

    pub async fn relocate(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.sandbox.files().checked_path(to)?;
        self.begin("move", from, |from| FileOperation::Move { from, to }).await?.done().await
    }

    /// Returns once no change can be missed.
    pub async fn watch(&self, path: &Path, recursive: bool, describe: bool) -> Result<Records<Change>> {
        let mut changes = self
            .begin("watch", path, |path| FileOperation::Watch { path, recursive, describe })
            .await?
            .records();
        changes.first().await.map(|_| changes)
    }
}

impl Operation {
    /// The next piece of its output, or `None` once it has succeeded. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        // Watches and uploads wait for others, however long that takes.
        let may_idle = matches!(self.verb, "watch" | "write");
        match if may_idle { self.channel.next().await } else { self.channel.answer().await }? {
            ToHost::Data { bytes, .. } => Ok(Some(bytes.0)),
            ToHost::Finished { outcome: Outcome::Done { .. } } => Ok(None),
            ToHost::Finished { outcome: Outcome::Failed { stage, errno } } => Err(self.failure(stage, errno)),
            _ => Err(self.error(ErrorCode::Io, "the operation was killed in the sandbox")),
        }
    }

    pub async fn done(mut self) -> Result<()> {
        self.next().await?.map_or(Ok(()), |_| Err(self.nonsense()))
    }

    pub fn sender(&self) -> Sender {
        self.channel.sender()
    }

    pub fn records<T>(self) -> Records<T> {
        Records { operation: self, received: Vec::new(), taken: 0, kind: PhantomData }
    }

    fn error(&self, code: ErrorCode, cause: &str) -> Error {
        code.because(format!("cannot {} {}: {cause}", self.verb, self.path.display()))
    }

    fn nonsense(&self) -> Error {
        self.error(ErrorCode::Io, "the sandbox's answer is not what was asked for")
    }

    fn failure(&self, stage: Stage, errno: i32) -> Error {
        let cause = describe(&io::Error::from_raw_os_error(errno));
        match errno {
            _ if stage == Stage::Account => account_error(self.user.as_deref().unwrap_or_default(), errno),
            _ if stage == Stage::NotRegularFile || errno == libc::ENXIO => {
                self.error(ErrorCode::InvalidArgument, "it is a device, a pipe or a socket; use a command")
            }
            libc::ENOSPC | libc::EMFILE if self.verb == "watch" => self.error(
                ErrorCode::LimitReached,
                "the host's fs.inotify limits are reached; stop other watches",
            ),
            libc::ENOSPC | libc::EDQUOT | libc::EAGAIN => self.error(ErrorCode::LimitReached, &cause),
            libc::ENOTDIR if self.verb == "find" => self.error(ErrorCode::NotFound, &cause),
            libc::EINVAL | libc::ERANGE | libc::E2BIG => self.error(ErrorCode::InvalidArgument, &cause),
            libc::EROFS | libc::EBUSY => {
                self.error(code_for(errno), &cause).advise(advice::write_refusal(&self.sandbox, &self.path))
            }
            libc::EACCES if matches!(self.verb, "write" | "make") && is_system_path(&self.path) => {
                self.error(code_for(errno), &cause).advise(advice::remedies::no_remedy(&self.sandbox))
            }
            _ => self.error(code_for(errno), &cause),
        }
    }
}

impl<T: Record> Records<T> {
    /// `None` after the last one. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<T>> {
        loop {
            let mut rest = &self.received[self.taken..];
            let record = wire::take_frame(&mut rest, MAX_RECORD).map_err(|_| self.operation.nonsense())?;
            self.taken = self.received.len() - rest.len();
            if let Some((_, record)) = record {
                return Ok(Some(T::decode(record)));
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            let Some(bytes) = self.operation.next().await? else { return Ok(None) };
            self.received.extend(bytes);
        }
    }

    pub async fn first(&mut self) -> Result<T> {
        self.next().await?.ok_or_else(|| self.operation.nonsense())
    }
}

impl Records<Change> {
    /// Asks for a [`Change::CaughtUp`] after all that has happened so far.
    pub async fn catch_up(&mut self) {
        // If the watch has ended, the next record says why.
        let _ = self.operation.sender().write(&[0], None).await;
    }
}

impl Upload {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(CHUNK - 4) {
            let sender = self.0.sender();
            tokio::select! {
                biased;
                Ok(()) = send_chunk(&sender, piece) => {}
                outcome = self.0.next() => return Err(outcome.err().unwrap_or_else(|| self.0.nonsense())),
            }
        }
        Ok(())
    }

    pub async fn finish(self) -> Result<()> {
        // If the guest has stopped reading, its outcome says why.
        let _ = send_chunk(&self.0.sender(), &[]).await;
        self.0.done().await
    }
}
