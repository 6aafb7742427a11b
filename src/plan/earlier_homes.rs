//! Release 0.1.0 gave a workspace a home for each set of grants. This makes the last used its one home.
//!
//! Such a home has only its name to say whose it is: the workspace's last component, and a digest of the grants.
//! A home may hold tokens, so only one whose digest proves it to be this workspace's is adopted.
//!
//! Homes are only renamed, so a kill at any point loses none, and the next start finishes the work.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::home::{Grant, Grants, IN_PLACE, READ_ONLY, is_about_place, name_for};
use crate::error::{Error, Result};
use crate::host::random_hex;
use crate::host::store::Store;

/// What could be on or off for a writable workspace.
const SWITCHES: [&str; 5] = ["git-read-only", "git-write", "no-toolchains", "network", "allow-root"];
/// Up to this many hosts, roots and variables are tried in every combination, and more only all together.
const MAX_COMBINED: usize = 5;

/// Gives the last used of a workspace's homes the name `own`, and returns what the user should hear of that.
/// Call it under [`Store::lock_homes`].
pub(super) fn adopt(store: &Store, workspace: &Path, grants: &Grants, own: &str) -> Result<Option<String>> {
    let mut homes = store.homes_labelled_like(own);
    homes.retain(|home| !home.is_claimed);
    if homes.iter().all(|home| home.name == own) {
        return Ok(None);
    }
    let known = known_names(workspace, grants);
    homes.retain(|home| known.get(&home.name) != Some(&false));
    // Of two that were used at the same time, the one that needs no renaming.
    homes.sort_by_key(|home| std::cmp::Reverse((home.last_used, home.name == own)));
    let proved = homes.iter().position(|home| known.contains_key(&home.name));
    let adopted = proved.map(|at| homes.remove(at));

    if let Some(adopted) = adopted.as_ref().filter(|it| it.name != own) {
        let rename = |from: &str, to: &str| {
            fs::rename(store.home(from), store.home(to))
                .map_err(|error| Error::io(format!("rename {}", store.home(from).display()), error))
        };
        if let Some(displaced) = homes.iter_mut().find(|home| home.name == own) {
            let label = own.rsplit_once('-').map_or(own, |(label, _)| label);
            displaced.name = format!("{label}-{}", random_hex(12)?);
            rename(own, &displaced.name)?;
        }
        rename(&adopted.name, own)?;
    }
    let others = Vec::from_iter(homes.iter().map(|home| home.name.as_str())).join(", ");
    let which = match proved {
        Some(0) => "the one that it used last",
        Some(_) => "the last used of those known to be its own, though a newer one may be its own too",
        None => "a new one",
    };
    let news = format!("this workspace now has one home, whatever its flags: {which}");
    Ok(match others.is_empty() {
        true => adopted.filter(|it| it.name != own).map(|_| news),
        false => Some(format!(
            "{news}; other homes of a directory of this name are kept, and --home NAME uses one (last used \
             first): {others}"
        )),
    })
}

/// The names that the workspace's homes have with some of these grants and any switches. Each comes with whether
/// it may be adopted, which a read-only run's and another isolation level's may not.
fn known_names(workspace: &Path, grants: &Grants) -> BTreeMap<String, bool> {
    let switch = |name: &'static str| -> Grant { (name, Default::default()) };
    let (mut place, mut listed): (Grants, Grants) = grants.iter().cloned().partition(is_about_place);
    let is_in_place = place.remove(&switch(IN_PLACE));
    listed.retain(|(kind, _)| !SWITCHES.contains(kind));
    let mut options: Vec<Vec<Grant>> = match listed.len() {
        ..=MAX_COMBINED => listed.into_iter().map(|grant| vec![grant]).collect(),
        _ => vec![listed.into_iter().collect()],
    };
    options.extend(SWITCHES.into_iter().chain([READ_ONLY, IN_PLACE]).map(|name| vec![switch(name)]));
    let variant = |bits: u32| {
        let chosen = options.iter().enumerate().filter(|(at, _)| bits & (1 << at) != 0);
        let grants: Grants = place.iter().chain(chosen.flat_map(|(_, option)| option)).cloned().collect();
        let is_alike =
            !grants.contains(&switch(READ_ONLY)) && grants.contains(&switch(IN_PLACE)) == is_in_place;
        (name_for(workspace, &grants), is_alike)
    };
    (0..1 << options.len()).map(variant).collect()
}
