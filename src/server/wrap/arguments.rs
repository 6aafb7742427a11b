//! What a server's command names on the host: its program, its script, and other paths.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Server;
use super::hints::can_be_granted;
use super::package::{Ecosystem, Request};
use crate::error::Result;
use crate::policy::paths;

/// Programs whose first file is the real program, by name without a version.
const INTERPRETERS: &[&str] = &[
    "bash", "bun", "dash", "deno", "dotnet", "java", "lua", "node", "nodejs", "perl", "php", "pypy",
    "python", "ruby", "sh", "ts-node", "tsx", "zsh",
];
const CODE: &[&str] =
    &["cjs", "cts", "dll", "jar", "js", "lua", "mjs", "mts", "php", "pl", "py", "pyz", "rb", "sh", "ts"];
const GENERIC_NAMES: &[&str] = &["__main__", "bin", "build", "cli", "dist", "index", "lib", "main", "src"];
/// After these, the code is on the command line, or is a module.
const NO_SCRIPT: &[&str] = &["-c", "-lc", "-e", "--eval", "-m"];

fn file_name(word: &OsStr) -> String {
    Path::new(word).file_name().unwrap_or(word).to_string_lossy().into()
}

/// Half of all servers are called `dist/index.js`, so those go by their project's name.
fn script_name(path: &Path) -> String {
    let is_generic =
        |path: &&Path| path.file_stem().is_some_and(|stem| GENERIC_NAMES.iter().any(|it| stem == *it));
    let project = path.ancestors().find(|it| !is_generic(it)).filter(|it| it.file_name().is_some());
    file_name(project.unwrap_or(path).as_os_str())
}

fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|it| CODE.iter().any(|known| it == *known))
}

pub(super) fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

impl Server {
    pub(super) fn argv(&self) -> &[OsString] {
        if self.command.is_shell() { &[] } else { self.command.words() }
    }

    /// A word of the command as a path on the host.
    pub(super) fn on_host(&self, word: impl AsRef<Path>) -> PathBuf {
        let path = self.directory.clone().unwrap_or_default().join(paths::expand_home(word.as_ref()));
        std::path::absolute(&path).unwrap_or(path)
    }

    /// The program as a shell on the host would find it, given the server's `PATH`.
    pub(super) fn executable(&self) -> Option<PathBuf> {
        let name = self.argv().first()?;
        if name.as_encoded_bytes().contains(&b'/') {
            return Some(self.on_host(name)).filter(|path| path.is_file());
        }
        self.on_path(name)
    }

    pub(super) fn on_path(&self, name: &OsStr) -> Option<PathBuf> {
        let own = self.command.variable("PATH");
        let path = own
            .or(self.config.policy.env.get(OsStr::new("PATH")))
            .cloned()
            .or_else(|| std::env::var_os("PATH"))?;
        std::env::split_paths(&path).map(|it| it.join(name)).find(|it| it.is_absolute() && is_executable(it))
    }

