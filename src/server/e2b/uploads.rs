//! The last step of an upload, in which the guest replaces the file's contents.
//!
//! It does that in place, so that links, owners and open descriptors stay. So nothing may cut that step short, and no
//! two uploads may take it for one file at once.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{RwLock, RwLockWriteGuard};

use crate::error::{Error, Result};
use crate::sandbox::files::streaming::Upload;
use crate::sync::lock;

const SAVE_TIMEOUT: Duration = Duration::from_secs(10);

type Turn = tokio::sync::Mutex<()>;

/// Those of one sandbox.
#[derive(Default)]
pub struct Uploads {
    /// Shared by the uploads that are in their last step.
    saving: Arc<RwLock<()>>,
    /// By the last part of the path, since a directory can have many paths.
    turns: Mutex<HashMap<OsString, Weak<Turn>>>,
}

impl Uploads {
    /// If the caller leaves, the file is either as it was or whole.
    pub(super) async fn finish(&self, upload: Upload, path: &Path) -> Result<()> {
        let turn = self.turn_for(path).lock_owned().await;
        let saving = self.saving.clone().read_owned().await;
        let task = tokio::spawn(async move {
            let _held = (turn, saving);
            upload.finish().await
        });
        task.await.map_err(Error::internal)?
    }

    pub(super) async fn hold(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        tokio::time::timeout(SAVE_TIMEOUT, self.saving.write()).await.ok()
    }

    fn turn_for(&self, path: &Path) -> Arc<Turn> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let known = turns.entry(path.file_name().unwrap_or_default().to_owned()).or_default();
        let turn = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&turn);
        turn
    }
}
