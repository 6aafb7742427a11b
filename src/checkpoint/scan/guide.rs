//! Which directories a scan leaves out: by the workspace's `.gitignore` files, or by a checkpoint's.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use blake3::Hash;

use super::super::exclusions::is_repository;
use super::super::snapshot::Listing;
use super::super::tree::{self, Entry, Node, Reason};
use super::{Contents, Extent, Job, MAX_DEPTH, Scan};
use crate::error::Result;
use crate::host::ignored::{MAX_FILE_BYTES, Rules};

/// Leaves room for a name within the kernel's limit.
const MAX_PATH_BYTES: usize = 3800;

/// Which rules decide what is left out of a directory.
#[derive(Clone)]
pub(super) enum Guide {
    /// Its own `.gitignore`, and those above it.
    Present(Arc<Rules>),
    /// A checkpoint's listing of it, if there is one, and that checkpoint's rules.
    Recorded(Option<Hash>, Arc<Rules>),
    /// Nothing is: it is git's own, or stands where a checkpoint has a file.
    Everything(Option<Hash>),
}

impl Guide {
    /// For the top, with the digest of its rules.
    pub fn first(extent: Extent<'_>) -> (Self, Option<Hash>) {
        let rules = |outer| Rules::none().with_outer(Path::new(""), outer);
        match extent {
            Extent::Present(outer) => {
                (Self::Present(rules(outer)), Some(blake3::hash(format!("{outer:?}").as_bytes())))
            }
            Extent::Recorded(it) => (Self::Recorded(Some(it.tree), rules(&it.outer_rules)), None),
            Extent::Repository(it) => {
                (Self::Everything(None), Some(blake3::hash(it.entry().as_os_str().as_bytes())))
            }
        }
    }

    pub fn recorded(&self) -> Option<&Hash> {
        match self {
            Self::Present(_) => None,
            Self::Recorded(tree, _) | Self::Everything(tree) => tree.as_ref(),
        }
    }
}

impl Scan<'_> {
    /// Turns a directory's guide into that of its entries. Returns the hash of the `.gitignore` that it has read
    /// from the workspace for that, if any.
    pub(super) fn add_rules(
        &self,
        job: &mut Job<'_>,
        names: &[OsString],
        recorded: &[Entry],
    ) -> Result<Option<Hash>> {
        let (Contents { workspace, objects, .. }, path) = (self.contents, job.path.as_path());
        // A nested repository goes by its own rules alone.
        let is_nested = path.parent().is_some()
            && match job.guide {
                Guide::Present(_) => names.iter().any(|name| is_repository(name)),
                _ => tree::find(recorded, ".git".as_ref()).is_some(),
            };
        let (rules, text, is_present) = match (&mut job.guide, tree::find(recorded, ".gitignore".as_ref())) {
            (Guide::Present(rules), _) if names.iter().any(|name| name == ".gitignore") => {
                (rules, workspace.read(&path.join(".gitignore"), MAX_FILE_BYTES).unwrap_or_default(), true)
            }
            (Guide::Recorded(_, rules), Some(Node::File { size: ..=MAX_FILE_BYTES, content, .. })) => {
                (rules, objects.read(content)?, false)
            }
            (Guide::Present(rules) | Guide::Recorded(_, rules), _) => (rules, Vec::new(), false),
            (Guide::Everything(_), _) => return Ok(None),
        };
        let own = blake3::hash(&text);
        *rules = if is_nested { Rules::none() } else { rules.clone() }.with(path, text);
        let digest =
            |outer: Hash| [&outer.as_bytes()[..], &own.as_bytes()[..], &[u8::from(is_nested)][..]].concat();
        job.rules = job.rules.map(|outer| blake3::hash(&digest(outer)));
        Ok(is_present.then_some(own))
    }

    /// For a directory in one that has the `outer` guide, and that `listing`. `then` is what a checkpoint has there.
    pub(super) fn guide_for(
        &self,
        path: &Path,
        outer: &Guide,
        then: Option<&Node>,
        listing: &mut Listing,
    ) -> Result<Guide, Reason> {
        if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().count() >= MAX_DEPTH {
            return Err(Reason::TooDeep);
        }
        let tree = then.filter(|it| it.is_directory()).and_then(Node::object).copied();
        match outer {
            _ if path.file_name().is_some_and(is_repository) => Ok(Guide::Everything(tree)),
            Guide::Present(rules) if rules.ignore_directory(path) => {
                let is_tracked = self.tracked.contains(&self.contents.workspace.access, path);
                listing.matched.extend(path.file_name().map(|name| (name.to_owned(), is_tracked)));
                if is_tracked { Ok(outer.clone()) } else { Err(Reason::Ignored) }
            }
            Guide::Present(_) => Ok(outer.clone()),
            Guide::Recorded(_, rules) if then.is_none() && rules.ignore_directory(path) => {
                Err(Reason::Ignored)
            }
            Guide::Recorded(_, rules) if then.is_none() || tree.is_some() => {
                Ok(Guide::Recorded(tree, rules.clone()))
            }
            _ => Ok(Guide::Everything(tree)),
        }
    }
}
