//! Has Modal build the policy's image, a layer at a time. Modal keeps each layer under its definition.
//!
//! A build has the network, and no secret, variable or workspace. Where the user's pip has another index, Python
//! packages are not left to Modal, whose builder would find other packages under those names.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tonic::Status;

use super::api::Api;
use super::channel::{decode, in_time};
use super::messages::{
    BaseImage, DeploymentNamespace, EnvironmentGetOrCreateRequest, GenericResult, GenericStatus, Image,
    ImageGetOrCreateRequest, ImageJoinStreamingRequest, ImageJoinStreamingResponse, control,
};
use super::retry::Tries;
use crate::error::{Error, ErrorCode, Result};
use crate::policy::image::{Base, Containerfile, DEFAULT_PYTHON, PipInstall, Recipe};
use crate::policy::read_text;
use crate::progress::Progress;

const TAIL_LINES: usize = 8;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long the service keeps one stream of a build's log open.
const JOIN_SECONDS: f32 = 55.0;

pub(super) struct Layer {
    /// What it is for, in words.
    purpose: String,
    /// Those of every layer but the first follow a `FROM` of the one below.
    commands: Vec<String>,
    remedy: &'static str,
}

pub(super) fn layers(recipe: &Recipe) -> Result<Vec<Layer>> {
    let pull = |name: String, remedy| Layer { commands: vec![format!("FROM {name}")], purpose: name, remedy };
    let python = |version| pull(format!("python:{version}-slim"), "check `python_version`");
    let mut layers = vec![match &recipe.base {
        Base::Default => python(DEFAULT_PYTHON),
        Base::Python(version) => python(version.as_str()),
        Base::Named(name) => {
            pull(name.clone(), "check --image, which must name a public image for linux/amd64")
        }
        Base::Containerfile(file) => {
            let text = read_text("--containerfile", file)?;
            if Containerfile::parse(&text).copies_files() {
                return Err(ErrorCode::Unsupported
                    .because(format!(
                        "the modal back end cannot honour a --containerfile that copies files in, as {} does",
                        file.display()
                    ))
                    .advise("build and publish the image yourself, and name it with --image"));
            }
            let commands = text.lines().map(String::from).collect();
            Layer { purpose: file.display().to_string(), commands, remedy: "check the containerfile" }
        }
    }];
    // The image's own would get our command as its arguments, and might never run it.
    if matches!(recipe.base, Base::Named(_) | Base::Containerfile(_)) {
        let commands = vec!["ENTRYPOINT []".into()];
        layers.push(Layer { purpose: "its entry point".into(), commands, remedy: "try again" });
    }
    if !recipe.apt_packages.is_empty() {
        let names = recipe.apt_packages.join(" ");
        let install = "DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends";
        layers.push(Layer {
            commands: vec![format!("RUN apt-get update && {install} {names}")],
            purpose: format!("apt-get install {names}"),
            remedy: "check the packages' names; `apt_packages` needs an image of Debian's family",
        });
    }
    layers.extend(recipe.pip_installs.iter().map(pip_layer));
    Ok(layers)
}

fn pip_layer(PipInstall { requirements, wheels_only, generation }: &PipInstall) -> Layer {
    let quoted: Vec<_> = requirements.iter().map(|it| format!("'{}'", it.replace('\'', r"'\''"))).collect();
    let renewal = if generation.is_empty() { String::new() } else { format!("GENERATION={generation} ") };
    let pip = "PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir";
    let only = if *wheels_only { " --only-binary :all:" } else { "" };
    Layer {
        purpose: format!("pip install {}", requirements.join(" ")),
        commands: vec![format!("RUN {renewal}{pip}{only} {}", quoted.join(" "))],
        remedy: match wheels_only {
            true => "check the packages' names and versions; only wheels can be asked for",
            false => "check the packages' names and versions, and that the image has python3 and pip",
        },
    }
}

/// Returns the image's id. It reports nothing unless something must be built.
pub(super) async fn obtain(api: &Api, app_id: &str, layers: &[Layer], progress: &Progress) -> Result<String> {
    let (builder_version, mut below) = (builder_version(api).await?, None::<String>);
    for layer in layers {
        let from = below.iter().map(|_| "FROM base".to_owned());
        let image = Image {
            dockerfile_commands: from.chain(layer.commands.iter().cloned()).collect(),
            base_images: below
                .into_iter()
                .map(|image_id| BaseImage { image_id, docker_tag: "base".into() })
                .collect(),
        };
        let request = ImageGetOrCreateRequest {
            image: Some(image),
            app_id: app_id.into(),
            namespace: DeploymentNamespace::Workspace.into(),
            builder_version: builder_version.clone(),
        };
        let failed = |status| api.failed(&format!("build the image ({:.100})", layer.purpose), &status);
        let reply = api.call(control::ImageGetOrCreate, &request).await.map_err(failed)?;
        // One that has failed before still has its log.
        if reply.result.is_none_or(|it| it.status() != GenericStatus::Success) {
            progress.report(format!("building the image: {:.100}", layer.purpose));
            let mut log = Log::new(progress);
            let result = log.follow(api, &reply.image_id).await.map_err(failed)?;
            if result.status() != GenericStatus::Success {
                return Err(log.failure(layer, &reply.image_id, &result));
            }
        }
        below = Some(reply.image_id);
    }
    Ok(below.unwrap_or_default())
}

