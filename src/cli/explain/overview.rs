//! The whole plan, with the origin of each part.

use std::ffi::{OsStr, OsString};

use super::Subject;
use super::report::{Report, Row, shown, word};
use crate::plan::{Rootfs, Seen};
use crate::policy::Limits;
use crate::policy::image::Base;
use crate::policy::units::show_size;

/// The row of the setting that has this field and, with hyphens, this flag.
macro_rules! setting {
    ($subject:ident, $field:ident, $value:expr) => {{
        let name = stringify!($field).replace('_', "-");
        let origin = $subject.origin(&format!("--{name}"), |it| it.$field.iter().next().is_some());
        Row::new(name, $value, origin)
    }};
}

impl Subject {
    pub(super) fn overview(&self) -> Report {
        let file = |seen: &Seen| Row {
            notes: Vec::from_iter(self.history_note(seen)),
            ..Row::new(self.plan.inside(&seen.real), word(seen.sight), self.cause(seen))
        };
        let variables = self.plan.environment(Default::default());
        Report {
            settings: self.settings(),
            files: self.plan.sights().iter().map(file).collect(),
            network: self.network(),
            limits: self.limits(),
            variables: variables.iter().map(|(name, value)| self.variable(name, value)).collect(),
        }
    }

    fn settings(&self) -> Vec<Row> {
        let (plan, policy) = (&self.plan, &self.config.policy);
        let mut rows = vec![setting!(self, backend, plan.provider.backend)];
        rows.push(match (plan.rootfs, &plan.image.base) {
            (Rootfs::Host, Base::Default) => setting!(self, isolation, plan.provider.isolation),
            (_, Base::Default) => Row::new("image", "the back end's", "default"),
            (_, Base::Named(name)) => setting!(self, image, name),
            (_, Base::Python(version)) => setting!(self, python_version, version),
            (_, Base::Containerfile(path)) => setting!(self, containerfile, shown(path)),
        });
        rows.extend(plan.provider.runtime.iter().map(|name| setting!(self, runtime, name)));
        rows.extend(plan.allow_root.then(|| setting!(self, allow_root, true)));
        rows.extend([setting!(self, git, policy.git), setting!(self, fresh_home, policy.home.is_fresh)]);
        rows.extend(policy.ssh_agent.then(|| setting!(self, ssh_agent, true)));
        rows.extend(policy.home.chosen.iter().map(|name| setting!(self, home, name)));
        rows.extend(plan.allow_nested.then(|| setting!(self, allow_nested, true)));
        rows.extend(self.config.first_checkpoint.iter().map(|_| setting!(self, checkpoint, true)));
        rows.extend(plan.network_mode.map(|mode| setting!(self, network_mode, mode)));
        rows.extend(policy.audit_log.iter().map(|path| setting!(self, audit_log, shown(path))));
        for glob in policy.hide.texts() {
            rows.push(Row::new("hide", &glob, self.origin("--hide", |it| it.hide.contains(&glob))));
        }
        for host in &plan.image.registries {
            let origin = self.origin("--allow-registry", |it| it.allow_registry.contains(host));
            rows.push(Row::new("allow-registry", host, origin));
        }
        for name in &plan.image.apt_packages {
            rows.push(Row::new(
                "apt-package",
                name,
                self.origin("--apt-package", |it| it.apt_package.contains(name)),
            ));
        }
        for spec in &policy.packages {
            // A URL may hold a token.
            let name = spec.split_once("://").map_or(spec.clone(), |(start, _)| format!("{start}://..."));
            rows.push(Row::new("package", name, self.origin("--package", |it| it.package.contains(spec))));
        }
        for name in &policy.preload {
            rows.push(Row::new("preload", name, self.origin("--preload", |it| it.preload.contains(name))));
        }
        rows
    }

    fn network(&self) -> Vec<Row> {
        let network = &self.plan.network;
        let mut rows = Vec::from_iter(
            network.open.then(|| Row::new("any public address", "allowed", self.open_network())),
        );
        for rule in &network.rules {
            let requests = network.requests.iter().filter(|it| it.binds_all_of(rule));
            let secrets = network.secrets.iter().filter(|it| it.hosts.contains(rule));
            let row = Row::new(rule.to_string(), "allowed", self.rule_origin(rule, "--allow-host"));
            rows.push(Row { notes: self.opened_notes(requests, secrets), ..row });
        }
        let rest = if network.open || !network.rules.is_empty() { "any other host" } else { "any host" };
        rows.push(match network.ask {
            Some(time) => Row::new(rest, format!("asked about for {} s", time.as_secs_f64()), self.asking()),
            None => Row::new(rest, "denied", self.closed_network().unwrap_or("default".into())),
        });
        for port in &self.config.policy.publish {
            let origin = self.origin("--publish", |it| it.publish.contains(port));
            let value = match port.host_port {
                0 => "published on a free port".into(),
                number => format!("published on {number}"),
            };
            rows.push(Row::new(format!("port {}", port.port), value, origin));
        }
        rows
    }

    fn limits(&self) -> Vec<Row> {
        let Limits { memory, disk, cpus, processes, lifetime } = self.plan.limits;
        let or_none = |limit: Option<String>| limit.unwrap_or("none".into());
        vec![
            setting!(self, memory, or_none(memory.map(show_size))),
            setting!(self, disk, disk.map_or("all but the host's reserve".into(), show_size)),
            setting!(self, cpus, or_none(cpus.map(|it| it.to_string()))),
            setting!(self, max_processes, processes),
            setting!(self, lifetime, or_none(lifetime.map(|it| format!("{} s", it.as_secs_f64())))),
        ]
    }

    /// The value, which may be a secret, is only compared.
    fn variable(&self, name: &OsStr, value: &OsStr) -> Row {
        let names_it = |entry: &OsString| {
            entry.as_encoded_bytes().split(|byte| *byte == b'=').next() == Some(name.as_encoded_bytes())
        };
        if let Some(row) = self.placeholder(name) {
            return row;
        }
        let given = self.config.origin(&self.flags, "--env", |it| it.env.iter().any(names_it));
        let found = match name.to_str() {
            Some("HOME" | "USER" | "LOGNAME" | "SHELL" | "TMPDIR") => "default",
            Some("SSH_AUTH_SOCK") => "--ssh-agent",
            _ if std::env::var_os(name).is_some_and(|ours| ours == value) => "your environment",
            Some("PATH" | "LANG") => "default",
            Some(name) if self.config.policy.agent.as_ref().is_some_and(|it| it.sets(name)) => {
                "the agent's profile"
            }
            _ => "a toolchain or CA bundle",
        };
        Row::new(name, "set", given.unwrap_or(found.into()))
    }
}
