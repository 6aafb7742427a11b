//! Applies to toolchains and caches those globs of `--hide` that name a place on the host.

use std::path::{Path, PathBuf};

use crate::host::children;
use crate::host::toolchains::Exposure;
use crate::policy::hide::{Glob, Hide};

/// Returns a warning for each toolchain that goes, since a namesake of its programs may run in their place.
pub(super) fn leave_out(exposure: &mut Exposure, hide: &Hide, host_home: &Path) -> Vec<String> {
    // One that starts with a wildcard means the top of a root.
    let names_place = |glob: &&Glob| {
        let from_top = glob.text.strip_prefix('/').is_some_and(|rest| !rest.starts_with('*'));
        from_top || glob.text.starts_with("~/")
    };
    let globs = Vec::from_iter(hide.globs.iter().filter(names_place));
    if globs.is_empty() {
        return Vec::new();
    }
    let is_hidden = |path: &Path| {
        let is_match = |it: &Path| globs.iter().any(|glob| glob.matches(it, it != path || path.is_dir()));
        // `/home` and `/var` mean a root's own, if they are on the way to the user's home.
        path.ancestors().take_while(|it| !host_home.starts_with(it) || *it == host_home).any(is_match)
    };
    exposure.settings.retain(|name, _| !is_hidden(&host_home.join(name)));
    exposure.caches.retain(|it| !is_hidden(&it.real) && !it.targets.iter().any(|it| is_hidden(it)));
    // One that is a toolchain's directory too is covered as that, below.
    for cache in exposure.caches.iter_mut().filter(|it| !exposure.binds.contains_key(&it.real)) {
        for target in &cache.targets {
            let found = matches_below(&globs, target, &cache.real);
            cache.masks.extend(found.into_iter().map(|path| (path, None)));
        }
    }
    exposure.binds.retain(|inside, source| {
        if is_hidden(&source.real) || source.links.iter().any(|link| is_hidden(&link.path)) {
            return false;
        }
        let found = matches_below(&globs, &source.real, &source.real);
        // A path can be covered only where it appears under its own name.
        let can_cover = found.is_empty() || *inside == source.real;
        exposure.hidden.extend(found);
        can_cover
    });
    exposure.scrubbed.retain(|path, _| !is_hidden(path));
    let warning = |root: &PathBuf| {
        format!("--hide leaves out {}, so another version may run in its place", root.display())
    };
    let warnings = exposure.found.keys().filter(|it| is_hidden(it)).map(warning).collect();
    exposure.found.retain(|root, _| !is_hidden(root));
    warnings
}

/// What matches in the directory `real`, if that is known as `named`.
fn matches_below(globs: &[&Glob], named: &Path, real: &Path) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), vec![(named.to_owned(), real.to_owned())]);
    while let Some((named, real)) = pending.pop() {
        if !globs.iter().any(|glob| glob.may_match_below(&named)) {
            continue;
        }
        for child in children(&real) {
            let name = named.join(child.file_name().unwrap_or_default());
            let is_directory = child.is_dir();
            if globs.iter().any(|glob| glob.matches(&name, is_directory)) {
                found.push(child);
            } else if is_directory && !child.is_symlink() {
                pending.push((name, child));
            }
        }
    }
    found
}
