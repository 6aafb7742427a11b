//! The native back end: namespaces, Landlock and seccomp on the host's own kernel.
//!
//! A spec becomes a plan, which is a list of typed steps. A cloned child runs the steps and executes
//! the guest as PID 1.

mod cgroup;
mod executor;
mod failure;
mod identity;
mod image;
mod instance;
mod landlock;
mod launch;
mod limits;
mod netlink;
mod plan;
mod redirect;
mod report;
mod seccomp;
mod step;
#[allow(unsafe_code)]
mod sys;
mod system;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::OnceLock;

use rustix::fs::Mode;
use rustix::thread::CpuSet;

use super::{Backend, BoxFuture, Capabilities, Enforcement, Interception, Isolation, Launched, Source, Spec};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::Claim;
use crate::policy::IsolationLevel;
use executor::Resources;
use failure::SetupError;
use identity::Identity;
use instance::{Renewals, Running};
pub(crate) use report::{apparmor_profile, host_findings};
use step::Step;
use system::System;

type Started = (Running, UnixStream, Interception);

#[derive(Clone, Copy)]
pub(crate) struct Native {
    level: IsolationLevel,
    /// Lets the tests take a layer away, to show that the checks notice.
    sabotage: fn(&mut Vec<Step>, &mut i32),
}

impl Native {
    pub fn new(level: IsolationLevel) -> Self {
        Self { level, sabotage: |_, _| {} }
    }

    fn landlock_abi(&self) -> Result<Option<u32>, SetupError> {
        match (self.level, sys::landlock_abi()) {
            (IsolationLevel::NoLandlock, _) => Ok(None),
            (_, Ok(abi @ 1..)) => Ok(Some(abi)),
            (_, other) => Err(SetupError::NoLandlock(other.err().unwrap_or(rustix::io::Errno::NOSYS).into())),
        }
    }

    fn start(
        &self,
        mut spec: Spec,
        landlock_abi: Option<u32>,
        cores: Option<CpuSet>,
    ) -> Result<Started, SetupError> {
        match self.attempt(&spec, landlock_abi, cores) {
            // The kernel lacks nftables. As a proxy the gateway lets no more through, only fewer programs.
            Err(SetupError::Step(step, _))
                if matches!(*step, Step::Redirect(_))
                    && spec.redirect.take_if(|it| !it.required).is_some() =>
            {
                self.attempt(&spec, landlock_abi, cores)
            }
            outcome => outcome,
        }
    }

    fn attempt(
        &self,
        spec: &Spec,
        landlock_abi: Option<u32>,
        cores: Option<CpuSet>,
    ) -> Result<Started, SetupError> {
        let identity = Identity::choose(spec.workspace.as_deref());
        if identity.leaves_root {
            hand_over(spec, &identity)?;
        }
        let renewals = Renewals::of(&spec.mounts);
        let (mut steps, mut namespaces) = (
            plan::plan(&plan::Inputs {
                spec,
                system: &System::inspect(&identity, &spec.home),
                identity,
                landlock_abi,
                cores,
                filter: filter(seccomp::Extras {
                    no_setgid: identity.leaves_root,
                    no_affinity: cores.is_some(),
                })?,
                exists: &Path::exists,
            }),
            plan::NAMESPACES,
        );
        (self.sabotage)(&mut steps, &mut namespaces);

        let (ours, theirs) = UnixStream::pair().map_err(SetupError::Descriptors)?;
        let null =
            File::options().read(true).write(true).open("/dev/null").map_err(SetupError::Descriptors)?;
        let standard = |number: usize| spec.lent[number].as_ref().map_or(null.as_fd(), OwnedFd::as_fd);
        let guest = (
            image::guest().map_err(SetupError::GuestImage)?,
            [standard(0), standard(1), standard(2), theirs.as_fd()],
        );
        let cgroup = cgroup::Cgroup::create(&spec.limits).map_err(SetupError::Cgroup)?;
        let (child, sockets) = launch::run(
            &steps,
            namespaces,
            &identity,
            cgroup.as_ref(),
            Resources { guest: Some(guest), ..Resources::default() },
        )?;
        let mut sockets = sockets.into_iter();
        let (queries, connections) = (sockets.next(), sockets.next());
        let running = Running {
            pidfd: child.pidfd.into(),
            identity,
            renewals,
            cgroup: cgroup.map(|it| (it, 0.into())),
        };
        Ok((running, ours, Interception { queries, connections }))
    }
}

