//! One sandbox at Modal, of either kind. Only the older kind can have GPUs, and each has calls of its own.

use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::api::Api;
use super::messages::{
    CommandRouterAccess, GenericResult, GenericStatus, Method, SandboxGetCommandRouterAccessRequest,
    SandboxGetTaskIdRequest, SandboxTerminateRequest, SandboxWaitRequest, TaskGetCommandRouterAccessRequest,
    control,
};
use super::retry::is_transient;
use crate::error::{ErrorCode, Result};

/// As long as the SDK waits for a machine.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(21 * 60);
const QUEUE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Machine {
    pub api: Api,
    pub id: String,
    /// Present, though perhaps empty, for the newer kind.
    pub token: Option<String>,
}

/// What Modal has said so far of the container that runs a sandbox.
#[derive(Default)]
pub(super) struct Task {
    pub id: String,
    pub access: Option<CommandRouterAccess>,
}

impl Machine {
    pub async fn reconnected(&self) -> Result<Self> {
        Ok(Self { api: self.api.reconnected().await?, ..self.clone() })
    }

    async fn call<Q: Message, R: Message + Default>(
        &self,
        [older, newer]: [&Method<Q, R>; 2],
        request: &Q,
    ) -> Result<R, Status> {
        match &self.token {
            Some(token) => self.api.call_v2(newer, request, token).await,
            None => self.api.call(older, request).await,
        }
    }

    /// Waits until Modal has scheduled it on a machine.
    pub async fn scheduled(&self, mut task: Task) -> Result<Task> {
        let (request, started) = (SandboxGetTaskIdRequest { sandbox_id: self.id.clone() }, Instant::now());
        while task.id.is_empty() {
            match self.call([control::SandboxGetTaskId, control::SandboxGetTaskIdV2], &request).await {
                Ok(reply) => {
                    task.id = match (reply.task_id.unwrap_or_default(), reply.task_result) {
                        (id, Some(result)) if id.is_empty() => {
                            return Err(ErrorCode::BackendUnavailable
                                .because(format!("the sandbox did not start: {}", ending(&result))));
                        }
                        (id, _) => id,
                    }
                }
                // The service holds the call while the sandbox is queued.
                Err(status) if status.code() == Code::DeadlineExceeded => {}
                // A place in the queue is worth more than a few tries.
                Err(status) if is_transient(&status) && started.elapsed() < QUEUE_TIMEOUT => {}
                Err(status) => return Err(self.api.failed("start the sandbox", &status)),
            }
            if task.id.is_empty() {
                if started.elapsed() > QUEUE_TIMEOUT {
                    return Err(ErrorCode::LimitReached
                        .because("Modal has had no machine free for 21 minutes")
                        .advise("ask for less or for another `gpu_type`, or try again later"));
                }
                sleep(QUEUE_INTERVAL).await;
            }
        }
        Ok(task)
    }

    /// Pauses if the failure may only mean that the sandbox is still starting, or else gives it back.
    pub async fn allow_for_start(&self, status: Status, deadline: Instant) -> Result<(), Status> {
        let may_retry = is_transient(&status) && Instant::now() < deadline;
        if !may_retry || matches!(self.wait(Duration::ZERO).await, Ok(Some(_))) {
            return Err(status);
        }
        sleep(QUEUE_INTERVAL).await;
        Ok(())
    }

    /// The address of its command router, and a new token for that.
    pub async fn access(&self, task_id: &str) -> Result<CommandRouterAccess, Status> {
        match &self.token {
            Some(token) => {
                let request = SandboxGetCommandRouterAccessRequest { sandbox_id: Some(self.id.clone()) };
                self.api.call_v2(control::SandboxGetCommandRouterAccess, &request, token).await
            }
            None => {
                let request = TaskGetCommandRouterAccessRequest { task_id: task_id.into() };
                self.api.call(control::TaskGetCommandRouterAccess, &request).await
            }
        }
    }

    /// Why it has ended, if it does within that time. This completes "the sandbox is not running: ...".
    pub async fn wait(&self, time: Duration) -> Result<Option<String>, Status> {
        let request = SandboxWaitRequest { sandbox_id: self.id.clone(), timeout: time.as_secs_f32() };
        match self.call([control::SandboxWait, control::SandboxWaitV2], &request).await {
            Ok(reply) => Ok(reply.result.filter(|it| it.status != 0).as_ref().map(ending)),
            Err(status) if status.code() == Code::NotFound => Ok(Some("Modal no longer has it".into())),
            Err(status) => Err(status),
        }
    }

    pub async fn terminate(&self) -> Result<()> {
        let request = SandboxTerminateRequest { sandbox_id: self.id.clone() };
        match self.call([control::SandboxTerminate, control::SandboxTerminateV2], &request).await {
            Err(status) if status.code() != Code::NotFound => {
                Err(self.api.failed("end the sandbox", &status))
            }
            _ => Ok(()),
        }
    }
}

fn ending(result: &GenericResult) -> String {
    use GenericStatus::*;
    let cause = match result.status() {
        Success => "its guest process ended".into(),
        Failure => format!("its guest process ended, with the code {}", result.exitcode),
        Terminated => "it was terminated at Modal".into(),
        Timeout => "its time at Modal ran out".into(),
        IdleTimeout => "Modal ended it as idle".into(),
        MemoryManagerEviction | MemoryThrashingEviction | KernelOomKill => {
            "Modal ended it for lack of memory".into()
        }
        InitFailure => "Modal could not start it".into(),
        Unspecified | InternalFailure => "it failed at Modal".to_owned(),
    };
    match result.exception.trim() {
        "" => cause,
        said => format!("{cause} ({said:.300})"),
    }
}
