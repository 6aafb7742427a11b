//! A set of Python packages, laid out as in a virtual environment: `bin` and `lib/*/site-packages`.
//!
//! A caller's packages keep to the versions in the operator's set, except for those that the caller names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::cache::is_cached;
use super::probe::{Python, python3};
use super::requirement::{Requirement, is_by_name, name_of};
use super::{Cached, InstallSandbox, cached, source, without_credentials};
use crate::error::{Error, ErrorCode, Result, describe};
use crate::host::toolchains::pip::Index;
use crate::plan::Workspace;
use crate::policy::{Config, Policy, paths};
use crate::progress::Progress;
use crate::sandbox::Command;

/// Changes whenever `install.py` comes to make something else of the same job.
const FORMAT: u32 = 1;

/// Requirements that have been checked, and where they would come from.
pub(crate) struct Order {
    remote: BTreeSet<String>,
    /// Wheels on the host, each with the digest of its contents.
    files: BTreeMap<PathBuf, String>,
    index: Index,
    /// Whether a package that has no wheel is built.
    builds: bool,
}

pub(crate) struct Set {
    pub cached: Cached,
    /// Its packages' directory, from its top.
    pub site: PathBuf,
}

impl Order {
    pub fn new(requirements: &[String], policy: &Policy) -> Result<Self> {
        let untrusted = policy.untrusted();
        // A caller's are never built, even where they make up the whole set.
        let builds = requirements.iter().all(|it| policy.packages.contains(it));
        let mut this =
            Self { remote: BTreeSet::new(), files: BTreeMap::new(), index: Index::read(&untrusted), builds };
        for requirement in requirements {
            match Requirement::parse(requirement)? {
                Requirement::Remote(text) => _ = this.remote.insert(text),
                Requirement::File(path) => {
                    let refuse =
                        |cause: &str| Error::invalid(format!("--package {}: {cause}", path.display()));
                    let file = paths::resolve(&path).map_err(|error| refuse(&describe(&error)))?;
                    if untrusted.planted_link(&file).is_some() || !file.real.is_file() {
                        return Err(refuse("it is no file, or a link that a sandbox could have changed"));
                    }
                    let digest = digest_of(&file.real).map_err(|error| refuse(&describe(&error)))?;
                    this.files.insert(file.real, digest);
                }
            }
        }
        this.index.add_logins(&this.remote);
        if policy.image.is_untrusted {
            this.index.withhold_logins(&mut this.remote);
        }
        Ok(this)
    }

    /// What tells one order from another. Credentials do not, since they may change daily.
    pub fn key(&self) -> impl serde::Serialize + use<> {
        (self.identity(), super::generation::of(&self.identity()))
    }

    /// The same, however often the packages have been fetched again.
    pub fn identity(&self) -> impl serde::Serialize + use<> {
        let remote: Vec<_> = self.remote.iter().map(|it| without_credentials(it)).collect();
        let files: BTreeSet<_> = self.files.values().cloned().collect();
        (FORMAT, remote, files, without_credentials(&self.index.sources()))
    }

    /// The requirements, if anybody would get the same packages for them.
    pub(super) fn public_requirements(&self) -> Option<Vec<String>> {
        let is_public = self.files.is_empty() && self.index.sources().is_empty();
        (is_public && self.remote.iter().all(|it| is_by_name(it)))
            .then(|| self.remote.iter().cloned().collect())
    }

    /// Names the first few.
    pub fn words(&self) -> String {
        let files = self.files.keys().filter_map(|it| Some(it.file_name()?.to_string_lossy().into_owned()));
        let is_pinned_list = self.remote.len() > 3;
        let name = |it: &String| if is_pinned_list { name_of(it) } else { without_credentials(it) };
        let names: BTreeSet<_> = self.remote.iter().map(name).chain(files).collect();
        match names.len() {
            ..=8 => names.into_iter().collect::<Vec<_>>().join(", "),
            count => format!("{count} Python packages"),
        }
    }

    /// The set for `python`, from the cache if it is there. It leaves out what `base` has.
    pub async fn fill(
        &self,
        config: &Config,
        python: &Python,
        base: Option<&Set>,
        progress: &Progress,
    ) -> Result<Set> {
        let key = (self.key(), &python.identity, base.and_then(|it| it.cached.path.file_name()));
        let make = |path: PathBuf| async move {
            progress.report(format!("installing {} for Python {}", self.words(), python.version));
            let installer = Box::pin(self.install(config, python, base, progress)).await?;
            progress.report("saving them in the cache");
            installer.deliver("set", &path).await
        };
        let cached = match config.policy.image.cache_scope().filter(|_| !is_cached("python", &key)) {
            Some(scope) => cached("python", &(&key, scope), progress, make).await?,
            None => cached("python", &key, progress, make).await?,
        };
        if !self.builds && cached.path.join(source::MARK).exists() {
            return Err(ErrorCode::InstallFailed.because(format!(
                "cannot install {}: only wheels can be asked for, and there is none",
                self.words()
            )));
        }
        let versions = std::fs::read_dir(cached.path.join("lib")).into_iter().flatten().flatten();
        let sites = versions.map(|it| Path::new("lib").join(it.file_name()).join("site-packages"));
        let site = sites.filter(|site| cached.path.join(site).is_dir()).min().ok_or_else(|| {
            ErrorCode::Io
                .because(format!("{} is damaged", cached.path.display()))
                .advise("run `tideyard clean`")
        })?;
        Ok(Set { cached, site })
    }

