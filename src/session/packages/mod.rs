//! Packages: installed once in a sandbox of their own, cached, and shown read-only to those that use them.

mod cache;
pub(crate) mod generation;
mod image;
mod installer;
mod probe;
mod requirement;
mod set;
mod source;

use tokio::sync::watch;

use crate::error::printable;
pub(crate) use cache::{Cached, cached, digest};
pub(crate) use image::into_image;
pub(crate) use installer::{InstallSandbox, without_credentials};
pub(crate) use probe::{NO_PYTHON, Python, broken_python, no_python, python3, start_python};
pub(crate) use requirement::{check_requested, name_of};
pub(crate) use set::{Order, Set};

/// What an install is doing.
#[derive(Clone, Default)]
pub(crate) struct InstallStatus(watch::Sender<Option<String>>);

impl InstallStatus {
    pub fn report(&self, step: &str) {
        let step = format!("{:.300}", printable(step));
        crate::progress::announce(&step);
        self.0.send_replace(Some(step));
    }

    pub fn finish(&self) {
        self.0.send_replace(None);
    }

    /// Nothing, unless an install is under way.
    pub fn step(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    pub async fn under_way(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }
}
