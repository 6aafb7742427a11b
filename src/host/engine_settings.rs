//! What the user has set up for Docker and Podman: where their settings are, and the stored logins.
//!
//! The crates for this look for a credential helper on the whole `PATH`, parts of which a sandbox can write.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;

use crate::error::{Error, Result, describe};
use crate::operator;
use crate::policy::image::reference::{self, DOCKER_HUB};
use crate::policy::paths::{self, directory_from};
use crate::policy::read_text;

/// The name under which Docker keeps that one.
const HUB_URL: &str = "https://index.docker.io/v1/";
/// What stands for the user's name beside an identity token.
const TOKEN_USER: &str = "<token>";
/// What a credential helper prints, as it fails, for a registry that it has no login for.
const NOT_FOUND: &str = "credentials not found";
/// Long enough for the user to unlock a keyring.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// For one registry.
#[derive(Clone)]
pub(crate) struct Login {
    pub user: String,
    pub secret: String,
}

impl Login {
    /// What `docker login` or `podman login` has left in the first of `files` that has any. `path` is searched for
    /// credential helpers. A file or a helper that fails gets a warning, since a public image needs neither.
    pub fn stored(files: &[PathBuf], registry: &str, repository: &str, path: &OsStr) -> Option<Self> {
        files.iter().filter(|file| file.exists()).find_map(|file| {
            let config = read_settings(file).map_err(|it| operator::warn(it.within("logins are left out")));
            Self::of(&config.ok()?, registry, repository, path)
        })
    }

    pub fn is_identity_token(&self) -> bool {
        self.user == TOKEN_USER
    }

    fn of(config: &Value, registry: &str, repository: &str, path: &OsStr) -> Option<Self> {
        let (server, whole) = (server_name(registry), Path::new(registry).join(repository));
        // Podman can keep a login for each namespace.
        let names = whole.ancestors().map(|it| it.display().to_string()).filter(|it| !it.is_empty());
        let names: Vec<_> = names.chain([server.to_owned()]).collect();
        let entries = |table: &str| -> Vec<&Value> {
            let all = config[table].as_object().into_iter().flatten();
            let spelled_otherwise = all.filter(|(key, _)| is_url_of(key, registry)).map(|(_, entry)| entry);
            names.iter().filter_map(|name| config[table].get(name)).chain(spelled_otherwise).collect()
        };
        let helper = entries("credHelpers").first().copied().or(config.get("credsStore")).and_then(filled);
        let asked = helper.and_then(|helper| {
            let program = format!("docker-credential-{helper}");
            Self::ask(&program, server, path).unwrap_or_else(|error| {
                operator::warn(format!(
                    "{program} gives no login for {registry}: {}; try `echo {server} | {program} get`",
                    describe(&error)
                ));
                None
            })
        });
        asked.or_else(|| entries("auths").into_iter().find_map(Self::in_entry))
    }

    fn in_entry(entry: &Value) -> Option<Self> {
        let login = |user: &str, secret: &str| Self { user: user.into(), secret: secret.into() };
        if let Some(token) = filled(&entry["identitytoken"]) {
            return Some(login(TOKEN_USER, token));
        }
        let Some(encoded) = filled(&entry["auth"]) else {
            return Some(login(entry["username"].as_str()?, filled(&entry["password"])?));
        };
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        pair.split_once(':')
            .filter(|(_, secret)| !secret.is_empty())
            .map(|(user, secret)| login(user, secret))
    }

    /// The error holds nothing that the helper has printed.
    fn ask(program: &str, server: &str, path: &OsStr) -> io::Result<Option<Self>> {
        let mut command = Command::new(program);
        command.arg("get").env("PATH", path).current_dir("/");
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = started.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other("it is not on the PATH, or a sandbox can write it"),
            _ => error,
        })?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
        let (stdout, (sender, receiver)) = (child.stdout.take(), std::sync::mpsc::channel());
        let _ = std::thread::Builder::new().spawn(move || {
            let mut text = String::new();
            let _ = stdout.map(|it| it.take(MAX_ANSWER_BYTES).read_to_string(&mut text));
            let _ = sender.send(text);
        });
        let printed = receiver.recv_timeout(HELPER_TIMEOUT);
        let _ = child.kill().and_then(|()| child.wait());
        let printed = printed.map_err(|_| io::Error::other("it did not answer within a minute"))?;
        match serde_json::from_str::<Value>(&printed) {
            // Some answer with empty fields if they have none.
            Ok(answer) => Ok(filled(&answer["Secret"]).map(|secret| Self {
                user: answer["Username"].as_str().unwrap_or_default().into(),
                secret: secret.into(),
            })),
            Err(_) if printed.contains(NOT_FOUND) => Ok(None),
            Err(_) => Err(io::Error::other("it has failed")),
        }
    }
}

fn filled(value: &Value) -> Option<&str> {
    value.as_str().filter(|it| !it.is_empty())
}

/// Such as `https://ghcr.io/v2/`, which older Dockers and other tools write.
fn is_url_of(key: &str, registry: &str) -> bool {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    matches!(path.trim_end_matches('/'), "" | "v1" | "v2")
        && reference::registry(host).is_ok_and(|it| it == registry)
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

/// As for Docker, a blank file has no settings.
pub(crate) fn read_settings(path: &Path) -> Result<Value> {
    match read_text("the file", path)?.trim_end() {
        "" => Ok(Value::Null),
        text => serde_json::from_str(text).map_err(|error| {
            Error::invalid(format!("{} is not JSON: {error}", path.display()))
                .advise("mend it, or move it away")
        }),
    }
}

#[cfg(feature = "containers")]
pub(crate) fn read_json(path: &Path) -> Option<Value> {
    read_settings(path).ok()
}
