//! HTTP to a registry, and to the token service and the storage that it names.
//!
//! A redirect to another scheme, host or port gets no credentials. Plain HTTP goes only to the loopback, and only for
//! a registry that is there itself. Such a registry is never proxied.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, LOCATION};
use reqwest::{Certificate, Client, NoProxy, Proxy, Response, Url, redirect};

use crate::error::{Error, ErrorCode, Result, root_cause};
use crate::host::engine_settings::config_directory;
use crate::host::reply::body_within;
use crate::host::{children, enable_tls, read_bounded};
use crate::policy::paths::Untrusted;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 10;
const MAX_CA_FILE_BYTES: u64 = 8 << 20;
const ONLY_TLS: &str = "only a registry on the loopback may lack TLS";

/// Why a request has failed.
pub(super) enum Failure {
    /// The same request may succeed later.
    Passing(Error),
    /// It has run out of time.
    Late(Error),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Failure {
    pub fn into_error(self) -> Error {
        let (Self::Passing(error) | Self::Late(error) | Self::Final(error)) = self;
        error
    }
}

pub(super) struct Transport {
    client: Client,
    /// The registry's `HOST[:PORT]`.
    pub host: String,
}

impl Transport {
    /// The CAs are the system's or `SSL_CERT_FILE`'s, and those in `certs.d`.
    pub fn new(host: &str, untrusted: &Untrusted) -> Result<Self> {
        let client = || {
            let files = ca_files(host, untrusted);
            let extra = files.iter().map(|pem| Certificate::from_pem(pem));
            let extra = extra.collect::<reqwest::Result<Vec<_>>>()?;
            client_builder(host)?.connect_timeout(CONNECT_TIMEOUT).tls_certs_merge(extra).build()
        };
        let client = client().map_err(|error| unreachable(host, error))?;
        Ok(Self { client, host: host.into() })
    }

    /// Follows redirects. The body is still to be read.
    pub async fn get(&self, mut url: Url, mut headers: HeaderMap) -> Result<Response, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let stays_here = is_loopback(&self.host) && url.host_str().is_some_and(is_loopback);
            if !(url.scheme() == "https" || (url.scheme() == "http" && stays_here)) {
                let cause = format!("it leads to {:.200}", url.origin().ascii_serialization());
                return Err(self.unavailable(&cause).advise(ONLY_TLS).into());
            }
            let request = self.client.get(url.clone()).headers(headers.clone());
            let response = request.send().await.map_err(|error| self.broken(error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(next) = location.and_then(|it| url.join(it.to_str().ok()?).ok()) else {
                return Ok(response);
            };
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        let cause = format!("it redirects more than the limit of {MAX_REDIRECTS} times");
        Err(self.unavailable(&cause).advise("check the name").into())
    }

    /// The whole body. `what` completes "its ...".
    pub async fn read(&self, response: Response, what: &str, limit: usize) -> Result<Vec<u8>, Failure> {
        let body = body_within(response, limit).await.map_err(|error| self.broken(error))?;
        body.ok_or_else(|| {
            let limit =
                if limit < 1 << 20 { format!("{} KiB", limit >> 10) } else { format!("{} MiB", limit >> 20) };
            let cause = format!("{}: its {what} is larger than the limit of {limit}", self.host);
            ErrorCode::TooLarge.because(cause).advise("check the name, or use another registry").into()
        })
    }

    pub fn unavailable(&self, cause: &str) -> Error {
        ErrorCode::BackendUnavailable.because(format!("{}: {cause:.300}", self.host))
    }

    fn broken(&self, error: reqwest::Error) -> Failure {
        Failure::Passing(unreachable(&self.host, error))
    }
}

/// For a client that reaches `host` through the user's proxy, and follows no redirect.
pub(crate) fn client_builder(host: &str) -> reqwest::Result<reqwest::ClientBuilder> {
    enable_tls();
    let builder = Client::builder().user_agent(concat!("tideyard/", env!("CARGO_PKG_VERSION")));
    let builder = builder.redirect(redirect::Policy::none()).no_proxy();
    let first =
        |names: &[&str]| names.iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    let Some(proxy) = first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]) else {
        return Ok(builder);
    };
    // A proxy has another loopback, and would see the login.
    let direct = match is_loopback(host) {
        true => Some("localhost,127.0.0.0/8,::1".to_owned()),
        false => first(&["NO_PROXY", "no_proxy"]),
    };
    Ok(builder.proxy(Proxy::https(proxy)?.no_proxy(direct.as_deref().and_then(NoProxy::from_string))))
}

/// Those that Docker and Podman trust for this registry.
fn ca_files(host: &str, untrusted: &Untrusted) -> Vec<Vec<u8>> {
    let own = config_directory();
    let tops = [&*own, Path::new("/etc")]
        .into_iter()
        .flat_map(|top| ["containers", "docker"].map(|it| top.join(it)));
    tops.flat_map(|top| children(&top.join("certs.d").join(host)))
        .filter(|file| file.extension().is_some_and(|it| it == "crt") && untrusted.trusted(file).is_some())
        .filter_map(|file| read_bounded(&file, MAX_CA_FILE_BYTES))
        .collect()
}

pub(super) fn is_loopback(registry: &str) -> bool {
    let host =
        registry.rsplit_once(':').filter(|_| !registry.ends_with(']')).map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
}

pub(super) fn is_about_trust(error: &Error) -> bool {
    error.to_string().contains("certificate")
}

/// Leaves the client's error out as a source, since its URLs may be signed ones.
fn unreachable(host: &str, error: reqwest::Error) -> Error {
    let cause = root_cause(&error.without_url()).to_string();
    let error = ErrorCode::BackendUnavailable.because(format!("{host}: {cause:.300}"));
    match is_about_trust(&error) {
        true => error.advise(format!(
            "name its CA's file with SSL_CERT_FILE, or put that at ~/.config/containers/certs.d/{host}/ca.crt"
        )),
        false => error.advise(format!("check the name, and HTTPS_PROXY; {ONLY_TLS}")),
    }
}
