//! What the `--print-config` of `mcp` and of `wrap` share.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Arg;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::policy::{Backend, is_wheel_path};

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

/// Whether a value of this flag is a path, which a client would resolve from some other directory.
pub(super) fn is_path(flag: &Arg, value: &str) -> bool {
    let is_wheel = flag.get_long() == Some("package") && is_wheel_path(value);
    is_wheel || flag.get_value_parser().type_id() == clap::value_parser!(PathBuf).type_id()
}
