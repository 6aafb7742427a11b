//! The Modal back end: a client of the gRPC API that Modal's own SDKs use.
//!
//! The tests' stand-in is built on the stubs of Modal's SDK, and its decoded requests are compared with the SDK's
//! own. `scripts/test --backend modal` runs the suite against it, and `--backend modal-faulty` adds `UNAVAILABLE`
//! replies, dropped streams and expiring tokens. It has no GPU, no gVisor and no idle timeout, so it shows what is
//! asked of Modal, and not what Modal makes of it.

mod account;
mod api;
mod channel;
mod definition;
mod exec;
mod guest;
mod image;
mod machine;
mod messages;
mod network;
mod order;
mod retry;

use std::sync::Arc;
use std::time::Duration;
use std::time::Instant;

use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::guest_program::Program;
use super::remote::{self, Egress};
use super::{
    Backend, BoxFuture, Capabilities, Enforcement, Finding, Instance, Interception, Isolation, Launch,
    Launched, Status, finish_on_own_thread,
};
use crate::error::Result;
use crate::guest::wire::session::ABANDONED_SECONDS;
use crate::plan::{Plan, Rootfs, Variables, Workspace};
use crate::policy::Config;
use crate::policy::image::Recipe;
use crate::progress::Progress;
use account::Account;
use api::Api;
use guest::Guest;
use machine::Machine;
use messages::Sandbox;

const END_TIMEOUT: Duration = Duration::from_secs(30);
/// The variables that every image has. Any other may have come from a stored secret.
const PLAIN_VARIABLES: [&str; 5] = ["HOME", "LANG", "PATH", "PYTHON_VERSION", "TERM"];
/// What the shell that has started the guest says of itself.
const SHELL_VARIABLES: [&str; 4] = ["OLDPWD", "PWD", "SHLVL", "_"];

/// What is wrong with the account is told at a launch, after what is wrong with the policy.
pub(super) struct Modal {
    account: Result<Arc<Account>>,
    app: String,
    keeps_warm: bool,
}

impl Modal {
    pub fn new(config: &Config) -> Result<Self> {
        definition::check_limits(&config.policy)?;
        Ok(Self {
            account: Account::of(config).map(Arc::new),
            app: config.policy.provider.modal.app.clone(),
            keeps_warm: config.fleet.warm > 0,
        })
    }

    async fn start(&self, plan: &Plan, Launch { progress, diagnostics, .. }: Launch) -> Result<Launched> {
        definition::check_volumes(plan)?;
        let began = Instant::now();
        let (program, layers) = (Program::of(&plan.provider)?, image::layers(&plan.image)?);
        let (api, egress) = (Api::connect(self.account.clone()?).await?, network::egress(plan));
        let app_id = api.app(&self.app).await?;
        // Before the image, so that a wrong name does not wait for a build.
        let wanted = definition::sandbox(&api, plan, &egress, self.keeps_warm).await?;
        let began = diagnostics.step("connect", began);
        let image_id = image::obtain(&api, &app_id, &layers, &progress).await?;
        let began = diagnostics.step("image", began);
        let boot = async {
            let (machine, task) = order::place(api, app_id, Sandbox { image_id, ..wanted }).await?;
            let awaits_end = plan.gpus.count > 0 || !plan.volumes.is_empty();
            let running = Running { machine, awaits_end, secrets: Vec::new(), ended: OnceCell::new() };
            let task = running.machine.scheduled(task).await?;
            Guest::deliver(&running.machine, task, &program.bytes, plan).await.map(|guest| (running, guest))
        };
        let (mut running, guest) = progress.when_slow("waiting for Modal to start the sandbox", boot).await?;
        diagnostics.step("create", began);
        let (reader, writer, mut variables) = remote::connect(guest).await?;
        variables.retain(|name, _| SHELL_VARIABLES.iter().all(|own| name != own));
        if !plan.provider.modal.secrets.is_empty() {
            running.secrets = possible_secrets(&variables);
        }
        Ok(Launched {
            reader,
            writer,
            variables,
            guest_config: remote::guest_config(plan),
            instance: Box::new(running),
            interception: Interception {
                is_bypassed: egress != Egress::Nothing,
                // Modal knows a name only from a TLS handshake on port 443.
                keeps_plain_http: matches!(egress, Egress::Names(_)),
                ..Interception::default()
            },
            notices: Vec::new(),
        })
    }
}

