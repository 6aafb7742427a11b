//! Puts the guest into a sandbox, and reaches it there.
//!
//! Modal cannot renew a sandbox's time, so the lease is the guest itself. It becomes the main process,
//! whose end is the sandbox's, and it ends when it has not heard from us for two minutes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use prost::bytes::Bytes;
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::time::Instant;
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::exec::{Exec, MAX_WRITE_BYTES, Router};
use super::machine::{Machine, Task};
use super::messages::TaskExecStdioFileDescriptor::{Stderr, Stdout};
use super::retry::is_transient;
use crate::backend::remote::{self, Attach, SOCKET};
use crate::backend::{BoxFuture, account_entries};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{AS_USER, ATTACH, READY_LINE, SERVE, SUDO_DIRECTORY};
use crate::link::{Reader, Writer};
use crate::plan::Plan;

const GUEST: &str = "/tmp/.tideyard-guest";
/// Whom commands run as. Modal starts everything as root, and few images have an account of this number.
const USER_ID: u32 = 1789;
/// As long as the SDK waits for a sandbox that has its place, but does not answer yet.
const START_TIMEOUT: Duration = Duration::from_secs(310);
/// A first start of a large image is slow.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(600);

fn script(text: &str, arguments: &[&str]) -> Vec<String> {
    ["/bin/sh", "-c", text, "sh"].iter().chain(arguments).map(|word| (*word).into()).collect()
}

fn user(plan: &Plan) -> String {
    if plan.allow_root { String::new() } else { USER_ID.to_string() }
}

pub(super) fn main_process(plan: &Plan) -> Vec<String> {
    script(include_str!("main.sh"), &[GUEST, AS_USER, &user(plan), GUEST, SERVE, SOCKET])
}

pub(super) struct Guest {
    router: Arc<Router>,
    was_attached: AtomicBool,
}

impl Guest {
    pub async fn deliver(machine: &Machine, task: Task, program: &[u8], plan: &Plan) -> Result<Self> {
        let directories = remote::directories(plan);
        let [(_, passwd), (_, group)] = account_entries(USER_ID, USER_ID, directories[1], &plan.login);
        let sudo = format!("{SUDO_DIRECTORY}/sudo");
        let mut command = script(include_str!("deliver.sh"), &[GUEST, &user(plan), &passwd, &group, &sudo]);
        let directories = directories.into_iter().chain(plan.volumes.keys().map(AsRef::as_ref));
        command.extend(directories.map(|path| path.to_string_lossy().into()));
        let delivery = async {
            let deadline = Instant::now() + START_TIMEOUT;
            let router = Router::connect(machine.clone(), task, deadline).await?;
            let exec = router.start(command, deadline).await?;
            let sent = send(&exec, program).await;
            // A script that has failed takes no more input, and says why.
            if sent.is_ok() && exec.read(Stdout).text().await?.as_bytes() == READY_LINE {
                return Ok(Ok(router));
            }
            match tokio::time::timeout(Duration::from_secs(2), exec.read(Stderr).text()).await {
                Ok(Ok(complaint)) if !complaint.is_empty() => Ok(Err(complaint)),
                _ => sent.map(|()| Err("it said nothing".into())),
            }
        };
        let outcome: Result<_, Status> = tokio::time::timeout(DELIVERY_TIMEOUT, delivery)
            .await
            .unwrap_or(Ok(Err("it took too long".into())));
        let failure = match outcome {
            Ok(Ok(router)) => return Ok(Self { router, was_attached: false.into() }),
            Ok(Err(complaint)) => Ok(complaint),
            Err(status) => Err(status),
        };
        Err(match (failure, machine.wait(Duration::ZERO).await.ok().flatten()) {
            // A sandbox that we cannot reach ends for lack of the guest, so either may be the cause.
            (Err(status), Some(reason)) if is_transient(&status) => {
                machine.api.failed(&format!("take the guest ({reason})"), &status)
            }
            (_, Some(cause)) | (Ok(cause), None) => not_started(&cause),
            (Err(status), None) => machine.api.failed("take the guest", &status),
        })
    }
}

async fn send(exec: &Exec, program: &[u8]) -> Result<(), Status> {
    let mut offset = 0;
    for piece in program.chunks(MAX_WRITE_BYTES) {
        exec.write(offset, Bytes::copy_from_slice(piece), offset + piece.len() == program.len()).await?;
        offset += piece.len();
    }
    Ok(())
}

fn not_started(cause: &str) -> Error {
    let cause = cause.trim().replace('\n', " | ");
    let message = format!("the guest did not start in the Modal sandbox: {cause:.500}");
    if cause.contains("commands cannot write") || cause.contains("cannot create directory") {
        return Error::invalid(message).advise("pick another `workdir`, or another path for the volume");
    }
    ErrorCode::BackendUnavailable.because(message).advise(
        "the image needs /bin/sh and the usual file tools, and a host that is not x86-64 needs --guest-binary",
    )
}

async fn feed(exec: Exec, mut input: DuplexStream) -> io::Result<()> {
    let mut offset = 0;
    loop {
        let mut bytes = Vec::with_capacity(MAX_WRITE_BYTES);
        let length = input.read_buf(&mut bytes).await?;
        exec.write(offset, bytes.into(), length == 0).await.map_err(broken)?;
        if length == 0 {
            return Ok(());
        }
        offset += length;
    }
}

fn broken(status: Status) -> io::Error {
    io::Error::other(format!("{:.300}", status.message()))
}

impl Attach for Guest {
    fn attach(&self) -> BoxFuture<'_, Result<(Reader, Writer)>> {
        Box::pin(async {
            let machine = &self.router.machine;
            if self.was_attached.swap(true, Ordering::Relaxed)
                && let Ok(Some(reason)) = machine.wait(Duration::ZERO).await
            {
                return Err(ErrorCode::SandboxNotRunning.because(reason));
            }
            let command = [GUEST, ATTACH, SOCKET].map(String::from).into();
            let started = self.router.start(command, Instant::now()).await;
            let exec = started.map_err(|status| machine.api.failed("attach to the sandbox", &status))?;
            let (writer, input) = tokio::io::duplex(MAX_WRITE_BYTES);
            let state = (exec.read(Stdout), AbortOnDropHandle::new(tokio::spawn(feed(exec, input))));
            let pieces = futures_util::stream::try_unfold(state, async |(mut output, mut feeding)| {
                let bytes = tokio::select! {
                    bytes = output.next() => bytes.map_err(broken)?,
                    fed = &mut feeding => fed?.map(|()| None)?,
                };
                io::Result::Ok(bytes.map(|bytes| (bytes, (output, feeding))))
            });
            Ok((Box::new(StreamReader::new(Box::pin(pieces))) as Reader, Box::new(writer) as Writer))
        })
    }
}
