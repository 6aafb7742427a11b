//! Asks Modal for a sandbox, and takes the request back if the launch is given up before the answer.

use std::time::Duration;

use tokio::time::timeout;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::api::{Api, Key};
use super::machine::{Machine, Task};
use super::messages::{
    Sandbox, SandboxCreateRequest, SandboxCreateV2Request, SandboxTag, SecretSource, control,
};
use super::retry::is_transient;
use crate::backend::finish_on_own_thread;
use crate::error::Result;
use crate::guest::wire::session::ABANDONED_SECONDS;

/// Short, since it holds up the thread, which may be a server's only one.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn place(api: Api, app_id: String, definition: Sandbox) -> Result<(Machine, Task)> {
    let has_gpus = definition.resources.as_ref().is_some_and(|it| it.gpu_config.is_some());
    let is_v2 = api.account.prefers_v2 && !has_gpus;
    let made = async {
        let headers = if is_v2 { api.headers_v2("").await? } else { api.headers() };
        let (api, key) = (api.clone(), Key::new()?);
        let mut order = Order { api, app_id, definition, is_v2, headers, key, is_answered: false };
        let outcome = order.send().await;
        order.is_answered = true;
        outcome
    };
    made.await.map_err(|status| api.failed("make the sandbox", &status))
}

struct Order {
    api: Api,
    app_id: String,
    definition: Sandbox,
    is_v2: bool,
    headers: MetadataMap,
    key: Key,
    is_answered: bool,
}

impl Order {
    async fn send(&self) -> Result<(Machine, Task), Status> {
        let (api, headers) = (self.api.clone(), self.headers.clone());
        let (app_id, definition) = (self.app_id.clone(), Some(self.definition.clone()));
        let tags =
            vec![SandboxTag { tag_name: "tideyard".into(), tag_value: env!("CARGO_PKG_VERSION").into() }];
        if !self.is_v2 {
            let request = SandboxCreateRequest { app_id, definition, tags };
            let reply = api.call_with(control::SandboxCreate, &request, headers, &self.key).await?;
            return Ok((Machine { api, id: reply.sandbox_id, token: None }, Task::default()));
        }
        let source = |id: &String| SecretSource { secret_id: Some(id.clone()) };
        let secret_sources = self.definition.secret_ids.iter().map(source).collect();
        let request = SandboxCreateV2Request { app_id, definition, tags, secret_sources };
        let reply = api.call_with(control::SandboxCreateV2, &request, headers, &self.key).await?;
        let task = Task { id: reply.task_id, access: reply.command_router_access };
        Ok((Machine { api, id: reply.sandbox_id, token: Some(reply.sandbox_token) }, task))
    }

    /// Only the answer has the sandbox's id, and another try with the same key gets the same answer.
    async fn withdraw(&mut self) -> Result<()> {
        self.api = self.api.reconnected().await?;
        self.key.earlier_tries = 1;
        match self.send().await {
            Ok((machine, _)) => machine.terminate().await,
            Err(status) if is_transient(&status) => Err(self.api.failed("take a launch back", &status)),
            // Modal has made none.
            Err(_) => Ok(()),
        }
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        if self.is_answered {
            return;
        }
        finish_on_own_thread(async || {
            let cause = match timeout(WITHDRAWAL_TIMEOUT, self.withdraw()).await {
                Ok(Ok(())) => return,
                Ok(Err(error)) => error.to_string(),
                Err(_) => "Modal does not answer".into(),
            };
            crate::operator::warn(format!(
                "{cause}; a sandbox may start there, and ends by itself in about {ABANDONED_SECONDS} s"
            ));
        });
    }
}
