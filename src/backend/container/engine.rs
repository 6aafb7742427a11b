//! Finds an engine where its own tools would, and connects to it.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::UnixStream;

use super::Kind;
use super::api::{Api, ApiError, text};
use super::service::Service;
use crate::diagnostics::without_credentials;
use crate::error::{Error, ErrorCode, Result, describe};
use crate::host::engine_settings::{docker_directory, read_json, runtime_directory};
use crate::plan::{Guard, Mount, Plan, Source};
use crate::policy::paths::Untrusted;

#[derive(Clone)]
pub(super) struct Engine {
    pub kind: Kind,
    pub api: Api,
    /// A container's root is then the user who runs the engine.
    pub is_rootless: bool,
    /// For the programs that we run on the host: ours, without what a sandbox can write.
    pub path: OsString,
    pub url: String,
    service: Option<Arc<Service>>,
}

impl Engine {
    pub async fn connect(kind: Kind, runtime: Option<&str>, untrusted: &Untrusted) -> Result<Self> {
        let path = untrusted.trusted_search_path();
        Ok(Self { path: path.clone(), ..Self::find(kind, runtime, &path).await? })
    }

    /// An engine that is running already. `None` is for a Podman that would have to be started.
    pub async fn listening(kind: Kind, runtime: Option<&str>) -> Result<Option<Self>> {
        let name = kind.name();
        if let Some((url, origin)) = named_address(kind)? {
            // No engine is sent them, and the address is shown in messages.
            let url = without_credentials(url);
            return Self::at(kind, url.clone()).await.map(Some).map_err(|cause| {
                ErrorCode::BackendUnavailable
                    .because(format!("{name} does not answer at {url}, which {origin} names: {cause}"))
                    .advise("start it, or give its address as unix:///PATH")
            });
        }
        let mut tried = Vec::new();
        // Podman takes a runtime only for a whole service.
        for socket in usual_sockets(kind).into_iter().filter(|_| kind == Kind::Docker || runtime.is_none()) {
            match Self::at(kind, format!("unix://{}", socket.display())).await {
                Ok(engine) => return Ok(Some(engine)),
                Err(cause) => tried.push(format!("{}: {cause}", socket.display())),
            }
        }
        if kind == Kind::Docker {
            return Err(ErrorCode::BackendUnavailable
                .because(format!("docker does not answer ({})", tried.join(", ")))
                .advise("start it and join the docker group, or set DOCKER_HOST"));
        }
        Ok(None)
    }

    async fn find(kind: Kind, runtime: Option<&str>, path: &std::ffi::OsStr) -> Result<Self> {
        if let Some(engine) = Self::listening(kind, runtime).await? {
            return Ok(engine);
        }
        let service = Service::shared(runtime, path).await?;
        let engine = Self::at(kind, format!("unix://{}", service.socket.display())).await;
        let engine = engine.map_err(|cause| {
            ErrorCode::BackendUnavailable.because(format!("podman's service does not answer: {cause}"))
        })?;
        Ok(Self { service: Some(service), is_rootless: !rustix::process::geteuid().is_root(), ..engine })
    }

    async fn at(kind: Kind, url: String) -> Result<Self, String> {
        let api = Api::at(&url);
        let is_rootless = match url.strip_prefix("unix://") {
            // Asking Podman for its `info` would take longer than a launch.
            Some(socket) => {
                let peer = UnixStream::connect(socket).await.and_then(|stream| stream.peer_cred());
                peer.map_err(|error| describe(&error))?.uid() != 0
            }
            None if url.starts_with("tcp://") && env::var_os("DOCKER_TLS_VERIFY").is_none_or(|it| it.is_empty()) => {
                let info = api.get("/info").await.map_err(|error| error.to_string())?;
                info["SecurityOptions"].as_array().into_iter().flatten().any(|it| text(it).contains("rootless"))
            }
            None => return Err("the workspace is mounted, so the engine must be on this machine, at unix:// or at tcp:// without TLS".into()),
        };
        Ok(Self { kind, api, is_rootless, url, service: None, path: OsString::new() })
    }

