//! Makes docs/tool-reference.md from the tools' own schemas, and keeps it from drifting.

use std::fmt::Write;

use serde_json::{Map, Value};
use tideyard::{Policy, SideEffect, Tool, ToolSet};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/tool-reference.md");
const REWRITE: &str = "REWRITE=1 cargo test reference";

#[test]
fn the_reference_matches_the_schemas() {
    let policy = Policy::builder().allow_install(true).build().unwrap();
    let tools = ToolSet::builder(policy).yield_after(std::time::Duration::from_secs(45)).build().unwrap();
    let mut page = format!(
        "# Tool reference\n\n\
         This is what a model is told by `tideyard mcp --allow-install`; other flags change some descriptions.\n\
         `?` marks an argument that is optional, or a result that is there only where it applies.\n\
         [MCP tools](tools.md) has the limits and the errors. `{REWRITE}` makes this page.\n"
    );
    tools.tools().iter().for_each(|tool| section(tool, &mut page));
    if std::env::var_os("REWRITE").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    assert!(std::fs::read_to_string(PAGE).unwrap() == page, "{PAGE} is out of date; run `{REWRITE}`");
}

fn section(tool: &Tool, page: &mut String) {
    let effect = match tool.side_effect {
        SideEffect::ReadOnly => "changes nothing",
        SideEffect::Additive => "adds, and destroys nothing",
        SideEffect::Destructive => "may change or remove",
        _ => "runs the caller's code",
    };
    write!(page, "\n## {}\n\n{}\n\nEffect: {effect}.\n", tool.name, tool.description).unwrap();
    for (heading, schema) in [("argument", &tool.input_schema), ("result", &tool.output_schema)] {
        let rows = rows("", schema);
        if !rows.is_empty() {
            write!(page, "\n| {heading} | type | meaning |\n|---|---|---|\n{}", rows.concat()).unwrap();
        }
    }
}

/// One for each field, and for the fields of the objects in it.
fn rows(prefix: &str, schema: &Map<String, Value>) -> Vec<String> {
    let required = schema.get("required").and_then(Value::as_array);
    let mut all = Vec::new();
    for (name, field) in schema.get("properties").and_then(Value::as_object).into_iter().flatten() {
        let mark = if required.is_some_and(|names| names.iter().any(|it| it == name)) { "" } else { "?" };
        let meaning = field["description"].as_str().unwrap_or_default().replace('\n', " ");
        all.push(format!("| `{prefix}{name}{mark}` | {} | {meaning} |\n", kind(field)));
        for (step, inner) in [("", field), ("[]", &field["items"]), (".*", &field["additionalProperties"])] {
            all.extend(
                inner.as_object().into_iter().flat_map(|it| rows(&format!("{prefix}{name}{step}."), it)),
            );
        }
    }
    all
}

fn kind(schema: &Value) -> String {
    let either = |choices: Vec<String>| choices.join(" or ");
    let word = |value: &Value| value.as_str().map_or(value.to_string(), |word| format!("`{word}`"));
    if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        return either(choices.iter().map(kind).collect());
    }
    if let Some(words) = schema["enum"].as_array() {
        return either(words.iter().map(word).collect());
    }
    if let Some(only) = schema.get("const") {
        return word(only);
    }
    let name = |name: &Value| match name.as_str().unwrap() {
        "array" => format!("list of {}", kind(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map to {}", kind(&schema["additionalProperties"]))
        }
        other => other.to_owned(),
    };
    schema["type"]
        .as_array()
        .map_or_else(|| name(&schema["type"]), |names| either(names.iter().map(name).collect()))
}
