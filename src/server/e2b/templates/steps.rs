//! Makes a template's image from its recipe, with what E2B adds before and after the steps.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::super::Server;
use super::super::reply::{Refusal, Reply};
use super::super::start::Start;
use super::super::user::{HOME, home_in};
use super::catalog::{Build, Origin, Product, Reference};
use super::ecr::AwsKey;
use super::log::{Level, Log};
use super::lookup::BASE;
use super::uploads;
use crate::error::{Error, ErrorCode, Result};
use crate::host::engine_settings::Login;
use crate::host::ids::IdMap;
use crate::host::toolchains::pip::Index;
use crate::image::{Access, Image, Source, Transfer};
use crate::plan::{OWN_PROGRAMS, RESTORE_PATH, USER};
use crate::policy::{Config, Request, check_variable};
use crate::progress::Progress;
use crate::session::build::{Author, Builder, Reach, Run, Stage, resolve};
use crate::sync::on_thread;

/// What E2B's own templates lie on, and so ours where their settings name no image.
const BASE_IMAGE: &str = "e2bdev/base";
const ROOT: &str = "root";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum Registry {
    #[serde(rename = "registry")]
    Basic {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws(AwsKey),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Step {
    r#type: String,
    args: Vec<String>,
    force: Option<bool>,
    files_hash: Option<String>,
}

impl Registry {
    async fn login(&self, image: &str, config: &Config) -> Result<Login> {
        match self {
            Self::Basic { username, password } => {
                Ok(Login { user: username.clone(), secret: password.clone() })
            }
            Self::Gcp { service_account_json } => {
                Ok(Login { user: "_json_key".into(), secret: service_account_json.clone() })
            }
            Self::Aws(key) => {
                let access = Access::limited(&config.policy.untrusted(), &config.policy.image.registries);
                key.login(image, &access).await
            }
        }
    }
}

/// A template in the making.
struct Draft<'a> {
    builder: Builder,
    stage: Stage,
    /// Its user and directory are the present ones.
    origin: Origin,
    template_id: &'a str,
}

/// Also returns the image, which stays for as long as it is held.
pub async fn perform(
    server: &Server,
    template_id: &str,
    build: &Build,
    recipe: &Recipe,
    log: &Log,
) -> Reply<(Product, Option<Image>)> {
    let parent = match (&recipe.from_template, &recipe.from_image) {
        (Some(name), None) => parent_of(server, name, log)?,
        (None, Some(name)) => {
            log.add(Level::Info, format!("[base] FROM {name}"));
            Product { origin: Origin { settings: BASE.into(), ..Origin::default() }, ..Product::default() }
        }
        _ => return Err(Refusal::invalid("give one of `fromImage` and `fromTemplate`")),
    };
    let mut origin = Origin { source: None, ..parent.origin };
    if recipe.from_image.is_none() && parent.image.is_none() && recipe.steps.is_empty() {
        origin.start = start_of(recipe, &origin);
        return Ok((Product { origin, ..Product::default() }, None));
    }
    let request = Request { image: parent.image.clone(), ..server.settings_of(&origin.settings)? };
    let config = server.fleet.config().for_request(&build.sizes.limit(request), &[])?;
    let progress = Progress::quiet();
    let mut builder = Builder::new(&config, Author::Sandbox, progress.clone())?;
    // Another server's callers may have another network.
    builder.scope = format!("{:?}", server.state.path());
    let lines = log.clone();
    builder.log = Arc::new(move |line: &str| lines.output(line));

    let base = async {
        let image = match &recipe.from_image {
            Some(name) => {
                let is_stored = builder.images.find(name)?.is_some();
                let login = match &recipe.from_image_registry {
                    Some(registry) if !is_stored => Some(registry.login(name, &config).await?),
                    _ => None,
                };
                return Ok(builder.obtain(name, login).await?);
            }
            None => match resolve(&config, &progress).await?.1 {
                Some(image) => image,
                None => builder.obtain(BASE_IMAGE, None).await?,
            },
        };
        match origin.has_own_packages || config.policy.packages.is_empty() {
            true => Ok::<_, Refusal>(image),
            false => Ok(with_packages(&config, image, &builder.scope, log).await?),
        }
    };
    let base = reporting(&progress, log, Box::pin(base)).await?;
    let stage = Stage { force: recipe.force == Some(true), ..builder.stage(Some(base))? };
    let origin = Origin { has_own_packages: true, ..origin };
    let mut draft = Draft { builder, stage, origin, template_id };
    draft.prepare(&config).await.map_err(|error| error.within("cannot set the image up"))?;
    let images_variables = draft.stage.config.env.clone();
    for (name, value) in &draft.origin.variables {
        draft.stage.config.set_variable(name, value);
    }

    for (number, step) in (1..).zip(&recipe.steps) {
        log.begin(number);
        let title = format!("[{number}/{}] {}", recipe.steps.len(), step.title());
        log.add(Level::Info, &title);
        draft.stage.force |= step.force == Some(true);
        progress.finish();
        Box::pin(draft.apply(step, title)).await?;
        if progress.latest().is_none() && matches!(step.r#type.as_str(), "RUN" | "COPY") {
            log.add(Level::Info, "CACHED");
        }
    }
    log.begin("finalize");
    draft.restore_variables(images_variables);
    let image = draft.finish(&build.id).await?;
    let origin = Origin { start: start_of(recipe, &draft.origin), ..draft.origin };
    Ok((Product::of(&image, origin), Some(image)))
}

impl Product {
    /// For an image that was made for it.
    pub fn of(image: &Image, origin: Origin) -> Self {
        let disk_size_mb = image.layers().iter().map(|it| it.bytes).sum::<u64>().div_ceil(1 << 20);
        Self { image: Some(image.id().into()), owns_image: true, disk_size_mb, origin, ..Self::default() }
    }
}

fn parent_of(server: &Server, name: &str, log: &Log) -> Reply<Product> {
    log.add(Level::Info, format!("[base] FROM TEMPLATE {name}"));
    let reference = Reference::parse(name);
    let product = server.template(&reference)?.ready(reference.tag.as_deref())?.1.clone();
    if product.has_files {
        return Err(Refusal::invalid(format!(
            "nothing can be built on the snapshot '{name}', since its sandbox had no root file system to itself; \
             take it of one from a built template"
        )));
    }
    Ok(product)
}

/// A template inherits each of the two commands, unless it has its own.
fn start_of(recipe: &Recipe, origin: &Origin) -> Option<Start> {
    let given = |it: &Option<String>| it.clone().filter(|it| !it.trim().is_empty());
    let (command, ready) = (given(&recipe.start_cmd), given(&recipe.ready_cmd));
    match origin.start.clone().filter(|_| command.is_none()) {
        Some(inherited) => Some(Start { ready: ready.or(inherited.ready.clone()), ..inherited }),
        None if command.is_none() && ready.is_none() => None,
        None => Some(Start {
            command,
            ready,
            user: origin.user.clone(),
            workdir: origin.workdir.clone(),
            variables: origin.variables.clone(),
        }),
    }
}

/// Copies to the log what `work` reports meanwhile.
async fn reporting<T>(progress: &Progress, log: &Log, work: impl Future<Output = T>) -> T {
    let copy = async {
        let mut lines = progress.follow();
        loop {
            log.add(Level::Info, lines.next().await);
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = copy => never,
    }
}

/// Puts the operator's Python packages into the image, where later steps find them and can add to them. All
/// templates on these settings share the layer.
async fn with_packages(config: &Config, base: Image, scope: &str, log: &Log) -> Result<Image> {
    let is_trusted = !base.is_untrusted();
    let mut builder =
        Builder::new(config, if is_trusted { Author::Operator } else { Author::Sandbox }, Progress::quiet())?;
    if !is_trusted {
        builder.scope = scope.into();
    }
    let lines = log.clone();
    builder.log = Arc::new(move |line: &str| lines.output(line));
    let (mut stage, packages) = (builder.stage(Some(base))?, &config.policy.packages);
    log.add(Level::Info, format!("[base] installing the template's {} Python packages", packages.len()));
    let mut variables = vec![("PIP_BREAK_SYSTEM_PACKAGES".to_owned(), "1".to_owned())];
    if is_trusted {
        let index = Index::read(&config.policy.untrusted()).settings;
        let own = index.iter().filter(|(name, _)| name.ends_with("index-url") || **name == "trusted-host");
        variables.extend(
            own.map(|(name, it)| (format!("PIP_{}", name.to_uppercase().replace('-', "_")), it.clone())),
        );
    }
    // No package's code runs where the user's own network is in reach.
    let pip = "python3 -m pip install --no-cache-dir --disable-pip-version-check --only-binary=:all: --";
    let argv = pip.split(' ').map(String::from).chain(packages.iter().cloned()).collect();
    let install = Run { argv, user: Some("0".into()), variables, reach: Reach::Downloads, ..Run::default() };
    builder
        .run(&mut stage, install)
        .await
        .map_err(|error| error.within("cannot install the Python packages"))?;
    builder.finish(&stage).await
}

impl Step {
    /// Without the values of variables.
    fn title(&self) -> String {
        let stride = if matches!(self.r#type.as_str(), "ENV" | "ARG") { 2 } else { 1 };
        let shown = self.args.iter().step_by(stride).filter(|it| !it.is_empty()).map(String::as_str);
        format!("{:.20} {:.1000}", self.r#type, Vec::from_iter(shown).join(" "))
    }
}

impl Draft<'_> {
    fn user(&self) -> &str {
        self.origin.user.as_deref().unwrap_or(USER)
    }

    /// Runs a script of ours as root. Unless it is `online`, it has no network.
    async fn script(&mut self, script: &str, arguments: &[&str], online: bool) -> Result<()> {
        let argv =
            ["/bin/sh", "-ec", script, "sh"].iter().chain(arguments).map(|it| it.to_string()).collect();
        let reach = if online { Reach::Usual } else { Reach::Nothing };
        self.builder.run(&mut self.stage, Run { argv, user: Some("0".into()), reach, ..Run::default() }).await
    }

    async fn prepare(&mut self, config: &Config) -> Result<()> {
        (self.stage.config.user, self.stage.config.workdir) = Default::default();
        let network = &config.policy.network;
        // Each is a part of the step's key, so what could not be fetched is tried again under other rules.
        let hosts = Vec::from_iter(
            network.rules.iter().map(ToString::to_string).chain(network.open.then(|| "*".into())),
        );
        let script = concat!("(\n", include_str!("tools.sh"), ")\n", include_str!("prepare.sh"));
        self.script(script, &[&hosts.join(" "), RESTORE_PATH], true).await
    }

    async fn apply(&mut self, step: &Step, title: String) -> Result<()> {
        let args = Vec::from_iter(step.args.iter().map(String::as_str));
        match (step.r#type.as_str(), &args[..]) {
            ("RUN", [command, user @ ..]) => {
                self.run(command, user.first().copied().filter(|it| !it.is_empty()), title).await
            }
            ("ENV" | "ARG", pairs) if pairs.len() % 2 == 0 => self.set_variables(pairs).await,
            ("WORKDIR", [path]) => {
                self.stage.config.workdir = self.origin.workdir.clone().unwrap_or_default();
                self.stage.config.user = self.user().into();
                self.builder.change_directory(&mut self.stage, path).await?;
                self.origin.workdir = Some(std::mem::take(&mut self.stage.config.workdir));
                Ok(())
            }
            ("USER", [user, ..]) => self.set_user(user).await,
            ("COPY", [source, target, rest @ ..]) => {
                let given = |at: usize| rest.get(at).copied().filter(|it| !it.is_empty());
                let transfer = self.transfer(step, source, target, given(0), given(1)).await?;
                let copied =
                    self.builder.announced(title, self.builder.copy(&mut self.stage, transfer)).await;
                copied.map_err(|error| error.within(format!("failed to copy '{source:.200}'")))
            }
            _ => Err(Error::invalid(format!("{:.200} is no step", step.title()))
                .advise("there are RUN, COPY, WORKDIR, USER, and ENV and ARG with pairs")),
        }
    }

    async fn run(&mut self, command: &str, user: Option<&str>, title: String) -> Result<()> {
        let (mut user, mut variables) = (user.unwrap_or(self.user()).to_owned(), Vec::new());
        // With one id, every command is root.
        if user == USER && !IdMap::get().has_range() {
            user = ROOT.into();
            variables = [("HOME", HOME), ("USER", USER), ("LOGNAME", USER)]
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .to_vec();
        }
        let directory = self.origin.workdir.as_deref().unwrap_or_default();
        let argv = ["/bin/sh", "-c", include_str!("run.sh"), "sh", OWN_PROGRAMS, directory, command]
            .map(String::from);
        let run = Run { argv: argv.into(), user: Some(user.clone()), variables, ..Run::default() };
        let outcome = self.builder.announced(title, self.builder.run(&mut self.stage, run)).await;
        // In E2B's words, which programs match.
        outcome.map_err(|error| {
            let error =
                match error.code() == ErrorCode::NotFound && error.to_string().contains("no account") {
                    true => error
                        .within(format!("command failed: unauthenticated: invalid username: '{user:.64}'")),
                    false => error,
                };
            error.within(format!("failed to run command '{command:.500}'"))
        })
    }

    /// All the values of one step see the variables as they were before it.
    async fn set_variables(&mut self, pairs: &[&str]) -> Result<()> {
        let home =
            if pairs.iter().any(|it| it.contains("HOME")) { self.home().await? } else { String::new() };
        let before = [vec![("HOME".to_owned(), home)], self.stage.config.env.clone()].concat();
        for pair in pairs.chunks_exact(2) {
            let value = crate::session::build::expand_variables(pair[1], &before)?;
            check_variable(pair[0].as_ref(), value.as_ref())?;
            self.stage.config.set_variable(pair[0], &value);
            if pair[0] != "PATH" {
                self.origin.variables.retain(|(name, _)| name != pair[0]);
                self.origin.variables.push((pair[0].to_owned(), value));
            }
        }
        Ok(())
    }

    /// The SDKs promise that the steps' variables are for the build alone. `PATH` stays, as it is no secret and
    /// leads to what the steps have installed.
    fn restore_variables(&mut self, earlier: Vec<(String, String)>) {
        let of_steps = std::mem::replace(&mut self.stage.config.env, earlier);
        if let Some((name, value)) = of_steps.iter().find(|(name, _)| name == "PATH") {
            self.stage.config.set_variable(name, value);
        }
    }

    async fn set_user(&mut self, user: &str) -> Result<()> {
        let name = user.split(':').next().unwrap_or_default();
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        if name.is_empty() || name.starts_with(['-', '.']) || !is_plain {
            return Err(Error::invalid(format!("{user:.64?} is no user's name"))
                .advise("use letters, digits and ._-"));
        }
        if ![USER, ROOT].contains(&name) && name.parse::<u32>().is_err() {
            IdMap::get().require_range(&format!("the account {name:.64}"))?;
            let made = self.script(include_str!("account.sh"), &[name], false).await;
            made.map_err(|error| error.within(format!("failed to create the user '{name:.64}'")))?;
        }
        self.origin.user = Some(user.to_owned()).filter(|it| it != USER);
        Ok(())
    }

    /// Of the present user.
    async fn home(&self) -> Result<String> {
        if self.user() == USER {
            return Ok(HOME.into());
        }
        let image = self.stage.image.clone();
        let accounts = on_thread(move || image.accounts()).await?;
        Ok(home_in(&accounts, self.user()).unwrap_or("/").into())
    }

    async fn transfer(
        &self,
        step: &Step,
        source: &str,
        target: &str,
        owner: Option<&str>,
        mode: Option<&str>,
    ) -> Result<Transfer> {
        let upload = uploads::find(self.template_id, step.files_hash.as_deref().unwrap_or_default())?;
        let upload = upload.ok_or_else(|| {
            Error::invalid(format!("the files of '{source:.200}' have not been uploaded"))
                .advise("build it again")
        })?;
        // The upload has only what the glob matches.
        let top = source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
        let top = crate::policy::paths::normalize(&Path::new("/").join(Vec::from_iter(top).join("/")));
        let directory = match &self.origin.workdir {
            _ if target.starts_with('/') => String::new(),
            Some(workdir) => workdir.clone(),
            None => self.home().await?,
        };
        let mode = mode.map(|text| {
            let mode = u32::from_str_radix(text, 8).ok().filter(|it| *it <= 0o7777);
            mode.ok_or_else(|| Error::invalid(format!("{text:.20?} is no octal mode")))
        });
        Ok(Transfer {
            sources: vec![Source::Entry(upload, top.components().skip(1).collect())],
            target: format!("{directory}/{}", target.trim_start_matches('/')),
            owner: Some(owner.unwrap_or(self.user()).into()),
            mode: mode.transpose()?,
            ..Transfer::default()
        })
    }

    /// The result is this build's alone, though all but its last layer are shared.
    async fn finish(&mut self, build_id: &str) -> Result<Image> {
        self.script(include_str!("finish.sh"), &[], false).await?;
        self.stage.config.user.clear();
        let (shared, images) = (self.builder.finish(&self.stage).await?, self.builder.images.clone());
        let ids = format!("ENV_ID={0}\nTEMPLATE_ID={0}\nBUILD_ID={build_id}\n", self.template_id);
        let note = Transfer {
            sources: vec![Source::Text(".e2b".into(), ids)],
            target: "/.e2b".into(),
            ..Transfer::default()
        };
        on_thread(move || {
            let staged = images.stage()?;
            let files = staged.path().join("files");
            note.write(&shared, &files)?;
            images.commit(Some(&shared), Some(&files), shared.config().clone())
        })
        .await
    }
}
