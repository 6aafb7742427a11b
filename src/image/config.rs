//! What an image says about the programs in it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A part of the store's format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    pub env: Vec<(String, String)>,
    /// `USER[:GROUP]`, by name or number. Empty for root.
    pub user: String,
    /// Empty for `/`.
    pub workdir: String,
    pub cmd: Vec<String>,
    pub entrypoint: Vec<String>,
    /// What a Dockerfile's `RUN` is given to. Empty for `/bin/sh -c`.
    pub shell: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Instructions for the builds that start from this image.
    pub on_build: Vec<String>,
    /// Present if it was saved from a sandbox. No pulled image can claim that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub root: SnapshotRoot,
    /// A tool's or an API's caller has asked for it, and not the operator.
    pub is_callers: bool,
    /// The requirements of the callers' sets of Python packages, lowest first. Their files are in the package cache.
    #[serde(default)]
    pub packages: Vec<Vec<String>>,
    /// Where the caller had put the workspace, whose files may name that path.
    pub workdir: Option<String>,
}

/// Where a snapshot's root file system is. Its layers have the home and the workspace in any case.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SnapshotRoot {
    Layers,
    /// The sandbox had the host's system directories.
    Host,
    /// With the id of an image that this back end's engine has.
    Engine {
        backend: String,
        image: String,
    },
}

impl Config {
    /// Whether the layers are a whole root file system.
    pub fn has_root(&self) -> bool {
        self.snapshot.as_ref().is_none_or(|it| it.root == SnapshotRoot::Layers)
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        match self.env.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = value.into(),
            None => self.env.push((name.into(), value.into())),
        }
    }
}
