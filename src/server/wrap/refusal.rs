//! What would keep a server from starting, as far as that shows without a sandbox or a download.

use std::path::Path;

use super::Server;
use super::package::{Ecosystem, Request};
use crate::error::{Error, Result};
use crate::plan::Rootfs;

impl Server {
    pub(crate) fn foresee_refusal(&self) -> Result<()> {
        let shows_host = crate::backend::capabilities(&self.config)?.rootfs == Rootfs::Host;
        if let Some((ecosystem, request)) = self.package() {
            let request = request?;
            request.check(ecosystem, &self.config.policy)?;
            return if shows_host { self.check_runtime(ecosystem, &request) } else { Ok(()) };
        }
        // An image, a package or the workspace's `.venv` may have what the host lacks.
        let policy = &self.config.policy;
        let Some(program) = self.argv().first().map(Path::new).filter(|_| shows_host) else { return Ok(()) };
        let in_workspace = |path: &Path| policy.workspace.iter().any(|it| it.real.join(path).exists());
        let is_missing = |path: &Path| {
            // A client picks the directory where a relative path starts.
            let is_anchored = self.directory.is_some() || path.is_absolute() || path.starts_with("~");
            is_anchored && !self.on_host(path).exists() && !in_workspace(path)
        };
        if program.components().count() == 1 && self.executable().is_none() {
            if policy.packages.is_empty() && !in_workspace(&Path::new(".venv/bin").join(program)) {
                return Err(Error::invalid(format!("there is no `{}` on PATH", program.display()))
                    .advise("install it, or write its full path"));
            }
            return Ok(());
        }
        let paths = Some(program).filter(|it| it.components().count() > 1).into_iter();
        match paths.chain(self.named_script().filter(|_| self.script().is_none())).find(|it| is_missing(it)) {
            Some(path) => {
                Err(Error::invalid(format!("{} does not exist; correct that path", path.display())))
            }
            None => Ok(()),
        }
    }

    fn check_runtime(&self, ecosystem: Ecosystem, request: &Request) -> Result<()> {
        match ecosystem {
            Ecosystem::Npm => {
                let beside = self.executable().is_some_and(|runner| runner.with_file_name("node").exists());
                match beside || self.on_path("node".as_ref()).is_some() {
                    true => Ok(()),
                    false => Err(Error::invalid("there is no `node` on PATH; install Node")),
                }
            }
            Ecosystem::Python => {
                // A shim's name does not tell its version.
                let python = self.on_path("python3".as_ref()).and_then(|it| it.canonicalize().ok());
                let name = python.as_deref().and_then(Path::file_name).and_then(|it| it.to_str());
                let version = name.and_then(|it| it.strip_prefix("python")).filter(|it| it.contains('.'));
                version.map_or(Ok(()), |version| request.check_python(version))
            }
        }
    }
}
