//! What `docker login` or `podman login` has stored for a registry.
//!
//! The crates for this look for a credential helper on the whole `PATH`, parts of which a sandbox can write.

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bollard::auth::DockerCredentials;
use serde_json::Value;

use super::Kind;
use super::engine::{Engine, docker_directory, read_json, runtime_directory};
use crate::policy::paths::{self, directory_from};

const HUB: &str = "docker.io";
/// The name under which Docker keeps that one.
const HUB_URL: &str = "https://index.docker.io/v1/";

pub(super) async fn for_image(engine: &Engine, image: &str) -> Option<DockerCredentials> {
    let (registry, path, files) = (registry_of(image).to_owned(), engine.path.clone(), files(engine.kind));
    let search = move || files.iter().find_map(|file| stored(&read_json(file)?, &registry, &path));
    tokio::task::spawn_blocking(search).await.ok()?
}

fn files(kind: Kind) -> Vec<PathBuf> {
    let (mut files, home) = (Vec::new(), paths::home().unwrap_or_default());
    if kind == Kind::Podman {
        files.push(directory_from("REGISTRY_AUTH_FILE", &runtime_directory(), "containers/auth.json"));
        files.push(format!("/run/containers/{}/auth.json", rustix::process::geteuid().as_raw()).into());
        files.push(directory_from("XDG_CONFIG_HOME", &home, ".config").join("containers/auth.json"));
    }
    files.push(docker_directory().join("config.json"));
    files
}

fn stored(config: &Value, registry: &str, path: &OsStr) -> Option<DockerCredentials> {
    let server = if registry == HUB { HUB_URL } else { registry };
    let names =
        [server.to_owned(), registry.to_owned(), format!("https://{registry}"), format!("http://{registry}")];
    let entry = |table: &str| names.iter().find_map(|name| config[table].get(name));
    let helper = entry("credHelpers").or(config.get("credsStore")).and_then(Value::as_str);
    let (name, secret) = helper.and_then(|helper| ask(helper, server, path)).or_else(|| {
        let entry = entry("auths")?;
        if let Some(token) = entry["identitytoken"].as_str() {
            return Some(("<token>".into(), token.into()));
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
        pair.split_once(':').map(|(name, secret)| (name.into(), secret.into()))
    })?;
    let base = DockerCredentials { serveraddress: Some(server.into()), ..Default::default() };
    Some(match name.as_str() {
        "<token>" => DockerCredentials { identitytoken: Some(secret), ..base },
        _ => DockerCredentials { username: Some(name), password: Some(secret), ..base },
    })
}

fn ask(helper: &str, server: &str, path: &OsStr) -> Option<(String, String)> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    command.arg("get").env("PATH", path).current_dir("/");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let _ = child.stdin.take()?.write_all(server.as_bytes());
    let answer: Value = serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()?;
    Some((answer["Username"].as_str()?.into(), answer["Secret"].as_str()?.into()))
}

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => first,
        _ => HUB,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn credentials_go_to_the_images_own_registry() {
        let images = ["debian:12", "someone/tool", "ghcr.io/a/b", "localhost:5000/a", "a.b"];
        assert_eq!(
            images.map(super::registry_of),
            ["docker.io", "docker.io", "ghcr.io", "localhost:5000", "docker.io"]
        );
    }
}
