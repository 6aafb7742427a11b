//! The ways to name an image.

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) const DOCKER_HUB: &str = "docker.io";
/// Stands for the registry of the images that were made here, such as snapshots.
pub(crate) const LOCAL: &str = "localhost";
const EXPECTED: &str = "expected an image's name, such as debian:12";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Name(Name),
    /// Of a stored image: `sha256:` and 64 digits.
    Id(String),
    Archive(Archive),
}

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    registry: Option<String>,
    repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    Tag(String),
    Digest(String),
}

/// `FORMAT:PATH[:NAME]`
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Archive {
    pub format: &'static str,
    pub path: PathBuf,
    /// Chooses among several images.
    pub name: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match Archive::parse(text) {
            Some(archive) if archive.path == Path::new("") => Err("expected a path after the colon"),
            Some(archive) => Ok(Self::Archive(archive)),
            None if is_digest(text) => Ok(Self::Id(text.into())),
            None => Name::parse(text).map(Self::Name),
        }
    }
}

impl Archive {
    pub fn parse(text: &str) -> Option<Self> {
        let (format, rest) = text.split_once(':')?;
        let format = ["oci", "oci-archive", "docker-archive"].into_iter().find(|it| *it == format)?;
        // The path may have been made absolute, by a directory with a colon in its name.
        let ends = rest.match_indices(':').map(|(at, _)| at).chain([rest.len()]);
        let end = ends.clone().rfind(|end| rest.starts_with('/') && Path::new(&rest[..*end]).exists());
        let end = end.or(ends.min())?;
        Some(Self { format, path: rest[..end].into(), name: rest.get(end + 1..).map(String::from) })
    }
}

impl fmt::Display for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.format, self.path.display())?;
        self.name.iter().try_for_each(|name| write!(f, ":{name}"))
    }
}

impl Name {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (text, digest) = text.split_once('@').map_or((text, None), |(text, digest)| (text, Some(digest)));
        let (registry, rest) = split_registry(text);
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_word = |text: &str| {
            text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if !(repository.split('/').all(is_word)
            && repository.len() <= 255
            && is_word(tag)
            && tag.len() <= 128)
        {
            return Err(EXPECTED);
        }
        let version = match digest {
            None => Version::Tag(tag.into()),
            Some(digest) if is_digest(digest) => Version::Digest(digest.into()),
            Some(_) => return Err("expected sha256: and 64 hex digits after the @"),
        };
        let registry = registry.map(self::registry).transpose().map_err(|_| EXPECTED)?;
        Ok(Self { registry, repository: repository.into(), version })
    }

    pub fn registry(&self) -> &str {
        self.registry.as_deref().unwrap_or(DOCKER_HUB)
    }

    pub fn repository(&self) -> String {
        let is_official = self.registry() == DOCKER_HUB && !self.repository.contains('/');
        format!("{}{}", if is_official { "library/" } else { "" }, self.repository)
    }

    /// The name as that of an image made here, unless it names a registry.
    pub fn as_local(&self) -> Option<Self> {
        let is_free = self.registry.as_deref().is_none_or(|it| it == LOCAL);
        is_free.then(|| Self { registry: Some(LOCAL.into()), ..self.clone() })
    }
}

/// In full, so that each image has one spelling.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry(), self.repository())?;
        match &self.version {
            Version::Tag(tag) => write!(f, ":{tag}"),
            Version::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

pub(crate) fn split_registry(image: &str) -> (Option<&str>, &str) {
    match image.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == LOCAL => (Some(first), rest),
        _ => (None, image),
    }
}

/// `HOST[:PORT]`, in the one spelling by which registries are compared.
pub(crate) fn registry(text: &str) -> Result<String, &'static str> {
    let text = text.to_ascii_lowercase();
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((&text, "443"));
    let is_label =
        |label: &str| !label.is_empty() && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.len() <= 253 && host.split('.').all(is_label),
    };
    match (host, port.parse::<u16>()) {
        ("index.docker.io" | "registry-1.docker.io", Ok(443)) => Ok(DOCKER_HUB.into()),
        (_, Ok(443)) if is_host && host != LOCAL => Ok(host.into()),
        (_, Ok(1..)) if is_host && !port.starts_with(['+', '0']) => Ok(text),
        _ => Err("expected a registry's HOST or HOST:PORT, such as docker.io"),
    }
}

pub(crate) fn is_digest(text: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix("sha256:").is_some_and(|digits| digits.len() == 64 && is_hex(digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_image_has_one_spelling() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("a.b", "docker.io/library/a.b:latest"),
            ("index.docker.io/debian:12", "docker.io/library/debian:12"),
            ("someone/tool", "docker.io/someone/tool:latest"),
            ("GHCR.io:443/a/b:V1", "ghcr.io/a/b:V1"),
            ("localhost:5000/a", "localhost:5000/a:latest"),
            ("[::1]:5000/a", "[::1]:5000/a:latest"),
            (&format!("a.io/b:1@{digest}"), &format!("a.io/b@{digest}")),
        ] {
            assert_eq!(Name::parse(text).unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_name_holds_nothing_that_means_something_in_a_url() {
        for text in
            ["", "a/../b", "a?b", "a.io/b#c", "a.io:x/b", "u@a.io/b", "a:", "a//b", "a:b:c", "a@sha256:1"]
        {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_archives_name_may_hold_colons() {
        let archive = Archive::parse("docker-archive:a.tar:debian:12").unwrap();
        assert_eq!((archive.path.to_str(), archive.name.as_deref()), (Some("a.tar"), Some("debian:12")));
    }
}