    async fn install(
        &self,
        config: &Config,
        wanted: &Python,
        base: Option<&Set>,
        progress: &Progress,
    ) -> Result<InstallSandbox> {
        let contents = self.index.contents();
        if !contents.is_empty() {
            let secrets = Box::pin(crate::gateway::secret_values(&config.policy)).await?;
            contents.iter().try_for_each(|(name, text)| secrets.refuse_in(name, text))?;
        }
        let mounts = crate::backend::capabilities(config)?.workspace != Workspace::Copied;
        let local = if mounts { &self.index.local[..] } else { &[] };
        let download = config.derive(|policy| policy.for_download().with_readable_roots(local));
        let installer = InstallSandbox::launch(download).await?;
        let (sandbox, mut index) = (&installer.0, self.index.settings.clone());
        sandbox.audit().record("install", || json!({"packages": self.words(), "python": wanted.version}))?;
        let python = same_python(&installer, wanted).await?;
        if !mounts {
            // Local sources are copied, each to its own path below this one.
            let below = format!("{}/local", sandbox.workspace().display());
            index.values_mut().for_each(|it| *it = it.replace("file://", &format!("file://{below}")));
            for real in self.index.local.iter().map(|it| &it.real) {
                let copy = format!("{below}{}", real.display());
                installer.files().push(real, &copy).await?;
                index.values_mut().filter(|it| Path::new(it) == real).for_each(|it| it.clone_from(&copy));
            }
        }
        for (name, contents) in &self.index.files {
            let path = sandbox.plan().resolve(name.as_ref());
            installer.files().write(&path, contents).await?;
            index.entry(name).and_modify(|value| *value = path.to_string_lossy().into());
        }
        let mut requirements: Vec<String> = self.remote.iter().cloned().collect();
        for file in self.files.keys() {
            let path = Path::new("./wheels").join(file.file_name().unwrap_or_default());
            installer.files().push(file, &path).await?;
            requirements.push(path.to_string_lossy().into());
        }
        let base = match base {
            Some(base) => installer.files().share(&base.cached.path).await?,
            None => PathBuf::new(),
        };
        // In a file, so that no credential is in a command line or the audit log.
        let job = json!({
            "requirements": requirements,
            "names": self.remote.iter().map(|it| name_of(it)).collect::<Vec<_>>(),
            "base": base.to_string_lossy(),
            "builds": self.builds,
            "pip": python.pip,
            "index": index,
            "uv_variables": self.index.uv_variables,
        });
        installer.files().write("job.json", job.to_string()).await?;
        installer.files().write("install.py", include_str!("install.py")).await?;
        // It stops at each package that must be built, and never at the same one twice.
        loop {
            let installed =
                installer.run(&self.words(), isolated(&python.executable, "install.py"), progress).await;
            installed.map_err(|error| self.index.caveats.iter().fold(error, Error::advise))?;
            if !(self.builds && Box::pin(source::build(&installer, config, &python, progress)).await?) {
                return Ok(installer);
            }
        }
    }
}

/// What a `.pth` file says to add a directory of packages.
pub(crate) fn site_line(site: &Path) -> String {
    // Python reads JSON's escapes, and not Rust's.
    format!("import site; site.addsitedir({})\n", json!(site.to_string_lossy()))
}

fn digest_of(path: &Path) -> std::io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}

fn isolated(python: &Path, script: &str) -> Command {
    Command::new(python).args(["-I", "-u", script])
}

/// The sandbox that wants the packages may have lied about its Python, and others will use the cache.
pub(super) async fn same_python(installer: &InstallSandbox, wanted: &Python) -> Result<Python> {
    let name = wanted.executable.file_name().unwrap_or_default().to_string_lossy();
    let named =
        (name.starts_with("python") || name.starts_with("pypy")).then(|| isolated(&wanted.executable, "-"));
    // Of two that match, the one on PATH may be a virtual environment, and the only one with pip.
    for command in [Some(python3(["-I", "-"])), named].into_iter().flatten() {
        match Python::probe(&installer.0, command).await {
            Ok(python) if python.identity == wanted.identity => return Ok(python),
            _ => {}
        }
    }
    Err(ErrorCode::InstallFailed
        .because(format!(
            "cannot install packages for {}, since the installer sees neither the workspace nor the home",
            wanted.executable.display()
        ))
        .advise("put the same version of Python on PATH, or install them with pip in a command"))
}
