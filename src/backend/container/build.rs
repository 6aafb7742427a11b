//! Builds images, and names each by a digest of what went into it.

use std::collections::VecDeque;
use std::path::Path;

use serde_json::Value;

use super::api::{ApiError, target, text};
use super::context::{FILE_NAME, pack};
use super::engine::Engine;
use super::image::{self, Image};
use super::{Kind, syntax};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::image::{Containerfile, apt_scripts};
use crate::policy::paths::Untrusted;
use crate::progress::Progress;
use crate::sync::on_thread;

const REPOSITORY: &str = "localhost/tideyard";
const TAIL_LINES: usize = 5;
const PROXY_VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];

/// Fails a step that has a route, as under Podman's `chroot` isolation, which cannot take the network away.
const REQUIRE_NO_NETWORK: &str = "{ { read -r heading && ! read -r route; } < /proc/net/route || \
    { echo the engine did not take the network away from this step >&2; exit 1; }; }";

struct Build {
    file: Containerfile,
    context: Vec<u8>,
    network: Network,
}

#[derive(Clone, Copy)]
enum Network {
    Default,
    Host,
    None,
}

impl Network {
    /// Podman has names of its own, and reads any other as its default, which is the host's network.
    fn mode(self, engine: Kind) -> Option<&'static str> {
        match (self, engine) {
            (Self::Default, _) | (Self::Host, Kind::Podman) => None,
            (Self::Host, Kind::Docker) => Some("host"),
            (Self::None, Kind::Docker) => Some("none"),
            (Self::None, Kind::Podman) => Some("NetworkDisabled"),
        }
    }
}

/// The download reaches what the user's own apt would. The packages' scripts then run with no network.
pub(super) async fn with_packages(
    engine: &Engine,
    base: &Image,
    packages: &[String],
    progress: &Progress,
) -> Result<Image> {
    let [download, install] = apt_scripts(packages);
    let step = |base: &Image, script: String, network| {
        let text = format!("FROM {}\nUSER 0\nRUN {script}\n", base.id.trim_start_matches("sha256:"));
        Build::new(&text, None, network)
    };
    let downloaded = step(base, download, Network::Host)?.run(engine, progress).await?;
    let unpack = format!("{REQUIRE_NO_NETWORK} && {install}");
    step(&downloaded, unpack, Network::None)?.run(engine, progress).await
}

pub(super) async fn from_file(
    engine: &Engine,
    file: &Path,
    untrusted: &Untrusted,
    progress: &Progress,
) -> Result<Image> {
    let text = crate::policy::read_text("--containerfile", file)?;
    let parsed = Containerfile::parse(&text);
    syntax::check(engine, file, &parsed).await?;
    let directory = file.parent().filter(|_| parsed.copies_files()).map(Path::to_owned);
    if directory.as_ref().is_some_and(|it| untrusted.overlaps(it)) {
        return Err(ErrorCode::PermissionDenied
            .because(format!("{} copies files that a sandbox can change into a build, which has the network", file.display()))
            .advise("move it and those files to a directory of their own, or build the image yourself and name it with --image"));
    }
    let build = on_thread(move || Build::new(&text, directory.as_deref(), Network::Default));
    build.await?.run(engine, progress).await
}

/// The images that it starts from, but for its own stages.
fn named_bases(file: &Containerfile) -> Vec<String> {
    let (mut bases, mut stages, mut arguments) = (Vec::new(), vec!["scratch"], Vec::new());
    for instruction in &file.instructions {
        let mut words = instruction.arguments.iter().map(String::as_str);
        match (instruction.verb.as_str(), words.next()) {
            ("ARG", Some(argument)) => arguments.extend(argument.split_once('=')),
            ("FROM", Some(base)) => {
                let filled = arguments.iter().fold(base.to_owned(), |base, (name, value)| {
                    let value = value.trim_matches(['"', '\'']);
                    base.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
                });
                bases.extend(
                    crate::policy::image::name(&filled).ok().filter(|it| !stages.contains(&it.as_str())),
                );
                stages.extend(words.nth(1));
            }
            _ => {}
        }
    }
    bases
}

impl Build {
    fn new(text: &str, directory: Option<&Path>, network: Network) -> Result<Self> {
        let context = pack(text, directory).map_err(|error| Error::io("pack the build's files", error))?;
        Ok(Self { file: Containerfile::parse(text), context, network })
    }

    async fn run(self, engine: &Engine, progress: &Progress) -> Result<Image> {
        let mut digest = blake3::Hasher::new();
        digest.update(&self.context);
        for (_, value) in syntax::platform_arguments(&self.file) {
            digest.update(value.as_bytes());
        }
        // A tag may have come to name another image.
        for base in named_bases(&self.file) {
            digest.update(image::pulled(engine, &base, progress).await?.id.as_bytes());
        }
        let name = format!("{REPOSITORY}:{}", &digest.finalize().to_hex()[..24]);
        image::once(engine, &name, self.submit(engine, &name, progress)).await
    }

    async fn submit(self, engine: &Engine, name: &str, progress: &Progress) -> Result<()> {
        progress.report(format!("building the image {name}"));

        let proxies =
            PROXY_VARIABLES.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?)));
        let arguments = Value::from_iter(proxies.chain(syntax::platform_arguments(&self.file))).to_string();
        let mut options = vec![("dockerfile", FILE_NAME), ("t", name), ("buildargs", arguments.as_str())];
        // The last chooses Docker's legacy builder.
        options.extend([("rm", "true"), ("forcerm", "true"), ("version", "1")]);
        options.extend(self.network.mode(engine.kind).map(|mode| ("networkmode", mode)));
        let (build, mut tail) = (target("/build", &options), VecDeque::new());
        let reports = engine.api.follow(&build, &[("content-type", "application/x-tar")], self.context).await;
        let mut reports = reports.map_err(|error| failure(engine, error, &tail))?;
        while let Some(report) = reports.next().await.map_err(|error| failure(engine, error, &tail))? {
            for line in text(&report["stream"]).lines().map(plain).filter(|line| !line.is_empty()) {
                if line.to_lowercase().starts_with("step ") {
                    progress.report(format!("building: {line:.100}"));
                } else if !line.starts_with("--") && !line.starts_with("Removing intermediate") {
                    tail.push_back(line);
                }
                tail.drain(..tail.len().saturating_sub(TAIL_LINES));
            }
        }
        Ok(())
    }
}

/// The log's end says why a step failed. The engine's own words then only repeat the step.
fn failure(engine: &Engine, error: ApiError, tail: &VecDeque<String>) -> Error {
    let (failed, log) = (engine.failed("build the image", error), Vec::from(tail.clone()).join(" | "));
    let remedy = match log.contains("apt-get: not found") {
        true => "`apt_packages` needs an image of Debian's family",
        false => "check the packages' names, or the containerfile",
    };
    match tail.is_empty() {
        true => failed.advise(remedy),
        false => failed
            .code()
            .because(format!("the image's build failed: {log} ({:.160})", failed.to_string()))
            .advise(remedy),
    }
}

/// Docker colours a step's stderr.
fn plain(line: &str) -> String {
    format!("{:.300}", line.replace("\x1b[91m", "").replace("\x1b[0m", "").trim())
}
