//! Puts changes into words, for the user and for a model alike.

mod branches;
mod hazards;
mod patch;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use super::exclusions::is_repository;
use super::{Change, Node, Reason, Saved};
use crate::error::is_unprintable;
pub(super) use branches::{Branches, abridged, branch_move};
pub(crate) use hazards::Hazards;
pub(crate) use patch::Style;

const MAX_NAMED: usize = 10;

/// A path on one line, with whatever a terminal would act on spelled out.
pub(crate) fn spelled(path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() { ".".into() } else { spell(bytes, &[]) }
}

/// The characters in `kept` stay as they are.
fn spell(bytes: &[u8], kept: &[char]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match is_unprintable(character) && !kept.contains(&character) {
                true => text.extend(character.escape_default()),
                false => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The first few paths, and how many more there are. Nothing, if there are none.
pub(crate) fn listed(mut paths: impl Iterator<Item = impl AsRef<Path>>) -> Option<String> {
    let first: Vec<_> = paths.by_ref().take(MAX_NAMED).map(|path| spelled(path.as_ref())).collect();
    (!first.is_empty()).then(|| match paths.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    })
}

pub(crate) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// A file's path with its size.
pub(super) fn sized(path: &Path, bytes: u64) -> String {
    format!("{} ({:.1} MB)", spelled(path), bytes as f64 / 1e6)
}

/// For a diff or a restore that has found nothing to do.
pub(crate) fn nothing_differs(newest: &str, older: &str) -> String {
    format!("the files are as in {newest}, and the newest checkpoint that differs is {older}")
}

impl Saved {
    /// A line for each reason why something was left out.
    pub fn omissions(&self) -> Vec<String> {
        let reasons = [
            (Reason::Ignored, "git ignores them"),
            (Reason::Unreadable, "they cannot be read"),
            (Reason::TooDeep, "they nest too deep"),
            (Reason::Special, "they are sockets or devices"),
            (Reason::Mounted, "they are mount points"),
            (Reason::Hidden, "they are hidden from the sandbox, or it has its own copy"),
        ];
        let line = |(reason, why)| {
            let paths = listed(self.left_out.iter().filter(|it| it.1 == reason).map(|(path, _)| path))?;
            Some(format!("left out, since {why}: {paths}"))
        };
        let repository = self.outside_repository.iter().map(|path| {
            format!(
                "left out, since they are outside the workspace: git's commits and branches ({:.300})",
                spelled(path)
            )
        });
        reasons.into_iter().filter_map(line).chain(repository).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Added,
    Modified,
    Deleted,
}

/// A line of a summary.
pub(crate) struct Item {
    pub path: PathBuf,
    pub kind: Kind,
    pub host_runs_it: bool,
    is_directory: bool,
    detail: String,
}

fn nature(node: &Node) -> (&'static str, Option<u32>) {
    match node {
        Node::File { mode, .. } => ("file", Some(*mode)),
        Node::Directory { mode, .. } => ("directory", Some(*mode)),
        Node::Pipe { mode } => ("pipe", Some(*mode)),
        Node::Link { .. } => ("link", None),
        Node::LeftOut(_) => ("socket", None),
    }
}

impl Item {
    fn of(Change { path, then, now, .. }: &Change, host_runs_it: bool) -> Self {
        let (kind, detail) = match (then.as_ref().map(nature), now.as_ref().map(nature)) {
            (None, _) => (Kind::Added, String::new()),
            (_, None) => (Kind::Deleted, String::new()),
            (Some((old, _)), Some((new, _))) if old != new => (Kind::Modified, format!("{old} to {new}")),
            (Some((_, Some(old))), Some((_, Some(new)))) if old != new => {
                (Kind::Modified, format!("mode {old:03o} to {new:03o}"))
            }
            _ => (Kind::Modified, String::new()),
        };
        let is_directory = now.as_ref().or(then.as_ref()).is_some_and(Node::is_directory);
        Self { path: path.clone(), kind, host_runs_it, is_directory, detail }
    }

    pub fn line(&self) -> String {
        let kind = match self.kind {
            Kind::Added => "added",
            Kind::Modified => "modified",
            Kind::Deleted => "deleted",
        };
        self.line_with(kind, self.host_runs_it)
    }

    /// For one of [`summarise_restore`]'s.
    pub fn line_of_restore(&self) -> String {
        match self.kind {
            Kind::Deleted => self.line_with("removed", false),
            _ => self.line_with("restored", self.host_runs_it),
        }
    }

    fn line_with(&self, kind: &str, is_flagged: bool) -> String {
        let mut line = format!("{kind:9}{}{}", spelled(&self.path), if self.is_directory { "/" } else { "" });
        if !self.detail.is_empty() {
            let _ = write!(line, " ({})", self.detail);
        }
        line + if is_flagged { HOST_RUNS_IT } else { "" }
    }
}

pub(crate) const HOST_RUNS_IT: &str = "  [the host may run this by itself]";

/// What a restore did to undo these changes.
pub(crate) fn summarise_restore(undone: &[Change], hazards: &Hazards) -> Vec<Item> {
    let reverse = |Change { path, then, now, stamp }| Change { path, then: now, now: then, stamp };
    summarise(&Vec::from_iter(undone.iter().cloned().map(reverse)), hazards)
}

/// A directory that came or went is told by its files, if it has any. A repository's own files make one
/// line, but for those that the host may run.
pub(crate) fn summarise(changes: &[Change], hazards: &Hazards) -> Vec<Item> {
    let (mut items, mut repository) = (Vec::<Item>::new(), None::<(usize, u64)>);
    for (at, change) in changes.iter().enumerate() {
        let mut item = Item::of(change, hazards.cover(change));
        let has_contents = changes.get(at + 1).is_some_and(|next| next.path.starts_with(&item.path));
        let top = change.path.ancestors().filter(|it| it.file_name().is_some_and(is_repository)).last();
        match top.filter(|top| !item.host_runs_it && (*top != item.path || has_contents)) {
            Some(top) => {
                let (line, count) =
                    repository.filter(|(line, _)| items[*line].path == top).unwrap_or_else(|| {
                        item.kind = if top == item.path { item.kind } else { Kind::Modified };
                        items.push(Item {
                            path: top.into(),
                            is_directory: true,
                            detail: String::new(),
                            ..item
                        });
                        (items.len() - 1, 0)
                    });
                items[line].detail = format!("{} of git's own", counted(count + 1, "path"));
                repository = Some((line, count + 1));
            }
            None if has_contents && item.kind != Kind::Modified => {}
            None => items.push(item),
        }
    }
    items
}
