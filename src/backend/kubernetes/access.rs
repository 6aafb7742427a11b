//! Finds the cluster and the credentials for it, and makes a client of them.

use std::path::PathBuf;
use std::time::Duration;

use http_body_util::Limited;
use hyper::Response;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{AuthError, ConfigExt};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use super::connector::connector;
use super::plugin;
use crate::error::{Error, ErrorCode, Result, root_cause};
use crate::host::enable_tls;
use crate::policy::paths::{self, Untrusted};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch that has brought this much ends, and is opened again.
pub(super) const MAX_REPLY_BYTES: usize = 32 << 20;

/// Which cluster, and where in it.
#[derive(Clone, PartialEq)]
pub(super) struct Access {
    /// None, in a pod that has only its service account.
    files: Vec<PathBuf>,
    context: Option<String>,
    namespace: Option<String>,
    /// Where to look for a credential plugin.
    path: Vec<PathBuf>,
}

impl Access {
    pub fn of(config: &crate::policy::Config) -> Result<Self> {
        let (settings, named) = (&config.policy.provider.kubernetes, config.credentials.get("KUBECONFIG"));
        let untrusted = config.policy.untrusted();
        let mut files: Vec<PathBuf> = match &named {
            Some(list) => std::env::split_paths(list).collect(),
            None => paths::home().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        files.retain(|file| file.exists());
        // A kubeconfig can name a program to run.
        if let Some(file) = files.iter().find(|file| untrusted.trusted(file).is_none()) {
            return Err(Error::invalid(format!("a sandbox could change the kubeconfig {}", file.display()))
                .advise("move it out of the workspace"));
        }
        let is_in_cluster = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        if files.is_empty() && (named.is_some() || settings.context.is_some() || !is_in_cluster) {
            let place = named.as_deref().unwrap_or("~/.kube/config");
            return Err(ErrorCode::BackendUnavailable
                .because(format!("there is no kubeconfig at {place}"))
                .advise("set KUBECONFIG to one, or run Tideyard in a pod of the cluster"));
        }
        let path = plugin::search_path(&untrusted);
        Ok(Self { files, context: settings.context.clone(), namespace: settings.namespace.clone(), path })
    }

    pub async fn load(&self, untrusted: &Untrusted) -> Result<Config> {
        let mut config = self.read().await.map_err(|error| {
            let source = if self.files.is_empty() { "the pod's service account" } else { "the kubeconfig" };
            ErrorCode::BackendUnavailable
                .because(format!("cannot use {source}: {}", innermost(&*error)))
                .advise("`kubectl get pods` must work with the same settings")
        })?;
        plugin::restrain(&mut config.auth_info, &self.path, untrusted)?;
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        (config.connect_timeout, config.default_retry) = (Some(CONNECT_TIMEOUT), false);
        // As kubectl does.
        if matches!(config.cluster_url.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            config.proxy_url = None;
        }
        Ok(config)
    }

    async fn read(&self) -> Result<Config, BoxError> {
        if self.files.is_empty() {
            return Ok(Config::incluster()?);
        }
        let mut merged = Kubeconfig::default();
        for file in &self.files {
            merged = merged.merge(Kubeconfig::read_from(file)?)?;
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Ok(Config::from_custom_kubeconfig(merged, &options).await?)
    }
}

/// This blocks while a credential plugin runs.
pub(super) fn client(config: &Config) -> Result<Client, kube::Error> {
    enable_tls();
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(connector(config)?)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .map_response(|response: Response<Incoming>| response.map(|body| Limited::new(body, MAX_REPLY_BYTES)))
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

/// The root cause in words, without the tokens that it may quote.
pub(super) fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = root_cause(error);
    let text = match cause.downcast_ref::<AuthError>() {
        // The crate would quote its stdout, which may hold a token.
        Some(AuthError::AuthExecRun { out, .. }) => {
            let complaint = String::from_utf8_lossy(&out.stderr);
            let last_line = complaint.trim().lines().last().unwrap_or("see its output on stderr");
            format!("the credential plugin failed ({}): {last_line}", out.status)
        }
        _ => cause.downcast_ref().map_or_else(|| cause.to_string(), crate::error::describe),
    };
    // A parser goes on to quote the file, which holds tokens.
    format!("{:.300}", text.lines().next().unwrap_or_default())
}
