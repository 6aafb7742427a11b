//! Takes the keys out of an agent's settings.
//!
//! Where keys usually are, in a table of variables or headers, only what is known to be harmless stays. Elsewhere a
//! key is known by its field's name, by the word before it, or by its looks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use serde_json::{Map, Value};

use super::document::assignment;
use super::keys::{
    MIN_KEY_BYTES, WITHHELD, ends_in, holds_key, is_mixed, is_scheme, names_key, names_password,
    without_assigned_keys, without_keys, without_login,
};
use super::prose::without_written_keys;
use crate::policy::Policy;

/// The ends of names, in lower case and with `_` between their words.
const TABLES: &[&str] = &["env", "environment", "headers", "query_params", "set"];
const COMMANDS: &[&str] = &["args", "command", "notify", "url", "cmd"];
const HARMLESS_NAMES: &[&str] =
    &["accept", "content_type", "dir", "lang", "level", "mode", "model", "node_env", "path", "region", "tz"];
/// Inside, they would lead round the gateway, or to a file that is not there.
const GATEWAY_VARIABLES: &[&str] = &[
    "all_proxy",
    "curl_ca_bundle",
    "http_proxy",
    "https_proxy",
    "no_proxy",
    "node_extra_ca_certs",
    "requests_ca_bundle",
    "ssl_cert_dir",
    "ssl_cert_file",
];

pub(crate) struct Scrubber<'a> {
    policy: &'a Policy,
    /// The secrets' values, each with its placeholder.
    placeholders: BTreeMap<&'a str, &'a str>,
    /// The names of the settings from which something was taken.
    pub withheld: BTreeSet<String>,
    /// The variables that were left out because they are the gateway's business.
    pub for_gateway: BTreeSet<String>,
}

