//! The host's roots: the gateway checks servers against them, and a sandbox gets them with the gateway's CA.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::{ClientConfig, RootCertStore};
use sha1::{Digest, Sha1};
use tokio::sync::OnceCell;

use super::authority::{Authority, cryptography};
use crate::backend::Files;
use crate::error::{ErrorCode, Result};
use crate::plan::Variables;
use crate::policy::paths::{self, Untrusted};
use crate::sync::{lock, on_thread};

/// Every back end has it in memory, for one sandbox alone. A home may be shared by runs with different CAs.
const DIRECTORY: &str = "/dev/shm/.tideyard";
const BUNDLE: &str = "ca-bundle.pem";
const EXTRA: &str = "ca-extra.pem";
const JAVA_STORE: &str = "cacerts";
const MAX_BUNDLE_BYTES: u64 = 2 << 20;

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Each of these takes the place of a client's roots.
const BUNDLE_VARIABLES: [&str; 12] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];
/// This one adds to them.
const EXTRA_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";

/// The CA of this process's own server, as PEM. It can vouch for the loopback alone.
static LOCAL_CA: OnceLock<String> = OnceLock::new();

pub(super) struct Trust {
    found: Found,
    config: OnceCell<Arc<ClientConfig>>,
    files: OnceLock<Files>,
}

/// As PEM. It is read at the launch, so that a sandbox cannot change what its gateway trusts.
#[derive(PartialEq)]
struct Found {
    roots: Vec<u8>,
    directories: Vec<PathBuf>,
    /// What the user has single clients trust besides.
    for_clients: Vec<u8>,
    for_node: Vec<u8>,
}

pub(super) fn bundle_path() -> PathBuf {
    Path::new(DIRECTORY).join(BUNDLE)
}

/// Has the gateway, and the sandboxes that start from now on, trust the server that this process runs.
#[cfg(feature = "serve")]
pub(crate) fn add_local_ca(pem: &str) {
    LOCAL_CA.get_or_init(|| pem.into());
}

/// For a program on the host that is to trust `ca` besides all that it trusts now: variables, each with the name and
/// the contents of the file that it must name.
#[cfg(feature = "serve")]
pub(crate) fn for_host_programs(
    ca: &str,
    untrusted: &Untrusted,
) -> Vec<(&'static [&'static str], &'static str, Vec<u8>)> {
    let Found { roots, for_clients, for_node, .. } = Found::read(untrusted);
    // The variables may name these very files already.
    let with_ca = |pem: Vec<u8>| match memchr::memmem::find(&pem, ca.as_bytes()) {
        Some(_) => pem,
        None => [ca.as_bytes(), &pem].concat(),
    };
    let mut files: Vec<(&[_], _, _)> = vec![(&[EXTRA_VARIABLE], EXTRA, with_ca(for_node))];
    // A bundle without the host's roots would take away those that a client brings along.
    if !roots.is_empty() {
        let variables = &["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
        files.insert(0, (variables, BUNDLE, with_ca([roots, for_clients].concat())));
    }
    files
}

impl Trust {
    /// Sandboxes share it for as long as the host's files stay the same.
    pub fn of_host(untrusted: &Untrusted) -> Arc<Self> {
        static LAST: Mutex<Option<Arc<Trust>>> = Mutex::new(None);
        let mut found = Found::read(untrusted);
        if let Some(ca) = LOCAL_CA.get() {
            found.roots.extend_from_slice(ca.as_bytes());
            found.for_node.extend_from_slice(ca.as_bytes());
        }
        let mut last = lock(&LAST);
        last.take_if(|last| last.found != found);
        last.get_or_insert_with(|| Arc::new(Self { found, config: OnceCell::new(), files: OnceLock::new() }))
            .clone()
    }

    /// Made at the first use, since many sandboxes never need it.
    pub async fn client_config(self: &Arc<Self>) -> Result<&Arc<ClientConfig>> {
        let make = || {
            let this = self.clone();
            on_thread(move || {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates(&this.found.roots).map(Into::into));
                for directory in &this.found.directories {
                    let found = rustls_native_certs::load_certs_from_paths(None, Some(directory));
                    roots.add_parsable_certificates(found.certs);
                }
                let builder = ClientConfig::builder_with_provider(cryptography())
                    .with_safe_default_protocol_versions()
                    .map_err(|error| ErrorCode::Internal.because(error))?;
                Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
            })
        };
        self.config.get_or_try_init(make).await
    }

    /// By their paths in a sandbox. A process has one authority.
    pub fn files(&self, authority: &'static Authority) -> &Files {
        self.files.get_or_init(|| self.found.files(&authority.pem))
    }
}

