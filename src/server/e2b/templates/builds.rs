//! A build's life: it is asked for, started, followed, and tried in a sandbox before it is ready.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::super::Server;
use super::super::record::Record;
use super::super::reply::{Refusal, Reply, read_json, read_query};
use super::super::state::Kind;
use super::ServerState;
use super::catalog::{Build, DEFAULT_TAG, Product, Reason, Reference, Sizes, Status, checked_tags};
use super::log::{Entry, Level, Log};
use super::steps::{self, Recipe};
use crate::e2b_wire::control::NewSandbox;
use crate::image::Image;
use crate::policy::{Backend, Request};
use crate::sync::{lock, on_thread};

/// As on E2B. The operator's `--lifetime` takes its place.
const TIMEOUT: Duration = Duration::from_secs(3600);
const PLACE_INTERVAL: Duration = Duration::from_millis(200);
const PAGE: usize = 10_000;
/// How many of a failed step's last entries come with the reason.
const REASON_ENTRIES: usize = 20;

#[derive(Default)]
pub struct Running {
    log: Log,
    pub cancelled: CancellationToken,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/templates/{template}/builds/{build}", post(start))
        .route("/templates/{template}/builds/{build}/status", get(status))
}

#[derive(Deserialize)]
struct NewBuild {
    name: Option<String>,
    /// What older SDKs call the name.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    #[serde(flatten)]
    sizes: Sizes,
    #[serde(rename = "minFreeDiskMb")]
    min_free_disk_mb: Option<u32>,
}

impl Sizes {
    pub fn limit(self, request: Request) -> Request {
        let memory = self.memory_mb.map(|mebibytes| u64::from(mebibytes) << 20);
        Request { memory, cpus: self.cpu_count.map(f64::from), ..request }
    }
}