impl<'a> Scrubber<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        let secrets = policy.network.secrets.iter();
        let known =
            secrets.filter_map(|it| Some((it.source.fixed()?.text.as_str(), it.placeholder.as_str())));
        let placeholders = known.filter(|(value, _)| value.len() >= MIN_KEY_BYTES).collect();
        Self { policy, placeholders, withheld: BTreeSet::new(), for_gateway: BTreeSet::new() }
    }

    /// A whole file, as [`super::document::parse`] gives it.
    pub fn settings(&mut self, document: &mut Value) {
        match document {
            Value::String(text) => *text = self.lines(text),
            other => self.value("", other),
        }
    }

    /// Whether [`Self::prose`] would change it.
    pub fn finds_key_in(&self, text: &str) -> bool {
        holds_key(text)
            || self.placeholders.keys().any(|value| text.contains(value))
            || without_written_keys(text) != text
    }

    /// Text for the model, in which only what is plainly a key is replaced.
    pub fn prose(&self, text: &str) -> String {
        without_written_keys(&without_keys(&self.with_placeholders(text), false))
    }

    fn with_placeholders(&self, text: &str) -> String {
        self.placeholders
            .iter()
            .fold(text.into(), |text, (value, placeholder)| text.replace(value, placeholder))
    }

    /// Whether it is a placeholder, or names a variable or a file, with at most a word such as `Bearer` before it.
    fn stands_for_key(&self, text: &str) -> bool {
        let last = text.split_once(' ').filter(|(first, _)| is_scheme(first)).map_or(text, |(_, last)| last);
        let within = |start, end| last.strip_prefix(start).and_then(|it: &str| it.strip_suffix(end));
        let name = within("${", "}").or_else(|| within("{env:", "}")).or_else(|| within("$", ""));
        name.is_some_and(|it| it.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_')))
            || within("{file:", "}").is_some()
            || self.policy.network.secrets.iter().any(|it| it.placeholder == last)
    }

    fn is_key(&self, name: &str, text: &str) -> bool {
        let is_long_enough = text.len() >= MIN_KEY_BYTES || names_password(name);
        names_key(name) && is_long_enough && !self.stands_for_key(&self.with_placeholders(text))
    }

    /// As in `apiKeys`. A list of a table's or a keyboard's keys has plain words.
    fn is_listed_key(&self, name: &str, text: &str) -> bool {
        is_mixed(text) && (self.is_key(name, text) || self.is_key(name.trim_end_matches('s'), text))
    }

    fn value(&mut self, name: &str, value: &mut Value) {
        match value {
            Value::Object(fields) if is_table(name, fields) => self.table(fields),
            Value::Object(fields) => fields.retain(|name, value| {
                if value.as_str().is_some_and(|text| self.is_key(name, text)) {
                    self.withheld.insert(name.clone());
                    return false;
                }
                self.value(name, value);
                true
            }),
            Value::Array(items) => {
                let mut expects_key = false;
                for item in items {
                    match item {
                        Value::String(text) if self.is_listed_key(name, text) => {
                            self.withheld.insert(name.into());
                            *text = WITHHELD.into();
                        }
                        Value::String(text) => *text = self.words(name, text, &mut expects_key),
                        other => self.value(name, other),
                    }
                }
            }
            Value::String(text) => *text = self.words(name, text, &mut false),
            _ => {}
        }
    }

    /// An entry that the operator has given the sandbox by its name gets the value that it has there.
    fn table(&mut self, fields: &mut Map<String, Value>) {
        fields.retain(|name, value| {
            let text = value.as_str().map_or_else(|| value.to_string(), |text| self.with_placeholders(text));
            let secret = self.policy.network.secrets.iter().find(|it| it.name == *name);
            let given = secret.map(|it| it.placeholder.as_str());
            match given.or_else(|| self.policy.env.get(OsStr::new(name))?.to_str()) {
                Some(given) => *value = given.into(),
                None if GATEWAY_VARIABLES.iter().any(|it| name.eq_ignore_ascii_case(it)) => {
                    self.for_gateway.insert(name.clone());
                    return false;
                }
                None if self.stands_for_key(&text) => *value = text.into(),
                None if self.is_harmless(name, &text) => {
                    if value.is_string() {
                        *value = text.into();
                    }
                }
                None => {
                    self.withheld.insert(name.clone());
                    return false;
                }
            }
            true
        });
    }

    fn is_harmless(&self, name: &str, text: &str) -> bool {
        let agent = self.policy.agent.as_deref();
        if agent.is_some_and(|it| it.passed.get(name).is_some_and(|passed| passed == text)) {
            return true;
        }
        let is_switch = ["", "true", "false"].contains(&text);
        let is_number = text.len() < MIN_KEY_BYTES && text.bytes().all(|byte| byte.is_ascii_digit());
        let is_place = ["/", "~/", "./", "http://", "https://"].iter().any(|start| text.starts_with(start));
        let looks_so = is_number || is_place || ends_in(name, HARMLESS_NAMES);
        is_switch || (looks_so && !names_key(name) && self.cleaned(text, true, &mut false) == text)
    }

    fn words(&mut self, name: &str, text: &str, expects_key: &mut bool) -> String {
        // A gateway's base URL may have an account's long id in its path.
        let is_command = ends_in(name, COMMANDS) && !ends_in(name, &["base_url"]);
        let mut text = self.with_placeholders(text);
        // Some servers take their settings as JSON in an argument.
        if let Ok(fields) = serde_json::from_str::<Map<String, Value>>(&text) {
            let (before, mut after) = (Value::from(fields.clone()), Value::from(fields));
            self.value("", &mut after);
            if after != before {
                text = after.to_string();
            }
        }
        let cleaned = self.cleaned(&text, is_command, expects_key);
        if cleaned != text {
            self.withheld.insert(format!("a part of `{name}`"));
        }
        cleaned
    }

    /// In a command, anything that looks random is taken for a key too.
    fn cleaned(&self, text: &str, is_command: bool, expects_key: &mut bool) -> String {
        let mut follows_user = false;
        let clean = |piece: &str| {
            let word = piece.trim_matches(|it: char| it.is_whitespace() || "\"'\\(),;".contains(it));
            if word.is_empty() {
                return piece.to_owned();
            }
            let could_be_key = |it: &str| {
                !it.is_empty() && (is_command || it.len() >= MIN_KEY_BYTES) && !self.stands_for_key(it)
            };
            let is_value = |it: &str| !["", "*"].contains(&it) && !self.stands_for_key(it);
            // As curl takes it. Docker's `-u` has numbers.
            let login = word.split_once(':').filter(|(_, password)| {
                is_value(password)
                    && password.starts_with(char::is_alphanumeric)
                    && password.parse::<u32>().is_err()
            });
            if std::mem::replace(&mut follows_user, ["-u", "--user"].contains(&word))
                && let Some((user, _)) = login
            {
                return piece.replacen(word, &format!("{user}:{WITHHELD}"), 1);
            }
            let is_expected = std::mem::take(expects_key);
            let is_label = word.starts_with('-') || word.ends_with(':');
            *expects_key =
                match word.rsplit_once(':').map_or(word, |(_, last)| last.trim_matches(['"', '\\'])) {
                    last if is_scheme(last) => is_expected || last == "Bearer",
                    _ => is_label && !word.contains('=') && names_key(word),
                };
            let new = match word {
                _ if self.stands_for_key(word) => word.into(),
                _ if is_expected && !*expects_key && !word.starts_with('-') && could_be_key(word) => {
                    WITHHELD.into()
                }
                _ => {
                    let is_pinned = word.starts_with(['/', '~', '.', '$'])
                        || word.contains("sha256:")
                        || word.starts_with("git");
                    let is_key =
                        |name: &str, it: &str| could_be_key(it) || (names_password(name) && is_value(it));
                    let word = without_assigned_keys(&without_login(word), is_key);
                    without_keys(&word, is_command && !is_pinned)
                }
            };
            piece.replacen(word, &new, 1)
        };
        text.split_inclusive(char::is_whitespace).map(clean).collect()
    }

    /// YAML or a `.env` file. A setting goes with the lines that continue it, and comments go too.
    fn lines(&mut self, text: &str) -> String {
        let (mut kept, mut dropping_below) = (String::new(), None);
        for line in text.lines().filter(|it| !it.trim_start().starts_with('#')) {
            let rest = line.trim_start_matches([' ', '\t', '-']);
            let depth = line.len() - rest.len();
            if dropping_below.is_some_and(|above| depth > above || rest.is_empty()) {
                continue;
            }
            let (name, value) = assignment(rest).unwrap_or_default();
            let holds_keys = (names_key(name) || ends_in(name, TABLES))
                && !self.stands_for_key(&self.with_placeholders(value));
            dropping_below = holds_keys.then_some(depth);
            match holds_keys {
                true => _ = self.withheld.insert(name.into()),
                false => kept += &(self.words(name, line, &mut false) + "\n"),
            }
        }
        kept
    }
}

/// Codex's `env_http_headers` names variables, and a server may well be called `env`.
fn is_table(name: &str, fields: &Map<String, Value>) -> bool {
    ends_in(name, TABLES)
        && name != "env_http_headers"
        && !fields.values().any(|it| it.is_object() || it.is_array())
}
