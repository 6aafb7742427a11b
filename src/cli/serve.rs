//! `tideyard serve`

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use clap::builder::Resettable;

use super::{load_config, say, stop_signal};
use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::policy::{Policy, SandboxMode, Settings};
use crate::server::e2b::{self, Server};
use crate::server::http::{Listener, Options};

const DEFAULT_PORT: u16 = 49980;
const DEFAULT_MEMORY: u64 = 2 << 30;
/// How long open requests get to be answered at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(mut_args(always_listening))]
pub(super) struct Args {
    #[command(flatten)]
    http: Options,

    #[command(flatten)]
    settings: Settings,
}

fn always_listening(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "listen" => {
            flag.help("Where to listen; a bare port is on the loopback, and 0 picks one [default: 49980]")
        }
        "memory" => flag.help("The most memory for each sandbox, such as 512m [default: 2G]"),
        "no_auth" | "cors" | "base_url" => flag.requires(Resettable::<clap::Id>::Reset),
        _ => flag,
    }
}

pub(super) async fn run(args: Args) -> Result<u8> {
    refuse_what_cannot_apply(&args.settings)?;
    let config =
        load_config(args.settings, Settings { memory: Some(DEFAULT_MEMORY), ..Settings::default() })?;
    if config.policy.mode == SandboxMode::ReadOnly {
        return Err(Error::invalid("--sandbox-mode read-only: E2B's programs write to their home; drop it"));
    }
    let address = args.http.listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    // Some versions of the SDKs take no other form of key.
    let mut listener =
        Listener::bind_with(address, &args.http, || Ok(format!("e2b_{}", random_hex(20)?))).await?;
    let (stop, network) = (stop_signal()?, network_in_words(&config.policy));
    let server = Arc::new(Server::new(config, listener.delegate(), args.http.domain(listener.address)));
    server.self_check().await?.iter().for_each(|warning| say(format!("warning: {warning}")));

    say(network);
    listener.made_token.iter().for_each(|token| say(format!("token: {token}")));
    say("point the E2B SDKs here with:");
    let _ = std::io::stderr().write_all(exports(&args.http, &listener)?.as_bytes());
    say(format!("listening on http://{}", listener.address));

    let closed = async {
        stop.await;
        server.close().await;
    };
    listener.serve(e2b::routes(server.clone()), closed, SHUTDOWN_TIMEOUT).await.map(|()| 0)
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

/// Lines for a shell. A key that the operator chose is not shown.
fn exports(options: &Options, listener: &Listener) -> Result<String> {
    let address = match listener.address {
        any if any.ip().is_unspecified() => SocketAddr::from((Ipv4Addr::LOCALHOST, any.port())),
        address => address,
    };
    let key = match (&listener.made_token, options.given_token(listener.address)?) {
        (Some(token), _) => token.clone(),
        (None, Some(None)) => format!("e2b_{:040}", 0),
        (None, _) => "\"$TIDEYARD_TOKEN\"".into(),
    };
    let (url, domain) = (options.url(address), options.domain(address));
    let variables = [("API_URL", &url), ("SANDBOX_URL", &url), ("DOMAIN", &domain), ("API_KEY", &key)];
    Ok(variables.map(|(name, value)| format!("export E2B_{name}={value}\n")).concat())
}
