//! Warnings that wait until a caller asks for them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::journal::{Journal, Kind};
use crate::error::printable;
use crate::sync::lock;

/// A sandbox decides how many there are, and a reply has room for only a few. The limit is for each kind,
/// or a flood of denied hosts could hide a planted hook.
const MAX_PENDING: usize = 20;

/// Something that the user should know of, and that failed no call. Show it as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    kind: WarningKind,
    message: String,
}

/// What a [`Warning`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum WarningKind {
    /// The sandbox has left something that the host would run or obey, such as a git hook.
    Planted,
    /// A write in a git directory was refused, or a commit or a setting is not what the user would expect.
    Git,
    /// A protection that sandboxes usually have is missing here.
    Isolation,
    /// A connection was denied, or has failed.
    Network,
    /// A limit on memory, disk or processes was reached, or the host's reserve.
    Limit,
    /// Files were left out of a copy, or are not where the caller may expect them.
    Files,
    /// The workspace is a copy, and changes to it could not be brought to the host.
    LostChanges,
    /// The audit log could not be written, so what it should have recorded was refused.
    Audit,
}

impl Warning {
    /// What it is about. Unlike the wording, a program may rely on this.
    pub fn kind(&self) -> WarningKind {
        self.kind
    }

    pub(crate) fn texts(warnings: Vec<Self>) -> Vec<String> {
        warnings.into_iter().map(|warning| warning.message).collect()
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Notices(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// The warnings, and how many more of each kind there was no room for.
    pending: Mutex<(Vec<Warning>, BTreeMap<WarningKind, usize>)>,
    added: Notify,
    journal: Journal,
}

impl Notices {
    /// It has the warnings too, whoever has taken them.
    pub fn journal(&self) -> &Journal {
        &self.0.journal
    }

    pub fn add(&self, kind: WarningKind, message: &str) {
        self.0.journal.add(Kind::Warning, message.into());
        self.add_unjournaled(kind, message);
    }

    /// For what the journal has in another form.
    pub fn add_unjournaled(&self, kind: WarningKind, message: &str) {
        let warning = Warning { kind, message: printable(message) };
        let (pending, overflow) = &mut *lock(&self.0.pending);
        match pending.contains(&warning) {
            true => {}
            false if pending.iter().filter(|it| it.kind == kind).count() < MAX_PENDING => {
                pending.push(warning)
            }
            false => *overflow.entry(kind).or_default() += 1,
        }
        self.0.added.notify_one();
    }

    pub fn take(&self) -> Vec<Warning> {
        let (mut warnings, overflow) = std::mem::take(&mut *lock(&self.0.pending));
        warnings.extend(overflow.into_iter().map(|(kind, count)| {
            let about = match kind {
                WarningKind::Planted => " of what the host would run",
                WarningKind::Git => " of git",
                WarningKind::Isolation => " of missing protections",
                WarningKind::Network => "; --audit-log records every denial",
                WarningKind::Limit => " of limits",
                WarningKind::Files | WarningKind::LostChanges => " of files",
                WarningKind::Audit => " of the audit log",
            };
            Warning { kind, message: format!("{count} more warnings{about}") }
        }));
        warnings
    }

    pub fn take_texts(&self) -> Vec<String> {
        Warning::texts(self.take())
    }

    /// Waits until there may be something to take.
    pub async fn added(&self) {
        self.0.added.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_hides_no_other() {
        let notices = Notices::default();
        (0..MAX_PENDING + 5).for_each(|host| notices.add(WarningKind::Network, &format!("host {host}")));
        notices.add(WarningKind::Planted, "a hook");
        let rest = ["a hook", "5 more warnings; --audit-log records every denial"];
        assert_eq!(notices.take_texts()[MAX_PENDING..], rest);
    }
}
