//! Finds a server's program, and gets it into a sandbox.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::Server;
use super::arguments::is_executable;
use super::copy::{COPY, copy_of};
use super::hints::advice;
use super::log::Log;
use super::package::{Ecosystem, Modules};
use crate::backend;
use crate::error::{Error, ErrorCode, Result};
use crate::host::store::Scratch;
use crate::plan::Rootfs;
use crate::policy::{Config, paths};
use crate::sandbox::Command;
use crate::session::Session;
use crate::session::packages::{OwnCopy, Set};

/// What is needed to start a child.
pub(super) struct Program {
    pub config: Config,
    /// The arguments that name something on the host, other than the program's own files.
    pub path_arguments: Vec<PathBuf>,
    command: Command,
    /// The words of the command that name the host's files, by their place.
    files: Vec<(usize, PathBuf)>,
    /// Where it runs, on the host, if not in the workspace.
    directory: Option<PathBuf>,
    /// For a sandbox that cannot see the host: a copy of the program's files, each under its whole path.
    copy: Option<Scratch>,
    modules: Option<Modules>,
    is_packaged: bool,
    /// The module that `python -m` is to run.
    module: Option<String>,
    /// What a server from a package runs from.
    own_copy: OwnCopy,
}

impl Program {
    pub async fn find(original: &Server, log: &Log) -> Result<Self> {
        let shows_host = backend::capabilities(&original.config)?.rootfs == Rootfs::Host;
        let (mut server, runner) = (original.clone(), original.executable().filter(|_| shows_host));
        // Before an install sandbox needs it.
        #[cfg(feature = "images")]
        {
            server.config = crate::session::build::resolve(&server.config, &Default::default()).await?.0;
        }
        let (modules, is_packaged) = fetch(&mut server, runner.as_deref(), log).await?;
        let is_path = server.argv().first().is_some_and(|word| word.as_encoded_bytes().contains(&b'/'));
        // An image has its own programs, so only one that is named by a path outside the system's is ours.
        let is_ours =
            |path: &PathBuf| !is_packaged && (shows_host || is_path && !paths::is_system_path(path));
        let executable = server.executable().filter(is_ours);
        let mut files = server.own_files();
        files.retain(|(place, _)| *place > 0 || executable.is_some());
        let module_directory = server.module_directory();
        let mut needed: Vec<_> =
            executable.into_iter().chain(server.script().map(|(_, path)| path)).collect();
        needed.extend(module_directory.clone());
        needed.extend(runner.filter(|_| modules.is_some()).map(|npx| npx.with_file_name("node")));

        let home = home_name(original, files.iter().map(|(_, path)| path).chain(&module_directory));
        let copy = if shows_host { None } else { copy_of(&needed, &server.config.policy)? };
        let config = server.config.derive(|policy| policy.with_home_name(home).with_programs(needed));
        let request = original.package().and_then(|(_, request)| request.ok()).unwrap_or_default();
        let own_copy = OwnCopy::new(&[request.scope(), &original.label()].concat());
        let module = server.module().map(String::from);
        let (path_arguments, directory) =
            (server.ungranted_arguments(), module_directory.or(server.directory));
        Ok(Self {
            config,
            path_arguments,
            command: server.command,
            files,
            directory,
            copy,
            modules,
            is_packaged,
            module,
            own_copy,
        })
    }

    /// Adds advice to a failure to start the program.
    pub fn explain(&self, error: Error) -> Error {
        match self.command.words().first() {
            Some(program) if self.is_packaged && error.code() == ErrorCode::NotFound => ErrorCode::NotFound
                .because(format!("the package has no program called {}", program.display()))
                .advise("name its program, as in `uvx --from PACKAGE PROGRAM` or `npx -p PACKAGE PROGRAM`"),
            _ => error,
        }
    }

