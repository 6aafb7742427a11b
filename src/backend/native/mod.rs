//! The native back end: namespaces, Landlock and seccomp on the host's own kernel.
//!
//! A plan becomes a list of typed steps. A cloned child runs the steps, and executes the guest as PID 1.
//!
//! The child shares the host's memory, so a launch costs the same in a large process as in a small one. Mount sources
//! and targets are opened without following links, so a sandbox that is already running cannot redirect another's
//! mounts.

mod cgroup;
mod control;
mod cover;
mod executor;
mod failure;
mod heir;
mod identity;
mod instance;
mod landlock;
mod landlock_only;
mod launch;
mod limits;
mod listener;
mod low_descriptor;
mod netlink;
mod overlays;
mod ownership;
mod privileges;
mod redirect;
mod report;
mod ssh;
mod step;
mod steps;
#[allow(unsafe_code)]
mod sys;
mod system;

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::replaced::Replaceable;
use super::seccomp::notify;
#[cfg(feature = "images")]
use super::stored;
use super::{
    Backend, Begin, BoxFuture, Capabilities, GuestConfig, Interception, Isolation, Launch, Launched,
};
use crate::diagnostics::Diagnostics;
use crate::error::{Error, Result};
use crate::guest::wire::Account;
use crate::guest::wire::notify::BrokerSetup;
use crate::plan::{Overlay, Plan, Rootfs, Target, Workspace};
use crate::policy::{IsolationLevel, NetworkMode, Policy};
#[cfg(feature = "images")]
use crate::{image::Image, policy::image::Recipe, progress::Progress};
use failure::SetupError;
use identity::Identity;
use instance::Running;
pub(crate) use landlock_only::LandlockOnly;
use launch::Underway;
#[cfg(feature = "containers")]
pub(super) use listener::has_room_for_broker;
pub(crate) use report::{apparmor_profile, host_findings};
use step::Step;
pub(crate) use sys::{prepare_process, release_memory, shorten_time_slice, stop_as_job};
use system::{Quirks, System};

type Started = (Running, UnixStream, Interception, Option<BrokerSetup>, Option<SetupError>);

/// A child that makes the namespaces, and the mounts that every sandbox has, before there is a plan.
pub(crate) struct HeadStart {
    // In this order: a cgroup can be removed only once it is empty.
    child: Underway,
    cgroup: Option<cgroup::Cgroup>,
    /// Absent while the child has only the namespaces to make.
    begun: Option<Begun>,
    cores: limits::Cores,
    diagnostics: Diagnostics,
}

impl HeadStart {
    /// Has the child mount the coming plan's overlays now, unless its root is one too.
    pub fn mount_overlays(&mut self, overlays: &[Overlay]) {
        let Some((identity, begun)) = self.begun.as_mut().filter(|_| !overlays.is_empty()) else { return };
        let Ok(builder) = begun else { return };
        let steps = builder.overlays_ahead(overlays);
        self.diagnostics.details("step", steps.iter());
        let stores = overlays.iter().map(|it| &it.store).filter(|_| identity.leaves_root);
        let handed = ownership::hand_over_stores(stores, identity);
        if let Err(error) = handed.and_then(|()| self.child.go_on(steps, identity)) {
            *begun = Err(error);
        }
    }
}

/// A failure waits for the child's own report, which is likely to name its cause.
type Begun = (Identity, Result<steps::Builder, SetupError>);

#[derive(Clone)]
pub(crate) struct Native {
    level: IsolationLevel,
    rootfs: Rootfs,
    /// No setting of a pull is taken from there.
    #[cfg(feature = "images")]
    untrusted: crate::policy::paths::Untrusted,
    /// Lets the tests take a layer away, to show that the checks notice.
    sabotage: fn(&mut Vec<Step>),
}

impl Native {
    pub fn new(level: IsolationLevel) -> Self {
        Self {
            level,
            rootfs: Rootfs::Host,
            #[cfg(feature = "images")]
            untrusted: Default::default(),
            sabotage: |_| {},
        }
    }

    pub fn for_policy(policy: &Policy) -> Self {
        Self {
            #[cfg(feature = "images")]
            rootfs: stored::rootfs(policy),
            #[cfg(feature = "images")]
            untrusted: policy.untrusted(),
            // Under Landlock's rules for files, nothing can be mounted.
            ..Self::new(if policy.allow_nested {
                IsolationLevel::NoLandlock
            } else {
                policy.provider.isolation
            })
        }
    }

    fn landlock_abi(&self) -> Result<Option<u32>, SetupError> {
        match (self.level, sys::landlock_abi()) {
            (IsolationLevel::NoLandlock, _) => Ok(None),
            (_, Ok(abi @ 1..)) => Ok(Some(abi)),
            (_, other) => Err(SetupError::NoLandlock(other.err().unwrap_or(rustix::io::Errno::NOSYS).into())),
        }
    }

    fn review(&self, mut steps: Vec<Step>, diagnostics: &Diagnostics) -> Vec<Step> {
        (self.sabotage)(&mut steps);
        diagnostics.details("step", steps.iter());
        steps
    }

