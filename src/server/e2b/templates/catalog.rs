//! The templates and snapshots that callers have made, as they are stored.
//!
//! In the server's state directory, `templates/ID.json` is a [`Template`], and `build-logs/BUILD.json` has a finished
//! build's log entries. `snapshots/BUILD/` is a copy of a sandbox's `files/ID/`, for a snapshot that is no image, and
//! is deleted if no template has that build. A build that is not `finished` when a server starts has failed. Images,
//! uploads and cached steps are in the image store.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::super::reply::{Refusal, Reply};
use super::super::start::Start;
use super::super::state::{Kind, StateDirectory};
use crate::error::Result;
use crate::host::{as_uuid, random_hex};
use crate::sync::lock;

pub const DEFAULT_TAG: &str = "default";
const MAX_NAME_BYTES: usize = 128;

pub struct Catalog {
    state: Arc<StateDirectory>,
    by_id: Mutex<BTreeMap<String, Arc<Template>>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Template {
    pub id: String,
    /// A snapshot may have none.
    pub name: Option<String>,
    pub created: Timestamp,
    pub updated: Timestamp,
    /// Oldest first, as are the tags.
    pub builds: Vec<Build>,
    pub tags: Vec<Tag>,
    pub spawn_count: u64,
    pub last_spawned: Option<Timestamp>,
    /// It stands for a template of the config file, or a built-in one.
    #[serde(skip)]
    pub is_operators: bool,
}

/// One assignment. The earlier ones of a tag count while the later ones' builds are not ready.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tag {
    pub tag: String,
    pub build: String,
    pub created: Timestamp,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Build {
    pub id: String,
    pub status: Status,
    pub created: Timestamp,
    pub finished: Option<Timestamp>,
    pub sizes: Sizes,
    pub reason: Option<Reason>,
    /// Present once it is ready.
    pub product: Option<Product>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Error,
}

/// What its sandboxes get unless they ask. Each is absent for the server's own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sizes {
    #[serde(rename = "cpuCount")]
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    #[serde(rename = "maxCpuCount")]
    pub max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mb: Option<u32>,
}

/// Why a build has failed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reason {
    pub message: String,
    /// `base`, `finalize`, or a step's number from 1.
    pub step: String,
}

/// What a sandbox is made from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Product {
    /// The id of a stored image. Absent for the server's own root file system.
    pub image: Option<String>,
    /// The image was made for this build, and goes with it.
    pub owns_image: bool,
    pub disk_size_mb: u64,
    /// The state directory has a copy of a sandbox's own files, under the build's id.
    pub has_files: bool,
    /// Those of a snapshot's source. A template's are in its image.
    pub env_vars: BTreeMap<String, String>,
    pub origin: Origin,
}

/// What a sandbox keeps of its template, so that it starts again without that.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub template_id: String,
    pub name: Option<String>,
    /// The operator's template whose settings apply.
    pub settings: String,
    /// The image takes the place of those settings' Python packages.
    pub has_own_packages: bool,
    /// The id of the sandbox, if this is a snapshot of one.
    pub source: Option<String>,
    /// This and the directory are for the calls that name none.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub start: Option<Start>,
    /// What its steps have set, but `PATH`. They may be secrets, so they are for builds and not for commands.
    #[serde(default)]
    pub variables: Vec<(String, String)>,
}

/// A template's id or name, and what follows the colon.
pub struct Reference {
    pub name: String,
    pub tag: Option<String>,
}

impl Reference {
    /// All callers of a server are one team, so `TEAM/` before a name means nothing.
    pub fn parse(text: &str) -> Self {
        let (name, tag) = text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        let name = name.split_once('/').map_or(name, |(_, name)| name);
        Self { name: name.trim().into(), tag: tag.map(|it| it.trim().to_lowercase()) }
    }

    pub fn missing(&self) -> Refusal {
        Refusal::new(StatusCode::NOT_FOUND, format!("template '{:.100}' not found", self.name))
    }
}

