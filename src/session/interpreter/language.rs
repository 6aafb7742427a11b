//! The languages that a context can have.

use std::fmt;

use super::DEFAULT_CONTEXT;
use crate::error::{Error, Result};

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Language {
    #[default]
    Python,
    JavaScript,
    TypeScript,
    Bash,
    /// The name of a Jupyter kernel or of its language, in lower case. The sandbox may have no such kernel.
    Jupyter(String),
}

impl Language {
    pub fn named(name: &str) -> Result<Self> {
        let name = name.trim().to_lowercase();
        let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"._-+#".contains(&it);
        Ok(match name.as_str() {
            "" | "python" | "python3" | "py" => Self::Python,
            "javascript" | "js" | "node" | "nodejs" => Self::JavaScript,
            "typescript" | "ts" => Self::TypeScript,
            "bash" | "sh" | "shell" => Self::Bash,
            _ if name != DEFAULT_CONTEXT && name.len() <= MAX_NAME_BYTES && name.bytes().all(is_plain) => {
                Self::Jupyter(name)
            }
            _ => {
                return Err(Error::invalid(format!("{name:.64?} is no language"))
                    .advise("give python, javascript, typescript, bash, or the name of a Jupyter kernel"));
            }
        })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Python => "python",
            Self::JavaScript => "javascript",
            Self::TypeScript => "typescript",
            Self::Bash => "bash",
            Self::Jupyter(name) => name,
        }
    }

    /// The context of the cells that name none.
    pub fn default_context(&self) -> &str {
        if *self == Self::Python { DEFAULT_CONTEXT } else { self.name() }
    }

    pub(super) fn runs_on_node(&self) -> bool {
        matches!(self, Self::JavaScript | Self::TypeScript)
    }
}

impl fmt::Display for Language {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
