//! The agent's settings and instructions: the user's without their keys, laid over what the agent has saved itself.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, OFlags};
use serde_json::{Map, Value};

use super::Furnisher;
use crate::error::{Error, Result};
use crate::host::agent::document::{self, lay_over};
use crate::host::agent::scrub::Scrubber;
use crate::host::clients::SETTINGS_FILES;
use crate::host::confined::{kind, open_at};
use crate::host::hidden::is_tracked;
use crate::plan::{Access, Mount, Source, Storage, Workspace};
use crate::policy::SandboxMode;
use crate::policy::agent::SettingsFile;

/// All of a home's files reach the guest in one frame of 8 MiB.
const MAX_BYTES: usize = 1 << 20;
/// In the home: what was last taken from each of the user's files, so that a setting can be taken back.
const LAST_TAKEN: &str = ".tideyard/agent";

/// For a path on which a sandbox may have put a link, or something huge.
fn read_plain(path: &Path) -> Option<Vec<u8>> {
    let (file, status) = open_at(CWD, path, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
    let mut bytes = Vec::new();
    (kind(&status) == FileType::RegularFile).then_some(())?;
    File::from(file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// What to write to the sandbox's own file, if anything, and to the record of what was taken.
struct Update {
    own: Option<String>,
    record: Option<String>,
}

impl Update {
    fn new(name: &Path, own: Option<Vec<u8>>, record: Option<Vec<u8>>, taken: &Value) -> Result<Self> {
        let last = record.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or(document::empty(name));
        let record = (last != *taken).then(|| taken.to_string());
        // To replace a file that the agent has grown past the limit would lose all that it has saved there.
        if own.as_ref().is_some_and(|it| it.len() > MAX_BYTES)
            || *taken == document::empty(name) && record.is_none()
        {
            return Ok(Self { own: None, record: None });
        }
        let old = own.and_then(|it| document::parse(name, &it).ok());
        let mut new = old.clone().unwrap_or_default();
        document::remove_dropped(&mut new, &last, taken);
        lay_over(&mut new, taken);
        let own = (old.as_ref() != Some(&new)).then(|| document::print(name, &new)).transpose();
        let own = own.map_err(|cause| Error::invalid(format!("{}: {cause}", name.display())))?;
        Ok(Self { own, record })
    }
}

fn record_name(name: &Path) -> PathBuf {
    format!("{}.taken", name.to_string_lossy().replace('/', "%")).into()
}

impl Furnisher<'_> {
    pub(super) fn add_settings(&mut self) -> Result<()> {
        let profile = &self.agent.profile;
        for (pattern, rules) in &profile.settings {
            for name in self.files.matching(pattern) {
                self.add_settings_file(&name, rules)?;
            }
        }
        for (name, text) in &profile.files {
            if let Some(text) = self.fill(text) {
                self.write(name.path(), text);
                self.written.push(name.path().into());
            }
        }
        self.add_instructions()
    }

    fn add_settings_file(&mut self, name: &Path, rules: &SettingsFile) -> Result<()> {
        self.written.push(name.into());
        let mut taken = self.chosen_part(self.files.read(name)?.unwrap_or(document::empty(name)), rules);
        self.named.extend(self.files.scripts_in("", &taken));
        let mut scrubber = Scrubber::new(self.policy);
        scrubber.settings(&mut taken);
        let has_key = self.fill("{key}").is_some();
        let layers =
            [(&rules.with_login, self.agent.has_login), (&rules.with_key, has_key), (&rules.set, true)];
        let lacking =
            Vec::from_iter(rules.unless.iter().map(|(key, layer)| (layer, taken.get(key).is_none())));
        for (layer, _) in
            lacking.into_iter().chain(layers).filter(|(layer, applies)| *applies && !layer.is_empty())
        {
            lay_over(&mut taken, &self.filled_fields(layer));
        }
        self.require_small(name, taken.to_string().len())?;

        let record = Path::new(LAST_TAKEN).join(record_name(name));
        let read = |name: &Path| read_plain(&self.plan.source_of(&self.plan.home)?.join(name));
        let update = Update::new(name, read(name), read(&record), &taken)?;
        if let Some(text) = update.record {
            self.write(&record, text);
            self.report_withheld(&self.files.place(name), scrubber);
        }
        update.own.into_iter().for_each(|text| self.write(name, text));
        Ok(())
    }

    fn report_withheld(&mut self, file: &Path, scrubber: Scrubber<'_>) {
        if let Some(names) = crate::checkpoint::report::listed(scrubber.withheld.iter()) {
            self.plan.warnings.push(format!(
                "left out of {}, as possible keys: {names}; --secret NAME@HOST or --env NAME=VALUE gives one back",
                file.display()
            ));
        }
        if let Some(names) = crate::checkpoint::report::listed(scrubber.for_gateway.iter()) {
            self.plan.warnings.push(format!(
                "left out of {}, since Tideyard makes the sandbox's connections: {names}; export them in your shell for it",
                file.display()
            ));
        }
    }

    fn require_small(&self, name: &Path, bytes: usize) -> Result<()> {
        match bytes > MAX_BYTES {
            true => Err(Error::invalid(format!(
                "{} is larger than the limit of 1 MiB",
                self.files.place(name).display()
            ))),
            false => Ok(()),
        }
    }

    fn chosen_part(&self, mut whole: Value, rules: &SettingsFile) -> Value {
        for path in rules.without.iter().map(|it| Vec::from_iter(it.split('/').map(String::from))) {
            let (dropped, kept) = (
                document::nested(&path, Value::Null),
                document::nested(&path[..path.len() - 1], Value::Null),
            );
            document::remove_dropped(&mut whole, &dropped, &kept);
        }
        let Some(only) = &rules.only else { return whole };
        let mut part = Value::from(Map::new());
        for path in only {
            // The user's file knows the workspace by its path on the host.
            let spell = |workspace: &Path| {
                Vec::from_iter(
                    path.split('/').map(|it| it.replace("{workspace}", &workspace.to_string_lossy())),
                )
            };
            if let Some(value) = document::find(&whole, spell(&self.plan.host_workdir)) {
                lay_over(&mut part, &document::nested(&spell(&self.plan.workdir), value.clone()));
            }
        }
        part
    }

    /// Without the fields that have a blank which cannot be filled.
    fn filled_fields(&self, fields: &Map<String, Value>) -> Value {
        Map::from_iter(fields.iter().filter_map(|(name, it)| Some((self.fill(name)?, self.filled(it)?))))
            .into()
    }

    fn filled(&self, value: &Value) -> Option<Value> {
        match value {
            Value::String(text) => self.fill(text).map(Value::from),
            Value::Array(items) => items.iter().map(|it| self.filled(it)).collect(),
            Value::Object(fields) => Some(self.filled_fields(fields)),
            other => Some(other.clone()),
        }
    }

    /// The note goes at the end of the one file that the agent reads.
    fn add_instructions(&mut self) -> Result<()> {
        let names = &self.agent.profile.instructions;
        let mut note = self.fill(include_str!("note.md"));
        for (at, name) in names.iter().map(|it| it.path()).enumerate() {
            self.written.push(name.into());
            let users = self.files.read(name)?;
            let users = users.as_ref().and_then(Value::as_str).map(str::trim_end).filter(|it| !it.is_empty());
            if users.is_some() || at + 1 == names.len() {
                let users =
                    users.map(|text| Scrubber::new(self.policy).prose(text) + "\n\n").unwrap_or_default();
                self.require_small(name, users.len())?;
                self.named.extend(self.files.imports_of(name));
                self.write(name, users + &note.take().unwrap_or_default());
                break;
            }
            // The user may have had it at an earlier start, and the agent would go on reading that copy.
            if let Some(home) = self.plan.source_of(&self.plan.home)
                && read_plain(&home.join(name)).is_some()
            {
                self.write(name, String::new());
            }
        }
        Ok(())
    }

    /// Each copy lies beside the home. A file that git tracks gets none, since a commit would then hold the copy.
    /// The agent's own are writable. Those of other agents and of editors get one only if they hold a key.
    pub(super) fn copy_project_settings(&mut self, storage: &Storage) -> Result<()> {
        let is_writable =
            self.plan.workspace == Workspace::Mounted && self.policy.mode == SandboxMode::WorkspaceWrite;
        let home = self.plan.source_of(&self.plan.home).filter(|_| is_writable);
        let Some(directory) = home.map(|it| it.with_file_name("project")) else { return Ok(()) };
        let agent = self.agent;
        let own = Vec::from_iter(agent.profile.project_settings.iter().map(|it| it.path()));
        let others = SETTINGS_FILES.iter().map(|it| Path::new(*it)).filter(|it| !own.contains(it));
        for name in own.iter().copied().chain(others) {
            let (original, is_own) = (self.plan.host_workdir.join(name), own.contains(&name));
            let Some(mut taken) = read_plain(&original).and_then(|it| document::parse(name, &it).ok()) else {
                continue;
            };
            let (mut scrubber, before) = (Scrubber::new(self.policy), taken.clone());
            scrubber.settings(&mut taken);
            // A key that the sandbox has a placeholder for is replaced, and not withheld.
            if !is_own && scrubber.withheld.is_empty() && !scrubber.finds_key_in(&before.to_string()) {
                continue;
            }
            let is_named = self
                .policy
                .roots()
                .skip(1)
                .any(|it| original.starts_with(&it.real) && it.real.starts_with(&self.plan.host_workdir));
            let is_hidden =
                crate::host::hidden::Finder::new(self.plan.hidden.clone()).hides(&original, false);
            if is_named || is_hidden || is_tracked(&original) {
                continue;
            }

            let record = directory.join(record_name(name));
            let path = record.with_extension("");
            let update = Update::new(name, read_plain(&path), read_plain(&record), &taken)?;
            if update.record.is_some() {
                self.report_withheld(&original, scrubber);
            }
            let first = || (!path.exists()).then(|| document::print(name, &taken).ok()).flatten();
            storage.make(&directory)?;
            storage.write(&path, update.own.or_else(first))?;
            storage.write(&record, update.record)?;
            self.plan.view.protect(&original);
            let access = if is_own { Access::Write } else { Access::ReadAsOwner };
            let source = Source::Host { path, is_directory: false, access };
            self.covers.push(Mount { target: self.plan.inside(&original), source });
        }
        Ok(())
    }
}
