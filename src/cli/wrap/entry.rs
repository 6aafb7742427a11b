//! One server of a client's file.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::{Arg, Args as _, FromArgMatches};
use serde_json::{Map, Value};

use super::{Args, Plan, ServerFlags, environment};
use crate::error::{Error, ErrorCode, Result};
use crate::policy::{Settings, flag_name, paths, units};

const URLS: &[&str] = &["url", "serverUrl", "httpUrl"];
/// The keys that decide what runs and what it may do.
const KEYS: &[&str] = &["command", "args", "env", "envFile", "disabled", "sandbox"];
/// The keys of `sandbox` that are not the config file's.
const OWN_SETTINGS: &[&str] = &["allow-tool", "deny-tool", "ready-timeout"];

/// Stands for a value that only the client knows.
pub(super) const UNKNOWN: &str = "${}";

#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    /// The JSON pointer of its list.
    pub place: &'static str,
    /// With each number as its text.
    pub value: Value,
    pub file: PathBuf,
}

#[derive(PartialEq, Eq)]
pub(super) enum Kind {
    Local,
    Remote,
    Disabled,
}

fn scalar(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or(value.as_bool().map(|switch| switch.to_string()))
}

fn is_slip(key: &str, known: &str) -> bool {
    strsim::damerau_levenshtein(&known.to_lowercase(), &key.to_lowercase()) <= known.len() / 7 + 1
}

/// Whether this is a server's entry, and no list of them.
pub(super) fn is_entry(value: &Value) -> bool {
    URLS.iter().chain(&["command"]).any(|key| value[key].is_string())
}

impl Entry {
    pub fn fault(&self, cause: impl Display) -> Error {
        ErrorCode::InvalidArgument.because(self.heading() + &self.cause(cause))
    }

    fn heading(&self) -> String {
        format!("{}: server `{:.64}`: ", self.file.display(), self.name)
    }

