//! `tideyard agent`
//!
//! A profile is data. `host/agent/providers.rs` turns it and the user's variables into ordinary flags, as the lowest
//! layer of settings, and this command then does what `run` does. `plan/agent/` adds the rest to the plan: settings
//! without their keys, as files that the guest writes into the home; skills as read-only mounts; and the shared login.

mod summary;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;

use super::run::{self, Job};
use super::{load_config, misuse, say};
use crate::backend;
use crate::error::{Error, ErrorCode, Result};
use crate::host::agent::program;
use crate::host::agent::providers::{self, Found};
use crate::host::hidden::Hidden;
use crate::plan::Rootfs;
use crate::policy::agent::{Agent, Profile};
use crate::policy::{Config, IsolationLevel, Settings};
use crate::session::Session;

const HIDDEN: [&str; 2] = ["ignored:.env", "ignored:.env.*"];

#[derive(clap::Args)]
#[command(override_usage = "tideyard agent NAME [OPTIONS] [-- ARG...]")]
pub(super) struct Args {
    /// claude, codex, gemini, opencode, aider, or an [agents.NAME] of the config file
    #[arg(value_name = "NAME")]
    agent: Option<String>,

    #[command(flatten)]
    options: run::Options,

    /// The agent's own arguments
    #[arg(value_name = "ARG", last = true)]
    arguments: Vec<OsString>,

    #[command(flatten)]
    settings: Settings,
}

/// All that is known before the sandbox starts.
pub(super) struct Launch {
    pub config: Config,
    program: PathBuf,
    found: Found,
}

impl Launch {
    pub fn new(name: Option<&str>, flags: &Settings, arguments: &[OsString]) -> Result<Self> {
        misuse::refuse_unusable(flags, misuse::NOT_FOR_RUN, "`agent` has none")?;
        let defaults =
            Settings { workspace: Some(".".into()), checkpoint: Some(true), ..Settings::default() };
        let base = load_config(Settings { agent: name.map(String::from), ..flags.clone() }, defaults)?;
        let Some(name) = name else {
            let names = base.agent_names().join(", ");
            return Err(Error::invalid(format!(
                "name an agent, as in `tideyard agent claude` (there are: {names})"
            )));
        };
        let profile = base.agent_profile(name)?;
        let has_no_gateway = base.policy.provider.isolation == IsolationLevel::Landlock;
        if has_no_gateway && !profile.providers.is_empty() && !base.forbids_network() {
            return Err(ErrorCode::Unsupported
                .because(format!("--isolation landlock has no network, so {name} could reach no model"))
                .advise("use the default level; `tideyard doctor` says what that needs"));
        }
        // An image has programs of its own.
        let is_hosts = backend::select(&base)?.capabilities().rootfs == Rootfs::Host;
        let program = match is_hosts {
            true => program::find(name, &profile)?,
            false => profile.program.as_deref().unwrap_or(name).into(),
        };
        let mut found = providers::find(&base, name, &profile, is_plain(&profile, arguments))?;
        found.agent.grants.ask = Some(!has_no_gateway);
        let config = |hide: &[&str]| {
            let mut agent = found.agent.clone();
            agent.grants.hide.extend(hide.iter().map(|it| it.to_string()));
            base.with_agent(agent, is_hosts.then_some(&program), flags)
        };
        let mut chosen = config(&HIDDEN)?;
        if backend::select(&chosen).is_err() {
            let hiding = std::mem::replace(&mut chosen, config(&[])?);
            backend::select(&chosen)?;
            require_nothing_to_hide(&hiding)?;
        }
        Ok(Self { config: chosen, program, found })
    }

    /// What to do about it, if the agent has no way to its model. The operator's own variables may be one.
    fn lack_of_key(&self) -> Option<String> {
        let Agent { name, profile, .. } = &self.found.agent;
        let keys = profile.providers.values().filter_map(|it| it.keys.first().filter(|_| it.host.is_some()));
        let keys = Vec::from_iter(keys.map(|it| it.0.as_str())).join(" or ");
        (!self.found.can_ask_model).then(|| match profile.login.as_ref().and_then(|it| it.how.as_ref()) {
            Some(how) => format!(
                "{name} has no key, and no login of its own; set {keys}, or log in once for all workspaces with {how} \
                 (a login on the host is never copied, since that would end it)"
            ),
            None => format!("{name} has no key; set {keys}"),
        })
    }

