//! What a language's program needs beside its runtime. Each is downloaded once, outside the sandbox.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{ErrorCode, Result};
use crate::progress::Progress;
use crate::sandbox::Sandbox;
use crate::session::packages::{Cached, Npm, Order, Python, python3};

/// What Node has had built in since 22.6.
const TYPESCRIPT_COMPILER: &str = "amaro@1.3.0";
/// A wheel that holds only the kernel's jars and its kernel.json.
const JAVA_KERNEL: &str = "jjava==1.0a8";
const TIMEOUT: Duration = Duration::from_secs(40);

pub(super) struct Download {
    pub inside: PathBuf,
    _cached: Cached,
}

impl Download {
    /// For a Node that has none.
    pub async fn typescript_compiler(sandbox: &Sandbox) -> Result<Self> {
        let cached = in_time(
            Box::pin(Npm::fetch(TYPESCRIPT_COMPILER, sandbox.config())),
            "the sandbox's Node has no TypeScript compiler",
            "use Node 22.6 or later, or put the npm package amaro in the workspace's node_modules",
        );
        Self::show(sandbox, cached.await?, "node_modules/amaro").await
    }

    /// A directory of Jupyter's data, for a sandbox that has a JDK and no kernel for it.
    pub async fn java_kernel(sandbox: &Sandbox) -> Result<Self> {
        let fetch = async {
            let python = Python::probe(sandbox, python3(["-I", "-"])).await?;
            let (order, progress) =
                (Order::new(&[JAVA_KERNEL.to_owned()], sandbox.policy())?, Progress::default());
            order.fill(sandbox.config(), &python, None, &progress).await.map(|set| set.cached)
        };
        let cached = in_time(
            Box::pin(fetch),
            "the sandbox has no Jupyter kernel for java",
            "install one in the sandbox or its image, such as the Python package jjava",
        );
        Self::show(sandbox, cached.await?, "share/jupyter").await
    }

    async fn show(sandbox: &Sandbox, cached: Cached, part: &str) -> Result<Self> {
        let inside = sandbox.files().share(&cached.path).await?.join(part);
        Ok(Self { inside, _cached: cached })
    }
}

async fn in_time(fetch: impl Future<Output = Result<Cached>>, lack: &str, remedy: &str) -> Result<Cached> {
    let late = |_| Err(ErrorCode::InstallFailed.because("the registry did not answer"));
    tokio::time::timeout(TIMEOUT, fetch).await.unwrap_or_else(late).map_err(|error| {
        ErrorCode::InstallFailed.because(format!("{lack}, and none could be had ({error})")).advise(remedy)
    })
}