fn checked(what: &str, text: &str, marks: &str) -> Reply<String> {
    let text = text.trim().to_lowercase();
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&text.len()) {
        return Ok(text);
    }
    Err(Refusal::invalid(format!(
        "invalid {what} {text:.140?}: it is 1 to {MAX_NAME_BYTES} letters, digits and `{marks}`"
    )))
}

pub fn checked_name(name: &str) -> Reply<String> {
    checked("template name", name, "_-")
}

/// Without repeats.
pub fn checked_tags<'a>(tags: impl IntoIterator<Item = &'a String>) -> Reply<Vec<String>> {
    let mut all = Vec::new();
    for tag in tags {
        let tag = checked("tag", tag, "._-")?;
        let lengths = tag.split('-').map(str::len);
        if lengths.eq([8, 4, 4, 4, 12]) && tag.chars().all(|it| it == '-' || it.is_ascii_hexdigit()) {
            return Err(Refusal::invalid(format!("invalid tag {tag:?}: a UUID there names a build")));
        }
        if !all.contains(&tag) {
            all.push(tag);
        }
    }
    Ok(all)
}

impl Build {
    /// The SDKs take no other id than a UUID.
    pub fn new(sizes: Sizes) -> Result<Self> {
        Ok(Self { id: as_uuid(&random_hex(16)?), created: Timestamp::now(), sizes, ..Self::default() })
    }

    pub fn finish(&mut self, outcome: Result<Product, Reason>) {
        self.status = if outcome.is_ok() { Status::Ready } else { Status::Error };
        (self.reason, self.product) = (outcome.clone().err(), outcome.ok());
        self.finished = Some(Timestamp::now());
    }
}

impl Template {
    pub fn build(&self, id: &str) -> Reply<&Build> {
        self.builds.iter().find(|it| it.id == id).ok_or_else(|| no_build(id))
    }

    pub fn build_mut(&mut self, id: &str) -> Reply<&mut Build> {
        self.builds.iter_mut().find(|it| it.id == id).ok_or_else(|| no_build(id))
    }

    /// The builds that have had a tag, the latest to get it first.
    pub fn tagged<'a>(&'a self, tag: &'a str) -> impl Iterator<Item = &'a Build> {
        self.tags
            .iter()
            .rev()
            .filter(move |it| it.tag == tag)
            .filter_map(move |it| self.build(&it.build).ok())
    }

    /// The ready build that a tag or a build's id stands for.
    pub fn ready<'a>(&'a self, tag: Option<&'a str>) -> Reply<(&'a Build, &'a Product)> {
        let tag = tag.unwrap_or(DEFAULT_TAG);
        let found =
            self.tagged(tag).chain(self.build(tag).ok()).find_map(|it| Some((it, it.product.as_ref()?)));
        found.ok_or_else(|| {
            let message = format!("tag '{tag:.140}' does not exist for template '{}'", self.shown_name());
            Refusal::new(StatusCode::NOT_FOUND, message)
        })
    }

    pub fn assign(&mut self, build: &str, tags: &[String]) {
        self.tags.retain(|it| it.build != build || !tags.contains(&it.tag));
        let created = Timestamp::now();
        self.tags.extend(tags.iter().map(|tag| Tag { tag: tag.clone(), build: build.into(), created }));
    }

    pub fn shown_name(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.id)
    }

    pub fn products(&self) -> impl Iterator<Item = &Product> {
        self.builds.iter().filter_map(|it| it.product.as_ref())
    }

    /// None of its builds is from steps.
    pub fn is_snapshot(&self) -> bool {
        self.builds.iter().all(|build| build.product.as_ref().is_some_and(|it| it.origin.source.is_some()))
    }
}

fn no_build(id: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format!("the build {id:.64} was not found"))
}

