//! The answer for one path or host. A flag is suggested only after a plan with that flag has borne it out.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::report::{Change, Row, shown, word};
use super::{Subject, plan};
use crate::error::{Error, Result, describe, quoted};
use crate::host::hidden::{Cause, Finder, is_tracked};
use crate::plan::{Plan, Reason, Seen, Sight, Workspace};
use crate::policy::network::{Host, Network, Reach, Rule};
use crate::policy::{Settings, paths};

impl Subject {
    pub(super) fn path(&self, given: &Path) -> Result<Row> {
        let unusable = |error| {
            Error::invalid(format!("--path {}: {}", shown(given), describe(&error)))
                .advise("name a path that exists, or that could be made")
        };
        let path = std::path::absolute(paths::expand_home(given)).map_err(unusable)?;
        let seen = self.plan.sight(&path).map_err(unusable)?;
        let mut row = Row::new(&path, word(seen.sight), self.cause(&seen));
        let (inside, exists) = (self.plan.inside(&seen.real), seen.real.exists());
        let notes = [
            (seen.real != path).then(|| format!("it leads to {}", shown(&seen.real))),
            (inside != seen.real && seen.sight != Sight::Hidden)
                .then(|| format!("it is at {} inside", shown(inside))),
            (seen.real.try_exists().is_ok() && !exists).then(|| "it does not exist on the host".into()),
            meaning(seen.sight).map(String::from),
            self.history_note(&seen),
            self.plan.alias(&seen.real).map(|it| format!("a command can read it at {}", shown(it))),
        ];
        row.notes.extend(notes.into_iter().flatten());

        // Only what exists can be granted, and the whole home is too much to suggest for one missing file.
        let home = paths::home().and_then(|it| paths::real(&it).ok()).unwrap_or_default();
        let around =
            seen.real.ancestors().find(|it| it.exists()).filter(|it| exists || !home.starts_with(it));
        let roots = around.into_iter().chain(Some(&*path).filter(|it| exists && *it != seen.real));
        let grants =
            roots.flat_map(|root| ["readable-root", "writable-root"].map(|it| (it, root.as_os_str())));
        let modes = [("sandbox-mode", "workspace-write"), ("git", "protect"), ("git", "write")];
        for (flag, value) in modes.map(|(flag, value)| (flag, OsStr::new(value))).into_iter().chain(grants) {
            let sight = self.with(flag, value).and_then(|plan| plan.sight(&path).ok()).map(|it| it.sight);
            let is_new = |it: &Sight| {
                *it > seen.sight.max(Sight::Private) && row.changes.iter().all(|old| old.value != word(*it))
            };
            let change = sight.filter(is_new).map(|it| self.change(flag, value, word(it).into()));
            row.changes.extend(change);
        }
        Ok(row)
    }

    pub(super) fn history_note(&self, seen: &Seen) -> Option<String> {
        let has_history = seen.reason == Reason::Hide && self.plan.workspace != Workspace::Copied;
        (has_history && is_tracked(&seen.at))
            .then(|| "git tracks it, so a command can read what is committed or staged of it".into())
    }

    pub(super) fn cause(&self, seen: &Seen) -> String {
        let is_it = |path: &PathBuf| paths::real(&paths::expand_home(path)).is_ok_and(|it| it == seen.at);
        let mode = |flag, value: &dyn std::fmt::Display, gives: fn(&Settings) -> bool| {
            self.config.origin(&self.flags, &format!("{flag} {value}"), gives).map(|it| format!(", {it}"))
        };
        let policy = &self.config.policy;
        match seen.reason {
            Reason::Grant if self.plan.project.as_ref() == Some(&seen.at) => format!(
                "the workspace ({}{})",
                self.origin("--workspace", |it| it.workspace.is_some()),
                mode("--sandbox-mode", &policy.mode, |it| it.sandbox_mode.is_some()).unwrap_or_default()
            ),
            Reason::Grant if seen.sight == Sight::ReadOnly => {
                self.origin("--readable-root", |it| it.readable_root.iter().any(is_it))
            }
            Reason::Grant => self.origin("--writable-root", |it| it.writable_root.iter().any(is_it)),
            Reason::Git => {
                format!("git{}", mode("--git", &policy.git, |it| it.git.is_some()).unwrap_or_default())
            }
            Reason::Toolchain(Some(kind)) => format!("toolchain ({kind})"),
            Reason::Toolchain(None) => "a toolchain or CA bundle".into(),
            Reason::Home if seen.at == self.plan.home => "the sandbox's own home".into(),
            Reason::Home => "the sandbox's own directory".into(),
            Reason::System if seen.sight == Sight::Private => "the sandbox's own".into(),
            Reason::System => "the system".into(),
            Reason::ClientSettings => "editors and agents start programs from it".into(),
            Reason::Agent => "the agent's profile".into(),
            Reason::OwnFiles => "Tideyard's own files".into(),
            Reason::Hide => match Finder::new(self.plan.hidden.clone()).cause(&seen.at, seen.at.is_dir()) {
                Some((_, Cause::Glob { text, .. })) => {
                    self.origin(&format!("--hide {}", quoted(text.as_ref())), |it| it.hide.contains(&text))
                }
                Some((_, Cause::SameAs(other))) => format!("--hide, as another name of {}", shown(other)),
                Some((_, Cause::OnceIgnored)) => "--hide, since git ignored it in an earlier run".into(),
                _ => "--hide, which cannot search it".into(),
            },
            Reason::FileMode => "its permissions on the host".into(),
            Reason::NotGranted => "not granted".into(),
        }
    }

