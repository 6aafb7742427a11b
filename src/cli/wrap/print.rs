//! `tideyard wrap --print-config`

use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Args as _};
use serde_json::{Map, Value, json};

use super::entry::{Entry, Kind, UNKNOWN, is_wrapped};
use super::environment::PREFIX;
use super::file::{File, REMOTE};
use super::{Args, Plan, ServerFlags, absolute, listen};
use crate::backend;
use crate::cli::client_config::{anchored, over_http, text, variables, variables_for, warn_of_withheld};
use crate::cli::logging::{Verbosity, from_command_on};
use crate::cli::{explain, own_path, say};
use crate::error::{Error, Result};
use crate::policy::{Settings, paths};
use crate::server::wrap::Server;

/// A flag's name, and its value unless it takes none.
type Flag = (String, Option<String>);

pub(super) fn config(args: &Args, file: Option<File>) -> Result<Value> {
    let Some(file) = file else {
        let server = Plan { command: args.command.clone(), ..Plan::default() }.under(args).into_server(&[])?;
        backend::select(&server.config)?;
        let mut words = args.command.iter().map(text).collect::<Result<Vec<_>>>()?;
        server
            .own_files()
            .into_iter()
            .try_for_each(|(place, path)| text(path).map(|it| words[place] = it))?;
        match foresee_refusal(&server) {
            Ok(()) => suggest_roots(&server),
            Err(error) => say(format!("warning: {} would not start: {error}", server.label())),
        }
        let entry = match args.http.listen {
            Some(address) => over_http(address, &args.http)?,
            None => {
                let env = variables_for(&server.config, PREFIX)?;
                over_stdio(given_flags()?, words, Vec::new(), env)?.into()
            }
        };
        return Ok(json!({"mcpServers": {server.label(): entry}}));
    };
    let mut document = file.document.clone();
    for entry in file.chosen(args)? {
        let Some(printed) = document.pointer_mut(entry.place).map(|list| &mut list[&entry.name]) else {
            continue;
        };
        match args.http.listen {
            _ if entry.kind() == Kind::Remote => say(format!("warning: {}: {REMOTE}", entry.name)),
            Some(_) if entry.kind() == Kind::Disabled => {}
            Some(address) => {
                // Here it is Tideyard that fills in the variables.
                review(entry, args);
                *printed = over_http(address, &args.http)?;
                printed["url"] =
                    format!("{}{}/mcp", args.http.url(address), listen::path_of(&entry.name)).into();
            }
            None if is_wrapped(&entry.words()?) => {
                report_wrapped(entry)?;
                let known = entry.as_far_as_known();
                let server = known.plan().and_then(|plan| plan.into_server(&[]));
                server.and_then(|it| foresee_refusal(&it)).unwrap_or_else(|error| warn_of(entry, error));
            }
            None => {
                let (mut wrapped, kept) =
                    (route(entry, args)?, printed.as_object().cloned().unwrap_or_default());
                let is_replaced = |key: &str| ["command", "args", "env", "envFile", "sandbox"].contains(&key);
                wrapped.extend(kept.into_iter().filter(|(key, _)| !is_replaced(key)));
                *printed = wrapped.into();
            }
        }
    }
    for entry in &file.entries {
        let secrets = entry.as_far_as_known().plan().map(|it| it.settings.secret).unwrap_or_default();
        let env = document.pointer_mut(entry.place).and_then(|list| list[&entry.name].get_mut("env"));
        let Some(Value::Object(env)) = env else { continue };
        env.retain(|name, value| {
            let name = name.strip_prefix(PREFIX).unwrap_or(name);
            secrets.iter().all(|it| it.name != name)
                || may_print_secret(name, value.as_str().unwrap_or_default())
        });
    }
    Ok(document)
}

/// A client fills in `${env:NAME}` or `${input:ID}`, which is no value yet. It warns of any other.
fn may_print_secret(name: &str, value: &str) -> bool {
    let is_reference = value.starts_with("${") && value.ends_with('}') && !value.contains(":-");
    if !is_reference {
        warn_of_withheld(name, PREFIX);
    }
    is_reference
}

fn foresee_refusal(server: &Server) -> Result<()> {
    explain::plan(&server.config)?;
    server.foresee_refusal()
}

fn warn_of(entry: &Entry, refusal: Error) {
    if !refusal.to_string().contains(UNKNOWN) {
        say(format!("warning: {}", entry.fault(format!("it would not start: {}", entry.cause(refusal)))));
    }
}

/// Says what is wrong with an entry, and returns its server if its settings hold.
fn review(entry: &Entry, args: &Args) -> Option<Server> {
    let server = entry.plan().and_then(|plan| plan.under(args).into_server(&[]));
    let server = server.map_err(|error| warn_of(entry, error)).ok()?;
    match foresee_refusal(&server) {
        Ok(()) => suggest_roots(&server),
        Err(error) => warn_of(entry, error),
    }
    Some(server)
}

