//! A container of ours, and its end.

use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::engine::Engine;
use super::limits::Enforced;
use super::mounts::Stage;
use crate::backend::replaced::Replaceable;
use crate::backend::share::link_tree;
use crate::backend::{BoxFuture, Enforcement, Instance, finish_on_own_thread};
use crate::error::{Error, Result};
use crate::guest::wire::CLEAN_UP;
use crate::host::git::{Endpoint, Opener, open_directory};
use crate::plan::Source;
use crate::sync::on_thread;

/// Its value is the sandbox's id.
pub(super) const LABEL: &str = "tideyard.sandbox";

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);

/// Dropping it removes the container, if that was ever made.
pub(super) struct Container {
    pub engine: Engine,
    pub name: String,
    /// The guest must be left to exit, since it then gives root's files to the user.
    ends_by_itself: bool,
    is_removed: AtomicBool,
}

impl Container {
    pub fn claim(engine: Engine, name: String, ends_by_itself: bool) -> Self {
        Self { engine, name, ends_by_itself, is_removed: false.into() }
    }
}

async fn remove(engine: &Engine, name: &str) {
    let target = format!("/containers/{name}?force=true&v=true");
    // The engine may be removing it already, and then refuses until that is done.
    let insist = async {
        while engine.api.delete(&target).await.is_err_and(|error| matches!(error.status(), Some(409 | 500))) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    // Failing that, the end of its input ends it.
    let _ = tokio::time::timeout(REMOVAL_TIMEOUT, insist).await;
}

impl Drop for Container {
    fn drop(&mut self) {
        if *self.is_removed.get_mut() {
            return;
        }
        finish_on_own_thread(async || remove(&self.engine, &self.name).await);
    }
}

/// Removes the container if we are killed, until it is dropped.
pub(super) struct Cleanup(Child);

impl Cleanup {
    pub fn start(container: &Container, program: &Path) -> Result<Self> {
        let mut command = Command::new(program);
        command.args([CLEAN_UP, &container.engine.url, &container.name]).env_clear().process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        loop {
            match command.spawn() {
                // Another thread's child still has the descriptor through which the program was written.
                Err(error) if error.kind() == std::io::ErrorKind::ExecutableFileBusy => {
                    std::thread::yield_now()
                }
                other => {
                    return other.map(Self).map_err(|error| {
                        Error::io(format!("run {}", program.display()), error)
                            .advise("point XDG_CACHE_HOME at a file system that allows programs")
                    });
                }
            }
        }
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(super) struct Running {
    // In this order: the container must be gone before its files are.
    pub container: Container,
    pub stage: Stage,
    pub enforced: Enforced,
    pub replaceable: Replaceable,
    pub broker_socket: Option<UnixListener>,
}

impl Instance for Running {
    fn enforcement(&self) -> Enforcement {
        self.enforced.in_words()
    }

    fn renew(&self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        self.replaceable.each_replaced(|mount| {
            let effect = match mount.source {
                Source::Tracked { .. } => "this sandbox still sees the old one",
                _ => "it is no longer protected in this sandbox, where a change to what the host runs is now undone, not refused",
            };
            warnings.push(format!("the host has replaced {}, and a running container cannot mount it anew: {effect}", mount.target.display()));
            Ok(())
        })?;
        Ok(warnings)
    }

    fn take_broker_socket(&mut self) -> Option<(Endpoint, Opener)> {
        Some((Endpoint::Listening(self.broker_socket.take()?), Box::new(open_directory)))
    }

    /// No mount can be added to a running container, but files can be to a directory that it has.
    fn share<'a>(&'a self, directory: &'a Path, target: &'a Path) -> BoxFuture<'a, Result<()>> {
        let (from, to) = (directory.to_owned(), self.stage.own(target));
        Box::pin(on_thread(move || {
            link_tree(&from, &to).map_err(|error| Error::io(format!("share {}", from.display()), error))
        }))
    }

    #[cfg(feature = "images")]
    fn commit(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async {
            let Container { engine, name, .. } = &self.container;
            let tag = crate::host::random_hex(6)?;
            // Its processes are stopped already, and a rootless engine may be unable to pause it.
            let commit =
                format!("/commit?container={name}&repo=localhost/tideyard-snapshot&tag={tag}&pause=false");
            let committed = engine.api.post(&commit, Some(&serde_json::json!({}))).await;
            let committed = committed.map_err(|error| engine.failed("commit the container", error))?;
            let id = committed["Id"].as_str().ok_or(super::api::ApiError::Malformed);
            Ok(Some(id.map_err(|error| engine.failed("commit the container", error))?.to_owned()))
        })
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let Container { engine, name, ends_by_itself, is_removed } = &self.container;
            if *ends_by_itself {
                let wait = format!("/containers/{name}/wait?condition=not-running");
                let _ = tokio::time::timeout(REMOVAL_TIMEOUT, engine.api.post(&wait, None)).await;
            }
            remove(engine, name).await;
            is_removed.store(true, Ordering::Relaxed);
        })
    }
}
