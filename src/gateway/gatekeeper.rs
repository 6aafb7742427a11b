//! Takes each look-up and connection through the policy, and records and explains the outcome.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::connections::{Connection, Phase};
use super::dial::{Dialer, Route};
use super::dns::MadeUpAddresses;
use super::http::Form;
use super::inspect::{Inspector, Violation};
use super::local::is_own_address;
use super::proxy::{Dialect, Opening};
use super::relay;
use super::stream::End;
use crate::audit::journal::Kind;
use crate::audit::{Audit, Notices, WarningKind};
use crate::error::describe;
use crate::policy::network::{Destination, Host, Narrowing, Network, Reach, Rule};
use crate::sync::lock;

pub(super) struct Gatekeeper {
    /// As it was at the start. What counts now is in `live`.
    pub network: Network,
    pub live: super::live::Live,
    pub narrowing: Mutex<Narrowing>,
    #[cfg(feature = "serve")]
    pub egress: Mutex<Option<Arc<super::EgressProxy>>>,
    pub dialer: Dialer,
    pub audit: Audit,
    pub notices: Notices,
    pub made_up: Mutex<MadeUpAddresses>,
    /// Present if any host has a secret or a rule for requests.
    #[cfg(feature = "secrets")]
    pub opener: Option<Arc<super::opened::Opener>>,
}

const NARROWED: &str = "the sandbox's own network rules forbid it";

const RULED: &str = "--allow-request binds this host, which closes its other ports and protocols; use HTTPS \
                     within the rules, or start Tideyard without them";

pub(super) enum Refusal {
    Denied,
    Unreachable,
}

impl Gatekeeper {
    /// The address that the sandbox is told for a host.
    pub fn look_up(&self, host: &Host, wants_address: bool) -> Option<Ipv4Addr> {
        match host {
            Host::Loopback => Some(Ipv4Addr::LOCALHOST),
            Host::Name(name) if self.allows(host, None) || self.may_ask_about(host, None) => {
                Some(lock(&self.made_up).address_of(name))
            }
            _ => {
                // Reverse and service look-ups are a resolver's own business, and not worth a warning.
                wants_address.then(|| self.deny_by_rule(host, None));
                None
            }
        }
    }

    fn allows(&self, host: &Host, port: Option<u16>) -> bool {
        self.decide(host, port).is_some() && lock(&self.narrowing).admits(host)
    }

