//! `tideyard mcp --print-config`

use std::env;
use std::ffi::OsString;
use std::path::Path;

use clap::Args as _;
use serde_json::{Value, json};

use super::Args;
#[cfg(feature = "http")]
use crate::cli::client_config::over_http;
use crate::cli::client_config::{anchored, text, variables_for};
use crate::cli::own_path;
use crate::error::{Error, Result};
use crate::policy::{Config, Settings, paths};

#[cfg_attr(not(feature = "http"), allow(unused_variables))]
pub(super) fn for_args(args: &Args, config: &Config) -> Result<Value> {
    #[cfg(feature = "http")]
    if let Some(address) = args.http.listen {
        return Ok(json!({"mcpServers": {"tideyard": over_http(address, &args.http)?}}));
    }
    Ok(json!({"mcpServers": {"tideyard": over_stdio(config)?}}))
}

/// The same words, without `--print-config`, and with the paths among them made absolute.
fn absolute_flags(words: impl Iterator<Item = OsString>) -> Result<Vec<String>> {
    let absolute = |path: &str| {
        let path = paths::expand_home(Path::new(path));
        text(
            path.canonicalize()
                .or_else(|_| std::path::absolute(&path))
                .map_err(|error| Error::io("resolve a path", error))?,
        )
    };
    let known = Settings::augment_args(clap::Command::new(""));
    let flag = |word: &str| {
        let name = word.strip_prefix("--")?;
        known.get_arguments().find(|it| it.get_long() == Some(name) && !it.is_require_equals_set())
    };
    let mut args = Vec::<String>::new();
    for word in words.filter(|word| word != "--print-config").map(text) {
        let word = word?;
        let joined = word.split_once('=').and_then(|(name, value)| Some((name, flag(name)?, value)));
        args.push(match (args.last().and_then(|last| flag(last)), joined) {
            (Some(flag), _) => anchored(flag, &word, absolute)?,
            (None, Some((name, flag, value))) => format!("{name}={}", anchored(flag, value, absolute)?),
            (None, None) => word.clone(),
        });
    }
    Ok(args)
}

fn over_stdio(config: &Config) -> Result<Value> {
    let args = absolute_flags(env::args_os().skip(1))?;
    let variables = variables_for(config, "")?;
    Ok(json!({"command": text(own_path()?)?, "args": args, "env": variables}))
}
