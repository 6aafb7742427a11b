//! Finds out about a sandbox's Python, from inside. The answer comes from the sandbox, and is not trusted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use super::installer::follow;
use super::requirement::normalised;
use crate::error::{Error, ErrorCode, Result};
use crate::plan::Rootfs;
use crate::sandbox::{Command, Exit, Process, Sandbox};

/// What [`python3`] exits with where there is none.
pub(crate) const NO_PYTHON: u8 = 127;
const MAX_ANSWER_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(40);

/// The sandbox's `python3`, with these arguments.
pub(crate) fn python3<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    Command::new("/bin/sh").args(["-c", include_str!("python3.sh"), "python3"]).args(arguments)
}

pub(crate) fn no_python(sandbox: &Sandbox) -> Error {
    let remedy = match sandbox.plan().rootfs {
        Rootfs::Host => {
            "install Python 3.9 or later; one outside /usr and the known toolchains needs --readable-root"
        }
        Rootfs::Image => "choose an image that has it, with --image or --python-version",
    };
    ErrorCode::NotFound.because("there is no python3 on the sandbox's PATH").advise(remedy)
}

/// Starts a program of [`python3`]'s. An image that lacks even the shell for that has no Python either.
async fn start_python(sandbox: &Sandbox, command: Command) -> Result<Process> {
    sandbox.spawn(command).await.map_err(|failure| match failure.error.code() {
        ErrorCode::NotFound if failure.program_failed => no_python(sandbox),
        _ => failure.error,
    })
}

pub(crate) fn broken_python(cause: &str) -> Error {
    ErrorCode::Io
        .because(format!(
            "Python could not start: {}",
            cause.split_whitespace().collect::<Vec<_>>().join(" ")
        ))
        .advise(
            "it must be 3.9 or later; check the python3 that commands get, and any .venv or .python-version",
        )
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Python {
    pub version: String,
    /// Equal for interpreters that can use the same packages.
    pub(super) identity: String,
    /// Outside any virtual environment.
    pub(super) executable: PathBuf,
    /// Where pip's code is; empty if there is none.
    pub(super) pip: String,
    /// The environment that was made in the home, and its directory of packages.
    pub layer: PathBuf,
    pub layer_site: PathBuf,
    /// Versions, by name.
    pub packages: BTreeMap<String, String>,
}

impl Python {
    /// `command` runs a Python that reads its program from stdin; `probe.py` lists the arguments.
    pub async fn probe(sandbox: &Sandbox, command: Command) -> Result<Self> {
        let (process, mut answer) = (start_python(sandbox, command.merge_stderr()).await?, Vec::new());
        let keep = |bytes: &[u8]| answer.extend(bytes.iter().take(MAX_ANSWER_BYTES - answer.len()));
        let exit = tokio::time::timeout(TIMEOUT, follow(process, include_bytes!("probe.py"), keep)).await;
        match exit.map_err(|_| broken_python("it did not answer"))?? {
            Exit::Code(0) => Ok(Self::parse(&answer)),
            Exit::Code(NO_PYTHON) if answer.is_empty() => Err(no_python(sandbox)),
            _ => {
                let said = answer.split(|byte| *byte == 0).step_by(3).collect::<Vec<_>>().concat();
                Err(broken_python(&String::from_utf8_lossy(&said[said.len().saturating_sub(600)..])))
            }
        }
    }

    /// Whatever else was printed, as by a `sitecustomize`, lies between the records.
    fn parse(answer: &[u8]) -> Self {
        let fields: Vec<&[u8]> = answer.split(|byte| *byte == 0).collect();
        let mut this = Self::default();
        for [_, name, value] in fields.as_chunks().0 {
            let (text, path) = (String::from_utf8_lossy(value), || OsString::from_vec(value.to_vec()).into());
            match *name {
                b"version" => this.version = plain(&text),
                b"identity" => this.identity = text.into(),
                b"executable" => this.executable = path(),
                b"pip" => this.pip = text.into(),
                b"layer" => this.layer = path(),
                b"layer_site" => this.layer_site = path(),
                b"package" => {
                    let mut parts = text.rsplit_once('.').unwrap_or_default().0.split('-').map(plain);
                    let name = normalised(&parts.next().unwrap_or_default());
                    // The first on sys.path is the one that is imported.
                    this.packages.entry(name).or_insert(parts.next().unwrap_or_default());
                }
                _ => {}
            }
        }
        this
    }
}

/// Names and versions go into a tool's description, which a model trusts more than any output.
fn plain(text: &str) -> String {
    text.chars().take_while(|it| it.is_ascii_alphanumeric() || "._+!".contains(*it)).take(64).collect()
}
