//! A client's list of servers, as people save it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use jsonc_parser::ast;
use jsonc_parser::{CollectOptions, ParseOptions};
use serde_json::{Map, Value};

use super::Args;
use super::entry::{Entry, Kind, is_entry};
use crate::cli::say;
use crate::error::{Error, Result, suggestion};
use crate::policy::read_text;
use crate::server::wrap::Server;

/// Where the list is: for Claude Desktop, Cursor and mcp-use; in VS Code's mcp.json; in its settings.
const PLACES: &[&str] = &["/mcpServers", "/servers", "/mcp/servers"];
/// Where the file of a Claude Code plugin has it.
const TOP: &str = "";
const COMMENT: [char; 3] = ['/', '_', '#'];

pub(super) struct File {
    pub document: Value,
    pub entries: Vec<Entry>,
    path: PathBuf,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text("--mcp-config", path)?;
        let at = |offset: usize, cause: String| {
            let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
            Error::invalid(format!("{}:{line}: {cause}", path.display()))
        };
        // Without its comma, `["-y" "x"]` could be meant as one word.
        let options = ParseOptions {
            allow_missing_commas: false,
            allow_extended_string_escapes: false,
            ..Default::default()
        };
        let parsed =
            jsonc_parser::parse_to_ast(&text, &CollectOptions::default(), &options).map_err(|error| {
                let advice = match text.trim_start().chars().next() {
                    Some('"') => "; put { and } around it all",
                    Some('`') => "; remove the ``` lines around it",
                    _ => "",
                };
                at(
                    error.range().start,
                    format!("not valid JSON at column {}: {}{advice}", error.column_display(), error.kind()),
                )
            })?;
        let tree =
            parsed.value.ok_or_else(|| at(0, "the file is empty; it needs an `mcpServers` object".into()))?;
        let written = as_written(&tree).map_err(|(offset, cause)| at(offset, cause))?;
        let list_at =
            |place: &&'static str| Some((*place, written.pointer(place).filter(|it| !is_entry(it))?));
        let mut lists: Vec<_> = PLACES.iter().filter_map(list_at).collect();
        let members = || written.as_object().into_iter().flatten();
        let mut at_the_top = members().filter(|(_, it)| is_entry(it)).peekable();
        if lists.is_empty() && at_the_top.peek().is_some() {
            lists.push((TOP, &written));
        } else if let Some((place, _)) = lists.first() {
            for (name, _) in at_the_top {
                say(format!(
                    "warning: {name} is left alone, and is not sandboxed; move it into `{}`",
                    &place[1..]
                ));
            }
        } else if is_entry(&written) {
            return Err(at(0, "this is one server with no name; write {\"NAME\": and } around it".into()));
        } else {
            let mut hints = members().map(|(key, _)| suggestion(key, ["mcpServers", "servers"]));
            let hint = hints.find(|hint| !hint.is_empty()).unwrap_or_default();
            return Err(at(0, format!("there is no `mcpServers` or `servers` object, and no server{hint}")));
        }
        let mut entries = Vec::<Entry>::new();
        for (place, list) in lists {
            let fault = |cause| Error::invalid(format!("{}: {cause}", path.display()));
            let misshapen =
                || fault(format!("`{}` must be an object, with each server under its name", &place[1..]));
            for (name, entry) in list.as_object().ok_or_else(misshapen)? {
                if name.trim_matches('.').is_empty() {
                    return Err(fault(format!(
                        "a server is called `{name:.64}`; give it a name with letters in it"
                    )));
                }
                // Such as `$schema`, `inputs` and `sandbox`.
                if place == TOP && (!entry.is_object() || name == "sandbox" && !is_entry(entry)) {
                    continue;
                }
                // People write comments as members called `//`.
                if name.starts_with(COMMENT) && !entry.is_object() {
                    continue;
                }
                if entries.iter().any(|other| other.name == *name) {
                    return Err(fault(format!("two servers are called `{name:.64}`; rename one")));
                }
                entries.push(Entry { name: name.clone(), place, value: entry.clone(), file: path.into() });
            }
        }
        if written.get("sandbox").is_some_and(|it| !is_entry(it)) {
            say("warning: the `sandbox` at the top of the file has no effect here; put it into each server");
        }
        // Claude Code keeps a list for each project too.
        for (project, settings) in written["projects"].as_object().into_iter().flatten() {
            for name in settings["mcpServers"].as_object().into_iter().flat_map(Map::keys) {
                say(format!(
                    "warning: {name} of the project {project} is left alone, and is not sandboxed; move it to that project's .mcp.json, and wrap that"
                ));
            }
        }
        Ok(Self { document: tree.into(), entries, path: path.into() })
    }

    /// The entries that `--server` picks: one, or all.
    pub fn chosen(&self, args: &Args) -> Result<Vec<&Entry>> {
        let chosen: Vec<_> = self
            .entries
            .iter()
            .filter(|it| args.server.as_ref().is_none_or(|name| it.name == *name))
            .collect();
        let Some(name) = args.server.as_ref().filter(|_| chosen.is_empty()) else { return Ok(chosen) };
        let names: Vec<_> = self.entries.iter().map(|it| it.name.as_str()).collect();
        Err(Error::invalid(format!(
            "{} has no server `{name:.64}` (there are: {}){}",
            self.path.display(),
            names.join(", "),
            suggestion(name, names.iter().copied())
        )))
    }

    pub fn servers(&self, args: &Args) -> Result<Vec<Server>> {
        let mut local = Vec::new();
        for entry in self.chosen(args)? {
            match entry.kind() {
                Kind::Remote if args.server.is_some() => return Err(entry.fault(REMOTE)),
                Kind::Remote => say(format!("warning: {}: {REMOTE}, and is not served", entry.name)),
                Kind::Disabled if args.server.is_none() => say(format!("{} is disabled", entry.name)),
                _ => local.push(entry),
            }
        }
        let names = local.iter().map(|it| it.name.as_str()).collect::<Vec<_>>().join(", ");
        if local.is_empty() {
            return Err(Error::invalid(format!(
                "{} has no server with a `command` to run",
                self.path.display()
            )));
        } else if local.len() > 1 && args.http.listen.is_none() {
            return Err(Error::invalid(format!(
                "stdio carries one server; pick one of {names} with --server, or serve all with --listen"
            )));
        }
        let hidden: Vec<_> =
            self.entries.iter().filter_map(Entry::env_file).chain([self.path.clone()]).collect();
        let server = |entry: &Entry| {
            entry.plan()?.under(args).into_server(&hidden).map_err(|error| entry.fault(error))
        };
        local.into_iter().map(server).collect()
    }
}

pub(super) const REMOTE: &str = "it has a `url`, so it runs elsewhere and is not sandboxed";

/// The tree with each number as its text, since the argument `3.10` is not `3.1`. Fails with the place
/// of a repeated key, where one of the two would silently count.
fn as_written(tree: &ast::Value<'_>) -> Result<Value, (usize, String)> {
    Ok(match tree {
        ast::Value::NumberLit(number) => number.value.into(),
        ast::Value::Array(array) => array.elements.iter().map(as_written).collect::<Result<_, _>>()?,
        ast::Value::Object(object) => {
            let (mut members, mut seen) = (Map::new(), HashSet::new());
            for member in &object.properties {
                let name = member.name.as_str();
                if !seen.insert(name) && (!name.starts_with(COMMENT) || member.value.as_object().is_some()) {
                    return Err((member.range.start, format!("`{name:.64}` is there twice; remove one")));
                }
                members.insert(name.into(), as_written(&member.value)?);
            }
            members.into()
        }
        other => other.clone().into(),
    })
}
