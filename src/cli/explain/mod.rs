//! `tideyard explain`
//!
//! It makes a plan and launches nothing. So it does not know whether the kernel, the engine or the account will do, nor
//! an image's files and variables, the proxy's variables or the installed packages. It assumes that Docker runs on this
//! kernel.

mod answers;
mod overview;
mod report;
mod secrets;

use std::path::PathBuf;

use super::{agent, print, run};
use crate::audit::Audit;
use crate::backend;
use crate::error::Result;
use crate::gateway::Upstream;
use crate::plan::{Plan, Storage, Target};
use crate::policy::network::Host;
use crate::policy::{Config, Settings};
use report::Report;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Say only what a command could do with this path of the host's (repeatable)
    #[arg(long, value_name = "PATH")]
    path: Vec<PathBuf>,

    /// Say only whether a command could connect to this host (repeatable)
    #[arg(long, value_name = "HOST[:PORT]", value_parser = Host::parse_authority)]
    host: Vec<(Host, Option<u16>)>,

    /// Explain `tideyard agent NAME`, and not `run`
    #[arg(id = "agent-name", long = "agent", value_name = "NAME")]
    agent: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,
}

pub(super) fn run(args: Args) -> Result<u8> {
    let config = match &args.agent {
        Some(name) => agent::Launch::new(Some(name), &args.settings, &[])?.config,
        None => run::config(&args.settings)?,
    };
    let subject = Subject { plan: plan(&config)?, config, flags: args.settings };
    let report = match args.path.is_empty() && args.host.is_empty() {
        true => subject.overview(),
        false => Report {
            files: args.path.iter().map(|path| subject.path(path)).collect::<Result<_>>()?,
            network: args.host.iter().map(|(host, port)| subject.host(host, *port)).collect(),
            ..Report::default()
        },
    };
    print(&if args.json { format!("{:#}\n", serde_json::json!(report)) } else { report.text() }).map(|()| 0)
}

/// The sandbox that `run` would start.
struct Subject {
    flags: Settings,
    config: Config,
    plan: Plan,
}

impl Subject {
    /// `flag`, with the template or the file that has it, if any layer `gives` it.
    fn origin(&self, flag: &str, gives: impl Fn(&Settings) -> bool) -> String {
        self.config.origin(&self.flags, flag, gives).unwrap_or_else(|| "default".into())
    }
}

/// The steps of a launch up to the plan, without their effects.
pub(super) fn plan(config: &Config) -> Result<Plan> {
    let backend = backend::select(config)?;
    Audit::check(&config.policy)?;
    let can = backend.capabilities();
    let target =
        Target { rootfs: can.rootfs, workspace: can.workspace, has_broker: backend.may_have_broker() };
    let plan = Plan::new(&config.policy, target, &mut Storage::dry())?;
    Upstream::from_environment(&plan.network)?;
    Ok(plan)
}
