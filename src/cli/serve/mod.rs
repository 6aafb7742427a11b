//! `tideyard serve`

mod command;
mod port_names;
mod variables;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::Resettable;

use super::{load_config, say, stop_signal};
use crate::error::{Error, Result};
use crate::gateway::opened::trust::add_local_ca;
use crate::host::random_hex;
use crate::host::store::Store;
use crate::policy::network::Host;
use crate::policy::{Policy, SandboxMode, Settings};
use crate::server::e2b::state::{self, Owner, StateDirectory};
use crate::server::e2b::{self, Server};
use crate::server::http::tls::Tls;
use crate::server::http::{Listener, Options};
use variables::Variables;

const DEFAULT_PORT: u16 = 49980;
const DEFAULT_MEMORY: u64 = 2 << 30;
/// How long open requests get to be answered at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(mut_args(always_listening))]
pub(super) struct Args {
    #[command(flatten)]
    http: Options,

    /// Serve HTTPS with this PEM certificate and its chain, in place of one from the local CA
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "HTTP")]
    tls_cert: Option<PathBuf>,

    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "HTTP")]
    tls_key: Option<PathBuf>,

    #[command(flatten)]
    settings: Settings,

    /// Serve while this runs on the host with the SDKs' variables set, and exit with its code
    #[arg(last = true, value_name = "CMD", help_heading = None)]
    pub command: Vec<OsString>,
}

fn always_listening(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "listen" => flag.help(
            "Where to listen; a bare port is on the loopback, and 0 picks one [default: 49980; with CMD, 0]",
        ),
        "memory" => flag.help("The most memory for each sandbox, such as 512m [default: 2G]"),
        "no_auth" | "cors" | "base_url" => flag.requires(Resettable::<clap::Id>::Reset),
        _ => flag,
    }
}

pub(super) async fn run(args: Args) -> Result<u8> {
    refuse_what_cannot_apply(&args.settings)?;
    let mut config =
        load_config(args.settings, Settings { memory: Some(DEFAULT_MEMORY), ..Settings::default() })?;
    if config.policy.mode == SandboxMode::ReadOnly {
        return Err(Error::invalid("--sandbox-mode read-only: E2B's programs write to their home; drop it"));
    }
    let port = if args.command.is_empty() { DEFAULT_PORT } else { 0 };
    let address = args.http.listen.unwrap_or((Ipv4Addr::LOCALHOST, port).into());
    // Some versions of the SDKs take no other form of key.
    let mut listener =
        Listener::bind_with(address, &args.http, || Ok(format!("e2b_{}", random_hex(20)?))).await?;
    let (store, key) = (Store::locate()?, listener.delegate());
    let tls = match args.tls_cert.zip(args.tls_key) {
        Some((certificate, key)) => {
            config = config.derive(|policy| policy.with_hidden_files(std::slice::from_ref(&key)));
            Tls::from_files(&certificate, &key)?
        }
        None => state::lock_parent(&store).and_then(|(parent, _lock)| Tls::from_local_ca(&parent))?,
    };
    let owner = Owner::new(listener.address, key, listener.made_token.is_some());
    let state = Arc::new(StateDirectory::claim(&store, &owner)?);
    let variables = Variables::new(&args.http, &listener, &tls, &state, &config.policy)?;
    // Sandboxes that may reach this server reach each other through it.
    if config.policy.network.decide(&Host::Loopback, Some(listener.address.port())).is_some() {
        tls.local_ca().into_iter().for_each(add_local_ca);
    }
    listener.tls = Some(tls.into());
    let (stop, network) =
        (args.command.is_empty().then(stop_signal).transpose()?, network_in_words(&config.policy));
    let server =
        Server::open(config, key, args.http.domain(listener.address), args.http.public_url(), state)?;
    server.self_check().await?.iter().for_each(|warning| say(format!("warning: {warning}")));

    let child = args.command.split_first().map(|(program, rest)| command::run(program, rest, &variables));
    if child.is_none() {
        say(network);
        if let Some(preloads) = &variables.preloads {
            say(format!(
                "this host does not resolve get_host's names below localhost; PYTHONPATH below does that for Python, \
                 `{}` in NODE_OPTIONS for Node, and nss-myhostname for every program",
                preloads.node_option()
            ));
        }
        if let count @ 1.. = server.sandbox_count() {
            say(format!("sandboxes from before: {count}; connecting resumes them, without their processes"));
        }
        listener.made_token.iter().for_each(|token| say(format!("token: {token}")));
        say("point the E2B SDKs here with:");
        variables.print();
        say(format!("listening on http://{}", listener.address));
    }
    let mut outcome = Ok(0);
    let closed = async {
        if let Some(child) = child {
            outcome = child.await;
        } else if let Some(stop) = stop {
            stop.await;
        }
        server.close().await;
    };
    listener.serve(e2b::routes(server.clone()), closed, SHUTDOWN_TIMEOUT).await?;
    outcome
}

/// In the config file these are for the other commands. As flags, they were meant for this one.
fn refuse_what_cannot_apply(flags: &Settings) -> Result<()> {
    if flags.workspace.is_some() {
        return Err(Error::invalid(
            "--workspace: each sandbox of `serve` has an empty /home/user of its own",
        )
        .advise("--readable-root and --writable-root show a directory to all of them"));
    }
    if flags.home.is_some() {
        return Err(Error::invalid("--home: each sandbox of `serve` has an empty /home/user of its own")
            .advise("--volume keeps files from one sandbox to the next"));
    }
    if !flags.publish.is_empty() {
        return Err(Error::invalid("--publish: the sandboxes of `serve` cannot share a port")
            .advise("the SDKs' get_host names any port of any of them"));
    }
    let reason = "the E2B API has no such request; drop it";
    super::misuse::refuse_unusable(flags, &["--allow-install", "--max-gpus"], reason)
}

fn network_in_words(policy: &Policy) -> String {
    let public = policy.network.open.then(|| "any public address".to_owned());
    let allowed =
        Vec::from_iter(public.into_iter().chain(policy.network.rules.iter().map(ToString::to_string)));
    match allowed.is_empty() {
        true => "network: off; --allow-host HOST allows a host, and --network any public address".into(),
        false => format!("network: {}", allowed.join(", ")),
    }
}
