//! Where the core meets Python.

use super::Sandbox;
use super::layout::Layout;
use crate::error::Result;
use crate::policy::Policy;

#[derive(Default)]
pub(crate) struct State {}

impl Layout {
    pub(super) fn add_python(&mut self, _: &Policy) {}
}

impl Sandbox {
    pub(super) async fn prepare_python(&self) -> Result<()> {
        Ok(())
    }
}
