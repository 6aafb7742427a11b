//! Applies the host's [`Setup`]: the confinement that is the guest's to add, its proof, and the defaults.

use std::os::unix::net::UnixStream;

use super::super::command::Defaults;
use super::super::limits::Limits;
use super::super::reserve::Watch;
use super::super::wire::{self, Setup};
use super::super::{NAME, files, is_supervised, notify, proof, root, sockets, sys};
use super::Server;

impl Server {
    /// Returns why the guest refuses to serve, if it does.
    pub(super) fn set_up(&mut self, setup: Setup) -> Result<(), String> {
        // Before the host's sockets are closed. From another kernel, such as gVisor's, it cannot be reached.
        let handover = setup.handover.as_ref().and_then(|path| UnixStream::connect(path).ok());
        if setup.forgoes_privileges {
            sys::forgo_privileges();
        }
        if !setup.filter.0.is_empty() {
            sys::load_filter(&setup.filter.0)
                .map_err(|error| format!("cannot load the seccomp filter: {error}"))?;
        }
        if let Some(open) = &setup.host_sockets {
            // SECURITY.md says on which kernels this works.
            let _ = sys::close_foreign_sockets(open);
        }
        proof::check(&setup.claims)?;
        if let Some(account) = &setup.account {
            self.has_root = true;
            // A change of uid may make the process dumpable again.
            root::set_up_account(account)
                .and_then(|()| sys::hide(NAME))
                .map_err(|error| format!("cannot set up sudo: {error}"))?;
        }
        let null = sys::null().map_err(|error| format!("cannot open /dev/null: {error}"))?;
        // Last, since its thread must inherit all the other confinement.
        let (socket, hidden, has_root) = (self.broker_socket.take(), self.hidden.clone(), self.has_root);
        let has_thread =
            setup.notify.map_or(Ok(false), |notify| notify::start(notify, socket, hidden, has_root))?;
        root::drop_admin_capability().map_err(|error| format!("cannot drop a capability: {error}"))?;
        if is_supervised() {
            setup
                .env
                .iter()
                .filter(|(name, _)| name == "TMPDIR")
                .for_each(|(_, path)| files::set_temporary_directory(path));
        }
        std::env::set_current_dir(&setup.workdir)
            .map_err(|error| format!("cannot enter {}: {error}", setup.workdir.display()))?;

        for port in setup.ports {
            let listener =
                sockets::listen(port).map_err(|error| format!("cannot listen on port {port}: {error}"))?;
            if handover.as_ref().is_none_or(|host| sys::send_descriptor(host, listener.descriptor()).is_err())
            {
                self.listeners.insert(port, listener);
            }
        }
        if let Some(path) = setup.agent_socket {
            let listener = sockets::listen_at(&path);
            self.agent_listener =
                Some(listener.map_err(|error| format!("cannot listen at {}: {error}", path.display()))?);
        }
        let process_limit = u64::from(setup.max_processes) + u64::from(wire::own_processes(has_thread));
        self.limits = Limits::new(setup.max_processes, process_limit, setup.memory);
        self.reserve = Watch::new(setup.resources);
        self.defaults = Some(Defaults {
            env: setup.env.into_iter().collect(),
            process_limit: process_limit + u64::from(setup.process_slack),
            memory_is_limited: setup.memory_is_limited,
            descriptor_limit: setup.descriptor_limit,
            null,
        });
        sys::set_descriptor_limit(u64::MAX);
        Ok(())
    }
}