    /// Clones the child, and hands it the steps that need no more of a plan than [`Plan::empty`] has.
    fn clone_child(&self, plan: &Plan, is_alone: bool, diagnostics: &Diagnostics) -> Result<HeadStart> {
        if !is_alone {
            // A later sandbox may have limits, and the cgroup can be claimed only while we are alone in it.
            cgroup::delegation();
        }
        let own_cores = rustix::thread::sched_getaffinity(None)
            .map_err(|errno| Error::io("read the CPU affinity", errno))?;
        let cores = limits::cores(&plan.limits, own_cores)?;
        let cgroup = cgroup::Cgroup::create(&plan.limits).map_err(SetupError::Cgroup)?;
        let child = Underway::start(self.review(steps::namespaces(), diagnostics), steps::CLONED)?;
        child.run_beside_us(own_cores);
        // A root that is an overlay takes the whole plan.
        let begun = (plan.rootfs == Rootfs::Host && !plan.keeps_hosts_root())
            .then(|| self.hand_common_steps(plan, &child, cgroup.as_ref(), diagnostics));
        Ok(HeadStart { child, cgroup, begun, cores, diagnostics: diagnostics.clone() })
    }

    fn hand_common_steps(
        &self,
        plan: &Plan,
        child: &Underway,
        cgroup: Option<&cgroup::Cgroup>,
        diagnostics: &Diagnostics,
    ) -> Begun {
        let identity = Identity::for_plan(plan);
        let hand_steps = || {
            identity.write_maps(child.pid).map_err(SetupError::IdMaps)?;
            cgroup.iter().try_for_each(|cgroup| cgroup.admit(child.pid)).map_err(SetupError::Cgroup)?;
            let system = if plan.layers.is_some() { System::for_image() } else { System::inspect(&identity) };
            let (builder, second) = steps::Builder::begin(plan, identity, &system);
            child.go_on(self.review(second, diagnostics), &identity).map(|()| builder)
        };
        (identity, hand_steps())
    }

    fn start(
        &self,
        plan: &Plan,
        Launch { lent, head_start, files, diagnostics, .. }: Launch,
        landlock_abi: Option<u32>,
    ) -> Result<Started> {
        let head_start =
            head_start.map_or_else(|| self.clone_child(plan, lent.is_some(), &diagnostics), Ok)?;
        let HeadStart { cgroup, child, begun, cores, .. } = head_start;
        let (identity, builder) =
            begun.unwrap_or_else(|| self.hand_common_steps(plan, &child, cgroup.as_ref(), &diagnostics));
        let (lent, pid) = (lent.unwrap_or_default(), Some(child.pid));
        let (pidfd, sent, (link, renewals, broker)) = child.finish(|child| {
            let mut builder = builder?;
            builder.add_files(files);
            if identity.leaves_root {
                ownership::hand_over(plan, &lent, &identity)?;
            }
            if plan.allow_root {
                ownership::open_to_accounts(plan);
            }
            let renewals = Replaceable::among(&plan.mounts);
            let exists = |path: &std::path::Path| path.symlink_metadata().is_ok();
            let rest = builder.finish(plan, landlock_abi, cores, &Quirks::inspect(plan, &identity), &exists);
            child.go_on(self.review(rest, &diagnostics), &identity)?;

            let (ours, theirs) = UnixStream::pair().map_err(SetupError::Descriptors)?;
            let null =
                File::options().read(true).write(true).open("/dev/null").map_err(SetupError::Descriptors)?;
            let standard = lent.iter().map(|lent| lent.as_ref().map_or(null.as_fd(), OwnedFd::as_fd));
            let pair = plan.brokered.as_ref().map(|_| UnixStream::pair()).transpose();
            let (broker, to_broker) = pair.map_err(SetupError::Descriptors)?.unzip();
            let to_broker = to_broker.as_ref().map_or(null.as_fd(), UnixStream::as_fd);
            standard.chain([theirs.as_fd(), to_broker]).try_for_each(|fd| child.supply(fd))?;
            child.supply(crate::host::guest_file::open().map_err(SetupError::GuestImage)?)?;
            Ok((ours, renewals, broker.zip(plan.brokered.clone())))
        })?;
        if crate::workers::is_enabled() {
            // A server would hold the guest twice for all of its life.
            static RELEASED: std::sync::Once = std::sync::Once::new();
            RELEASED.call_once(sys::release_embedded_guest);
        }
        let (broker_socket, directories) = broker.unzip();
        let mut sockets = sent.sockets.into_iter();
        let (queries, mut proxies) = (sockets.next(), Vec::from_iter(sockets.map(TcpListener::from)));
        let is_redirected =
            |it: &mut TcpListener| it.local_addr().is_ok_and(|it| it.port() == redirect::CONNECTIONS.port());
        let connections = proxies.pop_if(is_redirected).map(OwnedFd::from);
        let interception = Interception {
            queries,
            connections,
            proxies,
            is_proxy: plan.network_mode == Some(NetworkMode::Proxy),
            ..Interception::default()
        };
        Ok((
            Running {
                pid,
                pidfd,
                identity,
                has_root: plan.allow_root,
                renewals,
                broker_socket,
                cgroup: cgroup.map(|it| (it, 0.into())),
            },
            link,
            interception,
            directories.map(|directories| BrokerSetup { address: None, directories }),
            sent.skipped,
        ))
    }
}

