//! A checkpoint's record: its name, and what leads to its contents.

use std::io;
use std::time::{Duration, SystemTime};

use blake3::Hash;
use serde::{Deserialize, Serialize};

use crate::checkpoint::repository::Recorded;
use crate::checkpoint::tree::{DIRECTORY_BITS, Node};
use crate::checkpoint::workspace::Identity;
use crate::error::{Error, Result, is_unprintable};
use crate::host::ignored::Outer;

const MAX_NAME_BYTES: usize = 100;

/// What made a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    #[default]
    Asked,
    /// `--checkpoint`
    Run,
    Restore,
}

impl Origin {
    /// It is stored, and starts the names that we make up.
    pub(super) fn stem(self) -> &'static str {
        match self {
            Self::Asked => "checkpoint",
            Self::Run => "before-run",
            Self::Restore => "before-restore",
        }
    }

    /// Whether a name would pass for one that this origin has made up.
    pub(super) fn claims(self, name: &str) -> bool {
        let number = name.strip_prefix(self.stem()).and_then(|rest| rest.strip_prefix('-'));
        number.is_some_and(|it| it.parse::<u64>().is_ok())
    }
}

/// What a record's file name says, so that finding one takes no reading.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    /// Orders a history, whatever the clock does.
    pub number: u64,
    pub origin: Origin,
    pub name: String,
}

impl Label {
    pub(super) fn file_name(&self) -> String {
        format!("{}.{}.{}", self.number, self.origin.stem(), self.name)
    }

    pub(super) fn parse(file_name: &str) -> Option<Self> {
        let (number, rest) = file_name.split_once('.')?;
        let (stem, name) = rest.split_once('.')?;
        let origin =
            [Origin::Asked, Origin::Run, Origin::Restore].into_iter().find(|it| it.stem() == stem)?;
        Some(Self { number: number.parse().ok()?, origin, name: name.into() })
            .filter(|label| check_name(name).is_ok() && label.file_name() == file_name)
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = !name.contains(|it| it == '/' || is_unprintable(it)) && !name.starts_with('-');
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == name {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a checkpoint cannot be named {name:.120?}: a name is up to {MAX_NAME_BYTES} bytes of text, without \
         `/`, a leading `-` or spaces at its ends"
    )))
}

/// Which Python contexts a sandbox parked for a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub sandbox: String,
    /// What the sandbox knows the copies by.
    pub tag: String,
    pub parked: Vec<String>,
    /// Those that had variables, and could not be parked.
    pub missed: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(skip)]
    pub label: Label,
    /// For whoever looks into the store.
    pub(in crate::checkpoint) workspace: String,
    /// When its scan began, in nanoseconds since 1970.
    pub(in crate::checkpoint) taken: u64,
    /// Of the workspace's own directory.
    pub(in crate::checkpoint) mode: u32,
    #[serde(with = "hex")]
    pub(in crate::checkpoint) tree: Hash,
    pub files: u64,
    pub bytes: u64,
    pub(in crate::checkpoint) outer_rules: Vec<Outer>,
    /// The directories that were left out as ignored, to know them by after a move. In order.
    #[serde(default)]
    pub(in crate::checkpoint) ignored: Vec<Identity>,
    /// The workspace was filled from it, and so has never had what it leaves out.
    #[serde(default)]
    pub(in crate::checkpoint) forked: bool,
    /// Of the workspace's own directory, to tell it from a later one at its path.
    #[serde(default)]
    pub(in crate::checkpoint) identity: Option<Identity>,
    /// Of a linked worktree or a submodule.
    #[serde(default)]
    pub(in crate::checkpoint) repository: Option<Recorded>,
    /// Git's control files that a sandbox could have written. In order.
    #[serde(default)]
    pub(in crate::checkpoint) sandbox_written: Vec<String>,
    /// The globs of `--hide` with which it was made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::checkpoint) hide: Vec<String>,
    pub memory: Option<Memory>,
}

pub(in crate::checkpoint) mod hex {
    use blake3::Hash;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(hash: &Hash, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hash.to_hex())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Hash, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl Record {
    pub fn taken(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.taken)
    }

    /// Only a sandbox's tools have memory to record, and they always do.
    pub fn is_by_tool(&self) -> bool {
        self.memory.is_some()
    }

    pub fn has_files_of(&self, other: &Self) -> bool {
        self.tree == other.tree
    }

    pub(in crate::checkpoint) fn root(&self) -> Node {
        Node::Directory { mode: self.mode, tree: self.tree }
    }

    /// A line with the checksum of the rest, which is JSON.
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        Ok(format!("{}\n{json}", blake3::hash(json.as_bytes())).into())
    }

    pub(super) fn parse(label: Label, bytes: &[u8]) -> Option<Self> {
        let (checksum, json) = str::from_utf8(bytes).ok()?.split_once('\n')?;
        let record: Self = (blake3::hash(json.as_bytes()).to_hex().as_str() == checksum)
            .then(|| serde_json::from_str(json).ok())??;
        (record.mode & !DIRECTORY_BITS == 0).then_some(Self { label, ..record })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn released() -> Vec<u8> {
        let json = format!(
            r#"{{"workspace": "/w", "taken": 5, "mode": 493, "tree": "{}", "files": 1, "bytes": 2,
                "outer_rules": [{{"workspace": "", "rules": "target\n"}}], "memory": null}}"#,
            "ab".repeat(32)
        );
        format!("{}\n{json}", blake3::hash(json.as_bytes())).into()
    }

    #[test]
    fn a_record_as_it_was_released_is_read() {
        let label = Label::parse("12.before-run.v1.2 é").unwrap();
        assert_eq!((label.number, label.origin, &label.name[..]), (12, Origin::Run, "v1.2 é"));
        let record = Record::parse(label.clone(), &released()).unwrap();
        assert_eq!(record.root(), Node::Directory { mode: 0o755, tree: [0xab; 32].into() });
        assert_eq!(Record::parse(label, &record.encode().unwrap()), Some(record));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_damage_to_a_record_is_noticed(at in 0..released().len(), flip in 1..=u8::MAX) {
            let mut bytes = released();
            prop_assert_eq!(Record::parse(Label::default(), &bytes[..at]), None);
            bytes[at] ^= flip;
            prop_assert_eq!(Record::parse(Label::default(), &bytes), None);
        }
    }
}
