//! E2B's API on the wire, for its server and its client alike.
//!
//! Every type goes both ways. As in E2B's own programs, a field that is not known is ignored, and one
//! that is missing has its zero value.

pub mod connect;
pub mod control;
pub mod filesystem;
pub mod process;

/// The port of a sandbox's agent, which runs commands and handles files.
pub const ENVD_PORT: u16 = 49983;
/// The port of its code interpreter.
pub const INTERPRETER_PORT: u16 = 49999;

pub mod header {
    pub const API_KEY: &str = "x-api-key";
    pub const SANDBOX_ID: &str = "e2b-sandbox-id";
    pub const SANDBOX_PORT: &str = "e2b-sandbox-port";
    /// Opens one sandbox's agent.
    pub const ACCESS_TOKEN: &str = "x-access-token";
    /// Opens one sandbox's other ports.
    pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
    pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
    pub const NEXT_TOKEN: &str = "x-next-token";
    /// Milliseconds. On a start, it is how long the process may run.
    pub const TIMEOUT: &str = "connect-timeout-ms";
    /// Seconds.
    pub const KEEPALIVE: &str = "keepalive-ping-interval";
}

/// What clients look for in a 502, to tell a sandbox that is gone from a port that is closed.
pub const SANDBOX_NOT_FOUND: &str = "The sandbox was not found";
pub const PORT_NOT_OPEN: &str = "The sandbox is running but port is not open";

/// Gives each type both codecs, with E2B's spelling.
macro_rules! messages {
    ($($(#[$meta:meta])* pub $kind:ident $name:ident $body:tt)*) => {
        $(messages!(@$kind $(#[$meta])* $name $body);)*
    };
    (@struct $(#[$meta:meta])* $name:ident $body:tt) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $(#[$meta])*
        pub struct $name $body
    };
    (@enum $(#[$meta:meta])* $name:ident $body:tt) => {
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        $(#[$meta])*
        pub enum $name $body
    };
}
use messages;

messages! {
    pub struct Empty {}
}

/// For a field that may be `null` as well as missing.
fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de> + Default,
{
    <Option<T> as serde::Deserialize>::deserialize(deserializer).map(Option::unwrap_or_default)
}
