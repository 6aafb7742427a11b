//! Finds a server's program, and gets it into a sandbox.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Server;
use super::hints::{advice, can_be_granted};
use super::log::Log;
use crate::error::{Error, Result};
use crate::guest::wire::Program as Words;
use crate::host::store::{Scratch, Store};
use crate::host::toolchains::{Exposure, Finder};
use crate::policy::{Policy, paths};
use crate::sandbox::Sandbox;
use crate::{Command, backend};

/// Programs whose first file is the real program, by name without a version.
const INTERPRETERS: &[&str] = &[
    "bash", "bun", "dash", "deno", "dotnet", "java", "lua", "node", "nodejs", "perl", "php", "pypy", "python",
    "ruby", "sh", "ts-node", "tsx", "zsh",
];
const CODE: &[&str] = &["cjs", "cts", "dll", "jar", "js", "lua", "mjs", "mts", "php", "pl", "py", "pyz", "rb", "sh", "ts"];
/// After these, the code is on the command line, or is a module.
const NO_SCRIPT: &[&str] = &["-c", "-lc", "-e", "--eval", "-m"];

/// What is needed to start a child.
pub(super) struct Program {
    pub policy: Policy,
    /// The arguments that name something on the host, other than the program's own files.
    pub path_arguments: Vec<PathBuf>,
    command: Command,
    /// The words of the command that name the host's files, by their place.
    files: Vec<(usize, PathBuf)>,
    /// Where it runs, on the host, if not in the workspace.
    directory: Option<PathBuf>,
    /// For a sandbox that cannot see the host: a copy of the program's files, each under its whole path.
    copy: Option<Scratch>,
}

