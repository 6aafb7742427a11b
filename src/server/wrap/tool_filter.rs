//! `--allow-tool` and `--deny-tool`.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::{Message, Middleware, Verdict, json};
use crate::error::{Error, Result};

pub(super) struct ToolFilter {
    /// Empty allows all.
    allowed: GlobSet,
    denied: GlobSet,
}

impl ToolFilter {
    pub fn new(allowed: &[String], denied: &[String]) -> Result<Self> {
        // Some servers find a tool whatever its case, so a denial must too.
        Ok(Self {
            allowed: globs("--allow-tool", allowed, false)?,
            denied: globs("--deny-tool", denied, true)?,
        })
    }

    /// The flag that stands against the tool which this object names.
    fn objection(&self, object: &str) -> Option<(String, &'static str)> {
        let name = json::find(object, &["name"]).and_then(json::string);
        let Some(name) = name.filter(|_| !json::is_ambiguous(object, &["name"])) else {
            return Some(("without one clear `name`".into(), "--allow-tool and --deny-tool"));
        };
        let flag = if self.denied.is_match(name.trim()) {
            "--deny-tool"
        } else if !self.allowed.is_empty() && !self.allowed.is_match(&*name) {
            "--allow-tool"
        } else {
            return None;
        };
        Some((format!("`{name:.128}`"), flag))
    }
}

fn globs(flag: &str, patterns: &[String], any_case: bool) -> Result<GlobSet> {
    let failed = |error: globset::Error| {
        let (pattern, cause) = (error.glob().unwrap_or_default(), error.kind());
        Error::invalid(format!("{flag} {pattern}: {cause}; give a tool's name, or a glob such as 'read_*'"))
    };
    let mut set = GlobSetBuilder::new();
    // No tool's name has a comma, so outside a glob's brackets one makes a list.
    let mut depth = 0usize;
    let mut separates = |character| {
        match character {
            '{' | '[' => depth += 1,
            '}' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        character == ',' && depth == 0
    };
    for pattern in patterns.join(",").split(&mut separates).map(str::trim).filter(|_| !patterns.is_empty()) {
        set.add(GlobBuilder::new(pattern).case_insensitive(any_case).build().map_err(failed)?);
    }
    set.build().map_err(failed)
}

impl Middleware for ToolFilter {
    async fn to_server(&self, message: &mut Message) -> Verdict {
        let params =
            (message.method() == Some("tools/call")).then(|| message.raw(&["params"]).unwrap_or("{}"));
        match params.and_then(|params| self.objection(params)) {
            Some((tool, flag)) => {
                Verdict::Refuse(format!("the tool {tool} is not available, because of {flag}"))
            }
            None => Verdict::Pass,
        }
    }

    async fn to_client(&self, message: &mut Message, request: Option<&Message>) -> Verdict {
        const TOOLS: &[&str] = &["result", "tools"];
        if request.and_then(Message::method) != Some("tools/list") {
            return Verdict::Pass;
        }
        let Some(tools) = message.raw(TOOLS) else { return Verdict::Pass };
        let mut kept = String::new();
        let listed = json::items(tools, |tool| {
            if self.objection(tool).is_none() {
                kept.extend([if kept.is_empty() { "" } else { "," }, tool]);
            }
        });
        if listed.is_err() || message.raw(&["result"]).is_some_and(|it| json::is_ambiguous(it, &["tools"])) {
            return Verdict::Refuse("the server's `tools` is not one list, so none can be hidden".into());
        }
        message.edit(TOOLS, Some(&format!("[{kept}]")));
        Verdict::Pass
    }
}
