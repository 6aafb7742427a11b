//! Builds an image step by step, with no engine. Each step's result is stored under a digest of its inputs.
//!
//! A Dockerfile, `--apt-package` and the templates of `serve` are its front ends. A `RUN` is a sandbox whose upper
//! directory becomes the layer.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::error::{Error, ErrorCode, Result};
use crate::host::engine_settings::Login;
use crate::host::ids::IdMap;
use crate::host::store::Store;
use crate::image::{self, Access, Image, Images, Staged, Transfer};
use crate::policy::image::reference::Archive;
use crate::policy::{Config, Policy, paths};
use crate::progress::Progress;
use crate::sandbox::{Command, Exit, Sandbox};
use crate::session::packages::{follow, without_credentials};
use crate::sync::{lock, on_thread};

const TAIL_LINES: usize = 12;
const MAX_LINE_BYTES: usize = 4096;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Who has chosen a build's steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Author {
    /// Steps reach any public address too, and images come from anywhere.
    Operator,
    /// A caller, or a file that a sandbox can write. Steps get the policy's network and limits, and images are
    /// stored ones or come from `--allow-registry`.
    Sandbox,
}

/// What a command may connect to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Reach {
    Nothing,
    /// What the build's [`Author`] is due.
    #[default]
    Usual,
    /// What the user's own package manager would, unless a sandbox has had a hand in the image.
    Downloads,
}

/// A command, which gets the stage's variables and working directory.
#[derive(Clone, Default)]
pub(crate) struct Run {
    pub argv: Vec<String>,
    /// In place of the stage's.
    pub user: Option<String>,
    /// For this step alone. The stage's own win.
    pub variables: Vec<(String, String)>,
    pub reach: Reach,
    /// Files that are there for this step alone. What it writes to their targets is dropped.
    pub mounts: Vec<Transfer>,
}

/// An image in the making. What `ENV` or `USER` would do is done to `config`.
#[derive(Clone)]
pub(crate) struct Stage {
    pub image: Image,
    pub config: image::Config,
    /// From here on, steps are done anew even if their results are stored.
    pub force: bool,
}

/// Is given each line that a step prints.
pub(crate) type LogSink = Arc<dyn Fn(&str) + Send + Sync>;

/// Dropping a step's future ends the step, and stores nothing of it.
pub(crate) struct Builder {
    pub images: Images,
    pub progress: Progress,
    pub log: LogSink,
    /// Builds share their stored steps only within one. A step may have fetched what another may not.
    pub scope: String,
    config: Config,
    author: Author,
    has_stored: AtomicBool,
    /// What the operator is told if the present step is not stored.
    title: Mutex<Option<String>>,
}

impl Builder {
    /// `config` is that of the sandboxes that the image is for.
    pub fn new(config: &Config, author: Author, progress: Progress) -> Result<Self> {
        let images = Images::open(&Store::locate()?)?;
        Ok(Self {
            images,
            progress,
            log: Arc::new(|_| {}),
            scope: String::new(),
            config: config.clone(),
            author,
            has_stored: false.into(),
            title: None.into(),
        })
    }

    /// `login` takes the place of the user's stored one, if the image must be pulled.
    pub async fn obtain(&self, reference: &str, login: Option<Login>) -> Result<Image> {
        let policy = &self.config.policy;
        let access = match self.author {
            Author::Operator => Access::operator(&policy.untrusted()),
            Author::Sandbox => Access::limited(&policy.untrusted(), &policy.image.registries),
        };
        self.images.obtain(reference, &access.with_login(login), &self.progress).await
    }

    /// Whether it names a file or a directory that a sandbox can write.
    pub fn is_writable_archive(&self, reference: &str) -> bool {
        let path = Archive::parse(reference).and_then(|it| std::path::absolute(it.path).ok());
        path.is_some_and(|it| self.config.policy.untrusted().contains(&paths::resolve_partly(&it).0.real))
    }

