//! What a sandbox gets of a stored image: its layers as the root, and its files for the home and the workspace.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{
    Access, Guard, IMAGE_HOME, IMAGE_WORKSPACE, Plan, Rootfs, Source, Storage, Variables, Workspace,
};
use crate::error::{Error, Result};
use crate::guest::trees::locate;
#[cfg(feature = "images")]
use crate::host::ids::Graft;
use crate::host::ids::IdMap;
use crate::host::overlay;
use crate::host::store::Store;
use crate::policy::Policy;

#[derive(Clone, Debug, Default)]
pub(crate) struct Layers {
    /// Lowest first.
    pub lower: Vec<PathBuf>,
    /// Holds the overlay's `upper` and `work`. Where no command could write the image's files, there is none.
    pub writable: Option<PathBuf>,
    /// The image's own.
    pub variables: Variables,
    /// The image has files that the default account can write.
    pub is_open_to_user: bool,
    /// It is for a step of a build: all that commands write goes to the layer, and it has no account of ours.
    pub is_for_build: bool,
}

impl Plan {
    /// Whether Tideyard itself makes the sandbox's processes, and no engine or provider does.
    pub fn is_built_here(&self) -> bool {
        self.rootfs == Rootfs::Host || self.layers.is_some()
    }

    /// Whether it is due a [`Self::kept_root`].
    pub fn keeps_hosts_root(&self) -> bool {
        self.is_kept && self.allow_root && self.rootfs == Rootfs::Host && self.workspace == Workspace::Mounted
    }

    pub fn is_for_build(&self) -> bool {
        self.layers.as_ref().is_some_and(|it| it.is_for_build)
    }

    /// Where commands can write the host's own files.
    pub fn writable_grants(&self) -> impl Iterator<Item = &PathBuf> {
        let is_writable = |source: &Source| {
            matches!(
                source,
                Source::Host { access: Access::Write, .. } | Source::Guard { guard: Guard::Writable, .. }
            )
        };
        self.mounts.iter().filter(move |it| is_writable(&it.source)).map(|it| &it.target)
    }

    /// The home, the scratch workspace and a /tmp or /var/tmp on disk: each one's path in an image, inside, and on the host.
    pub fn own_directories(&self) -> Vec<(&'static Path, &Path, &Path)> {
        let workspace = if self.workdir == self.home { Path::new(IMAGE_WORKSPACE) } else { &self.workdir };
        let places = [(IMAGE_HOME, &*self.home), (IMAGE_WORKSPACE, workspace)]
            .into_iter()
            .chain(["/tmp", "/var/tmp"].map(|it| (it, Path::new(it))));
        let private = places.filter_map(|(in_image, inside)| match self.view.enclosing(inside)? {
            (at, Source::Private { path }) if at == inside && !self.volumes.contains_key(at) => {
                Some((Path::new(in_image), inside, &**path))
            }
            _ => None,
        });
        private.collect()
    }

    /// Those directories as a snapshot holds them: without what a launch puts there from the host's settings,
    /// and without an agent's login.
    #[cfg(feature = "images")]
    pub fn snapshot_grafts(&self, policy: &Policy) -> Vec<Graft> {
        // Installers add to the profile, and it has nothing of the host's.
        let seeds = self.seeds.iter().map(|(path, _)| &**path).filter(|it| *it != Path::new(".profile"));
        let logins = policy.agent.iter().flat_map(|it| &it.profile.login).flat_map(|it| &it.files);
        let ours = seeds.chain(logins.map(|it| it.path())).chain(self.mount_points_in_home());
        let ours = Vec::from_iter(ours.map(Path::to_owned));
        let real_place = |path: &Path| self.layers.as_ref().map_or(path.into(), |it| it.real_place(path));
        let graft = |(in_image, inside, on_host): (&Path, &Path, &Path)| Graft {
            from: on_host.into(),
            to: real_place(in_image).components().skip(1).collect(),
            left_out: if inside == self.home {
                [ours.clone(), own_files(on_host)].concat()
            } else {
                Vec::new()
            },
        };
        self.own_directories().into_iter().map(graft).collect()
    }