    pub async fn command_in(&self, session: &Session, log: &Log) -> Result<Command> {
        let copy = match &self.copy {
            Some(scratch) => {
                Some((scratch.path.join(COPY), session.files().share(&scratch.path.join(COPY)).await?))
            }
            None => None,
        };
        let inside = |path: &Path| {
            let real = paths::resolve_partly(path).0.real;
            let in_workspace = Some(session.plan().inside(&real)).filter(|moved| *moved != real);
            let relative = real.strip_prefix("/").unwrap_or(&real);
            let copied = copy
                .as_ref()
                .filter(|(host, _)| host.join(relative).exists())
                .map(|(_, it)| it.join(relative));
            in_workspace.or(copied).unwrap_or_else(|| path.into())
        };
        let mut command = self.command.clone();
        if let Some(directory) = &self.directory {
            let real = paths::resolve_partly(directory).0.real;
            let is_granted = self.config.policy.roots().any(|root| real.starts_with(&root.real));
            match is_granted
                || session.plan().view.shows(&real)
                || self.config.policy.programs.contains(directory)
            {
                true => command = command.cwd(inside(&real)),
                false => log.warn_once(&format!("it starts in the workspace, as {}", advice(&real))),
            }
        }
        let cwd = session.plan().resolve(command.directory());
        let argv = command.words_mut();
        for (place, path) in self.files.iter().map(|(place, path)| (*place, inside(path))) {
            // A word that leads to the same file inside stays as it is.
            if paths::normalize(&cwd.join(&argv[place])) != paths::normalize(&path) {
                argv[place] = path.into();
            }
        }
        let Some(modules) = &self.modules else {
            let placed = session.python().import_from_copy(&self.own_copy, |set| self.is_in(set)).await?;
            let Some(placed) = placed else { return Ok(command) };
            placed.warnings.iter().for_each(|it| log.warn_once(it));
            return lead_path(session, command, &placed.path.join("bin")).await;
        };
        // A desktop client's PATH may not lead to the Node that its full path for npx does.
        if let Some(node) =
            self.config.policy.programs.last().filter(|it| it.ends_with("node")).and_then(|it| it.parent())
        {
            command = lead_path(session, command, node).await?;
        }
        let placed = self.own_copy.place(session.sandbox(), &modules.cached).await?;
        placed.warnings.iter().for_each(|it| log.warn_once(it));
        lead_path(session, command, &placed.path.join("node_modules/.bin")).await
    }

    /// Whether the server itself comes from this set, be that through `uvx` or `--package`.
    fn is_in(&self, set: &Set) -> bool {
        let program = self.command.words().first().map(Path::new).filter(|it| it.is_relative());
        let modules =
            self.module.iter().flat_map(|it| [set.site.join(it), set.site.join(format!("{it}.py"))]);
        let mut files = program.map(|it| Path::new("bin").join(it)).into_iter().chain(modules);
        files.any(|it| set.cached.path.join(it).exists())
    }
}

/// Puts a directory first on a command's `PATH`.
async fn lead_path(session: &Session, command: Command, directory: &Path) -> Result<Command> {
    let (command, usual) = (session.python().prepare(command).await?, session.sandbox().env());
    let rest = command.variable("PATH").or(usual.get(OsStr::new("PATH"))).cloned().unwrap_or_default();
    Ok(command.env("PATH", [directory.into(), rest].join(OsStr::new(":"))))
}

/// If the command would download a package, does that, and makes it one that runs the package's program.
/// Returns also whether that program is now found only inside the sandbox.
async fn fetch(server: &mut Server, runner: Option<&Path>, log: &Log) -> Result<(Option<Modules>, bool)> {
    let Some((ecosystem, request)) = server.package() else {
        if server.refresh {
            log.warn_once("--refresh has nothing to fetch, since the command does not start with npx or uvx");
        }
        return Ok((None, false));
    };
    let request = request?;
    request.check(ecosystem, &server.config.policy)?;
    let refresh = server.refresh || request.refresh;
    // As npx does, prefer what the project has installed.
    let local =
        request.packages.first().filter(|name| request.program.is_none() && !name.contains(['/', '@']));
    let local =
        local.map(|name| server.on_host("node_modules/.bin").join(name)).filter(|it| is_executable(it));
    let (program, modules) = match (ecosystem, &local) {
        (Ecosystem::Python, _) => {
            request.install_for_python(&mut server.config, refresh).await?;
            (request.label().into(), None)
        }
        (Ecosystem::Npm, Some(local)) => {
            if refresh {
                log.warn_once(&format!(
                    "nothing is fetched again, since the project has {}",
                    local.display()
                ));
            }
            (local.into(), None)
        }
        (Ecosystem::Npm, None) => {
            let modules = Box::pin(Modules::fetch(&request, &server.config, runner, refresh, log)).await?;
            (modules.program.clone().into(), Some(modules))
        }
    };
    *server.command.words_mut() = [program].into_iter().chain(request.arguments).collect();
    Ok((modules, local.is_none()))
}

/// Servers that differ in name, command or program get different homes.
///
/// This names stored homes, so what goes into it must never change.
fn home_name<'a>(server: &'a Server, files: impl Iterator<Item = &'a PathBuf>) -> String {
    let words = server.command.words();
    let mut digest = blake3::Hasher::new();
    for word in words.iter().map(OsString::as_os_str).chain(files.map(|path| path.as_os_str())) {
        digest.update(word.as_encoded_bytes()).update(b"\0");
    }
    // The last part labels the directory.
    format!("{}/{}", digest.update(server.label().as_bytes()).finalize(), server.label().replace('/', "_"))
}
