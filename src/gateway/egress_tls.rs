//! TLS on the way to a caller's SOCKS5 proxy.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::connections::MAX_CONNECTIONS;
use super::gatekeeper::Gatekeeper;
use super::opened::authority::cryptography;
use super::stream::{Sink, Source};
use crate::error::{Error, ErrorCode, Result};

const MAX_CA_BYTES: usize = 8192;
const RECORD_BYTES: usize = 16 << 10;
/// How often a silent connection is asked whether the gateway still holds its other end.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) struct EgressTls {
    name: ServerName<'static>,
    /// With the caller's own roots. Without it, the host's count.
    config: Option<Arc<ClientConfig>>,
    /// A tunnel may outlast its client for a while, so tunnels have a limit of their own.
    slots: Arc<Semaphore>,
}

fn trusting(pem: &str) -> Result<Arc<ClientConfig>> {
    let invalid = || {
        Error::invalid(
            "the egress proxy's `caCert` cannot be read; give certificates as PEM, in at most 8192 bytes",
        )
    };
    if pem.len() > MAX_CA_BYTES {
        return Err(invalid());
    }
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()) {
        roots.add(certificate.map_err(|_| invalid())?).map_err(|_| invalid())?;
    }
    if roots.is_empty() {
        return Err(invalid());
    }
    let builder = ClientConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .map_err(|error| ErrorCode::Internal.because(error))?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
}

impl EgressTls {
    /// `name` is what the proxy's certificate must be for, and `roots` take the place of the host's.
    pub fn new(name: &str, roots: Option<&str>) -> Result<Self> {
        let invalid =
            |_| Error::invalid(format!("{name:.300?} is no name for a certificate; correct `serverName`"));
        Ok(Self {
            name: ServerName::try_from(name.trim_matches(['[', ']']).to_owned()).map_err(invalid)?,
            config: roots.map(trusting).transpose()?,
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    pub(super) async fn secure(
        &self,
        socket: TcpStream,
        keeper: &Gatekeeper,
    ) -> io::Result<TlsStream<TcpStream>> {
        let config = match (&self.config, &keeper.opener) {
            (Some(config), _) => config.clone(),
            (None, Some(opener)) => {
                opener.host_trust().await.map_err(|it| io::Error::other(it.to_string()))?
            }
            (None, None) => return Err(io::Error::other("the gateway has no roots to check it against")),
        };
        let secured = TlsConnector::from(config).connect(self.name.clone(), socket).await;
        secured.map_err(|error| io::Error::other(format!("TLS failed: {error}")))
    }

    /// The rest of the gateway splices, half-closes and resets sockets, so it gets one end of a pair, and a task
    /// joins the other end to the tunnel.
    pub(super) async fn as_socket(&self, tunnel: TlsStream<TcpStream>) -> io::Result<TcpStream> {
        let slot = self.slots.clone().acquire_owned().await.map_err(io::Error::other)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let near = TcpStream::connect(listener.local_addr()?).await?;
        let far = loop {
            // Any program of the host's may have connected first.
            let (socket, peer) = listener.accept().await?;
            if peer == near.local_addr()? {
                break socket;
            }
        };
        far.set_nodelay(true)?;
        // A closed end looks like a half-closed one, until it answers a probe with a reset.
        sockopt::set_socket_keepalive(&far, true)?;
        sockopt::set_tcp_keepidle(&far, PROBE_INTERVAL)?;
        tokio::spawn(async move {
            let _slot = slot;
            join(Arc::new(far), tunnel).await;
        });
        Ok(near)
    }
}

/// Carries bytes both ways until both are done. A failure of either side resets the other.
async fn join(socket: Arc<TcpStream>, tunnel: TlsStream<TcpStream>) {
    let (mut source, sink) = (Source::Socket(socket.clone()), Sink::Socket(socket.clone()));
    let (mut reader, mut writer) = tokio::io::split(tunnel);
    let outward = async {
        loop {
            let bytes = source.read().await?;
            // A proxy that stops reading may still have an answer on its way.
            if bytes.is_empty() || writer.write_all(&bytes).await.is_err() || writer.flush().await.is_err() {
                let _ = writer.shutdown().await;
                return io::Result::Ok(());
            }
        }
    };
    let inward = async {
        let mut bytes = vec![0; RECORD_BYTES];
        loop {
            match reader.read(&mut bytes).await {
                Ok(count @ 1..) => sink.write(&bytes[..count]).await?,
                // Many servers close without TLS's own farewell.
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                _ => break,
            }
        }
        sink.finish();
        io::Result::Ok(())
    };
    let is_complete = tokio::select! {
        outcome = async { tokio::try_join!(outward, inward) } => outcome.is_ok(),
        _ = socket.ready(Interest::ERROR) => false,
    };
    if !is_complete {
        let tunnel = reader.unsplit(writer);
        for end in [&*socket, tunnel.get_ref().0] {
            let _ = sockopt::set_socket_linger(end, Some(Duration::ZERO));
        }
    }
}
