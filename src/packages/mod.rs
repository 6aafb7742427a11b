//! Python packages: installed once in a sandbox of their own, cached, and shown read-only.

use crate::error::{Error, ErrorCode};
use crate::guest::wire::Program;

/// What [`python3`] exits with where there is none.
pub(crate) const NO_PYTHON: u8 = 127;

/// The sandbox's `python3`, with these arguments.
pub(crate) fn python3<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Program {
    let launcher = ["/bin/sh", "-c", include_str!("python3.sh"), "python3"];
    Program::Argv { argv: launcher.into_iter().chain(arguments).map(Into::into).collect() }
}

pub(crate) fn no_python() -> Error {
    ErrorCode::NotFound.because("there is no python3 on the sandbox's PATH").advise(
        "install Python 3.9 or later, or use an image that has it; one outside /usr and the known toolchains \
         needs --readable-root",
    )
}
