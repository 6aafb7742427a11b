//! Finds the keys that are written out in a skill or a script, where a wrong guess would break something.

use super::keys::{WITHHELD, ends_in, is_mixed};
use crate::policy::network::PLACEHOLDER_PREFIX;

/// A bare `key` or `auth` is mostly something else in a program.
const KEY_NAMES: &[&str] = &["access_key", "api_key", "apikey", "password", "secret", "secret_key", "token"];
const MIN_RANDOM_BYTES: usize = 12;
const PEM_HEADER_END: &str = "PRIVATE KEY-----";

/// Replaces private keys, and the random-looking literals that follow a key's name or `Bearer`.
pub(super) fn without_written_keys(text: &str) -> String {
    let text = without_private_keys(text);
    let is_in_key = |it: char| it.is_ascii_alphanumeric() || "-_+/".contains(it);
    let (mut cleaned, mut at) = (String::with_capacity(text.len()), 0);
    for piece in text.split_inclusive(|it| !is_in_key(it)) {
        let (run, after) = piece.split_at(piece.trim_end_matches(|it| !is_in_key(it)).len());
        let is_key = looks_random(run) && is_given_as_key(&text[..at], after);
        cleaned.extend([if is_key { WITHHELD } else { run }, after]);
        at += piece.len();
    }
    cleaned
}

fn looks_random(run: &str) -> bool {
    run.split(['-', '_']).any(|part| part.len() >= MIN_RANDOM_BYTES && is_mixed(part))
        && !run.starts_with('/')
        && !run.starts_with(PLACEHOLDER_PREFIX)
}

/// Without quotes it must end its line, as in YAML or a shell, since it could be a variable's name otherwise.
fn is_given_as_key(before: &str, after: &str) -> bool {
    let unquoted = before.strip_suffix(['"', '\'']);
    let is_literal = unquoted.is_some() || (["", "\n", "\r"].contains(&after) && !before.ends_with("= "));
    let Some(start) = unquoted.unwrap_or(before).trim_end_matches(' ').strip_suffix(['=', ':']) else {
        return before.ends_with("Bearer ");
    };
    let start = start.trim_end_matches([' ', '"', '\'', ']']);
    let name = start.rsplit(|it: char| !it.is_ascii_alphanumeric() && !"-_".contains(it)).next();
    is_literal && name.is_some_and(|it| ends_in(it, KEY_NAMES))
}

fn without_private_keys(text: &str) -> String {
    let clean = |piece: &str| match piece.split_once("-----END") {
        // An example has a few dots there.
        Some((body, rest)) if body.len() > 60 && !body.contains("-----") => {
            format!("{WITHHELD}-----END{rest}")
        }
        _ => piece.to_owned(),
    };
    let mut pieces = text.split_inclusive(PEM_HEADER_END);
    pieces.next().map(String::from).into_iter().chain(pieces.map(clean)).collect()
}
