//! The user's stored login for a registry, in the Engine API's form.

use bollard::auth::DockerCredentials;

use super::Kind;
use super::engine::Engine;
use crate::host::engine_settings::{Login, docker_login_files, podman_login_files, server_name};
use crate::policy::image::reference::Name;

pub(super) async fn for_image(engine: &Engine, image: &str) -> Option<DockerCredentials> {
    let (name, path) = (Name::parse(image).ok()?, engine.path.clone());
    let files = if engine.kind == Kind::Podman { podman_login_files() } else { docker_login_files() };
    let base =
        DockerCredentials { serveraddress: Some(server_name(name.registry()).into()), ..Default::default() };
    let search = move || Login::stored(&files, name.registry(), &name.repository(), &path);
    let login = tokio::task::spawn_blocking(search).await.ok()??;
    Some(match login.is_identity_token() {
        true => DockerCredentials { identitytoken: Some(login.secret), ..base },
        false => DockerCredentials { username: Some(login.user), password: Some(login.secret), ..base },
    })
}
