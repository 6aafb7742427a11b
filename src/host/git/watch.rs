//! Reports what a sandbox planted for the host's git.
//!
//! A mount can protect only a path that exists, and making placeholders would litter the project. So
//! what does not exist yet is looked for after each command.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::UserConfig;
use super::survey::{Hazard, Survey, Surveyor};
use crate::policy::paths::Untrusted;

/// File times may tick this coarsely, so a younger stamp could stay the same through another change.
const CLOCK_TICK: Duration = Duration::from_millis(20);
const MAX_WARNINGS: usize = 10;

/// A file's inode and the time of its last change, or `None` if it is missing.
type Stamp = Option<(u64, Duration)>;

pub(crate) struct Watch {
    workspace: PathBuf,
    user: UserConfig,
    writable: Untrusted,
    hazards: BTreeMap<Hazard, blake3::Hash>,
    /// While these hold, a new survey would find the same. `None` if they are too young to tell.
    stamps: Option<Vec<(PathBuf, Stamp)>>,
}

impl Watch {
    /// Also returns the paths that should be read-only.
    pub fn start(workspace: &Path, user: UserConfig, writable: Untrusted) -> (Self, BTreeSet<PathBuf>) {
        let mut watch =
            Self { workspace: workspace.to_owned(), user, writable, hazards: BTreeMap::new(), stamps: None };
        let survey = watch.survey();
        watch.hazards = survey.hazards;
        (watch, survey.sensitive)
    }

    fn survey(&mut self) -> Survey {
        let settled =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(CLOCK_TICK);
        let survey = Surveyor::survey(&self.workspace, &self.user, &self.writable);
        let stamps: Vec<_> = survey.consulted.iter().map(|path| (path.clone(), stamp(path))).collect();
        let reliable = stamps.iter().filter_map(|(_, stamp)| *stamp).all(|(_, changed)| changed < settled);
        self.stamps = reliable.then_some(stamps);
        survey
    }

    /// Whether a [`Self::check`] is sure to find nothing. This is cheap.
    pub fn is_current(&self) -> bool {
        self.stamps.as_ref().is_some_and(|stamps| stamps.iter().all(|(path, old)| stamp(path) == *old))
    }

    /// A warning for each file that has gained something since the last call.
    pub fn check(&mut self) -> Vec<String> {
        let hazards = self.survey().hazards;
        let mut planted = BTreeMap::<&Path, Vec<&str>>::new();
        for ((file, what), _) in
            hazards.iter().filter(|(hazard, digest)| self.hazards.get(hazard) != Some(digest))
        {
            planted.entry(file.strip_prefix(&self.workspace).unwrap_or(file)).or_default().push(what);
        }
        let mut warnings: Vec<String> = (planted.iter().take(MAX_WARNINGS))
            .map(|(file, what)| {
                let more = if what.len() > MAX_WARNINGS { ", and more" } else { "" };
                format!(
                    "{} changed ({}{more}). Git on the host would obey it, outside the sandbox: check it \
                     before running git there",
                    file.display(),
                    what[..what.len().min(MAX_WARNINGS)].join(", ")
                )
            })
            .collect();
        if planted.len() > MAX_WARNINGS {
            warnings.push(format!(
                "{} more files that the host's git obeys changed",
                planted.len() - MAX_WARNINGS
            ));
        }
        self.hazards = hazards;
        warnings
    }
}

fn stamp(path: &Path) -> Stamp {
    let metadata = path.metadata().ok()?;
    Some((metadata.ino(), Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32)))
}
