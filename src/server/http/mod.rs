//! What the HTTP servers share: listening, who may connect, and shutting down.

mod connection;
mod guard;
#[cfg(feature = "serve")]
pub(crate) mod tls;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::policy::network::Host;
use guard::Guard;
pub(crate) use guard::Token;
#[cfg(any(feature = "serve", feature = "wrap"))]
pub(crate) use guard::text;
#[cfg(feature = "serve")]
pub(crate) use guard::{HEALTH_PATH, PortHost, bearer};

const TOKEN_VARIABLE: &str = "TIDEYARD_TOKEN";

#[derive(clap::Args)]
#[command(next_help_heading = "HTTP")]
pub(crate) struct Options {
    /// Serve HTTP at this address; a bare port is on the loopback, and port 0 picks one
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub listen: Option<SocketAddr>,

    /// Ask for no token, so that any local program can connect; on the loopback only
    #[arg(long, requires = "listen")]
    no_auth: bool,

    /// Admit web pages from this origin, such as http://localhost:6274 (repeatable)
    #[arg(long, value_name = "ORIGIN", requires = "listen", value_parser = Origin::parse)]
    cors: Vec<Origin>,

    /// The address at which clients reach this server through a proxy
    #[arg(long, value_name = "URL", requires = "listen", value_parser = BaseUrl::parse)]
    base_url: Option<BaseUrl>,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text
        .strip_prefix("localhost:")
        .unwrap_or(text)
        .parse()
        .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .or(Err("expected a port, or an address and a port, such as 127.0.0.1:8000"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Origin {
    scheme: String,
    host: Host,
    port: Option<u16>,
}

impl Origin {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const ADVICE: &str = "expected one origin, such as https://app.example.com, with no path or wildcard";
        let (scheme, authority) =
            text.split_once("://").filter(|(scheme, _)| !scheme.is_empty()).ok_or(ADVICE)?;
        let (host, port) =
            Host::parse_authority(authority.strip_suffix('/').unwrap_or(authority)).or(Err(ADVICE))?;
        let scheme = scheme.to_ascii_lowercase();
        let port = port.filter(|port| !matches!((scheme.as_str(), port), ("http", 80) | ("https", 443)));
        Ok(Self { scheme, host, port })
    }
}

#[derive(Clone)]
struct BaseUrl {
    origin: Origin,
    /// Without a final slash.
    whole: String,
    path: String,
}

impl BaseUrl {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const ADVICE: &str = "expected a URL such as https://tools.example.com/tideyard";
        let whole = text.trim_end_matches('/');
        let (origin, path) =
            whole.split_at(whole.match_indices('/').nth(2).map_or(whole.len(), |(at, _)| at));
        let origin = Origin::parse(origin)
            .ok()
            .filter(|it| it.scheme == "http" || it.scheme == "https")
            .ok_or(ADVICE)?;
        let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte));
        is_plain.then(|| Self { origin, whole: whole.into(), path: path.into() }).ok_or(ADVICE)
    }
}

impl Options {
    /// The token that the operator chose. `Some(None)` where none is asked for.
    pub fn given_token(&self, address: SocketAddr) -> Result<Option<Option<String>>> {
        if self.no_auth && self.base_url.as_ref().is_some_and(|base| base.origin.host != Host::Loopback) {
            return Err(Error::invalid(
                "--no-auth would let anyone who reaches --base-url run commands; drop one of them",
            ));
        }
        if self.no_auth && !address.ip().is_loopback() {
            return Err(Error::invalid(format!(
                "--no-auth would let anyone who reaches {address} run commands; listen on the loopback, or drop the flag"
            )));
        }
        let Some(token) = std::env::var_os(TOKEN_VARIABLE).filter(|_| !self.no_auth) else {
            return Ok(self.no_auth.then_some(None));
        };
        match token.into_string() {
            Ok(token) if !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Ok(Some(Some(token)))
            }
            _ => Err(Error::invalid(format!(
                "{TOKEN_VARIABLE} must be ASCII without spaces, and not empty; unset it to have one made"
            ))),
        }
    }

    /// Where clients find a server that listens at `address`.
    pub fn url(&self, address: SocketAddr) -> String {
        self.base_url.as_ref().map_or_else(|| format!("http://{address}"), |base| base.whole.clone())
    }

    /// The domain, with its port, whose subdomains name the sandboxes' ports.
    #[cfg(feature = "serve")]
    pub fn domain(&self, address: SocketAddr) -> String {
        let public = self.base_url.as_ref().and_then(|base| base.whole.split('/').nth(2));
        public.map_or_else(|| format!("localhost:{}", address.port()), str::to_owned)
    }

    #[cfg(feature = "serve")]
    pub fn public_url(&self) -> Option<String> {
        self.base_url.as_ref().map(|base| base.whole.trim_end_matches('/').into())
    }

    /// What a proxy puts before our paths.
    pub fn path_prefix(&self) -> &str {
        self.base_url.as_ref().map_or("", |base| &base.path)
    }
}

