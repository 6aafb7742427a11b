//! A running native sandbox.
//!
//! `tideyard run` has the guest kill every process, and then exits without waiting for the kernel to take the
//! namespaces apart, unless it is in a container whose PID 1 is no known init.

use std::net::SocketAddrV4;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};

use super::cgroup::Cgroup;
use super::cover::Slots;
use super::identity::Identity;
use super::step::{Ownership, Step, Transport};
use super::{launch, netlink, redirect, steps};
use crate::backend::replaced::Replaceable;
use crate::backend::{BoxFuture, Enforcement, Instance};
use crate::error::Result;
use crate::host::git::{Endpoint, Opener, open_directory};
use crate::host::hidden::Coverer;

pub(super) struct Running {
    pub pid: Option<Pid>,
    pub pidfd: Arc<OwnedFd>,
    pub identity: Identity,
    /// The guest must end by itself, since it first gives the user what root has left.
    pub has_root: bool,
    pub renewals: Replaceable,
    pub broker_socket: Option<UnixStream>,
    /// With the kills for memory that were reported.
    pub cgroup: Option<(Cgroup, AtomicU64)>,
}

impl Running {
    fn rebind(&self, step: Step) -> Result<()> {
        let (rebinder, ..) = launch::run(&[Step::AwaitHost], 0, |child| {
            child.go_on(vec![step], &self.identity)?;
            Ok(child.supply(self.pidfd.as_fd())?)
        })?;
        launch::kill_and_collect(rebinder.as_fd());
        Ok(())
    }
}

/// A machine's PID 1 collects them. A container's is often a program that never does, and each guest that
/// was left would stay as a zombie.
fn orphans_are_collected() -> bool {
    const MACHINES_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
    const INITS: [&str; 7] =
        ["catatonit", "docker-init", "dumb-init", "init", "podman-init", "systemd", "tini"];
    rustix::fs::stat("/proc/self/ns/pid").is_ok_and(|it| it.st_ino == MACHINES_PID_NAMESPACE)
        || std::fs::read_to_string("/proc/1/comm").is_ok_and(|name| INITS.contains(&name.trim()))
}

impl Instance for Running {
    fn enforcement(&self) -> Enforcement {
        super::limits::enforcement()
    }

    fn renew(&self) -> Result<Vec<String>> {
        self.renewals.each_replaced(|mount| {
            match steps::renewable(&mount.target, &mount.source, self.identity.leaves_root, &|_| true) {
                Some((origin, flags)) => self.rebind(Step::Rebind {
                    origin,
                    target: steps::c_path(&mount.target),
                    flags,
                    make: None,
                }),
                None => Ok(()),
            }
        })?;
        Ok(Vec::new())
    }

    fn renews_guards(&self) -> bool {
        true
    }

    fn coverer(&self) -> Option<Coverer> {
        let (pidfd, identity, mut slots) = (self.pidfd.clone(), self.identity, Slots::default());
        Some(Box::new(move |covers| {
            let step = Step::Cover(identity.inside, covers.into_iter().map(|it| slots.step(it)).collect());
            let (child, ..) = launch::run(&[step], 0, |child| Ok(child.supply(pidfd.as_fd())?))?;
            launch::kill_and_collect(child.as_fd());
            Ok(())
        }))
    }

    fn take_broker_socket(&mut self) -> Option<(Endpoint, Opener)> {
        let identity = self.identity;
        let open = move |directory: &Path| match identity.leaves_root {
            true => {
                launch::clone_tree(&steps::c_path(directory), Ownership::Owner, steps::WRITABLE, &identity)
                    .map_err(|error| std::io::Error::other(crate::error::Error::from(error)))
            }
            false => open_directory(directory),
        };
        Some((Endpoint::Connected(self.broker_socket.take()?), Box::new(open)))
    }

    fn share<'a>(&'a self, directory: &'a Path, target: &'a Path) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { self.rebind(steps::share(directory, target, &self.identity)) })
    }

    fn redirect(&self, ports: &[SocketAddrV4], needs_listener: bool) -> Result<Option<OwnedFd>> {
        let mut steps = vec![Step::EnterNetwork];
        // The listener first: a program inside may have taken its port, and then nothing is left half done.
        steps.extend(needs_listener.then_some(Step::Offer(Transport::Tcp, redirect::CONNECTIONS)));
        steps.push(Step::AddRedirects(redirect::rules(ports)));
        steps.extend(needs_listener.then(|| Step::ConfigureLoopback(netlink::default_route())));
        let (helper, mut sent, ()) = launch::run(&steps, 0, |child| Ok(child.supply(self.pidfd.as_fd())?))?;
        launch::kill_and_collect(helper.as_fd());
        Ok(sent.sockets.pop())
    }

    fn host_process(&self) -> Option<Pid> {
        self.pid
    }

    fn take_memory_kill(&self) -> bool {
        self.cgroup.as_ref().is_some_and(|(cgroup, reported)| {
            let kills = cgroup.memory_kills();
            reported.fetch_max(kills, Ordering::Relaxed) < kills
        })
    }

    fn can_be_left(&self) -> bool {
        self.cgroup.is_none() && !self.has_root && orphans_are_collected()
    }

    fn hasten_exit(&self, slow_to_close: Option<OwnedFd>) {
        // If this fails, only time is lost.
        let _ = super::heir::start(slow_to_close);
    }

    fn terminate(&self) -> BoxFuture<'_, ()> {
        let (pidfd, has_root) = (self.pidfd.clone(), self.has_root);
        Box::pin(async move { _ = tokio::task::spawn_blocking(move || end(&pidfd, has_root)).await })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        end(&self.pidfd, self.has_root);
    }
}

fn end(pidfd: &OwnedFd, has_root: bool) {
    const RESTORE_TIMEOUT: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };
    if has_root && rustix::process::pidfd_send_signal(pidfd, Signal::TERM).is_ok() {
        let ended = || rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&RESTORE_TIMEOUT));
        let _ = rustix::io::retry_on_intr(ended);
    }
    launch::kill_and_collect(pidfd.as_fd());
}
