//! Runs the watch of `--hide` for one sandbox, and tells its users what it finds.

use std::path::Path;

use super::Sandbox;
use crate::audit::{Notices, WarningKind};
use crate::backend::{Instance, shorten_time_slice};
use crate::error::{ErrorCode, Result};
use crate::guest::wire::{MAX_HOST_FRAME, ToGuest};
use crate::host::hidden::{Cover, Coverer, Hidden, News, Watch, marker};
use crate::link::{Link, Sender};
use crate::plan::{Plan, Workspace};
use crate::sync::on_thread;

/// With room for paths of twice the kernel's limit.
const PATHS_IN_A_FRAME: usize = MAX_HOST_FRAME / 8192;

/// `None` if there is nothing that a glob could match in.
pub(super) async fn start(
    plan: &Plan,
    instance: &dyn Instance,
    link: &Link,
    guest: Sender,
    notices: &Notices,
) -> Result<Option<Watch>> {
    if !plan.hides_files() {
        return Ok(None);
    }
    // The watch knows only the host's paths.
    let places = plan.view.places_inside(&plan.host_workdir, &plan.workdir);
    let mounts = match instance.coverer() {
        Some(mut coverer) => {
            let places = places.clone();
            let inside: Coverer = Box::new(move |covers: Vec<Cover>| {
                coverer(
                    covers
                        .iter()
                        .flat_map(|cover| places(cover.path()).into_iter().map(move |it| cover.at(it)))
                        .collect(),
                )
            });
            Some((inside, plan.view.reach()))
        }
        None if plan.workspace == Workspace::Copied => None,
        None => return Err(ErrorCode::Unsupported.because("this back end cannot honour --hide")),
    };
    let (link, notices, workspace) = (link.clone(), notices.clone(), plan.host_workdir.clone());
    let report = move |news: News<'_>| {
        let shown = |path: &Path| path.strip_prefix(&workspace).unwrap_or(path).display().to_string();
        let warning = match news {
            News::Names(paths) => {
                let paths = Vec::from_iter(paths.iter().flat_map(|it| places(it)));
                let frames = paths.chunks(PATHS_IN_A_FRAME).map(|it| ToGuest::Hide { paths: it.into() });
                return frames.for_each(|it| guest.send(&it));
            }
            News::Appeared(path) => format!("{} is new, and --hide hides it from now on", shown(path)),
            News::Unsearchable(path) => format!(
                "{} is hidden whole, since --hide cannot search it; on the host, make it readable",
                shown(path)
            ),
            News::OnceIgnored(path) => format!(
                "{} stays hidden, although git no longer ignores it; if that change is yours, delete {}",
                shown(path),
                marker(path).unwrap_or_default().display()
            ),
            News::Read(path) => format!(
                "the host replaced {}, and a process read it before it was hidden again; unless that was one of the \
                 host's, the sandbox has its contents",
                shown(path)
            ),
            News::Tracked { path, is_skipped } => format!(
                "{} is hidden, but git tracks it, so the sandbox can read what is committed or staged of it{}",
                shown(path),
                match is_skipped {
                    true => "",
                    false => {
                        "; `git add -A` and `git stash` fail on it here, since only a whole index that the git \
                         broker guards (--git protect) can be made to skip it"
                    }
                }
            ),
            News::Failed(error) => return link.end(&format!("--hide could not be kept up: {error}")),
        };
        notices.add(WarningKind::Files, &warning);
    };
    let hidden = plan.hidden.clone();
    on_thread(move || Watch::start(hidden, mounts, shorten_time_slice, report)).await.map(Some)
}

impl Sandbox {
    /// Returns once `--hide` has dealt with all that the host has done so far.
    pub async fn await_hiding(&self) -> Result<()> {
        match &self.0.hiding {
            Some(watch) => watch.catch_up().await,
            None => Ok(()),
        }
    }

    /// What `--hide` hides at this moment, in the host's paths.
    pub async fn hidden(&self) -> Result<Hidden> {
        self.await_hiding().await.map(|()| self.hidden_so_far())
    }

    /// For messages only, since it may lack what the host has made after the last request.
    pub fn hidden_so_far(&self) -> Hidden {
        self.0.hiding.as_ref().map(Watch::found).unwrap_or_default()
    }
}
