//! Secrets: the sandbox holds a placeholder, and the gateway sends the value to the secret's hosts.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::{Host, Rule};

/// A shorter value would be found, and replaced, all over ordinary responses.
const MIN_VALUE_BYTES: usize = 4;
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 10;
pub(crate) const PLACEHOLDER_PREFIX: &str = "tideyard_";
/// What is left after the prefix must tell secrets apart.
const MIN_PLACEHOLDER_BYTES: usize = 20;
const USUAL_PLACEHOLDER_BYTES: usize = 40;

#[derive(Clone, Debug, serde::Serialize)]
pub(crate) struct Secret {
    pub name: String,
    pub hosts: Vec<Rule>,
    pub placeholder: String,
    /// The placeholder is replaced in a URL's query too.
    pub in_query: bool,
    #[serde(skip)]
    pub source: Source,
}

/// Where a value comes from.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Source {
    /// Our own variable of the secret's name.
    Variable(Value),
    /// By the program that embeds us.
    Given(Value),
    File(PathBuf),
    Command(String),
    /// The user's credential helper, for this `HOST[:PORT]`.
    GitCredential(String),
}

/// Fit to be sent in a header.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Value {
    /// In Basic authentication, it replaces the user that the sandbox has sent.
    pub user: Option<String>,
    pub text: String,
}

impl Secret {
    pub fn new(name: String, hosts: Vec<Rule>, source: Source) -> Self {
        // With a placeholder as long as the value, a scrubbed response keeps its length.
        let length = match &source {
            Source::File(path) => Value::in_file(path).ok().map(|value| value.text.len()),
            other => other.fixed().map(|value| value.text.len()),
        };
        let length = length.filter(|it| *it >= MIN_PLACEHOLDER_BYTES).unwrap_or(USUAL_PLACEHOLDER_BYTES);
        // The same in every run, since programs store their keys in the lasting home.
        let digest = blake3::hash(name.as_bytes()).to_hex();
        let placeholder = PLACEHOLDER_PREFIX.chars().chain(digest.chars().cycle()).take(length).collect();
        Self { name, hosts, placeholder, in_query: false, source }
    }

    /// The sandbox's variable that holds the placeholder.
    pub fn variable(&self) -> Option<&str> {
        (!matches!(self.source, Source::GitCredential(_))).then_some(&self.name)
    }

    /// Without a port, it asks about any.
    pub fn is_for(&self, host: &Host, port: Option<u16>) -> bool {
        self.hosts.iter().any(|rule| rule.matches(host, port))
    }

    /// Whether it sends nothing anywhere that `other` would not.
    pub fn is_within(&self, other: &Self) -> bool {
        (&self.name, &self.source) == (&other.name, &other.source)
            && (other.in_query || !self.in_query)
            && self.hosts.iter().all(|host| other.hosts.contains(host))
    }
}

impl Source {
    pub fn fixed(&self) -> Option<&Value> {
        match self {
            Self::Variable(value) | Self::Given(value) => Some(value),
            _ => None,
        }
    }
}

impl fmt::Display for Source {
    /// Leaves out a command's text, which may hold the value.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Variable(_) => f.write_str("the variable"),
            Self::Given(_) => f.write_str("the given value"),
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Command(_) => f.write_str("the command"),
            Self::GitCredential(_) => f.write_str("git's credential helper"),
        }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Value {
    /// Drops the white space around it.
    pub fn new(bytes: &[u8]) -> Result<Self, &'static str> {
        match str::from_utf8(bytes.trim_ascii()) {
            _ if bytes.len() > MAX_VALUE_BYTES => Err("the value is longer than 16 KiB"),
            Ok("") => Err("the value is empty"),
            Ok(text) if text.len() < MIN_VALUE_BYTES => Err("the value is shorter than 4 bytes"),
            Ok(text) if !text.contains(char::is_control) => Ok(Self { user: None, text: text.into() }),
            _ => Err("the value is not one line of text"),
        }
    }

    pub fn in_file(path: &std::path::Path) -> Result<Self, String> {
        use std::io::Read;
        let mut bytes = Vec::new();
        let mut read = || match path.metadata()?.is_file() {
            true => std::fs::File::open(path)?.take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut bytes),
            false => Err(std::io::Error::other("not a regular file")),
        };
        read().map_err(|error| crate::error::describe(&error))?;
        Ok(Self::new(&bytes)?)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Value").finish_non_exhaustive()
    }
}

pub(crate) fn secret_name(text: &str) -> Result<String, &'static str> {
    let is_name = text.starts_with(|it: char| !it.is_ascii_digit())
        && text.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    is_name.then(|| text.into()).ok_or("a secret has a variable's name: letters, digits and underscores")
}

/// One `--secret`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SecretHosts {
    pub name: String,
    pub hosts: Vec<Rule>,
}

impl FromStr for SecretHosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, hosts) = text.split_once('@').ok_or("write NAME@HOST, as in API_KEY@api.example.com")?;
        let hosts = hosts.split(',').map(|host| match host.trim() {
            "*" => Err("a secret goes only to hosts that are named"),
            host => host.parse(),
        });
        Ok(Self { name: secret_name(name)?, hosts: hosts.collect::<Result<_, _>>()? })
    }
}

/// One `--secret-from`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SecretFrom {
    pub name: String,
    pub source: Source,
}

impl FromStr for SecretFrom {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write NAME=file:PATH or NAME=command:CMD";
        let (name, source) = text.split_once('=').ok_or(USAGE)?;
        let source = match source.split_once(':').filter(|(_, rest)| !rest.trim().is_empty()) {
            Some(("file", path)) => Source::File(path.into()),
            Some(("command", script)) => Source::Command(script.into()),
            _ => return Err(USAGE),
        };
        Ok(Self { name: secret_name(name)?, source })
    }
}
