//! E2B's templates: the routes that describe, tag and delete them. A snapshot is a template too.
//!
//! Nothing but the host's reserve limits their number and size. As on E2B, a snapshot cannot be deleted while
//! sandboxes use it.

mod builds;
pub mod catalog;
mod ecr;
mod log;
mod lookup;
mod steps;
pub mod uploads;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::instance::cores;
use super::reply::{Refusal, Reply, read_json, read_query};
use super::state::{Kind, StateDirectory, needed_images, sweep_images};
use super::stored::ENVD_VERSION;
use crate::e2b_wire::header;
use crate::error::Result;
use crate::host::store::{Store, remove_tree};
use crate::host::{children, random_hex};
use crate::image::Images;
use crate::sync::{lock, on_thread};
use catalog::{Build, Catalog, DEFAULT_TAG, Reference, Template, checked_tags};

type ServerState = State<Arc<Server>>;

const PAGE: usize = 100;

pub struct Templates {
    pub catalog: Catalog,
    /// Shared by those who copy a snapshot's files.
    deleting: tokio::sync::RwLock<()>,
    /// The builds that are under way, by id.
    running: Mutex<HashMap<String, Arc<builds::Running>>>,
    /// Signs the URLs for uploads.
    secret: String,
    started: Timestamp,
}

impl Templates {
    pub fn open(state: &Arc<StateDirectory>) -> Result<Self> {
        // What a kill has left of a snapshot that was being taken or deleted.
        let catalog = Catalog::open(state);
        let known =
            BTreeSet::from_iter(catalog.all().iter().flat_map(|it| &it.builds).map(|it| it.id.clone()));
        let is_unknown = |path: &std::path::PathBuf| {
            path.file_name().and_then(|it| it.to_str()).is_none_or(|it| !known.contains(it))
        };
        // The snapshots of a template that cannot be read are among those.
        if catalog.all().len() == state.count(Kind::Templates) {
            let garbage = Vec::from_iter(children(&state.snapshots()).filter(is_unknown));
            std::thread::spawn(move || garbage.iter().for_each(|files| _ = remove_tree(files)));
        }
        let (deleting, running) = Default::default();
        Ok(Self { catalog, deleting, running, secret: random_hex(32)?, started: Timestamp::now() })
    }

    pub fn close(&self) {
        lock(&self.running).values().for_each(|it| it.cancelled.cancel());
        self.catalog.store_counts();
    }
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/templates", get(list))
        .route("/templates/aliases/{name}", get(alias))
        .route("/templates/tags", post(assign_tags).merge(delete(remove_tags)))
        .route("/templates/{template}", get(info).delete(remove))
        .route("/templates/{template}/tags", get(tags))
        .route("/templates/{template}/builds", get(list_builds))
        .route("/templates/{template}/files/{hash}", get(uploads::offer))
        .merge(builds::routes())
}

/// The one route that E2B has only under `/v3`.
pub fn v3_routes() -> Router<Arc<Server>> {
    Router::new().route("/v3/templates", post(builds::request))
}

#[derive(Deserialize)]
struct Page {
    limit: Option<std::num::NonZeroUsize>,
    #[serde(rename = "nextToken")]
    next_token: Option<String>,
}

/// Newest first. A page's token is the key of its last item, so it stays valid after that has gone.
pub fn page<'a>(items: impl Iterator<Item = (Timestamp, &'a str, Value)>, uri: &Uri) -> Reply {
    let Page { limit, next_token } = read_query(uri)?;
    let keyed = items.map(|(time, id, item)| {
        (format!("{:020}{:.16}", time.as_nanosecond(), blake3::hash(id.as_bytes()).to_hex()), item)
    });
    let mut all = Vec::from_iter(keyed.filter(|(key, _)| next_token.as_ref().is_none_or(|it| key < it)));
    all.sort_by(|one, other| other.0.cmp(&one.0));
    let limit = limit.map_or(PAGE, usize::from);
    let next = (all.len() > limit).then(|| (header::NEXT_TOKEN, all[limit - 1].0.clone()));
    let items = Vec::from_iter(all.into_iter().take(limit).map(|(_, item)| item));
    Ok((AppendHeaders(next), Json(items)).into_response())
}

