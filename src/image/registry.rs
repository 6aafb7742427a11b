//! Pulls from a registry.
//!
//! A pull has a runtime of its own, which the threads that unpack take turns to drive. So TLS and hashing never
//! hold up a server's thread.
//!
//! A redirect to another host or port gets no login, and none leads to plain HTTP, except to a host that `NO_PROXY`
//! names. The loopback is never proxied. A mirror that fails or lacks a layer gives way to the next, and the last to
//! the registry. Manifests, tokens and error messages are read whole before they are measured.

use std::io::{self, BufRead, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::Fuse;
use oci_client::client::{
    BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol, SizedStream,
};
use oci_client::errors::{DigestError, OciDistributionError as ClientError, OciErrorCode};
use oci_client::manifest as media;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, RegistryOperation};
use tokio::runtime::Runtime;

use super::budget::MAX_DOCUMENT_BYTES;
use super::fetch::{Blob, Fetch, unusable};
use super::manifest::{Document, parse};
use super::{Access, Image, mirrors};
use crate::error::{Error, ErrorCode, Result, root_cause};
use crate::host::engine_settings::{Login, config_directory, podman_login_files};
use crate::host::{children, enable_tls, read_bounded};
use crate::policy::image::reference::{Name, Version};
use crate::policy::paths::Untrusted;

const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];
/// A proxy that cannot answer. The client has no other way to keep a redirect, or the address of a token service,
/// from leading to plain HTTP.
const NOWHERE: &str = "http://127.0.0.1:0";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How often one blob's download may break off.
const MAX_RESUMES: u32 = 5;
/// How often a request is made again after a failure that may pass.
const MAX_RETRIES: u32 = 3;
/// With which Azure, the one registry that hands out identity tokens, takes one as a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

pub(super) fn pull(name: &Name, access: &Access, fetch: &Fetch) -> Result<Image> {
    let doing = format!("pulling the image {name}");
    let pull = || {
        fetch.progress.report(&doing);
        let image = from_first_that_has_it(name, access, fetch, &doing)?;
        fetch.images.set_name(&name.to_string(), &image, None).map(|()| image)
    };
    pull().map_err(|error: Error| error.within(format!("cannot pull the image {name}")))
}

/// A mirror that has the manifest may still lack a layer. Those that it has sent are kept.
fn from_first_that_has_it(name: &Name, access: &Access, fetch: &Fetch, doing: &str) -> Result<Image> {
    let from = |location: &Name| -> Result<Image> {
        // A caller's login is for the registry that it has named, and for no mirror.
        let given = access.login.clone().filter(|_| location.registry() == name.registry());
        let login = given.or_else(|| stored_login(location, &access.untrusted));
        let registry = Registry::connect(location, login, &access.untrusted)?;
        let top: Document = parse("manifest", &registry.manifest(&registry.reference)?)?;
        let manifest = |digest: &str| registry.manifest(&registry.reference.clone_with_digest(digest.into()));
        let found = top.resolve(manifest, |digest| registry.document(digest))?;
        fetch.store(doing, &found, |layer| registry.blob(&layer.blob))
    };
    let mut mirrors = mirrors::locations(name, &access.untrusted)?;
    let last = mirrors.pop().unwrap_or_else(|| name.clone());
    for mirror in &mirrors {
        match from(mirror) {
            // No other source would mend a full disk, or a pull that nobody waits for.
            Err(error) if error.code() != ErrorCode::Io => {
                crate::operator::warn(format!("the mirror {mirror}: {error}"))
            }
            outcome => return outcome,
        }
    }
    from(&last)
}

fn stored_login(name: &Name, untrusted: &Untrusted) -> Option<Login> {
    let mut files = podman_login_files();
    files.retain(|file| untrusted.trusted(file).is_some());
    Login::stored(&files, name.registry(), &name.repository(), &untrusted.trusted_search_path())
}

/// One repository of one registry.
struct Registry {
    client: Client,
    reference: oci_client::Reference,
    auth: RegistryAuth,
    runtime: Runtime,
}

