//! What Modal is to let out of a sandbox by itself.

use super::messages::{
    AnyRoute, Block, NetworkAccess, NetworkAccessType, OutboundPolicy, Redirect, Route, TLSDecryption,
    TLSRoute,
};
use crate::backend::remote::Egress;
use crate::plan::Plan;

/// Names that Modal would refuse are left to our gateway.
pub(super) fn egress(plan: &Plan) -> Egress {
    match Egress::of(plan) {
        Egress::Names(names) if !names.iter().all(|name| is_domain(name)) => Egress::Nothing,
        egress => egress,
    }
}

fn is_domain(name: &str) -> bool {
    let name = name.strip_prefix("*.").unwrap_or(name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    name.contains('.') && name.split('.').all(is_label)
}

pub(super) fn access(egress: &Egress) -> NetworkAccess {
    let kind = if *egress == Egress::Nothing { NetworkAccessType::Blocked } else { NetworkAccessType::Open };
    NetworkAccess { network_access_type: kind.into() }
}

/// These narrow an open network. In Modal's older allowlist, `*.example.com` would let out `example.com` too.
pub(super) fn routes(egress: &Egress) -> Option<OutboundPolicy> {
    let Egress::Names(names) = egress else { return None };
    let allowed = TLSRoute { domains: names.clone() };
    let rest = AnyRoute { redirect: Some(Redirect { block: Some(Block {}) }) };
    Some(OutboundPolicy {
        tls_decryption: Some(TLSDecryption { allowed: false }),
        routes: vec![Route { tls: Some(allowed), any: None }, Route { tls: None, any: Some(rest) }],
    })
}
