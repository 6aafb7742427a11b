//! Packages: installed once in a sandbox of their own, cached, and shown read-only to those that use them.

mod cache;
mod deferred;
pub(crate) mod generation;
mod image;
mod installer;
mod npm;
mod own_copy;
mod probe;
mod requirement;
mod set;
mod source;

pub(crate) use cache::{Cached, cached, digest};
pub(crate) use deferred::DeferredSet;
pub(crate) use image::into_image;
#[cfg(feature = "images")]
pub(super) use installer::follow;
pub(crate) use installer::{InstallSandbox, without_credentials};
pub(crate) use npm::Npm;
pub(crate) use own_copy::{OwnCopy, Placed};
pub(crate) use probe::{NO_PYTHON, Python, broken_python, no_python, python3};
#[cfg(feature = "wrap")]
pub(crate) use requirement::Requirement;
pub(crate) use requirement::{check_requested, name_of};
pub(crate) use set::{Order, Set, site_line};