fn file_name(word: &OsStr) -> String {
    Path::new(word).file_name().unwrap_or(word).to_string_lossy().into()
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

impl Server {
    pub(super) fn argv(&self) -> &[OsString] {
        match &self.command.spawn.program {
            Words::Argv { argv } => argv,
            Words::Shell { .. } => &[],
        }
    }

    /// A word of the command as a path on the host.
    fn on_host(&self, word: impl AsRef<Path>) -> PathBuf {
        let path = self.directory.clone().unwrap_or_default().join(paths::expand_home(word.as_ref()));
        std::path::absolute(&path).unwrap_or(path)
    }

    /// The program as a shell on the host would find it, given the server's `PATH`.
    pub(super) fn executable(&self) -> Option<PathBuf> {
        let name = self.argv().first()?;
        if name.as_encoded_bytes().contains(&b'/') {
            return Some(self.on_host(name)).filter(|path| path.is_file());
        }
        let own = self.command.spawn.env.iter().rev().find(|(name, _)| name == "PATH").map(|(_, value)| value);
        let path = own.or(self.policy.env.get(OsStr::new("PATH"))).cloned().or_else(|| std::env::var_os("PATH"))?;
        std::env::split_paths(&path).map(|it| it.join(name)).find(|it| it.is_absolute() && is_executable(it))
    }

    /// An interpreter's arguments, each with its place, up to one that says that there is no script.
    fn interpreter_arguments(&self) -> impl Iterator<Item = (usize, &OsString)> {
        let name = self.argv().first().map(|word| file_name(word)).unwrap_or_default();
        let is_one = INTERPRETERS.contains(&name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.'));
        let words = self.argv().iter().enumerate().skip(1);
        words.take_while(move |(_, word)| is_one && !NO_SCRIPT.iter().any(|flag| word == flag))
    }

    fn script(&self) -> Option<(usize, PathBuf)> {
        let words = self.interpreter_arguments().filter(|(_, word)| !word.as_encoded_bytes().starts_with(b"-"));
        let mut paths = words.map(|(place, word)| (place, self.on_host(word))).peekable();
        let first = paths.peek().cloned().filter(|(_, it)| {
            it.is_file() || ["package.json", "__main__.py"].iter().any(|mark| it.join(mark).is_file())
        });
        let is_code = |path: &Path| path.extension().is_some_and(|it| CODE.iter().any(|known| it == *known));
        // One that comes first may be a flag's value, as in `node --env-file .env index.js`.
        match first {
            Some((1, _)) => first,
            _ => paths.find(|(_, path)| is_code(path)).or(first).filter(|(_, path)| path.exists()),
        }
    }

    /// The directory in which `python -m` would find its module, if that is the current one.
    fn module_directory(&self) -> Option<PathBuf> {
        let [flag, module, ..] = self.argv().get(self.interpreter_arguments().count() + 1..)? else { return None };
        let top = module.to_str().filter(|_| flag == "-m" && file_name(&self.argv()[0]).starts_with("py"))?;
        let top = top.split('.').next()?;
        let is_here = [format!("{top}.py"), format!("{top}/__init__.py")].iter().any(|it| self.on_host(it).is_file());
        is_here.then(|| self.on_host("."))
    }

    pub(crate) fn label(&self) -> String {
        let script = || self.script().map(|(_, path)| file_name(path.as_os_str()));
        let program = || self.argv().first().map_or("server".into(), |word| file_name(word));
        self.name.clone().or_else(script).unwrap_or_else(program)
    }

    /// The words of the command that are paths of the program's own files, by their place.
    pub(crate) fn own_files(&self) -> Vec<(usize, PathBuf)> {
        let is_path = self.argv().first().is_some_and(|word| word.as_encoded_bytes().contains(&b'/'));
        self.executable().filter(|_| is_path).map(|path| (0, path)).into_iter().chain(self.script()).collect()
    }

    /// The paths that the other arguments name, and that no flag has granted.
    pub(crate) fn ungranted_arguments(&self) -> Vec<PathBuf> {
        let script = self.script().map(|(place, _)| place);
        let words = self.argv().iter().enumerate().skip(1).filter(|(place, _)| Some(*place) != script);
        let values = words.filter_map(|(_, word)| word.to_str()).map(|word| match word.split_once('=') {
            Some((flag, value)) if flag.starts_with('-') => value,
            _ => word,
        });
        let is_path = |word: &&str| word.starts_with(['/', '~']) || word.starts_with("./") || word.starts_with("../");
        let existing = values.filter(is_path).filter_map(|word| Some(paths::resolve(&self.on_host(word)).ok()?.real));
        let is_granted = |real: &Path| self.policy.roots().any(|root| real.starts_with(&root.real));
        existing.filter(|real| !is_granted(real) && !paths::is_system_path(real) && can_be_granted(real)).collect()
    }
}

impl Program {
    pub async fn find(server: &Server, _log: &Log) -> Result<Self> {
        let (mut policy, shows_host) = (server.policy.clone(), backend::select(&server.policy)?.capabilities().shows_host);
        let is_path = server.argv().first().is_some_and(|word| word.as_encoded_bytes().contains(&b'/'));
        // An image has its own programs, so only one that is named by a path outside the system's is ours.
        let executable = server.executable().filter(|it| shows_host || is_path && !paths::is_system_path(it));
        let files: Vec<_> = server.own_files().into_iter().filter(|(place, _)| *place > 0 || executable.is_some()).collect();
        let module_directory = server.module_directory();
        let needed: Vec<_> =
            executable.into_iter().chain(server.script().map(|it| it.1)).chain(module_directory.clone()).collect();
        policy.home_name = Some(home_name(server, files.iter().map(|(_, it)| it).chain(&module_directory)));
        let copy = if shows_host { None } else { copy_of(&needed, &policy)? };
        policy.programs = needed;
        let directory = module_directory.or(server.directory.clone());
        Ok(Self { policy, path_arguments: server.ungranted_arguments(), command: server.command.clone(), files, directory, copy })
    }

    pub async fn command_in(&self, sandbox: &Sandbox, log: &Log) -> Result<Command> {
        let copy = match &self.copy {
            Some(scratch) => Some((scratch.path.join(COPY), sandbox.share(&scratch.path.join(COPY)).await?)),
            None => None,
        };
        let inside = |path: &Path| {
            let real = paths::resolve_partly(path).0.real;
            let in_workspace = Some(sandbox.inside(&real)).filter(|moved| *moved != real);
            let relative = real.strip_prefix("/").unwrap_or(&real);
            let copied = copy.as_ref().filter(|(host, _)| host.join(relative).exists()).map(|(_, it)| it.join(relative));
            in_workspace.or(copied).unwrap_or_else(|| path.into())
        };
        let mut command = self.command.clone();
        if let Some(directory) = &self.directory {
            let real = paths::resolve_partly(directory).0.real;
            let is_granted = self.policy.roots().any(|root| real.starts_with(&root.real));
            match is_granted || sandbox.shows(&real) || self.policy.programs.contains(directory) {
                true => command = command.cwd(inside(&real)),
                false => log.warn_once(&format!("it starts in the workspace, as {}", advice(&real))),
            }
        }
        let cwd = sandbox.resolve(&command.spawn.cwd);
        if let Words::Argv { argv } = &mut command.spawn.program {
            for (place, path) in self.files.iter().map(|(place, path)| (*place, inside(path))) {
                // A word that leads to the same file inside stays as it is.
                if paths::normalize(&cwd.join(&argv[place])) != paths::normalize(&path) {
                    argv[place] = path.into();
                }
            }
        }
        Ok(command)
    }
}

/// Servers that differ in name, command or program get different homes.
///
/// This names stored homes, so what goes into it must never change.
fn home_name<'a>(server: &'a Server, files: impl Iterator<Item = &'a PathBuf>) -> String {
    let (Words::Argv { argv: words } | Words::Shell { args: words }) = &server.command.spawn.program;
    let mut digest = blake3::Hasher::new();
    for word in words.iter().map(OsString::as_os_str).chain(files.map(|path| path.as_os_str())) {
        digest.update(word.as_encoded_bytes()).update(b"\0");
    }
    // The last part labels the directory.
    format!("{}/{}", digest.update(server.label().as_bytes()).finalize(), server.label().replace('/', "_"))
}

const COPY: &str = "program";

/// Copies what a sandbox on the host would be shown for these programs.
fn copy_of(programs: &[PathBuf], policy: &Policy) -> Result<Option<Scratch>> {
    let home = paths::resolve_partly(&paths::home().unwrap_or_default()).0.real;
    let (untrusted, exposure) = (&policy.untrusted(), Exposure::default());
    let mut finder = Finder { untrusted, home: &home, inner_home: &home, can_reach: &|_| false, exposure };
    programs.iter().for_each(|program| finder.add_program(program));
    if let Some((root, kind)) = finder.exposure.found.first_key_value() {
        return Err(Error::invalid(format!("{} is a {kind} toolchain of this host, and would not run in an image", root.display()))
            .advise("name the image's own interpreter and add --package, use uvx or npx, or use --backend native"));
    }
    if finder.exposure.binds.is_empty() {
        return Ok(None);
    }
    let scratch = Store::locate()?.scratch()?;
    for source in finder.exposure.binds.values().map(|it| &it.real) {
        let target = scratch.path.join(COPY).join(source.strip_prefix("/").unwrap_or(source));
        copy_tree(source, &target, &scratch.path).map_err(|error| Error::io(format!("copy {}", source.display()), error))?;
    }
    Ok(Some(scratch))
}

/// Whatever user the image has can read the copy. `top` keeps others out.
fn copy_tree(source: &Path, target: &Path, top: &Path) -> io::Result<()> {
    let open_up = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
    if let Some(parent) = target.parent().filter(|parent| !parent.exists()) {
        fs::create_dir_all(parent)?;
        parent.ancestors().take_while(|it| *it != top).try_for_each(|it| open_up(it, 0o755))?;
    }
    let metadata = source.symlink_metadata()?;
    if target.symlink_metadata().is_ok() && !metadata.is_dir() {
        Ok(())
    } else if metadata.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(source)?, target)
    } else if metadata.is_dir() {
        fs::read_dir(source)?.try_for_each(|it| it.and_then(|it| copy_tree(&it.path(), &target.join(it.file_name()), top)))
    } else if metadata.is_file() {
        fs::copy(source, target)?;
        open_up(target, if is_executable(source) { 0o755 } else { 0o644 })
    } else {
        Ok(())
    }
}
