//! Work on directory trees whose files belong to a sandbox's accounts.
//!
//! That takes a user namespace, which a process with threads cannot enter. So the guest's program does each job.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::Pid;

use super::{
    Graft, IdMap, Ids, Owner, RANGE_LENGTH, RESERVED_ID, ROOTS_RANGE, UNMAPPED_REMEDY, USER_ID, output_of,
};
use crate::error::{Error, Result};
use crate::guest::trees::is_covered;
use crate::guest::wire::{
    IN_USER_NAMESPACE, TREES, TreeJob, TreeQuery, TreeSize, Wire, read_counted, write_counted,
};
use crate::host::guest_file;

/// On a layer that one id owns: the image has given the default account something in it.
const HAS_USERS_FILES: &str = "user.tideyard.open";
const NOBODY: u32 = 65534;

impl IdMap {
    /// Gives each file its owner, and then its mode.
    pub fn give(&self, root: &Path, owners: &[Owner]) -> Result<()> {
        let is_users = |it: &Owner| it.uid == USER_ID || (it.gid == USER_ID && it.mode & 0o020 != 0);
        if !self.has_range() && owners.iter().any(|it| is_users(it) && !is_covered(&it.path)) {
            rustix::fs::setxattr(root, HAS_USERS_FILES, b"y", rustix::fs::XattrFlags::empty())
                .map_err(|errno| Error::io(format!("set the owners in {}", root.display()), errno))?;
        }
        let owner = |it: &Owner| Owner { uid: self.for_job(it.uid), gid: self.for_job(it.gid), ..it.clone() };
        let job = TreeJob::Give { root: root.into(), owners: owners.iter().map(owner).collect() };
        self.perform("set the owners in", root, &job).map(drop)
    }

    pub fn measure(&self, root: &Path) -> Result<TreeSize> {
        let user = self.has_range().then(|| self.for_job(USER_ID));
        let usage = self.perform("measure", root, &TreeJob::Measure { root: root.into(), user })?;
        let is_marked = rustix::fs::getxattr(root, HAS_USERS_FILES, &mut [0; 1]).is_ok();
        Ok(TreeSize { needs_range: usage.needs_range || is_marked, ..usage })
    }

    /// Makes `to` a copy of the layer `from`, or an empty layer, and adds the grafts.
    pub fn copy_layer(
        &self,
        from: Option<&Path>,
        to: &Path,
        left_out: &[PathBuf],
        grafts: &[Graft],
    ) -> Result<()> {
        let job = TreeJob::CopyLayer {
            from: from.map(Path::to_owned),
            to: to.into(),
            left_out: left_out.into(),
            grafts: grafts.into(),
            root_ids: (self.for_job(0), self.for_job(0)),
        };
        self.perform("copy files to", to, &job).map(drop)
    }

    /// A rename. Only its owner can move a directory into another.
    pub fn move_tree(&self, from: &Path, to: &Path) -> Result<()> {
        self.perform("move", from, &TreeJob::Move { from: from.into(), to: to.into() }).map(drop)
    }

    /// Fills an empty directory with what an overlay of `layers`, lowest first, has at `path`. No link is followed.
    pub fn fill(&self, layers: &[PathBuf], path: &Path, directory: &Path) -> Result<()> {
        let job = TreeJob::Fill { layers: layers.into(), path: path.into(), directory: directory.into() };
        self.perform("copy the image's", path, &job).map(drop)
    }

    /// Reads what an overlay of `layers`, lowest first, would show.
    pub fn read_layers(&self, layers: &[PathBuf]) -> io::Result<TreeReader> {
        self.start(&TreeJob::Read { layers: layers.into() }).map(TreeReader)
    }

    /// An id that a job has found, as an image has it.
    pub fn of_job(&self, id: u32) -> u32 {
        match self {
            Self::Root => self.in_image(Ids::both(id)).map_or(NOBODY, |it| it.uid),
            _ => id,
        }
    }

    pub(in crate::host) fn remove_tree(&self, root: &Path) -> io::Result<()> {
        self.run(&TreeJob::Remove { root: root.into() }).map(drop)
    }

    /// An id of an image, as the process that does a job sees it.
    fn for_job(&self, id: u32) -> u32 {
        let id = if id < RANGE_LENGTH { id } else { NOBODY };
        match self {
            Self::Root if id == USER_ID => RESERVED_ID,
            Self::Root => ROOTS_RANGE + id,
            Self::Subordinate { .. } => id,
            Self::One { .. } => USER_ID,
        }
    }

    fn perform(&self, verb: &str, path: &Path, job: &TreeJob) -> Result<TreeSize> {
        self.run(job).map_err(|error| {
            let is_unmapped = ["newuidmap", "newgidmap"].iter().any(|it| error.to_string().contains(it));
            let error = Error::io(format!("{verb} {}", path.display()), error);
            if is_unmapped { error.advise(UNMAPPED_REMEDY) } else { error }
        })
    }

    fn run(&self, job: &TreeJob) -> io::Result<TreeSize> {
        TreeSize::take(&mut &output_of(self.start(job)?)?[..]).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn start(&self, job: &TreeJob) -> io::Result<Child> {
        let needs_namespace = !matches!(self, Self::Root);
        let mut command = Command::new(format!("/proc/self/fd/{}", guest_file::open()?.as_raw_fd()));
        command.arg(TREES).args(needs_namespace.then_some(IN_USER_NAMESPACE)).env_clear();
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // A process that has ended instead says why.
        let has_namespace =
            needs_namespace && child.stdout.iter_mut().all(|it| it.read_exact(&mut [0]).is_ok());
        let mapped = match has_namespace {
            true => self.write(Pid::from_child(&child), Ids::both(USER_ID), Ids::own()),
            false => Ok(()),
        };
        if let Err(error) = mapped {
            let _ = output_of(child);
            return Err(error);
        }
        if has_namespace == needs_namespace {
            child.stdin.iter_mut().for_each(|input| _ = write_counted(job, input));
        }
        Ok(child)
    }
}

/// The process that answers for [`IdMap::read_layers`].
pub(crate) struct TreeReader(Child);

impl TreeReader {
    pub fn ask<T: Wire>(&mut self, query: &TreeQuery) -> io::Result<T> {
        self.send(query).and_then(read_counted).map_err(|error| {
            let mut words = String::new();
            let _ = self.0.kill();
            self.0.stderr.iter_mut().for_each(|it| _ = it.read_to_string(&mut words));
            if words.is_empty() { error } else { io::Error::other(words.trim()) }
        })
    }

    /// Returns where the answer comes.
    pub fn send(&mut self, query: &TreeQuery) -> io::Result<&mut ChildStdout> {
        let (input, output) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).ok_or(io::ErrorKind::BrokenPipe)?;
        write_counted(query, input).map(|()| output)
    }
}

impl Drop for TreeReader {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
