//! A Dockerfile as the builder's steps, with BuildKit's meaning. Only the stages that the last one needs are built.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;

use super::builder::{Builder, Reach, Run, Stage};
use super::expand::Scope;
use super::mounts::{Mount, TARGET};
use super::syntax::{self, Section};
use crate::error::{Error, Result};
use crate::image::{Context, Image, Source, Transfer};
use crate::policy::image::{Containerfile, Instruction, platform_argument};
use crate::sync::{lock, on_thread};

/// Where a heredoc with a `#!` line is while it runs.
const SCRIPT: &str = "/.tideyard-script";

type Variables = Vec<(String, String)>;

struct Build<'a> {
    builder: &'a Builder,
    escape: char,
    work: AtomicUsize,
    context: Option<Context>,
    /// The `ARG`s before the first `FROM`.
    globals: Variables,
    sections: &'a [Section<'a>],
    /// By their numbers.
    done: BTreeMap<usize, Current>,
    /// The last line that mounts each cache, by its id as that is written.
    last_uses: BTreeMap<&'a str, usize>,
    /// By their ids, each with the image and the directory where the last step has left it.
    caches: Mutex<BTreeMap<String, (Image, String)>>,
}

/// A stage, with the `ARG`s that it has declared. Of an `ARG` and an `ENV` of one name, the later counts.
#[derive(Clone)]
struct Current {
    stage: Stage,
    arguments: Variables,
}

/// `context` is needed if the file copies from it.
pub(super) async fn build(
    builder: &Builder,
    path: &Path,
    file: &Containerfile,
    context: Option<Context>,
) -> Result<Stage> {
    let at = |it: &Instruction, error: Error| {
        error.within(format!("cannot build {}, line {}, {}", path.display(), it.line, it.summary()))
    };
    let (preamble, sections) =
        syntax::sections(file).map_err(|error| error.within(format!("cannot build {}", path.display())))?;
    let platform = ["TARGET", "BUILD"]
        .iter()
        .flat_map(|side| ["OS", "ARCH", "PLATFORM"].map(|it| format!("{side}{it}")));
    let globals: Variables =
        platform.filter_map(|name| platform_argument(&name).map(|value| (name, value))).collect();
    let caches = file.instructions.iter().flat_map(|it| {
        it.flag_values("--mount").filter_map(move |text| Some((Mount::parse(text).cache_id()?, it.line)))
    });
    let mut build = Build {
        builder,
        escape: file.escape,
        work: AtomicUsize::new(0),
        context,
        globals,
        sections: &sections,
        done: BTreeMap::new(),
        last_uses: caches.collect(),
        caches: Mutex::default(),
    };
    for instruction in preamble {
        let declared = build.declare(instruction, &build.globals).map_err(|error| at(instruction, error))?;
        build.globals.extend(declared);
    }

    let mut needed = BTreeSet::from([sections.len() - 1]);
    for (number, section) in sections.iter().enumerate().rev() {
        if !needed.contains(&number) {
            continue;
        }
        for instruction in [section.from].into_iter().chain(section.body) {
            let names = syntax::check(instruction).and_then(|()| build.origins(instruction));
            needed.extend(
                names
                    .map_err(|error| at(instruction, error))?
                    .iter()
                    .filter_map(|it| build.earlier(it, number)),
            );
        }
    }
    let mut last = None;
    for number in needed {
        let Section { from, body, .. } = sections[number];
        let mut current = build.start(from, number).await.map_err(|error| at(from, error))?;
        for instruction in body {
            let title = format!("building, line {}: {}", instruction.line, instruction.summary());
            let work = builder.announced(title, build.apply(&mut current, instruction, number));
            work.await.map_err(|error| at(instruction, error))?;
        }
        last = Some(current.stage.clone());
        build.done.insert(number, current);
    }
    last.ok_or_else(|| Error::invalid("it has no stage"))
}