impl Registry {
    fn connect(name: &Name, login: Option<Login>, untrusted: &Untrusted) -> Result<Self> {
        enable_tls();
        let (host, repository) = (name.registry(), name.repository());
        let reference = match name.version.clone() {
            Version::Tag(tag) => oci_client::Reference::with_tag(host.into(), repository, tag),
            Version::Digest(digest) => oci_client::Reference::with_digest(host.into(), repository, digest),
        };
        let auth = match login {
            Some(login) if login.is_identity_token() => RegistryAuth::Basic(TOKEN_USER.into(), login.secret),
            Some(Login { user, secret }) => RegistryAuth::Basic(user, secret),
            None => RegistryAuth::Anonymous,
        };
        let attempt = |protocol| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|error| Error::io("start a runtime", error))?;
            let client = Client::try_from(client_config(host, protocol, untrusted));
            let client = client.map_err(|error| failure(error, host, &auth))?;
            let this = Self { client, reference: reference.clone(), auth: auth.clone(), runtime };
            match this.run(this.client.auth(&reference, &auth, RegistryOperation::Pull))? {
                // The client would panic.
                Some(token) if token.contains(char::is_control) => {
                    Err(Error::invalid("its registry sent a bad token"))
                }
                _ => Ok(this),
            }
        };
        match attempt(ClientProtocol::Https) {
            Err(error)
                if is_loopback(host)
                    && error.code() == ErrorCode::BackendUnavailable
                    && !is_about_trust(&error) =>
            {
                attempt(ClientProtocol::Http)
            }
            other => other,
        }
    }

    fn run<T>(&self, request: impl Future<Output = Result<T, ClientError>>) -> Result<T> {
        self.runtime.block_on(request).map_err(|error| failure(error, self.reference.registry(), &self.auth))
    }

    fn retry<T, F: Future<Output = Result<T, ClientError>>>(&self, request: impl Fn() -> F) -> Result<T> {
        for attempt in 0..MAX_RETRIES {
            match self.runtime.block_on(request()) {
                Err(
                    ClientError::ServerError { code: 408 | 429 | 500.., .. } | ClientError::RequestError(_),
                ) => std::thread::sleep(Duration::from_millis(250 << attempt)),
                outcome => return outcome.map_err(|it| failure(it, self.reference.registry(), &self.auth)),
            }
        }
        self.run(request())
    }

    /// The client checks it, if it is asked for by digest.
    fn manifest(&self, reference: &oci_client::Reference) -> Result<Vec<u8>> {
        Ok(self.retry(|| self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES))?.0.into())
    }

    fn document(&self, digest: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.blob(digest)?.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|error| unusable(&error))
    }

    /// By its digest alone: the other URLs that a manifest may list would let an image aim the host's requests.
    fn blob(&self, digest: &str) -> Result<Blob<'_>> {
        let stream = self.retry(|| self.client.pull_blob_stream(&self.reference, digest))?.fuse();
        let chunk = Default::default();
        Ok(Box::new(Download {
            registry: self,
            digest: digest.into(),
            stream,
            chunk,
            received: 0,
            repeated: 0,
            resumes: 0,
        }))
    }
}

/// Goes on where it broke off.
struct Download<'a> {
    registry: &'a Registry,
    digest: String,
    /// Asked again after its end, it would check the digest of nothing.
    stream: Fuse<SizedStream>,
    chunk: io::Cursor<Vec<u8>>,
    received: u64,
    /// How much is still to be passed over, of a stream that has begun again.
    repeated: u64,
    resumes: u32,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() {
            match self.registry.runtime.block_on(self.stream.next()) {
                None => break,
                Some(Ok(bytes)) => {
                    let known = self.repeated.min(bytes.len() as u64);
                    (self.repeated, self.received) =
                        (self.repeated - known, self.received + bytes.len() as u64 - known);
                    self.chunk = io::Cursor::new(bytes[known as usize..].to_vec());
                }
                Some(Err(error)) if error.get_ref().is_some_and(|it| it.is::<DigestError>()) => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "its contents do not match its digest",
                    ));
                }
                Some(Err(error)) => self.resume(&error)?,
            }
        }
        self.chunk.read(buffer)
    }
}

impl Download<'_> {
    fn resume(&mut self, cause: &io::Error) -> io::Result<()> {
        let Registry { client, reference, .. } = self.registry;
        while self.resumes < MAX_RESUMES {
            std::thread::sleep(Duration::from_millis(100 << self.resumes));
            self.resumes += 1;
            let request =
                client.pull_blob_stream_partial(reference, self.digest.as_str(), self.received, None);
            (self.stream, self.repeated) = match self.registry.run(request) {
                Ok(BlobResponse::Partial(stream)) => (stream.fuse(), 0),
                Ok(BlobResponse::Full(stream)) => (stream.fuse(), self.received),
                Err(_) => continue,
            };
            return Ok(());
        }
        let cause = format!("the download broke off: {}; try again", root_cause(cause));
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause))
    }
}

