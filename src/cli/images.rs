//! `tideyard images`, `tideyard pull`, and the images' part of `tideyard clean`.

use std::time::Duration;

use super::print;
use crate::error::{ErrorCode, Result, printable};
use crate::host::store::Store;
use crate::image::{Access, Images, Listed};
use crate::policy::image::absolute_reference;
use crate::policy::paths::Untrusted;
use crate::progress::Progress;
#[cfg(feature = "serve")]
use crate::server::e2b::state::needed_images;

#[derive(clap::Args)]
pub(super) struct ListArgs {
    /// Print a JSON array
    #[arg(long, conflicts_with = "remove")]
    json: bool,

    /// Remove the image of this name or id (repeatable)
    #[arg(long, value_name = "REF")]
    remove: Vec<String>,
}

#[derive(clap::Args)]
pub(super) struct PullArgs {
    /// A name such as debian:12, or oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(value_name = "REF", value_parser = absolute_reference)]
    reference: String,
}

#[cfg(not(feature = "serve"))]
fn needed_images(_: &Store) -> Result<std::collections::BTreeSet<String>> {
    Ok(Default::default())
}

pub(super) fn list(args: &ListArgs) -> Result<u8> {
    let store = Store::locate()?;
    let images = Images::open(&store)?;
    for reference in &args.remove {
        let absolute = absolute_reference(reference).unwrap_or_else(|_| reference.clone());
        if !images.remove(&absolute, &|| needed_images(&store))? {
            return Err(ErrorCode::NotFound
                .because(format!("no stored image is named {reference}"))
                .advise("`tideyard images` lists them"));
        }
        print(&format!("removed {}\n", printable(reference)))?;
    }
    match (args.remove.is_empty(), args.json) {
        (false, _) => Ok(0),
        (true, true) => {
            print(&format!("{:#}\n", serde_json::Value::from_iter(images.list()?.iter().map(as_json))))
                .map(|()| 0)
        }
        (true, false) => print(&table(&images.list()?)).map(|()| 0),
    }
}

fn as_json(image: &Listed) -> serde_json::Value {
    serde_json::json!({
        "name": image.name,
        "id": image.id,
        "size_bytes": image.bytes,
        "stored_at": format!("{:.0}", image.stored_at),
        "used_at": format!("{:.0}", image.used_at),
    })
}

fn table(images: &[Listed]) -> String {
    let width = images.iter().map(|it| printable(&it.name).chars().count()).max().unwrap_or_default().max(4);
    let row = |name: &str, id: &str, size: &str, used: &str| {
        format!("{name:width$}  {id:12.12}  {size:>9}  {used}\n")
    };
    let rows = images.iter().map(|it| {
        let (id, used) = (it.id.trim_start_matches("sha256:"), it.used_at.strftime("%F").to_string());
        row(&printable(&it.name), id, &megabytes(it.bytes), &used)
    });
    [row("NAME", "ID", "SIZE", "LAST USED")].into_iter().chain(rows).collect()
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

/// Prints the image's id.
pub(super) async fn pull(args: PullArgs) -> Result<u8> {
    let images = Images::open(&Store::locate()?)?;
    let access = Access::operator(&Untrusted::default());
    let (image, names) = images.pull(&args.reference, &access, &Progress::default()).await?;
    images.take_names(&image, &names)?;
    print(&format!("{}\n", image.id())).map(|()| 0)
}

/// Returns the report. Unless `all` is asked for, only what was removed while in use goes, and what a kill has left.
pub(super) fn clean(store: &Store, all: bool, unused_for: Option<Duration>) -> Result<String> {
    if !store.data.join("images").exists() {
        return Ok(String::new());
    }
    let images = Images::open(store)?;
    if !all {
        return images.sweep(&|| needed_images(store)).map(|()| String::new());
    }
    images.remove_abandoned_work();
    let pruned = images.prune(unused_for, &|| needed_images(store))?;
    let removed = pruned.removed.iter().map(|name| format!("removed the image {}\n", printable(name)));
    let kept = pruned.in_use.iter().map(|name| format!("kept the image {}: it is in use\n", printable(name)));
    let layers = match pruned.freed_bytes {
        None => Some("kept the layers: a pull or a build is under way\n".into()),
        Some(0) => None,
        Some(bytes) => Some(format!("removed {} of layers\n", megabytes(bytes))),
    };
    Ok(removed.chain(kept).chain(layers).collect())
}
