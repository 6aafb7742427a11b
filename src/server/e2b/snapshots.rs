//! Snapshots and forks. They carry a sandbox's files, and are refused where its memory was asked for and matters.
//!
//! A snapshot is a template's build, which is a stored image and an `Origin`. A fork is a resume on a copy of the
//! files.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::instance::Instance;
use super::record::Record;
use super::reply::{Refusal, Reply, read_query};
use super::stored::StoredSandbox;
use super::templates::catalog::{
    Build, DEFAULT_TAG, Origin, Product, Reference, Sizes, Template, checked_tags,
};
use super::templates::page;
use crate::e2b_wire::control::{Failure, NewSandbox};
use crate::error::Result;
use crate::host::ids::IdMap;
use crate::host::store::remove_tree;
use crate::sandbox::Frozen;
use crate::sandbox::snapshot::Taker;
use crate::sync::on_thread;

const MAX_FORKS: u32 = 100;

#[derive(Deserialize)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
pub struct NewForks {
    count: Option<u32>,
    timeout: Option<u32>,
}

fn describe(template: &Template, tag: &str) -> Value {
    let names = Vec::from_iter(template.name.iter().map(|name| format!("{name}:{tag}")));
    json!({"snapshotID": format!("{}:{tag}", template.shown_name()), "names": names})
}

/// Copies a sandbox's own directories, with its writable layer. Nothing is left of a copy that fails.
async fn copy_files(from: PathBuf, to: PathBuf) -> Result<()> {
    on_thread(move || {
        let copied = IdMap::get().copy_layer(Some(&from), &to, &["layer/work".into()], &[]);
        copied.inspect_err(|_| _ = remove_tree(&to))
    })
    .await
}

/// What the start command has started does not count, since that runs again.
async fn refuse_to_lose_memory(instance: &Instance, what: &str) -> Reply<()> {
    let loss = match instance.commands.any_process().await? {
        Some(process) => format!("its processes, such as `{process:.80}`"),
        None if instance.session.contexts().all().iter().any(|it| it.has_variables()) => {
            "the variables of `run_code`".into()
        }
        None => return Ok(()),
    };
    Err(Refusal::new(
        StatusCode::NOT_IMPLEMENTED,
        format!(
            "a {what} carries only files here, so it would lose {loss}; end those first, or take a files-only snapshot \
             with create_snapshot(mode=\"filesystem\") and create sandboxes from that"
        ),
    ))
}

impl Server {
    /// Returns the id that the copy is under.
    pub(super) async fn copy_as_new_sandbox(&self, files: PathBuf) -> Result<String> {
        let id = crate::sandbox::warm::new_id()?;
        copy_files(files, self.state.files().join(&id)).await.map(|()| id)
    }

    /// The caller has the sandbox's turn.
    fn source_of(&self, sandbox: &StoredSandbox, what: &str) -> Reply<Arc<Instance>> {
        self.require_all_files_kept(&format!("{what}s"))?;
        sandbox.running().ok_or_else(|| {
            let message = format!("the sandbox {} is paused; connect to it before a {what}", sandbox.id);
            Refusal::new(StatusCode::CONFLICT, message)
        })
    }

    /// Its processes stand still meanwhile. Callers do not see it as paused.
    async fn copy_still(&self, instance: &Instance, to: PathBuf) -> Result<()> {
        let _uploads = instance.hold_uploads().await;
        let frozen = Frozen::freeze(instance.session.sandbox()).await?;
        let copied = copy_files(self.state.files().join(instance.session.id()), to.clone()).await;
        let thawed = frozen.thaw().await;
        if copied.is_ok() && thawed.is_err() {
            let _ = on_thread(move || Ok(remove_tree(&to))).await;
        }
        copied.and(thawed)
    }

