//! Runs npm in an install sandbox. A download runs no package's code.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Cached, InstallSandbox, cached, without_credentials};
use crate::error::{Error, ErrorCode, Result};
use crate::host::toolchains::npm::Registry;
use crate::policy::{Config, Policy};
use crate::progress::Progress;
use crate::sandbox::Command;

const QUIET: &[&str] =
    &["--prefix=set", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"];

/// npm builds a package from git even when it is told to ignore scripts, so it may start nothing.
const GUARD: &str = r#"require("child_process").ChildProcess.prototype.spawn = () => {
  throw new Error("only packages from a registry can be installed, since others run code while they are fetched");
};
"#;

pub(crate) struct Npm<'a> {
    pub config: &'a Config,
    /// The host's, if sandboxes have the host's programs.
    pub npx: Option<&'a Path>,
    /// What is being installed, for messages.
    pub words: &'a str,
    pub progress: &'a Progress,
}

impl Npm<'_> {
    /// A package that Tideyard itself needs, from the user's registry. It must hold nothing that is built.
    ///
    /// All sandboxes share the result, so an npm that a sandbox has had a hand in never fetches it.
    pub async fn fetch(package: &str, config: &Config) -> Result<Cached> {
        let config = &config.derive(Policy::without_untrusted_image);
        let (mut registry, progress) =
            (Registry::read(&config.policy.untrusted(), None), Progress::default());
        // Without a network, npm would try for over a minute.
        registry.add("fetch-retries", "0".into(), &config.policy.untrusted());
        let (npm, packages) =
            (Npm { config, npx: None, words: package, progress: &progress }, [package.into()]);
        let key = (package, without_credentials(&registry.sources()));
        cached("npm", &key, &progress, |target| Box::pin(npm.download(&packages, registry, target, |_| {})))
            .await
    }

    pub async fn launch(&self, purpose: fn(&Policy) -> Policy) -> Result<InstallSandbox> {
        let mut config = self.config.derive(purpose);
        // The server's own PATH, or a full path, may be all that leads to its Node.
        if let Some(npx) = self.npx {
            let own = std::env::var_os("PATH").unwrap_or_default();
            let path = npx.parent().map(PathBuf::from).into_iter().chain(std::env::split_paths(&own));
            let (path, programs) =
                (std::env::join_paths(path), ["npm", "node"].map(|name| npx.with_file_name(name)));
            config = config.derive(|it| {
                it.with_programs(programs.into()).with_variable("PATH", path.unwrap_or(own.clone()))
            });
        }
        let installer = InstallSandbox::launch(config).await?;
        let workspace = installer.0.workspace().join("npm-cache");
        installer
            .files()
            .write("~/.npmrc", format!("cache={}\n", workspace.display()))
            .await
            .map(|_| installer)
    }

    pub async fn run(
        &self,
        installer: &InstallSandbox,
        arguments: &[&str],
        env: &[(&str, &str)],
    ) -> Result<()> {
        let command = Command::new("npm").args(QUIET).args(arguments).envs(env.iter().copied());
        match installer.run(self.words, command, self.progress).await {
            Err(error) if error.code() == ErrorCode::NotFound => Err(ErrorCode::InstallFailed
                .because(format!("cannot install {}: the sandbox has no npm", self.words))
                .advise("put Node on PATH, or in a container name an image that has it, such as --image node:22-slim")),
            Err(error) if error.to_string().contains("code E404") => {
                let said = error.to_string();
                let url = said.split(' ').find(|word| word.contains("://")).unwrap_or("a package");
                Err(ErrorCode::InstallFailed
                    .because(format!("cannot install {}: the registry answers 404 for {url}", self.words))
                    .advise("check the name, and the registry and token in ~/.npmrc"))
            }
            outcome => outcome,
        }
    }

    /// `warn` hears of each setting that is left out for the secret in it.
    pub async fn download(
        &self,
        packages: &[String],
        mut registry: Registry,
        target: PathBuf,
        warn: impl Fn(&str),
    ) -> Result<()> {
        if self.config.policy.image.is_untrusted {
            registry.withhold_logins();
        }
        if !registry.is_empty() {
            let secrets = Box::pin(crate::gateway::secret_values(&self.config.policy)).await?;
            registry.withhold_secrets(&secrets)?.iter().for_each(|reason| warn(reason));
        }
        self.progress.report(format!("downloading {}", self.words));
        let installer = self.launch(Policy::for_download).await?;
        let sandbox = &installer.0;
        sandbox.audit().record("install", || json!({"packages": self.words, "registry": "npm"}))?;
        for (name, contents) in &registry.files {
            sandbox.files().write(name, contents).await?;
        }
        // In a file, so that no credential is in a command line.
        sandbox.files().write("npmrc", registry.npmrc()).await?;
        sandbox.files().write("guard.cjs", GUARD).await?;
        sandbox.files().write("set/package.json", r#"{"private": true}"#).await?;
        let options = [
            "--globalconfig=npmrc",
            "--ignore-scripts",
            "--omit-lockfile-registry-resolved",
            "--lockfile-version=3",
        ];
        let arguments: Vec<_> =
            options.into_iter().chain(["install", "--"]).chain(packages.iter().map(String::as_str)).collect();
        let guard = format!("--require={:?}", sandbox.workspace().join("guard.cjs"));
        let installed =
            self.run(&installer, &arguments, &[("NODE_OPTIONS", &guard), ("NODE_NO_WARNINGS", "1")]).await;
        installed.map_err(|error| registry.caveats.iter().fold(error, Error::advise))?;
        installer.deliver("set", &target).await
    }
}
