//! The steps that mount a plan's overlays. They are mounted on the stage, which no sandbox can reach, since each shows
//! far more than the caches that are then bound from it.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::failure::SetupError;
use super::step::{Node, Ownership, STAGE, Step};
use super::steps::{READ_ONLY, WRITABLE, c_path, making, on_host};
use crate::host::overlay::sweep_aside;
use crate::plan::Overlay;

/// A command that is over sooner does not wait for the disk.
const SWEEP_DELAY: Duration = Duration::from_millis(200);

pub(super) fn on_stage(path: &str) -> PathBuf {
    Path::new(OsStr::from_bytes(STAGE.to_bytes())).join(path)
}

/// Each overlay's lower directory, and where the child finds the overlay.
pub(super) fn places(overlays: &[Overlay]) -> Vec<(PathBuf, PathBuf)> {
    let place = |(number, it): (usize, &Overlay)| (it.lower.clone(), on_stage(&format!("merged{number}")));
    overlays.iter().enumerate().map(place).collect()
}

pub(super) fn steps(overlays: &[Overlay], supplied: bool) -> Vec<Step> {
    if overlays.is_empty() {
        return Vec::new();
    }
    let each = overlays.iter().enumerate().flat_map(|(number, it)| mount(number, it, supplied));
    [Step::Stage(vec![(c"mode", c"0755".into())])].into_iter().chain(each).chain([Step::Unstage]).collect()
}

fn mount(number: usize, overlay: &Overlay, supplied: bool) -> Vec<Step> {
    let [masks, lower, store, merged] =
        ["masks", "lower", "store", "merged"].map(|it| format!("{it}{number}"));
    let staged = |name: &str| Path::new("/").join(name);
    let mut directories = BTreeSet::from([&masks, &lower, &store, &merged].map(|it| staged(it)));
    let parents = overlay.masks.keys().flat_map(|path| path.ancestors().skip(1));
    directories.extend(parents.map(|it| staged(&masks).join(it).components().collect()));
    let mut steps: Vec<_> = directories.iter().map(|it| making(it, Node::Directory)).collect();
    // These are not optional: a cache must never appear without them.
    for (path, contents) in &overlay.masks {
        let node = contents.clone().map_or(Node::Whiteout, |contents| Node::File { contents, mode: 0o644 });
        steps.push(making(&staged(&masks).join(path), node));
    }
    let bind = |path: &Path, ownership, name: &str, flags| Step::Bind {
        origin: on_host(path, ownership, supplied),
        target: c_path(&staged(name)),
        flags,
    };
    let layers = [on_stage(&masks), on_stage(&lower)].map(PathBuf::into_os_string).join(OsStr::new(":"));
    let options = vec![
        (c"lowerdir", c_path(Path::new(&layers))),
        (c"upperdir", c_path(&on_stage(&store).join("upper"))),
        (c"workdir", c_path(&on_stage(&store).join("work"))),
        // With this the kernel follows no redirect, by which an upper directory could name another lower one.
        (c"userxattr", CString::default()),
        // Otherwise the sandbox's end would sync the whole file system.
        (c"volatile", CString::default()),
    ];
    let optional = [
        bind(&overlay.lower, Ownership::Owner, &lower, READ_ONLY),
        bind(&overlay.store, Ownership::Unchanged, &store, WRITABLE),
        Step::Mount { kind: c"overlay", options, target: c_path(&staged(&merged)), flags: WRITABLE },
    ];
    steps.extend(optional.map(|step| Step::Optional(Box::new(step))));
    steps
}

pub(super) fn sweep_later(overlays: &[Overlay]) {
    for store in overlays.iter().map(|it| it.store.clone()) {
        tokio::spawn(async move {
            tokio::time::sleep(SWEEP_DELAY).await;
            sweep_aside(store, usize::MAX);
        });
    }
}

pub(super) fn warning(failure: SetupError) -> String {
    format!(
        "not all of the host's download caches are shown, since the kernel refused an overlay ({failure}); \
         packages will be downloaded again, unless you grant a cache with --readable-root or --writable-root"
    )
}
