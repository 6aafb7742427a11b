//! E2B's volumes: those that callers make, and those that the operator names with `--volume`.
//!
//! Both kinds are volumes of the store, under their ids. A caller's has a random id, so no name that a caller
//! picks can lead to a volume that the operator has not named.
//!
//! A destroyed volume is gone for callers at once, but sandboxes that have it keep its files until they end. The
//! server has only the user's rights, so a file of another account of an image can shut it out, which gives a 403. An
//! upload is at most as large as `--disk`, and stays out of the host's reserve.

pub mod content;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Server;
use super::reply::{Refusal, Reply, read_json};
use super::state::{Kind, StateDirectory};
use crate::e2b_wire::control::VolumeMount;
use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::host::store::{Store, remove_unless_leased};
use crate::sync::lock;
use tree::Tree;

const MAX_VOLUMES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

pub struct Volumes {
    store: Store,
    /// The name of this server's own directory in each volume, which no sandbox sees.
    staging: String,
    by_id: Mutex<BTreeMap<String, Volume>>,
}

/// Its fields are a part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
struct Volume {
    id: String,
    name: String,
    token: String,
    is_operators: bool,
    /// Its files stay until no sandbox has it.
    is_destroyed: bool,
}

impl Volume {
    fn new(id: String, name: String, is_operators: bool) -> Result<Self> {
        Ok(Self { id, name, token: random_hex(32)?, is_operators, is_destroyed: false })
    }

    fn with_token(&self, domain: &str) -> Json<Value> {
        Json(json!({"volumeID": self.id, "name": self.name, "token": self.token, "domain": domain}))
    }
}

impl Volumes {
    pub fn open(state: &StateDirectory, operators: &[String]) -> Result<Self> {
        let staging = format!("staging-{}", state.path().file_name().unwrap_or_default().display());
        let this = Self { store: Store::locate()?, staging, by_id: Mutex::default() };
        let mut by_id = BTreeMap::new();
        for volume in state.read_all::<Volume>(Kind::Volumes) {
            // What a kill has left of uploads and removals. It is tried again at the next start.
            let _ = tree::purge(&this.directory(&volume.id).join(&this.staging));
            let is_named = operators.contains(&volume.name);
            match volume.is_operators {
                true if !is_named => {}
                // `tideyard clean --volumes` has deleted it.
                false if this.directory(&volume.id).try_exists().is_ok_and(|it| !it) => {
                    state.remove(Kind::Volumes, &volume.id)?
                }
                false if is_named && !volume.is_destroyed => {
                    return Err(Error::invalid(format!(
                        "--volume {}: a caller has made a volume of that name",
                        volume.name
                    ))
                    .advise("start without the flag, and use or destroy that one"));
                }
                _ => _ = by_id.insert(volume.id.clone(), volume),
            }
        }
        for name in operators {
            if !by_id.contains_key(name) {
                let volume = Volume::new(name.clone(), name.clone(), true)?;
                state.write(Kind::Volumes, name, &volume)?;
                by_id.insert(name.clone(), volume);
            }
        }
        Ok(Self { by_id: by_id.into(), ..this })
    }

    fn directory(&self, id: &str) -> PathBuf {
        self.store.data.join(Store::volume_name(id))
    }

    fn all(&self) -> Vec<Volume> {
        lock(&self.by_id).values().filter(|it| !it.is_destroyed).cloned().collect()
    }

    fn find(&self, id: &str) -> Reply<Volume> {
        let found = lock(&self.by_id).get(id).filter(|it| !it.is_destroyed).cloned();
        found.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("the volume {id:.64} was not found")))
    }

    fn tree(&self, id: &str) -> Result<Tree> {
        let lease = self.store.lease(Store::volume_name(id))?;
        Tree::open(lease, &self.staging).map_err(|error| Error::io(format!("open the volume {id}"), error))
    }

    /// The ids, by their paths inside.
    pub fn to_mount(&self, mounts: &[VolumeMount]) -> Reply<BTreeMap<String, String>> {
        let id_of = |name: &str| {
            let found = self.all().into_iter().find(|it| it.name == name).map(|it| it.id);
            let missing =
                format!("there is no volume {name:.64?}; create it, or the operator names it with --volume");
            found.ok_or_else(|| Refusal::invalid(missing))
        };
        mounts.iter().map(|it| Ok((it.path.clone(), id_of(&it.name)?))).collect()
    }

    pub fn made_by_callers<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Vec<String> {
        let by_id = lock(&self.by_id);
        ids.filter(|id| by_id.get(*id).is_some_and(|it| !it.is_operators)).cloned().collect()
    }
}

