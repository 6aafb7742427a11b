//! The host's side of a copied workspace: what both sides last agreed on, and what to do about a change.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::survey::{Survey, Surveyor};
use crate::audit::WarningKind::{self, Files, LostChanges};
use crate::error::describe;
use crate::guest::wire::archive::{self, Node};
use crate::guest::wire::listing::Stamp;
use crate::host::confined::{Confined, Found};
use crate::host::ignored::Ignored;

const MAX_NAMED: usize = 10;
const MAX_TOLD: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Directory,
    /// Of a file's bytes and whether it is a program, or of a link's target.
    Digest(blake3::Hash),
}

/// `None` where there is nothing.
fn content(tree: &Confined, path: &Path) -> io::Result<Option<Content>> {
    let mut digest = blake3::Hasher::new();
    match tree.find(path)? {
        None => return Ok(None),
        Some(Found::Directory) => return Ok(Some(Content::Directory)),
        Some(Found::File(file, mode)) => digest.update(&[u8::from(mode & 0o100 != 0)]).update_reader(file)?,
        Some(Found::Link(target)) => digest.update(&[2]).update(target.as_os_str().as_bytes()),
    };
    Ok(Some(Content::Digest(digest.finalize())))
}

pub(super) struct Ledger {
    root: PathBuf,
    agreed: BTreeMap<PathBuf, Content>,
    /// The host's files, as they were when they last had the agreed content.
    stamps: BTreeMap<PathBuf, Stamp>,
    rules: Ignored,
    surveyor: Surveyor,
    /// What the last survey found changed, unless that has been sent.
    unsent: Vec<PathBuf>,
    /// What a warning has said of files of git's that cannot be read.
    told_troubles: BTreeSet<String>,
    /// The ignored paths and the closed directories that a warning has named.
    told: BTreeSet<PathBuf>,
    /// A change that is told of as lost will not be tried again.
    pub warnings: Vec<(WarningKind, String)>,
}

/// What the host has changed.
#[derive(Clone, Default)]
pub(super) struct Outgoing {
    /// Each before what it holds.
    pub written: Vec<(PathBuf, Content, Stamp)>,
    /// Each after what it holds.
    pub removed: Vec<PathBuf>,
}

