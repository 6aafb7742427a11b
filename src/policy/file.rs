//! The config file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::agent::{PROFILE_KEYS, Profile, Section};
use super::built_in::{self, DATA_SCIENCE};
use super::paths;
use super::settings::{Keys, Settings};
use super::text::read_text;
use crate::error::{Error, Result, suggestion};

/// Where in the text, and what.
type Complaint = (Range<usize>, String);

#[derive(Debug, Default)]
pub(super) struct ConfigFile {
    pub path: Option<PathBuf>,
    /// Of its text.
    pub digest: Option<blake3::Hash>,
    pub settings: Settings,
    pub templates: BTreeMap<String, Settings>,
    pub agents: BTreeMap<String, Section>,
}

/// The file that is read when none is named.
pub(crate) fn default_path() -> Option<PathBuf> {
    Some(paths::directory_from("XDG_CONFIG_HOME", &paths::home()?, ".config").join("tideyard/config.toml"))
}

impl ConfigFile {
    pub fn load(path: &Path) -> Result<Self> {
        let text = read_text("--config", path)?;
        let path =
            std::path::absolute(path).map_err(|error| Error::io("find the current directory", error))?;
        let mut config = Self::parse(&text).map_err(|(place, cause)| {
            let line = text.bytes().take(place.start).filter(|byte| *byte == b'\n').count() + 1;
            Error::invalid(format!("{}:{line}: {cause}", path.display()))
        })?;
        let directory = path.parent().unwrap_or(&path);
        config
            .templates
            .values_mut()
            .chain(config.agents.values_mut().map(|it| &mut it.settings))
            .chain([&mut config.settings])
            .for_each(|settings| settings.anchor(directory));
        Ok(Self { path: Some(path), digest: Some(blake3::hash(text.as_bytes())), ..config })
    }

    fn parse(text: &str) -> Result<Self, Complaint> {
        let table = DeTable::parse(text).map_err(|error| {
            let place = error.span().unwrap_or_default();
            let start = text.get(..place.start).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
            let line = text[start..].lines().next().unwrap_or_default();
            let hint = match line.contains(['\u{a0}', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
                true => "; the line has a no-break space or a curly quote, so type it again",
                false => "",
            };
            (place, format!("not valid TOML: {}{hint}", error.message()))
        });
        let (mut table, mut keys, mut config) = (table?.into_inner(), Keys::new(), Self::default());
        if let Some(templates) = table.remove("templates") {
            let misshapen = |value: &Spanned<DeValue<'_>>| {
                (value.span(), "a template is a table: [templates.NAME]".to_owned())
            };
            for (name, template) in templates.get_ref().as_table().ok_or_else(|| misshapen(&templates))? {
                let table = template.get_ref().as_table().ok_or_else(|| misshapen(template))?;
                config.templates.insert(
                    name.get_ref().to_string(),
                    read_table(table, &mut keys, &["config", "template", "templates"])?,
                );
            }
        }
        if let Some(agents) = table.remove("agents") {
            let misshapen = |value: &Spanned<DeValue<'_>>| {
                (value.span(), "an agent is a table: [agents.NAME]".to_owned())
            };
            for (name, agent) in agents.get_ref().as_table().ok_or_else(|| misshapen(&agents))? {
                // It names a directory of the store.
                let plain = super::grants::volume_name(name.get_ref());
                let plain = plain.map_err(|cause| (name.span(), cause.replace("a volume", "an agent")))?;
                let table = agent.get_ref().as_table().ok_or_else(|| misshapen(agent))?;
                config.agents.insert(plain, read_agent(table.clone(), &mut keys)?);
            }
        }
        config.settings = read_table(&table, &mut keys, &["config"])?;
        Ok(config)
    }

    pub fn template_names(&self) -> impl Iterator<Item = &str> {
        self.templates.keys().map(String::as_str).filter(|name| *name != DATA_SCIENCE).chain([DATA_SCIENCE])
    }

    pub fn template(&self, name: &str) -> Result<Settings> {
        self.templates.get(name).cloned().or_else(|| built_in::template(name)).ok_or_else(|| {
            let name = format!("{name:.64}");
            let known = self.template_names().collect::<Vec<_>>();
            let remedy = format!(" (there are: {}){}", known.join(", "), suggestion(&name, known));
            Error::invalid(format!("there is no template `{name}`{remedy}"))
        })
    }
}