/// The proxy for HTTPS, and the hosts that are reached without it.
pub(crate) fn proxy_settings(host: &str) -> (Option<String>, Option<String>) {
    let first =
        |names: &[&str]| names.iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.is_empty()));
    let proxy = first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]);
    // A proxy has another loopback, and would see the login.
    let direct = match is_loopback(host) {
        true => Some("localhost,127.0.0.0/8,::1".to_owned()),
        false => first(&["NO_PROXY", "no_proxy"]).filter(|_| proxy.is_some()),
    };
    (proxy, direct)
}

/// The client takes the CAs from the system or `SSL_CERT_FILE`.
fn client_config(host: &str, protocol: ClientProtocol, untrusted: &Untrusted) -> ClientConfig {
    let (proxy, direct) = proxy_settings(host);
    ClientConfig {
        protocol,
        extra_root_certificates: certificates(host, untrusted),
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        user_agent: concat!("tideyard/", env!("CARGO_PKG_VERSION")),
        https_proxy: proxy,
        http_proxy: Some(NOWHERE.into()),
        no_proxy: direct,
        ..ClientConfig::default()
    }
}

/// Those that Docker and Podman trust for this registry.
fn certificates(host: &str, untrusted: &Untrusted) -> Vec<Certificate> {
    let own = config_directory();
    let tops = [&*own, Path::new("/etc")]
        .into_iter()
        .flat_map(|top| ["containers", "docker"].map(|it| top.join(it)));
    tops.flat_map(|top| children(&top.join("certs.d").join(host)))
        .filter(|file| file.extension().is_some_and(|it| it == "crt") && untrusted.trusted(file).is_some())
        .filter_map(|file| read_bounded(&file, MAX_DOCUMENT_BYTES))
        .map(|data| Certificate { encoding: CertificateEncoding::Pem, data })
        .collect()
}

fn is_loopback(registry: &str) -> bool {
    let host =
        registry.rsplit_once(':').filter(|_| !registry.ends_with(']')).map_or(registry, |(host, _)| host);
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
}

fn is_about_trust(error: &Error) -> bool {
    error.to_string().contains("certificate")
}

/// Leaves the client's error out as a source, since its URLs may be signed ones.
fn failure(error: ClientError, host: &str, auth: &RegistryAuth) -> Error {
    let refused = || {
        let who = if *auth == RegistryAuth::Anonymous { "without a login" } else { "to this login" };
        ErrorCode::PermissionDenied
            .because(format!("{host} has no such image, or does not show it {who}"))
            .advise(format!(
                "check the name, and for a private image run `docker login {host}` or `podman login {host}`"
            ))
    };
    let missing = || {
        ErrorCode::NotFound.because(format!("{host} does not have it")).advise("check the name and the tag")
    };
    let unavailable = |cause: String| ErrorCode::BackendUnavailable.because(format!("{host}: {cause:.300}"));
    match error {
        ClientError::UnauthorizedError { .. } | ClientError::AuthenticationFailure(_) => refused(),
        ClientError::ServerError { code: 403, .. } => refused(),
        ClientError::ServerError { code: 404, .. } => missing(),
        ClientError::ServerError { code, .. } => {
            unavailable(format!("it answers with the status {code}")).advise("try again")
        }
        ClientError::RegistryError { envelope, .. } => match envelope.errors.first() {
            Some(first) => match first.code {
                OciErrorCode::Denied | OciErrorCode::Unauthorized => refused(),
                OciErrorCode::ManifestUnknown
                | OciErrorCode::NameUnknown
                | OciErrorCode::BlobUnknown
                | OciErrorCode::NotFound => missing(),
                _ => unavailable(first.message.clone()),
            },
            None => unavailable("it refuses, and gives no reason".into()),
        },
        ClientError::DigestError(_) => Error::invalid("its manifest does not match its digest"),
        ClientError::RequestError(error) => {
            let error = unavailable(root_cause(&error.without_url()).to_string());
            match is_about_trust(&error) {
                true => error.advise(format!(
                    "name its CA's file with SSL_CERT_FILE, or put that at ~/.config/containers/certs.d/{host}/ca.crt"
                )),
                false => error.advise("check the name, and HTTPS_PROXY; only a registry on the loopback may lack TLS"),
            }
        }
        other => unavailable(other.to_string()),
    }
}