impl Server {
    fn describe_build(&self, build: &Build) -> Value {
        let (limits, sizes) = (&self.fleet.policy().limits, build.sizes);
        let mut all = json!({
            "buildID": build.id,
            "status": build.status,
            "createdAt": build.created,
            "updatedAt": build.finished.unwrap_or(build.created),
            "finishedAt": build.finished,
            "cpuCount": sizes.cpu_count.unwrap_or(cores(limits)),
            "memoryMB": sizes.memory_mb.map_or(limits.memory.unwrap_or_default() >> 20, u64::from),
            "maxCpuCount": sizes.max_cpu_count,
            "maxMemoryMB": sizes.max_memory_mb,
            "diskSizeMB": build.product.as_ref().map_or(0, |it| it.disk_size_mb),
            "envdVersion": ENVD_VERSION,
        });
        all.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        all
    }

    /// With the fields of both a look-up and an item of the list.
    fn describe_template(&self, template: &Template) -> Value {
        let latest = template.tagged(DEFAULT_TAG).next().or(template.builds.last());
        let ready = template.ready(None).ok().map(|(build, _)| build);
        let mut all = ready.or(latest).map_or(json!({}), |it| self.describe_build(it));
        if ready.is_some() {
            all["defaultBuild"] = all.clone();
        }
        let names = Vec::from_iter(&template.name);
        for (name, value) in [
            ("templateID", json!(template.id)),
            ("names", json!(names)),
            ("aliases", json!(names)),
            ("public", json!(template.is_operators)),
            ("isDefault", json!(template.is_operators)),
            ("createdAt", json!(template.created)),
            ("updatedAt", json!(template.updated)),
            ("createdBy", Value::Null),
            ("lastSpawnedAt", json!(template.last_spawned)),
            ("spawnCount", json!(template.spawn_count)),
            ("buildCount", json!(template.builds.len())),
            ("buildStatus", json!(latest.map(|it| it.status).unwrap_or_default())),
        ] {
            all[name] = value;
        }
        all
    }
}

async fn list(server: ServerState, uri: Uri) -> Reply {
    let all = [server.operators_templates(), server.templates.catalog.all()].concat();
    let listed = all.iter().filter(|it| !it.is_snapshot());
    page(listed.map(|it| (it.created, it.id.as_str(), server.describe_template(it))), &uri)
}

async fn info(server: ServerState, Path(name): Path<String>) -> Reply<Json<Value>> {
    server.template(&Reference::parse(&name)).map(|it| Json(server.describe_template(&it)))
}

/// A program that asks this builds the template if the answer is no. So one whose builds have all failed is not there.
async fn alias(server: ServerState, Path(name): Path<String>) -> Reply<Json<Value>> {
    let reference = Reference::parse(&name);
    let template = server.template(&reference)?;
    if reference.tag.is_some() {
        template.ready(reference.tag.as_deref())?;
    } else if template.builds.iter().all(|it| it.reason.is_some()) {
        return Err(reference.missing());
    }
    Ok(Json(json!({"templateID": template.id, "public": template.is_operators})))
}

async fn tags(server: ServerState, Path(name): Path<String>) -> Reply<Json<Vec<Value>>> {
    let (template, mut seen) = (server.template(&Reference::parse(&name))?, BTreeSet::new());
    let latest = template.tags.iter().rev().filter(|it| seen.insert(it.tag.as_str()));
    Ok(Json(latest.map(|it| json!({"tag": it.tag, "buildID": it.build, "createdAt": it.created})).collect()))
}

