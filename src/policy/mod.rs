//! What a sandbox may do: plain, validated data.

pub(crate) mod network;
pub(crate) mod paths;
mod settings;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, describe};
use network::{Network, Publication};
use paths::{Resolved, Untrusted};
pub(crate) use settings::Settings;
pub use settings::{GitMode, IsolationLevel, NetworkMode, SandboxMode};

/// Enough for a large parallel build, and far below what would starve the host.
const DEFAULT_MAX_PROCESSES: u32 = 4096;

/// What a sandbox may do.
#[derive(Clone)]
pub struct Policy {
    /// Absent for an empty scratch directory.
    pub(crate) workspace: Option<Resolved>,
    pub(crate) mode: SandboxMode,
    pub(crate) readable_roots: Vec<Resolved>,
    pub(crate) writable_roots: Vec<Resolved>,
    pub(crate) git: GitMode,
    pub(crate) toolchains: bool,
    pub(crate) env: BTreeMap<OsString, OsString>,
    pub(crate) fresh_home: bool,
    pub(crate) network: Network,
    pub(crate) network_mode: Option<NetworkMode>,
    pub(crate) publish: Vec<Publication>,
    /// Its directory has no links in it.
    pub(crate) audit_log: Option<PathBuf>,
    pub(crate) isolation: IsolationLevel,
    pub(crate) max_processes: u32,
}

impl Policy {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let roots =
            |flag, paths: &[PathBuf]| paths.iter().map(|path| grant(flag, path)).collect::<Result<Vec<_>>>();
        let mut policy = Self {
            workspace: settings.workspace.as_deref().map(workspace).transpose()?,
            mode: settings.sandbox_mode.unwrap_or_default(),
            readable_roots: roots("--readable-root", &settings.readable_root)?,
            writable_roots: roots("--writable-root", &settings.writable_root)?,
            git: settings.git.unwrap_or_default(),
            toolchains: !settings.no_toolchains,
            env: settings.env.iter().map(|entry| variable(entry)).collect::<Result<_>>()?,
            fresh_home: settings.fresh_home,
            network: Network {
                open: settings.network,
                rules: parse_each("--allow-host", &settings.allow_host)?,
            },
            network_mode: settings.network_mode,
            publish: parse_each("--publish", &settings.publish)?,
            audit_log: None,
            isolation: settings.isolation.unwrap_or_default(),
            max_processes: DEFAULT_MAX_PROCESSES,
        };
        policy.roots().try_for_each(|root| policy.refuse_planted_link(root))?;
        policy.refuse_contradictions()?;
        policy.audit_log = settings.audit_log.as_deref().map(|path| policy.log_path(path)).transpose()?;
        Ok(policy)
    }

    /// The workspace counts even when it is read-only, since an earlier run may have written it.
    pub(crate) fn untrusted(&self) -> Untrusted {
        Untrusted(self.workspace.iter().chain(&self.writable_roots).map(|root| root.real.clone()).collect())
    }

    /// Every path that the operator has granted.
    pub(crate) fn roots(&self) -> impl Iterator<Item = &Resolved> {
        self.workspace.iter().chain(&self.readable_roots).chain(&self.writable_roots)
    }

    fn refuse_planted_link(&self, resolved: &Resolved) -> Result<()> {
        self.untrusted().planted_link(resolved).map_or(Ok(()), |link| {
            Err(Error::invalid(format!(
                "{} is a link that a sandbox could have changed, so it is not followed; if {} is what you \
                 mean, name that path",
                link.path.display(),
                resolved.real.display()
            )))
        })
    }

    fn log_path(&self, path: &Path) -> Result<PathBuf> {
        let path = Path::new(".").join(paths::expand_home(path));
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Error::invalid(format!("--audit-log {}: name a file", path.display())));
        };
        self.refuse_planted_link(&paths::resolve_partly(&path).0)?;
        Ok(existing("--audit-log", directory)?.real.join(name))
    }

    fn refuse_contradictions(&self) -> Result<()> {
        let is_writable = |root: &&Resolved| self.writable_roots.iter().any(|other| other.real == root.real);
        match self.workspace.iter().find(is_writable) {
            Some(root) if self.mode == SandboxMode::ReadOnly => Err(Error::invalid(format!(
                "--writable-root {} contradicts --sandbox-mode read-only; drop one of them",
                root.real.display()
            ))),
            _ => Ok(()),
        }
    }
}

