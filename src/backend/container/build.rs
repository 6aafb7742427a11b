//! Builds images, and names each by a digest of what went into it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;

use bollard::query_parameters::BuildImageOptionsBuilder;
use futures_util::StreamExt;

use super::engine::Engine;
use super::image::{self, Image};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::Policy;
use crate::progress::Progress;

const REPOSITORY: &str = "localhost/tideyard";
const FILE_NAME: &str = ".tideyard.Containerfile";
const MAX_CONTEXT_BYTES: u64 = 256 << 20;
const TAIL_LINES: usize = 12;
const PROXY_VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"];

struct Build {
    text: String,
    context: Vec<u8>,
    /// Without one, the engine's default.
    network: Option<&'static str>,
}

/// The download reaches what the user's own apt would. The packages' scripts then run with no network.
pub(super) async fn with_packages(
    engine: &Engine,
    base: &Image,
    packages: &[String],
    progress: &Progress,
) -> Result<Image> {
    let install = format!("apt-get install -y --no-install-recommends {}", packages.join(" "));
    let step = |base: &Image, script: String, network| {
        let text = format!("FROM {}\nUSER 0\nRUN {script}\n", base.id.trim_start_matches("sha256:"));
        Build::new(text, None, Some(network))
    };
    // Official images empty apt's usual archive after every call.
    let archive = "-o Dir::Cache::Archives=/var/cache/tideyard";
    let download = format!(
        "mkdir -p /var/cache/tideyard/partial && apt-get update && {install} {archive} --download-only"
    );
    let downloaded = step(base, download, "host")?.run(engine, progress).await?;
    let unpack = format!("DEBIAN_FRONTEND=noninteractive {install} {archive} && rm -r /var/cache/tideyard");
    step(&downloaded, unpack, "none")?.run(engine, progress).await
}

pub(super) async fn from_file(
    engine: &Engine,
    file: &Path,
    policy: &Policy,
    progress: &Progress,
) -> Result<Image> {
    let text = crate::policy::read_text("--containerfile", file)?;
    let copies = instructions(&text)
        .any(|(verb, rest)| ["COPY", "ADD"].contains(&verb.as_str()) && !rest.contains("--from="));
    let directory = file.parent().filter(|_| copies).map(Path::to_owned);
    let untrusted = policy.untrusted();
    if directory
        .as_ref()
        .is_some_and(|it| untrusted.contains(it) || untrusted.0.iter().any(|root| root.starts_with(it)))
    {
        return Err(ErrorCode::PermissionDenied
            .because(format!("{} copies files that a sandbox can change into a build, which has the network", file.display()))
            .advise("move it and those files to a directory of their own, or build the image yourself and name it with --image"));
    }
    let build = tokio::task::spawn_blocking(move || Build::new(text, directory.as_deref(), None));
    build.await.map_err(|error| ErrorCode::Internal.because(error))??.run(engine, progress).await
}

fn instructions(text: &str) -> impl Iterator<Item = (String, &str)> {
    text.lines()
        .filter_map(|line| line.trim().split_once(char::is_whitespace))
        .map(|(verb, rest)| (verb.to_uppercase(), rest))
}

/// The images that it starts from, but for its own stages and those that an argument names.
fn named_bases(text: &str) -> Vec<&str> {
    let (mut bases, mut stages) = (Vec::new(), vec!["scratch"]);
    for (_, rest) in instructions(text).filter(|(verb, _)| verb == "FROM") {
        let mut words = rest.split_whitespace().filter(|word| !word.starts_with('-'));
        bases.extend(
            words
                .next()
                .filter(|base| !stages.contains(base) && crate::policy::image::reference(base).is_ok()),
        );
        stages.extend(words.nth(1));
    }
    bases
}

impl Build {
    fn new(text: String, directory: Option<&Path>, network: Option<&'static str>) -> Result<Self> {
        let context = pack(&text, directory).map_err(|error| Error::io("pack the build's files", error))?;
        Ok(Self { text, context, network })
    }

    async fn run(self, engine: &Engine, progress: &Progress) -> Result<Image> {
        let mut digest = blake3::Hasher::new();
        digest.update(&self.context);
        // A tag may have come to name another image.
        for base in named_bases(&self.text) {
            digest.update(image::pulled(engine, base, progress).await?.id.as_bytes());
        }
        let name = format!("{REPOSITORY}:{}", &digest.finalize().to_hex()[..24]);
        image::once(engine, &name, self.submit(engine, &name, progress)).await
    }

    async fn submit(self, engine: &Engine, name: &str, progress: &Progress) -> Result<()> {
        progress(format!("building the image {name}"));

        let proxies: HashMap<_, _> =
            PROXY_VARIABLES.iter().filter_map(|name| Some((*name, std::env::var(name).ok()?))).collect();
        let mut options =
            BuildImageOptionsBuilder::new().dockerfile(FILE_NAME).t(name).forcerm(true).buildargs(&proxies);
        if let Some(network) = self.network {
            options = options.networkmode(network);
        }
        let mut reports =
            engine.api.build_image(options.build(), None, Some(bollard::body_full(self.context.into())));
        let mut tail = VecDeque::new();
        while let Some(report) = reports.next().await {
            let report = report.map_err(|error| {
                let log = Vec::from(tail.clone()).join(" | ");
                engine
                    .failed("build the image", &error)
                    .advise(format!("check the packages' names or the containerfile; the log ends: {log}"))
            })?;
            for line in
                report.stream.iter().flat_map(|text| text.lines()).map(plain).filter(|line| !line.is_empty())
            {
                if line.to_lowercase().starts_with("step ") {
                    progress(format!("building: {line}"));
                }
                tail.push_back(line);
                tail.drain(..tail.len().saturating_sub(TAIL_LINES));
            }
        }
        Ok(())
    }
}

/// Docker colours a step's stderr.
fn plain(line: &str) -> String {
    format!("{:.300}", line.replace("\x1b[91m", "").replace("\x1b[0m", "").trim())
}

/// The same files give the same bytes, whatever their times and owners.
fn pack(text: &str, directory: Option<&Path>) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(0o644);
    archive.append_data(&mut header, FILE_NAME, text.as_bytes())?;
    let Some(directory) = directory else { return archive.into_inner() };
    let mut walk = ignore::WalkBuilder::new(directory);
    walk.standard_filters(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(|entry| entry.file_name() != ".git");
    walk.add_custom_ignore_filename(".dockerignore").add_custom_ignore_filename(".containerignore");
    for entry in walk.build().skip(1) {
        let entry = entry.map_err(io::Error::other)?;
        if archive.get_ref().len() as u64 + entry.metadata().map_err(io::Error::other)?.len()
            > MAX_CONTEXT_BYTES
        {
            let directory = directory.display();
            return Err(io::Error::other(format!(
                "{directory} holds more than 256 MiB; leave some out with a .containerignore"
            )));
        }
        archive.append_path_with_name(
            entry.path(),
            entry.path().strip_prefix(directory).map_err(io::Error::other)?,
        )?;
    }
    archive.into_inner()
}
