//! The builder's methods for the `--k8s-` flags.

use std::time::Duration;

use super::PolicyBuilder;
use crate::policy::{kubernetes, units};

impl PolicyBuilder {
    /// The namespace for the pods.
    pub fn k8s_namespace(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.with_checked(format!("k8s_namespace({name:?})"), kubernetes::namespace(name), |it, name| {
            it.kubernetes.namespace = Some(name)
        })
    }

    /// The kubeconfig's context. [`Self::credential`] with `KUBECONFIG` names the file.
    pub fn k8s_context(self, name: impl Into<String>) -> Self {
        self.with(|it| it.kubernetes.context = Some(name.into()))
    }

    /// Whether to run even where the cluster does not close the pods' network.
    pub fn k8s_allow_open_network(self, allowed: bool) -> Self {
        self.with(|it| it.kubernetes.allow_open_network = Some(allowed))
    }

    /// Adds a label, as `key=value`, that a pod's node must have.
    pub fn k8s_node_selector(self, label: impl AsRef<str>) -> Self {
        let label = label.as_ref();
        let checked = kubernetes::node_selector(label);
        self.with_checked(format!("k8s_node_selector({label:?})"), checked, |it, label| {
            it.kubernetes.node_selectors.push(label)
        })
    }

    /// Adds a taint, as `key[=value][:effect]`, that the pods tolerate.
    pub fn k8s_toleration(self, taint: impl AsRef<str>) -> Self {
        let taint = taint.as_ref();
        self.with_checked(format!("k8s_toleration({taint:?})"), kubernetes::toleration(taint), |it, taint| {
            it.kubernetes.tolerations.push(taint)
        })
    }

    /// Adds a Secret with which nodes pull the image.
    pub fn k8s_pull_secret(self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref();
        self.with_checked(format!("k8s_pull_secret({name:?})"), kubernetes::secret(name), |it, name| {
            it.kubernetes.pull_secrets.push(name)
        })
    }

    /// How long a pod may lack a node, fail to pull or start, or wait for its NetworkPolicy.
    pub fn k8s_start_timeout(self, time: Duration) -> Self {
        let checked = units::time_limit(&time.as_secs_f64().to_string());
        self.with_checked(format!("k8s_start_timeout({time:?})"), checked, |it, time| {
            it.kubernetes.start_timeout = Some(time)
        })
    }

    /// How long the cluster keeps the pods after it has last heard of this program.
    pub fn k8s_lease(self, time: Duration) -> Self {
        let checked = kubernetes::lease(&time.as_secs_f64().to_string());
        self.with_checked(format!("k8s_lease({time:?})"), checked, |it, time| {
            it.kubernetes.lease = Some(time)
        })
    }
}