async fn builder_version(api: &Api) -> Result<String> {
    if let Some(version) = &api.account.builder_version {
        return Ok(version.clone());
    }
    let request = EnvironmentGetOrCreateRequest { deployment_name: api.account.environment.clone() };
    let reply = api.call(control::EnvironmentGetOrCreate, &request).await;
    let reply =
        reply.map_err(|it| api.failed_to_find("open the environment", &it, "check MODAL_ENVIRONMENT"))?;
    Ok(reply.metadata.and_then(|it| it.settings).unwrap_or_default().image_builder_version)
}

struct Log<'a> {
    progress: &'a Progress,
    reported: Option<Instant>,
    last_entry_id: String,
    /// An entry may end anywhere in a line.
    unfinished: String,
    tail: VecDeque<String>,
}

impl<'a> Log<'a> {
    fn new(progress: &'a Progress) -> Self {
        Self {
            progress,
            reported: None,
            last_entry_id: String::new(),
            unfinished: String::new(),
            tail: VecDeque::new(),
        }
    }

    async fn follow(&mut self, api: &Api, image_id: &str) -> Result<GenericResult, Status> {
        let mut tries = Tries::new();
        loop {
            let before = self.last_entry_id.clone();
            let outcome = self.join(api, image_id).await;
            if outcome.is_ok() || self.last_entry_id != before {
                tries = Tries::new();
            }
            match outcome {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => tokio::time::sleep(Duration::from_millis(100)).await,
                Err(status) => tries.pause(status).await?,
            }
        }
    }

    /// Goes on from the last entry, until the stream ends.
    async fn join(&mut self, api: &Api, image_id: &str) -> Result<Option<GenericResult>, Status> {
        let request = ImageJoinStreamingRequest {
            image_id: image_id.into(),
            timeout: JOIN_SECONDS,
            last_entry_id: self.last_entry_id.clone(),
            include_logs_for_finished: true,
        };
        let mut replies = api.channel.stream(control::ImageJoinStreaming, &request, api.headers()).await?;
        let mut result = None;
        while let Some(reply) = in_time(replies.message()).await? {
            let reply: ImageJoinStreamingResponse = decode(reply)?;
            reply.task_logs.iter().for_each(|entry| self.take(&entry.data));
            if !reply.entry_id.is_empty() {
                self.last_entry_id = reply.entry_id;
            }
            result = reply.result.filter(|it| it.status != 0).or(result);
        }
        Ok(result)
    }

    fn take(&mut self, text: &str) {
        for piece in text.split_inclusive(['\n', '\r']) {
            self.unfinished = format!("{:.300}", self.unfinished.clone() + piece);
            if !piece.ends_with(['\n', '\r']) {
                continue;
            }
            let line = without_colours(&std::mem::take(&mut self.unfinished));
            if line.is_empty() {
                continue;
            }
            if self.reported.is_none_or(|time| time.elapsed() > REPORT_INTERVAL) {
                self.progress.report(format!("building: {line:.100}"));
                self.reported = Some(Instant::now());
            }
            self.tail.push_back(line);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
        }
    }

    fn failure(mut self, layer: &Layer, image_id: &str, result: &GenericResult) -> Error {
        self.take("\n");
        let (code, how, remedy) = match result.status() {
            GenericStatus::Failure => (ErrorCode::InstallFailed, "failed", layer.remedy),
            GenericStatus::Timeout => (ErrorCode::InstallFailed, "took too long", "ask for less"),
            _ => (ErrorCode::BackendUnavailable, "was ended by Modal", "try again"),
        };
        self.tail.extend(Some(format!("{:.300}", result.exception.trim())).filter(|it| !it.is_empty()));
        let log = Vec::from(self.tail).join(" | ");
        code.because(format!("the image's build {how} ({:.100}): {log}", layer.purpose))
            .advise(format!("{remedy} (`modal image logs {image_id:.64}` has the whole log)"))
    }
}

fn without_colours(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest =
        parts.map(|part| part.split_once(|it: char| it.is_ascii_alphabetic()).map_or("", |(_, text)| text));
    [first].into_iter().chain(rest).collect::<String>().trim().into()
}
