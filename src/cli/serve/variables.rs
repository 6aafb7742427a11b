//! The variables that point the E2B SDKs at this server, and have programs trust its local CA.

use std::ffi::OsString;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use super::port_names::{Preloads, host_resolves_them};
use crate::error::{Result, quoted};
use crate::gateway::opened::trust::for_host_programs;
use crate::host::store::replace_private;
use crate::policy::Policy;
use crate::server::e2b::state::StateDirectory;
use crate::server::http::tls::Tls;
use crate::server::http::{Listener, Options};

const KEY: &str = "E2B_API_KEY";

pub(super) struct Variables {
    pub all: Vec<(&'static str, OsString)>,
    /// Present where the host cannot resolve the names of the sandboxes' ports.
    pub preloads: Option<Preloads>,
    is_key_chosen: bool,
}

impl Variables {
    /// It writes the files that some of them name.
    pub fn new(
        options: &Options,
        listener: &Listener,
        tls: &Tls,
        state: &StateDirectory,
        policy: &Policy,
    ) -> Result<Self> {
        let address = match listener.address {
            any if any.ip().is_unspecified() => SocketAddr::from((Ipv4Addr::LOCALHOST, any.port())),
            address => address,
        };
        let chosen = options.given_token(listener.address)?.flatten();
        let key = chosen.clone().or(listener.made_token.clone()).unwrap_or_else(|| format!("e2b_{:040}", 0));
        let (url, domain) = (options.url(address), options.domain(address));
        let own = [
            ("E2B_API_URL", &url),
            ("E2B_SANDBOX_URL", &url),
            ("E2B_VOLUME_API_URL", &url),
            ("E2B_DOMAIN", &domain),
            (KEY, &key),
        ];
        let mut all = Vec::from(own.map(|(name, value)| (name, value.into())));
        let is_local = domain.split(':').next().is_some_and(|it| it.ends_with("localhost"));
        // Under another name, a proxy has the certificate.
        if let Some(ca) = tls.local_ca().filter(|_| is_local) {
            for (names, file, contents) in for_host_programs(ca, &policy.untrusted()) {
                let path = state.path().join(file);
                replace_private(&path, &contents)?;
                all.extend(names.iter().map(|name| (*name, path.clone().into())));
            }
        }
        let preloads = match is_local && !host_resolves_them() {
            true => Preloads::write(state.path().join("port-names"))?,
            false => None,
        };
        Ok(Self { all, preloads, is_key_chosen: chosen.is_some() })
    }

    /// As lines for a shell. A key that the operator chose is not shown.
    pub fn print(&self) {
        let line = |(name, value): &(&str, OsString)| match *name {
            KEY if self.is_key_chosen => format!("export {name}=\"$TIDEYARD_TOKEN\"\n"),
            _ => format!("export {name}={}\n", quoted(value)),
        };
        let lines = self.all.iter().map(line).chain(self.preloads.iter().map(Preloads::export_for_python));
        let _ = std::io::stderr().write_all(String::from_iter(lines).as_bytes());
    }
}
