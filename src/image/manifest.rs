//! The JSON documents of the OCI image format, and of Docker's, as far as they matter here.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::Config;
use super::budget::{MAX_DOCUMENT_BYTES, MAX_LAYERS};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::image::ARCHITECTURE;
use crate::policy::image::reference::is_digest;

const MAX_INDEX_DEPTH: usize = 4;

/// A manifest, or an index of them.
#[derive(Deserialize)]
pub(super) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Descriptor {
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// One image, before its layers are read.
pub(super) struct Manifest {
    pub id: String,
    pub config: Config,
    /// Lowest first.
    pub layers: Vec<Layer>,
}

pub(super) struct Layer {
    /// What its source knows it by.
    pub blob: String,
    pub size: u64,
    /// The digest of its tar file, uncompressed.
    pub diff_id: String,
}

#[derive(Deserialize)]
struct ImageConfig {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Execution>,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    cmd: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<String>>,
}

impl Document {
    /// Follows indexes to this machine's image. `manifest` and `blob` fetch by digest, and are not trusted.
    pub fn resolve(
        mut self,
        manifest: impl Fn(&str) -> Result<Vec<u8>>,
        blob: impl Fn(&str) -> Result<Vec<u8>>,
    ) -> Result<Manifest> {
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(entries) = &self.manifests else { break };
            self = parse("manifest", &for_this_machine(entries)?.read(&manifest)?)?;
        }
        let Some(config) = self.config else {
            return Err(
                ErrorCode::Unsupported.because("its manifest is not of the OCI's format or Docker's second")
            );
        };
        let layers = self.layers.into_iter().flatten().map(|it| it.check().map(|()| (it.digest, it.size)));
        Manifest::new(&config.read(blob)?, layers.collect::<Result<_>>()?)
    }
}

impl Descriptor {
    /// The digest becomes a part of a path or a URL.
    fn check(&self) -> Result<()> {
        match is_digest(&self.digest) {
            true => Ok(()),
            false => Err(Error::invalid(format!("{:.80?} is not a SHA-256 digest", self.digest))),
        }
    }

    fn read(&self, fetch: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        self.check()?;
        let bytes = fetch(&self.digest)?;
        check_size(&bytes)?;
        match spelled(Sha256::new_with_prefix(&bytes)) == self.digest {
            true => Ok(bytes),
            false => Err(Error::invalid(format!("the file {} does not match its digest", self.digest))),
        }
    }
}

impl Manifest {
    /// Each blob comes with its size.
    pub fn new(config: &[u8], blobs: Vec<(String, u64)>) -> Result<Self> {
        let ImageConfig { platform, config: execution, rootfs } = parse("config", config)?;
        if !platform.is_ours() {
            return Err(for_other_machines([&platform]));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != blobs.len() || !diff_ids.iter().all(|it| is_digest(it)) {
            return Err(Error::invalid("its config does not have a SHA-256 digest for each layer"));
        }
        if blobs.len() > MAX_LAYERS {
            return Err(super::budget::too_many_layers());
        }
        let layers =
            blobs.into_iter().zip(diff_ids).map(|((blob, size), diff_id)| Layer { blob, size, diff_id });
        Ok(Self {
            id: spelled(Sha256::new_with_prefix(config)),
            config: execution.unwrap_or_default().into(),
            layers: layers.collect(),
        })
    }
}

impl From<Execution> for Config {
    fn from(it: Execution) -> Self {
        let variables = it.env.iter().flatten().filter(|entry| !entry.contains('\0'));
        let variables =
            variables.filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
        Self {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            user: it.user.unwrap_or_default(),
            workdir: it.working_dir.unwrap_or_default(),
            cmd: it.cmd.unwrap_or_default(),
            entrypoint: it.entrypoint.unwrap_or_default(),
            shell: it.shell.unwrap_or_default(),
            labels: it.labels.unwrap_or_default(),
            snapshot: None,
            on_build: it.on_build.unwrap_or_default(),
        }
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

/// Of the variants, the one that every processor runs.
fn for_this_machine(entries: &[Descriptor]) -> Result<&Descriptor> {
    let fitting = entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    fitting
        .min_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(|it| &it.variant)))
        .ok_or_else(|| for_other_machines(entries.iter().flat_map(|entry| &entry.platform)))
}

fn for_other_machines<'a>(platforms: impl IntoIterator<Item = &'a Platform>) -> Error {
    // Attestations have that one.
    let known = platforms.into_iter().filter(|it| it.os != "unknown").take(12);
    let names: Vec<_> = known.map(|it| format!("{:.20}/{:.20}", it.os, it.architecture)).collect();
    ErrorCode::Unsupported
        .because(format!(
            "it is for the architecture {}, and this machine is linux/{ARCHITECTURE}",
            names.join(", ")
        ))
        .advise(format!("use an image for {ARCHITECTURE}"))
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    check_size(bytes)?;
    serde_json::from_slice(bytes)
        .map_err(|error| Error::invalid(format!("its {what} is not an image's: {:.200}", error.to_string())))
}

fn check_size(document: &[u8]) -> Result<()> {
    match document.len() as u64 <= MAX_DOCUMENT_BYTES {
        true => Ok(()),
        false => Err(ErrorCode::TooLarge.because("its manifest or config is larger than the limit of 8 MiB")),
    }
}

pub(super) fn spelled(hash: Sha256) -> String {
    format!("sha256:{}", crate::host::hex(&hash.finalize()))
}
