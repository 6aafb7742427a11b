//! Where the core meets Python.

use std::path::PathBuf;

use super::Sandbox;
use super::layout::Layout;
use crate::error::Result;
use crate::guest::wire::Spawn;
use crate::interpreter::Contexts;
use crate::policy::Policy;

#[derive(Default)]
pub(crate) struct State {
    pub contexts: Contexts,
}

impl Layout {
    pub(super) fn add_python(&mut self, _: &Policy) {}
}

impl Sandbox {
    pub(crate) fn python(&self) -> &State {
        &self.0.python
    }

    pub(crate) fn added_packages(&self) -> Option<PathBuf> {
        None
    }

    pub(super) async fn prepare_python(&self) -> Result<()> {
        Ok(())
    }

    pub(super) async fn prepare_command(&self, _: &mut Spawn) -> Result<()> {
        Ok(())
    }

    pub(crate) fn begin_installs(&self) -> Result<()> {
        Ok(())
    }
}
