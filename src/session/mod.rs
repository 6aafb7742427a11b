//! What lives on a sandbox.

pub(crate) mod interpreter;
pub(crate) mod packages;