impl Backend for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "native",
            isolation: Isolation::Process,
            level: match self.level {
                IsolationLevel::NoLandlock => "no-landlock",
                _ => "namespaces",
            },
            mechanisms: match self.level {
                IsolationLevel::NoLandlock => "namespaces and seccomp",
                _ => "namespaces, Landlock and seccomp",
            },
            lends_descriptors: true,
            rootfs: self.rootfs,
            workspace: Workspace::Mounted,
            has_volumes: true,
            builds_images: cfg!(feature = "images"),
            has_runtimes: false,
            has_gpus: false,
            has_gpu_models: false,
        }
    }

    #[cfg(feature = "images")]
    fn stored_image(&self, recipe: &Recipe, progress: Progress) -> Option<BoxFuture<'static, Result<Image>>> {
        stored::obtain(recipe, &self.untrusted, progress)
    }

    fn may_have_broker(&self) -> bool {
        listener::has_room_for_broker()
    }

    fn begin(&self, policy: &Policy, target: Target, diagnostics: &Diagnostics) -> Option<Begin> {
        let (this, diagnostics) = (self.clone(), diagnostics.clone());
        // A launch that is going to be refused starts nothing.
        self.landlock_abi().ok()?;
        let outline = Plan::empty(policy, target, "/".as_ref());
        Some(Box::new(move |is_alone| this.clone_child(&outline, is_alone, &diagnostics)))
    }

    fn launch<'a>(&'a self, plan: &'a Arc<Plan>, mut launch: Launch) -> BoxFuture<'a, Result<Launched>> {
        let (this, plan) = (self.clone(), plan.clone());
        Box::pin(async move {
            let abi = this.landlock_abi()?;
            let (allows_nested, hides) = (plan.allow_nested, plan.hides_files());
            let watches_memory = plan.limits.memory.is_some() && !limits::in_cgroup().0;
            let (claims, account) =
                (privileges::claims(&plan, abi.is_some()), plan.allow_root.then_some(Account::SetUid));
            // Root may make set-id programs, but for where the host could run them.
            let guards_set_id = !plan.allow_root || plan.writable_grants().next().is_some();
            let variables = plan.layers.as_ref().map(|it| it.variables.clone()).unwrap_or_default();
            // A grant of the host's /dev/shm would cover them.
            let is_covered =
                |path: &std::path::Path| plan.mounts.iter().any(|it| path.starts_with(&it.target));
            let has_files =
                plan.rootfs == Rootfs::Host && !launch.files.iter().any(|(path, _)| is_covered(path));
            launch.files.retain(|_| has_files);
            overlays::sweep_later(&plan.overlays);
            let (running, stream, interception, broker, skipped) = match launch.lent {
                Some(_) => this.start(&plan, launch, abi)?,
                None => crate::sync::on_thread(move || this.start(&plan, launch, abi)).await?,
            };
            let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream));
            let (reader, writer) = stream.map_err(SetupError::Descriptors)?.into_split();
            // Until the runtime knows this, it puts the first write off, and the guest would wait for its set-up.
            writer.writable().await.map_err(SetupError::Descriptors)?;
            Ok(Launched {
                reader: Box::new(reader),
                writer: Box::new(writer),
                variables,
                guest_config: GuestConfig {
                    claims,
                    watches_memory,
                    account,
                    has_files,
                    notify: notify::compile(guards_set_id, allows_nested, hides, broker),
                    ..GuestConfig::default()
                },
                instance: Box::new(running),
                interception,
                notices: abi
                    .and_then(report::rename_gap)
                    .into_iter()
                    .chain(skipped.map(overlays::warning))
                    .collect(),
            })
        })
    }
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
        let sabotage: fn(&mut Vec<Step>) = match layer {
            Layer::Landlock => |steps| steps.retain(|step| !matches!(step, Step::Landlock { .. })),
            Layer::Seccomp => |steps| steps.retain(|step| !matches!(step, Step::Seccomp(_))),
            Layer::RootFileSystem => {
                |steps| steps.retain(|step| !matches!(step, Step::PivotRoot | Step::Landlock { .. }))
            }
            Layer::NetworkNamespace => |steps| {
                steps.retain(|step| !matches!(step, Step::ConfigureLoopback(_) | Step::Offer(..)));
                if let Some(Step::Unshare(namespaces)) = steps.first_mut() {
                    *namespaces -= rustix::thread::UnshareFlags::NEWNET;
                }
            },
            Layer::Nftables => |steps| {
                for step in steps {
                    if let Step::Redirect { rules, .. } = step {
                        // The kernel refuses a message for a subsystem that it does not have.
                        *rules = netlink::Messages::default();
                        rules.push(0xff00, 0, &[&[0; 4]]);
                    }
                }
            },
        };
        Self { sabotage, ..Self::new(IsolationLevel::Namespaces) }
    }
}
