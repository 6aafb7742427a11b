//! Finds an agent's program.

use std::env;
use std::path::{Path, PathBuf};

use super::keys::holds_key;
use crate::error::{Error, ErrorCode, Result};
use crate::host::read_bounded;
use crate::host::toolchains::is_program;
use crate::policy::agent::Profile;
use crate::policy::paths::expand_home;

/// More than a wrapper that somebody wrote.
const MAX_WRAPPER_BYTES: u64 = 16 << 10;

/// As the user's shell would, and then where its installers put it, since they often leave `PATH` to an alias.
pub(crate) fn find(agent: &str, profile: &Profile) -> Result<PathBuf> {
    let name = profile.program.as_deref().unwrap_or(agent);
    let places: Vec<PathBuf> = match name.contains('/') {
        true => vec![expand_home(name.as_ref())],
        false => (env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|it| it.join(name)))
            .chain(profile.installed_at.iter().map(|it| expand_home(it.as_ref())))
            .collect(),
    };
    let Some(program) = places.into_iter().find(|it| it.is_absolute() && is_program(it)) else {
        let cause = if name.contains('/') { "is no program's full path" } else { "is not on PATH" };
        let install = profile.install.as_ref().map(|it| format!("install it with `{it}`, or "));
        return Err(ErrorCode::NotFound
            .because(format!("{agent} is not installed: `{name}` {cause}"))
            .advise(format!(
                "{}give its path as `program` under [agents.{agent}] in the config file",
                install.unwrap_or_default()
            )));
    };
    refuse_key_in(&program).map(|()| program)
}

fn refuse_key_in(program: &Path) -> Result<()> {
    let script = read_bounded(program, MAX_WRAPPER_BYTES).filter(|it| it.starts_with(b"#!"));
    match script.is_some_and(|it| holds_key(&String::from_utf8_lossy(&it))) {
        true => Err(Error::invalid(format!(
            "the script {} holds a key, which the sandbox would see",
            program.display()
        ))
        .advise("set the key as a variable in your shell, and take it out of the script")),
        false => Ok(()),
    }
}
