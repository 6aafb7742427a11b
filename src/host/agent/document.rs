//! A settings file as a JSON value, whatever its format. One that is neither JSON nor TOML is a string.

use std::path::Path;

use serde_json::{Map, Value};

use crate::policy::decode;

enum Format {
    Json,
    Toml,
    Text,
}

fn format(name: &Path) -> Format {
    match name.extension().and_then(|it| it.to_str()) {
        Some("json" | "jsonc") => Format::Json,
        Some("toml") => Format::Toml,
        _ => Format::Text,
    }
}

/// What stands for a file that is missing.
pub(crate) fn empty(name: &Path) -> Value {
    match format(name) {
        Format::Text => "".into(),
        _ => Map::new().into(),
    }
}

/// A complaint quotes nothing of the file, which may hold keys.
pub(crate) fn parse(name: &Path, bytes: &[u8]) -> Result<Value, String> {
    let text = decode(bytes).ok_or("it is not UTF-8")?;
    let line = |offset| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
    match format(name) {
        Format::Text => Ok(text.replace("\r\n", "\n").into()),
        Format::Toml => toml::from_str(&text).map_err(|error| {
            format!("line {} is not valid TOML", line(error.span().unwrap_or_default().start))
        }),
        // The strict parser is several times faster.
        Format::Json => serde_json::from_str(&text).or_else(|_| {
            match jsonc_parser::parse_to_ast(&text, &Default::default(), &Default::default()) {
                Ok(parsed) => Ok(parsed.value.map_or_else(|| empty(name), Value::from)),
                Err(error) => Err(format!("line {} is not valid JSON", line(error.range().start))),
            }
        }),
    }
}

pub(crate) fn print(name: &Path, value: &Value) -> Result<String, String> {
    match (format(name), value) {
        (Format::Text, Value::String(text)) => Ok(text.clone()),
        // By way of TOML's own values, which turns a date back into one.
        (Format::Toml, _) => {
            let table =
                serde_json::from_value::<toml::Table>(value.clone()).map_err(|error| error.to_string())?;
            toml::to_string(&table).map_err(|error| error.to_string())
        }
        _ => Ok(format!("{value:#}\n")),
    }
}

pub(crate) fn find(value: &Value, path: impl IntoIterator<Item = impl AsRef<str>>) -> Option<&Value> {
    path.into_iter().try_fold(value, |value, name| value.get(name.as_ref()))
}

/// The object that has just this value at this path.
pub(crate) fn nested(path: &[String], value: Value) -> Value {
    path.iter().rev().fold(value, |inner, name| Map::from_iter([(name.clone(), inner)]).into())
}

/// Objects are merged, and anything else is replaced.
pub(crate) fn lay_over(lower: &mut Value, upper: &Value) {
    match (lower, upper) {
        (Value::Object(lower), Value::Object(upper)) => {
            upper.iter().for_each(|(name, it)| lay_over(lower.entry(name).or_insert(Value::Null), it));
        }
        (lower, _) => *lower = upper.clone(),
    }
}

/// Removes what `old` has and `new` lacks.
pub(crate) fn remove_dropped(value: &mut Value, old: &Value, new: &Value) {
    let (Some(fields), Some(old)) = (value.as_object_mut(), old.as_object()) else { return };
    for (name, old) in old {
        match (fields.get_mut(name), new.get(name)) {
            (Some(inner), Some(new)) => remove_dropped(inner, old, new),
            _ => _ = fields.shift_remove(name),
        }
    }
}

/// The name and the value on a line of a `.env` file, or of YAML.
pub(crate) fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once(['=', ':'])?;
    let value = value.trim();
    let quoted = |quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0);
    let plain = || value.split_once(" #").map_or(value, |(before, _)| before.trim_end());
    Some((name.trim_end(), quoted('"').or_else(|| quoted('\'')).unwrap_or_else(plain)))
}