async fn list_builds(server: ServerState, Path(name): Path<String>, uri: Uri) -> Reply {
    let (template, query) =
        (server.template(&Reference::parse(&name))?, read_query::<Vec<(String, String)>>(&uri)?);
    let admits = |filter: &str, values: &[&str]| {
        let mut wanted = query.iter().filter(|it| it.0 == filter).flat_map(|it| it.1.split(',')).peekable();
        wanted.peek().is_none() || wanted.any(|it| values.contains(&it.trim().to_lowercase().as_str()))
    };
    let items = template.builds.iter().filter_map(|build| {
        let tags = Vec::from_iter(template.tags.iter().filter(|it| it.build == build.id).map(|it| &*it.tag));
        let mut item = server.describe_build(build);
        let is_wanted = admits("tags", &tags) && admits("statuses", &[item["status"].as_str()?]);
        item["tags"] = json!(tags);
        is_wanted.then_some((build.created, build.id.as_str(), item))
    });
    page(items, &uri)
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

impl Tagging {
    async fn read(server: &Server, body: Body) -> Reply<(String, Option<String>, Vec<String>)> {
        let Self { target, tags } = read_json(body).await?;
        let (reference, tags) = (Reference::parse(&target), checked_tags(&tags)?);
        if tags.is_empty() {
            return Err(Refusal::invalid("`tags` needs at least one"));
        }
        Ok((server.callers_template(&reference)?.id.clone(), reference.tag, tags))
    }
}

async fn assign_tags(server: ServerState, body: Body) -> Reply {
    let (id, target, tags) = Tagging::read(&server, body).await?;
    let build = server.templates.catalog.change(&id, |template| {
        let build = template.ready(target.as_deref())?.0.id.clone();
        template.assign(&build, &tags);
        Ok(build)
    })?;
    Ok((StatusCode::CREATED, Json(json!({"buildID": build, "tags": tags}))).into_response())
}

async fn remove_tags(server: ServerState, body: Body) -> Reply<StatusCode> {
    let (id, target, tags) = Tagging::read(&server, body).await?;
    if target.is_some() {
        return Err(Refusal::invalid("`name` must have no tag; `tags` has those to remove"));
    }
    if tags.iter().any(|it| it == DEFAULT_TAG) {
        return Err(Refusal::invalid("the tag `default` cannot be removed; assign it to another build"));
    }
    server.templates.catalog.change(&id, |template| {
        template.tags.retain(|it| !tags.contains(&it.tag));
        Ok(StatusCode::NO_CONTENT)
    })
}

async fn remove(server: ServerState, Path(name): Path<String>) -> Reply<StatusCode> {
    let reference = Reference::parse(&name);
    let template = server.callers_template(&reference)?;
    // A snapshot's id has its tag.
    if let Some(tag) = reference.tag.as_deref().filter(|it| *it != DEFAULT_TAG) {
        template.ready(Some(tag))?;
        if template.tags.iter().any(|it| it.tag != tag) {
            return Err(Refusal::invalid(
                "that would delete other tags too; name the template without a tag",
            ));
        }
    }
    let id = template.id.clone();
    let uses_it =
        |it: &Arc<super::StoredSandbox>| it.record().origin.as_ref().is_some_and(|it| it.template_id == id);
    if let Some(sandbox) = server.all().into_iter().find(uses_it) {
        return Err(Refusal::invalid(format!(
            "cannot delete template '{}', because sandboxes are using it; kill {} and any others first",
            reference.name, sandbox.id
        )));
    }
    let _alone = server.templates.deleting.write().await;
    // First, so that a kill from here on leaves no image that nothing would remove.
    for image in template.products().filter_map(|it| it.image.as_ref().filter(|_| it.owns_image)) {
        Images::open(&Store::locate()?)?.mark_unwanted(image);
    }
    let template = server.templates.catalog.remove(&id)?.ok_or_else(|| reference.missing())?;
    for build in &template.builds {
        lock(&server.templates.running).get(&build.id).into_iter().for_each(|it| it.cancelled.cancel());
    }
    let (state, builds) = (server.state.clone(), template.builds.clone());
    on_thread(move || builds.iter().try_for_each(|build| free(&state, build))).await?;
    // A snapshot's files may have been the last to lie on a deleted template's image.
    sweep_images().await;
    Ok(StatusCode::NO_CONTENT)
}

/// Removes what a build has to itself. An image that something else uses goes after that.
fn free(state: &StateDirectory, build: &Build) -> Result<()> {
    state.remove(Kind::BuildLogs, &build.id)?;
    let Some(product) = &build.product else { return Ok(()) };
    if product.has_files {
        // What cannot be removed now is tried again at the next start.
        let _ = remove_tree(&state.snapshots().join(&build.id));
    }
    let Some(image) = product.image.as_ref().filter(|_| product.owns_image) else { return Ok(()) };
    let store = Store::locate()?;
    Images::open(&store)?.remove(image, &|| needed_images(&store)).map(drop)
}
