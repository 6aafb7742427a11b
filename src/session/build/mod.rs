//! Makes a native sandbox's image: pulls it, and builds what `--containerfile` and `--apt-package` ask for.

mod builder;
mod dockerfile;
mod expand;
mod mounts;
mod syntax;

use std::path::Path;
use std::sync::Arc;

use crate::backend::BoxFuture;
use crate::error::{Error, ErrorCode, Result};
use crate::host::read_bounded;
use crate::host::store::Store;
use crate::image::{Context, Filter, Image};
use crate::plan::{Plan, Reason, Rootfs, Sight, Storage, Target, Workspace};
use crate::policy::image::{Base, Containerfile, DEFAULT_PYTHON, apt_scripts, python_image};
use crate::policy::{Backend, Config, MAX_TEXT_BYTES, Policy, decode_text, paths};
use crate::progress::Progress;
use crate::sync::on_thread;
pub(crate) use builder::{Author, Builder, Reach, Run, Stage};
#[cfg(feature = "serve")]
pub(crate) use expand::expand_variables;

/// [`resolve`], if it has anything to do, for a caller who must know what takes so long.
pub(super) fn prepare(config: &Config, progress: Progress) -> Option<BoxFuture<'static, Result<()>>> {
    let config = is_needed(&config.policy).then(|| config.clone())?;
    Some(Box::pin(async move { resolve(&config, &progress).await.map(drop) }))
}

fn is_needed(policy: &Policy) -> bool {
    let recipe = &policy.image;
    policy.provider.backend == Backend::Native
        && recipe.stored.is_none()
        && (recipe.base != Base::Default || !recipe.apt_packages.is_empty())
}

/// The same config with its image stored, which it stays for as long as that is held. It must be the sandbox's own,
/// and not an install sandbox's, since it decides what a build may reach.
pub(crate) async fn resolve(config: &Config, progress: &Progress) -> Result<(Config, Option<Image>)> {
    if !is_needed(&config.policy) {
        return Ok((config.clone(), None));
    }
    let recipe = &config.policy.image;
    let builder = &Builder::new(config, Author::Operator, progress.clone())?;
    let pull = |reference: String| async move { builder.obtain(&reference, None).await };
    let (image, is_writable) = match &recipe.base {
        Base::Default => (pull(python_image(DEFAULT_PYTHON)).await?, false),
        Base::Python(version) => (pull(python_image(version)).await?, false),
        Base::Named(name) => (pull(name.clone()).await?, builder.is_writable_archive(name)),
        Base::Containerfile(file) => (Box::pin(from_file(config, file, progress)).await?, false),
    };
    let stored = |image: &Image| {
        config.derive(|policy| policy.with_stored_image(image.id(), is_writable || image.is_untrusted()))
    };
    let image = match &recipe.apt_packages[..] {
        [] => image,
        packages => {
            image.warning_if_found_as(&recipe.base.to_string()).into_iter().for_each(crate::operator::warn);
            Box::pin(with_packages(&stored(&image), image, packages, progress)).await?
        }
    };
    progress.finish();
    Ok((stored(&image), Some(image)))
}

async fn from_file(config: &Config, path: &Path, progress: &Progress) -> Result<Image> {
    let unreadable = || {
        Error::invalid(format!("--containerfile {}: it is no readable file of at most 1 MiB", path.display()))
    };
    // Its path had no link in it at the start.
    let bytes = read_bounded(path, MAX_TEXT_BYTES).filter(|_| paths::real(path).is_ok_and(|it| it == path));
    let file = Containerfile::parse(&decode_text("--containerfile", path, &bytes.ok_or_else(unreadable)?)?);
    let untrusted = config.policy.untrusted();
    let directory = path.parent().filter(|_| file.copies_files());
    let is_writable = untrusted.contains(path) || directory.is_some_and(|it| untrusted.overlaps(it));
    let author = if is_writable { Author::Sandbox } else { Author::Operator };

    let (policy, owned) = (config.policy.clone(), path.to_owned());
    let context = move || Context::beside(&owned, visible_files(&policy, author)?);
    let context = if directory.is_some() { Some(on_thread(context).await?) } else { None };
    let mut builder = Builder::new(config, author, progress.clone())?;
    if author == Author::Sandbox {
        builder.scope = format!("{path:?}");
    }
    let image = builder.finish(&dockerfile::build(&builder, path, &file, context).await?).await?;
    builder.images.describe(&image, &format!("containerfile:{}", path.display())).map(|()| image)
}

/// What a sandbox can write may copy only what that sandbox can read.
fn visible_files(policy: &Policy, author: Author) -> Result<Filter> {
    if author == Author::Operator {
        let Store { data, cache } = Store::locate()?;
        let own = [data, cache]
            .map(|it| paths::resolve_partly(&it))
            .map(|(it, found)| found.ok().map(|()| it.real));
        return Ok(Arc::new(move |path: &Path| !own.iter().flatten().any(|it| it == path)));
    }
    let target = Target { rootfs: Rootfs::Image, workspace: Workspace::Mounted, has_broker: false };
    let plan = Plan::new(policy, target, &mut Storage::dry())?;
    // A directory on the way to a grant shows only that.
    let grants: Vec<_> = policy.roots().map(|it| it.real.clone()).collect();
    Ok(Arc::new(move |path: &Path| {
        grants.iter().any(|it| it.starts_with(path) && it != path)
            || plan.sight(path).is_ok_and(|it| it.sight > Sight::Private && it.reason != Reason::System)
    }))
}

/// The download reaches what the user's own apt would. The packages' scripts then run with no network.
async fn with_packages(
    config: &Config,
    base: Image,
    packages: &[String],
    progress: &Progress,
) -> Result<Image> {
    let author = if config.policy.image.is_untrusted { Author::Sandbox } else { Author::Operator };
    let builder = Builder::new(config, author, progress.clone())?;
    let mut stage = builder.stage(Some(base))?;
    let own_config = stage.config.clone();
    stage.config.workdir.clear();
    let ([download, install], names) = (apt_scripts(packages), packages.join(" "));
    for (doing, script, reach) in
        [("downloading", download, Reach::Downloads), ("installing", install, Reach::Nothing)]
    {
        let argv = ["/bin/sh", "-c", &script].map(String::from).into();
        let step = builder.run(&mut stage, Run { argv, user: Some("0".into()), reach, ..Run::default() });
        builder.announced(format!("{doing} {names}"), step).await.map_err(|error| {
            let remedy = match error.to_string().contains("apt-get: not found") {
                true => "`apt_packages` needs an image of Debian's family",
                false => "check the packages' names",
            };
            let is_apts = error.code() == ErrorCode::InstallFailed;
            let error = if is_apts { error.advise(remedy) } else { error };
            error.within(format!("cannot install {names:.200}"))
        })?;
    }
    builder.finish(&Stage { config: own_config, ..stage }).await
}
