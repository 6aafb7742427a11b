//! npm packages: downloaded with no code of theirs running, and then built with no network.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Request;
use crate::error::{Error, Result};
use crate::host::toolchains::npm::Registry;
use crate::policy::{Config, Policy};
use crate::progress::Progress;
use crate::server::wrap::log::Log;
use crate::session::packages::generation::{self, Renewal};
use crate::session::packages::{Cached, Npm, cached, without_credentials};

/// Changes whenever the same request comes to make something else.
const FORMAT: u32 = 1;
const MAX_LOCK_BYTES: u64 = 32 << 20;

/// Whether npm would take this for a directory or a repository, and not for a package or a tarball.
pub(super) fn is_source(package: &str) -> bool {
    let is_name = |name: &str| !name.contains(':') && (name.starts_with('@') || !name.contains('/'));
    let at = package.match_indices('@').map(|(at, _)| at).find(|at| *at > 0 && is_name(&package[..*at]));
    let source = at.map_or(package, |at| &package[at + 1..]);
    match source.split_once(':') {
        Some(("http" | "https", url)) => {
            let path = url.split('#').next().unwrap_or_default();
            let project = path.strip_prefix("//github.com/").map(|it| it.trim_end_matches('/'));
            path.ends_with(".git") || project.is_some_and(|it| it.matches('/').count() == 1)
        }
        Some((scheme, _)) => scheme != "npm",
        None => source.starts_with('.') || (source.contains('/') && !source.starts_with('@')),
    }
}

/// An installed `node_modules`.
pub(in crate::server::wrap) struct Modules {
    /// The directory that holds it.
    pub cached: Cached,
    /// In its `.bin`, unless the command has named another.
    pub program: String,
}

/// As much of npm's `package-lock.json` as we need.
#[derive(Deserialize)]
struct Lock {
    packages: BTreeMap<String, Locked>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Locked {
    dependencies: BTreeMap<String, serde::de::IgnoredAny>,
    bin: BTreeMap<String, String>,
    has_install_script: bool,
}

impl Modules {
    /// `npx` is the host's, if the sandbox will have the host's programs.
    pub async fn fetch(
        request: &Request,
        config: &Config,
        npx: Option<&Path>,
        refresh: bool,
        log: &Log,
    ) -> Result<Self> {
        let policy = &config.policy;
        let mut registry = Registry::read(&policy.untrusted(), npx);
        request.registry.iter().for_each(|url| registry.add("registry", url.clone(), &policy.untrusted()));
        let (words, progress) = (without_credentials(&request.packages.join(", ")), Progress::default());
        // Packages hold binaries for one system, and what they build is for one Node.
        let system = format!("{:?} {:?}", policy.provider.backend, policy.image.base)
            + policy.image.cache_scope().unwrap_or_default();
        let key = (FORMAT, &words, without_credentials(&registry.sources()), system);
        let renewal = refresh.then(|| Renewal::begin(&key)).transpose()?;
        let npm = Npm { config, npx, words: &words, progress: &progress };
        let warn = |reason: &str| log.warn_once(reason);
        let download = |target| npm.download(&request.packages, registry, target, warn);
        let mut cached = cached("npm", &(&key, generation::of(&key)), &progress, download).await?;

        let lock = read_lock(&cached.path)?;
        let program = request.program.clone().map_or_else(|| lock.program(&words), Ok)?;
        let scripted = lock.scripted(&cached.path);
        if !scripted.is_empty() && !request.skips_scripts {
            let node = npx.and_then(|it| it.with_file_name("node").canonicalize().ok());
            let key = (
                cached.path.file_name(),
                node.as_ref().map(|it| (it, it.metadata().map(|it| it.len()).ok())),
            );
            let make = |target| build(&npm, &cached.path, &scripted, target, log);
            cached = crate::session::packages::cached("npm-built", &key, &progress, make).await?;
        }
        renewal.map_or(Ok(()), Renewal::commit).map(|()| Self { cached, program })
    }
}

async fn build(
    npm: &Npm<'_>,
    downloaded: &Path,
    scripted: &BTreeSet<&str>,
    target: PathBuf,
    log: &Log,
) -> Result<()> {
    let installer = npm.launch(Policy::for_offline_work).await?;
    installer.files().push(downloaded, "set").await?;
    // node-gyp would download the headers that come with Node anyway.
    let prefix = npm
        .npx
        .and_then(|it| Some(it.with_file_name("node").canonicalize().ok()?.ancestors().nth(2)?.into()));
    let headers = prefix.unwrap_or(PathBuf::from("/usr/local"));
    for name in scripted {
        npm.progress.report(format!("running the install scripts of {name}, with no network"));
        let env = [("npm_config_nodedir", &*headers.to_string_lossy())];
        // Many of them only fetch an extra, which the server may do without.
        if let Err(error) =
            npm.run(&installer, &["--offline", "--no-ignore-scripts", "rebuild", "--", name], &env).await
        {
            log.warn_once(&format!(
                "the install script of {name} failed, so the server may lack what it makes: {error}"
            ));
        }
    }
    installer.deliver("set", &target).await
}

fn read_lock(set: &Path) -> Result<Lock> {
    let path = set.join("package-lock.json");
    let read = |file: std::fs::File| Ok(serde_json::from_reader(BufReader::new(file.take(MAX_LOCK_BYTES)))?);
    let lock = std::fs::File::open(&path).and_then(read);
    lock.map_err(|error| {
        Error::io(format!("read {}", path.display()), error).advise("--refresh fetches it again")
    })
}

impl Lock {
    /// The program that npx would pick: the only one, or the one that has the package's name.
    fn program(&self, words: &str) -> Result<String> {
        let name =
            self.packages.get("").and_then(|root| root.dependencies.keys().next()).map_or("", String::as_str);
        let programs = self.packages.get(&format!("node_modules/{name}")).map(|it| &it.bin);
        let (names, files): (Vec<_>, BTreeSet<_>) =
            programs.into_iter().flatten().map(|(name, file)| (name.as_str(), file)).unzip();
        match names.iter().find(|it| files.len() == 1 || name.rsplit('/').next() == Some(it)) {
            Some(program) => Ok((*program).into()),
            None if names.is_empty() => {
                Err(Error::invalid(format!("{words} has no program to run; check the package's name")))
            }
            None => Err(Error::invalid(format!("{words} has several programs ({:.500})", names.join(", ")))
                .advise(format!("pick one with `npx -p {words} PROGRAM`"))),
        }
    }

    /// The installed packages that have install scripts.
    fn scripted(&self, set: &Path) -> BTreeSet<&str> {
        let scripted =
            self.packages.iter().filter(|(path, it)| it.has_install_script && set.join(path).is_dir());
        scripted.filter_map(|(path, _)| Some(path.rsplit_once("node_modules/")?.1)).collect()
    }
}
