//! What the `--print-config` of `mcp` and of `wrap` share.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Arg;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::policy::network::Source;
use crate::policy::{Backend, Config, is_wheel_path};

/// Variables that say where things are, and that a desktop client would not pass on.
const LOCATIONS: &[&str] = &[
    "PATH",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "PIP_CONFIG_FILE",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "PIP_NO_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
];

/// An entry's `env`: those, the ones that lead to the back end, and the ones that the policy passes on.
pub(super) fn variables<'a>(
    backend: Backend,
    passed_on: impl IntoIterator<Item = &'a OsString>,
) -> Result<Map<String, Value>> {
    let locations = LOCATIONS.iter().chain(crate::backend::locations(backend)).map(OsString::from);
    (locations.chain(passed_on.into_iter().cloned()))
        .filter_map(|name| Some((std::env::var_os(&name)?, name)))
        .map(|(value, name)| Ok((text(name)?, text(value)?.into())))
        .collect()
}

/// The same for a whole config. No secret's value is among them, so it says which the client must supply,
/// and with what `prefix` to its name.
pub(super) fn variables_for(config: &Config, prefix: &str) -> Result<Map<String, Value>> {
    let policy = &config.policy;
    for secret in policy.network.secrets.iter().filter(|it| matches!(it.source, Source::Variable(_))) {
        warn_of_withheld(&secret.name, prefix);
    }
    let agent = policy.ssh_agent.then(|| OsString::from("SSH_AUTH_SOCK"));
    variables(policy.provider.backend, config.passed_on().chain(&agent))
}

pub(super) fn warn_of_withheld(secret: &str, prefix: &str) {
    super::say(format!(
        "warning: the value of the secret {secret} is not printed; set {prefix}{secret} in the entry's `env`, or add \
         --secret-from {secret}=file:PATH"
    ));
}

#[cfg(feature = "http")]
pub(super) fn over_http(
    address: std::net::SocketAddr,
    options: &crate::server::http::Options,
) -> Result<Value> {
    use serde_json::json;

    let Some(token) = options.given_token(address)?.filter(|_| address.port() != 0) else {
        return Err(Error::invalid(
            "a client's config needs a port and a token that last; name a port, and set TIDEYARD_TOKEN",
        ));
    };
    let mut entry = json!({"type": "http", "url": format!("{}/mcp", options.url(address))});
    token.iter().for_each(|token| entry["headers"] = json!({"Authorization": format!("Bearer {token}")}));
    Ok(entry)
}

pub(super) fn text(value: impl Into<OsString>) -> Result<String> {
    value.into().into_string().map_err(|value| {
        Error::invalid(format!(
            "{} is not UTF-8, which a client's JSON cannot hold; rename it",
            value.display()
        ))
    })
}

/// A flag's value, with `absolute` applied to the path in it, which a client would resolve from some other directory.
pub(super) fn anchored(flag: &Arg, value: &str, absolute: impl Fn(&str) -> Result<String>) -> Result<String> {
    match (flag.get_long(), value.split_once('=')) {
        (Some("secret-from"), Some((name, source))) => match source.strip_prefix("file:") {
            Some(path) => Ok(format!("{name}=file:{}", absolute(path)?)),
            None => Ok(value.into()),
        },
        (Some("package"), _) if is_wheel_path(value) => absolute(value),
        _ if flag.get_value_parser().type_id() == clap::value_parser!(PathBuf).type_id() => absolute(value),
        _ => Ok(value.into()),
    }
}