    /// The host that the sandbox means by an address.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        let made_up = lock(&self.made_up);
        made_up.name_at(address).map_or_else(|| IpAddr::V4(address).into(), |name| Host::Name(name.clone()))
    }

    /// Serves one connection to its end. `sent` is dropped once the sandbox's last byte has gone out.
    pub async fn serve(
        self: &Arc<Self>,
        inner: End,
        opening: Opening,
        connection: &Connection,
        sent: impl Sized,
    ) {
        let Opening { destination, dialect, unread } = opening;
        connection.enter(Phase::Delivering);
        let opened = tokio::select! {
            opened = self.open(&destination) => opened,
            () = connection.abandoned() => return,
        };
        let (outer, form) = match opened {
            Ok(opened) => opened,
            Err(refusal) => {
                drop(sent);
                return match dialect.refusal(matches!(refusal, Refusal::Denied)) {
                    Some(reply) if inner.sink.write(reply).await.is_ok() => inner.close().await,
                    _ => inner.reset(),
                };
            }
        };
        // If the client has gone, the relay finds that out.
        let _ = inner.sink.write(dialect.granted()).await;
        #[cfg(feature = "secrets")]
        if let Some(opener) = &self.opener
            && opener.takes(self, &destination, &outer).await
        {
            let opening = Opening { destination, dialect, unread };
            // Boxed, so that other connections do not carry its size.
            return Box::pin(opener.serve(self, inner, opening, (outer, form), connection, sent)).await;
        }
        let form = if dialect == Dialect::Forward && form == Form::AsSent { Form::Origin } else { form };
        // A host that is opened must not be reached by way of another's address.
        let allows = |site: &Host, port| self.allows(site, port) && !self.network.opens(site, port);
        let inspector = Inspector::new(&allows, &destination, form);
        relay::outbound([inner, outer.into()], connection, unread, inspector, sent, |violation| {
            self.cut(&destination, &violation)
        })
        .await;
    }

    pub async fn open(&self, destination: &Destination) -> Result<(tokio::net::TcpStream, Form), Refusal> {
        let (host, port) = (&destination.host, Some(destination.port));
        self.ask_about(destination).await;
        let Some(reach) = self.decide(host, port).filter(|_| self.allows(host, port)) else {
            self.deny_by_rule(host, port);
            return Err(Refusal::Denied);
        };
        #[cfg(feature = "secrets")]
        if let Some(opener) = &self.opener
            && let Some(ruled) = opener.bypassed_by(self, host).await
        {
            self.deny(
                host,
                port,
                &format!("it leads to {ruled}, which --allow-request binds; use that name"),
                None,
            );
            return Err(Refusal::Denied);
        }
        // The host's own services trust what comes from the host, so its address counts as a private one.
        let in_reach = |address| reach.admits(address) && (reach > Reach::Public || !is_own_address(address));
        let admits = |address| in_reach(address) && lock(&self.narrowing).admits_at(host, address);
        #[cfg(feature = "serve")]
        let egress = self.egress_for(host);
        #[cfg(not(feature = "serve"))]
        let egress = None::<()>;
        let route = match egress {
            Some(_) => Ok(self
                .dialer
                .forbidden_address(host, admits)
                .await
                .map_or(Route::Direct(Vec::new()), Route::Forbidden)),
            None => self.dialer.route(destination, admits).await,
        };
        if let Ok(Route::Forbidden(address)) = route {
            if in_reach(address) {
                self.deny(host, port, &format!("it resolves to {address}, and {NARROWED}"), None);
                return Err(Refusal::Denied);
            }
            let meant = if Reach::PublicOrPrivate.admits(address) { host.clone() } else { address.into() };
            let kind = if reach.admits(address) { "this host's own address" } else { "not public" };
            let reason = format!("it resolves to {address}, which is {kind}");
            self.deny(host, port, &reason, Rule::allowing(&meant, port));
            return Err(Refusal::Denied);
        }
        let fields = || json!({"host": host.to_string(), "port": port, "decision": "allowed"});
        if let Err(error) = self.audit.record("connection", fields) {
            self.notices.add(WarningKind::Audit, &error.to_string());
            return Err(Refusal::Denied);
        }
        self.audit.diagnostics.network(format_args!("allowed {destination}"));
        self.notices.journal().add_about(host, port, Kind::Connection, destination.to_string(), None);
        let connect = async {
            #[cfg(feature = "serve")]
            if let Some(proxy) = &egress {
                return Box::pin(proxy.open(self, destination)).await;
            }
            route?.connect(destination).await
        };
        connect.await.map_err(|error| {
            self.notices.add(
                WarningKind::Network,
                &format!("{destination} is allowed, but the host cannot reach it: {}", describe(&error)),
            );
            Refusal::Unreachable
        })
    }

    pub fn cut(&self, destination: &Destination, violation: &Violation) {
        let port = Some(destination.port);
        match violation {
            Violation::Site(site) => {
                let remedy = Rule::allowing(site, port)
                    .filter(|_| self.decide(site, port).is_none() && !self.is_ruled(site, port));
                self.deny(site, port, &format!("a connection to {destination} asked for it"), remedy);
            }
            Violation::Unclear(what) => {
                self.deny(&destination.host, port, &format!("the connection carried {what}"), None)
            }
        }
    }

    /// Whether request rules bind it, so that allowing it would let nothing more through.
    pub fn is_ruled(&self, host: &Host, port: Option<u16>) -> bool {
        self.network.request_rules(host, port).next().is_some()
    }

    fn deny_by_rule(&self, host: &Host, port: Option<u16>) {
        match self.decide(host, port) {
            Some(_) => self.deny(host, port, NARROWED, None),
            None if self.live.rules.borrow().denies(host, port) => {
                self.deny(host, port, "the operator has denied it", None)
            }
            None if self.is_ruled(host, port) => self.deny(host, port, RULED, None),
            None => self.deny(host, port, "it is not allowed", Rule::allowing(host, port)),
        }
    }

    pub fn deny(&self, host: &Host, port: Option<u16>, reason: &str, remedy: Option<Rule>) {
        // It is denied whether or not that can be recorded.
        let _ = self.audit.record(
            "connection",
            || json!({"host": host.to_string(), "port": port, "decision": "denied", "reason": reason}),
        );
        let place = port.map_or_else(|| host.to_string(), |port| format!("{host}:{port}"));
        self.audit.diagnostics.network(format_args!("denied {place}: {reason}"));
        let denial = format!("network access to {place} was denied: {reason}");
        self.notices.journal().add_about(host, port, Kind::Denial, denial.clone(), remedy.as_ref());
        let ports = if port.is_none() { " on ports 80 and 443 (HOST:PORT for another)" } else { "" };
        let remedy = remedy.map_or(String::new(), |rule| {
            format!("; start Tideyard with --allow-host {rule} to allow it{ports}")
        });
        self.notices.add_unjournaled(WarningKind::Network, &(denial + &remedy));
    }
}
