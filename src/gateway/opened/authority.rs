//! A CA that certifies names as they are asked for. The key of the one that certifies opened hosts to sandboxes
//! exists only in this process's memory.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};

use crate::error::{Error, ErrorCode, Result};
use crate::sync::lock;

const CA_DAYS: i32 = 3650;
const LEAF_DAYS: i32 = 30;
const LEAF_REUSE: Duration = Duration::from_secs(24 * 60 * 60);
/// Under a wildcard, a sandbox decides how many names there are.
const MAX_LEAVES: usize = 256;

type Leaves = HashMap<ServerName<'static>, (Instant, Arc<ServerConfig>)>;

pub(crate) struct Authority {
    pub pem: String,
    issuer: Issuer<'static, KeyPair>,
    /// What its servers offer by ALPN.
    protocols: &'static [&'static str],
    leaves: Mutex<Leaves>,
}

/// Our own, whatever a program that embeds us has installed.
#[allow(
    deprecated,
    reason = "the other provider takes minutes to build, and runs code at every start of ours"
)]
pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn failed(cause: impl std::fmt::Display) -> Error {
    ErrorCode::Internal.because(format!("the gateway cannot make a certificate: {cause}"))
}

impl Authority {
    pub fn shared() -> Result<&'static Self> {
        static SHARED: LazyLock<Result<Authority, rcgen::Error>> = LazyLock::new(Authority::for_sandboxes);
        SHARED.as_ref().map_err(failed)
    }

    fn for_sandboxes() -> Result<Self, rcgen::Error> {
        let (params, key) = (Self::params("Tideyard sandbox CA")?, KeyPair::generate()?);
        let pem = params.self_signed(&key)?.pem();
        Ok(Self::new(pem, Issuer::new(params, key), &["h2", "http/1.1", "http/1.0"]))
    }

    pub fn new(pem: String, issuer: Issuer<'static, KeyPair>, protocols: &'static [&'static str]) -> Self {
        Self { pem, issuer, protocols, leaves: Mutex::default() }
    }

    /// For a CA that can sign no other CA.
    pub fn params(common_name: &str) -> Result<CertificateParams, rcgen::Error> {
        let mut params = params(common_name, Vec::new(), CA_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params)
    }

    pub fn server_config(&self, name: &ServerName<'static>) -> Result<Arc<ServerConfig>> {
        let mut leaves = lock(&self.leaves);
        if let Some((_, config)) = leaves.get(name).filter(|(made, _)| made.elapsed() < LEAF_REUSE) {
            return Ok(config.clone());
        }
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        let config = Arc::new(self.certify(&name.to_str())?);
        leaves.insert(name.clone(), (Instant::now(), config.clone()));
        Ok(config)
    }

    fn certify(&self, name: &str) -> Result<ServerConfig> {
        let mut params = params("Tideyard gateway", vec![name.into()], LEAF_DAYS).map_err(failed)?;
        // Python checks strictly from 3.13 on, and wants both key identifiers.
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(failed)?;
        let chain = vec![params.signed_by(&key, &self.issuer).map_err(failed)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(failed)?;
        config.alpn_protocols = self.protocols.iter().map(|it| Vec::from(*it)).collect();
        // There is no round trip to save, and all sandboxes would share the store.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

fn params(common_name: &str, hosts: Vec<String>, days: i32) -> Result<CertificateParams, rcgen::Error> {
    let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
    let in_days = |days: i32| {
        let date = today.saturating_add(jiff::SignedDuration::from_hours(24 * i64::from(days)));
        rcgen::date_time_ymd(date.year().into(), date.month().unsigned_abs(), date.day().unsigned_abs())
    };
    let mut params = CertificateParams::new(hosts)?;
    // The clock of a sandbox on another machine may be behind.
    (params.not_before, params.not_after) = (in_days(-1), in_days(days));
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}