    pub(super) fn add_layers(&mut self, policy: &Policy, store: &Store, storage: &mut Storage) -> Result<()> {
        if self.keeps_hosts_root() {
            let path = storage.scratch(store, "root")?;
            if !storage.is_dry() {
                prepare_overlay(&path)?;
            }
            self.kept_root = Some(path);
        }
        // A build may start from nothing.
        let empty = || policy.build_layer.as_ref().map(|_| (Layers::default(), true));
        let Some((mut layers, is_root)) = storage.layers().or_else(empty) else { return Ok(()) };
        #[cfg(feature = "images")]
        self.warnings.extend(
            storage.image().and_then(|image| image.warning_if_found_as(&policy.image.base.to_string())),
        );
        for (in_image, _, directory) in self.own_directories() {
            fill(&layers, in_image, directory)?;
        }
        if !is_root {
            return Ok(());
        }
        // What root has written in an earlier launch must not vanish with --allow-root.
        layers.is_open_to_user |= storage.has_kept("layer");
        layers.is_for_build = policy.build_layer.is_some();
        layers.writable = match &policy.build_layer {
            None if self.allow_root || layers.is_open_to_user => Some(storage.scratch(store, "layer")?),
            given => given.clone(),
        };
        layers.writable.as_deref().map_or(Ok(()), prepare_overlay)?;
        self.layers = Some(layers);
        Ok(())
    }
}

fn prepare_overlay(path: &Path) -> Result<()> {
    overlay::prepare(path).map_err(|error| Error::io(format!("use {}", path.display()), error))?;
    // Only a resumed sandbox has any. They go now, since a fork or a kill may soon walk its files.
    overlay::sweep(path, usize::MAX);
    Ok(())
}

/// What Tideyard keeps in a home, but for the virtual environments in which pip installs.
#[cfg(feature = "images")]
fn own_files(home: &Path) -> Vec<PathBuf> {
    let top = Path::new(".tideyard");
    let entries = fs::read_dir(home.join(top)).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let names = Vec::from_iter(entries.iter().flatten().map(fs::DirEntry::file_name));
    match names.iter().any(|it| it == "python") {
        true => names.iter().filter(|it| *it != "python").map(|it| top.join(it)).collect(),
        false => vec![top.into()],
    }
}

impl Layers {
    /// Names the layers that have more in the home than `useradd` puts there, if there are any.
    pub(super) fn home_version(&self) -> Option<OsString> {
        const SKELETON: [&str; 4] = [".bash_logout", ".bash_profile", ".bashrc", ".profile"];
        let home = self.real_place(IMAGE_HOME.as_ref());
        let home = home.strip_prefix("/").ok()?;
        let has_files = |layer: &&PathBuf| match fs::read_dir(layer.join(home)) {
            Ok(entries) => entries.flatten().any(|it| SKELETON.iter().all(|name| it.file_name() != *name)),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        };
        let names = Vec::from_iter(self.lower.iter().filter(has_files).filter_map(|it| it.file_name()));
        (!names.is_empty()).then(|| names.join(OsStr::new(" ")))
    }
}

/// Copies what the image has at a path into the directory that will cover it, the first time that this is empty.
fn fill(layers: &Layers, in_image: &Path, directory: &Path) -> Result<()> {
    let (place, layers) = (layers.real_place(in_image), &layers.lower[..]);
    let in_image = place.as_path();
    let has_entries = |path: &Path| match fs::read_dir(path) {
        Ok(mut entries) => entries.next().is_some(),
        Err(error) => error.kind() == ErrorKind::PermissionDenied,
    };
    let (mark, relative) =
        (directory.with_extension("filled"), in_image.strip_prefix("/").unwrap_or(in_image));
    let is_due = || !has_entries(directory) && !mark.exists();
    let is_directory = || match locate(layers, in_image) {
        Ok(found) => found.iter().all(|it| it.metadata().is_ok_and(|it| it.is_dir())),
        Err(error) => error.kind() == ErrorKind::PermissionDenied,
    };
    if !(is_due() && layers.iter().any(|layer| has_entries(&layer.join(relative))) && is_directory()) {
        return Ok(());
    }
    // Two launches may share a lasting home.
    let failed = |error| Error::io(format!("use {}", directory.display()), error);
    let _lock = File::open(directory).and_then(|lock| lock.lock().map(|()| lock)).map_err(failed)?;
    if is_due() {
        IdMap::get().fill(layers, in_image, directory)?;
        fs::write(mark, "").map_err(failed)?;
    }
    Ok(())
}
