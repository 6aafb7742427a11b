//! HTTPS on the same port as HTTP, with the operator's certificate or with one from the user's local CA.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use rcgen::{
    CertificateParams, CidrSubnet, ExtendedKeyUsagePurpose, GeneralSubtree, Issuer, KeyPair, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, split};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::connection::{self, HEADER_TIMEOUT};
use crate::error::{Error, ErrorCode, Result};
use crate::gateway::opened::authority::{Authority, cryptography};
use crate::host::store::replace_private;
use crate::policy::read_text;
use crate::workers::Lane;

/// The first byte that a TLS client sends. No HTTP method starts with it.
const HANDSHAKE: u8 = 0x16;
const PROTOCOL: &str = "http/1.1";
const LOCALHOST: &str = "localhost";
const PIECE_BYTES: usize = 32 << 10;

pub(crate) enum Tls {
    Given(Arc<ServerConfig>),
    /// No client takes a certificate for `*.localhost`, so each name gets its own.
    Local(Box<Authority>),
}

/// The CA can vouch for servers on the loopback alone, so trusting it exposes no other site, even if its key leaks.
fn local_ca_params() -> Result<CertificateParams, rcgen::Error> {
    let mut params = Authority::params("Tideyard local CA")?;
    let permitted_subtrees = vec![
        GeneralSubtree::DnsName(LOCALHOST.into()),
        GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(Ipv4Addr::new(127, 0, 0, 0).into(), 8)),
        GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(Ipv6Addr::LOCALHOST.into(), 128)),
    ];
    params.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}

impl Tls {
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self> {
        let invalid =
            |flag, path: &Path, cause: &str| Error::invalid(format!("{flag} {}: {cause}", path.display()));
        let chain = CertificateDer::pem_slice_iter(read_text("--tls-cert", certificate)?.as_bytes())
            .collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|it| !it.is_empty());
        let chain = chain.ok_or_else(|| invalid("--tls-cert", certificate, "it holds no PEM certificate"))?;
        let private = PrivateKeyDer::from_pem_slice(read_text("--tls-key", key)?.as_bytes());
        let private =
            private.map_err(|_| invalid("--tls-key", key, "it holds no PEM key without a password"))?;
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private))
            .map_err(|error| {
                invalid("--tls-key", key, &format!("it cannot be used with that certificate ({error})"))
            })?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self::Given(config.into()))
    }

    /// Makes the CA if `directory` has none. The caller must hold that locked.
    pub fn from_local_ca(directory: &Path) -> Result<Self> {
        let (certificate, key) = (directory.join("ca.pem"), directory.join("ca.key"));
        let params = local_ca_params().map_err(Error::internal)?;
        if !certificate.exists() {
            let new = KeyPair::generate().map_err(Error::internal)?;
            replace_private(&key, new.serialize_pem().as_bytes())?;
            replace_private(
                &certificate,
                params.self_signed(&new).map_err(Error::internal)?.pem().as_bytes(),
            )?;
        }
        let pem = fs::read_to_string(&certificate)
            .ok()
            .filter(|it| CertificateDer::from_pem_slice(it.as_bytes()).is_ok());
        let key = fs::read_to_string(&key).ok().and_then(|it| KeyPair::from_pem(&it).ok());
        let (pem, key) = pem.zip(key).ok_or_else(|| {
            let remedy = format!("delete {}, and a new one is made", certificate.display());
            ErrorCode::Io.because("the local CA cannot be read").advise(remedy)
        })?;
        Ok(Self::Local(Authority::new(pem, Issuer::new(params, key), &[PROTOCOL]).into()))
    }

    /// The certificate of the local CA, as PEM.
    pub fn local_ca(&self) -> Option<&str> {
        if let Self::Local(authority) = self { Some(&authority.pem) } else { None }
    }

    /// Serves one connection, with TLS if its client begins a handshake.
    pub(super) async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        routes: Router,
        shutdown: CancellationToken,
    ) {
        let mut first = [0];
        let peeked = shutdown.run_until_cancelled(timeout(HEADER_TIMEOUT, socket.peek(&mut first))).await;
        if !matches!(peeked, Some(Ok(Ok(1)))) {
            return;
        }
        if first == [HANDSHAKE] {
            let Ok(socket) = socket.into_std() else { return };
            let (hand_over, handed) = oneshot::channel();
            // The cryptography is a worker's. The requests are answered here.
            let secured = Lane::default().run(async move {
                let Ok(socket) = TcpStream::from_std(socket) else { return };
                let Ok(Ok(stream)) = timeout(HEADER_TIMEOUT, self.accept(socket)).await else { return };
                let (ours, theirs) = tokio::io::duplex(2 * PIECE_BYTES);
                if hand_over.send(theirs).is_ok() {
                    carry(stream, ours).await;
                }
            });
            let answered = async {
                if let Ok(plain) = handed.await {
                    connection::serve(plain, routes, shutdown).await;
                }
            };
            tokio::join!(secured, answered);
        // An operator who gives a certificate does not want keys to cross the network in the clear.
        } else if self.local_ca().is_some()
            || socket.peer_addr().is_ok_and(|it| it.ip().to_canonical().is_loopback())
        {
            connection::serve(socket, routes, shutdown).await;
        }
    }

    async fn accept(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let address = socket.local_addr()?.ip().to_canonical();
        let handshake = LazyConfigAcceptor::new(Default::default(), socket).await?;
        let config = match self {
            Self::Given(config) => config.clone(),
            Self::Local(authority) => {
                let name = match handshake.client_hello().server_name() {
                    Some(name) if name.rsplit('.').next() == Some(LOCALHOST) => name.to_owned(),
                    None if address.is_loopback() => address.to_string(),
                    // The client then reports which name the certificate is for.
                    _ => LOCALHOST.into(),
                };
                authority
                    .server_config(&ServerName::try_from(name).map_err(io::Error::other)?)
                    .map_err(io::Error::other)?
            }
        };
        handshake.into_stream(config).await
    }
}

/// Ends once the server has closed `plain` and all that it wrote has gone out, or the client takes no more.
async fn carry(secure: TlsStream<TcpStream>, plain: DuplexStream) {
    let ((from_client, to_client), (from_server, to_server)) = (split(secure), split(plain));
    let requests = async {
        pump(from_client, to_server).await;
        std::future::pending::<()>().await;
    };
    tokio::select! { () = requests => {}, () = pump(from_server, to_client) => {} }
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    while matches!(from.read_buf(&mut piece).await, Ok(1..))
        && to.write_all(&piece).await.is_ok()
        && to.flush().await.is_ok()
    {
        piece.clear();
    }
    let _ = to.shutdown().await;
}
