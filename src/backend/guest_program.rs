//! The guest's executable: the embedded one, or the operator's for another architecture.

use std::borrow::Cow;

use crate::error::{Error, Result};
pub(crate) use crate::host::guest_file::EMBEDDED;
use crate::policy::Provider;

pub(super) struct Program {
    pub bytes: Cow<'static, [u8]>,
    /// As images name it.
    pub architecture: &'static str,
}

impl Program {
    pub fn of(provider: &Provider) -> Result<Self> {
        let bytes = match &provider.guest_binary {
            Some(path) => Cow::Owned(
                std::fs::read(path).map_err(|error| Error::io(format!("read {}", path.display()), error))?,
            ),
            None => Cow::Borrowed(EMBEDDED),
        };
        let architecture = architecture(&bytes).ok_or_else(|| {
            Error::invalid("--guest-binary is no Linux program for x86-64 or arm64")
                .advise("get one with `tideyard doctor --write-guest FILE` on a machine of that architecture")
        })?;
        Ok(Self { bytes, architecture })
    }

    /// Our seccomp filter holds this architecture's call numbers.
    pub fn is_for_our_architecture(&self) -> bool {
        architecture(EMBEDDED) == Some(self.architecture)
    }
}

fn architecture(program: &[u8]) -> Option<&'static str> {
    match program.strip_prefix(b"\x7fELF")?.get(14..16)? {
        [62, 0] => Some("amd64"),
        [183, 0] => Some("arm64"),
        _ => None,
    }
}