/// A socket that is bound, and not yet served.
pub(crate) struct Listener {
    socket: TcpListener,
    guard: Guard,
    #[cfg(feature = "serve")]
    pub tls: Option<Arc<tls::Tls>>,
    pub address: SocketAddr,
    /// Set if we made the token, so that the operator must be told it.
    pub made_token: Option<String>,
}

impl Listener {
    pub async fn bind(address: SocketAddr, options: &Options) -> Result<Self> {
        Self::bind_with(address, options, || random_hex(24)).await
    }

    /// For clients that want a token of a certain form.
    pub async fn bind_with(
        address: SocketAddr,
        options: &Options,
        make_token: fn() -> Result<String>,
    ) -> Result<Self> {
        let given = options.given_token(address)?;
        let made_token = given.is_none().then(make_token).transpose()?;
        let failed =
            |error| Error::io(format!("listen on {address}"), error).advise("--listen 0 picks a free port");
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        let guard = Guard {
            token: Token::new(given.flatten().or(made_token.clone()).as_deref()),
            has_port_hosts: false,
            on_loopback: address.ip().is_loopback(),
            public: options.base_url.as_ref().map(|base| base.origin.clone()),
            cors: options.cors.clone(),
        };
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            guard,
            #[cfg(feature = "serve")]
            tls: None,
            made_token,
        })
    }

    /// Leaves the token for the routes to check, and admits host names of the form `PORT-NAME.DOMAIN`.
    #[cfg(feature = "serve")]
    pub fn delegate(&mut self) -> Token {
        self.guard.has_port_hosts = true;
        std::mem::replace(&mut self.guard.token, Token::new(None))
    }

    /// Serves until `closed`, and then gives the open requests `grace_period` to be answered.
    pub async fn serve(
        self,
        routes: Router,
        closed: impl Future<Output = ()>,
        grace_period: Duration,
    ) -> Result<()> {
        // A server in a sandbox may have that path too.
        let health = axum::routing::get(async || "ok\n");
        let routes =
            if self.guard.has_port_hosts { routes } else { routes.route(guard::HEALTH_PATH, health) };
        let routes = routes.layer(axum::middleware::from_fn_with_state(Arc::new(self.guard), guard::check));
        let (mut socket, shutdown, connections) = (self.socket, CancellationToken::new(), TaskTracker::new());
        let accept = async {
            loop {
                // axum's way to accept waits out errors, such as a lack of descriptors.
                let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
                let _ = stream.set_nodelay(true);
                #[cfg(feature = "serve")]
                if let Some(tls) = &self.tls {
                    connections.spawn(tls.clone().serve(stream, routes.clone(), shutdown.clone()));
                    continue;
                }
                connections.spawn(connection::serve(stream, routes.clone(), shutdown.clone()));
            }
        };
        tokio::select! { () = closed => {}, () = accept => {} }
        drop(socket);
        shutdown.cancel();
        connections.close();
        let _ = tokio::time::timeout(grace_period, connections.wait()).await;
        Ok(())
    }
}
