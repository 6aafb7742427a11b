//! File operations. The guest performs them, so they can touch exactly what a command can.

pub(crate) mod records;
mod share;
pub(crate) mod streaming;
mod transfer;

use std::io;
use std::path::{Path, PathBuf};

use super::advice::remedies;
use super::{Sandbox, advice};
use crate::audit::WarningKind;
use crate::error::{Error, ErrorCode, Result, describe};
use crate::guest::wire::{self, CHUNK, EntryKind, FileOperation, Outcome, Request, Stage, ToHost, Wire};
use crate::link::{Channel, Sender};
use crate::plan::Workspace;
use crate::policy::paths::{is_system_path, normalize};

/// The largest file that is handled in memory.
pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_PATH_BYTES: usize = 4096;

pub(crate) struct Files<'a>(pub(super) &'a Sandbox);

/// One entry of a listing.
pub(crate) struct Entry {
    /// Relative to the directory that was asked for.
    pub path: PathBuf,
    /// `file`, `directory`, `symlink` or `other`.
    pub kind: &'static str,
    pub size: u64,
}

impl From<wire::Entry> for Entry {
    fn from(wire::Entry { path, kind, size }: wire::Entry) -> Self {
        let kind = match kind {
            EntryKind::File => Self::FILE,
            EntryKind::Directory => "directory",
            EntryKind::Symlink => "symlink",
            EntryKind::Other => "other",
        };
        Self { path, kind, size }
    }
}

impl Entry {
    pub const FILE: &str = "file";
}

pub(super) fn code_for(errno: i32) -> ErrorCode {
    match errno {
        libc::ENOENT => ErrorCode::NotFound,
        libc::EACCES | libc::EPERM | libc::EROFS | libc::EBUSY => ErrorCode::PermissionDenied,
        libc::EEXIST => ErrorCode::AlreadyExists,
        libc::EISDIR | libc::ENOTDIR | libc::ENOTEMPTY | libc::ENAMETOOLONG | libc::ELOOP => {
            ErrorCode::InvalidArgument
        }
        _ => ErrorCode::Io,
    }
}

/// Reads a channel to its outcome. A guest may send no more than `limit` bytes.
pub(super) async fn collect(channel: &mut Channel, limit: u64) -> Result<(Vec<u8>, Outcome)> {
    let mut output = Vec::new();
    loop {
        match channel.answer().await? {
            ToHost::Data { bytes, .. } if (output.len() + bytes.0.len()) as u64 <= limit => {
                output.extend(bytes.0)
            }
            ToHost::Finished { outcome } => return Ok((output, outcome)),
            _ => return Err(ErrorCode::Io.because("the sandbox's answer is not what was asked for")),
        }
    }
}

/// Sends a piece of a file. An empty one marks its end.
async fn send_chunk(sender: &Sender, piece: &[u8]) -> Result<(), ()> {
    let mut framed = Vec::with_capacity(piece.len() + 4);
    wire::write_chunk(piece, &mut framed).map_err(drop)?;
    sender.write(&framed, None).await.map_err(drop)
}

