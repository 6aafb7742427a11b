//! JSON schemas for tools, and the checking of arguments against them.

use std::time::Duration;

use schemars::generate::{Contract, SchemaGenerator, SchemaSettings};
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result, suggestion};

pub(super) type Object = Map<String, Value>;

#[derive(Deserialize, JsonSchema)]
pub(super) struct NoArguments {}

pub(super) fn for_arguments<T: JsonSchema>() -> Object {
    tidied(generator(Contract::Deserialize).into_root_schema_for::<T>())
}

pub(super) fn for_result<T: JsonSchema>() -> Object {
    tidied(generator(Contract::Serialize).into_root_schema_for::<T>())
}

fn generator(contract: Contract) -> SchemaGenerator {
    let mut settings = SchemaSettings::draft2020_12();
    if contract.is_deserialize() {
        settings = settings.with_transform(RecursiveTransform(without_null));
    }
    (settings.contract, settings.inline_subschemas, settings.meta_schema) = (contract, true, None);
    // Strict validators reject formats such as "uint64".
    settings
        .with_transform(RecursiveTransform(|schema: &mut Schema| _ = schema.remove("format")))
        .into_generator()
}

/// An optional argument is shown as its plain type, which more clients and models understand than a
/// union with null. Null is accepted all the same.
fn without_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get("type") {
        schema.insert("type".into(), types[0].clone());
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
}

fn tidied(mut schema: Schema) -> Object {
    let mut schema = std::mem::take(schema.ensure_object());
    schema.retain(|key, _| key != "title" && key != "description");
    schema.entry("properties").or_insert(Object::new().into());
    schema
}

pub(super) fn add_property(schema: &mut Object, name: &str, property: Value) {
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.insert(name.into(), property);
    }
}

pub(super) fn refuse_unknown(tool: &str, schema: &Object, arguments: &Object) -> Result<()> {
    let properties = schema.get("properties").and_then(Value::as_object);
    let known: Vec<&str> = properties.into_iter().flat_map(Map::keys).map(String::as_str).collect();
    match arguments.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(Error::invalid(format!(
            "{tool} has no argument `{name:.64}` (it takes: {}){}",
            known.join(", "),
            suggestion(&format!("{name:.64}"), known.iter().copied())
        ))),
        None => Ok(()),
    }
}

pub(super) fn parse<T: DeserializeOwned>(arguments: Object) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(|error| wrong_argument(&error))
}

fn wrong_argument(error: &serde_path_to_error::Error<serde_json::Error>) -> Error {
    // Serde quotes the value that it was given, which may be huge or a secret.
    let cause = error.inner().to_string();
    let cause = match cause.rsplit_once(", expected ") {
        Some((_, expected)) => format!("expected {}", in_json_terms(expected)),
        None => cause.replace("missing field", "missing argument"),
    };
    match error.path().iter().next() {
        Some(_) => Error::invalid(format!("`{:.100}`: {cause:.200}", error.path().to_string())),
        None => Error::invalid(format!("{cause:.200}")),
    }
}

fn in_json_terms(expected: &str) -> &str {
    match expected {
        "u16" => "a whole number from 0 to 65535",
        "u32" | "u64" => "a whole number, 0 or more",
        "f64" => "a number",
        "a map" => "an object",
        "a sequence" => "a list",
        other => other,
    }
}

/// Checks an argument that is a number of seconds.
pub(super) fn seconds(name: &str, value: f64, allowed: std::ops::RangeInclusive<f64>) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(value).ok().filter(|_| allowed.contains(&value));
    duration.ok_or_else(|| {
        Error::invalid(format!("`{name}` must be from {} to {}, not {value}", allowed.start(), allowed.end()))
    })
}
