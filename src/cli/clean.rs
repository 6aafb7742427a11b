//! `tideyard clean`

use std::time::Duration;

use super::{print, say};
use crate::checkpoint::{Pruned, prune};
use crate::error::{Error, Result, printable};
use crate::host::store::{Store, last_use, remove_unless_leased};
use crate::policy::units;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Also delete the lasting homes, named ones too
    #[arg(long)]
    homes: bool,

    /// Also delete the logins that agents have made in sandboxes
    #[arg(long)]
    logins: bool,

    /// Also delete volumes
    #[arg(long)]
    volumes: bool,

    /// Also delete checkpoints, of every workspace
    #[arg(long)]
    checkpoints: bool,

    /// Also delete container images, snapshots among them, and the cached steps of builds
    #[cfg(feature = "images")]
    #[arg(long)]
    images: bool,

    /// Also delete the sandboxes that `serve` has stored, paused ones too
    #[cfg(feature = "serve")]
    #[arg(long)]
    sandboxes: bool,

    /// Delete only what has not been used for this long, and checkpoints that are this old, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = units::age)]
    older_than: Option<Duration>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let store = Store::locate()?;
    let named = [("homes", args.homes), ("logins", args.logins), ("volumes", args.volumes)]
        .into_iter()
        .filter(|(_, named)| *named);
    let stored = named.map(|(kind, _)| store.stored(kind)).collect::<Result<Vec<_>>>()?;
    let (mut report, mut failures) = (String::new(), Vec::new());
    // A running Tideyard's scratch space is no news.
    let lasting = store.package_entries().chain(stored.into_iter().flatten());
    for (path, is_stored) in store.scratch_areas().map(|it| (it, false)).chain(lasting.map(|it| (it, true))) {
        let age = last_use(&path).and_then(|used| used.elapsed().ok());
        if args.older_than.is_some_and(|limit| age.unwrap_or_default() < limit) {
            continue;
        }
        let shown = printable(&path.to_string_lossy());
        match remove_unless_leased(&path) {
            Ok(true) => report += &format!("removed {shown}\n"),
            Ok(false) if is_stored => report += &format!("kept {shown}: it is in use\n"),
            Ok(false) => {}
            Err(error) => failures.push(Error::io(format!("remove {shown}"), error)),
        }
    }
    for path in if args.checkpoints { store.stored("checkpoints")? } else { Vec::new() } {
        let shown = printable(&path.to_string_lossy());
        match prune(&path, args.older_than) {
            Ok(Pruned::All) => report += &format!("removed {shown}\n"),
            Ok(Pruned::Some(names)) => {
                report.extend(names.iter().map(|it| format!("removed {it} from {shown}\n")))
            }
            Ok(Pruned::InUse) => report += &format!("kept {shown}: it is in use\n"),
            Err(error) => failures.push(error),
        }
    }
    #[cfg(feature = "serve")]
    match crate::server::e2b::state::clean(&store, args.sandboxes, args.older_than) {
        Ok(removed) => {
            report.extend(removed.iter().map(|it| format!("removed {}\n", printable(&it.to_string_lossy()))))
        }
        Err(error) => failures.push(error),
    }
    #[cfg(feature = "images")]
    match super::images::clean(&store, args.images, args.older_than) {
        Ok(lines) => report += &lines,
        Err(error) => failures.push(error),
    }
    print(if report.is_empty() && failures.is_empty() { "nothing to remove\n" } else { &report })?;
    let last = failures.pop();
    failures.iter().for_each(say);
    last.map_or(Ok(0), Err)
}
