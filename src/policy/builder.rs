//! Builds a policy in code.

mod kubernetes;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use super::config::Credentials;
use super::network::{SecretFrom, Source, Value, secret_name};
use super::{Backend, Config, GitMode, IsolationLevel, NetworkMode, SandboxMode, Settings, environment};
use crate::error::{Error, Result, suggestion};

/// Builds a [`Policy`](crate::Policy). Each method is the command line's flag of the same name, or its opposite.
///
/// ```
/// # fn main() -> tideyard::Result<()> {
/// let policy = tideyard::Policy::builder()
///     .readable_root("/usr/share")
///     .allow_host("api.example.com")
///     .memory(512 << 20)
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct PolicyBuilder {
    settings: Settings,
    mounts: Vec<(PathBuf, String)>,
    credentials: std::collections::BTreeMap<String, String>,
    /// The first mistake, which `build` reports.
    error: Option<Error>,
}

impl PolicyBuilder {
    /// Starts from the `TIDEYARD_*` variables, which are named after the flags: `TIDEYARD_WORKSPACE`,
    /// `TIDEYARD_MEMORY=2G`, `TIDEYARD_ALLOW_HOST=a.example,b.example`.
    pub fn from_env() -> Self {
        let variables = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
        match environment::from_variables(variables) {
            Ok(settings) => Self { settings, ..Self::default() },
            Err(error) => Self { error: Some(error), ..Self::default() },
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    fn with_checked<T>(
        mut self,
        what: String,
        checked: Result<T, &str>,
        change: impl FnOnce(&mut Settings, T),
    ) -> Self {
        match checked {
            Ok(value) => change(&mut self.settings, value),
            Err(reason) => _ = self.error.get_or_insert(Error::invalid(format!("{what}: {reason}"))),
        }
        self
    }

    /// The one project directory. Without one, a sandbox gets an empty directory that ends with it.
    pub fn workspace(self, directory: impl Into<PathBuf>) -> Self {
        self.with(|it| it.workspace = Some(directory.into()))
    }

    /// Whether the workspace is writable.
    pub fn sandbox_mode(self, mode: SandboxMode) -> Self {
        self.with(|it| it.sandbox_mode = Some(mode))
    }

    /// Adds a file or directory that commands may read.
    pub fn readable_root(self, path: impl Into<PathBuf>) -> Self {
        self.with(|it| it.readable_root.push(path.into()))
    }

    /// Hides what matches in the workspace or a root. The glob is written as a line of `.gitignore` is, and
    /// `ignored:` before it hides only files that git ignores.
    pub fn hide(self, glob: impl Into<String>) -> Self {
        self.with(|it| it.hide.push(glob.into()))
    }

    /// Adds a file or directory that commands may read and write.
    pub fn writable_root(self, path: impl Into<PathBuf>) -> Self {
        self.with(|it| it.writable_root.push(path.into()))
    }

    /// What commands may do to the workspace's git repository.
    pub fn git(self, mode: GitMode) -> Self {
        self.with(|it| it.git = Some(mode))
    }

    /// Lets git fetch and push at `host` or `host:port` over HTTPS, with a login from this user's credential helper
    /// that the sandbox never sees.
    pub fn git_credential(self, host: impl AsRef<str>) -> Self {
        let host = host.as_ref();
        self.with_checked(format!("git_credential({host:?})"), host.parse(), |it, host| {
            it.git_credential.push(host)
        })
    }

    /// Whether the agent at `SSH_AUTH_SOCK` lists its keys and signs for the sandbox, for ssh logins and commits.
    pub fn ssh_agent(self, forwarded: bool) -> Self {
        self.with(|it| it.ssh_agent = Some(forwarded))
    }

    /// Whether the toolchains on `PATH` are readable, as they are by default.
    pub fn toolchains(self, shown: bool) -> Self {
        self.with(|it| it.no_toolchains = Some(!shown))
    }

    /// Sets a variable for every command. Its value is never logged.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.error = self.error.or(super::check_variable(name.as_ref(), value.as_ref()).err());
        let entry: OsString = [name.as_ref(), value.as_ref()].join(OsStr::new("="));
        self.with(|it| it.env.push(entry))
    }

    /// Allows any public address; or with `false` nothing, whatever was allowed before or in a config file.
    pub fn network(self, open: bool) -> Self {
        self.with(|it| {
            (it.network, it.no_network) = (Some(open), None);
            it.allow_host.retain(|_| open);
            it.allow_request.retain(|_| open);
            it.secret.retain(|_| open);
            it.git_credential.retain(|_| open);
            it.ask = None;
        })
    }

    /// Allows `host`, `host:port`, `*.example.com` or `localhost:port`. Without a port, 80 and 443.
    pub fn allow_host(self, rule: impl AsRef<str>) -> Self {
        let rule = rule.as_ref();
        self.with_checked(format!("allow_host({rule:?})"), rule.parse(), |it, rule| it.allow_host.push(rule))
    }

    /// Allows a host for such requests only, such as `GET,HEAD api.example.com/v1/**`.
    pub fn allow_request(self, rule: impl AsRef<str>) -> Self {
        let rule = rule.as_ref();
        self.with_checked(format!("allow_request({rule:?})"), rule.parse(), |it, rule| {
            it.allow_request.push(rule)
        })
    }

    /// Takes `NAME@HOST[:PORT][,HOST...]`. The sandbox's variable `NAME` holds a placeholder, which becomes the
    /// value of this process's in requests to those hosts.
    pub fn secret(self, secret: impl AsRef<str>) -> Self {
        self.with_checked("secret".into(), secret.as_ref().parse(), |it, secret| it.secret.push(secret))
    }

    /// Takes `NAME=file:PATH` or `NAME=command:CMD`: another source of a secret's value.
    pub fn secret_from(self, source: impl AsRef<str>) -> Self {
        self.with_checked("secret_from".into(), source.as_ref().parse(), |it, from| it.secret_from.push(from))
    }

    /// Gives a secret's value itself, which the command line cannot.
    pub fn secret_value(self, name: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        let checked = secret_name(name.as_ref()).and_then(|name| {
            Ok(SecretFrom { name, source: Source::Given(Value::new(value.as_ref().as_bytes())?) })
        });
        self.with_checked("secret_value".into(), checked, |it, from| it.secret_from.push(from))
    }

    /// Puts a secret's value into a URL's query too, where servers may log it.
    pub fn secret_in_query(self, name: impl AsRef<str>) -> Self {
        let checked = secret_name(name.as_ref());
        self.with_checked("secret_in_query".into(), checked, |it, name| it.secret_in_query.push(name))
    }

    /// As `--ask`. Only the `tideyard` command has a way to ask, so in another program a new host is denied.
    pub fn ask(self, asks: bool) -> Self {
        self.with(|it| it.ask = Some(asks))
    }

    /// How long a connection waits for the answer.
    pub fn ask_timeout(self, time: Duration) -> Self {
        self.with(|it| it.ask_timeout = Some(time))
    }

    /// Insists on one kind of gateway.
    pub fn network_mode(self, mode: NetworkMode) -> Self {
        self.with(|it| it.network_mode = Some(mode))
    }

    /// The most memory for a sandbox, in bytes.
    pub fn memory(self, bytes: u64) -> Self {
        self.with(|it| it.memory = Some(bytes))
    }

    /// The most that a sandbox may add to the disk, in bytes. The host's reserve is kept in any case.
    pub fn disk(self, bytes: u64) -> Self {
        self.with(|it| it.disk = Some(bytes))
    }

    /// The most cores for a sandbox.
    pub fn cpus(self, cores: f64) -> Self {
        self.with(|it| it.cpus = Some(cores))
    }

    /// The most processes and threads in a sandbox.
    pub fn max_processes(self, count: u32) -> Self {
        self.with(|it| it.max_processes = Some(count))
    }

    /// The longest that a sandbox lives, however often it is extended.
    pub fn lifetime(self, time: Duration) -> Self {
        self.with(|it| it.lifetime = Some(time))
    }

    /// Whether to use a throw-away home in place of the workspace's lasting one.
    pub fn fresh_home(self, fresh: bool) -> Self {
        self.with(|it| it.fresh_home = Some(fresh))
    }

    /// Uses the lasting home of this name, which several workspaces may share.
    pub fn home(self, name: impl Into<String>) -> Self {
        self.with(|it| it.home = Some(name.into()))
    }

    /// Whether programs may build sandboxes of their own. SECURITY.md says what that gives up.
    pub fn allow_nested(self, allowed: bool) -> Self {
        self.with(|it| it.allow_nested = Some(allowed))
    }

    /// Whether to checkpoint the workspace before the first sandbox starts, for `tideyard restore`.
    pub fn checkpoint(self, first: bool) -> Self {
        self.with(|it| it.checkpoint = Some(first))
    }

    /// Adds a lasting volume that `launch_sandbox` may mount.
    pub fn volume(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.with_checked(format!("volume({name:?})"), super::grants::volume_name(name), |it, name| {
            it.volume.push(name)
        })
    }

    /// Adds a lasting volume, and mounts it at an absolute path in the sandbox.
    pub fn mount_volume(mut self, name: impl AsRef<str>, path: impl Into<PathBuf>) -> Self {
        self.mounts.push((path.into(), name.as_ref().into()));
        self.volume(name)
    }

    /// Adds a Python requirement, which is installed once and cached.
    pub fn package(self, requirement: impl Into<String>) -> Self {
        self.with(|it| it.package.push(requirement.into()))
    }

    /// Adds a Python module that each context has imported before its first cell.
    pub fn preload(self, module: impl Into<String>) -> Self {
        self.with(|it| it.preload.push(module.into()))
    }

    /// Whether those modules, and a template's, are imported. By default they are.
    pub fn preloading(self, is_on: bool) -> Self {
        self.with(|it| it.no_preload = Some(!is_on))
    }

    /// Whether tool calls may ask for Python packages too.
    pub fn allow_install(self, allowed: bool) -> Self {
        self.with(|it| it.allow_install = Some(allowed))
    }

    /// Whether commands may be root inside. The native back end refuses it.
    pub fn allow_root(self, allowed: bool) -> Self {
        self.with(|it| it.allow_root = Some(allowed))
    }

    /// The most sandboxes that `launch_sandbox` may have running at once.
    pub fn max_sandboxes(self, count: u32) -> Self {
        self.with(|it| it.max_sandboxes = Some(count))
    }

    /// How many of those a [`ToolSet`](crate::ToolSet) keeps started ahead, from its first use on.
    pub fn warm(self, count: u32) -> Self {
        self.with(|it| it.warm = Some(count))
    }

    /// Where sandboxes run.
    pub fn backend(self, backend: Backend) -> Self {
        self.with(|it| it.backend = Some(backend))
    }

    /// Gives a cloud back end a value that it would otherwise take from the variable of that name, such as
    /// `E2B_API_KEY` or `MODAL_TOKEN_ID`. No sandbox sees it.
    pub fn credential(mut self, variable: impl Into<String>, value: impl Into<String>) -> Self {
        let variable = variable.into();
        // After a misspelling, the process's own variable would be used, which may be another account's.
        if !Credentials::NAMES.contains(&variable.as_str()) {
            let nearest = suggestion(&variable, Credentials::NAMES);
            self.error.get_or_insert(Error::invalid(format!("no back end reads {variable:.64?}{nearest}")));
        }
        self.credentials.insert(variable, value.into());
        self
    }

    /// The kernel mechanisms of the native back end.
    pub fn isolation(self, level: IsolationLevel) -> Self {
        self.with(|it| it.isolation = Some(level))
    }

    /// The container image.
    pub fn image(self, reference: impl Into<String>) -> Self {
        self.with(|it| it.image = Some(reference.into()))
    }

    /// Lets a caller, or a Dockerfile that a sandbox can write, have images pulled from `HOST` or `HOST:PORT`.
    pub fn allow_registry(self, registry: impl AsRef<str>) -> Self {
        let registry = registry.as_ref();
        let checked = super::image::reference::registry(registry);
        self.with_checked(format!("allow_registry({registry:?})"), checked, |it, registry| {
            it.allow_registry.push(registry)
        })
    }

    /// Uses the official image of this Python, such as `3.12`.
    pub fn python_version(self, version: impl AsRef<str>) -> Self {
        let version = version.as_ref();
        let checked = super::image::python_version(version);
        self.with_checked(format!("python_version({version:?})"), checked, |it, version| {
            it.python_version = Some(version)
        })
    }

    /// Builds the image from this file, once for each content.
    pub fn containerfile(self, file: impl Into<PathBuf>) -> Self {
        self.with(|it| it.containerfile = Some(file.into()))
    }

    /// Adds a Debian package to the image, which is built once.
    pub fn apt_package(self, name: impl Into<String>) -> Self {
        self.with(|it| it.apt_package.push(name.into()))
    }

    /// The engine's OCI runtime, such as `runsc`, or the pods' RuntimeClass.
    pub fn runtime(self, name: impl Into<String>) -> Self {
        self.with(|it| it.runtime = Some(name.into()))
    }

    /// A guest for an image of another architecture.
    pub fn guest_binary(self, file: impl Into<PathBuf>) -> Self {
        self.with(|it| it.guest_binary = Some(file.into()))
    }

    /// The most GPUs that the sandboxes from `launch_sandbox` may hold together.
    pub fn max_gpus(self, count: u32) -> Self {
        self.with(|it| it.max_gpus = Some(count))
    }

    /// The app at Modal that sandboxes belong to.
    pub fn modal_app(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.with_checked(format!("modal_app({name:?})"), super::modal::name(name), |it, name| {
            it.modal_app = Some(name)
        })
    }

    /// Adds a secret that is stored at Modal. Every command gets its variables.
    pub fn modal_secret(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.with_checked(format!("modal_secret({name:?})"), super::modal::name(name), |it, name| {
            it.modal_secret.push(name)
        })
    }

    /// Appends each command, tool call and connection decision to a file, as JSON Lines.
    pub fn audit_log(self, file: impl Into<PathBuf>) -> Self {
        self.with(|it| it.audit_log = Some(file.into()))
    }

    /// Fills what is not set here from a config file. Unlike the command line, the library reads none unasked.
    pub fn config(self, file: impl Into<PathBuf>) -> Self {
        self.with(|it| it.config = Some(file.into()))
    }

    /// Fills what is not set here from a template of the config file.
    pub fn template(self, name: impl Into<String>) -> Self {
        self.with(|it| it.template = Some(name.into()))
    }

    /// Checks the settings, and resolves their paths.
    pub fn build(self) -> Result<Config> {
        self.error.map_or(Ok(()), Err)?;
        let config =
            Config { credentials: Credentials(self.credentials.into()), ..Config::new(self.settings)? };
        config.with_volumes(self.mounts)
    }
}