    /// An interpreter's arguments, each with its place, up to one that says that there is no script.
    fn interpreter_arguments(&self) -> impl Iterator<Item = (usize, &OsString)> {
        let is_prefix =
            |word: &&OsString| file_name(word) == "env" || word.as_encoded_bytes().contains(&b'=');
        let start = self.argv().iter().take_while(is_prefix).count();
        let name = self.argv().get(start).map(|word| file_name(word)).unwrap_or_default();
        let is_one =
            INTERPRETERS.contains(&name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.'));
        let words = self.argv().iter().enumerate().skip(start + 1);
        words.take_while(move |(_, word)| is_one && !NO_SCRIPT.iter().any(|flag| word == flag))
    }

    pub(super) fn script(&self) -> Option<(usize, PathBuf)> {
        let words =
            self.interpreter_arguments().filter(|(_, word)| !word.as_encoded_bytes().starts_with(b"-"));
        let mut paths = words.map(|(place, word)| (place, self.on_host(word))).peekable();
        let first = paths.peek().cloned().filter(|(_, it)| {
            it.is_file() || ["package.json", "__main__.py"].iter().any(|mark| it.join(mark).is_file())
        });
        // One that comes first may be a flag's value, as in `node --env-file .env index.js`.
        match first {
            Some((1, _)) => first,
            _ => paths.find(|(_, path)| is_code(path)).or(first).filter(|(_, path)| path.exists()),
        }
    }

    /// The word that looks like the interpreter's script, whether or not there is such a file.
    pub(super) fn named_script(&self) -> Option<&Path> {
        let is_plain = |word: &&OsString| !word.as_encoded_bytes().iter().any(|it| b":=".contains(it));
        self.interpreter_arguments()
            .map(|(_, word)| word)
            .filter(is_plain)
            .map(Path::new)
            .find(|it| is_code(it))
    }

    /// The top-level module that `python -m` is to run.
    pub(super) fn module(&self) -> Option<&str> {
        let [flag, module, ..] = self.argv().get(self.interpreter_arguments().count() + 1..)? else {
            return None;
        };
        let top = module.to_str().filter(|_| flag == "-m" && file_name(&self.argv()[0]).starts_with("py"))?;
        top.split('.').next()
    }

    /// The directory in which `python -m` would find its module, if that is the current one.
    pub(super) fn module_directory(&self) -> Option<PathBuf> {
        let top = self.module()?;
        let is_here =
            [format!("{top}.py"), format!("{top}/__init__.py")].iter().any(|it| self.on_host(it).is_file());
        is_here.then(|| self.on_host("."))
    }

    pub(super) fn package(&self) -> Option<(Ecosystem, Result<Request>)> {
        Request::of(self.argv())
    }

    /// Why this kind of command is unlikely to work in a sandbox.
    pub(crate) fn caution(&self) -> Option<String> {
        if let Some((_, request)) = self.package() {
            return request.err().map(|error| error.to_string());
        }
        let mentions = |name: &str| {
            self.argv().iter().any(|it| it.to_string_lossy().split_whitespace().any(|it| it == name))
        };
        Some(match file_name(self.argv().first()?).as_str() {
            "docker" | "podman" => "a sandbox cannot reach a container engine; use --backend and --image with the image's own command",
            "uv" => "`uv run` needs the network and its project; run `uv sync` there, and name the program in its .venv/bin",
            "sh" | "bash" | "zsh" | "env" if mentions("npx") || mentions("uvx") => {
                "only a command that starts with npx or uvx is fetched beforehand; drop what stands before it, and use --env for variables"
            }
            _ => return None,
        }.into())
    }

    pub(crate) fn label(&self) -> String {
        let script = || self.script().map(|(_, path)| script_name(&path));
        let program = || self.argv().first().map_or("server".into(), |word| file_name(word));
        let package = || self.package()?.1.ok().map(|request| request.label());
        self.name.clone().or_else(package).or_else(script).unwrap_or_else(program)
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
        let is_path =
            |word: &&str| word.starts_with(['/', '~']) || word.starts_with("./") || word.starts_with("../");
        let variables = self.config.policy.env.iter().filter(|(name, _)| *name != "PATH" && *name != "HOME");
        let variables =
            variables.filter_map(|(_, value)| value.to_str().filter(|it| it.starts_with('/') && *it != "/"));
        // A file that the server is to make needs its directory.
        let existing = values.filter(is_path).chain(variables).filter_map(|word| {
            let path = self.on_host(word);
            let directory = || {
                paths::resolve(path.parent().filter(|it| it.parent().is_some() && *it != Path::new("/tmp"))?)
                    .ok()
            };
            Some(paths::resolve(&path).ok().or_else(directory)?.real)
        });
        let is_granted = |real: &Path| self.config.policy.roots().any(|root| real.starts_with(&root.real));
        existing
            .filter(|real| !is_granted(real) && !paths::is_system_path(real) && can_be_granted(real))
            .collect()
    }
}
