//! Changes a running sandbox's rules.
//!
//! A sandbox that starts with no host allowed has no listener for connections, since that would slow every
//! launch. It gets one with its first host.
//!
//! A denial resets the open connections, but where the guest carries them, the program sees only a close.
//!
//! On the native back end, a short-lived child joins the sandbox's network namespace to make a late listener.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;

use super::connections::Connection;
use super::gatekeeper::Gatekeeper;
use super::proxy::Opening;
use super::questions::Questions;
use super::stream::{End, Sink};
use super::{Gateway, PROXY_PORT, Upstream};
use crate::audit::WarningKind;
use crate::backend::Instance;
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{Request, ToHost};
use crate::policy::NetworkMode;
use crate::policy::network::{Host, LiveRules, Network, Reach, Rule, Verdict};
use crate::sync::lock;

const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Live {
    pub rules: watch::Sender<LiveRules>,
    pub questions: Questions,
    /// Set by the first host that is allowed after the start.
    pub mode: OnceLock<NetworkMode>,
    /// Held while a way is being made for a host.
    preparing: tokio::sync::Mutex<()>,
}

impl Live {
    pub fn new(network: &Network) -> Self {
        let (questions, mode, preparing) = Default::default();
        Self { rules: watch::Sender::new(LiveRules::new(network.clone())), questions, mode, preparing }
    }
}

impl Gatekeeper {
    pub fn decide(&self, host: &Host, port: Option<u16>) -> Option<Reach> {
        self.live.rules.borrow().decide(host, port)
    }

    /// [`Self::serve`], until the operator denies the destination, or the egress proxy on the way there.
    pub async fn serve_until_denied(
        self: &Arc<Self>,
        inner: End,
        opening: Opening,
        connection: &Connection,
        sent: impl Sized,
    ) {
        let (destination, mut rules) = (opening.destination.clone(), self.live.rules.subscribe());
        let socket = if let Sink::Socket(socket) = &inner.sink { Some(Arc::downgrade(socket)) } else { None };
        #[cfg(feature = "serve")]
        let proxy = self.egress_for(&destination.host).map(|it| it.address.clone());
        let denied = async {
            while rules.changed().await.is_ok() {
                if rules.borrow().denies(&destination.host, Some(destination.port)) {
                    break;
                }
                #[cfg(feature = "serve")]
                if proxy.as_ref().is_some_and(|it| rules.borrow().denies(&it.host, Some(it.port))) {
                    break;
                }
            }
            // A plain close would pass for the end of a complete answer.
            if let Some(socket) = socket.and_then(|it| it.upgrade()) {
                let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            }
        };
        tokio::select! {
            biased;
            () = self.serve(inner, opening, connection, sent) => {}
            // A busy connection uses up the task's budget, which must not put the denial off.
            () = tokio::task::coop::unconstrained(denied) => {}
        }
    }
}

impl Gateway {
    /// The hosts that are allowed now.
    pub fn allowed(&self) -> Vec<Rule> {
        self.keeper.live.rules.borrow().allowed().cloned().collect()
    }

    /// First makes the way by which connections to this host reach the gateway.
    pub async fn allow(&self, rule: Rule, instance: &dyn Instance) -> Result<()> {
        let live = &self.keeper.live;
        let _turn = live.preparing.lock().await;
        self.check_request_rules(&rule)?;
        let added = Network { rules: vec![rule.clone()], ..Network::default() };
        let mode = if self.has_proxy { NetworkMode::Proxy } else { NetworkMode::Transparent };
        Self::check_rules(Some(mode), &added)?;
        let (mut ports, known) = (added.loopback_ports(), live.rules.borrow().loopback_ports());
        ports.retain(|address| !known.contains(address));
        let is_taken =
            |port: u16| lock(&self.published).contains_key(&port) || (self.has_proxy && port == PROXY_PORT);
        if let Some(port) = ports.iter().map(|it| it.port()).find(|port| is_taken(*port)) {
            return Err(Error::invalid(format!(
                "the sandbox's port {port} is published, or is the gateway's"
            ))
            .advise("move the host's server to another port"));
        }
        let is_first = self.mode().is_none();
        if is_first {
            self.keeper.dialer.replace_upstream(Upstream::from_environment(&added)?);
        }
        if self.has_proxy {
            for address in ports {
                self.listen_in_guest(address.port()).await?;
            }
        } else if (is_first || !ports.is_empty())
            && let Some(listener) = instance.redirect(&ports, is_first)?
        {
            self.accept_redirected(listener)
                .map_err(|error| Error::io("start the network gateway", error))?;
        }
        live.mode.get_or_init(|| mode);
        self.change(Verdict::Allow, rule);
        Ok(())
    }

    /// Allowing a host with request rules can undo a denial, or admit its private address, and nothing else.
    fn check_request_rules(&self, rule: &Rule) -> Result<()> {
        let binding = Vec::from_iter(self.keeper.network.requests.iter().filter(|it| it.binds_all_of(rule)));
        if binding.is_empty() {
            return Ok(());
        }
        let rules = Vec::from_iter(binding.iter().map(|it| format!("'{it}'"))).join(", ");
        let message = format!("the request rules still bind {rule}: --allow-request allows only {rules}");
        if self.allowed().contains(rule) || !binding.iter().any(|it| it.shares_port_with(rule)) {
            return Err(Error::invalid(message).advise("start Tideyard with other rules, or without them"));
        }
        self.keeper.notices.add(WarningKind::Network, &message);
        Ok(())
    }

    /// Cuts the open connections too.
    pub async fn deny(&self, rule: Rule) {
        self.change(Verdict::Deny, rule);
        self.catch_up().await;
    }

    fn change(&self, verdict: Verdict, rule: Rule) {
        let live = &self.keeper.live;
        live.rules.send_modify(|rules| rules.change(verdict, rule));
        let rules = live.rules.borrow();
        live.questions.close(|host, port| rules.decide(host, port).is_some() || rules.denies(host, port));
    }

    async fn listen_in_guest(&self, port: u16) -> Result<()> {
        // The guest listens at the first `Accept`, and reports a failure before it answers a later request.
        let (mut first, mut ping) =
            (self.link.open(Request::Accept { port })?, self.link.open(Request::Ping)?);
        let answer = tokio::time::timeout(GUEST_TIMEOUT, ping.next()).await;
        answer.map_err(|_| ErrorCode::Io.because("the sandbox did not answer"))??;
        if let Ok(Ok(ToHost::Finished { .. })) = tokio::time::timeout(Duration::ZERO, first.next()).await {
            return Err(ErrorCode::AlreadyExists
                .because(format!("the sandbox's own port {port} is in use"))
                .advise("stop what listens there, or move the host's server to another port"));
        }
        self.accept_on(vec![port]);
        Ok(())
    }
}