impl Files<'_> {
    /// Reads a file of up to 64 MiB.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (bytes, _) = self.read_part(path.as_ref(), 0, MAX_FILE_BYTES + 1).await?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let path = path.as_ref().display();
            return Err(ErrorCode::TooLarge
                .because(format!("{path} is larger than 64 MiB"))
                .advise("work on it with a command"));
        }
        Ok(bytes)
    }

    /// Up to `max_bytes` from the start of a line, and the size of the whole file.
    pub async fn read_part(&self, path: &Path, skip_lines: u64, max_bytes: u64) -> Result<(Vec<u8>, u64)> {
        self.perform("read", path, |path| FileOperation::Read { path, skip_lines, max_bytes }, max_bytes)
            .await
    }

    /// Replaces a file in one step, or makes it and its parents.
    pub async fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let _turn = self.0.0.writing.lock().await;
        self.replace(path.as_ref(), contents.as_ref()).await
    }

    /// Rewrites a file. No other write through this sandbox's API comes between the read and the write.
    pub async fn edit<T>(&self, path: &Path, edit: impl FnOnce(&[u8]) -> Result<(Vec<u8>, T)>) -> Result<T> {
        let _turn = self.0.0.writing.lock().await;
        let (contents, value) = edit(&self.read(path).await?)?;
        self.replace(path, &contents).await.map(|()| value)
    }

    async fn replace(&self, path: &Path, contents: &[u8]) -> Result<()> {
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            let path = self.0.plan().resolve(path);
            return Err(self.file_error("write", &path, Stage::FileOperation, libc::EISDIR));
        }
        let (mut channel, path) = self.open(path, |path| FileOperation::Write { path }).await?;
        let sender = channel.sender();
        let send = async {
            for piece in contents.chunks(CHUNK - 4).chain([&[][..]]) {
                // If the guest stops reading, its outcome says why.
                if send_chunk(&sender, piece).await.is_err() {
                    break;
                }
            }
            std::future::pending().await
        };
        let (output, _) = tokio::select! {
            answer = self.answer("write", &path, &mut channel, wire::SPLIT_LINK.len() as u64) => answer?,
            never = send => never,
        };
        if output == wire::SPLIT_LINK {
            let warning = format!(
                "{} had other hard links, which keep the old contents; to change them all, write to it with a command",
                normalize(&path).display()
            );
            self.0.notices().add(WarningKind::Files, &warning);
        }
        Ok(())
    }

    pub async fn list(&self, path: &Path, depth: u32, limit: u32) -> Result<Vec<Entry>> {
        let max_bytes = u64::from(limit) * 2 * MAX_PATH_BYTES as u64;
        let (bytes, _) =
            self.perform("list", path, |path| FileOperation::List { path, depth, limit }, max_bytes).await?;
        let mut rest = &bytes[..];
        let entries = std::iter::from_fn(|| wire::Entry::take(&mut rest));
        Ok(entries.map(Entry::from).take(limit as usize).collect())
    }

    pub async fn make_directory(&self, path: &Path, parents: bool) -> Result<()> {
        self.perform("make", path, |path| FileOperation::MakeDirectory { path, parents }, 0).await.map(drop)
    }

    pub async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        self.perform("remove", path, |path| FileOperation::Remove { path, recursive }, 0).await.map(drop)
    }

    async fn perform(
        &self,
        verb: &str,
        path: &Path,
        operation: impl FnOnce(PathBuf) -> FileOperation,
        limit: u64,
    ) -> Result<(Vec<u8>, u64)> {
        let (mut channel, path) = self.open(path, operation).await?;
        self.answer(verb, &path, &mut channel, limit).await
    }

    /// Starts an operation, and returns the absolute path that it was given.
    async fn open(
        &self,
        path: &Path,
        operation: impl FnOnce(PathBuf) -> FileOperation,
    ) -> Result<(Channel, PathBuf)> {
        let path = self.checked_path(path)?;
        Ok((
            self.0
                .open(Request::File {
                    operation: operation(path.clone()),
                    user: None,
                    overrides_modes: false,
                })
                .await?,
            path,
        ))
    }

    /// Up to `limit` bytes of an operation's output, and the size that it reports.
    async fn answer(
        &self,
        verb: &str,
        path: &Path,
        channel: &mut Channel,
        limit: u64,
    ) -> Result<(Vec<u8>, u64)> {
        let (output, outcome) = collect(channel, limit).await?;
        Ok((output, self.size_or_error(verb, path, &outcome)?))
    }

    /// Fails too if the workspace has been replaced, since no path into it then means what it says.
    pub fn checked_path(&self, path: &Path) -> Result<PathBuf> {
        self.0.require_workspace()?;
        match path.as_os_str().as_encoded_bytes() {
            [] => Err(Error::invalid("the path is empty; `.` is the workspace")),
            bytes if bytes.contains(&0) => Err(Error::invalid("a path cannot hold NUL")),
            bytes if bytes.len() > MAX_PATH_BYTES => {
                Err(Error::invalid("a path cannot be longer than 4096 bytes"))
            }
            _ => Ok(self.0.plan().resolve(path)),
        }
    }

    fn size_or_error(&self, verb: &str, path: &Path, outcome: &Outcome) -> Result<u64> {
        match *outcome {
            Outcome::Done { size } => Ok(size),
            Outcome::Failed { stage, errno } => Err(self.file_error(verb, path, stage, errno)),
            _ => Err(ErrorCode::Io
                .because(format!("cannot {verb} {}: the operation was killed in the sandbox", path.display()))
                .advise("try again")),
        }
    }

    fn file_error(&self, verb: &str, path: &Path, stage: Stage, errno: i32) -> Error {
        let failed = |cause: &str| format!("cannot {verb} {}: {cause}", path.display());
        if stage == Stage::NotRegularFile || errno == libc::ENXIO {
            return Error::invalid(failed("it is a device, a pipe or a socket")).advise("use a command");
        }
        let error = code_for(errno).because(failed(&describe(&io::Error::from_raw_os_error(errno))));
        let plain = normalize(path);
        let is_granted = plain.starts_with(self.0.workspace())
            || is_system_path(&plain)
            || self.0.policy().roots().any(|root| plain.starts_with(&root.real));
        let is_confined = errno == libc::EACCES && self.0.plan().workspace == Workspace::InPlace;
        let remedy = match errno {
            libc::EACCES | libc::EBUSY | libc::EROFS | libc::ENOENT => {
                remedies::hidden(self.0, path, errno == libc::EBUSY)
            }
            _ => None,
        };
        let remedy = remedy.or_else(|| match verb {
            _ if errno != libc::ENOENT && !is_confined => None,
            "write" | "make" => remedies::unwritable(self.0, path),
            _ => remedies::unseen(self.0, path),
        });
        if let Some(remedy) = remedy {
            return error.advise(remedy);
        }
        match errno {
            libc::EACCES | libc::EBUSY if verb == "remove" && plain == self.0.workspace() => {
                error.advise("the workspace itself stays; remove what is in it")
            }
            libc::EROFS | libc::EBUSY => error.advise(advice::write_refusal(self.0, path)),
            libc::ENOENT if verb == "make" => error.advise("set `parents` to make the missing ones too"),
            libc::ENOENT if !is_granted => {
                error.advise("the sandbox sees none of the host's files outside the workspace and the roots")
            }
            libc::ENOENT => error
                .advise("list_directory shows what is there; a link that leads out of the sandbox dangles"),
            libc::ENOSPC => {
                error.advise("the disk is full but for the host's reserve; delete what is not needed")
            }
            libc::EDQUOT if self.0.policy().limits.disk.is_some() => {
                error.advise("that would add more than --disk allows; delete what is not needed")
            }
            libc::EISDIR => error.advise("name a file; list_directory shows what is in a directory"),
            libc::ENOTEMPTY => error.advise("set `recursive` to remove it with all that is in it"),
            libc::EACCES if self.0.plan().workspace == Workspace::InPlace => {
                error.advise(advice::write_limit(self.0))
            }
            libc::EACCES => error.advise("its mode or its directory's forbids it"),
            _ => error,
        }
    }
}
