//! The user's stored login for a registry, in the Engine API's form.

use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use serde_json::json;

use super::Kind;
use super::engine::Engine;
use crate::host::engine_settings::{Login, docker_login_files, podman_login_files, server_name};
use crate::policy::image::reference::Name;

/// The value of `X-Registry-Auth`.
pub(super) async fn for_image(engine: &Engine, image: &str) -> Option<String> {
    let (name, path) = (Name::parse(image).ok()?, engine.path.clone());
    let files = if engine.kind == Kind::Podman { podman_login_files() } else { docker_login_files() };
    let server = server_name(name.registry()).to_owned();
    let search = move || Login::stored(&files, name.registry(), &name.repository(), &path);
    let login = tokio::task::spawn_blocking(search).await.ok()??;
    let fields = match login.is_identity_token() {
        true => json!({"serveraddress": server, "identitytoken": login.secret}),
        false => json!({"serveraddress": server, "username": login.user, "password": login.secret}),
    };
    Some(BASE64_URL_SAFE.encode(fields.to_string()))
}