fn route(entry: &Entry, args: &Args) -> Result<Map<String, Value>> {
    // A mistake is reported now, but the editor's variables are left for the editor.
    let (_, settings) = entry.flags(|text| Ok(text.into()))?;
    let mut env = variables(args.settings.backend.or(settings.backend).unwrap_or_default(), [])?;
    if let Some(server) = review(&entry.as_far_as_known(), args) {
        env = variables_for(&server.config, PREFIX)?;
        let file = paths::resolve_partly(&entry.file).0.real;
        if server.config.policy.roots().any(|root| file.starts_with(&root.real)) {
            let (name, file) = (&entry.name, file.display());
            say(format!(
                "warning: {name} is granted {file}, with every server's secrets; keep that file elsewhere"
            ));
        }
    }
    let (given, known) = (given_flags()?, known_flags());
    let (closes, opens) = (&args.settings.no_network, &args.settings.network);
    let is_overridden = |key: &str| match key {
        "network" | "allow-host" | "allow-request" | "secret" | "git-credential"
            if *closes == Some(true) || *opens == Some(false) =>
        {
            true
        }
        "no-network" if *opens == Some(true) || args.settings.names_hosts() => true,
        _ => {
            given.iter().any(|(name, _)| name == key)
                && !known.iter().any(|it| it.get_long() == Some(key) && is_list(it))
        }
    };
    let mut own = entry.sandbox()?;
    own.insert("name".into(), entry.name.clone().into());
    own.extend(entry.text("cwd")?.filter(|it| !it.is_empty()).map(|it| ("cwd".into(), it.into())));
    own.extend(entry.text("envFile")?.map(|it| ("env-file".into(), it.into())));
    let mut flags = Vec::new();
    for (key, value) in own.into_iter().filter(|(key, _)| !is_overridden(key)) {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let values = match &value {
            Value::Array(list) => list.iter().map(plain).collect(),
            Value::Object(variables) => {
                variables.iter().map(|(name, it)| format!("{name}={}", plain(it))).collect()
            }
            single => vec![plain(single)],
        };
        let flag = known.iter().find(|it| it.get_long() == Some(&key));
        for value in values {
            let absolute = |path: &str| match path.starts_with("${") {
                true => Ok(path.into()),
                false => text(entry.directory().join(paths::expand_home(path.as_ref()))),
            };
            let value = flag.map(|it| anchored(it, &value, absolute)).transpose()?.unwrap_or(value);
            flags.push((key.clone(), Some(value)));
        }
    }
    let mut own = entry.variables()?;
    // Without its secret, a value would go to the server as it is.
    own.retain(|(name, _)| !is_overridden("secret") || settings.secret.iter().all(|it| it.name != *name));
    flags.extend(given);
    over_stdio(flags, entry.words()?, own, env)
}

fn over_stdio(
    flags: Vec<Flag>,
    command: Vec<String>,
    own: Vec<(String, String)>,
    mut env: Map<String, Value>,
) -> Result<Map<String, Value>> {
    let mut words = vec!["wrap".to_owned()];
    let secrets = flags.iter().filter(|(name, _)| name == "secret");
    let secrets =
        Vec::from_iter(secrets.filter_map(|(_, it)| Some(it.as_ref()?.split_once('@')?.0.to_owned())));
    let mut hand_over = |name: &str, value: String| {
        if secrets.iter().all(|it| it != name) || may_print_secret(name, &value) {
            env.insert(format!("{PREFIX}{name}"), value.into());
        }
    };
    for flag in flags {
        match (flag.0.as_str(), flag.1) {
            ("env", Some(variable)) => match variable.split_once('=') {
                Some((name, value)) => hand_over(name, value.into()),
                None => {
                    let unset =
                        || Error::invalid(format!("--env {variable}: that variable is not set; set it"));
                    hand_over(&variable, text(std::env::var_os(&variable).ok_or_else(unset)?)?);
                }
            },
            (name, None) => words.push(format!("--{name}")),
            (name, Some(value)) if value == "true" || value == "false" || value.starts_with('-') => {
                words.push(format!("--{name}={value}"));
            }
            (name, Some(value)) => words.extend([format!("--{name}"), value]),
        }
    }
    own.into_iter().for_each(|(name, value)| hand_over(&name, value));
    words.extend(["--".to_owned()].into_iter().chain(command));
    let members = [("command", text(own_path()?)?.into()), ("args", words.into()), ("env", env.into())];
    Ok(members.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

/// The flags that say how one server runs.
fn known_flags() -> Vec<Arg> {
    Settings::augment_args(ServerFlags::augment_args(clap::Command::new("")))
        .get_arguments()
        .cloned()
        .collect()
}

fn is_list(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

/// Those that are on our own command line, with their paths made absolute.
fn given_flags() -> Result<Vec<Flag>> {
    let matches = Verbosity::augment_args(Args::augment_args(clap::Command::new("")))
        .try_get_matches_from(from_command_on());
    let (matches, mut flags) = (matches.map_err(Error::invalid)?, Vec::new());
    for flag in known_flags() {
        let (id, name) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
        let values =
            matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine));
        for value in values.into_iter().flatten() {
            let value = anchored(&flag, &text(value)?, |path| text(absolute(Path::new(path))))?;
            flags.push((name.into(), Some(value).filter(|_| flag.get_action().takes_values())));
        }
    }
    Ok(flags)
}

/// Only the user knows whether a server should have a path, and whether it may write there.
fn suggest_roots(server: &Server) {
    let name = server.label();
    server.caution().iter().for_each(|caution| say(format!("warning: {name}: {caution}")));
    for path in server.ungranted_arguments() {
        say(format!("{name}: {} (before the `--` in its `args`)", crate::server::wrap::hints::advice(&path)));
    }
}

fn report_wrapped(entry: &Entry) -> Result<()> {
    let flags: Vec<_> = given_flags()?.into_iter().map(|(name, _)| format!("--{name}")).collect();
    say(match flags.join(", ") {
        none if none.is_empty() => format!("{} is wrapped already, and stays as it is", entry.name),
        flags => format!(
            "warning: {} is wrapped already, so it does not get {flags}; add them to its `args`",
            entry.name
        ),
    });
    Ok(())
}