    pub(super) async fn snapshot(&self, sandbox: &StoredSandbox, new: NewSnapshot) -> Reply {
        let reference = new.name.as_deref().map(Reference::parse);
        let name = reference.as_ref().map(|it| self.free_name(it)).transpose()?;
        let tag = checked_tags(reference.iter().flat_map(|it| &it.tag))?.pop().unwrap_or(DEFAULT_TAG.into());
        let _turn = sandbox.turn().await?;
        let (instance, record) = (self.source_of(sandbox, "snapshot")?, sandbox.record());
        let has_memory = new.memory != Some(false);
        if has_memory {
            refuse_to_lose_memory(&instance, "snapshot").await?;
        }
        let NewSandbox { cpu_count, memory_mb, env_vars, template_id, .. } = &record.requested;
        let mut build =
            Build::new(Sizes { cpu_count: *cpu_count, memory_mb: *memory_mb, ..Sizes::default() })?;
        let of_operator = || Origin { settings: template_id.clone(), ..Origin::default() };
        let origin =
            Origin { source: Some(sandbox.id.clone()), ..record.origin.clone().unwrap_or_else(of_operator) };

        // As an image, its root is shared by all its sandboxes. But packages from the cache would have to be installed
        // anew for that image, by programs that a caller has chosen.
        let session = &instance.session;
        let has_own_root = session.plan().layers.as_ref().is_some_and(|it| it.writable.is_some());
        let (product, image) = if has_own_root && session.policy().packages.is_empty() {
            let _uploads = instance.hold_uploads().await;
            let image = session.sandbox().snapshot(None, Taker::Caller).await?;
            (Product::of(&image, origin), Some(image))
        } else {
            session.audit().record("snapshot", || json!({"name": name}))?;
            self.copy_still(&instance, self.state.snapshots().join(&build.id)).await?;
            (Product { image: record.image.clone(), has_files: true, origin, ..Product::default() }, None)
        };
        build.finish(Ok(Product {
            env_vars: if has_memory { env_vars.clone() } else { Default::default() },
            ..product
        }));
        let template = self.templates.catalog.add(name.as_deref(), build, std::slice::from_ref(&tag))?;
        image.iter().for_each(|it| it.keep());
        Ok((StatusCode::CREATED, Json(describe(&template, &tag))).into_response())
    }

    pub(super) async fn fork(
        self: &Arc<Self>,
        sandbox: &StoredSandbox,
        new: NewForks,
        default_timeout: u32,
    ) -> Reply {
        let count = Some(new.count.unwrap_or(1)).filter(|it| (1..=MAX_FORKS).contains(it));
        let count = count.ok_or_else(|| Refusal::invalid(format!("`count` is 1 to {MAX_FORKS}")))?;
        let turn = sandbox.turn().await?;
        let (instance, source) = (self.source_of(sandbox, "fork")?, sandbox.record());
        refuse_to_lose_memory(&instance, "fork").await?;
        // Each has its place before its files are copied.
        let mut places = vec![self.reserve_place()?];
        let first = crate::sandbox::warm::new_id()?;
        self.copy_still(&instance, self.state.files().join(&first)).await?;
        drop(turn);
        let mut ids = vec![Ok(first.clone())];
        for _ in 1..count {
            ids.push(match self.reserve_place() {
                Ok(place) => {
                    places.push(place);
                    self.copy_as_new_sandbox(self.state.files().join(&first)).await.map_err(Refusal::from)
                }
                Err(refusal) => Err(refusal),
            });
        }
        drop(places);
        let launches = ids.into_iter().map(|id| self.launch_fork(&source, id, new.timeout, default_timeout));
        let describe = |outcome: Reply<Arc<StoredSandbox>>| match outcome {
            Ok(fork) => json!({"sandbox": fork.summary(Some(&self.domain))}),
            Err(it) => json!({"error": Failure { code: it.status.as_u16(), message: it.message }}),
        };
        let all = Vec::from_iter(join_all(launches).await.into_iter().map(describe));
        Ok((StatusCode::CREATED, Json(all)).into_response())
    }

    async fn launch_fork(
        self: &Arc<Self>,
        source: &Record,
        id: Reply<String>,
        timeout: Option<u32>,
        default_timeout: u32,
    ) -> Reply<Arc<StoredSandbox>> {
        let Record { volumes, image, origin, requested, .. } = source.clone();
        let record =
            Record { id: id?, volumes, image, origin, ..Record::new(NewSandbox { timeout, ..requested })? };
        self.launch_new(record, timeout.unwrap_or(default_timeout)).await
    }
}

#[derive(Deserialize)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
}

pub fn list(server: &Server, uri: &Uri) -> Reply {
    let Filter { sandbox_id, name } = read_query(uri)?;
    let reference = name.as_deref().map(Reference::parse);
    let all = match &reference {
        Some(it) => Vec::from_iter(server.templates.catalog.find(&it.name)),
        None => server.templates.catalog.all(),
    };
    let wanted_tag = reference.and_then(|it| it.tag);
    let items = all.iter().filter_map(|template| {
        let is_wanted = |build: &Build| {
            let source = build.product.as_ref().and_then(|it| it.origin.source.as_ref());
            source.is_some() && (sandbox_id.is_none() || source == sandbox_id.as_ref())
        };
        let mut tags =
            template.tags.iter().rev().filter(|it| wanted_tag.as_ref().is_none_or(|tag| it.tag == *tag));
        let latest = tags.find(|it| template.build(&it.build).is_ok_and(is_wanted))?;
        Some((latest.created, template.id.as_str(), describe(template, &latest.tag)))
    });
    page(items, uri)
}