impl Found {
    fn files(&self, ca: &str) -> Files {
        let Self { roots, for_clients, for_node, .. } = self;
        let bundle = [ca.as_bytes(), roots, for_clients].concat();
        let files = [
            (JAVA_STORE, java_store(&bundle)),
            (EXTRA, [ca.as_bytes(), for_node].concat()),
            (BUNDLE, bundle),
        ];
        files.map(|(name, bytes)| (Path::new(DIRECTORY).join(name), bytes.into())).into()
    }

    fn read(untrusted: &Untrusted) -> Self {
        let real = |path: &Path| {
            Some(paths::resolve(path).ok().filter(|it| untrusted.planted_link(it).is_none())?.real)
        };
        let named = |variable| real(env::var_os(variable).filter(|it| !it.is_empty())?.as_ref());
        let read = |path: &PathBuf| {
            let mut bytes = crate::host::read_bounded(path, MAX_BUNDLE_BYTES).unwrap_or_default();
            bytes.extend(bytes.last().is_some_and(|it| *it != b'\n').then_some(b'\n'));
            bytes
        };
        let main = match env::var_os("SSL_CERT_FILE").filter(|it| !it.is_empty()) {
            Some(path) => real(path.as_ref()),
            None => SYSTEM_BUNDLES.iter().find_map(|path| real(path.as_ref())),
        };
        let mut others = Vec::from_iter(BUNDLE_VARIABLES.into_iter().filter_map(named));
        others.retain(|path| Some(path) != main.as_ref());
        others.sort();
        others.dedup();
        let directories = env::var_os("SSL_CERT_DIR").unwrap_or_default();
        let directories = env::split_paths(&directories).filter(|it| it.is_absolute());
        Self {
            roots: main.as_ref().map(read).unwrap_or_default(),
            directories: directories.filter_map(|it| Some(untrusted.trusted(&it)?.real)).collect(),
            for_clients: Vec::from_iter(others.iter().map(read)).concat(),
            for_node: named(EXTRA_VARIABLE).as_ref().map(read).unwrap_or_default(),
        }
    }
}

/// Points each client at the files. Those of the variables that the operator has `given` stay.
pub(in crate::gateway) fn set_variables(env: &mut Variables, given: &Variables, proxy_port: Option<u16>) {
    let files = BUNDLE_VARIABLES.map(|name| (name, BUNDLE)).into_iter().chain([(EXTRA_VARIABLE, EXTRA)]);
    for (name, file) in files.filter(|(name, _)| !given.contains_key(OsStr::new(name))) {
        env.insert(name.into(), Path::new(DIRECTORY).join(file).into());
    }
    let mut java = OsString::from(format!("-Djavax.net.ssl.trustStore={DIRECTORY}/{JAVA_STORE}"));
    // Java reads no proxy variable either.
    for (port, scheme) in proxy_port.into_iter().flat_map(|port| [(port, "http"), (port, "https")]) {
        java.push(format!(" -D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}"));
    }
    // Of two options, the later counts.
    let options = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    *options = if options.is_empty() { java } else { [&*java, options].join(OsStr::new(" ")) };
}

/// Each as DER. rustls decodes PEM in constant time, as keys need, which would slow every launch.
fn certificates(pem: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    const BEGIN: &[u8] = b"-----BEGIN CERTIFICATE-----";
    memchr::memmem::find_iter(pem, BEGIN).filter_map(|at| {
        let rest = &pem[at + BEGIN.len()..];
        let lines = &rest[..memchr::memchr(b'-', rest)?];
        let (mut text, mut start) = (Vec::with_capacity(lines.len()), 0);
        for end in memchr::memchr_iter(b'\n', lines) {
            text.extend_from_slice(lines[start..end].trim_ascii());
            start = end;
        }
        BASE64_STANDARD.decode(text).ok()
    })
}

/// A JKS key store, which every Java reads, with Java's usual password.
fn java_store(pem: &[u8]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let string = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = Vec::with_capacity(pem.len());
    store.extend([MAGIC, VERSION, 0].map(u32::to_be_bytes).concat());
    for (der, count) in certificates(pem).zip(1u32..) {
        store[8..12].copy_from_slice(&count.to_be_bytes());
        let (alias, date, length) = (string(&count.to_string()), [0; 8], (der.len() as u32).to_be_bytes());
        for field in [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &string("X.509"), &length, &der]
        {
            store.extend_from_slice(field);
        }
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    let digest = Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store);
    store.extend_from_slice(&digest.finalize());
    store
}