fn find_in<'a>(all: &'a BTreeMap<String, Arc<Template>>, name: &str) -> Option<&'a Arc<Template>> {
    let name = name.to_lowercase();
    all.get(&name).or_else(|| all.values().find(|it| it.name.as_ref() == Some(&name)))
}

impl Catalog {
    /// The builds that were under way have ended with their server.
    pub fn open(state: &Arc<StateDirectory>) -> Self {
        let mut by_id = BTreeMap::new();
        for mut template in state.read_all::<Template>(Kind::Templates) {
            for build in template.builds.iter_mut().filter(|it| it.finished.is_none()) {
                let message = "the server was stopped during the build; build it again".into();
                build.finish(Err(Reason { message, step: "base".into() }));
            }
            by_id.insert(template.id.clone(), Arc::new(template));
        }
        Self { state: state.clone(), by_id: by_id.into() }
    }

    pub fn all(&self) -> Vec<Arc<Template>> {
        lock(&self.by_id).values().cloned().collect()
    }

    /// By its id or its name.
    pub fn find(&self, name: &str) -> Option<Arc<Template>> {
        find_in(&lock(&self.by_id), name).cloned()
    }

    /// Adds a build to the template of that name, which is made if there is none.
    pub fn add(&self, name: Option<&str>, build: Build, tags: &[String]) -> Reply<Arc<Template>> {
        let mut all = lock(&self.by_id);
        let mut template = match name.and_then(|name| find_in(&all, name)) {
            Some(known) => Template::clone(known),
            None => Template {
                id: random_hex(10)?,
                name: name.map(String::from),
                created: build.created,
                ..Template::default()
            },
        };
        template.assign(&build.id, tags);
        template.builds.push(build);
        self.store(&mut all, template)
    }

    /// Nothing changes unless it could be stored.
    pub fn change<T>(&self, id: &str, change: impl FnOnce(&mut Template) -> Reply<T>) -> Reply<T> {
        let mut all = lock(&self.by_id);
        let mut template = Template::clone(all.get(id).ok_or_else(|| Reference::parse(id).missing())?);
        let outcome = change(&mut template)?;
        self.store(&mut all, template).map(|_| outcome)
    }

    /// If the disk does not take this, callers are still told that the build has failed.
    pub fn finish(&self, id: &str, build: &str, outcome: Result<Product, Reason>) -> Reply<()> {
        let stored = self.change(id, |template| template.build_mut(build).map(|it| it.finish(outcome)));
        if let Err(refusal) = &stored
            && let Some(template) = lock(&self.by_id).get_mut(id)
            && let Ok(build) = Arc::make_mut(template).build_mut(build)
        {
            build.finish(Err(Reason { message: refusal.message.clone(), step: "finalize".into() }));
        }
        stored
    }

    fn store(&self, all: &mut BTreeMap<String, Arc<Template>>, template: Template) -> Reply<Arc<Template>> {
        let template = Arc::new(Template { updated: Timestamp::now(), ..template });
        self.state.write(Kind::Templates, &template.id, &*template)?;
        all.insert(template.id.clone(), template.clone());
        Ok(template)
    }

    pub fn remove(&self, id: &str) -> Result<Option<Arc<Template>>> {
        let mut all = lock(&self.by_id);
        self.state.remove(Kind::Templates, id).map(|()| all.remove(id))
    }

    /// This is stored with the next change, or by [`Self::store_counts`], so that a creation writes nothing here.
    pub fn count_spawn(&self, id: &str) {
        if let Some(template) = lock(&self.by_id).get_mut(id).map(Arc::make_mut) {
            template.spawn_count += 1;
            template.last_spawned = Some(Timestamp::now());
        }
    }

    pub fn store_counts(&self) {
        for template in lock(&self.by_id).values().filter(|it| it.last_spawned > Some(it.updated)) {
            self.state
                .write(Kind::Templates, &template.id, &**template)
                .unwrap_or_else(crate::operator::warn);
        }
    }
}