/// Keeps the order, and drops repeats.
fn parse_each<T: std::str::FromStr<Err = &'static str> + PartialEq>(
    flag: &str,
    texts: &[String],
) -> Result<Vec<T>> {
    let mut values = Vec::new();
    for text in texts {
        let value = text.parse().map_err(|reason| Error::invalid(format!("{flag} {text:?}: {reason}")))?;
        if !values.contains(&value) {
            values.push(value);
        }
    }
    Ok(values)
}

fn existing(flag: &str, path: &Path) -> Result<Resolved> {
    paths::resolve(&paths::expand_home(path)).map_err(|error| {
        Error::invalid(format!("{flag} {}: {}; name a path that exists", path.display(), describe(&error)))
    })
}

fn grant(flag: &str, path: &Path) -> Result<Resolved> {
    let root = existing(flag, path)?;
    let real = root.real.as_path();
    let refuse = |reason| Err(Error::invalid(format!("{flag} {}: {reason}", real.display())));
    if real == Path::new("/") {
        return refuse("the root directory cannot be granted; name the directories that are needed");
    }
    let is_kernel = ["/proc", "/dev"].iter().any(|tree| real.starts_with(tree))
        || (real.starts_with("/sys") && flag != "--readable-root");
    if is_kernel && !real.starts_with("/dev/shm") {
        return refuse(
            "devices and the kernel's own files cannot be granted; name an ordinary file or directory",
        );
    }
    Ok(root)
}

fn workspace(path: &Path) -> Result<Resolved> {
    let root = grant("--workspace", path)?;
    let refuse = |reason| Err(Error::invalid(format!("--workspace {}: {reason}", root.real.display())));
    if !root.is_directory {
        return refuse("not a directory; name the project's directory");
    }
    if paths::home().is_some_and(|home| paths::resolve_partly(&home).0.real.starts_with(&root.real)) {
        return refuse(
            "the home directory and its ancestors cannot be a workspace, as they hold your keys and \
             start-up files; name a project's directory",
        );
    }
    Ok(root)
}

/// Splits `KEY=VALUE`, or looks up a bare `KEY` in our own environment.
fn variable(entry: &OsStr) -> Result<(OsString, OsString)> {
    let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let (name, value) = (parts.next().unwrap_or_default(), parts.next());
    check_variable(name, value.unwrap_or_default())
        .map_err(|error| error.advise("write --env KEY or --env KEY=VALUE"))?;
    let value = value.map(OsStr::to_owned).or_else(|| std::env::var_os(name)).ok_or_else(|| {
        let name = name.display();
        Error::invalid(format!("--env {name}: that variable is not set; set it, or write --env {name}=VALUE"))
    })?;
    Ok((name.to_owned(), value))
}

/// The message never holds the value, which may be a secret.
pub(crate) fn check_variable(name: &OsStr, value: &OsStr) -> Result<()> {
    if name.is_empty() || name.as_bytes().contains(&b'=') || name.as_bytes().contains(&0) {
        // What follows an `=` may be a value that was put in the wrong place.
        let shown = name.to_string_lossy().split_inclusive('=').next().unwrap_or_default().to_owned();
        return Err(Error::invalid(format!(
            "`env` has the name {shown:.64?}, but a name cannot be empty or hold `=` or NUL"
        )));
    }
    if value.as_bytes().contains(&0) {
        return Err(Error::invalid(format!("the value of {} cannot hold NUL", name.display())));
    }
    Ok(())
}
