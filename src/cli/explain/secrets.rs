//! What secrets and request rules add to the rows. No value is shown, and no command is run.

use std::ffi::OsStr;

use super::Subject;
use super::report::Row;
use crate::policy::network::{RequestRule, Rule, Secret};

impl Subject {
    /// Each setting that allows the rule's hosts. `allow_host` is how that flag is to be written.
    pub(super) fn rule_origin(&self, rule: &Rule, allow_host: &str) -> String {
        let (config, flags) = (&self.config, &self.flags);
        let origins = [
            self.plan.network.saved.contains(rule).then(|| "saved for this workspace".into()),
            config.origin(flags, allow_host, |it| it.allow_host.contains(rule)),
            config.origin(flags, "--secret", |it| it.secret.iter().any(|it| it.hosts.contains(rule))),
            config
                .origin(flags, "--git-credential", |it| it.git_credential.iter().any(|it| it.rule == *rule)),
            config.origin(flags, "--allow-request", |it| it.allow_request.iter().any(|it| it.host == *rule)),
        ];
        Vec::from_iter(origins.into_iter().flatten()).join(", ")
    }

    pub(super) fn opened_notes<'a>(
        &self,
        requests: impl Iterator<Item = &'a RequestRule>,
        secrets: impl Iterator<Item = &'a Secret>,
    ) -> Vec<String> {
        let requests = Vec::from_iter(requests.map(|rule| format!("'{rule}'"))).join(", ");
        let secrets = secrets.map(|secret| match (secret.variable(), secret.in_query) {
            (Some(name), false) => format!("it gets the secret {name}, in headers"),
            (Some(name), true) => format!("it gets the secret {name}, in headers and queries"),
            (None, _) => format!("it gets your login from {}", secret.source),
        });
        let mut notes =
            Vec::from_iter((!requests.is_empty()).then(|| format!("only the requests {requests}")));
        notes.extend(secrets);
        notes.extend((!notes.is_empty()).then(|| "the gateway ends its TLS".into()));
        notes
    }

    /// The row of a variable that stands for a secret.
    pub(super) fn placeholder(&self, variable: &OsStr) -> Option<Row> {
        let secret =
            self.plan.network.secrets.iter().find(|it| it.variable().is_some_and(|it| it == variable))?;
        let origin = self.origin("--secret", |it| it.secret.iter().any(|it| it.name == secret.name));
        let notes = vec![format!("the value stays outside, and comes from {}", secret.source)];
        Some(Row { notes, ..Row::new(variable, "a placeholder", origin) })
    }
}