impl Build<'_> {
    fn scope<'a>(&'a self, variables: &'a Variables) -> Scope<'a> {
        Scope { variables, escape: self.escape, work: &self.work }
    }

    /// The stages and images that an instruction names.
    fn origins(&self, instruction: &Instruction) -> Result<Vec<String>> {
        let mounted = instruction.flag_values("--mount").filter_map(|it| Mount::parse(it).get(&["from"]));
        let base = instruction.arguments.first().map(String::as_str).filter(|_| instruction.verb == "FROM");
        let all = base.into_iter().chain(instruction.flag_values("--from")).chain(mounted);
        all.map(|name| self.scope(&self.globals).word(name)).collect()
    }

    fn earlier(&self, name: &str, before: usize) -> Option<usize> {
        let named = self.sections[..before]
            .iter()
            .rposition(|it| it.name.is_some_and(|it| it.eq_ignore_ascii_case(name)));
        named.or(name.parse::<usize>().ok().filter(|number| *number < before))
    }

    async fn origin(&self, name: &str, number: usize) -> Result<Current> {
        let name = self.scope(&self.globals).word(name)?;
        if let Some(done) = self.earlier(&name, number).and_then(|it| self.done.get(&it)) {
            return Ok(done.clone());
        }
        let image = if name == "scratch" { None } else { Some(self.builder.obtain_for_file(&name).await?) };
        Ok(Current { stage: self.builder.stage(image)?, arguments: Vec::new() })
    }

    async fn start(&self, from: &Instruction, number: usize) -> Result<Current> {
        for platform in from.flag_values("--platform") {
            let platform = self.scope(&self.globals).word(platform)?;
            if !syntax::is_this_machine(&platform) {
                return Err(syntax::unsupported(&format!(
                    "the platform {platform:.40}, which is not this machine's,"
                )));
            }
        }
        let mut current = self.origin(&from.arguments[0], number).await?;
        let workdir = current.stage.config.workdir.clone();
        if !workdir.is_empty() {
            self.builder.change_directory(&mut current.stage, &workdir).await?;
        }
        let triggers = Containerfile::parse(&std::mem::take(&mut current.stage.config.on_build).join("\n"));
        for trigger in &triggers.instructions {
            let apply = async {
                syntax::check(trigger)?;
                self.apply(&mut current, trigger, number).await
            };
            apply.await.map_err(|error| error.within(format!("its ONBUILD {}", trigger.summary())))?;
        }
        Ok(current)
    }

    async fn apply(&self, current: &mut Current, instruction: &Instruction, number: usize) -> Result<()> {
        let variables = [&current.stage.config.env[..], &current.arguments[..]].concat();
        let (scope, stage, text) = (self.scope(&variables), &mut current.stage, &instruction.text);
        match instruction.verb.as_str() {
            _ if instruction.is_on_build => stage.config.on_build.push(format!(
                "{} {} {text}",
                instruction.verb,
                instruction.flags.join(" ")
            )),
            "ARG" => current.arguments.extend(self.declare(instruction, &variables)?),
            "ENV" => {
                for (name, value) in pairs(instruction, &scope)? {
                    current.arguments.retain(|(known, _)| *known != name);
                    stage.config.set_variable(&name, &value);
                }
            }
            "LABEL" => stage.config.labels.extend(pairs(instruction, &scope)?),
            "USER" => stage.config.user = scope.word(text)?,
            "WORKDIR" => self.builder.change_directory(stage, &scope.word(text)?).await?,
            "SHELL" => stage.config.shell = instruction.json().unwrap_or_default(),
            "CMD" => stage.config.cmd = instruction.json().unwrap_or_else(|| with_shell(stage, text)),
            "ENTRYPOINT" => {
                stage.config.entrypoint = instruction.json().unwrap_or_else(|| with_shell(stage, text))
            }
            "COPY" | "ADD" => {
                let transfer = self.transfer(stage, instruction, &scope, number).await?;
                self.builder.copy(stage, transfer).await?
            }
            "RUN" => {
                // The image keeps the `ENV` that an `ARG` has taken the place of.
                let mut step = stage.clone();
                current.arguments.iter().for_each(|(name, value)| step.config.set_variable(name, value));
                self.run(&mut step, instruction, &scope, number).await?;
                stage.image = step.image;
            }
            // The rest only advise whoever runs a container.
            _ => {}
        }
        Ok(())
    }

    /// A name without a value takes that of the global `ARG`.
    fn declare(&self, instruction: &Instruction, variables: &Variables) -> Result<Variables> {
        let (mut all, known) = (variables.clone(), variables.len());
        for word in &instruction.arguments {
            all.extend(match word.split_once('=') {
                Some((name, value)) => Some((name.into(), self.scope(&all).word(value)?)),
                None => self.scope(&self.globals).get(word).map(|value| (word.clone(), value.into())),
            });
        }
        Ok(all.split_off(known))
    }

    async fn sources(&self, from: Option<&str>, paths: Vec<String>, number: usize) -> Result<Vec<Source>> {
        let image: Option<Image> = match from {
            Some(name) => Some(self.origin(name, number).await?.stage.image),
            None => None,
        };
        let source = |path| match (&image, &self.context) {
            (Some(image), _) => Ok(Source::Image(image.clone(), path)),
            (None, Some(context)) => Ok(Source::Context(context.clone(), path)),
            (None, None) => Err(syntax::unsupported(
                "copying from the directory of a Dockerfile that copies nothing itself",
            )),
        };
        paths.into_iter().map(source).collect()
    }

    async fn transfer(
        &self,
        stage: &Stage,
        instruction: &Instruction,
        scope: &Scope<'_>,
        number: usize,
    ) -> Result<Transfer> {
        let mut words = instruction.json().unwrap_or_else(|| instruction.arguments.clone());
        let target = scope.word(&words.pop().unwrap_or_default())?;
        words.retain(|word| instruction.heredocs.is_empty() || !word.starts_with("<<"));
        let paths = words.iter().map(|word| scope.word(word)).collect::<Result<Vec<_>>>()?;
        if instruction.verb == "ADD" && paths.iter().any(|it| it.contains("://") || it.starts_with("git@")) {
            return Err(syntax::unsupported("`ADD` of a URL").advise("or fetch it in a `RUN`"));
        }
        let flag = |name: &'static str| instruction.flag_values(name).last();
        let mut sources = self.sources(flag("--from"), paths, number).await?;
        for heredoc in &instruction.heredocs {
            let text = if heredoc.expands { scope.heredoc(&heredoc.text())? } else { heredoc.text() };
            sources.push(Source::Text(heredoc.name.clone(), text));
        }
        let modes = flag("--chmod").map(|it| syntax::mode(&scope.word(it)?)).transpose()?;
        let (mode, mode_changes) = modes.unwrap_or_default();
        let is_directory = target.ends_with('/') || matches!(target.rsplit('/').next(), Some("." | ".."));
        Ok(Transfer {
            sources,
            target: format!("{}{}", stage.absolute(&target).display(), if is_directory { "/" } else { "" }),
            owner: flag("--chown").map(|it| scope.word(it)).transpose()?.filter(|it| !it.is_empty()),
            mode,
            mode_changes,
            unpacks_archives: instruction.verb == "ADD",
            ..Transfer::default()
        })
    }

    /// A cache starts empty in each build, and is kept only for a later step that mounts it.
    async fn run(
        &self,
        stage: &mut Stage,
        instruction: &Instruction,
        scope: &Scope<'_>,
        number: usize,
    ) -> Result<()> {
        let (mut run, mut kept) = (command(stage, instruction), Vec::new());
        let mounts: Vec<_> =
            instruction.flag_values("--mount").map(Mount::parse).filter(|it| !it.is_left_out()).collect();
        for mount in &mounts {
            let mut transfer = self.mount(stage, mount, scope, number).await?;
            if let Some(written) = mount.cache_id() {
                let id = scope.word(written)?;
                let earlier = lock(&self.caches).get(&id).cloned();
                if let Some((image, directory)) = earlier {
                    transfer.sources = vec![Source::Image(image, directory)];
                }
                if self.last_uses.get(written).is_some_and(|line| *line > instruction.line) {
                    kept.push((id, transfer.target.clone()));
                }
            }
            run.mounts.push(transfer);
        }
        let Some(image) = self.builder.run_step(stage, run, !kept.is_empty()).await? else { return Ok(()) };
        for (id, directory) in kept {
            // The step may have removed it.
            let (whole, path) = (image.clone(), directory.clone());
            let is_there = on_thread(move || whole.has_directory(Path::new(&path))).await?;
            let mut caches = lock(&self.caches);
            caches.remove(&id);
            caches.extend(is_there.then(|| (id, (image.clone(), directory))));
        }
        Ok(())
    }

    async fn mount(
        &self,
        stage: &Stage,
        mount: &Mount<'_>,
        scope: &Scope<'_>,
        number: usize,
    ) -> Result<Transfer> {
        let get = |names: &[&str]| mount.get(names).map(|it| scope.word(it)).transpose();
        let target = stage.absolute(&get(TARGET)?.unwrap_or_default());
        if target == Path::new("/") {
            return Err(syntax::unsupported("a mount on /").advise("or give it another `target`"));
        }
        let from = mount.get(&["from"]);
        let sources = match mount.kind() {
            "cache" | "tmpfs" if from.is_none() => Vec::new(),
            _ => self.sources(from, vec![get(&["source", "src"])?.unwrap_or(".".into())], number).await?,
        };
        let ids = (get(&["uid"])?, get(&["gid"])?);
        let owner = (ids != (None, None))
            .then(|| format!("{}:{}", ids.0.unwrap_or("0".into()), ids.1.unwrap_or("0".into())));
        let mode = get(&["mode"])?.map(|it| syntax::octal(&it)).transpose()?;
        Ok(Transfer {
            sources,
            target: target.display().to_string(),
            owner,
            covers: true,
            top_mode: mode.or((mount.kind() == "tmpfs").then_some(0o1777)),
            ..Transfer::default()
        })
    }
}

