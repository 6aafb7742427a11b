//! Failures, each with a stable code and a message that names the cause and the remedy.

use std::fmt;
use std::io;
use std::sync::Arc;

/// The result of anything that Tideyard can refuse or fail at.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refusal or a failure. Its message is complete by itself. Where the system, an engine or a library
/// failed first, [`source`](std::error::Error::source) gives that error, which takes no part in comparisons.
#[derive(Clone, Debug)]
pub struct Error {
    code: ErrorCode,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.code, &self.message) == (other.code, &other.message)
    }
}

impl Eq for Error {}

/// What kind of failure an [`Error`] is. A failed tool call starts with its [`as_str`](Self::as_str).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorCode {
    /// A setting or an argument is wrong.
    InvalidArgument,
    /// No file, directory or program has that name.
    NotFound,
    /// The policy or the file's mode forbids it.
    PermissionDenied,
    /// Something already has that name.
    AlreadyExists,
    /// A working directory lies outside the workspace.
    OutsideWorkspace,
    /// No tool has that name.
    UnknownTool,
    /// No process has that id.
    UnknownProcess,
    /// The process has ended, or has closed its input.
    NotRunning,
    /// The process does not read its input.
    InputBlocked,
    /// The text to replace is not in the file.
    NoMatch,
    /// The text to replace is in the file more than once.
    AmbiguousMatch,
    /// The file is not UTF-8.
    NotText,
    /// The input or the file is past a size limit.
    TooLarge,
    /// A limit on sandboxes, processes or descriptors was reached.
    LimitReached,
    /// An image or a package is still being prepared. The work goes on, so call again.
    Preparing,
    /// A package could not be installed.
    InstallFailed,
    /// The container engine or the service does not answer, or has failed.
    BackendUnavailable,
    /// The back end cannot do what was asked.
    Unsupported,
    /// No sandbox has that id.
    UnknownSandbox,
    /// The sandbox has ended.
    SandboxNotRunning,
    /// This host cannot isolate a sandbox, or the isolation could not be proved.
    IsolationUnavailable,
    /// The operating system reported another error.
    Io,
    /// A fault in Tideyard.
    Internal,
}

impl ErrorCode {
    /// The code as tools report it, such as `not_found`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidArgument => "invalid_argument",
            Self::NotFound => "not_found",
            Self::PermissionDenied => "permission_denied",
            Self::AlreadyExists => "already_exists",
            Self::OutsideWorkspace => "outside_workspace",
            Self::UnknownTool => "unknown_tool",
            Self::UnknownProcess => "unknown_process",
            Self::NotRunning => "not_running",
            Self::InputBlocked => "input_blocked",
            Self::NoMatch => "no_match",
            Self::AmbiguousMatch => "ambiguous_match",
            Self::NotText => "not_text",
            Self::TooLarge => "too_large",
            Self::LimitReached => "limit_reached",
            Self::InstallFailed => "install_failed",
            Self::Preparing => "still_preparing",
            Self::BackendUnavailable => "backend_unavailable",
            Self::Unsupported => "unsupported",
            Self::UnknownSandbox => "unknown_sandbox",
            Self::SandboxNotRunning => "sandbox_not_running",
            Self::IsolationUnavailable => "isolation_unavailable",
            Self::Io => "io_error",
            Self::Internal => "internal",
        }
    }

    pub(crate) fn because(self, message: impl fmt::Display) -> Error {
        Error { code: self, message: printable(&message.to_string()), source: None }
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Error {
    /// What kind of failure this is.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        ErrorCode::InvalidArgument.because(message)
    }

    /// A failure of the host's own I/O. `attempt` completes "cannot ...".
    pub(crate) fn io(attempt: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        ErrorCode::Io.because(format!("cannot {attempt}: {}", describe(&error))).caused_by(error)
    }

    /// A fault of ours, such as a task that has panicked.
    pub(crate) fn internal(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        ErrorCode::Internal.because(&error).caused_by(error)
    }

    /// `-v` prints the source, so it must hold no credential.
    pub(crate) fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// Adds in front what was being done, or to what.
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self { message: printable(&format!("{context}: {self}")), ..self }
    }

    /// Adds what to do about it.
    pub(crate) fn advise(self, remedy: impl fmt::Display) -> Self {
        Self { message: printable(&format!("{self}; {remedy}")), ..self }
    }
}

/// The system's words for an error, without Rust's "(os error N)".
pub(crate) fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or(&text).to_owned()
}

/// The libraries wrap a cause in layers that say nothing.
#[cfg(any(feature = "containers", feature = "images", feature = "secrets", feature = "_remote"))]
pub(crate) fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    error.source().map_or(error, root_cause)
}

/// Spells out the characters that a terminal would act on. Names in our messages may come from a
/// sandbox, which must not be able to move the cursor, forge a line or reorder text through them.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

pub(crate) fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// As one word of a shell's.
pub(crate) fn quoted(word: &std::ffi::OsStr) -> String {
    match word.to_str() {
        Some(text) if text.chars().all(|it| it.is_alphanumeric() || "/._-:".contains(it)) => text.into(),
        Some(text) if !text.contains(|it| it == '\'' || is_unprintable(it)) => format!("'{text}'"),
        _ => format!("$'{}'", word.as_encoded_bytes().escape_ascii()),
    }
}

/// "; did you mean `x`?" for the candidate that `given` most likely misspells, or nothing.
pub(crate) fn suggestion<'a>(given: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let score = |candidate: &str| {
        let mut letters = candidate.chars();
        let abbreviates = given.len() > 2
            && given.as_bytes().first() == candidate.as_bytes().first()
            && given.chars().all(|letter| letters.any(|it| it == letter));
        strsim::jaro_winkler(given, candidate).max(if abbreviates { 0.85 } else { 0.0 })
    };
    let scored = candidates.into_iter().map(|candidate| (score(candidate), candidate));
    match scored.filter(|(score, _)| *score > 0.7).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!("; did you mean `{nearest}`?"),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_carry_no_escape_sequences() {
        assert_eq!(Error::invalid("é\x1b[2J\n\u{9b}\u{202e}").to_string(), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }

    #[test]
    fn advice_keeps_the_source() {
        let error = Error::io("read", rustix::io::Errno::NOENT).advise("make it");
        let source = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound));
        assert_eq!(error, ErrorCode::Io.because(&error));
    }

    #[test]
    fn only_near_names_are_suggested() {
        assert_eq!(suggestion("comand", ["cwd", "command"]), "; did you mean `command`?");
        assert_eq!(suggestion("cmd", ["cwd", "command"]), "; did you mean `command`?");
        assert_eq!(suggestion("zzz", ["cwd", "command"]), "");
    }
}
