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
}

impl Config {
    pub fn set_variable(&mut self, name: &str, value: &str) {
        match self.env.iter_mut().find(|(known, _)| known == name) {
            Some((_, old)) => *old = value.into(),
            None => self.env.push((name.into(), value.into())),
        }
    }
}
