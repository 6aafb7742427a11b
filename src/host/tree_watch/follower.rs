//! A watch's thread. It empties the kernel's queue, and finds out which of the opened files have no writer.
//!
//! So a search or a build that reads the whole tree neither overflows the queue nor slows the next scan.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;

use super::Shared;
use super::state::Handle;
use crate::host::confined::open_at;
use crate::host::sys;
use crate::sync::lock;

/// Lets events gather, and the kernel merge them. By default the queue holds 16,384.
const PAUSE: Duration = Duration::from_millis(5);
/// A file is checked once it has not been opened for this long, so as to stay out of its user's way.
const REST: Duration = Duration::from_millis(100);
/// Of one file between two scans. A check opens it, so two processes' watches could keep each other busy.
const MAX_CHECKS: u8 = 8;
const CHECKED_AT_ONCE: usize = 64;

pub(super) fn follow(shared: &Shared) {
    let mut last_round = Instant::now();
    loop {
        let has_unchecked = {
            let mut state = lock(&shared.state);
            if state.has_ended() {
                return;
            }
            state.catch_up(&shared.group);
            !state.unchecked.is_empty()
        };
        if has_unchecked && last_round.elapsed() >= REST {
            rested(shared).chunks(CHECKED_AT_ONCE).for_each(|files| check(shared, files));
            last_round = Instant::now();
        }
        std::thread::sleep(PAUSE);
        let mut sources =
            [PollFd::new(&shared.group, PollFlags::IN), PollFd::new(&shared.wake, PollFlags::IN)];
        let timeout = Timespec::try_from(REST).ok().filter(|_| has_unchecked);
        // After a failure, looking too often does no harm.
        let _ = rustix::event::poll(&mut sources, timeout.as_ref());
        let _ = rustix::io::read(&shared.wake, &mut [0u8; 8][..]);
    }
}

/// Takes the files whose turn it is.
fn rested(shared: &Shared) -> Vec<Handle> {
    let (mut state, now) = (lock(&shared.state), Instant::now());
    let due = state.unchecked.extract_if(|_, opened| now.saturating_duration_since(*opened) >= REST);
    let mut files: Vec<Handle> = due.map(|(file, _)| file).collect();
    state.unchecked.shrink_to_fit();
    files.retain(|file| state.checks.get(file).is_none_or(|checks| *checks < MAX_CHECKS));
    files
}

/// Whoever opened a file before the second look at the queue is a writer still, or has been heard closing it.
/// Whoever opens it later is heard of anew. So that look may drop the events of our own opening.
fn check(shared: &Shared, files: &[Handle]) {
    let paths: Vec<(&Handle, Arc<Path>)> = {
        let mut state = lock(&shared.state);
        if state.has_ended() {
            return;
        }
        state.catch_up(&shared.group);
        let resting = files.iter().filter(|file| !state.unchecked.contains_key(*file));
        resting.filter_map(|file| Some((file, state.paths.get(file)?.clone()))).collect()
    };
    let open = |file: &Handle, path: &Path| {
        let (opened, _) = open_at(&shared.top, path, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
        sys::file_handle(opened.as_fd(), c"").is_ok_and(|(it, _)| it[..] == file[..]).then_some(opened)
    };
    let mut opened: Vec<(&Handle, OwnedFd)> =
        paths.iter().filter_map(|(file, path)| Some((*file, open(file, path)?))).collect();
    {
        let mut state = lock(&shared.state);
        state.catch_up(&shared.group);
        for &(file, _) in &opened {
            state.unchecked.remove(file);
            let checks = state.checks.entry(Arc::clone(file)).or_default();
            *checks = checks.saturating_add(1);
        }
    }
    opened.retain(|(_, it)| matches!(sys::has_writer(it), Ok(false)));
    let mut state = lock(&shared.state);
    for &(file, _) in &opened {
        if !state.unchecked.contains_key(file) {
            state.opened.remove(file);
        }
    }
}
