//! The settings that only the Kubernetes back end has.

use std::time::Duration;

use super::settings::SWITCH;
use super::units;

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Kubernetes")]
pub(crate) struct Kubernetes {
    /// The namespace for the pods [default: the context's]
    #[arg(long = "k8s-namespace", value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// The kubeconfig's context to use [default: the current one]
    #[arg(long = "k8s-context", value_name = "NAME")]
    pub context: Option<String>,
    /// Run even where the cluster does not close the pods' network
    #[arg(long = "k8s-allow-open-network", value_name = SWITCH)]
    pub allow_open_network: Option<bool>,
    /// A label that a pod's node must have (repeatable)
    #[arg(long = "k8s-node-selector", value_name = "KEY=VALUE", value_parser = node_selector)]
    pub node_selectors: Vec<(String, String)>,
    /// A taint that the pods tolerate (repeatable)
    #[arg(long = "k8s-toleration", value_name = "KEY[=VALUE][:EFFECT]", value_parser = toleration)]
    pub tolerations: Vec<Toleration>,
    /// A Secret in the namespace with which nodes pull the image (repeatable)
    #[arg(long = "k8s-pull-secret", value_name = "NAME", value_parser = secret)]
    pub pull_secrets: Vec<String>,
    /// How long a pod may lack a node, fail to pull or start, or wait for its NetworkPolicy [default: 30]
    #[arg(long = "k8s-start-timeout", value_name = "SECS", value_parser = units::time_limit)]
    pub start_timeout: Option<Duration>,
    /// The cluster deletes the pods if it hears nothing of Tideyard for this long [default: 90]
    #[arg(long = "k8s-lease", value_name = "SECS", value_parser = lease)]
    pub lease: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Toleration {
    pub key: String,
    /// Absent for any.
    pub value: Option<String>,
    pub effect: Option<&'static str>,
}

impl Kubernetes {
    /// These settings, with `lower` filling the gaps. Lists add up.
    pub(super) fn beside(self, lower: Self) -> Self {
        Self {
            namespace: self.namespace.or(lower.namespace),
            context: self.context.or(lower.context),
            allow_open_network: self.allow_open_network.or(lower.allow_open_network),
            node_selectors: [lower.node_selectors, self.node_selectors].concat(),
            tolerations: [lower.tolerations, self.tolerations].concat(),
            pull_secrets: [lower.pull_secrets, self.pull_secrets].concat(),
            start_timeout: self.start_timeout.or(lower.start_timeout),
            lease: self.lease.or(lower.lease),
        }
    }

    pub fn allows_open_network(&self) -> bool {
        self.allow_open_network == Some(true)
    }

    /// The flag of the first that is set.
    pub fn first_given(&self) -> Option<&'static str> {
        let flags = [
            ("--k8s-namespace", self.namespace.is_some()),
            ("--k8s-context", self.context.is_some()),
            ("--k8s-allow-open-network", self.allows_open_network()),
            ("--k8s-node-selector", !self.node_selectors.is_empty()),
            ("--k8s-toleration", !self.tolerations.is_empty()),
            ("--k8s-pull-secret", !self.pull_secrets.is_empty()),
            ("--k8s-start-timeout", self.start_timeout.is_some()),
            ("--k8s-lease", self.lease.is_some()),
        ];
        flags.into_iter().find(|(_, is_given)| *is_given).map(|(flag, _)| flag)
    }
}

fn is_word(text: &str, longest: usize, marks: &str) -> bool {
    text.len() <= longest
        && text.trim_matches(|it| marks.contains(it)) == text
        && text.chars().all(|it| it.is_ascii_alphanumeric() || marks.contains(it))
}

/// Whether Kubernetes takes it as the name of any kind of object.
pub(crate) fn is_object_name(text: &str) -> bool {
    !text.is_empty() && is_word(text, 63, "-") && !text.contains(char::is_uppercase)
}

pub(super) fn namespace(text: &str) -> Result<String, &'static str> {
    is_object_name(text)
        .then(|| text.into())
        .ok_or("expected up to 63 lower-case letters, digits and hyphens")
}

pub(super) fn secret(text: &str) -> Result<String, &'static str> {
    text.split('.').all(is_object_name).then(|| text.into()).ok_or("expected the name of a Secret")
}

fn is_label(key: &str, value: &str) -> bool {
    !key.is_empty() && is_word(key, 317, "-_./") && is_word(value, 63, "-_.")
}

pub(super) fn node_selector(text: &str) -> Result<(String, String), &'static str> {
    let label = text.split_once('=').filter(|(key, value)| is_label(key, value));
    label.map(|(key, value)| (key.into(), value.into())).ok_or("expected a label, such as pool=sandboxes")
}

/// As `kubectl taint` takes a taint.
pub(super) fn toleration(text: &str) -> Result<Toleration, &'static str> {
    let (taint, effect) = text.split_once(':').map_or((text, None), |(taint, effect)| (taint, Some(effect)));
    let (key, value) = taint.split_once('=').map_or((taint, None), |(key, value)| (key, Some(value)));
    let known = |effect| {
        let found = EFFECTS.into_iter().find(|it| *it == effect);
        found.ok_or("the effect must be NoSchedule, PreferNoSchedule or NoExecute")
    };
    match is_label(key, value.unwrap_or_default()) {
        true => Ok(Toleration {
            key: key.into(),
            value: value.map(String::from),
            effect: effect.map(known).transpose()?,
        }),
        false => Err("expected a taint, such as dedicated=sandboxes:NoSchedule"),
    }
}

pub(super) fn lease(text: &str) -> Result<Duration, &'static str> {
    let is_long_enough = |time: &Duration| time.as_secs() >= 5;
    Some(units::time_limit(text)?).filter(is_long_enough).ok_or("expected 5 seconds or more")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_toleration_is_written_as_a_taint_is() {
        let parts = |text| toleration(text).map(|it| (it.key, it.value, it.effect));
        assert_eq!(parts("a.io/b=c:NoExecute"), Ok(("a.io/b".into(), Some("c".into()), Some("NoExecute"))));
        assert_eq!(parts("gpu:NoSchedule"), Ok(("gpu".into(), None, Some("NoSchedule"))));
        assert_eq!(parts("gpu="), Ok(("gpu".into(), Some(String::new()), None)));
        for wrong in ["", "=a", "a:noschedule", "a b", "a=b=c", "a:"] {
            assert!(toleration(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_namespace_cannot_change_the_path_of_a_request() {
        assert!(namespace("team-7").is_ok());
        for wrong in ["", "a/b", "..", "a?b", "Team", "-a", "é"] {
            assert!(namespace(wrong).is_err(), "{wrong}");
        }
    }
}
