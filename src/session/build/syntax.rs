//! Refuses, by name and before any step runs, what a Dockerfile has that the builder lacks.

use std::collections::HashMap;

use crate::error::{Error, ErrorCode, Result, suggestion};
use crate::policy::image::{Containerfile, Instruction};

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
const MOUNT_OPTIONS: [&str; 17] = [
    "type",
    "target",
    "dst",
    "destination",
    "source",
    "src",
    "from",
    "uid",
    "gid",
    "mode",
    "id",
    "sharing",
    "size",
    "rw",
    "readwrite",
    "ro",
    "readonly",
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
            ("--mount", _) => check_mount(value)?,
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

fn check_mount(text: &str) -> Result<()> {
    let options = mount_options(text);
    if let Some(kind) = options.get("type").filter(|it| !["bind", "cache", "tmpfs"].contains(it)) {
        return Err(unsupported(&format!("`RUN --mount=type={kind:.40}`")));
    }
    let unknown = options.keys().find(|name| !MOUNT_OPTIONS.contains(name));
    unknown.map_or(Ok(()), |name| Err(unsupported(&format!("a mount's option `{name:.40}`"))))
}

pub(super) fn mount_options(text: &str) -> HashMap<&str, &str> {
    text.trim_matches(['"', '\''])
        .split(',')
        .map(|option| option.split_once('=').unwrap_or((option, "")))
        .collect()
}

pub(super) fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or_else(|| unsupported(&format!("`--chmod={text:.40}`, which is no octal mode,")))
}

pub(super) fn unsupported(what: &str) -> Error {
    ErrorCode::Unsupported
        .because(format!("{what} is not supported"))
        .advise("do without it, or build the image with an engine and name its archive with --image")
}
