//! The operator's changes to the hosts that a running sandbox may reach.

use std::path::Path;

use serde_json::json;

use super::Sandbox;
use crate::audit::journal::Kind;
use crate::error::{Error, ErrorCode, Result};
use crate::host::saved_hosts;
use crate::plan::Workspace;
use crate::policy::network::Rule;

impl Sandbox {
    /// The rule means what it would after `--allow-host`. With `save`, the workspace's later sandboxes get it too.
    pub async fn allow_host(&self, rule: Rule, save: bool) -> Result<()> {
        self.require_own_gateway()?;
        if self.config().forbids_network() {
            return Err(ErrorCode::Unsupported
                .because("the sandbox was started with --no-network, which nothing lifts")
                .advise("start it without that flag"));
        }
        let workspace = save.then(|| self.workspace_to_save_for()).transpose()?;
        self.record_control("allow", Some(&rule), save)?;
        self.gateway().allow(rule.clone(), self.instance()).await?;
        workspace.map_or(Ok(()), |workspace| saved_hosts::allow(workspace, &rule))
    }

    /// With `save`, the rule is also taken off the workspace's saved hosts, and is not asked about again.
    pub async fn deny_host(&self, rule: Rule, save: bool) -> Result<()> {
        self.require_own_gateway()?;
        if self.has_open_network() {
            return Err(ErrorCode::Unsupported
                .because("the sandbox's network is open, so programs can go round the gateway")
                .advise("`tideyard stop` ends it"));
        }
        let workspace = save.then(|| self.workspace_to_save_for()).transpose()?;
        // It is denied whether or not that can be recorded.
        let _ = self.record_control("deny", Some(&rule), save);
        self.gateway().deny(rule.clone()).await;
        workspace.map_or(Ok(()), |workspace| self.save_denial(workspace, &rule))
    }

    /// A saved denial beats no rule, so the operator must hear of one that would open the host again.
    fn save_denial(&self, workspace: &Path, rule: &Rule) -> Result<()> {
        saved_hosts::deny(workspace, rule)?;
        let (network, saved) = (&self.policy().network, saved_hosts::load(workspace).allowed);
        let given = network.rules.iter().filter(|it| !network.saved.contains(it));
        let other = given
            .chain(&saved)
            .find(|it| it.beats(rule) || rule.beats(it))
            .map(|it| format!("the rule {it}"));
        match other.or_else(|| network.open.then(|| "--network".to_owned())) {
            Some(other) => Err(Error::invalid(format!(
                "{rule} is denied now, but at the next start {other} counts again"
            ))
            .advise("`tideyard explain` says where that comes from")),
            None => Ok(()),
        }
    }

    /// Puts what the operator does into the audit log and the journal.
    pub fn record_control(&self, action: &str, rule: Option<&Rule>, is_saved: bool) -> Result<()> {
        self.audit().record("control", || json!({"action": action, "host": rule, "saved": is_saved}))?;
        let host = rule.map(Rule::to_string);
        let words = [Some(action), host.as_deref(), is_saved.then_some("--save")];
        let message = Vec::from_iter(words.into_iter().flatten()).join(" ");
        self.notices().journal().add(Kind::Control, message);
        Ok(())
    }

    fn require_own_gateway(&self) -> Result<()> {
        self.require_running()?;
        let (cause, remedy) = if self.plan().workspace == Workspace::InPlace {
            ("at this level of --isolation the sandbox has no network", "use the default level")
        } else if self.bypasses_gateway() {
            ("the provider enforces this sandbox's hosts", "start it with --network-mode proxy")
        } else {
            return Ok(());
        };
        Err(ErrorCode::Unsupported.because(cause).advise(remedy))
    }

    fn workspace_to_save_for(&self) -> Result<&Path> {
        let missing =
            || Error::invalid("--save keeps a host for a workspace, and this sandbox has none; drop it");
        self.policy().workspace.as_ref().map(|it| it.real.as_path()).ok_or_else(missing)
    }
}
