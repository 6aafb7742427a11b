//! What the back ends on other machines share.
//!
//! Such a back end puts the guest there, and runs it once with [`SERVE`](crate::guest::wire::SERVE).
//! It then hands [`connect`] a way to run it with [`ATTACH`](crate::guest::wire::ATTACH), as often as
//! a connection breaks.

mod resume;

use std::net::IpAddr;
use std::path::Path;

use super::GuestConfig;
use crate::guest::wire::Claim;
use crate::plan::Plan;
use crate::policy::NetworkMode;
pub(super) use resume::{Attach, connect};

/// The socket's name, by which the guest that attaches finds the one that serves.
pub(super) const SOCKET: &str = "tideyard-guest";

/// The workspace and the home, which the back end must make, writable for commands.
pub(super) fn directories(plan: &Plan) -> [&Path; 2] {
    [&plan.workdir, &plan.home]
}

/// For a machine of the provider's, on which other processes run too.
pub(super) fn guest_config(plan: &Plan) -> GuestConfig {
    GuestConfig {
        forgoes_privileges: !plan.allow_root,
        claims: (!plan.allow_root).then_some(Claim::NoNewPrivileges).into_iter().collect(),
        watches_memory: true,
        process_slack: 256,
        ..GuestConfig::default()
    }
}

/// What a provider is to let out by itself.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Egress {
    /// Whatever is allowed then goes over the guest's stream, through our gateway.
    Nothing,
    Public,
    /// These names and wildcards, on the web's ports. A back end may treat this as [`Self::Nothing`].
    Names(Vec<String>),
}

impl Egress {
    /// The rules are passed on only if a provider can enforce them exactly, and no audit log needs the traffic.
    pub fn of(plan: &Plan) -> Self {
        let network = &plan.network;
        let rules = network.rules.iter().map(ToString::to_string);
        // The guest listens on those ports itself.
        let names: Vec<String> = rules.filter(|rule| !rule.starts_with("localhost:")).collect();
        let is_plain_name = |name: &String| !name.contains(':') && name.parse::<IpAddr>().is_err();
        match network.open {
            _ if plan.is_audited || plan.network_mode == Some(NetworkMode::Proxy) => Self::Nothing,
            // A caller's rules for headers are refused instead, as its other rules are.
            _ if !network.secrets.is_empty() || !network.requests.is_empty() => Self::Nothing,
            _ if network.ask.is_some() => Self::Nothing,
            true if names.is_empty() => Self::Public,
            false if !names.is_empty() && names.iter().all(is_plain_name) => Self::Names(names),
            _ => Self::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Rootfs, Target, Workspace};
    use crate::policy::Config;

    fn egress(open: bool, hosts: &[&str]) -> Egress {
        let config =
            hosts.iter().fold(Config::builder().network(open), |it, host| it.allow_host(host)).build();
        let target = Target { rootfs: Rootfs::Image, workspace: Workspace::Copied, has_broker: false };
        Egress::of(&Plan::empty(&config.unwrap().policy, target, Path::new("/")))
    }

    #[test]
    fn a_provider_gets_only_what_it_can_enforce_exactly() {
        assert_eq!(egress(false, &[]), Egress::Nothing);
        assert_eq!(egress(true, &["localhost:5432"]), Egress::Public);
        assert_eq!(egress(false, &["*.a.test", "localhost:5432"]), Egress::Names(vec!["*.a.test".into()]));
        assert_eq!(egress(false, &["a.test", "b.test:8443"]), Egress::Nothing);
        assert_eq!(egress(false, &["10.0.0.1"]), Egress::Nothing);
        assert_eq!(egress(true, &["intranet.test"]), Egress::Nothing);
    }
}