#[cfg(feature = "wrap")]
impl Settings {
    /// Reads a JSON object that has the config file's keys. Relative paths start at `base`.
    pub fn from_json(
        object: &serde_json::Map<String, serde_json::Value>,
        base: &Path,
    ) -> Result<Self, String> {
        let text = toml::to_string(object).map_err(|_| "a setting cannot be null; remove it".to_owned())?;
        let table = DeTable::parse(&text).map_err(|error| error.message().to_owned())?;
        let mut settings = read_table(table.get_ref(), &mut Keys::new(), &["config", "templates"])
            .map_err(|(_, cause)| cause)?;
        settings.anchor(base);
        Ok(settings)
    }
}

/// The flag that a key stands for.
pub(crate) fn flag_name(key: &str) -> String {
    match key.replace('_', "-") {
        // As `launch_sandbox` calls them.
        name if name == "pip-packages" => "package".into(),
        name if name == "apt-packages" => "apt-package".into(),
        name => name,
    }
}

/// The keys that are no part of a profile are sandbox flags.
fn read_agent(table: DeTable<'_>, keys: &mut Keys) -> Result<Section, Complaint> {
    let (mut profile, mut flags) = (toml::Table::new(), DeTable::new());
    for (key, value) in table {
        let name = flag_name(key.get_ref());
        if PROFILE_KEYS.contains(&name.as_str()) {
            let complain = |error: toml::de::Error| (key.span(), format!("`{name}`: {}", error.message()));
            let value = toml::Value::deserialize(ValueDeserializer::from(value)).map_err(complain)?;
            Profile::deserialize(toml::Table::from_iter([(name.clone(), value.clone())]))
                .map_err(complain)?;
            profile.insert(name, value);
        } else if keys.is_list(&name).is_ok() {
            flags.insert(key, value);
        } else {
            let guess = suggestion(&format!("{name:.64}"), keys.names().chain(PROFILE_KEYS.iter().copied()));
            return Err((key.span(), format!("unknown key `{name:.64}`{guess}")));
        }
    }
    Ok(Section { settings: read_table(&flags, keys, &["config"])?, profile })
}

fn read_table(table: &DeTable<'_>, keys: &mut Keys, misplaced: &[&str]) -> Result<Settings, Complaint> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let (mut settings, mut seen) = (Settings::default(), Vec::new());
    for (key, value) in entries {
        let name = flag_name(key.get_ref());
        let complain = |cause: String| (key.span(), cause);
        if misplaced.contains(&name.as_str()) {
            return Err(complain(format!("`{name}` cannot be set here; remove it")));
        }
        if name == "template" && value.get_ref().is_table() {
            return Err(complain("unknown table `template`; did you mean `templates`?".into()));
        }
        let is_list = keys.is_list(&name).map_err(complain)?;
        if seen.contains(&name) {
            return Err(complain(format!("`{name}` is set twice; remove one")));
        }
        for (place, text) in texts(&name, value, is_list)? {
            let one = keys.parse(&name, OsStr::new(&text)).map_err(|cause| (place, cause))?;
            settings = one.beside(settings);
        }
        seen.push(name);
    }
    Ok(settings)
}

/// A value as it would be written after its flag, once for each item of a list.
fn texts(
    name: &str,
    value: &Spanned<DeValue<'_>>,
    is_list: bool,
) -> Result<Vec<(Range<usize>, String)>, Complaint> {
    let scalar = |value: &Spanned<DeValue<'_>>| {
        let text = match value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Boolean(switch) => Some(switch.to_string()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).ok().map(|it| it.to_string())
            }
            // As it was written: 3.10 is a version, and not 3.1.
            DeValue::Float(number) => Some(number.as_str().to_owned()),
            _ => None,
        };
        let expected = if is_list { "a list of strings" } else { "one string, number or boolean" };
        Ok((value.span(), text.ok_or_else(|| (value.span(), format!("`{name}` takes {expected}")))?))
    };
    match value.get_ref() {
        DeValue::Array(items) if is_list => items.iter().map(scalar).collect(),
        DeValue::Table(variables) if name == "env" => variables
            .iter()
            .map(|(key, value)| {
                scalar(value).map(|(place, text)| (place, format!("{}={text}", key.get_ref())))
            })
            .collect(),
        _ => Ok(vec![scalar(value)?]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_variable_means_the_same() {
        for text in ["env = 'A=1'", "env = ['A=1']", "env = { A = 1 }", "[env]\nA = '1'"] {
            assert_eq!(ConfigFile::parse(text).unwrap().settings.env, ["A=1"], "{text}");
        }
    }
}
