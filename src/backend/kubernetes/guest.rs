//! Puts the guest into a pod of any image, and reaches it there.
//!
//! The container starts as a shell that waits. An exec writes the guest and signals that shell, which
//! then becomes the guest. So the guest is PID 1, and the pod ends when it does.
//!
//! Commands have the guest's uid. One that replaces the guest's file runs under the runtime's seccomp filter alone
//! when the stream is next opened, so the pod is the boundary.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::api::{Api, PODS};
use super::exec::Exec;
use super::manifest;
use super::startup::not_started;
use super::status::{DELETED, Status};
use crate::backend::BoxFuture;
use crate::backend::remote::{Attach, SOCKET};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{ATTACH, GUEST_PATH, REACH, SERVE};
use crate::link::{Reader, Writer};
use crate::plan::Plan;
use crate::sync::lock;

pub(super) const CONTAINER: &str = "sandbox";
pub(super) const DIRECTORY: &str = "/.tideyard";
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60);
const TRIES: u32 = 4;

pub(super) fn waiting_script() -> String {
    format!(
        "trap 'kill -9 $!; wait; exec {GUEST_PATH} {SERVE} {SOCKET}' USR1; sleep 300 & : > {DIRECTORY}/waiting; wait $!"
    )
}

/// Running it twice does no harm. With no addresses, `--reach` only shows that the guest can run here.
pub(super) fn delivery_script(bytes: usize) -> String {
    format!(
        "set -e; cd {DIRECTORY}
         if [ ! -x guest ]; then head -c {bytes} > guest; [ $(wc -c < guest) -eq {bytes} ]; chmod 555 guest; fi
         ./guest {REACH}; until [ -e waiting ]; do sleep 1; done; kill -s USR1 1"
    )
}

pub(super) fn unusable_image(plan: &Plan, cause: &str) -> Error {
    ErrorCode::Unsupported
        .because(format!("the guest cannot start in the image {}: {}", manifest::image(plan), cause.trim()))
        .advise("an image needs /bin/sh, with chmod, head, sleep and wc on its PATH")
}

#[derive(Clone)]
pub(super) struct Guest(Arc<Shared>);

struct Shared {
    api: Api,
    pod: String,
    endurance: Duration,
    has_attached: AtomicBool,
    connection: Mutex<Option<AbortOnDropHandle<String>>>,
}

impl Guest {
    pub fn new(api: &Api, pod: &str, endurance: Duration) -> Self {
        let (has_attached, connection) = Default::default();
        Self(Arc::new(Shared { api: api.clone(), pod: pod.into(), endurance, has_attached, connection }))
    }

    /// Runs a script that may be repeated, and returns its output.
    pub async fn run(&self, script: &str, input: &[u8], plan: &Plan) -> Result<String> {
        let (api, mut tries) = (&self.0.api, 0);
        loop {
            let failure = match api.exec(&self.0.pod, CONTAINER, &["/bin/sh", "-c", script]).await {
                Ok(connection) => match timeout(SCRIPT_TIMEOUT, finish(connection.into(), input)).await {
                    Ok(Ok(output)) => return Ok(output),
                    Ok(Err((_, complaint))) if !complaint.is_empty() => {
                        return Err(unusable_image(plan, &complaint));
                    }
                    Ok(Err((cause, _))) => not_started(&cause.to_string()),
                    Err(_) => return Err(not_started("its pod does not answer")),
                },
                Err(error) if error.code() == ErrorCode::PermissionDenied => return Err(error),
                Err(error) => error,
            };
            tries += 1;
            // A status takes a moment to catch up.
            sleep(Duration::from_millis(500) * tries).await;
            match self.status(api).await? {
                Status::Ended(reason) => return Err(not_started(&reason)),
                Status::Exited(message) => return Err(unusable_image(plan, &message)),
                _ if tries == TRIES => return Err(failure),
                _ => {}
            }
        }
    }

    async fn status(&self, api: &Api) -> Result<Status> {
        Ok(api.get(PODS, &self.0.pod).await?.map_or(Status::Ended(DELETED.into()), |pod| Status::of(&pod)))
    }

    /// Waits for the end of the connection, which the end of the container brings.
    pub async fn detached(&self) {
        let connection = lock(&self.0.connection).take();
        if let Some(connection) = connection {
            let _ = connection.await;
        }
    }
}

/// The output, or what went wrong and what the program said.
async fn finish(mut exec: Exec, input: &[u8]) -> Result<String, (std::io::Error, String)> {
    let (mut output, mut reader) = (String::new(), exec.reader.take(4096));
    match tokio::join!(exec.writer.write_all(input), reader.read_to_string(&mut output)).1 {
        Ok(_) => Ok(output),
        Err(error) => Err((error, exec.connection.await.unwrap_or_default())),
    }
}

impl Attach for Guest {
    fn endurance(&self) -> Duration {
        self.0.endurance
    }

    fn attach(&self) -> BoxFuture<'_, Result<(Reader, Writer)>> {
        Box::pin(async {
            let (api, gone) =
                (self.0.api.without_retries(), |reason: &str| ErrorCode::SandboxNotRunning.because(reason));
            if self.0.has_attached.swap(true, Ordering::Relaxed) {
                match self.status(&api).await? {
                    Status::Ended(reason) => return Err(gone(&reason)),
                    Status::Exited(_) => return Err(gone("its guest process ended")),
                    _ => {}
                }
            }
            let Exec { reader, writer, connection } =
                api.exec(&self.0.pod, CONTAINER, &[GUEST_PATH, ATTACH, SOCKET]).await?.into();
            *lock(&self.0.connection) = Some(connection);
            Ok((reader, writer))
        })
    }
}
