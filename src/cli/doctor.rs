//! `tideyard doctor`

use serde_json::json;

use super::{NO_ISOLATION, own_path, print};
use crate::backend::{Finding, Status, native};
use crate::error::Result;
use crate::policy::{IsolationLevel, Policy, Settings};
use crate::sandbox::Sandbox;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// Print an AppArmor profile that lets this program make user namespaces
    #[arg(long, conflicts_with = "json")]
    print_apparmor: bool,

    /// The kernel mechanisms to check [default: namespaces]
    #[arg(long, value_name = "LEVEL")]
    isolation: Option<IsolationLevel>,
}

pub(super) async fn run(args: &Args) -> Result<u8> {
    if args.print_apparmor {
        return print(&native::apparmor_profile(&own_path()?)).map(|()| 0);
    }
    let mut findings = native::host_findings();
    findings.push(try_sandbox(args).await.unwrap_or_else(|error| {
        let message = error.to_string();
        let (detail, remedy) = message
            .split_once("; ")
            .map_or((&*message, None), |(cause, remedy)| (cause, Some(remedy.into())));
        Finding { name: "native", status: Status::Fail, detail: detail.into(), remedy }
    }));
    let ok = findings.iter().all(|finding| finding.status != Status::Fail);
    print(&if args.json {
        format!("{:#}\n", json!({"ok": ok, "checks": findings}))
    } else {
        findings.iter().map(lines).collect()
    })?;
    Ok(if ok { 0 } else { NO_ISOLATION })
}

async fn try_sandbox(args: &Args) -> Result<Finding> {
    let sandbox =
        Sandbox::launch(&Policy::new(&Settings { isolation: args.isolation, ..Settings::default() })?)
            .await?;
    sandbox.self_check().await?;
    let mechanisms = sandbox.capabilities().mechanisms;
    Ok(Finding::ok(
        "native",
        format!("a sandbox with {mechanisms} started, and could reach none of the canaries"),
    ))
}

fn lines(finding: &Finding) -> String {
    let status = match finding.status {
        Status::Ok => "ok",
        Status::Warn => "warn",
        Status::Fail => "FAIL",
    };
    let remedy =
        finding.remedy.as_ref().map_or(String::new(), |remedy| format!("{:20}remedy: {remedy}\n", ""));
    format!("{status:6}{:14}{}\n{remedy}", finding.name, finding.detail)
}
