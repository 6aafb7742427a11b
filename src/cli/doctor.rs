//! `tideyard doctor`

use serde_json::json;

use super::{BAD_USAGE, NO_ISOLATION, load_config, own_path, print};
use crate::backend::{self, Finding, Status, native};
use crate::choice::Choice;
use crate::error::{Error, Result, printable};
use crate::host::ids::{self, IdMap};
use crate::policy::{Config, IsolationLevel, NetworkMode, Settings};
#[cfg(feature = "images")]
use crate::sandbox::files::streaming::FileApi;
use crate::sandbox::{Sandbox, self_check};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// Print an AppArmor profile that lets this program make user namespaces
    #[arg(long, conflicts_with = "json")]
    print_apparmor: bool,

    /// Write this Tideyard's guest to a file, for --guest-binary on a machine of another architecture
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "print_apparmor"])]
    write_guest: Option<std::path::PathBuf>,

    /// The config file to check [default: ~/.config/tideyard/config.toml]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["print_apparmor", "write_guest"])]
    config: Option<std::path::PathBuf>,

    /// The kernel mechanisms to check [default: the config file's, or namespaces]
    #[arg(long, value_name = "LEVEL", value_parser = IsolationLevel::parser())]
    isolation: Option<IsolationLevel>,
}

pub(super) async fn run(args: &Args) -> Result<u8> {
    if args.print_apparmor {
        return print(&native::apparmor_profile(&own_path()?)).map(|()| 0);
    }
    if let Some(file) = &args.write_guest {
        let written = std::fs::write(file, backend::guest_program::EMBEDDED);
        return written.map(|()| 0).map_err(|error| Error::io(format!("write {}", file.display()), error));
    }
    let (configured, config) = check_config(args);
    let level = configured.or(args.isolation).unwrap_or_default();
    let mut findings = native::host_findings(level);
    match try_sandbox(level).await {
        Ok(found) if level == IsolationLevel::Landlock => findings.extend(found),
        Ok(found) => {
            findings.extend(found);
            #[cfg(feature = "images")]
            findings.push(
                try_overlay(level)
                    .await
                    .unwrap_or_else(|it| Finding::from_error("overlays", Status::Warn, &it)),
            );
            findings.push(
                try_accounts(level)
                    .await
                    .unwrap_or_else(|it| Finding::from_error("accounts", Status::Warn, &it)),
            );
        }
        Err(error) => {
            findings.push(Finding::from_error("native", Status::Fail, &error));
            if level != IsolationLevel::Landlock && try_sandbox(IsolationLevel::Landlock).await.is_ok() {
                findings.push(Finding::warn(
                    "weaker level",
                    "--isolation landlock works here, and is used only where it is asked for",
                    "`tideyard doctor --isolation landlock` lists what it keeps and what it gives up",
                ));
            }
        }
    }
    findings.extend(backend::findings().await);
    let fails = |finding: &Finding| finding.status == Status::Fail;
    let code = match (findings.iter().any(fails), config.iter().any(fails)) {
        (true, _) => NO_ISOLATION,
        (false, true) => BAD_USAGE,
        (false, false) => 0,
    };
    findings.extend(config);
    print(&if args.json {
        format!("{:#}\n", json!({"ok": code == 0, "checks": findings}))
    } else {
        findings.iter().map(lines).collect()
    })?;
    Ok(code)
}

/// The level that the other commands would use, and whether they would accept the file, if there is one.
fn check_config(args: &Args) -> (Option<IsolationLevel>, Option<Finding>) {
    let flags = Settings { config: args.config.clone(), isolation: args.isolation, ..Settings::default() };
    let config = match load_config(flags, Settings::default()) {
        Ok(config) => config,
        Err(error) => return (None, Some(Finding::from_error("config", Status::Fail, &error))),
    };
    let finding = config.file().map(|file| match backend::select(&config) {
        Ok(_) => Finding::ok(
            "config",
            printable(&format!("{} is valid; a template is checked when it is used", file.display())),
        ),
        Err(error) => Finding::from_error("config", Status::Fail, &error),
    });
    (Some(config.policy.provider.isolation), finding)
}

async fn try_sandbox(level: IsolationLevel) -> Result<Vec<Finding>> {
    let config = Config::builder().isolation(level);
    // A host that cannot exist, to see which gateway this kernel gives. Nothing is connected to.
    let config = if level != IsolationLevel::Landlock { config.allow_host("doctor.invalid") } else { config };
    let sandbox = Sandbox::launch(config.build()?).await?;
    self_check(&sandbox).await?;
    let mechanisms = sandbox.capabilities().mechanisms;
    let started = format!("a sandbox with {mechanisms} started, and could reach none of the canaries");
    let network = sandbox.gateway().mode().map(|mode| match mode {
        NetworkMode::Transparent => {
            Finding::ok("network", "the gateway is transparent, so every program can use it")
        }
        NetworkMode::Proxy => Finding::warn(
            "network",
            "the gateway is a proxy, so only programs that honour HTTPS_PROXY reach allowed hosts",
            "load the kernel modules nf_tables, nft_chain_nat and nft_redir",
        ),
    });
    Ok([Finding::ok("native", started)].into_iter().chain(network).collect())
}

#[cfg(feature = "images")]
async fn try_overlay(level: IsolationLevel) -> Result<Finding> {
    let layer = crate::host::store::Store::locate()?.scratch()?;
    let config = Config::builder().isolation(level).build()?;
    let sandbox =
        Sandbox::launch(config.derive(|it| it.for_offline_work().for_build_step(&layer.path))).await?;
    let written = async { FileApi::new(&sandbox, true)?.make_directory("/made".as_ref()).await }.await;
    sandbox.end(Sandbox::CLOSED).await;
    written.map(|()| Finding::ok("overlays", "an image can be the root, under a writable layer"))
}

async fn try_accounts(level: IsolationLevel) -> Result<Finding> {
    IdMap::get().require_range("an account other than root under --allow-root")?;
    Sandbox::launch(Config::builder().isolation(level).allow_root(true).build()?).await?;
    let source = if ids::is_real_root() { "an unprivileged range" } else { "this user's subordinate ids" };
    Ok(Finding::ok("accounts", format!("under --allow-root, each has an id of its own from {source}")))
}

fn lines(finding: &Finding) -> String {
    let status = match finding.status {
        Status::Ok => "ok",
        Status::Warn => "warn",
        Status::Absent => "-",
        Status::Fail => "FAIL",
    };
    let remedy =
        finding.remedy.as_ref().map_or(String::new(), |remedy| format!("{:20}remedy: {remedy}\n", ""));
    format!("{status:6}{:14}{}\n{remedy}", finding.name, finding.detail)
}
