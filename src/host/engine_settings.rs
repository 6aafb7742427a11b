//! What the user has set up for Docker and Podman: where their settings are, and the stored logins.
//!
//! The crates for this look for a credential helper on the whole `PATH`, parts of which a sandbox can write.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use crate::policy::image::reference::DOCKER_HUB;
use crate::policy::paths::{self, directory_from};

/// The name under which Docker keeps that one.
const HUB_URL: &str = "https://index.docker.io/v1/";
/// What stands for the user's name beside an identity token.
const TOKEN_USER: &str = "<token>";

/// For one registry.
#[derive(Clone)]
pub(crate) struct Login {
    pub user: String,
    pub secret: String,
}

impl Login {
    /// What `docker login` or `podman login` has left in the first of `files` that has any. `path` is searched for
    /// credential helpers.
    pub fn stored(files: &[PathBuf], registry: &str, repository: &str, path: &OsStr) -> Option<Self> {
        files.iter().find_map(|file| Self::of(&read_json(file)?, registry, repository, path))
    }

    pub fn is_identity_token(&self) -> bool {
        self.user == TOKEN_USER
    }

    fn of(config: &Value, registry: &str, repository: &str, path: &OsStr) -> Option<Self> {
        let (server, whole) = (server_name(registry), Path::new(registry).join(repository));
        // Podman can keep a login for each namespace.
        let names = whole.ancestors().map(|it| it.display().to_string()).filter(|it| !it.is_empty());
        let urls = [server.to_owned(), format!("https://{registry}"), format!("http://{registry}")];
        let names: Vec<_> = names.chain(urls).collect();
        let entry = |table: &str| names.iter().find_map(|name| config[table].get(name));
        let helper = entry("credHelpers").or(config.get("credsStore")).and_then(Value::as_str);
        helper.and_then(|helper| Self::ask(helper, server, path)).or_else(|| {
            let entry = entry("auths")?;
            if let Some(token) = entry["identitytoken"].as_str() {
                return Some(Self { user: TOKEN_USER.into(), secret: token.into() });
            }
            let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
            pair.split_once(':').map(|(user, secret)| Self { user: user.into(), secret: secret.into() })
        })
    }

    fn ask(helper: &str, server: &str, path: &OsStr) -> Option<Self> {
        let mut command = Command::new(format!("docker-credential-{helper}"));
        command.arg("get").env("PATH", path).current_dir("/");
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
        let _ = child.stdin.take()?.write_all(server.as_bytes());
        let answer: Value = serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()?;
        Some(Self { user: answer["Username"].as_str()?.into(), secret: answer["Secret"].as_str()?.into() })
    }
}

/// A registry, as Docker and the credential helpers name it.
pub(crate) fn server_name(registry: &str) -> &str {
    if registry == DOCKER_HUB { HUB_URL } else { registry }
}

pub(crate) fn docker_login_files() -> Vec<PathBuf> {
    vec![docker_directory().join("config.json")]
}

/// Docker's is the last of them.
pub(crate) fn podman_login_files() -> Vec<PathBuf> {
    let own = [
        directory_from("REGISTRY_AUTH_FILE", &runtime_directory(), "containers/auth.json"),
        format!("/run/containers/{}/auth.json", rustix::process::geteuid().as_raw()).into(),
        config_directory().join("containers/auth.json"),
    ];
    own.into_iter().chain(docker_login_files()).collect()
}

pub(crate) fn runtime_directory() -> PathBuf {
    let uid = rustix::process::geteuid().as_raw().to_string();
    directory_from("XDG_RUNTIME_DIR", Path::new("/run/user"), &uid)
}

pub(crate) fn config_directory() -> PathBuf {
    directory_from("XDG_CONFIG_HOME", &paths::home().unwrap_or_default(), ".config")
}

pub(crate) fn docker_directory() -> PathBuf {
    directory_from("DOCKER_CONFIG", &paths::home().unwrap_or_default(), ".docker")
}

pub(crate) fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}
