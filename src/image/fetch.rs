//! Brings an image's missing layers into the store, side by side.
//!
//! Each layer streams through three threads: the download, the decompressor with the hash, and the unpacker.

use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::budget::Budget;
use super::manifest::{Layer, Manifest, spelled};
use super::stream::pipelined;
use super::unpack::Unpacker;
use super::{Image, Images};
use crate::error::{Error, ErrorCode, Result, describe};
use crate::host::ids::IdMap;
use crate::progress::Progress;

const LAYERS_AT_ONCE: usize = 4;
const BAR_WIDTH: u64 = 20;

pub(super) type Blob<'a> = Box<dyn Read + Send + 'a>;

/// One pull or import.
pub(super) struct Fetch {
    pub images: Images,
    pub progress: Progress,
    pub is_cancelled: Arc<AtomicBool>,
}

impl Fetch {
    /// `doing` starts each line of progress, and `open` finds a layer's bytes.
    pub fn store<'a>(
        &self,
        doing: &str,
        manifest: &Manifest,
        open: impl Fn(&Layer) -> Result<Blob<'a>> + Sync,
    ) -> Result<Image> {
        let _writing = self.images.lock_for_writing()?;
        let names: Vec<_> = manifest.layers.iter().map(|it| self.images.layer_name(&it.diff_id)).collect();
        let mut missing: Vec<_> =
            names.iter().zip(&manifest.layers).filter(|it| !self.images.has_layer(it.0)).collect();
        // The largest first, so that none is left to run alone at the end.
        missing.sort_by_key(|(name, layer)| (std::cmp::Reverse(layer.size), *name));
        missing.dedup_by_key(|(name, _)| *name);
        let total = missing.iter().fold(0u64, |sum, (_, layer)| sum.saturating_add(layer.size));
        let (budget, next) = (Budget::new(Some(total), self.is_cancelled.clone()), AtomicUsize::new(0));
        let work = || {
            while let Some((name, layer)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.add_layer(name, layer, &open, &budget)?;
            }
            Ok(())
        };
        let interval = Duration::from_millis(if io::stderr().is_terminal() { 200 } else { 2000 });
        let (failures, failure) = channel();
        std::thread::scope(|scope| {
            for failures in vec![failures; missing.len().min(LAYERS_AT_ONCE)] {
                let (work, budget) = (&work, &budget);
                // Only the first failure is a cause.
                let worker = move || work().map_err(|error| budget.cancel().then(|| failures.send(error)));
                std::thread::Builder::new()
                    .spawn_scoped(scope, worker)
                    .map_err(|it| Error::io("start a thread", it))?;
            }
            loop {
                match failure.recv_timeout(interval) {
                    Ok(error) => return Err(error),
                    Err(RecvTimeoutError::Timeout) => {
                        self.progress.report(bar(doing, budget.packed(), total))
                    }
                    Err(RecvTimeoutError::Disconnected) => return budget.go_on().map_err(|it| unusable(&it)),
                }
            }
        })?;
        self.images.add_unpacked(&manifest.id, manifest.config.clone(), &names)
    }

    fn add_layer<'a>(
        &self,
        name: &str,
        layer: &Layer,
        open: impl Fn(&Layer) -> Result<Blob<'a>>,
        budget: &Budget,
    ) -> Result<()> {
        // Another pull may be at work on it.
        let staged = self.images.stage_as(name)?;
        if self.images.has_layer(name) {
            return Ok(());
        }
        let files = staged.path().join("files");
        let unpack = |tar: &mut _| {
            let mut unpacker = Unpacker::new(&files, budget)?;
            unpacker.add_layer(tar).and_then(|()| unpacker.finish())
        };
        // One byte more, so that a reader which checks a digest at its end gets there.
        let packed = open(layer)?.take(layer.size.saturating_add(1));
        let in_layer = |error| unusable(&error).within(format!("the layer {:.19}", layer.diff_id));
        let (owners, hash) = pipelined(packed, budget, unpack).map_err(in_layer)?;
        if spelled(hash) != layer.diff_id {
            return Err(in_layer(io::Error::new(
                io::ErrorKind::InvalidData,
                "its contents do not match its digest",
            )));
        }
        IdMap::get().give(&files, &owners)?;
        self.images.flush()?;
        self.images.add_layer(&files, name).map(drop)
    }
}

/// Why some bytes could not become files.
pub(crate) fn unusable(error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::FileTooLarge => ErrorCode::TooLarge.because(describe(error)),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Error::invalid(describe(error)),
        io::ErrorKind::Unsupported => ErrorCode::Unsupported.because(describe(error)),
        io::ErrorKind::ConnectionAborted => ErrorCode::BackendUnavailable.because(describe(error)),
        io::ErrorKind::StorageFull => ErrorCode::Io.because(describe(error)).advise(
            "free some space, as with `tideyard clean --images`, which removes snapshots too, or point \
             XDG_DATA_HOME at another disk",
        ),
        _ => ErrorCode::Io.because(describe(error)),
    }
}

fn bar(doing: &str, done: u64, total: u64) -> String {
    let filled = "#".repeat((done.min(total).saturating_mul(BAR_WIDTH) / total.max(1)) as usize);
    format!("{doing}: [{filled:-<0$}] {1} of {2} MB", BAR_WIDTH as usize, done / 1_000_000, total / 1_000_000)
}
