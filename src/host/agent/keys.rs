//! Recognises an API key or a password, by the name that it is given or by its looks.

use crate::host::toolchains::pattern;

/// A shorter value is a dummy, such as the `ollama` that a local server is given.
pub(super) const MIN_KEY_BYTES: usize = 8;
pub(super) const WITHHELD: &str = "WITHHELD";
/// The ends of names, as [`ends_in`] takes them.
const KEY_NAMES: &[&str] = &[
    "accesstoken",
    "apikey",
    "apitoken",
    "auth",
    "authorization",
    "authtoken",
    "clientsecret",
    "cookie",
    "credential",
    "credentials",
    "key",
    "pass",
    "passphrase",
    "passwd",
    "password",
    "pat",
    "pw",
    "pwd",
    "secret",
    "sig",
    "token",
];
const KEY_PREFIXES: &[&str] = &[
    "AIza",
    "AKIA",
    "eyJ",
    "gho_",
    "ghp_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "gsk_",
    "hf_",
    "npm_",
    "sk-",
    "sk_",
    "xai-",
    "xox",
];

/// Whether a user's variable may come along, where one of the `patterns` asks for it.
pub(super) fn is_passed(patterns: &[impl AsRef<str>], name: &str, value: &str) -> bool {
    patterns.iter().any(|it| pattern::matches(it.as_ref(), name.as_bytes()))
        && !names_key(name)
        && !holds_key(value)
}

pub(super) fn holds_key(text: &str) -> bool {
    text.split(|it| !is_in_run(it)).any(starts_as_key)
}

pub(super) fn is_scheme(word: &str) -> bool {
    ["bearer", "basic", "token"].iter().any(|it| word.eq_ignore_ascii_case(it))
}

pub(super) fn names_key(name: &str) -> bool {
    (ends_in(name, KEY_NAMES) || names_password(name)) && name != "env_key"
}

pub(super) fn names_password(name: &str) -> bool {
    ends_in(name, &["password", "passwd"]) || name.ends_with("PASSWORD")
}

/// By whole words, so that `apiKey`, `api-key` and `API_KEY` end in `key`, and `monkey` does not.
pub(super) fn ends_in(name: &str, ends: &[&str]) -> bool {
    let (mut words, mut was_lower) = (String::from("_"), false);
    for letter in name.trim_end_matches([':', '"', '\'', '\\']).chars() {
        if was_lower && letter.is_ascii_uppercase() {
            words.push('_');
        }
        words.push(if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '_' });
        was_lower = letter.is_ascii_lowercase();
    }
    ends.iter().any(|end| words.strip_suffix(end).is_some_and(|before| before.ends_with('_')))
}

pub(super) fn without_login(word: &str) -> String {
    // As Go's driver for MySQL has it.
    if let Some((_, server)) = word.rsplit_once("@tcp(") {
        return format!("{WITHHELD}@tcp({server}");
    }
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    match authority.rsplit_once('@').filter(|(login, _)| *login != "git") {
        Some((login, _)) => format!("{scheme}://{WITHHELD}{}", &rest[login.len()..]),
        None => word.into(),
    }
}

/// As in `--token=...`, `API_KEY=...`, `X-Api-Key:...` and a URL's query.
pub(super) fn without_assigned_keys(word: &str, could_be_key: impl Fn(&str, &str) -> bool) -> String {
    let clean = |part: &str| {
        let pair = part.trim_end_matches(['?', '&', ';']);
        let is_key = |(at, _): &(usize, &str)| {
            let value = pair[at + 1..].trim_matches(['"', '\'']);
            names_key(&pair[..*at]) && could_be_key(&pair[..*at], value) && !is_scheme(value)
        };
        match pair.match_indices(['=', ':']).take(32).find(is_key) {
            Some((at, _)) => {
                let value = pair[at + 1..].trim_matches(['"', '\'']);
                format!("{}{}", &part[..=at], part[at + 1..].replacen(value, WITHHELD, 1))
            }
            None => part.to_owned(),
        }
    };
    word.split_inclusive(['?', '&', ';']).map(clean).collect()
}

fn is_in_run(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '-' | '_')
}

pub(super) fn is_mixed(run: &str) -> bool {
    run.contains(|it: char| it.is_ascii_digit()) && run.contains(char::is_alphabetic)
}

fn starts_as_key(run: &str) -> bool {
    run.len() >= 20 && KEY_PREFIXES.iter().any(|it| run.starts_with(it)) && is_mixed(run)
}

/// Replaces the runs of characters that start as a service's keys do, and with `or_random` those that look random.
pub(super) fn without_keys(text: &str, or_random: bool) -> String {
    let clean = |piece: &str| {
        let run = piece.trim_end_matches(|it| !is_in_run(it));
        let is_random = || {
            run.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                || run.split(['-', '_']).any(|part| part.len() >= 16 && is_mixed(part))
        };
        match starts_as_key(run) || (or_random && !run.starts_with("tideyard_") && is_random()) {
            true => piece.replacen(run, WITHHELD, 1),
            false => piece.to_owned(),
        }
    };
    text.split_inclusive(|it| !is_in_run(it)).map(clean).collect()
}