fn possible_secrets(variables: &Variables) -> Vec<String> {
    let others = variables.iter().filter(|(name, _)| PLAIN_VARIABLES.iter().all(|plain| *name != plain));
    others.map(|(_, value)| value.to_string_lossy().into()).collect()
}

/// Nothing is asked of the service, since `doctor` should cost nothing and tell nobody.
pub(super) fn finding() -> Finding {
    match Config::builder().build().and_then(|config| Account::of(&config)) {
        Ok(Account { origin, servers, .. }) => {
            let servers = servers.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ");
            Finding::ok("modal", format!("has a token from {origin}, for {servers} (not contacted)"))
        }
        Err(error) => Finding::from_error("modal", Status::Absent, &error),
    }
}

impl Backend for Modal {
    fn capabilities(&self) -> Capabilities {
        let (isolation, level, mechanisms) = match self.account.as_ref().is_ok_and(|it| it.is_modal_itself())
        {
            true => (
                Isolation::Container,
                "container",
                "a sandbox of Modal's, under the runtime that Modal picks",
            ),
            false => (Isolation::Unknown, "unknown", "whatever the server at MODAL_SERVER_URL uses"),
        };
        Capabilities {
            name: "modal",
            isolation,
            level,
            mechanisms,
            lends_descriptors: false,
            rootfs: Rootfs::Image,
            workspace: Workspace::Copied,
            has_volumes: true,
            builds_images: true,
            has_runtimes: false,
            has_gpus: true,
            has_gpu_models: true,
        }
    }

    fn installs_packages(&self) -> bool {
        true
    }

    fn queues_launches(&self) -> bool {
        true
    }

    fn prepare(&self, image: &Recipe, progress: Progress) -> Option<BoxFuture<'static, Result<()>>> {
        let (account, recipe, app) = (self.account.clone(), image.clone(), self.app.clone());
        Some(Box::pin(async move {
            let (layers, api) = (image::layers(&recipe)?, Api::connect(account?).await?);
            image::obtain(&api, &api.app(&app).await?, &layers, &progress).await.map(drop)
        }))
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        Box::pin(self.start(plan, launch))
    }
}

struct Running {
    machine: Machine,
    /// Its GPUs count, and its volumes have their last changes, only once it has really ended.
    awaits_end: bool,
    secrets: Vec<String>,
    ended: OnceCell<()>,
}

impl Running {
    async fn end(&self, machine: impl Future<Output = Result<Machine>>) {
        let end = async {
            let machine = machine.await?;
            machine.terminate().await.map(|()| machine)
        };
        let cause = match timeout(END_TIMEOUT, end).await {
            Ok(Ok(machine)) if self.awaits_end => {
                return drop(timeout(END_TIMEOUT, machine.wait(END_TIMEOUT)).await);
            }
            Ok(Ok(_)) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "Modal does not answer".into(),
        };
        let id = &self.machine.id;
        crate::operator::warn(format!(
            "{cause}; the sandbox {id:.64} ends by itself in about {ABANDONED_SECONDS} s"
        ));
    }
}

impl Instance for Running {
    fn enforcement(&self) -> Enforcement {
        Enforcement {
            memory: "sampling by the guest, and Modal's limit",
            cpus: "Modal's limit",
            processes: "sampling by the guest",
        }
    }

    fn secrets(&self) -> &[String] {
        &self.secrets
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { *self.ended.get_or_init(|| self.end(async { Ok(self.machine.clone()) })).await })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.ended.initialized() {
            // This holds up the thread, which may be a server's only one.
            self.awaits_end = false;
            finish_on_own_thread(async || self.end(self.machine.reconnected()).await);
        }
    }
}