pub async fn request(server: ServerState, body: Body) -> Reply {
    let new: NewBuild = read_json(body).await?;
    let (config, backend) = (server.fleet.config(), server.fleet.policy().provider.backend);
    if backend != Backend::Native || !server.has_local_files {
        return Err(Refusal::unsupported(
            "template builds on this back end, only on `native`; [templates.NAME] in the config file makes a template",
        ));
    }
    let reference = Reference::parse(&new.name.or(new.alias).unwrap_or_default());
    let name = server.free_name(&reference)?;
    let mut tags = checked_tags(reference.tag.iter().chain(new.tags.iter().flatten()))?;
    tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
    let disk = new.min_free_disk_mb.filter(|it| *it > 0 && config.policy.limits.disk.is_some());
    config.for_request(
        &new.sizes.limit(Request { disk: disk.map(|it| u64::from(it) << 20), ..Request::default() }),
        &[],
    )?;
    server.reserve_place()?;
    let build = Build::new(new.sizes)?;
    let build_id = build.id.clone();
    let template = server.templates.catalog.add(Some(&name), build, &tags)?;
    let names = Vec::from_iter(&template.name);
    let made = json!({
        "templateID": template.id, "buildID": build_id, "public": false, "names": names, "aliases": names, "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(made)).into_response())
}

async fn start(
    State(server): ServerState,
    Path((template, build_id)): Path<(String, String)>,
    body: Body,
) -> Reply<StatusCode> {
    let recipe: Recipe = read_json(body).await?;
    let id = server.callers_template(&Reference::parse(&template))?.id.clone();
    let running = Arc::<Running>::default();
    let build = server.templates.catalog.change(&id, |template| {
        let build = template.build_mut(&build_id)?;
        if build.status != Status::Waiting {
            return Err(Refusal::invalid("that build has been started already; ask for a new one"));
        }
        build.status = Status::Building;
        Ok(build.clone())
    })?;
    lock(&server.templates.running).insert(build_id, running.clone());
    tokio::spawn(async move {
        let made = server.make(&id, &build, &recipe, &running).await;
        server.conclude(&id, build, made, &running.log).await;
    });
    Ok(StatusCode::ACCEPTED)
}

fn failed(message: String) -> Refusal {
    Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, message)
}

fn cancelled() -> Refusal {
    failed("the build was cancelled".into())
}

impl Server {
    /// Also returns the image, which stays for as long as it is held.
    async fn make(
        self: &Arc<Self>,
        template_id: &str,
        build: &Build,
        recipe: &Recipe,
        running: &Running,
    ) -> Reply<(Product, Option<Image>)> {
        let limit = self.fleet.policy().limits.lifetime.unwrap_or(TIMEOUT);
        running.log.begin("base");
        let steps = Box::pin(async {
            let place = self.await_place(&running.log).await;
            steps::perform(self, template_id, build, recipe, &running.log).await.map(|made| (made, place))
        });
        let ((product, image), _place) = tokio::select! {
            made = steps => made?,
            () = running.cancelled.cancelled() => return Err(cancelled()),
            () = tokio::time::sleep(limit) => {
                return Err(failed(format!("the build took longer than its --lifetime of {} s", limit.as_secs())));
            }
        };
        running.log.begin("finalize");
        Box::pin(self.try_out(build, &product, running)).await?;
        Ok((product, image))
    }

    /// There was one when the build was asked for. A refusal now would leave it waiting, and others polling it.
    async fn await_place(&self, log: &Log) -> Arc<()> {
        let mut has_told = false;
        loop {
            match self.reserve_place() {
                Ok(place) => return place,
                Err(full) if !has_told => log.add(Level::Warn, format!("waiting, since {}", full.message)),
                Err(_) => {}
            }
            has_told = true;
            tokio::time::sleep(PLACE_INTERVAL).await;
        }
    }

    /// Starts a sandbox as a creation would, with the start command, and throws it away.
    async fn try_out(self: &Arc<Self>, build: &Build, product: &Product, running: &Running) -> Reply<()> {
        let log = &running.log;
        if let Some(user) = product.origin.user.as_ref().filter(|_| !self.fleet.policy().allow_root) {
            let remedy = "the operator can add --allow-root, or the template can end with set_user(\"user\")";
            log.add(Level::Warn, format!("commands will be refused as its user '{user:.64}'; {remedy}"));
        }
        let Some(start) = &product.origin.start else { return Ok(()) };
        let Sizes { cpu_count, memory_mb, .. } = build.sizes;
        let mut record = Record {
            image: product.image.clone(),
            origin: Some(product.origin.clone()),
            ..Record::new(NewSandbox { cpu_count, memory_mb, ..NewSandbox::default() })?
        };
        let instance = self.boot(&mut record, None).await?;
        log.add(Level::Info, format!("[finalize] {start}"));
        let lines = log.clone();
        let outcome = tokio::select! {
            outcome = start.run(&instance, Arc::new(move |line: &str| lines.output(line))) => outcome.map_err(Refusal::from),
            () = running.cancelled.cancelled() => Err(cancelled()),
        };
        self.discard(&record.id).await;
        outcome
    }

    /// The log is stored first, so that whoever finds the build ended finds all of that.
    async fn conclude(
        &self,
        template_id: &str,
        build: Build,
        made: Reply<(Product, Option<Image>)>,
        log: &Log,
    ) {
        match &made {
            Ok(_) => log.add(Level::Info, "The template is ready"),
            Err(refusal) => log.add(Level::Error, format!("Build failed: {}", refusal.message)),
        }
        let (state, id, kept) = (self.state.clone(), build.id.clone(), log.clone());
        let stored =
            on_thread(move || kept.read(|entries| state.write(Kind::BuildLogs, &id, &entries))).await;
        stored.unwrap_or_else(crate::operator::warn);
        let (outcome, image) = match made {
            Ok((product, image)) => (Ok(product), image),
            Err(refusal) => (Err(Reason { message: refusal.message, step: log.step() }), None),
        };
        let product = outcome.as_ref().ok().cloned();
        let is_listed = self.templates.catalog.finish(template_id, &build.id, outcome).is_ok();
        lock(&self.templates.running).remove(&build.id);
        image.into_iter().filter(|_| is_listed).for_each(|it| it.keep());
        if !is_listed {
            let state = self.state.clone();
            let freed = on_thread(move || super::free(&state, &Build { product, ..build })).await;
            freed.unwrap_or_else(crate::operator::warn);
        }
        // A build may have failed after it made its image.
        super::sweep_images().await;
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Following {
    logs_offset: usize,
    limit: Option<usize>,
    level: Level,
}

async fn status(
    server: ServerState,
    Path((template, build)): Path<(String, String)>,
    uri: Uri,
) -> Reply<Json<Value>> {
    let (template, wanted) = (server.template(&Reference::parse(&template))?, read_query::<Following>(&uri)?);
    let build = template.build(&build)?;
    let describe = |entries: &[Entry]| {
        let shown = entries.iter().filter(|it| it.level >= wanted.level).skip(wanted.logs_offset);
        let mut all = json!({
            "templateID": template.id,
            "buildID": build.id,
            "status": build.status,
            "logs": [],
            "logEntries": Vec::from_iter(shown.take(wanted.limit.unwrap_or(PAGE))),
        });
        if let Some(Reason { message, step }) = &build.reason {
            let own = Vec::from_iter(entries.iter().filter(|it| it.step == *step));
            let last = &own[own.len().saturating_sub(REASON_ENTRIES)..];
            all["reason"] = json!({"message": message, "step": step, "logEntries": last});
        }
        Json(all)
    };
    let running = lock(&server.templates.running).get(&build.id).cloned();
    Ok(match running {
        Some(running) => running.log.read(describe),
        None => describe(&server.state.read::<Vec<Entry>>(Kind::BuildLogs, &build.id).unwrap_or_default()),
    })
}