    /// A message without the entry's name, and with its keys in place of the flags that they stand for.
    pub fn cause(&self, message: impl Display) -> String {
        let message = message.to_string();
        let key_for = |flag: &str| {
            let mut settings = self.value["sandbox"].as_object().into_iter().flat_map(Map::keys);
            let setting = settings.find(|key| flag_name(key) == flag).map(|key| format!("sandbox.{key}"));
            let own = [("cwd", "cwd"), ("env-file", "envFile"), ("env", "env")].into_iter();
            let mut own = own.filter(|(name, key)| *name == flag && !self.value[key].is_null());
            setting.or(own.next().map(|(_, key)| key.into()))
        };
        let mut pieces = message.trim_start_matches(&self.heading()).split("--");
        let mut reworded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let end = piece.find(|it: char| !it.is_ascii_lowercase() && it != '-').unwrap_or(piece.len());
            let starts_word = reworded.is_empty() || reworded.ends_with([' ', '(']);
            match key_for(&piece[..end]).filter(|_| starts_word) {
                Some(key) => reworded.extend(["`", &key, "`", &piece[end..]]),
                None => reworded.extend(["--", piece]),
            }
        }
        reworded
    }

    /// Without the settings that only the client can fill in, and with [`UNKNOWN`] for such words.
    pub fn as_far_as_known(&self) -> Self {
        fn prune(value: &mut Value, is_word: bool, is_known: &impl Fn(&str) -> bool) -> bool {
            match value {
                Value::String(text) if is_known(text) => {}
                Value::String(text) if is_word => *text = UNKNOWN.into(),
                Value::String(_) => return false,
                Value::Array(list) => list.retain_mut(|it| prune(it, is_word, is_known)),
                Value::Object(members) => members.retain(|key, it| {
                    prune(
                        it,
                        is_word || ["command", "args", "env", "allow-tool"].contains(&key.as_str()),
                        is_known,
                    )
                }),
                _ => {}
            }
            true
        }
        let is_known = |text: &str| {
            self.expand(text).is_ok() && (self.project().is_some() || !text.contains("${workspaceFolder"))
        };
        let mut known = self.clone();
        prune(&mut known.value, false, &is_known);
        known
    }

    /// The project whose own file this is.
    fn project(&self) -> Option<&Path> {
        self.directory()
            .parent()
            .filter(|_| [".vscode", ".cursor"].iter().any(|it| self.directory().ends_with(it)))
    }

    pub fn kind(&self) -> Kind {
        match &self.value {
            entry if entry["command"].is_null() && URLS.iter().any(|key| !entry[key].is_null()) => {
                Kind::Remote
            }
            entry if entry["disabled"] == true || entry["enabled"] == false => Kind::Disabled,
            _ => Kind::Local,
        }
    }

    pub fn directory(&self) -> &Path {
        self.file.parent().unwrap_or(&self.file)
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        match &self.value[key] {
            Value::Null => Ok(None),
            value => value
                .as_str()
                .map(|it| Some(it.into()))
                .ok_or_else(|| self.fault(format!("`{key}` must be a string"))),
        }
    }

    /// Clients have keys of their own, so only those are refused that seem to be meant for us.
    fn check_keys(&self) -> Result<()> {
        let entry =
            self.value.as_object().ok_or_else(|| self.fault("expected an object with a `command`"))?;
        let flags = Settings::augment_args(clap::Command::new(""));
        for key in entry.keys().filter(|key| !KEYS.contains(&key.as_str())) {
            if let Some(meant) = KEYS.iter().find(|known| is_slip(key, known)) {
                return Err(self.fault(format!("unknown key `{key:.64}`; did you mean `{meant}`?")));
            }
            let mut settings =
                flags.get_arguments().filter_map(Arg::get_long).chain(OWN_SETTINGS.iter().copied());
            if settings.any(|setting| setting == flag_name(key)) {
                return Err(self.fault(format!("`{key}` has no effect there; move it into `sandbox`")));
            }
        }
        match ["disabled", "enabled"].iter().find(|key| self.value[key].is_string()) {
            Some(key) => Err(self.fault(format!("`{key}` must be true or false, without quotes"))),
            None => Ok(()),
        }
    }

    /// The program and its arguments, as they are written.
    pub fn words(&self) -> Result<Vec<String>> {
        self.check_keys()?;
        let command = self.text("command")?.filter(|it| !it.trim().is_empty());
        let command = command.ok_or_else(|| self.fault("it has neither a `command` nor a `url`"))?;
        let arguments = match &self.value["args"] {
            Value::Null => Some(Vec::new()),
            list => list.as_array().and_then(|list| list.iter().map(scalar).collect()),
        };
        let arguments = arguments.ok_or_else(|| self.fault("`args` must be a list of strings"))?;
        // Cursor takes a whole line as the command.
        let is_line =
            !command.contains(['"', '\'', '\\', '$']) && !paths::expand_home(command.as_ref()).exists();
        Ok(match arguments.is_empty() && is_line {
            true => command.split_whitespace().map(String::from).collect(),
            false => [command].into_iter().chain(arguments).collect(),
        })
    }

    /// Its `env`, as it is written.
    pub fn variables(&self) -> Result<Vec<(String, String)>> {
        let misshapen = || self.fault("`env` must be an object with a string for each variable");
        let Some(variables) = self.value.get("env").filter(|it| !it.is_null()) else { return Ok(Vec::new()) };
        let set = variables.as_object().ok_or_else(misshapen)?.iter().filter(|(_, value)| !value.is_null());
        set.map(|(name, value)| Ok((name.clone(), scalar(value).ok_or_else(misshapen)?))).collect()
    }

    /// Its `sandbox` object, with each key spelled as the flag is.
    pub fn sandbox(&self) -> Result<Map<String, Value>> {
        let Some(object) = self.value.get("sandbox").filter(|it| !it.is_null()) else {
            return Ok(Map::new());
        };
        let object =
            object.as_object().ok_or_else(|| self.fault("`sandbox` must be an object of settings"))?;
        let mut settings = Map::new();
        for (key, value) in object {
            if settings.insert(flag_name(key), value.clone()).is_some() {
                return Err(self.fault(format!("`sandbox` sets `{key:.64}` twice; remove one")));
            }
        }
        Ok(settings)
    }

    pub fn env_file(&self) -> Option<PathBuf> {
        self.path("envFile").ok()?
    }

    fn path(&self, key: &str) -> Result<Option<PathBuf>> {
        let text = self.text(key)?.filter(|it| !it.is_empty()).map(|it| self.expand(&it)).transpose()?;
        Ok(text.map(|it| self.directory().join(paths::expand_home(it.as_ref()))))
    }

    /// Fills in the variables of VS Code and Cursor, and in Claude Code's files its own. Any other `$`
    /// stays, as it does for other clients.
    pub fn expand(&self, text: &str) -> Result<String> {
        let mut pieces = text.split("${");
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, rest) = piece.split_once('}').unwrap_or(("", piece));
            let project = || match self.project() {
                Some(project) => project.into(),
                None => std::env::current_dir().unwrap_or_default(),
            };
            let variable = |variable| {
                std::env::var_os(variable).ok_or_else(|| {
                    self.fault(format!("it uses ${{{name:.64}}}, but that variable is not set; set it"))
                })
            };
            let is_claudes = |name: &str| {
                [".mcp.json", ".claude.json"].iter().any(|it| self.file.ends_with(it))
                    && !name.is_empty()
                    && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
            };
            let value: OsString = match name.split_once(':').unwrap_or((name, "")) {
                ("workspaceFolder", "") => project().into(),
                ("workspaceFolderBasename", "") => project().file_name().unwrap_or_default().into(),
                ("userHome", "") => paths::home().unwrap_or_default().into(),
                ("pathSeparator" | "/", "") => "/".into(),
                ("env", name) if !name.is_empty() && !name.starts_with('-') => variable(name)?,
                (name, "") if is_claudes(name) => variable(name)?,
                (name, otherwise) if is_claudes(name) && otherwise.starts_with('-') => {
                    variable(name).unwrap_or_else(|_| otherwise[1..].into())
                }
                ("input", id) if !id.is_empty() && !id.starts_with('-') => {
                    let advice =
                        "write the value or ${env:NAME} there, or give the editor what --print-config prints";
                    return Err(self.fault(format!("only an editor can ask for ${{{name:.64}}}; {advice}")));
                }
                _ => {
                    expanded.extend(["${", piece]);
                    continue;
                }
            };
            expanded.extend([&*value.to_string_lossy(), rest]);
        }
        Ok(expanded)
    }

    /// What its `sandbox` object says: the config file's keys, and the flags that are about one server.
    pub fn flags(&self, expand: impl Fn(&str) -> Result<String>) -> Result<(ServerFlags, Settings)> {
        fn expand_all(value: &mut Value, expand: &impl Fn(&str) -> Result<String>) -> Result<()> {
            match value {
                Value::String(text) => expand(text).map(|it| *text = it),
                Value::Array(values) => values.iter_mut().try_for_each(|it| expand_all(it, expand)),
                Value::Object(values) => values.values_mut().try_for_each(|it| expand_all(it, expand)),
                _ => Ok(()),
            }
        }
        let mut sandbox = self.sandbox()?;
        for key in sandbox.keys().filter(|key| !OWN_SETTINGS.contains(&key.as_str())) {
            if let Some(meant) = OWN_SETTINGS.iter().find(|known| is_slip(key, known)) {
                return Err(
                    self.fault(format!("`sandbox`: unknown key `{key:.64}`; did you mean `{meant}`?"))
                );
            }
        }
        sandbox.values_mut().try_for_each(|value| expand_all(value, &expand))?;
        let mut take = |key: &str| {
            let list =
                sandbox.shift_remove(key).map_or(Vec::new(), |it| it.as_array().cloned().unwrap_or(vec![it]));
            let texts = list.iter().map(|it| it.as_str().map(String::from)).collect::<Option<Vec<_>>>();
            texts.ok_or_else(|| self.fault(format!("`sandbox`: `{key}` takes strings")))
        };
        let ready_timeout = take("ready-timeout")?.pop().map(|it| units::time_limit(&it)).transpose();
        let own = ServerFlags {
            name: Some(self.name.clone()),
            ready_timeout: ready_timeout
                .map_err(|cause| self.fault(format!("`sandbox`: `ready-timeout`: {cause}")))?,
            allow_tool: take("allow-tool")?,
            deny_tool: take("deny-tool")?,
            ..ServerFlags::default()
        };
        if self.sandbox()?.get("allow-tool").is_some() && own.allow_tool.is_empty() {
            return Err(
                self.fault("`sandbox`: `allow-tool` is empty; name the tools, or remove it to allow all")
            );
        }
        let settings = Settings::from_json(&sandbox, self.directory());
        Ok((own, settings.map_err(|cause| self.fault(format!("`sandbox`: {cause}")))?))
    }

    pub fn plan(&self) -> Result<Plan> {
        let expand = |text: &str| self.expand(text);
        let command =
            self.words()?.iter().map(|it| Ok(expand(it)?.into())).collect::<Result<Vec<OsString>>>()?;
        let variable = |(name, value): (String, String)| Ok((name.into(), expand(&value)?.into()));
        let env = self.variables()?.into_iter().map(variable).collect::<Result<_>>()?;
        let (mut own, settings) = self.flags(expand)?;
        (own.cwd, own.env_file) = (self.path("cwd")?, self.path("envFile")?.into_iter().collect());
        if !is_wrapped(&command) {
            return Ok(Plan { command, own, settings, env, ..Plan::default() });
        }
        let parser = Args::augment_args(clap::Command::new("wrap").disable_help_flag(true));
        let inner = parser.try_get_matches_from(&command[1..]).and_then(|it| Args::from_arg_matches(&it));
        let inner = inner.ok().filter(|it| it.mcp_config.is_none() && it.http.listen.is_none());
        let inner =
            inner.ok_or_else(|| self.fault("it runs `tideyard wrap`, but not as `wrap [FLAGS] -- CMD`"))?;
        let (own, settings) = (own.over(inner.own), inner.settings.over(settings));
        Ok(Plan {
            command: inner.command,
            own,
            settings,
            env: environment::unprefixed(env),
            ..Plan::default()
        })
    }
}

/// Whether `--print-config` has been here before.
pub(super) fn is_wrapped(words: &[impl AsRef<Path>]) -> bool {
    let is_us = |program: &Path| {
        program.ends_with("tideyard") || crate::cli::own_path().is_ok_and(|own| own == program)
    };
    matches!(words, [program, verb, ..] if is_us(program.as_ref()) && verb.as_ref() == Path::new("wrap"))
}
