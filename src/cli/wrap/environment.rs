//! Variables that are for the server alone.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use crate::error::{Error, Result};
use crate::policy::read_text;

/// A client sets an entry's `env` on the program that it starts, which is us. Under this prefix a
/// variable such as `HOME` or `LD_PRELOAD` has no effect until it is inside the sandbox.
pub(super) const PREFIX: &str = "TIDEYARD_SERVER_ENV_";

pub(super) type Variables = Vec<(OsString, OsString)>;

/// Those of `variables` that have the prefix, without it.
pub(super) fn unprefixed(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Variables {
    let own = |(name, value): (OsString, OsString)| {
        Some((OsString::from_vec(name.as_bytes().strip_prefix(PREFIX.as_bytes())?.into()), value))
    };
    variables.into_iter().filter_map(own).collect()
}

pub(super) fn handed_over() -> Variables {
    unprefixed(std::env::vars_os())
}

/// Reads a `.env` file. Nothing in it is expanded.
pub(super) fn read(path: &Path) -> Result<Variables> {
    let text = read_text("--env-file", &super::absolute(path))?;
    let lines =
        text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    // The message never shows the line, which may be a secret.
    let fault =
        |number| Error::invalid(format!("{}:{number}: expected KEY=VALUE on one line", path.display()));
    lines.map(|(line, number)| assignment(line).ok_or_else(|| fault(number))).collect()
}

fn assignment(line: &str) -> Option<(OsString, OsString)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let (name, value) = (name.trim(), value.trim_start());
    let ends = |rest: &str| rest.trim_start().is_empty() || rest.trim_start().starts_with('#');
    let value = match value.chars().next() {
        Some('\'') => value[1..].split_once('\'').filter(|(_, rest)| ends(rest))?.0.into(),
        Some('"') => {
            let (mut text, mut characters) = (String::new(), value[1..].chars());
            loop {
                match characters.next()? {
                    '"' => break ends(characters.as_str()).then_some(text)?,
                    '\\' => match characters.next()? {
                        'n' => text.push('\n'),
                        escaped @ ('"' | '\\') => text.push(escaped),
                        other => text.extend(['\\', other]),
                    },
                    character => text.push(character),
                }
            }
        }
        _ => value.split(" #").next()?.trim_end().into(),
    };
    (!name.is_empty() && !name.contains(char::is_whitespace)).then(|| (name.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_are_read_as_people_write_them() {
        for line in ["A=b#c d", "export A = b#c d # note", "A='b#c d' # note", r#"A="b#c d""#] {
            assert_eq!(assignment(line), Some(("A".into(), "b#c d".into())), "{line}");
        }
        assert_eq!(assignment(r#"A="x\n\"\d""#), Some(("A".into(), "x\n\"\\d".into())));
        for line in ["A", "=b", "A=\"open", "A='b' c", "two words=b"] {
            assert_eq!(assignment(line), None, "{line}");
        }
    }
}