fn with_shell(stage: &Stage, script: &str) -> Vec<String> {
    let shell = Some(stage.config.shell.clone()).filter(|it| !it.is_empty());
    [shell.unwrap_or(["/bin/sh", "-c"].map(String::from).into()), vec![script.into()]].concat()
}

fn command(stage: &Stage, instruction: &Instruction) -> Run {
    let (text, mut mounts) = (&instruction.text, Vec::new());
    let is_bare = text
        .strip_prefix("<<")
        .is_some_and(|rest| rest.trim_start_matches('-').split_whitespace().count() == 1);
    let argv = instruction.json().unwrap_or_else(|| match &instruction.heredocs[..] {
        [script] if is_bare && script.text().starts_with("#!") => {
            let sources = vec![Source::Text(script.name.clone(), script.text())];
            mounts.push(Transfer {
                sources,
                target: SCRIPT.into(),
                mode: Some(0o755),
                ..Transfer::default()
            });
            with_shell(stage, SCRIPT)
        }
        [script] if is_bare => with_shell(stage, &script.text()),
        all => with_shell(
            stage,
            &all.iter().fold(text.clone(), |text, it| format!("{text}\n{}{}", it.body, it.name)),
        ),
    });
    let is_offline = instruction.flag_values("--network").any(|it| it == "none");
    Run { argv, reach: if is_offline { Reach::Nothing } else { Reach::Usual }, mounts, ..Run::default() }
}

/// `NAME=VALUE ...`, or the old form `NAME VALUE`.
fn pairs(instruction: &Instruction, scope: &Scope) -> Result<Variables> {
    let pair = |(name, value): (&str, &str)| Ok((scope.word(name)?, scope.word(value.trim_start())?));
    let wrong = || Error::invalid("expected NAME=VALUE, with quotes around a value that has spaces");
    match instruction.arguments.first().is_some_and(|first| first.contains('=')) {
        true => instruction
            .arguments
            .iter()
            .map(|it| it.split_once('=').filter(|it| !it.0.is_empty()).ok_or_else(wrong).and_then(pair))
            .collect(),
        false => Ok(vec![pair(instruction.text.split_once(char::is_whitespace).ok_or_else(wrong)?)?]),
    }
}