    /// An image that a Dockerfile names. If a sandbox has had a hand in it, all that is made of it says so.
    pub async fn obtain_for_file(&self, reference: &str) -> Result<Image> {
        let image = self.obtain(reference, None).await?;
        image.warning_if_found_as(reference).into_iter().for_each(crate::operator::warn);
        if !self.is_writable_archive(reference) {
            return Ok(image);
        }
        let key = json!(["untrusted", image.id()]).to_string();
        match self.images.cached_step(&key)? {
            Some(marked) => Ok(marked),
            None => self.images.commit_step(&key, Some(&image), None, image.config().clone(), false),
        }
    }

    /// Reports `title` as progress, if `step` has work to do. A build that is all stored says nothing.
    pub async fn announced<T>(&self, title: String, step: impl Future<Output = T>) -> T {
        *lock(&self.title) = Some(title);
        let outcome = step.await;
        *lock(&self.title) = None;
        outcome
    }

    /// Starts from an image, or from nothing.
    pub fn stage(&self, base: Option<Image>) -> Result<Stage> {
        let image = match base {
            Some(image) => image,
            None => self.with_config(None, &image::Config::default())?,
        };
        if !image.config().has_root() {
            return Err(ErrorCode::Unsupported
                .because("nothing can be built on a snapshot that has no root file system of its own")
                .advise("take it of a native sandbox that has an --image"));
        }
        let mut config = image::Config { snapshot: None, ..image.config().clone() };
        if !config.env.iter().any(|(name, _)| name == "PATH") {
            config.set_variable("PATH", DEFAULT_PATH);
        }
        Ok(Stage { image, config, force: false })
    }

    pub async fn copy(&self, stage: &mut Stage, transfer: Transfer) -> Result<()> {
        let (hashed, base) = (transfer.clone(), stage.image.clone());
        let key = |digest: &str| self.key(&base, json!(["copy", digest]));
        let Some(staged) = self.claim(stage, &key(&on_thread(move || hashed.digest()).await?)).await? else {
            return Ok(());
        };
        let (below, files, is_untrusted) =
            (base.clone(), staged.path().join("files"), transfer.is_untrusted());
        let write = move || transfer.write(&below, &files).map(|done| (done, staged, files));
        let (done, staged, files) = on_thread(write).await?;
        self.store(stage, key(&done.digest), staged, files, is_untrusted).await
    }

    /// Makes a directory the stage's working one. Where it is missing, it is made for the stage's user.
    pub async fn change_directory(&self, stage: &mut Stage, path: &str) -> Result<()> {
        stage.config.workdir = stage.absolute(path).components().collect::<PathBuf>().display().to_string();
        let (target, owner) =
            (stage.config.workdir.clone(), Some(stage.config.user.clone()).filter(|it| !it.is_empty()));
        let key = self.key(&stage.image, json!(["directory", target, owner]));
        let Some(staged) = self.claim(stage, &key).await? else { return Ok(()) };
        let (base, files) = (stage.image.clone(), staged.path().join("files"));
        let make = move || match base.has_directory(target.as_ref())? {
            true => Ok(None),
            false => Transfer { target, owner, ..Transfer::default() }
                .write(&base, &files)
                .map(|_| Some((staged, files))),
        };
        match on_thread(make).await? {
            Some((staged, files)) => self.store(stage, key, staged, files, false).await,
            None => self.images.cache_step(&key, &stage.image),
        }
    }

    pub async fn run(&self, stage: &mut Stage, run: Run) -> Result<()> {
        self.run_step(stage, run, false).await.map(drop)
    }

