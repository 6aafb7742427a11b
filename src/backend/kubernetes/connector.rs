//! Connections to the API server, directly or through the kubeconfig's proxy.
//!
//! The crate's own connector leaves Nagle's algorithm on, which holds up a command's frames by 40 ms. It also has a
//! type for each kind of proxy, and so compiles the HTTP client three times.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use kube::Config;
use kube::client::ConfigExt;
use percent_encoding::percent_decode_str;
use tower::util::{BoxCloneSyncService, MapErr, MapResponse};
use tower::{BoxError, Service};

pub(super) trait Socket: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Socket for T {}

impl Connection for Box<dyn Socket> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

pub(super) type Connector = BoxCloneSyncService<Uri, Box<dyn Socket>, BoxError>;

/// TLS to the API server is left to the caller.
pub(super) fn connector(config: &Config) -> Result<Connector, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let direct = boxed(tcp);
    let Some(proxy) = &config.proxy_url else { return Ok(direct) };
    let to_proxy = match proxy.scheme_str() {
        Some("http") => direct,
        Some("https") => boxed(config.rustls_https_connector_with_connector(direct)?),
        // The URL is not quoted, since it may hold a password.
        _ => return Err(kube::Error::Service("the proxy's URL must start with http:// or https://".into())),
    };
    let login = proxy.authority().and_then(|it| it.as_str().rsplit_once('@')).and_then(|(login, _)| {
        let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(login)));
        HeaderValue::try_from(format!("Basic {encoded}")).ok()
    });
    Ok(boxed(login.into_iter().fold(Tunnel::new(proxy.clone(), to_proxy), Tunnel::with_auth)))
}

fn boxed<S>(service: S) -> Connector
where
    S: Service<Uri> + Clone + Send + Sync + 'static,
    S::Response: Socket + 'static,
    S::Error: Into<BoxError> + 'static,
    S::Future: Send + 'static,
{
    let service = MapResponse::new(service, |socket: S::Response| -> Box<dyn Socket> { Box::new(socket) });
    BoxCloneSyncService::new(MapErr::new(service, |error: S::Error| -> BoxError { error.into() }))
}
