//! The image that a sandbox starts from, on the back ends that have one.

#[cfg(any(feature = "containers", feature = "images", feature = "modal"))]
mod containerfile;
pub(crate) mod reference;

use std::path::{Path, PathBuf};

use self::reference::Archive;
use super::{Settings, paths};
use crate::error::{Error, Result};
#[cfg(any(feature = "containers", feature = "images", feature = "modal"))]
pub(crate) use containerfile::Containerfile;
#[cfg(any(feature = "containers", feature = "images"))]
pub(crate) use containerfile::{Instruction, platform_argument};

pub(crate) const DEFAULT_PYTHON: &str = "3.13";
/// This machine's, as images name it.
pub(crate) const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Recipe {
    pub base: Base,
    /// Sorted, so that one set makes one image.
    pub apt_packages: Vec<String>,
    /// The policy's Python packages, if they are to be in the image.
    pub pip_installs: Vec<PipInstall>,
    /// Where an image may be pulled from, if a caller or a file that a sandbox can write names it.
    pub registries: Vec<String>,
    /// On the native back end, the id of what all of that has come to, once it is in the store.
    #[serde(skip)]
    pub stored: Option<String>,
    /// A sandbox or a caller has chosen some of that image's programs.
    #[serde(skip)]
    pub is_untrusted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct PipInstall {
    /// By name, and sorted.
    pub requirements: Vec<String>,
    pub wheels_only: bool,
    /// Changes when the same packages are to be fetched again.
    pub generation: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Base {
    /// The back end's own choice.
    #[default]
    Default,
    Named(String),
    Python(String),
    Containerfile(PathBuf),
}

impl std::fmt::Display for Base {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Default => Ok(()),
            Self::Named(text) | Self::Python(text) => f.write_str(text),
            Self::Containerfile(path) => path.display().fmt(f),
        }
    }
}

impl Recipe {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let file = settings
            .containerfile
            .as_deref()
            .map(|path| super::grants::existing("--containerfile", path))
            .transpose()?;
        let named = settings.image.as_deref().map(absolute_reference).transpose().map_err(Error::invalid)?;
        let base = match (named, &settings.python_version, file) {
            (None, None, None) => Base::Default,
            (Some(name), None, None) => Base::Named(name),
            (None, Some(version), None) => Base::Python(version.clone()),
            (None, None, Some(file)) => Base::Containerfile(file.real),
            _ => {
                return Err(Error::invalid(
                    "--image, --python-version and --containerfile each choose the image; keep one of them",
                ));
            }
        };
        Self { base, registries: super::distinct(&settings.allow_registry), ..Self::default() }
            .with_packages(&settings.apt_package)
    }

    /// Keeps what an untrusted image's programs have installed from all other sandboxes.
    pub fn cache_scope(&self) -> Option<&str> {
        self.stored.as_deref().filter(|_| self.is_untrusted)
    }

    pub(super) fn with_packages(mut self, packages: &[String]) -> Result<Self> {
        for package in packages {
            let refused =
                |reason| Error::invalid(format!("`apt_packages` cannot hold {package:.64?}: {reason}"));
            self.apt_packages.push(apt_package(package).map_err(refused)?);
        }
        self.apt_packages.sort();
        self.apt_packages.dedup();
        Ok(self)
    }

    pub(super) fn with_python(self, version: &str) -> Result<Self> {
        let refused = |reason| Error::invalid(format!("`python_version` cannot be {version:.64?}: {reason}"));
        match self.base {
            Base::Default | Base::Python(_) => {
                Ok(Self { base: Base::Python(python_version(version).map_err(refused)?), ..self })
            }
            _ => Err(refused("the operator has chosen the image, and so its Python; leave it out")),
        }
    }
}

pub(crate) fn python_image(version: &str) -> String {
    format!("docker.io/library/python:{version}-slim")
}

/// One script that downloads Debian packages, and one that then installs them with no network.
pub(crate) fn apt_scripts(packages: &[String]) -> [String; 2] {
    // Official images empty apt's usual archive after every call.
    let install = format!(
        "apt-get install -y --no-install-recommends {} -o Dir::Cache::Archives=/var/cache/tideyard",
        packages.join(" ")
    );
    [
        format!("mkdir -p /var/cache/tideyard/partial && apt-get update && {install} --download-only"),
        format!("DEBIAN_FRONTEND=noninteractive {install} && rm -r /var/cache/tideyard"),
    ]
}

/// These texts become parts of URLs and of a Containerfile, so they hold nothing that means something there.
fn is_plain(text: &str, marks: &[u8]) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.len() <= 512
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
}

/// What `--image` takes: a name, or an archive.
pub(super) fn name_or_archive(text: &str) -> Result<String, &'static str> {
    match Archive::parse(text) {
        Some(_) => reference::Reference::parse(text).map(|_| text.into()),
        None => name(text),
    }
}

/// The same, with an archive's path made absolute.
pub(crate) fn absolute_reference(text: &str) -> Result<String, &'static str> {
    Ok(anchored(&name_or_archive(text)?, &std::env::current_dir().unwrap_or_default()))
}

/// Makes an archive's relative path start at `base`.
pub(super) fn anchored(text: &str, base: &Path) -> String {
    Archive::parse(text).filter(|it| it.path != Path::new("")).map_or(text.into(), |archive| {
        Archive { path: base.join(paths::expand_home(&archive.path)).components().collect(), ..archive }
            .to_string()
    })
}

pub(crate) fn name(text: &str) -> Result<String, &'static str> {
    (is_plain(text, b"._-/:@") && !text.contains(".."))
        .then(|| text.into())
        .ok_or("expected an image's name, such as debian:12")
}

pub(super) fn apt_package(text: &str) -> Result<String, &'static str> {
    // To apt, a final hyphen means removal.
    (is_plain(text, b".+-:=~") && !text.ends_with('-'))
        .then(|| text.into())
        .ok_or("expected a package's name, or NAME=VERSION")
}

pub(super) fn python_version(text: &str) -> Result<String, &'static str> {
    let is_number =
        |part: &str| (1..=2).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit());
    let parts: Vec<&str> = text.split('.').collect();
    (matches!(parts[..], ["3", _] | ["3", _, _]) && parts.into_iter().all(is_number))
        .then(|| text.into())
        .ok_or("expected a version such as 3.12")
}
