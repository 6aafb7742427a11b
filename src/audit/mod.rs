//! The audit log, and the warnings that wait for a caller. The host writes both; no guest has a say.

pub(crate) mod journal;
mod notices;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use serde_json::{Value, json};

use crate::diagnostics::{Diagnostics, Secrets};
use crate::error::{Error, Result, describe, is_unprintable};
use crate::policy::Policy;
use crate::sync::lock;
pub(crate) use notices::Notices;
pub use notices::{Warning, WarningKind};

/// Records nothing unless the policy names a log.
#[derive(Clone, Default)]
pub(crate) struct Audit {
    file: Option<Arc<File>>,
    sandbox: Option<Arc<str>>,
    secrets: Arc<Secrets>,
    /// What `-v` shows of the same sandbox, with or without a log.
    pub diagnostics: Diagnostics,
}

impl Audit {
    pub fn open(policy: &Policy) -> Result<Self> {
        let Some(path) = &policy.audit_log else { return Ok(Self::default()) };
        let file = open_shared(path, policy.untrusted().contains(path)).map_err(|error| {
            Error::invalid(format!(
                "--audit-log {}: {}; name a file that can be appended to",
                path.display(),
                describe(&error)
            ))
        })?;
        Ok(Self { file: Some(file), ..Self::default() }.hiding(&policy.secrets))
    }

    pub fn for_sandbox(policy: &Policy, id: &str) -> Result<Self> {
        let diagnostics = Diagnostics::new(id);
        diagnostics.hide(&policy.secrets);
        diagnostics.hide(policy.env.values().map(|value| value.to_string_lossy()));
        Ok(Self { sandbox: Some(id.into()), diagnostics, ..Self::open(policy)? })
    }

    /// Fails as [`Self::open`] would, but makes no file and wakes no pipe's reader.
    pub fn check(policy: &Policy) -> Result<()> {
        let is_writable = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
        let has_no_effect = |log: &PathBuf| match log.metadata() {
            Ok(found) => found.is_file() || found.is_dir(),
            Err(_) => !log.is_symlink() && !log.parent().is_some_and(is_writable),
        };
        if policy.audit_log.as_ref().is_some_and(has_no_effect) {
            Self::open(policy).map(drop)
        } else {
            Ok(())
        }
    }

    pub fn is_on(&self) -> bool {
        self.file.is_some()
    }

    /// Keeps these values out of the log too, wherever they turn up.
    pub fn hiding(&self, values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut secrets = Secrets::clone(&self.secrets);
        secrets.add(values);
        Self { secrets: secrets.into(), ..self.clone() }
    }

    /// Callers record before they act, and do not act if this fails.
    pub fn record(&self, event: &str, fields: impl FnOnce() -> Value) -> Result<()> {
        self.file.as_deref().map_or(Ok(()), |file| self.write(file, event, fields()))
    }

    fn write(&self, mut file: &File, event: &str, fields: Value) -> Result<()> {
        let mut record = json!({"time": format!("{:.3}", jiff::Timestamp::now()), "event": event});
        if let Some(sandbox) = &self.sandbox {
            record["sandbox"] = sandbox.as_ref().into();
        }
        if let Value::Object(fields) = fields {
            for (name, mut value) in fields {
                if name != "decision" {
                    self.redact(&mut value);
                }
                record[name] = value;
            }
        }
        let mut line = String::new();
        for character in record.to_string().chars() {
            match character {
                // JSON lets some of these stand, and a terminal that shows the log would obey them.
                _ if is_unprintable(character) => line += &format!("\\u{:04x}", u32::from(character)),
                _ => line.push(character),
            }
        }
        // One write, so that the lines of several processes do not mix.
        file.write_all((line + "\n").as_bytes()).map_err(|error| {
            Error::io("write the audit log", error).advise("nothing is done unrecorded, so make room for it")
        })
    }

    fn redact(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.secrets.redact(text),
            Value::Array(values) => values.iter_mut().for_each(|value| self.redact(value)),
            Value::Object(fields) => fields.values_mut().for_each(|value| self.redact(value)),
            _ => {}
        }
    }
}

/// All of a process's sandboxes write through one descriptor.
fn open_shared(path: &Path, is_untrusted: bool) -> std::io::Result<Arc<File>> {
    static OPEN: Mutex<Vec<(PathBuf, Weak<File>)>> = Mutex::new(Vec::new());
    let mut open = lock(&OPEN);
    open.retain(|(_, file)| file.strong_count() > 0);
    if let Some(file) = open.iter().find(|(known, _)| known == path).and_then(|(_, file)| file.upgrade()) {
        return Ok(file);
    }
    // An earlier sandbox may have left a link or a pipe at that name.
    let wary = if is_untrusted { libc::O_NOFOLLOW | libc::O_NONBLOCK } else { 0 };
    let file = Arc::new(File::options().append(true).create(true).mode(0o600).custom_flags(wary).open(path)?);
    if is_untrusted && !file.metadata()?.is_file() {
        return Err(std::io::Error::other("not a regular file"));
    }
    open.push((path.to_owned(), Arc::downgrade(&file)));
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_wherever_and_however_it_is_written() {
        let mut fields = json!({"argv": ["é TOKEN-1 token-12", {"x": "a token-1.example"}], "short": "1"});
        Audit::default().hiding(["Token-1", "token-12", "1"]).redact(&mut fields);
        assert_eq!(
            fields,
            json!({"argv": ["é [redacted] [redacted]", {"x": "a [redacted].example"}], "short": "1"})
        );
    }
}
