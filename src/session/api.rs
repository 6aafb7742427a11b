//! The library's methods of a session, which it calls a `Sandbox`. They are a promise to users.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::child::{Child, Output};
use super::{Session, launch};
use crate::audit::Warning;
use crate::backend::{self, Isolation};
use crate::error::Result;
use crate::policy::{Config, IsolationLevel};
use crate::sandbox::Command;

impl Session {
    /// Starts a sandbox, and returns once it has proved its confinement.
    pub async fn launch(policy: &Config) -> Result<Self> {
        launch::finish(launch::start(&*backend::select(policy)?, policy, None, Default::default()).await?)
            .await
    }

    /// A name that nobody can guess, under which the audit log knows it.
    pub fn id(&self) -> &str {
        self.sandbox().id()
    }

    /// The workspace's path inside the sandbox. Relative paths start there.
    pub fn workspace(&self) -> &Path {
        self.sandbox().workspace()
    }

    /// The kind of boundary that is really around this sandbox.
    pub fn isolation(&self) -> Isolation {
        self.sandbox().capabilities().isolation
    }

    /// For [`Isolation::Process`], the kernel's mechanisms. A config file or a variable may have chosen a
    /// weaker level than the default.
    pub fn isolation_level(&self) -> Option<IsolationLevel> {
        (self.isolation() == Isolation::Process).then_some(self.policy().provider.isolation)
    }

    /// False once the sandbox has ended, for whatever reason.
    pub fn is_running(&self) -> bool {
        self.sandbox().is_running()
    }

    /// Runs a command to its end. It is killed if it writes more than 256 MiB to one stream.
    pub async fn run(&self, command: Command) -> Result<Output> {
        self.spawn(command).await?.output().await
    }

    /// Starts a command, and returns its streams.
    pub async fn spawn(&self, mut command: Command) -> Result<Child> {
        self.copy_in().await?;
        let input = command.take_input();
        Ok(Child::new(self.clone(), self.start(command).await?, input))
    }

    /// Reads a file of up to 64 MiB. Where the workspace is a copy, the host's changes arrive with the next
    /// command.
    pub async fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.files().read(path).await
    }

    /// Replaces a file in one step, or makes it and its parents. It keeps its owner, mode, ACL and extended
    /// attributes. Other hard links to it keep the old contents, and a warning says so.
    pub async fn write_file(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        self.files().write(path, contents).await
    }

    /// Copies a file or a directory of the host to `path`, and returns the size of its files.
    ///
    /// Directories merge. Links in a directory are copied as links.
    pub async fn push(&self, local: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<u64> {
        self.files().push(local, path).await
    }

    /// Copies a file or a directory at `path` to the host, and returns the size of its files.
    ///
    /// Nothing is written outside `local`, and no set-id bit is kept. Devices, and links that lead out
    /// of the directory, are left out; [`take_warnings`](Self::take_warnings) names them.
    pub async fn pull(&self, path: impl AsRef<Path>, local: impl AsRef<Path>) -> Result<u64> {
        self.files().pull(path, local).await
    }

    /// Makes a port of the sandbox reachable from the host, and returns the address on its loopback.
    pub async fn expose_port(&self, port: u16) -> Result<SocketAddr> {
        self.sandbox().expose_port(port)
    }

    /// When the sandbox will end by itself, if it will.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.lifetime().expires_at()
    }

    /// Makes the sandbox end that long from now. The policy's lifetime, counted from the launch, is the limit.
    pub async fn extend(&self, time: Duration) -> Result<SystemTime> {
        self.sandbox().require_running()?;
        self.lifetime().extend(time)
    }

    /// What the user should know of what has happened since the last call, such as a host that was
    /// denied, or a file planted for the host's git. Where the workspace is a copy, its changes are copied back
    /// first, so that a loss among them is told too.
    pub async fn take_warnings(&self) -> Vec<Warning> {
        self.copy_back().await;
        self.sandbox().take_warnings().await
    }

    /// Kills every process in the sandbox, and removes what it does not keep. Where the workspace is a copy,
    /// its last changes are copied back first, which dropping the sandbox does not do.
    ///
    /// It fails if that copy did, or if any file could not be written or deleted on the host. The sandbox has
    /// ended all the same, and [`take_warnings`](Self::take_warnings) still answers. What is not meant to come
    /// back gives only a warning: files that git ignores, and changes to a read-only workspace.
    pub async fn close(&self) -> Result<()> {
        self.close_or_warn().await;
        self.require_no_loss()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_shared_directory_is_readable_and_not_writable() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("note"), "hello").unwrap();
        let sandbox = Session::launch(&Config::builder().build().unwrap()).await.unwrap();
        let inside = sandbox.files().share(directory.path()).await.unwrap();
        assert_eq!(sandbox.files().share(directory.path()).await.unwrap(), inside);

        let script = "cat $1/note; touch $1/new || touch $1/../new || echo ' refused'";
        let output = sandbox.run(Command::shell(script).arg(&inside)).await.unwrap();
        assert_eq!(output.stdout, b"hello refused\n");
    }
}