    /// Whoever reaches the engine can leave the container, even through a read-only mount.
    pub fn hide_socket(&self, plan: &Plan) -> Vec<Mount> {
        let own = self.url.strip_prefix("unix://").map(PathBuf::from);
        let sockets = own.into_iter().chain(usual_sockets(Kind::Docker)).chain(usual_sockets(Kind::Podman));
        let mut guards = Vec::new();
        for path in sockets.filter_map(|socket| socket.canonicalize().ok()) {
            for mount in &plan.mounts {
                if let Source::Host { path: root, .. } = &mount.source
                    && let Ok(below) = path.strip_prefix(root)
                {
                    let source = Source::Guard { path: path.clone(), guard: Guard::HideFile };
                    guards.push(Mount { target: mount.target.iter().chain(below).collect(), source });
                }
            }
        }
        guards
    }

    pub async fn version_text(&self) -> Result<String> {
        let answer =
            self.api.get("/version").await.map_err(|error| self.failed("ask for its version", error))?;
        Ok(text(&answer["Version"]).into())
    }

    /// The major and the minor number.
    pub async fn version(&self) -> Result<(u32, u32)> {
        let text = self.version_text().await?;
        let mut numbers = text.split(['.', '-']).map_while(|part| part.parse().ok());
        numbers.next().zip(numbers.next()).ok_or_else(|| {
            let name = self.kind.name();
            ErrorCode::BackendUnavailable.because(format!("{name} gives {text:.40?} as its version"))
        })
    }

    /// Whether every container runs under the runtime that was asked for.
    pub fn has_own_runtime(&self) -> bool {
        self.service.is_some()
    }

    /// `attempt` completes "cannot ...".
    pub fn failed(&self, attempt: &str, error: ApiError) -> Error {
        ErrorCode::BackendUnavailable
            .because(format!("{} cannot {attempt}: {error}", self.kind.name()))
            .caused_by(error)
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The address that the user has chosen, and where they did.
fn named_address(kind: Kind) -> Result<Option<(String, String)>> {
    let name = if kind == Kind::Docker { "DOCKER_HOST" } else { "CONTAINER_HOST" };
    match variable(name) {
        Some(url) => Ok(Some((url, name.into()))),
        None if kind == Kind::Docker => docker_context(),
        None => Ok(None),
    }
}

fn docker_context() -> Result<Option<(String, String)>> {
    let directory = docker_directory();
    let current = || Some(read_json(&directory.join("config.json"))?["currentContext"].as_str()?.to_owned());
    let Some(name) =
        variable("DOCKER_CONTEXT").or_else(current).filter(|name| !["", "default"].contains(&name.as_str()))
    else {
        return Ok(None);
    };
    let known = std::fs::read_dir(directory.join("contexts/meta")).into_iter().flatten().flatten();
    let context =
        known.filter_map(|entry| read_json(&entry.path().join("meta.json"))).find(|it| it["Name"] == name);
    match context.as_ref().and_then(|it| it["Endpoints"]["docker"]["Host"].as_str()) {
        Some(url) => Ok(Some((url.into(), format!("the Docker context `{name}`")))),
        None => Err(ErrorCode::BackendUnavailable
            .because(format!("the Docker context `{name}` does not exist"))
            .advise("`docker context ls` shows those that do")),
    }
}

fn usual_sockets(kind: Kind) -> Vec<PathBuf> {
    let (uid, own) = (rustix::process::geteuid(), runtime_directory());
    match kind {
        Kind::Docker => vec!["/var/run/docker.sock".into(), own.join("docker.sock")],
        Kind::Podman if uid.is_root() => vec!["/run/podman/podman.sock".into()],
        Kind::Podman => vec![own.join("podman/podman.sock")],
    }
}
