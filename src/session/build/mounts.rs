//! The options of `RUN --mount`.
//!
//! A mount is a copy, which the step can write and which goes with it. A build is given no secret, so the optional
//! mounts of `secret` and `ssh` are left out.

use std::collections::HashMap;

use super::syntax::unsupported;
use crate::error::Result;

const OPTIONS: [&str; 19] = [
    "type",
    "target",
    "dst",
    "destination",
    "source",
    "src",
    "from",
    "uid",
    "gid",
    "mode",
    "id",
    "sharing",
    "size",
    "rw",
    "readwrite",
    "ro",
    "readonly",
    "required",
    "env",
];
pub(super) const TARGET: &[&str] = &["target", "dst", "destination"];

/// Its variables are not expanded yet.
pub(super) struct Mount<'a>(HashMap<String, &'a str>);

impl<'a> Mount<'a> {
    /// Quotes may be around it all, or around a value.
    pub fn parse(text: &'a str) -> Self {
        let unquoted = |text: &'a str| text.trim_matches(['"', '\'']);
        let options = text.split(',').map(|option| option.split_once('=').unwrap_or((option, "")));
        Self(options.map(|(name, value)| (unquoted(name).to_lowercase(), unquoted(value))).collect())
    }

    /// The value of an option that has these names.
    pub fn get(&self, names: &[&str]) -> Option<&'a str> {
        names.iter().find_map(|name| self.0.get(*name).copied())
    }

    pub fn kind(&self) -> &'a str {
        self.get(&["type"]).unwrap_or("bind")
    }

    /// A build is given no secret and no SSH agent. BuildKit then leaves such a mount out, unless it is required.
    pub fn is_left_out(&self) -> bool {
        matches!(self.kind(), "secret" | "ssh")
    }

    /// Mounts with the same one share their files.
    pub fn cache_id(&self) -> Option<&'a str> {
        let id = self.get(&["id"]).or(self.get(TARGET)).filter(|_| self.kind() == "cache");
        id.map(|it| it.trim_end_matches('/'))
    }

    pub fn check(&self) -> Result<()> {
        let (kind, is_optional) =
            (self.kind(), matches!(self.get(&["required"]), None | Some("false" | "0")));
        match kind {
            "secret" | "ssh" if !is_optional => {
                return Err(unsupported(&format!("a required `RUN --mount=type={kind}`")));
            }
            "bind" | "cache" | "tmpfs" | "secret" | "ssh" => {}
            _ => return Err(unsupported(&format!("`RUN --mount=type={kind:.40}`"))),
        }
        let unknown = self.0.keys().find(|name| !OPTIONS.contains(&name.as_str()));
        unknown.map_or(Ok(()), |name| Err(unsupported(&format!("a mount's option `{name:.40}`"))))
    }
}
