//! The `sandboxes` tools: more sandboxes than the default one, and files to and from them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::running::{kill_words, time_limit};
use super::{Call, Context, NoArguments, Registry, Reply, SideEffect, append_line, is_zero, seconds, shown};
use crate::backend::Capabilities;
use crate::choice::Word;
use crate::error::{Error, ErrorCode, Result};
use crate::host::confined::Confined;
use crate::plan::Workspace;
use crate::policy::units::show_size;
use crate::policy::{Config, Gpus, Request};
#[cfg(feature = "images")]
use crate::sandbox::snapshot;
use crate::sandbox::{Command, Killed};
use crate::session::Session;
use crate::session::log::Log;

const LIFETIMES: std::ops::RangeInclusive<f64> = 0.001..=31_536_000.0;
const DEFAULT_TIMEOUT: f64 = 30.0;

pub(super) fn register(registry: &mut Registry, config: &Config, can: &Capabilities) {
    let mut launch = format!(
        "Start another sandbox, with an empty workspace of its own and this server's network policy. Pass its \
         `sandbox_id` to the other tools. At most {} run at once.",
        config.fleet.max_sandboxes
    );
    if can.workspace == Workspace::InPlace {
        launch += " Leave out `workdir`: here the result tells it.";
    }
    let limits = config.policy.limits;
    let gpus = Some(config.fleet.max_gpus).filter(|count| can.has_gpus && *count > 0);
    let facts = [
        ("Templates", config.templates().collect::<Vec<_>>().join(", ")),
        ("Volumes", config.fleet.volumes.join(", ")),
        ("GPUs", gpus.map(|count| count.to_string()).unwrap_or_default()),
        ("Most memory", limits.memory.map(show_size).unwrap_or_default()),
        ("Most disk", limits.disk.map(show_size).unwrap_or_default()),
        ("Most cpu", limits.cpus.map(|cpus| cpus.to_string()).unwrap_or_default()),
        ("Longest lifetime", limits.lifetime.map(|it| format!("{} s", it.as_secs_f64())).unwrap_or_default()),
    ];
    for (name, fact) in facts.into_iter().filter(|(_, fact)| !fact.is_empty()) {
        launch += &format!(" {name}: {}.", super::info::abridged(fact));
    }
    registry.add_general("launch_sandbox", SideEffect::Additive, launch, launch_sandbox);
    let execute = "Run a program in a launched sandbox, with no shell, and wait for it. Returns stdout and stderr \
                   apart. For work that takes more than 45 s use run_command.";
    registry.add_addressed("execute_command", SideEffect::Execute, execute, execute_command);
    let list = "List the launched sandboxes.";
    registry.add_general("list_sandboxes", SideEffect::ReadOnly, list, list_sandboxes);
    let extend = "Make a launched sandbox live for `timeout_seconds` from now.";
    registry.add_addressed("extend_sandbox", SideEffect::Additive, extend, extend_sandbox);
    let terminate = "End a launched sandbox. Its files are deleted; its volumes stay.";
    registry.add_general("terminate_sandbox", SideEffect::Destructive, terminate, terminate_sandbox);
    #[cfg(feature = "images")]
    registry.add_addressed(
        "snapshot_sandbox",
        SideEffect::Additive,
        "Save a sandbox's files, with what it has installed, for launch_sandbox's `from_snapshot`. It goes on running.",
        snapshot_sandbox,
    );
    let push = "Copy a file or directory of any size from the user's workspace into a sandbox.";
    registry.add("push_file", SideEffect::Destructive, push, push_file);
    let pull = "Copy a file or directory of any size from a sandbox into the user's workspace.";
    registry.add("pull_file", SideEffect::Destructive, pull, pull_file);
}

