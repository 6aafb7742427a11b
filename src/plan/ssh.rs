//! What `--ssh-agent` adds to a plan.

use std::path::PathBuf;

use serde::Serialize;

use super::Plan;
use crate::error::Result;
use crate::host::git::{GitSettings, UserConfig};
use crate::host::{random_hex, ssh};
use crate::policy::Policy;
use crate::policy::paths::{Resolved, Untrusted};

#[derive(Serialize)]
pub(crate) struct SshAgent {
    pub on_host: PathBuf,
    /// Where the guest listens.
    pub inside: PathBuf,
}

impl Plan {
    /// Returns how git signs inside, if it does.
    pub(super) fn add_ssh_agent(
        &mut self,
        policy: &Policy,
        user: &UserConfig,
        untrusted: &Untrusted,
    ) -> Result<Option<GitSettings>> {
        if !policy.ssh_agent {
            return Ok(None);
        }
        // A home may be shared by sandboxes that run at once, and its path may be too long for a socket.
        let inside = PathBuf::from(format!("/tmp/.ssh-agent-{}", random_hex(8)?));
        self.ssh_agent = Some(SshAgent { on_host: ssh::agent_socket(untrusted)?, inside });

        let (mut seeds, directory) = (ssh::Seeds::new(untrusted), self.home.join(".ssh"));
        let is_in_directory = |root: &Resolved| {
            root.links.iter().map(|link| &link.path).chain([&root.real]).any(|it| it.starts_with(&directory))
        };
        // What the operator has granted there is the user's own, and must not be overwritten.
        if !policy.roots().any(is_in_directory) {
            seeds.add_ssh_directory();
        }
        let signing = user.ssh_signing(&mut seeds, untrusted);
        self.seeds.extend(seeds.finish()?);
        Ok(signing)
    }
}
