//! Real canaries, which a server tries before it takes a client.

use std::env;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::files::collect;
use super::{GUEST_TIMEOUT, Sandbox};
use crate::error::{Error, ErrorCode, Result};
use crate::guest::wire::{Outcome, Request};
use crate::host::random_hex;
use crate::host::store::Store;

/// A file that any user could read and write, so that only the sandbox stands in the way.
struct Canary(PathBuf);

impl Drop for Canary {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Tries to read and write outside, to see a variable of ours and to connect to a listener of ours.
pub(crate) async fn self_check(sandbox: &Sandbox) -> Result<()> {
    let canary = place_canary(sandbox)?;
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| Ok((it.local_addr()?.port(), it)));
    let (port, _listener) =
        listener.map_err(|error| Error::io("listen on the loopback for the self-check", error))?;
    let withheld =
        env::vars_os().map(|(name, _)| name).filter(|name| !sandbox.env().contains_key(name)).collect();
    let mut channel =
        sandbox.open(Request::Probe { file: canary.0.clone(), variables: withheld, port }).await?;
    let finding = match tokio::time::timeout(GUEST_TIMEOUT, collect(&mut channel, 1024)).await {
        Ok(Ok((breaches, Outcome::Done { .. }))) if breaches.is_empty() => return Ok(()),
        Ok(Ok((breaches, Outcome::Done { .. }))) => {
            format!("a sandbox could {}", String::from_utf8_lossy(&breaches).trim_end().replace('\n', ", "))
        }
        _ => "it did not finish".into(),
    };
    Err(ErrorCode::IsolationUnavailable
        .because(format!("the self-check failed: {finding}"))
        .advise("nothing was run; `tideyard doctor` shows what this host can enforce"))
}

fn place_canary(sandbox: &Sandbox) -> Result<Canary> {
    let name = format!("tideyard-canary-{}", random_hex(8)?);
    let shared = [env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()];
    let shared = shared
        .into_iter()
        .filter_map(|it| it.canonicalize().ok())
        .filter(|it| !sandbox.plan().view.shows(it));
    // The store is hidden whatever is granted.
    for path in shared.chain([Store::locate()?.cache]).map(|directory| directory.join(&name)) {
        if File::create_new(&path)
            .and_then(|file| file.set_permissions(fs::Permissions::from_mode(0o666)))
            .is_ok()
        {
            return Ok(Canary(path));
        }
    }
    Err(ErrorCode::IsolationUnavailable
        .because("the self-check has no place outside the sandbox for its canary")
        .advise("point TMPDIR at a writable directory that is not granted"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::native::{Layer, Native};
    use crate::backend::{Backend, BoxFuture, Capabilities, Launch, Launched};
    use crate::plan::Plan;
    use crate::policy::{Config, NetworkMode, SandboxMode, Settings};
    use crate::sandbox::WarmSandbox;

    /// Makes no claims, so that a missing layer gets past the guest's own proof to the canaries.
    struct Unproved(Native);

    impl Backend for Unproved {
        fn capabilities(&self) -> Capabilities {
            self.0.capabilities()
        }

        fn launch<'a>(
            &'a self,
            plan: &'a std::sync::Arc<Plan>,
            launch: Launch,
        ) -> BoxFuture<'a, Result<Launched>> {
            Box::pin(async {
                Ok(Launched { guest_config: Default::default(), ..self.0.launch(plan, launch).await? })
            })
        }
    }

    async fn begin(backend: &dyn Backend, settings: Settings) -> Result<Sandbox> {
        Sandbox::begin(WarmSandbox::start(backend, Config::new(settings)?, None, Default::default()).await?)
            .await
    }

    async fn check(backend: &dyn Backend) -> Result<()> {
        let workspace = Some(PathBuf::from("/usr/share"));
        let sandbox_mode = Some(SandboxMode::ReadOnly);
        let settings = Settings { workspace, sandbox_mode, fresh_home: Some(true), ..Settings::default() };
        let sandbox = begin(backend, settings).await?;
        sandbox.proved().await?;
        self_check(&sandbox).await
    }

    async fn complaint(backend: &dyn Backend) -> String {
        let error = check(backend).await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::IsolationUnavailable, "{error}");
        error.to_string()
    }

    #[tokio::test]
    async fn a_whole_sandbox_passes() {
        check(&Native::new(Default::default())).await.unwrap();
    }

    #[tokio::test]
    async fn without_nftables_the_gateway_is_a_proxy_unless_the_operator_insists() {
        let launch = async |network_mode| {
            let settings = Settings { network: Some(true), network_mode, ..Settings::default() };
            begin(&Native::without(Layer::Nftables), settings).await
        };
        let sandbox = launch(None).await.unwrap();
        assert_eq!(sandbox.gateway().mode(), Some(NetworkMode::Proxy));
        self_check(&sandbox).await.unwrap();
        let refusal = launch(Some(NetworkMode::Transparent)).await.err().unwrap();
        assert!(refusal.to_string().contains("--network-mode proxy"), "{refusal}");
    }

    #[tokio::test]
    async fn the_guest_notices_a_missing_layer() {
        assert!(complaint(&Native::without(Layer::Landlock)).await.contains("Landlock is not in force"));
        assert!(complaint(&Native::without(Layer::Seccomp)).await.contains("seccomp filter is not in force"));
    }

    #[tokio::test]
    async fn the_canaries_notice_a_missing_layer() {
        let open_network = complaint(&Unproved(Native::without(Layer::NetworkNamespace))).await;
        assert!(open_network.contains("could connect to the host;"), "{open_network}");
        let open_files = complaint(&Unproved(Native::without(Layer::RootFileSystem))).await;
        assert!(open_files.contains("could write a file outside, read a file outside;"), "{open_files}");
    }
}
