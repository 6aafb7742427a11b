//! The bodies of the REST API that makes and manages sandboxes. Times are RFC 3339.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{messages, or_default};

/// By domain.
pub type Rules = BTreeMap<String, Vec<Rule>>;

messages! {
    pub struct Failure {
        pub code: u16,
        pub message: String,
    }

    pub struct NewSandbox {
        #[serde(rename = "templateID")]
        pub template_id: String,
        /// Seconds.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout: Option<u32>,
        #[serde(deserialize_with = "or_default")]
        pub metadata: BTreeMap<String, String>,
        #[serde(deserialize_with = "or_default")]
        pub env_vars: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpu_count: Option<u32>,
        #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
        pub memory_mb: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub auto_pause: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub auto_pause_memory: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub auto_resume: Option<AutoResume>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub paused_retention_seconds: Option<u32>,
        #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
        pub allow_internet_access: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub volume_mounts: Option<Vec<VolumeMount>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub mcp: Option<Value>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub iam: Option<Value>,
    }

    pub struct AutoResume {
        pub enabled: bool,
    }

    pub struct VolumeMount {
        pub name: String,
        pub path: String,
    }

    /// Also the body of `PUT /sandboxes/ID/network`.
    pub struct Network {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub allow_out: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deny_out: Option<Vec<String>>,
        /// Only in an update.
        #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
        pub allow_internet_access: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub allow_public_traffic: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expose_localhost_ports: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub mask_request_host: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub https_ports: Option<Vec<u16>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub dns_servers: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub egress_proxy: Option<EgressProxy>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rules: Option<Rules>,
    }

    pub struct EgressProxy {
        pub address: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub username: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub tls: Option<ProxyTls>,
    }

    pub struct ProxyTls {
        pub enabled: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub server_name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ca_cert: Option<String>,
    }

    pub struct Rule {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub transform: Option<Transform>,
    }

    pub struct Transform {
        #[serde(skip_serializing_if = "Option::is_none")]
        pub headers: Option<BTreeMap<String, String>>,
    }

    /// Also the body of an update, which has only `value` and `metadata`.
    pub struct NewSecret {
        pub name: String,
        pub value: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub metadata: Option<BTreeMap<String, String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub randomized_placeholder: Option<bool>,
    }

    pub struct Secret {
        #[serde(rename = "secretID")]
        pub secret_id: String,
        pub name: String,
        pub current_version: u64,
        pub metadata: BTreeMap<String, String>,
        pub created_at: String,
        pub updated_at: String,
        pub randomized_placeholder: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub placeholder: Option<String>,
    }

    /// The answer to a creation or a connection.
    pub struct Sandbox {
        #[serde(rename = "templateID")]
        pub template_id: String,
        #[serde(rename = "sandboxID")]
        pub sandbox_id: String,
        #[serde(rename = "clientID")]
        pub client_id: String,
        pub envd_version: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub alias: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub envd_access_token: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub traffic_access_token: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub domain: Option<String>,
        pub cpu_count: u32,
        #[serde(rename = "memoryMB")]
        pub memory_mb: u32,
        /// Tideyard's own: what a resumed sandbox has lost.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub warning: Option<String>,
    }

    /// The answer to a look-up, and an item of a list.
    pub struct Detail {
        #[serde(flatten)]
        pub sandbox: Sandbox,
        pub started_at: String,
        pub end_at: String,
        #[serde(rename = "diskSizeMB")]
        pub disk_size_mb: u32,
        /// `running` or `paused`.
        pub state: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pause_mode: Option<PauseMode>,
        /// This and the next are sent even if they are null.
        pub paused_retention_seconds: Option<u32>,
        pub expires_at: Option<String>,
        #[serde(deserialize_with = "or_default")]
        pub metadata: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub allow_internet_access: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lifecycle: Option<Lifecycle>,
        #[serde(deserialize_with = "or_default")]
        pub volume_mounts: Vec<VolumeMount>,
    }

    /// What a pause has kept.
    #[derive(Copy)]
    pub enum PauseMode {
        Full,
        Filesystem,
    }

    pub struct Lifecycle {
        pub auto_resume: bool,
        /// `kill` or `pause`.
        pub on_timeout: String,
    }

    /// The body of `connect`, `resume`, `pause`, `timeout`, `refreshes` and `paused-retention`. Each uses
    /// some of the fields.
    pub struct Change {
        /// Seconds from now.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub timeout: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub duration: Option<u32>,
        /// False asks for the files to be kept, and not the processes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub cpu_count: Option<u32>,
        #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
        pub memory_mb: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub paused_retention_seconds: Option<u32>,
    }

    /// Sizes are in bytes.
    pub struct Metric {
        pub timestamp: String,
        pub timestamp_unix: i64,
        pub cpu_count: u32,
        pub cpu_used_pct: f64,
        pub mem_used: u64,
        pub mem_total: u64,
        pub mem_cache: u64,
        pub disk_used: u64,
        pub disk_total: u64,
    }
}
