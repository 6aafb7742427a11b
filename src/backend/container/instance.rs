//! A container of ours, and its end.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use bollard::query_parameters::{
    ListContainersOptionsBuilder, RemoveContainerOptionsBuilder, WaitContainerOptionsBuilder,
};
use futures_util::StreamExt;

use super::engine::{Engine, status_of};
use super::limits::Enforced;
use super::mounts::Stage;
use crate::backend::replaced::Replaceable;
use crate::backend::{BoxFuture, Enforcement, Instance, Source};
use crate::error::{Error, Result};

/// Its value is the sandbox's id.
pub(super) const LABEL: &str = "tideyard.sandbox";
/// No living Tideyard leaves a container unstarted for this long.
const UNSTARTED_SECONDS: i64 = 300;
const REMOVAL_PATIENCE: Duration = Duration::from_secs(20);

/// Dropping it removes the container, if that was ever made.
pub(super) struct Container {
    pub engine: Engine,
    pub name: String,

    /// The guest has work to do at its end: it gives root's files to the user.
    ends_by_itself: bool,
    is_removed: AtomicBool,
}

impl Container {
    pub fn claim(engine: Engine, name: String, ends_by_itself: bool) -> Self {
        Self { engine, name, ends_by_itself, is_removed: false.into() }
    }
}

async fn remove(engine: &Engine, name: &str) {
    let options = || Some(RemoveContainerOptionsBuilder::new().force(true).v(true).build());
    // The engine may be removing it already, and then refuses until that is done.
    let is_gone =
        |outcome: Result<(), _>| !outcome.is_err_and(|error| matches!(status_of(&error), Some(409 | 500)));
    let insist = async {
        while !is_gone(engine.api.remove_container(name, options()).await) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    // Failing that, the end of its input ends it.
    let _ = tokio::time::timeout(REMOVAL_PATIENCE, insist).await;
}

impl Drop for Container {
    fn drop(&mut self) {
        if *self.is_removed.get_mut() {
            return;
        }
        // There may be no runtime here, or one that must not be blocked on.
        let remove_now = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(async { Some(remove(&self.engine.anew()?, &self.name).await) })
        };
        std::thread::scope(|scope| drop(std::thread::Builder::new().spawn_scoped(scope, remove_now)));
    }
}

/// Removes what a Tideyard left that was killed between making a container and starting it. Once is
/// enough for a process.
pub(super) async fn sweep(engine: &Engine) {
    static SWEPT: AtomicBool = AtomicBool::new(false);
    if SWEPT.swap(true, Ordering::Relaxed) {
        return;
    }
    let filters = HashMap::from([("label", vec![LABEL]), ("status", vec!["created"])]);
    let options = ListContainersOptionsBuilder::new().all(true).filters(&filters).build();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    for container in engine.api.list_containers(Some(options)).await.unwrap_or_default() {
        if let Some(id) =
            container.id.filter(|_| container.created.is_some_and(|at| now - at > UNSTARTED_SECONDS))
        {
            remove(engine, &id).await;
        }
    }
}

pub(super) struct Running {
    // In this order: the container must be gone before its files are.
    pub container: Container,
    pub stage: Stage,
    pub enforced: Enforced,
    pub replaceable: Replaceable,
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
                _ => "it is no longer protected in this sandbox, where a change to what git runs is now reported, not refused",
            };
            warnings.push(format!("the host has replaced {}, and a running container cannot mount it anew: {effect}", mount.target.display()));
            Ok(())
        })?;
        Ok(warnings)
    }

    fn share<'a>(&'a self, directory: &'a Path, target: &'a Path) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let linked = tokio::task::spawn_blocking(self.stage.sharer(directory, target)).await;
            linked
                .unwrap_or_else(|error| Err(error.into()))
                .map_err(|error| Error::io(format!("share {}", directory.display()), error))
        })
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let Container { engine, name, ends_by_itself, is_removed, .. } = &self.container;
            if *ends_by_itself {
                let mut exit =
                    engine.api.wait_container(name, Some(WaitContainerOptionsBuilder::new().build()));
                let _ = tokio::time::timeout(REMOVAL_PATIENCE, exit.next()).await;
            }
            remove(engine, name).await;
            is_removed.store(true, Ordering::Relaxed);
        })
    }
}
