//! The syntax of npm's settings, which pnpm, Yarn and Bun read too.

use std::env;

use super::text_variables;

/// Besides the registry of one scope, the settings that decide which files are found.
const SOURCES: &[&str] = &["registry", "before", "min-release-age", "tag"];

pub(super) fn is_source(name: &str) -> bool {
    SOURCES.contains(&name) || name.starts_with('@') && name.ends_with(":registry")
}

/// The settings that our `npm_config_*` variables make.
pub(super) fn from_variables() -> impl Iterator<Item = (String, String)> {
    text_variables().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| {
        let (prefix, name) = name.split_at_checked("npm_config_".len())?;
        let is_plain = !name.starts_with(['/', '_']);
        let name = if is_plain { name.to_lowercase().replace('_', "-") } else { name.into() };
        prefix.eq_ignore_ascii_case("npm_config_").then_some((name, value))
    })
}

/// A line of an npmrc file, with its `${VARIABLES}` filled in.
pub(super) fn assignment(line: &str) -> Option<(String, String)> {
    let (name, value) = line.trim().split_once('=').filter(|(name, _)| !name.starts_with([';', '#']))?;
    let value = match value.trim() {
        quoted if quoted.starts_with('"') => serde_json::from_str(quoted).unwrap_or_else(|_| quoted.into()),
        quoted if quoted.starts_with('\'') => quoted.trim_matches('\'').into(),
        plain => plain.split([';', '#']).next()?.trim_end().to_owned(),
    };
    let filled = |text: &str| {
        let mut pieces = text.split("${");
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(start, |text, piece| match piece.split_once('}') {
            Some((name, rest)) => text + &env::var(name.trim_end_matches('?')).unwrap_or_default() + rest,
            None => text + "${" + piece,
        })
    };
    Some((filled(name.trim()), filled(&value)))
}
