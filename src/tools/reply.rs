//! A tool's result, as JSON and as text.

use serde::Serialize;
use serde_json::Value;

use super::{Image, ToolOutput};
use crate::error::{Error, Result, printable};

/// A tool's typed result, and the same as text.
pub(super) struct Reply<T> {
    text: String,
    result: T,
    images: Vec<Image>,
    /// Warnings about this call in particular.
    warnings: Vec<String>,
}

impl<T: Serialize> Reply<T> {
    pub fn new(text: impl Into<String>, result: T) -> Self {
        Self { text: text.into(), result, images: Vec::new(), warnings: Vec::new() }
    }

    pub fn with_images(self, images: Vec<Image>) -> Self {
        Self { images, ..self }
    }

    pub fn with_warnings(self, warnings: Vec<String>) -> Self {
        Self { warnings, ..self }
    }

    pub fn into_json(self) -> Result<Reply<Value>> {
        let result = serde_json::to_value(&self.result).map_err(Error::internal)?;
        Ok(Reply { text: self.text, result, images: self.images, warnings: self.warnings })
    }
}

impl Reply<Value> {
    /// `warnings` are the sandbox's, and come before the call's own.
    pub fn render(self, mut warnings: Vec<String>) -> ToolOutput {
        let mut structured = self.result;
        let mut text = self.text;
        warnings.extend(self.warnings.iter().map(|warning| printable(warning)));
        for warning in &warnings {
            text = append_line(text, &format!("warning: {warning}"));
        }
        if !warnings.is_empty() {
            structured["warnings"] = warnings.into();
        }
        ToolOutput { structured, text, images: self.images }
    }
}

pub(super) fn append_line(mut text: String, line: &str) -> String {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text + line
}

/// Paths are shown as text even if they are not UTF-8, since JSON has nothing else.
pub(super) fn shown(path: &std::path::Path) -> String {
    path.to_string_lossy().into_owned()
}

pub(super) fn is_zero(count: &u64) -> bool {
    *count == 0
}
