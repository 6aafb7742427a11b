//! The program that serves each language's cells, and what to say when it does not start.
//!
//! All of them reply as `protocol.rs` describes, starting with `ready`.
//!
//! Node's rewrites each cell with Node's own parser, and stops a busy one from a second thread, through the inspector.
//! The one for Jupyter kernels speaks ZeroMQ's wire format with Python's standard library, inside the sandbox, so the
//! host parses nothing more for it.

use std::ffi::OsStr;

use serde_json::json;

use super::Language;
use super::download::Download;
use crate::error::{Error, ErrorCode};
use crate::plan::Rootfs;
use crate::sandbox::{Command, Exit, Sandbox};
use crate::session::packages::{self, NO_PYTHON};

/// These files of `python/`, with a NUL between them.
macro_rules! python {
    ($first:literal $($name:literal)*) => {
        concat!(include_str!(concat!("python/", $first, ".py")) $(, "\0", python!($name))*)
    };
}

/// The same, each after its name.
macro_rules! named_python {
    ($first:literal $($name:literal)*) => {
        concat!($first, "\0", python!($first) $(, "\0", named_python!($name))*)
    };
}

macro_rules! javascript {
    ($($name:literal)*) => {
        [$((concat!("./", $name, ".js"), include_str!(concat!("javascript/", $name, ".js")))),*]
    };
}

const PYTHON: &str = python!("link" "display" "imports" "kernel");
const JUPYTER: &str = python!("link" "display" "zmtp" "kernel_specs" "jupyter");
/// Those that are compiled only once a cell needs them.
const DEFERRED: &str = named_python!("changes" "magics" "preload" "rich" "shell" "spawn" "stand_in" "syntax");
const JAVASCRIPT: &[(&str, &str)] =
    &javascript!("kernel" "link" "modules" "reader" "rewrite" "scope" "show" "typescript");

/// Cells get an empty stdin, and requests come on descriptor 3. The first option lends Node's own parser, and
/// the second lets it go on after an interrupt in a callback.
const NODE: &str = "command -v node >/dev/null || exit 127
exec node --expose-internals --no-force-async-hooks-checks -e \"$@\" 3<&0 </dev/null";

pub(super) const NO_PROGRAM: Exit = Exit::Code(NO_PYTHON);
pub(super) const NEEDS_DOWNLOAD: Exit = Exit::Code(93);
const NO_KERNEL: Exit = Exit::Code(94);

pub(super) struct Program {
    pub command: Command,
    /// What it reads first. That is where its source goes, which keeps it out of `ps`.
    pub greeting: Vec<u8>,
}

impl Program {
    pub fn new(language: &Language, marker: &[u8], download: Option<&Download>) -> Self {
        match language {
            Language::Python => Self::python(PYTHON, marker, &[]),
            Language::Jupyter(name) => {
                let kernels = download.map(|it| it.inside.as_os_str()).unwrap_or_default();
                Self::python(JUPYTER, marker, &[OsStr::new(name), kernels])
            }
            Language::Bash => {
                let mark = String::from_utf8_lossy(&marker[1..]);
                let command =
                    Command::new("bash").args(["-l", "-c", include_str!("driver.sh"), "bash", &mark]);
                Self { command, greeting: Vec::new() }
            }
            Language::JavaScript | Language::TypeScript => {
                let setup = json!({
                    "marker": marker,
                    "typescript": *language == Language::TypeScript,
                    "compiler": download.map(|it| it.inside.to_string_lossy()),
                    "files": std::collections::BTreeMap::from_iter(JAVASCRIPT.iter().copied()),
                });
                let (boot, greeting) = (include_str!("javascript/boot.js"), setup.to_string().into_bytes());
                let command =
                    Command::new("/bin/sh").args(["-c", NODE, "node", boot, &greeting.len().to_string()]);
                Self { command, greeting }
            }
        }
    }

