//! Finds an image in the engine, and pulls it where it is missing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::api::{escaped, target, text};
use super::engine::Engine;
use super::{build, credentials};
use crate::backend::guest_program::Program;
use crate::error::{ErrorCode, Result};
use crate::plan::Variables;
use crate::policy::image::{Base, DEFAULT_PYTHON, Recipe, python_image};
use crate::policy::paths::Untrusted;
use crate::progress::Progress;
use crate::sync::lock;

const REPORT_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Image {
    pub id: String,
    pub variables: Variables,
    name: String,
    platform: (String, String),
}

impl Image {
    pub fn check_architecture(&self, guest: &Program) -> Result<()> {
        let (name, (system, architecture), ours) = (&self.name, &self.platform, guest.architecture);
        if system == "linux" && architecture == ours {
            return Ok(());
        }
        Err(ErrorCode::Unsupported
            .because(format!("the image {name} is for the architecture {system}/{architecture}, and the guest for linux/{ours}"))
            .advise(format!("use an image for {ours}, or give a guest for {architecture} with --guest-binary")))
    }
}

pub(super) async fn obtain(
    engine: &Engine,
    recipe: &Recipe,
    untrusted: &Untrusted,
    progress: &Progress,
) -> Result<Image> {
    #[cfg(feature = "images")]
    let saved = crate::backend::stored::for_engine(recipe, engine.kind.name())?.map(|(_, id)| id);
    #[cfg(not(feature = "images"))]
    let saved: Option<String> = None;
    let base = match (&recipe.base, saved) {
        (_, Some(id)) => find(engine, &id).await?.ok_or_else(|| {
            ErrorCode::NotFound
                .because(format!(
                    "{} no longer has the root of the snapshot {}",
                    engine.kind.name(),
                    recipe.base
                ))
                .advise("take it again")
        })?,
        (Base::Default, _) => pulled(engine, &python_image(DEFAULT_PYTHON), progress).await?,
        (Base::Python(version), _) => pulled(engine, &python_image(version), progress).await?,
        (Base::Named(name), _) => pulled(engine, name, progress).await?,
        (Base::Containerfile(file), _) => build::from_file(engine, file, untrusted, progress).await?,
    };
    match &recipe.apt_packages[..] {
        [] => Ok(base),
        packages => build::with_packages(engine, &base, packages, progress).await,
    }
}

/// The image of that name, which `make` is asked for only if it is missing and nobody else is making it.
pub(super) async fn once(
    engine: &Engine,
    name: &str,
    make: impl Future<Output = Result<()>>,
) -> Result<Image> {
    type Turn = tokio::sync::Mutex<()>;
    static MAKING: Mutex<Vec<(String, Weak<Turn>)>> = Mutex::new(Vec::new());
    if let Some(image) = find(engine, name).await? {
        return Ok(image);
    }
    let turn = {
        let mut making = lock(&MAKING);
        making.retain(|(_, turn)| turn.strong_count() > 0);
        let turn = making
            .iter()
            .find(|(other, _)| other == name)
            .and_then(|(_, turn)| turn.upgrade())
            .unwrap_or_default();
        making.push((name.into(), Arc::downgrade(&turn)));
        turn
    };
    let _turn = turn.lock().await;
    if find(engine, name).await?.is_none() {
        make.await?;
    }
    find(engine, name).await?.ok_or_else(|| {
        ErrorCode::BackendUnavailable
            .because(format!("{} reported no failure, but has no image {name}", engine.kind.name()))
    })
}

async fn find(engine: &Engine, name: &str) -> Result<Option<Image>> {
    let found = match engine.api.get(&format!("/images/{}/json", escaped(name))).await {
        Err(error) if error.status() == Some(404) => return Ok(None),
        other => other.map_err(|error| engine.failed(&format!("inspect the image {name}"), error))?,
    };
    let entries = found["Config"]["Env"].as_array().into_iter().flatten();
    let variables = entries.filter_map(|entry| text(entry).split_once('='));
    Ok(Some(Image {
        id: found["Id"].as_str().unwrap_or(name).into(),
        variables: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        name: name.into(),
        platform: (text(&found["Os"]).into(), text(&found["Architecture"]).into()),
    }))
}

pub(super) async fn pulled(engine: &Engine, name: &str, progress: &Progress) -> Result<Image> {
    once(engine, name, pull(engine, name, progress)).await
}

async fn pull(engine: &Engine, name: &str, progress: &Progress) -> Result<()> {
    progress.report(format!("pulling the image {name}"));
    // Without a tag, Docker would pull them all.
    let has_version = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    let tagged: String = if has_version { name.into() } else { format!("{name}:latest") };
    let create = target("/images/create", &[("fromImage", tagged.as_str())]);
    let login = credentials::for_image(engine, name).await;
    let login = login.as_deref().map(|login| ("x-registry-auth", login));
    let (mut layers, mut reported) = (HashMap::<String, (u64, u64)>::new(), Instant::now());
    let failed = |error| {
        engine.failed(&format!("pull the image {name}"), error).advise(format!(
            "check the name given to --image, and for a private one run `{} login`",
            engine.kind.name()
        ))
    };
    let mut reports = engine.api.follow(&create, login.as_slice(), Vec::new()).await.map_err(failed)?;
    while let Some(report) = reports.next().await.map_err(failed)? {
        if report["status"] == "Downloading" {
            let bytes = |field: &str| report["progressDetail"][field].as_u64().unwrap_or_default();
            layers.insert(text(&report["id"]).to_owned(), (bytes("current"), bytes("total")));
        }
        if reported.elapsed() > REPORT_INTERVAL {
            let (done, all) = layers.values().fold((0u64, 0u64), |sum, layer| {
                (sum.0.saturating_add(layer.0), sum.1.saturating_add(layer.1))
            });
            progress.report(format!(
                "pulling the image {name}: {} of {} MB",
                done / 1_000_000,
                all / 1_000_000
            ));
            reported = Instant::now();
        }
    }
    progress.report(format!("pulled the image {name}"));
    Ok(())
}