/// RFC 3339, in UTC.
fn timestamp(time: Option<SystemTime>) -> Option<String> {
    jiff::Timestamp::try_from(time?).ok().map(|time| format!("{time:.3}"))
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Status {
    Running,
    Stopped,
}

#[derive(Deserialize, JsonSchema)]
struct Launch {
    /// A named set of settings.
    template: Option<String>,
    python_version: Option<String>,
    pip_packages: Option<Vec<String>>,
    apt_packages: Option<Vec<String>>,
    /// Its lifetime; 600 by default.
    timeout_seconds: Option<f64>,
    /// Cores.
    cpu: Option<f64>,
    /// In MiB.
    memory: Option<u32>,
    /// In MiB.
    disk: Option<u32>,
    /// Variables for every command.
    env: Option<BTreeMap<String, String>>,
    /// The same, for tokens and passwords. Never logged.
    secrets: Option<BTreeMap<String, String>>,
    /// Lasting volumes' names, by absolute mount path.
    volumes: Option<BTreeMap<String, String>>,
    /// The absolute path of its workspace; usually /workspace.
    workdir: Option<String>,
    gpu_type: Option<String>,
    gpu_count: Option<u32>,
    /// Start with a copy of this checkpoint's files.
    from_checkpoint: Option<String>,
    /// Start with this snapshot's files.
    #[cfg(feature = "images")]
    from_snapshot: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Launched {
    sandbox_id: String,
    status: Status,
    workdir: String,
    expires_at: Option<String>,
}

async fn launch_sandbox(mut context: Context, args: Launch) -> Result<Reply<Launched>> {
    let source = match &args.from_checkpoint {
        Some(name) => Some(super::checkpoints::source(&mut context, name).await?),
        None => None,
    };
    let lifetime =
        args.timeout_seconds.map(|time| seconds("timeout_seconds", time, LIFETIMES)).transpose()?;
    // It is held until the sandbox has it.
    #[cfg(feature = "images")]
    let saved = args.from_snapshot.as_deref().map(snapshot::find).transpose()?;
    #[cfg(feature = "images")]
    if saved.is_some() {
        snapshot::require_support(&crate::backend::capabilities(context.fleet.config())?)?;
    }
    let workdir = args.workdir;
    #[cfg(feature = "images")]
    let workdir = workdir.or_else(|| saved.as_ref()?.config().snapshot.as_ref()?.workdir.clone());
    let request = Request {
        #[cfg(feature = "images")]
        image: saved.as_ref().map(|it| it.id().into()),
        template: args.template,
        memory: args.memory.map(|mebibytes| u64::from(mebibytes) << 20),
        disk: args.disk.map(|mebibytes| u64::from(mebibytes) << 20),
        cpus: args.cpu,
        env: args.env.unwrap_or_default(),
        secrets: args.secrets.unwrap_or_default(),
        volumes: args.volumes.unwrap_or_default(),
        workdir,
        packages: args.pip_packages.unwrap_or_default(),
        apt_packages: args.apt_packages.unwrap_or_default(),
        python_version: args.python_version,
        gpus: Gpus { count: args.gpu_count.unwrap_or(args.gpu_type.is_some().into()), model: args.gpu_type },
        ..Request::default()
    };
    let session = context.fleet.launch(request, lifetime, &context.wait_limit()).await?;
    if let Some(source) = source {
        super::checkpoints::fork(&context, &session, source).await?;
    }
    let (sandbox_id, workdir) = (session.id().to_owned(), shown(session.workspace()));
    let expires_at = timestamp(session.expires_at());
    let expiry = expires_at.as_deref().unwrap_or("no time");
    let text = format!("Launched {sandbox_id} in {workdir}. It expires at {expiry}.");
    let launched = Launched { sandbox_id, status: Status::Running, workdir, expires_at };
    Ok(Reply::new(text, launched).with_warnings(session.sandbox().take_warning_texts().await))
}

#[derive(Deserialize, JsonSchema)]
struct Execute {
    /// The program and its arguments.
    command: Vec<String>,
    /// A directory in its workspace.
    cwd: Option<String>,
    /// Kill it after this long: 30 by default, at most 3600.
    timeout_seconds: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
struct Executed {
    stdout: String,
    stderr: String,
    /// 128+N for signal N.
    returncode: u8,
    /// In seconds.
    execution_time: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    killed: Option<Word<Killed>>,
    #[serde(skip_serializing_if = "is_zero")]
    omitted_bytes: u64,
}

async fn execute_command(mut call: Call, args: Execute) -> Result<Reply<Executed>> {
    let timeout = time_limit(args.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT))?;
    if args.command.first().is_none_or(String::is_empty) {
        return Err(Error::invalid("`command` must start with a program's name"));
    }
    let command = Command::from_argv(&args.command).has_input(false);
    let job = call.start_job(&args.command.join(" "), command, args.cwd, Some(timeout)).await?;
    call.attend(&job, None).await?;

    let state = job.state();
    let ending =
        state.ending.clone().ok_or_else(|| ErrorCode::Internal.because("the command has no ending"))?;
    let [stdout, stderr] = Log::share([&state.stdout, &state.stderr]);
    let mut text = stdout.text.clone();
    if !stderr.text.is_empty() {
        text = append_line(text, "[stderr]\n") + &stderr.text;
    }
    let last_line = match ending.killed {
        Some(killed) => format!("[{}]", kill_words(killed)),
        None => format!("[exit code {}]", ending.exit.code()),
    };
    let executed = Executed {
        omitted_bytes: stdout.omitted + stderr.omitted,
        stdout: stdout.text,
        stderr: stderr.text,
        returncode: ending.exit.code(),
        execution_time: ending.elapsed.as_secs_f64(),
        killed: ending.killed.map(Word),
    };
    Ok(Reply::new(append_line(text, &last_line), executed).with_warnings(ending.hints))
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    sandbox_id: String,
    status: Status,
    backend: &'static str,
    expires_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Sandboxes {
    sandboxes: Vec<Listed>,
}

async fn list_sandboxes(context: Context, _: NoArguments) -> Result<Reply<Sandboxes>> {
    let sandboxes = context.fleet.list().into_iter().map(|it| Listed {
        sandbox_id: it.id().into(),
        status: if it.running { Status::Running } else { Status::Stopped },
        backend: it.backend,
        expires_at: timestamp(it.expires_at),
    });
    let sandboxes: Vec<Listed> = sandboxes.collect();
    let line = |it: &Listed| match (it.status, &it.expires_at) {
        (Status::Running, Some(time)) => format!("{} running until {time}", it.sandbox_id),
        (Status::Running, None) => format!("{} running", it.sandbox_id),
        (Status::Stopped, _) => format!("{} stopped", it.sandbox_id),
    };
    let lines: Vec<String> = sandboxes.iter().map(line).collect();
    let text = if lines.is_empty() { "No sandbox has been launched.".into() } else { lines.join("\n") };
    Ok(Reply::new(text, Sandboxes { sandboxes }))
}

#[derive(Deserialize, JsonSchema)]
struct Extend {
    timeout_seconds: f64,
}

#[derive(Serialize, JsonSchema)]
struct Extended {
    expires_at: String,
}

async fn extend_sandbox(call: Call, args: Extend) -> Result<Reply<Extended>> {
    let expiry = call.session.extend(seconds("timeout_seconds", args.timeout_seconds, LIFETIMES)?).await?;
    let expires_at = timestamp(Some(expiry)).unwrap_or_default();
    Ok(Reply::new(format!("It now expires at {expires_at}."), Extended { expires_at }))
}

#[derive(Deserialize, JsonSchema)]
struct Terminate {
    sandbox_id: String,
}

#[derive(Serialize, JsonSchema)]
struct Terminated {
    status: Status,
}

async fn terminate_sandbox(context: Context, args: Terminate) -> Result<Reply<Terminated>> {
    context.fleet.terminate(&args.sandbox_id).await?;
    Ok(Reply::new("Stopped.", Terminated { status: Status::Stopped }))
}

#[cfg(feature = "images")]
#[derive(Deserialize, JsonSchema)]
struct TakeSnapshot {
    /// Lower-case letters, digits and ._-
    name: Option<String>,
}

#[cfg(feature = "images")]
#[derive(Serialize, JsonSchema)]
struct Saved {
    snapshot: String,
}

#[cfg(feature = "images")]
async fn snapshot_sandbox(call: Call, args: TakeSnapshot) -> Result<Reply<Saved>> {
    let snapshot =
        args.name.map_or_else(|| crate::host::random_hex(6).map(|it| format!("snapshot-{it}")), Ok)?;
    call.session.sandbox().snapshot(Some(&snapshot), snapshot::Taker::Caller).await?;
    Ok(Reply::new(format!("Saved as {snapshot}."), Saved { snapshot }))
}

#[derive(Deserialize, JsonSchema)]
struct Transfer {
    /// In the user's workspace, or in another granted directory.
    local_path: String,
    /// Both paths name the file or directory itself. Directories merge.
    sandbox_path: String,
}

#[derive(Serialize, JsonSchema)]
struct Transferred {
    /// Of all files, in bytes.
    size: u64,
}

fn transferred(size: u64) -> Reply<Transferred> {
    Reply::new(format!("Copied {size} bytes."), Transferred { size })
}

/// The default sandbox has the workspace itself, so both ends of a copy can lie there. Returns the local end
/// and the sandbox's as paths on the host, if they do.
async fn ends_on_host(
    call: &Call,
    default: &Session,
    local: &Confined,
    inside: &str,
) -> Option<[PathBuf; 2]> {
    let is_mounted = call.session.id() == default.id() && default.plan().workspace != Workspace::Copied;
    let inside = default.plan().resolve(Path::new(inside));
    let inside = if is_mounted { default.files().granted(&inside, false).await.ok()? } else { return None };
    Some([local, &inside].map(|it| it.root.iter().chain(&it.path).collect()))
}

/// The reply, if nothing is to be copied.
fn check_overlap(source: &Path, target: &Path) -> Result<Option<Reply<Transferred>>> {
    if source == target && source.exists() {
        let text = "Both paths name the same file, so nothing had to be copied.";
        Ok(Some(Reply::new(text, Transferred { size: 0 })))
    } else if target.starts_with(source) && source.is_dir() {
        Err(Error::invalid("a directory cannot be copied into itself; copy it to a path outside it"))
    } else {
        Ok(None)
    }
}

async fn push_file(call: Call, args: Transfer) -> Result<Reply<Transferred>> {
    let default = call.context.fleet.default_session().await?;
    let local = default.files().granted(Path::new(&args.local_path), false).await?;
    if let Some([source, target]) = ends_on_host(&call, &default, &local, &args.sandbox_path).await
        && let Some(reply) = check_overlap(&source, &target)?
    {
        return Ok(reply);
    }
    call.session.files().push_from(local, Path::new(&args.sandbox_path)).await.map(transferred)
}

async fn pull_file(call: Call, args: Transfer) -> Result<Reply<Transferred>> {
    let default = call.context.fleet.default_session().await?;
    let local = default.files().granted(Path::new(&args.local_path), true).await?;
    if let Some([target, source]) = ends_on_host(&call, &default, &local, &args.sandbox_path).await
        && let Some(reply) = check_overlap(&source, &target)?
    {
        return Ok(reply);
    }
    let size = call.session.files().pull_to(Path::new(&args.sandbox_path), local).await?;
    // A pull can plant something for the host's git, just as a command can.
    Ok(transferred(size).with_warnings(default.sandbox().take_warning_texts().await))
}
