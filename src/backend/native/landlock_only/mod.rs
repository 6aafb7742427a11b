//! `--isolation landlock`: a sandbox without namespaces, for hosts that forbid them.
//!
//! Nothing can be mounted, so every file keeps its path on the host, and a plan becomes Landlock rules.
//! A supervisor (`guest/supervisor/`) applies them, starts the guest, and stays above it.
//!
//! The supervisor needs a seccomp listener, of which a process can have only one. So this level does not start under a
//! program that already has one.

mod instance;
mod promises;
mod rules;

use std::fs;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::failure::SetupError;
use super::landlock::{self, ABI_WITH_SCOPES, ABI_WITH_SOCKETS, ABI_WITH_TRUNCATION, Rights};
use super::{Native, cgroup, limits, report};
use crate::backend::seccomp::{self, unshared};
use crate::backend::{Backend, BoxFuture, Capabilities, GuestConfig, Interception, Launch, Launched};
use crate::error::{Error, Result};
use crate::guest::wire::supervisor::{Orders, SUPERVISOR};
use crate::guest::wire::{self, Blob, CONTROL, Claim};
use crate::plan::{Plan, Workspace};
use crate::policy::{Config, IsolationLevel};
use instance::Supervised;
pub(super) use instance::enforcement;
pub(super) use promises::findings;
use rules::Grants;

pub(crate) struct LandlockOnly {
    git_notice: Option<String>,
}

impl LandlockOnly {
    /// Refuses each setting that takes namespaces.
    pub fn new(config: &Config) -> Result<Self> {
        promises::check(config).map(|()| Self { git_notice: promises::unguarded_git(&config.policy) })
    }
}

impl Backend for LandlockOnly {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            level: "landlock",
            mechanisms: "Landlock and seccomp alone",
            lends_descriptors: false,
            workspace: Workspace::InPlace,
            has_volumes: false,
            ..Native::new(IsolationLevel::Namespaces).capabilities()
        }
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        Box::pin(async move {
            let (for_thread, is_alone) = (plan.clone(), launch.lent.is_some());
            let abi = match super::sys::landlock_abi() {
                Ok(abi @ 1..) => abi,
                other => {
                    Err(SetupError::OnlyLandlock(other.err().unwrap_or(rustix::io::Errno::NOSYS).into()))?
                }
            };
            let (supervised, stream) =
                crate::sync::on_thread(move || start(&for_thread, is_alone, abi)).await?;
            let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream));
            let (reader, writer) = stream.map_err(SetupError::Descriptors)?.into_split();
            Ok(Launched {
                reader: Box::new(reader),
                writer: Box::new(writer),
                variables: Default::default(),
                guest_config: guest_config(plan, abi),
                instance: Box::new(supervised),
                interception: Interception { is_absent: true, ..Interception::default() },
                notices: report::rename_gap(abi).into_iter().chain(self.git_notice.clone()).collect(),
            })
        })
    }
}

fn guest_config(plan: &Plan, abi: u32) -> GuestConfig {
    let mut claims = vec![
        Claim::Capabilities { at_most: 0 },
        Claim::NoNewPrivileges,
        // No rule can name the root directory.
        Claim::Landlocked { tripwire: "/".into() },
        Claim::SyscallFilter,
        Claim::Supervised,
    ];
    let mut closed = if plan.network.is_on() { Vec::new() } else { vec![libc::AF_INET, libc::AF_INET6] };
    closed.extend((abi < ABI_WITH_SOCKETS).then_some(libc::AF_UNIX));
    claims.extend(closed.into_iter().map(|family| Claim::NoSockets { family: family as u8 }));
    GuestConfig {
        claims,
        watches_memory: plan.limits.memory.is_some() && !limits::in_cgroup().0,
        process_slack: process_slack(),
        ..GuestConfig::default()
    }
}

/// The kernel's limit counts all of the user's threads, so it is only a backstop to the guest's count.
fn process_slack() -> u32 {
    const ROOM_TO_GROW: u32 = 8192;
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let threads = load.split([' ', '/']).nth(4).and_then(|count| count.parse::<u32>().ok());
    threads.unwrap_or_default().saturating_add(ROOM_TO_GROW)
}

fn start(plan: &Plan, is_alone: bool, abi: u32) -> Result<(Supervised, UnixStream)> {
    if !is_alone {
        // A later sandbox may have limits, and the cgroup can be claimed only while we are alone in it.
        cgroup::delegation();
    }
    let own_cores =
        rustix::thread::sched_getaffinity(None).map_err(|errno| Error::io("read the CPU affinity", errno))?;
    let cores = limits::cores(&plan.limits, own_cores)?;
    let mut cgroups = Vec::from_iter(cgroup::Cgroup::create(&plan.limits).map_err(SetupError::Cgroup)?);
    if rustix::process::getuid().is_root() {
        // RLIMIT_NPROC does not bind root. This is above the limit, so that the guest still sees whom to kill.
        let limit = u64::from(plan.limits.processes);
        cgroup::Cgroup::cap_processes(&mut cgroups, limit + limit / 8 + 64);
    }
    let orders = orders(plan, &cgroups, abi, cores.is_limit)?;

    let (mut ours, theirs) = UnixStream::pair().map_err(SetupError::Descriptors)?;
    let lifeline = ours.try_clone().map_err(SetupError::Descriptors)?;
    let supervised = Supervised::new(spawn_supervisor(theirs.into())?, lifeline, cgroups, abi);
    // The supervisor starts nothing before it has its orders, so all that follows it inherits this.
    if cores.is_limit {
        rustix::thread::sched_setaffinity(Some(supervised.pid()), &cores.set)
            .map_err(|errno| Error::io("set the CPU affinity", errno))?;
    }
    let mut frame = wire::GREETING.to_vec();
    wire::put_frame(CONTROL, &orders, &mut frame);
    ours.write_all(&frame).map_err(SetupError::Supervisor)?;
    Ok((supervised, ours))
}

fn orders(plan: &Plan, cgroups: &[cgroup::Cgroup], abi: u32, no_affinity: bool) -> Result<Orders> {
    let grants = Grants::of(plan, abi)?;
    let filter = seccomp::compile(seccomp::Extras { no_set_id: true, no_affinity, nesting: None });
    let (referring_filter, calls) = unshared::compile(unshared::Covered {
        truncation: abi >= ABI_WITH_TRUNCATION,
        signals: abi >= ABI_WITH_SCOPES,
        unix_sockets: abi >= ABI_WITH_SOCKETS,
        has_network: plan.network.is_on(),
    });
    Ok(Orders {
        handled: landlock::handled_rights(abi),
        scopes: landlock::scopes(abi),
        rules: grants.rules.into_iter().map(|(path, rights)| (path, rights.bits(abi))).collect(),
        terminal_rights: Rights::WriteDevices.bits(abi),
        writable: grants.writable,
        links: grants.links,
        cgroups: cgroups.iter().map(cgroup::Cgroup::members).collect(),
        filter: Blob(seccomp::encode(&filter)),
        referring_filter: Blob(seccomp::encode(&referring_filter)),
        calls,
    })
}

fn spawn_supervisor(link: OwnedFd) -> Result<std::process::Child, SetupError> {
    let program = crate::host::guest_file::open().map_err(SetupError::GuestImage)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0("sandbox-supervisor")
        .arg(SUPERVISOR)
        .env_clear()
        .current_dir("/")
        .stdin(link.try_clone().map_err(SetupError::Descriptors)?)
        .stdout(link)
        .stderr(Stdio::null())
        .spawn()
        .map_err(SetupError::Supervisor)
}