impl Ledger {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            agreed: BTreeMap::new(),
            stamps: BTreeMap::new(),
            rules: Ignored::new(root),
            surveyor: Surveyor::default(),
            unsent: Vec::new(),
            told_troubles: BTreeSet::new(),
            told: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }

    fn warn(&mut self, kind: WarningKind, message: String) {
        self.warnings.push((kind, message));
    }

    pub fn outgoing(&mut self, host: &Confined) -> Outgoing {
        self.refresh_rules();
        self.surveyor.doubtful.extend(self.unsent.drain(..));
        let Survey { tops, present, unreadable } = self.surveyor.survey(&self.root, |path, is_directory| {
            !host.hides(path, is_directory) && !self.rules.contains(path, is_directory)
        });
        for (directory, error) in unreadable {
            if self.told.len() < MAX_TOLD && self.told.insert(directory.clone()) {
                let directory = self.root.join(&directory);
                self.warn(
                    Files,
                    format!("what {} holds was not copied in: {}", directory.display(), describe(&error)),
                );
            }
        }
        for trouble in std::mem::take(&mut self.rules.troubles) {
            if self.told_troubles.len() < MAX_TOLD && self.told_troubles.insert(trouble.clone()) {
                self.warn(Files, trouble);
            }
        }
        let mut outgoing = Outgoing::default();
        for top in &tops {
            let from_top = self.agreed.range::<Path, _>((Bound::Included(top.as_path()), Bound::Unbounded));
            let below = from_top.map(|(path, _)| path).take_while(|path| path.starts_with(top));
            for path in below.filter(|path| !present.contains_key(*path)) {
                match host.find(path) {
                    Ok(None) => outgoing.removed.push(path.clone()),
                    _ => _ = self.surveyor.doubtful.insert(path.clone()),
                }
            }
        }
        for (path, stamp) in present {
            if stamp.vouches_for(self.stamps.get(&path)) {
                continue;
            }
            match (content(host, &path), self.agreed.get(&path).copied()) {
                (Ok(Some(new)), old) if old != Some(new) => {
                    let changes_kind = old.is_some_and(|old| [old, new].contains(&Content::Directory));
                    outgoing.removed.extend(changes_kind.then(|| path.clone()));
                    outgoing.written.push((path, new, stamp));
                }
                (found, _) => {
                    self.surveyor.doubtful.extend((!matches!(found, Ok(Some(_)))).then(|| path.clone()));
                    // What is hidden from every sandbox is no news.
                    if let Some(error) = found.err().filter(|error| error.raw_os_error() != Some(libc::EROFS))
                    {
                        self.warn(
                            Files,
                            format!("{} was not copied in: {}", path.display(), describe(&error)),
                        );
                    }
                    self.stamps.insert(path, stamp);
                }
            }
        }
        outgoing.removed.sort_by(|a, b| b.cmp(a));
        self.unsent = outgoing.written.iter().map(|it| &it.0).chain(&outgoing.removed).cloned().collect();
        outgoing
    }

    pub fn sent(&mut self, outgoing: Outgoing) {
        self.unsent = Vec::new();
        outgoing.removed.iter().for_each(|path| self.agree(path, None));
        for (path, content, stamp) in outgoing.written {
            self.agreed.insert(path.clone(), content);
            self.stamps.insert(path, stamp);
        }
    }

    fn agree(&mut self, path: &Path, content: Option<Content>) {
        self.stamps.remove(path);
        self.surveyor.doubtful.insert(path.into());
        match content {
            Some(content) => self.agreed.insert(path.into(), content),
            None => self.agreed.remove(path),
        };
    }

    pub fn agreed(&self) -> &BTreeMap<PathBuf, Content> {
        &self.agreed
    }

    /// Has git's rules and its index read anew.
    pub fn refresh_rules(&mut self) {
        self.rules.refresh();
    }

    /// The outermost of the path and its directories that stays in the sandbox.
    pub fn ignored<'a>(&mut self, path: &'a Path, is_directory: bool) -> Option<&'a Path> {
        if self.agreed.contains_key(path) { None } else { self.rules.outermost(path, is_directory) }
    }

    /// Says once that what the sandbox has made under a hidden name stays there.
    pub fn tell_of_hidden(&mut self, path: &Path) {
        let is_new = !path.ancestors().any(|it| self.told.contains(it));
        if is_new && self.told.len() < MAX_TOLD && self.told.insert(path.into()) {
            self.warn(Files, format!("{} was not copied back, since --hide hides that path", path.display()));
        }
    }

    /// Says, once for each, that these are not copied back.
    pub fn tell_of_ignored(&mut self, mut paths: BTreeSet<PathBuf>) {
        let is_cache = |path: &Path| path.ends_with("__pycache__");
        paths.retain(|path| !is_cache(path) && self.told.len() < MAX_TOLD && self.told.insert(path.clone()));
        if !paths.is_empty() {
            let names = Vec::from_iter(paths.iter().take(MAX_NAMED).map(|path| path.to_string_lossy()));
            let more = paths.len().checked_sub(MAX_NAMED + 1).map(|it| format!(" and {} more", it + 1));
            let (names, more) = (names.join(", "), more.unwrap_or_default());
            self.warn(Files, format!(
                "not copied back, since git ignores them: {names}{more}; copy what you need to another path"
            ));
        }
    }

    /// The sandbox has deleted a path.
    pub fn take_removal(&mut self, host: &Confined, path: &Path) {
        let lost = |error| (LostChanges, reason(&error));
        let outcome = match content(host, path) {
            Ok(None) => Ok(()),
            Ok(Some(Content::Directory)) => match host.remove(path) {
                // It stays for what is still in it, such as files that git ignores.
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
                outcome => outcome.map_err(lost),
            },
            Ok(now) if now.as_ref() == self.agreed.get(path) => host.remove(path).map_err(lost),
            Ok(_) => Err((Files, "it was edited there meanwhile".into())),
            Err(error) => Err(lost(error)),
        };
        if let Err((kind, why)) = outcome {
            self.warn(kind, format!("{} was not deleted on the host: {why}", path.display()));
        }
        self.agree(path, None);
    }

    /// The sandbox's version of a path is in `staged`, unless it is a directory.
    pub fn take_change(&mut self, host: &Confined, path: &Path, staged: Option<&Confined>) {
        let theirs = staged.map_or(Ok(Some(Content::Directory)), |staged| content(staged, path));
        let Some(theirs) = theirs.ok().flatten().filter(|theirs| self.agreed.get(path) != Some(theirs))
        else {
            return;
        };
        let put = |to: &Path| match staged.map_or(Ok(Some(Found::Directory)), |staged| staged.find(path))? {
            Some(Found::File(mut file, mode)) => {
                host.put_file(to, mode, |new| io::copy(&mut file, new)).map(drop)
            }
            Some(Found::Link(target)) => host.put_link(to, &target),
            _ => host.put_directory(to),
        };
        let was_deleted =
            staged.is_some() && self.agreed.contains_key(path) && matches!(host.find(path), Ok(None));
        let outcome = content(host, path).and_then(|ours| match ours {
            ours if ours == Some(theirs) => Ok(None),
            ours if ours.is_none() || ours.as_ref() == self.agreed.get(path) => put(path).map(|()| None),
            _ => {
                let name = |number: u32| path.with_added_extension(format!("sandbox-{number}"));
                let beside = (1..1000)
                    .map(name)
                    .find(|it| matches!(host.find(it), Ok(None)))
                    .ok_or(io::ErrorKind::AlreadyExists)?;
                put(&beside).map(|()| Some(beside))
            }
        });
        let shown = path.display();
        // Taken for agreed, a file that the host has not got would then be deleted in the sandbox too.
        if outcome.is_ok() || matches!(host.find(path), Ok(Some(_))) {
            // Where the host's differs from that, it counts as the newer one, and is copied in.
            self.agree(path, Some(theirs));
        }
        let (kind, news) = match outcome {
            Ok(None) if !was_deleted => return,
            Ok(None) => {
                (Files, "deleted on the host meanwhile, and is back since the sandbox edited it".into())
            }
            Ok(Some(beside)) => (
                Files,
                format!("edited on the host meanwhile, so the sandbox's version is in {}", beside.display()),
            ),
            Err(error) => (LostChanges, format!("not copied back: {}", reason(&error))),
        };
        self.warn(kind, format!("{shown} was {news}"));
    }
}

fn reason(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::EROFS) => "it is a protected path, since the host runs or obeys what it says".into(),
        _ => describe(error),
    }
}

impl Outgoing {
    pub fn pack(&self, host: &Confined, mut out: &mut dyn Write) -> io::Result<()> {
        for (path, ..) in &self.written {
            match host.find(path)? {
                Some(Found::Directory) => {
                    archive::write_record(path, Node::Directory { mode: 0o755 }, &mut out)?
                }
                Some(Found::File(mut file, mode)) => {
                    _ = archive::write_file(path, mode, &mut file, &mut out)?
                }
                Some(Found::Link(target)) => archive::write_record(path, Node::Symlink { target }, &mut out)?,
                None => {}
            }
        }
        archive::write_record("", Node::End, &mut out)?;
        out.flush()
    }
}