    pub(super) fn host(&self, host: &Host, port: Option<u16>) -> Row {
        let name = port.map_or(host.to_string(), |port| format!("{host}:{port}"));
        let allows = |network: Network| network.decide(host, port).is_some();
        let network = &self.plan.network;
        let Some(reach) = network.decide(host, port) else {
            // Where request rules bind the host, a connection that `--allow-host` lets through gets only refusals.
            let is_ruled = network.request_rules(host, port).next().is_some();
            let change = Rule::allowing(host, port).and_then(|rule| {
                let (flag, rule) = match is_ruled {
                    true => ("allow-request", format!("GET {rule}/**")),
                    false => ("allow-host", rule.to_string()),
                };
                let network = self.with(flag, rule.as_ref())?.network;
                Some(self.change(flag, rule.as_ref(), allowed(&network, host, port)?))
            });
            if network.asks_about(host) && !is_ruled {
                return Row {
                    changes: Vec::from_iter(change),
                    ..Row::new(name, "asked about", self.asking())
                };
            }
            let origin = self.closed_network().unwrap_or_else(|| "no rule allows it".into());
            return Row { changes: Vec::from_iter(change), ..Row::new(name, "denied", origin) };
        };
        let rules = network
            .rules
            .iter()
            .filter(|it| allows(Network { rules: vec![(*it).clone()], ..Network::default() }));
        let rules = rules.map(|rule| self.rule_origin(rule, &format!("--allow-host {rule}")));
        let open = allows(Network { rules: Vec::new(), ..network.clone() }).then(|| self.open_network());
        let origin = Vec::from_iter(open.into_iter().chain(rules)).join(", ");
        let note = match reach {
            Reach::Public => Some("only at a public address that is not this machine's"),
            Reach::PublicOrPrivate => Some("at a public or a private address, and not at the loopback"),
            _ if *host == Host::Loopback => Some("inside, at localhost or 127.0.0.1, and not at ::1"),
            Reach::Local | Reach::AsGiven => None,
        };
        let row = Row::new(name, allowed(network, host, port).unwrap_or_default(), origin);
        let secrets = network.secrets.iter().filter(|it| it.is_for(host, port));
        let opened = self.opened_notes(network.request_rules(host, port), secrets);
        Row { notes: note.map(String::from).into_iter().chain(opened).collect(), ..row }
    }

    pub(super) fn asking(&self) -> String {
        self.origin("--ask", |it| it.ask.is_some())
    }

    pub(super) fn open_network(&self) -> String {
        self.origin("--network", |it| it.network.is_some())
    }

    /// The setting that has turned the network off, if one has.
    pub(super) fn closed_network(&self) -> Option<String> {
        let by = |flag, gives: fn(&Settings) -> bool| self.config.origin(&self.flags, flag, gives);
        let origin = by("--no-network", |it| it.no_network == Some(true));
        origin
            .or(by("--network=false", |it| it.network == Some(false)))
            .filter(|_| !self.plan.network.is_on())
    }

    /// The plan with one more flag, unless `run` would refuse that.
    fn with(&self, flag: &str, value: &OsStr) -> Option<Plan> {
        plan(&self.config.with_flag(flag, value).ok()?).ok()
    }

    fn change(&self, flag: &str, argument: &OsStr, value: String) -> Change {
        let replaces = match flag {
            "sandbox-mode" => self.flags.sandbox_mode.map(|_| "--sandbox-mode"),
            "git" => self.flags.git.map(|_| "--git"),
            "allow-host" => (self.flags.no_network == Some(true)).then_some("--no-network"),
            _ => None,
        };
        Change { flag: format!("--{flag} {}", quoted(argument)), replaces, value }
    }
}

fn allowed(network: &Network, host: &Host, port: Option<u16>) -> Option<String> {
    let asked = port.map_or(1..=u16::MAX, |port| port..=port);
    let ports = Vec::from_iter(asked.filter(|port| network.decide(host, Some(*port)).is_some()));
    match ports.len() {
        0 => None,
        count if count == usize::from(u16::MAX) => Some("allowed on any port".into()),
        _ => Some(format!("allowed on {}", Vec::from_iter(ports.iter().map(u16::to_string)).join(", "))),
    }
}

fn meaning(sight: Sight) -> Option<&'static str> {
    match sight {
        Sight::Private => Some("the host's is hidden, and no write there reaches it"),
        Sight::CopyOnWrite => Some("writes go to the sandbox's own copy"),
        Sight::ThroughGit => Some("only git's own harmless writes go through"),
        Sight::Watched => {
            Some("a write succeeds, and what would make the host run a program is then taken out")
        }
        Sight::Copied => Some("unless git ignores it, the sandbox has a copy, and its changes come back"),
        Sight::Hidden | Sight::ReadOnly | Sight::Writable => None,
    }
}
