//! Policies with one more grant, to try a flag out before a hint names it. No sandbox is started from one.

use std::path::Path;

use super::Policy;
use super::grants::grant;

impl Policy {
    /// `None` if the flag would be refused, or would not reach this sandbox.
    pub fn try_root(&self, path: &Path, is_writable: bool) -> Option<Self> {
        let root = grant(if is_writable { "--writable-root" } else { "--readable-root" }, path).ok()?;
        self.refuse_planted_link(&root).ok()?;
        let mut policy = Self { hide: Default::default(), ..self.clone() };
        // A launched sandbox may only read a root that overlaps the server's workspace.
        let overlaps =
            |other: &std::path::PathBuf| other.starts_with(&root.real) || root.real.starts_with(other);
        match is_writable {
            true if self.workspace.is_none() && self.written_by_others.iter().any(overlaps) => return None,
            true => policy.writable_roots.push(root),
            false => policy.readable_roots.push(root),
        }
        Some(policy)
    }

    pub fn try_toolchains(&self) -> Self {
        Self { toolchains: true, hide: Default::default(), ..self.clone() }
    }
}