impl Backend for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "native",
            isolation: Isolation::Process,
            level: match self.level {
                IsolationLevel::Namespaces => "namespaces",
                IsolationLevel::NoLandlock => "no-landlock",
            },
            mechanisms: match self.level {
                IsolationLevel::Namespaces => "namespaces, Landlock and seccomp",
                IsolationLevel::NoLandlock => "namespaces and seccomp",
            },
            lends_descriptors: true,
        }
    }

    fn enforcement(&self) -> Enforcement {
        limits::enforcement()
    }

    fn launch(&self, spec: Spec) -> BoxFuture<'_, Result<Launched>> {
        let this = *self;
        Box::pin(async move {
            let (abi, cores) = (this.landlock_abi()?, limits::affinity(&spec.limits)?);
            let started = tokio::task::spawn_blocking(move || this.start(spec, abi, cores)).await;
            let (running, stream, interception) =
                started.map_err(|error| ErrorCode::Internal.because(error))??;
            let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream));
            let (reader, writer) = stream.map_err(SetupError::Descriptors)?.into_split();
            let mut claims = vec![
                Claim::OwnProcessNamespace,
                Claim::NoCapabilities,
                Claim::NoNewPrivileges,
                Claim::SyscallFilter,
                Claim::LoopbackOnly,
            ];
            claims.extend(abi.map(|_| Claim::Landlocked { tripwire: plan::TRIPWIRE.into() }));
            Ok(Launched {
                reader: Box::new(reader),
                writer: Box::new(writer),
                claims,
                instance: Box::new(running),
                interception,
                notices: abi.and_then(report::rename_gap).into_iter().collect(),
            })
        })
    }
}

fn filter(extras: seccomp::Extras) -> Result<&'static [seccompiler::sock_filter], SetupError> {
    static COMPILED: [OnceLock<Result<seccompiler::BpfProgram, String>>; 4] = [const { OnceLock::new() }; 4];
    let compile = || seccomp::compile(extras).map_err(|error| error.to_string());
    COMPILED[usize::from(extras.no_setgid) * 2 + usize::from(extras.no_affinity)]
        .get_or_init(compile)
        .as_deref()
        .map_err(|it| SetupError::Filter(it.clone()))
}

/// Lets the unprivileged uid use what root made for it.
fn hand_over(spec: &Spec, identity: &Identity) -> Result<(), SetupError> {
    for mount in &spec.mounts {
        if let Source::Private { path } = &mount.source {
            std::os::unix::fs::lchown(path, Some(identity.on_host.uid), Some(identity.on_host.gid))
                .map_err(|error| SetupError::Chown(path.clone(), error))?;
        }
    }
    // `> /dev/stderr` opens the pipe anew, which its mode must allow. Only its holders can name it.
    for (pipe, access) in spec.lent.iter().zip([Mode::ROTH, Mode::WOTH, Mode::WOTH]) {
        let Some(pipe) = pipe else { continue };
        rustix::fs::fstat(pipe)
            .and_then(|status| rustix::fs::fchmod(pipe, Mode::from_raw_mode(status.st_mode) | access))
            .map_err(|errno| SetupError::Descriptors(io::Error::from(errno)))?;
    }
    Ok(())
}

/// A layer that a test can take away.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layer {
    Landlock,
    Seccomp,
    NetworkNamespace,
    RootFileSystem,
    Nftables,
}

#[cfg(test)]
impl Native {
    pub fn without(layer: Layer) -> Self {
        let sabotage: fn(&mut Vec<Step>, &mut i32) = match layer {
            Layer::Landlock => |steps, _| steps.retain(|step| !matches!(step, Step::Landlock { .. })),
            Layer::Seccomp => |steps, _| steps.retain(|step| !matches!(step, Step::Seccomp(_))),
            Layer::NetworkNamespace => |steps, namespaces| {
                steps.retain(|step| !matches!(step, Step::ConfigureLoopback(_) | Step::Offer(..)));
                *namespaces &= !libc::CLONE_NEWNET;
            },
            Layer::Nftables => |steps, _| {
                for step in steps {
                    if let Step::Redirect(messages) = step {
                        // The kernel refuses a message for a subsystem that it does not have.
                        *messages = netlink::Messages::default();
                        messages.push(0xff00, 0, &[&[0; 4]]);
                    }
                }
            },
            Layer::RootFileSystem => {
                |steps, _| steps.retain(|step| !matches!(step, Step::PivotRoot | Step::Landlock { .. }))
            }
        };
        Self { level: IsolationLevel::Namespaces, sabotage }
    }
}
