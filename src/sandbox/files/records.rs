//! What a sandbox says of its files, apart from how that is encoded.

use std::path::PathBuf;

use jiff::Timestamp;

use crate::guest::wire::{self, Wire};

/// Names and values that stay with a file.
pub(crate) type Labels = Vec<(String, String)>;

/// Something that an operation sends.
pub(crate) trait Record {
    type Encoded: Wire;

    fn decode(encoded: Self::Encoded) -> Self;
}

pub(crate) struct Metadata {
    pub path: PathBuf,
    /// With the file's type. Of a link, it is the link's own.
    pub mode: u32,
    /// The same after following links, unless they lead nowhere.
    pub followed_mode: Option<u32>,
    pub link_target: Option<PathBuf>,
    pub size: u64,
    /// Absent if it is out of range.
    pub modified: Option<Timestamp>,
    pub owner: String,
    pub group: String,
    pub labels: Labels,
}

impl Record for Metadata {
    type Encoded = wire::Status;

    fn decode(
        wire::Status { path, mode, size, modified, owner, group, target, labels }: wire::Status,
    ) -> Self {
        let (link_target, followed_mode) =
            target.map_or((None, Some(mode)), |(path, mode)| (Some(path), mode));
        let modified = Timestamp::new(modified.0 as i64, modified.1 as i32).ok();
        Self { path, mode, followed_mode, link_target, size, modified, owner, group, labels }
    }
}

pub(crate) enum Change {
    /// All earlier changes have been sent.
    CaughtUp,
    /// `name` is relative to the directory that is watched. `bytes` is about what it takes to keep this.
    Seen { kind: ChangeKind, name: PathBuf, metadata: Option<Box<Metadata>>, bytes: usize },
    /// The kernel's queue was full.
    Lost,
}

pub(crate) enum ChangeKind {
    Created,
    Written,
    Removed,
    MovedAway,
    Attributes,
}

impl Record for Change {
    type Encoded = wire::Change;

    fn decode(change: wire::Change) -> Self {
        let mut encoded = Vec::new();
        change.put(&mut encoded);
        let (kind, name, status) = match change {
            wire::Change::CaughtUp => return Self::CaughtUp,
            wire::Change::Lost => return Self::Lost,
            wire::Change::Seen { kind, name, status } => (kind, name, status),
        };
        let kind = match kind {
            wire::ChangeKind::Created => ChangeKind::Created,
            wire::ChangeKind::Written => ChangeKind::Written,
            wire::ChangeKind::Removed => ChangeKind::Removed,
            wire::ChangeKind::MovedAway => ChangeKind::MovedAway,
            wire::ChangeKind::Attributes => ChangeKind::Attributes,
        };
        Self::Seen {
            kind,
            name,
            metadata: status.map(|it| Metadata::decode(it).into()),
            bytes: encoded.len(),
        }
    }
}