impl Server {
    /// Begins to remove the files of the destroyed volumes that no sandbox has.
    pub(super) fn sweep_volumes(self: &Arc<Self>) {
        let by_id = lock(&self.volumes.by_id);
        let mut unused =
            BTreeSet::from_iter(by_id.values().filter(|it| it.is_destroyed).map(|it| it.id.clone()));
        if !unused.is_empty() {
            self.all()
                .iter()
                .for_each(|it| it.record().volumes.values().for_each(|id| _ = unused.remove(id)));
        }
        for id in unused {
            let server = self.clone();
            tokio::task::spawn_blocking(move || {
                // What is in use, or cannot be removed, is tried again at the next sweep.
                let is_gone = remove_unless_leased(&server.volumes.directory(&id)).is_ok_and(|it| it);
                if is_gone && server.state.remove(Kind::Volumes, &id).is_ok() {
                    lock(&server.volumes.by_id).remove(&id);
                }
            });
        }
    }

    fn local_volumes(&self) -> Reply<&Volumes> {
        let elsewhere =
            || Refusal::unsupported("the volume API on a back end whose files are on another machine");
        self.has_local_files.then_some(&self.volumes).ok_or_else(elsewhere)
    }
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{volume}", get(detail).delete(destroy))
}

async fn list(server: State<Arc<Server>>) -> Reply<Json<Value>> {
    Ok(Json(
        server.local_volumes()?.all().iter().map(|it| json!({"volumeID": it.id, "name": it.name})).collect(),
    ))
}

#[derive(Deserialize)]
struct NewVolume {
    name: String,
}

async fn create(server: State<Arc<Server>>, body: Body) -> Reply {
    let NewVolume { name } = read_json(body).await?;
    let volumes = server.local_volumes()?;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(Refusal::invalid(format!(
            "a volume's `name` is 1 to {MAX_NAME_BYTES} letters, digits, hyphens and underscores"
        )));
    }
    // Held to the end, so that two requests cannot both find the name free.
    let mut by_id = lock(&volumes.by_id);
    let all = Vec::from_iter(by_id.values().filter(|it| !it.is_destroyed));
    if all.iter().any(|it| it.name == name) {
        return Err(Refusal::new(StatusCode::CONFLICT, format!("the volume {name} exists; connect to it")));
    }
    if all.len() >= MAX_VOLUMES {
        return Err(Refusal::invalid(format!("a server keeps at most {MAX_VOLUMES} volumes; destroy one")));
    }
    let volume = Volume::new(format!("vol-{}", random_hex(16)?), name, false)?;
    // The record first, so that a kill leaves no directory that nothing names.
    server.state.write(Kind::Volumes, &volume.id, &volume)?;
    volumes.tree(&volume.id)?;
    by_id.insert(volume.id.clone(), volume.clone());
    Ok((StatusCode::CREATED, volume.with_token(&server.domain)).into_response())
}

async fn detail(server: State<Arc<Server>>, Path(id): Path<String>) -> Reply<Json<Value>> {
    Ok(server.local_volumes()?.find(&id)?.with_token(&server.domain))
}

async fn destroy(server: State<Arc<Server>>, Path(id): Path<String>) -> Reply<StatusCode> {
    let volume = Volume { is_destroyed: true, ..server.local_volumes()?.find(&id)? };
    if volume.is_operators {
        let message =
            format!("the volume {id} is the operator's, named by --volume; remove its files instead");
        return Err(Refusal::new(StatusCode::FORBIDDEN, message));
    }
    server.state.write(Kind::Volumes, &id, &volume)?;
    lock(&server.volumes.by_id).insert(id, volume);
    server.sweep_volumes();
    Ok(StatusCode::NO_CONTENT)
}