    /// If it `keeps_mounts`, it returns an image that also has those as the step has left them, unless that has
    /// been cleaned away since.
    pub async fn run_step(&self, stage: &mut Stage, run: Run, keeps_mounts: bool) -> Result<Option<Image>> {
        let Run { argv, user, variables, reach, mounts } = run;
        let user = user.or(Some(stage.config.user.clone())).filter(|it| !it.is_empty()).unwrap_or("0".into());
        let variables = [variables, stage.config.env.clone()].concat();
        let (base, workdir, hashed) = (stage.image.clone(), stage.absolute("."), mounts.clone());
        let key = |mounts: &[String]| {
            self.key(&base, json!(["run", argv, user, variables, workdir, reach, mounts, keeps_mounts]))
        };
        let digests: Vec<String> = on_thread(move || hashed.iter().map(Transfer::digest).collect()).await?;
        let with_mounts = |digests: &[String]| format!("{} with its mounts", key(digests));
        let Some(staged) = self.claim(stage, &key(&digests)).await? else {
            return if keeps_mounts { self.images.cached_step(&with_mounts(&digests)) } else { Ok(None) };
        };
        let directory = staged.path().to_owned();

        let (images, below) = (self.images.clone(), base.clone());
        let (root, digests, targets) = on_thread(move || mount(&images, below, &mounts)).await?;
        let (is_operators, is_untrusted) = (self.author == Author::Operator, root.is_untrusted());
        let is_trusted = is_operators && !is_untrusted && !self.config.policy.image.is_untrusted;
        let policy = |policy: &Policy| {
            let step = match reach {
                Reach::Nothing => policy.for_offline_work(),
                Reach::Downloads if is_trusted => policy.for_download(),
                Reach::Downloads | Reach::Usual => policy.for_own_network(is_trusted),
            };
            let step = if is_trusted { step } else { step.with_limits_of(policy) };
            step.with_stored_image(root.id(), !is_trusted).for_build_step(&directory.join("step"))
        };
        let command = Command::from_argv(&argv).user(Some(&user)).cwd(&workdir).envs(variables.clone());
        let outcome = self.execute(self.config.derive(policy), command).await;

        let (upper, kept) = (directory.join("step/upper"), directory.join("files"));
        let (images, mounts_key) = (self.images.clone(), keeps_mounts.then(|| with_mounts(&digests)));
        let finish = move || {
            if targets.is_empty() {
                return outcome.map(|()| (upper, None));
            }
            let keep = |key: String| {
                images.commit_step(&key, Some(&root), Some(&upper), image::Config::default(), is_operators)
            };
            let whole = outcome
                .and_then(|()| IdMap::get().copy_layer(Some(&upper), &kept, &targets, &[]))
                .and_then(|()| mounts_key.map(keep).transpose());
            // The copies of the mounts go, also if the step has failed.
            let temporary = root.id().to_owned();
            drop(root);
            let removed = images.discard(&temporary);
            whole.and_then(|whole| removed.map(|()| (kept, whole)))
        };
        let (files, whole) = on_thread(finish).await?;
        self.store(stage, key(&digests), staged, files, is_untrusted).await.map(|()| whole)
    }

    /// The stage as an image, which is on the disk by then.
    pub async fn finish(&self, stage: &Stage) -> Result<Image> {
        let image = self.with_config(Some(&stage.image), &stage.config)?;
        if self.has_stored.swap(false, Ordering::Relaxed) {
            let images = self.images.clone();
            on_thread(move || images.flush()).await?;
        }
        Ok(image)
    }

    fn with_config(&self, base: Option<&Image>, config: &image::Config) -> Result<Image> {
        let key = json!(["config", base.map(Image::id), self.author, config]).to_string();
        match self.images.cached_step(&key)? {
            Some(image) => Ok(image),
            None => {
                self.images.commit_step(&key, base, None, config.clone(), self.author == Author::Operator)
            }
        }
    }

    fn key(&self, base: &Image, step: Value) -> String {
        json!([base.id(), self.author, self.scope, step]).to_string()
    }

