//! The modules that each Python context has imported before its first cell.

use super::{Settings, distinct};
use crate::error::{Error, Result};

/// A dotted name, as `import` takes it.
pub(super) fn module_name(text: &str) -> std::result::Result<String, String> {
    let is_identifier = |part: &str| {
        part.starts_with(|it: char| !it.is_numeric())
            && part.chars().all(|it| it.is_alphanumeric() || it == '_')
    };
    match text.split('.').all(is_identifier) {
        true => Ok(text.into()),
        false => Err("name one module as `import` does, such as matplotlib.pyplot".into()),
    }
}

pub(super) fn modules(settings: &Settings) -> Result<Vec<String>> {
    let check = |name: &String| {
        module_name(name)
            .map_err(|reason| Error::invalid(format!("--preload cannot be {name:.64?}: {reason}")))
    };
    let names = distinct(&settings.preload).iter().map(check).collect::<Result<_>>()?;
    Ok(if settings.no_preload == Some(true) { Vec::new() } else { names })
}
