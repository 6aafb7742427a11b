//! Refuses, by name and before any step runs, what a Dockerfile has that the builder lacks.

use super::mounts::Mount;
use crate::error::{Error, ErrorCode, Result, suggestion};
use crate::image::changed_mode;
use crate::policy::image::{ARCHITECTURE, Containerfile, Instruction};

/// Each with the least number of its arguments, and its flags. `--link` changes only how layers are cached.
const VERBS: [(&str, usize, &[&str]); 17] = [
    ("ADD", 2, &["--chmod", "--chown", "--link"]),
    ("ARG", 1, &[]),
    ("CMD", 0, &[]),
    ("COPY", 2, &["--chmod", "--chown", "--from", "--link"]),
    ("ENTRYPOINT", 0, &[]),
    ("ENV", 1, &[]),
    ("EXPOSE", 1, &[]),
    ("FROM", 1, &["--platform"]),
    ("HEALTHCHECK", 1, &["--interval", "--retries", "--start-interval", "--start-period", "--timeout"]),
    ("LABEL", 1, &[]),
    ("MAINTAINER", 1, &[]),
    ("RUN", 1, &["--mount", "--network"]),
    ("SHELL", 1, &[]),
    ("STOPSIGNAL", 1, &[]),
    ("USER", 1, &[]),
    ("VOLUME", 1, &[]),
    ("WORKDIR", 1, &[]),
];
const MAX_INSTRUCTIONS: usize = 10_000;

/// One stage's instructions.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    pub name: Option<&'a str>,
    pub from: &'a Instruction,
    pub body: &'a [Instruction],
}

/// The `ARG`s before the first `FROM`, and the stages, of which there is at least one.
pub(super) fn sections(file: &Containerfile) -> Result<(&[Instruction], Vec<Section<'_>>)> {
    if let Some(name) = file.foreign_frontend() {
        return Err(unsupported(&format!("`# syntax={name:.100}`")));
    }
    if file.instructions.len() > MAX_INSTRUCTIONS {
        return Err(ErrorCode::TooLarge.because("it has more than the limit of 10,000 instructions"));
    }
    let start = file.instructions.iter().take_while(|it| it.verb == "ARG").count();
    let (preamble, rest) = file.instructions.split_at(start);
    let mut sections = Vec::new();
    for stage in rest.chunk_by(|_, next| next.verb != "FROM") {
        let Some((from, body)) = stage.split_first() else { continue };
        let name = match &from.arguments[..] {
            [_] if from.verb == "FROM" => None,
            [_, word, name] if from.verb == "FROM" && word.eq_ignore_ascii_case("AS") => Some(name.as_str()),
            _ => {
                let cause = format!(
                    "line {} is {}, where `FROM IMAGE [AS NAME]` was expected",
                    from.line,
                    from.summary()
                );
                return Err(Error::invalid(cause));
            }
        };
        sections.push(Section { name, from, body });
    }
    if sections.is_empty() {
        return Err(Error::invalid("it has no `FROM`"));
    }
    Ok((preamble, sections))
}

pub(super) fn check(instruction: &Instruction) -> Result<()> {
    let Instruction { verb, flags, arguments, heredocs, .. } = instruction;
    let Some((_, least, known)) = VERBS.iter().find(|(name, ..)| name == verb) else {
        let hint = suggestion(verb, VERBS.iter().map(|(name, ..)| *name));
        return Err(Error::invalid(format!("`{verb:.40}` is no instruction{hint}"))
            .advise("the line before may lack its \\, or a heredoc its last line"));
    };
    if instruction.json().map_or(arguments.len(), |words| words.len()) < *least {
        return Err(Error::invalid(format!("`{verb}` lacks an argument")));
    }
    for flag in flags {
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        match (name, value) {
            _ if !known.contains(&name) => return Err(unsupported(&format!("`{verb} {name:.40}`"))),
            ("--link", _) | ("--network", "none" | "default") => {}
            (_, "") => return Err(Error::invalid(format!("`{name}` takes its value after an `=`"))),
            ("--network", _) => return Err(unsupported(&format!("`RUN {flag:.40}`"))),
            ("--mount", _) => Mount::parse(value).check()?,
            ("--chmod", _) if !value.contains(['$', '"', '\'']) => mode(value).map(drop)?,
            _ => {}
        }
    }
    match verb.as_str() {
        "SHELL" if instruction.json().is_none() => {
            Err(Error::invalid(r#"expected a JSON array, such as ["/bin/bash", "-c"]"#))
        }
        "ADD" if arguments.iter().any(|it| it.contains("://")) => {
            Err(unsupported("`ADD` of a URL").advise("or fetch it in a `RUN`"))
        }
        _ if instruction.is_on_build && !heredocs.is_empty() => Err(unsupported("a heredoc in `ONBUILD`")),
        "RUN" | "COPY" | "ADD"
            if heredocs.is_empty() && arguments.first().is_some_and(|it| it.starts_with("<<")) =>
        {
            Err(Error::invalid("its heredoc has no last line")
                .advise("that is its name alone, with no space around it"))
        }
        _ => Ok(()),
    }
}

/// A mode in octal, or else changes in letters.
pub(super) fn mode(text: &str) -> Result<(Option<u32>, Option<String>)> {
    match octal(text) {
        Ok(mode) => Ok((Some(mode), None)),
        Err(_) if changed_mode(text, 0, false).is_some() => Ok((None, Some(text.into()))),
        Err(error) => Err(error.advise("or use letters, as in u+x")),
    }
}

pub(super) fn octal(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| {
        Error::invalid(format!("{text:.40?} is no mode")).advise("write it in octal, as in 755")
    })
}

/// In any of BuildKit's spellings. The variant is not looked at.
pub(super) fn is_this_machine(platform: &str) -> bool {
    let platform = platform.to_lowercase().replace("x86_64", "amd64").replace("x86-64", "amd64");
    let platform = platform.replace("aarch64", "arm64");
    match platform.split('/').collect::<Vec<_>>()[..] {
        ["linux"] => true,
        [architecture] | ["linux", architecture, ..] => architecture == ARCHITECTURE,
        _ => false,
    }
}

pub(super) fn unsupported(what: &str) -> Error {
    ErrorCode::Unsupported
        .because(format!("{what} is not supported"))
        .advise("do without it, or build the image with an engine and name its archive with --image")
}
