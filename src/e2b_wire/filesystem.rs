//! The messages of `filesystem.Filesystem`, and the reply to an upload.

use std::collections::BTreeMap;

use super::{Empty, messages};

pub const SERVICE: &str = "/filesystem.Filesystem/";

messages! {
    /// The request of `Stat`, `MakeDir` and `Remove`, and with `depth` of `ListDir`.
    pub struct AtPath {
        pub path: String,
        pub depth: u32,
    }

    pub struct Move {
        pub source: String,
        pub destination: String,
    }

    pub struct OneEntry {
        pub entry: Entry,
    }

    pub struct Entry {
        pub name: String,
        /// Of a link, it is that of what the link leads to.
        pub r#type: Option<FileType>,
        pub path: String,
        /// A 64-bit number is a string.
        pub size: String,
        pub mode: u32,
        pub permissions: String,
        pub owner: String,
        pub group: String,
        /// RFC 3339.
        pub modified_time: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub symlink_target: Option<String>,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub metadata: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub is_symlink: bool,
    }

    pub enum FileType {
        #[serde(rename = "FILE_TYPE_FILE")]
        File,
        #[serde(rename = "FILE_TYPE_DIRECTORY")]
        Directory,
        #[serde(rename = "FILE_TYPE_SYMLINK")]
        Symlink,
    }

    /// The request of `WatchDir` and `CreateWatcher`.
    pub struct Watch {
        pub path: String,
        pub recursive: bool,
        pub include_entry: bool,
    }

    pub enum WatchUpdate {
        Start(Empty),
        Filesystem(Box<Event>),
        Keepalive(Empty),
    }

    pub struct Watcher {
        pub watcher_id: String,
    }

    pub struct Events {
        pub events: Vec<Event>,
    }

    pub struct Event {
        pub name: String,
        pub r#type: Option<EventType>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub entry: Option<Entry>,
    }

    pub enum EventType {
        #[serde(rename = "EVENT_TYPE_CREATE")]
        Create,
        #[serde(rename = "EVENT_TYPE_WRITE")]
        Write,
        #[serde(rename = "EVENT_TYPE_REMOVE")]
        Remove,
        #[serde(rename = "EVENT_TYPE_RENAME")]
        Rename,
        #[serde(rename = "EVENT_TYPE_CHMOD")]
        Chmod,
    }

    /// `POST /files` answers with a list of these.
    pub struct Written {
        pub name: String,
        pub path: String,
        /// Always `file`.
        pub r#type: String,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        pub metadata: BTreeMap<String, String>,
    }
}