    fn python(source: &str, marker: &[u8], arguments: &[&OsStr]) -> Self {
        let bootstrap = format!(
            "import sys\n\
             if sys.version_info < (3, 9): sys.exit('this is Python ' + sys.version.split()[0])\n\
             sys.path[:] = filter(None, sys.path)\n\
             del sys\n\
             [exec(compile(file, '<tideyard>', 'exec'), scope) \
              for read in [__import__('sys').stdin.buffer.read] \
              for fields in [iter(read({}).split(b'\\0'))] \
              for scope in [{{'__name__': 'tideyard', 'DEFERRED': dict(zip(fields, fields))}}] \
              for file in read({}).split(b'\\0')]",
            DEFERRED.len(),
            source.len()
        );
        Self {
            command: packages::python3(["-u", "-c", &bootstrap]).args(arguments),
            greeting: [DEFERRED.as_bytes(), source.as_bytes(), marker].concat(),
        }
    }
}

/// E2B's cells run as root, and so do those of the sandboxes that `serve` keeps, where root has an image to install in.
/// On the host's root, the toolchains and their settings are in the user's home, so cells stay that user's.
pub(super) fn with_account(command: Command, sandbox: &Sandbox) -> Command {
    let (policy, plan) = (sandbox.policy(), sandbox.plan());
    if policy.kept.is_none() || !policy.allow_root || plan.rootfs != Rootfs::Image {
        return command;
    }
    // A cell must find what a command's pip has installed for the user.
    let base = "PYTHONUSERBASE";
    let packages = (!sandbox.env().contains_key(OsStr::new(base))).then(|| (base, plan.home.join(".local")));
    command.user(Some("root")).envs([("HOME", "/root"), ("USER", "root"), ("LOGNAME", "root")]).envs(packages)
}

/// For a sandbox that lacks what the language runs on.
pub(super) fn missing(language: &Language, sandbox: &Sandbox) -> Error {
    let (program, wanted) = match language {
        Language::Python => return packages::no_python(sandbox),
        Language::Jupyter(_) => ("python3", "Python 3.9 or later"),
        Language::Bash => ("bash", "bash"),
        Language::JavaScript | Language::TypeScript => ("node", "Node 18 or later"),
    };
    let remedy = match sandbox.plan().rootfs {
        Rootfs::Host => {
            format!("install {wanted}; one outside /usr and the known toolchains needs --readable-root")
        }
        Rootfs::Image => format!("choose an image that has {wanted}, with --image or --apt-package"),
    };
    ErrorCode::NotFound
        .because(format!("there is no {program} on the sandbox's PATH, which a context for {language} needs"))
        .advise(remedy)
}

/// For a program that has exited in place of starting. `said` is the end of its stderr.
pub(super) fn exited(language: &Language, exit: Exit, said: &str) -> Error {
    match language {
        Language::Jupyter(name) if exit == NO_KERNEL => ErrorCode::NotFound
            .because(format!("the sandbox has no Jupyter kernel for {name} (it has: {})", said.trim()))
            .advise(match name.as_str() {
                "java" => "put a JDK, 11 or later, on the sandbox's PATH, and Tideyard adds the kernel",
                "r" => "install R with IRkernel on this machine or in the image (Debian: r-cran-irkernel)",
                _ => {
                    "use python, javascript, typescript or bash, or install such a kernel in the sandbox or its \
                     image, as IRkernel is for R"
                }
            }),
        _ => broken(language, &format!("{}. {said}", super::kernel::ending_words(exit))),
    }
}

pub(super) fn broken(language: &Language, cause: &str) -> Error {
    let (what, remedy) = match language {
        Language::Python => return packages::broken_python(cause),
        Language::Jupyter(name) => {
            (format!("the Jupyter kernel for {name}"), "check the `argv` of its kernel.json")
        }
        Language::Bash => ("bash".into(), "check the profile that it reads as a login shell"),
        Language::JavaScript | Language::TypeScript => {
            ("Node".into(), "it must be 18 or later; check the node that commands get, and NODE_OPTIONS")
        }
    };
    let cause = cause.split_whitespace().collect::<Vec<_>>().join(" ");
    ErrorCode::Io.because(format!("{what} could not start: {cause}")).advise(remedy)
}
