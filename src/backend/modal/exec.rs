//! Programs in a sandbox, through its command router.
//!
//! We name each program, and every read and write has an offset, so any call can be made again.

use std::sync::{Arc, Mutex};

use prost::bytes::Bytes;
use tokio::time::Instant;
use tonic::metadata::MetadataMap;
use tonic::{Status, Streaming};

use super::api::put;
use super::channel::{Channel, ServerUrl, decode};
use super::machine::{Machine, Task};
use super::messages::{
    Method, TaskExecStartRequest, TaskExecStderrConfig, TaskExecStdinWriteRequest,
    TaskExecStdioFileDescriptor, TaskExecStdioReadRequest, TaskExecStdioReadResponse, TaskExecStdoutConfig,
    router,
};
use super::retry::Tries;
use crate::sync::lock;

pub(super) const MAX_WRITE_BYTES: usize = 1 << 20;
const MAX_TEXT_BYTES: usize = 4096;

pub(super) struct Router {
    pub machine: Machine,
    task_id: String,
    channel: Channel,
    jwt: Mutex<String>,
}

impl Router {
    /// It may not listen yet, and is waited for until `deadline`.
    pub async fn connect(machine: Machine, task: Task, deadline: Instant) -> Result<Arc<Self>, Status> {
        let access = match task.access {
            Some(access) => access,
            None => machine.access(&task.id).await?,
        };
        // A server elsewhere has no business with this machine's own ports.
        let url =
            ServerUrl::parse(&access.url).ok().filter(|it| !it.is_local() || machine.api.server.is_local());
        let url = url.ok_or_else(|| Status::unimplemented("its router's address is no https URL"))?;
        let mut tries = Tries::new();
        let channel = loop {
            match Channel::open(&url, machine.api.account.certificates.as_deref()).await {
                Ok(channel) => break channel,
                Err(status) => {
                    let status = Status::unavailable(format!("{url}: {}", status.message()));
                    if let Err(status) = tries.pause(status).await {
                        machine.allow_for_start(status, deadline).await?;
                        tries = Tries::new();
                    }
                }
            }
        };
        Ok(Arc::new(Self { machine, task_id: task.id, channel, jwt: access.jwt.into() }))
    }

    fn headers(&self, tries: &Tries) -> MetadataMap {
        let mut headers = MetadataMap::new();
        put(&mut headers, "authorization", &format!("Bearer {}", lock(&self.jwt)));
        headers.insert("x-throttle-retry-attempt", tries.throttled.into());
        headers
    }

    /// Makes ready for another try, or gives the failure back.
    async fn recover(&self, tries: &mut Tries, status: Status) -> Result<(), Status> {
        if !tries.wants_token(&status) {
            return tries.pause(status).await;
        }
        let access = self.machine.access(&self.task_id).await?;
        *lock(&self.jwt) = access.jwt;
        Ok(())
    }

    async fn call<Q: prost::Message>(&self, method: &Method<Q, ()>, request: &Q) -> Result<(), Status> {
        let mut tries = Tries::new();
        while let Err(status) = self.channel.call(method, request, self.headers(&tries)).await {
            self.recover(&mut tries, status).await?;
        }
        Ok(())
    }

    /// A sandbox that is still starting is waited for until `deadline`.
    pub async fn start(
        self: &Arc<Self>,
        command_args: Vec<String>,
        deadline: Instant,
    ) -> Result<Exec, Status> {
        let id = crate::host::random_hex(16).map_err(|error| Status::aborted(error.to_string()))?;
        let request = TaskExecStartRequest {
            task_id: self.task_id.clone(),
            exec_id: id.clone(),
            command_args,
            stdout_config: TaskExecStdoutConfig::Pipe.into(),
            stderr_config: TaskExecStderrConfig::Pipe.into(),
        };
        while let Err(status) = self.call(router::TaskExecStart, &request).await {
            self.machine.allow_for_start(status, deadline).await?;
        }
        Ok(Exec { router: self.clone(), id })
    }
}

#[derive(Clone)]
pub(super) struct Exec {
    router: Arc<Router>,
    id: String,
}

impl Exec {
    pub async fn write(&self, offset: usize, data: Bytes, eof: bool) -> Result<(), Status> {
        let (task_id, exec_id) = (self.router.task_id.clone(), self.id.clone());
        let request = TaskExecStdinWriteRequest { task_id, exec_id, offset: offset as u64, data, eof };
        self.router.call(router::TaskExecStdinWrite, &request).await
    }

    pub fn read(&self, descriptor: TaskExecStdioFileDescriptor) -> Output {
        let (task_id, exec_id) = (self.router.task_id.clone(), self.id.clone());
        let request =
            TaskExecStdioReadRequest { task_id, exec_id, offset: 0, file_descriptor: descriptor.into() };
        Output { router: self.router.clone(), request, replies: None }
    }
}

pub(super) struct Output {
    router: Arc<Router>,
    request: TaskExecStdioReadRequest,
    replies: Option<Streaming<Bytes>>,
}

impl Output {
    /// `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let mut tries = Tries::new();
        loop {
            match self.receive(&tries).await {
                Err(status) => {
                    self.replies = None;
                    self.router.recover(&mut tries, status).await?;
                }
                data => return data,
            }
        }
    }

    async fn receive(&mut self, tries: &Tries) -> Result<Option<Bytes>, Status> {
        let replies = match &mut self.replies {
            Some(replies) => replies,
            none => {
                let headers = self.router.headers(tries);
                none.insert(
                    self.router.channel.stream(router::TaskExecStdioRead, &self.request, headers).await?,
                )
            }
        };
        let Some(reply) = replies.message().await? else { return Ok(None) };
        let TaskExecStdioReadResponse { data } = decode(reply)?;
        self.request.offset += data.len() as u64;
        Ok(Some(data))
    }

    /// For a program that says little.
    pub async fn text(mut self) -> Result<String, Status> {
        let mut bytes = Vec::new();
        while bytes.len() < MAX_TEXT_BYTES
            && let Some(data) = self.next().await?
        {
            bytes.extend_from_slice(&data);
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}