    fn greeting(&self) -> String {
        let (Agent { name, has_login, key, grants, .. }, network) =
            (&self.found.agent, &self.config.policy.network);
        if self.config.forbids_network() {
            return format!("{name} reaches no host, not even its provider's, since `no-network` is set");
        }
        let keys = network.secrets.iter().filter(|it| grants.secret.iter().any(|own| own.name == it.name));
        let keys = Vec::from_iter(keys.map(|it| it.name.as_str()));
        let hosts = match network.open {
            true => Some("any public address".into()),
            false => crate::checkpoint::report::listed(network.rules.iter().map(|it| it.to_string())),
        };
        let credentials = match keys.len() {
            0 if *has_login && key.is_none() => ", with the login that it made in a sandbox".into(),
            0 => String::new(),
            1 => format!("; {} stays outside", keys[0]),
            _ => format!("; {} stay outside", keys.join(", ")),
        };
        format!("{name} reaches {}{credentials}", hosts.as_deref().unwrap_or("no host yet"))
    }
}

/// For a back end that cannot hide files.
fn require_nothing_to_hide(config: &Config) -> Result<()> {
    let hidden = Hidden::of(&config.policy).search()?;
    let Some((path, _)) = hidden.existing().next() else { return Ok(()) };
    // Without mounts, no part of a writable directory can be read-only.
    let is_in_place = config.policy.provider.isolation == IsolationLevel::Landlock;
    let (path, flag) = (path.display(), if is_in_place { "--writable-root" } else { "--readable-root" });
    Err(ErrorCode::Unsupported
        .because(format!("{path} may hold secrets, and this sandbox cannot hide it"))
        .advise(format!(
            "use the native back end at its default level, move the file away, or show it with {flag} {path}"
        )))
}

/// Whether the arguments ask for something other than a session, such as a login or the version.
fn is_plain(profile: &Profile, arguments: &[OsString]) -> bool {
    let commands = profile.plain_commands.iter().map(String::as_str).chain(["--help", "-h", "--version"]);
    arguments.first().is_some_and(|first| commands.into_iter().any(|it| first == it))
}

pub(super) async fn run(args: Args) -> Result<u8> {
    let mut launch = match Launch::new(args.agent.as_deref(), &args.settings, &args.arguments) {
        Err(error) if error.code() == ErrorCode::NotFound => {
            say(error);
            return Ok(run::NOT_FOUND);
        }
        other => other?,
    };
    let is_plain = is_plain(&launch.found.agent.profile, &args.arguments);
    if is_plain && args.settings.checkpoint.is_none() {
        launch.config.first_checkpoint = None;
    }
    let (Agent { name, profile, grants, .. }, policy) = (&launch.found.agent, &launch.config.policy);
    let mut notes = Vec::from_iter(launch.found.warnings.iter().map(|it| format!("warning: {it}")));
    let can_log_in = profile.login.is_some() && (args.options.detach || std::io::stdin().is_terminal());
    let has_own_way = !policy.env.is_empty() || policy.network.secrets.len() > grants.secret.len();
    match launch.lack_of_key() {
        _ if is_plain => {}
        Some(lack) if can_log_in || has_own_way => notes.push(lack),
        Some(lack) => return Err(Error::invalid(lack)),
        None => notes.push(launch.greeting()),
    }
    if args.options.starts_sandbox() {
        notes.iter().for_each(say);
    }

    let is_bare = |first: &OsString| profile.commands_without_args.iter().any(|it| first == it.as_str());
    let takes_args = !is_plain && !args.arguments.first().is_some_and(is_bare);
    let own = profile.args.iter().map(OsString::from).filter(|it| takes_args && !args.arguments.contains(it));
    let command =
        [launch.program.clone().into()].into_iter().chain(own).chain(args.arguments.clone()).collect();
    let at_end = |session: &Session| {
        session.plan().settle_login().unwrap_or_else(|error| say(format!("warning: {error}")));
        summary::report(name, &launch.config, session);
    };
    run::in_sandbox(&launch.config, Job { options: args.options, command, at_end: &at_end }).await
}