    /// Takes the stored result, if there is one. Or else returns room to make it in, which no other build has for
    /// the same step.
    async fn claim(&self, stage: &mut Stage, key: &str) -> Result<Option<Staged>> {
        let stored = || if stage.force { Ok(None) } else { self.images.cached_step(key) };
        let (found, staged) = match stored()? {
            Some(image) => (Some(image), None),
            None => {
                lock(&self.title).take().into_iter().for_each(|title| self.progress.report(title));
                let (images, key) = (self.images.clone(), key.to_owned());
                let staged = on_thread(move || images.stage_step(&key)).await?;
                (stored()?, Some(staged))
            }
        };
        let Some(image) = found else { return Ok(staged) };
        stage.image = image;
        Ok(None)
    }

    /// `is_untrusted` says that of what the step has read, apart from the stage's image.
    async fn store(
        &self,
        stage: &mut Stage,
        key: String,
        staged: Staged,
        files: PathBuf,
        is_untrusted: bool,
    ) -> Result<()> {
        let (images, base, is_trusted) =
            (self.images.clone(), stage.image.clone(), self.author == Author::Operator && !is_untrusted);
        self.has_stored.store(true, Ordering::Relaxed);
        stage.image = on_thread(move || {
            let _staged = staged;
            images.commit_step(&key, Some(&base), Some(&files), image::Config::default(), is_trusted)
        })
        .await?;
        Ok(())
    }

    /// Fails with the end of what the command printed, and what the gateway refused it.
    async fn execute(&self, config: Config, command: Command) -> Result<()> {
        let sandbox = Box::pin(Sandbox::launch(config)).await?;
        let (mut tail, mut line) = (VecDeque::<String>::new(), Vec::<u8>::new());
        let mut take = |line: &mut Vec<u8>| {
            let text = String::from_utf8_lossy(line).trim_end().to_owned();
            (self.log)(&text);
            tail.extend(Some(format!("{:.300}", without_credentials(&text))).filter(|it| !it.is_empty()));
            tail.drain(..tail.len().saturating_sub(TAIL_LINES));
            line.clear();
        };
        let output = |bytes: &[u8]| {
            for part in bytes.split_inclusive(|byte| *byte == b'\n') {
                line.extend(part);
                if line.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                    take(&mut line);
                }
            }
        };
        let exit = match sandbox.spawn(command.has_input(false).merge_stderr()).await {
            Ok(process) => follow(process, &[], output).await,
            Err(error) => Err(Error::from(error)),
        };
        if !line.is_empty() {
            take(&mut line);
        }
        let warnings = sandbox.take_warnings().await;
        sandbox.end(Sandbox::CLOSED).await;
        match exit? {
            Exit::Code(0) => Ok(()),
            exit => {
                let said: Vec<_> =
                    tail.into_iter().chain(warnings.iter().map(|it| format!("({it})"))).collect();
                let colon = if said.is_empty() { "" } else { ": " };
                Err(ErrorCode::InstallFailed.because(format!(
                    "it exited with {}{colon}{}",
                    exit.code(),
                    said.join(" | ")
                )))
            }
        }
    }
}

impl Stage {
    /// A relative path starts at the working directory.
    pub fn absolute(&self, path: &str) -> PathBuf {
        paths::normalize(&Path::new("/").join(&self.config.workdir).join(path))
    }
}

/// An image with the mounts' files as one more layer each, with their digests and real targets.
fn mount(
    images: &Images,
    mut image: Image,
    mounts: &[Transfer],
) -> Result<(Image, Vec<String>, Vec<PathBuf>)> {
    let (mut digests, mut targets) = (Vec::new(), Vec::new());
    for transfer in mounts {
        let staged = images.stage()?;
        let files = staged.path().join("files");
        let done = transfer.write(&image, &files)?;
        let above = images.commit_above(&image, &files, !transfer.is_untrusted())?;
        let below = std::mem::replace(&mut image, above).id().to_owned();
        if !targets.is_empty() {
            images.discard(&below)?;
        }
        digests.push(done.digest);
        targets.push(done.target);
    }
    Ok((image, digests, targets))
}
