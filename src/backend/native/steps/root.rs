//! The root file system where it is more than a frame for the host's directories: an image's, or one that root can write.
//!
//! An image is an overlay. Its uppermost lower layer is ours, in memory, and has every mount point and settings file.
//! So no link of the image's is on the way to a mount, and nothing of ours lands in the writable layer. Where
//! our directory takes the place of such a link, the directory that it led to is mounted there.
//!
//! The writable layer holds only what commands wrote: a copy of it is a snapshot's layer, and after a build step it
//! is a layer itself. Where the default account could write nothing, there is no writable layer.
//!
//! `--disk` does not count the copy that overlayfs makes of an image's file when it is first changed. Without an
//! image, what root writes outside the workspace and the home is in memory and shares the size of `/tmp`, except
//! under `serve`, which keeps it on the disk.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::CString;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::MOUNT_ATTR_NODEV;

use super::super::identity::Ids;
use super::super::overlays::on_stage;
use super::super::step::{Node, Origin, Ownership, Step};
use super::super::system;
use super::{Builder, READ_ONLY, WRITABLE, c_path, making, on_host, tmpfs_options};
use crate::backend::tmpfs::TmpfsSize;
use crate::backend::{account_entries, account_files};
use crate::guest::wire::{OWN_PROGRAMS, OWNED_LIST, SUDO_DIRECTORY};
use crate::host::guest_file::EMBEDDED;
use crate::host::ids::IdMap;
use crate::plan::{Layers, Plan};

/// On the stage.
const OWN_LAYER: &str = "/own";
const MASKS: &str = "/masks";
const MERGED: &str = "/root";
const STORE: &str = "/store";

const MAX_ACCOUNT_FILE: u64 = 4 << 20;
const APT_SETTINGS: &str = "/etc/apt/apt.conf.d";

pub(super) enum Root {
    /// The host's directories in a file system that is sealed.
    Sealed,
    /// The same, but root can write it. With the directories that it cannot rename.
    Open(HashSet<PathBuf>),
    Image(Layers, OwnLayer),
}

#[derive(Default)]
pub(super) struct OwnLayer {
    /// On the stage, before the overlay is mounted.
    steps: Vec<Step>,
    /// Where the image has each directory in which something was made.
    places: HashMap<PathBuf, PathBuf>,
    /// The mounts that stand for the image's links. They come before all others.
    aliases: Vec<Step>,
}

impl Root {
    pub fn of(plan: &Plan) -> Self {
        match &plan.layers {
            Some(layers) => Self::Image(layers.clone(), OwnLayer::default()),
            // As an image with no layer but ours.
            None if plan.kept_root.is_some() => Self::Image(
                Layers { writable: plan.kept_root.clone(), ..Layers::default() },
                OwnLayer::default(),
            ),
            None if plan.allow_root => Self::Open(HashSet::new()),
            None => Self::Sealed,
        }
    }

    pub fn is_writable(&self) -> bool {
        matches!(self, Self::Open(_) | Self::Image(Layers { writable: Some(_), .. }, _))
    }
}

impl Builder {
    /// Makes a node on the root file system itself. It is root's, or is like the image's directory of that name.
    pub(super) fn make_on_root(&mut self, path: &Path, node: Node) {
        // Later guards are mounted by path, so the way to a mount must stay. An overlay renames no lower directory.
        if let (Root::Open(pinned), Some(parent)) = (&mut self.root, path.parent())
            && parent != Path::new("/")
            && pinned.insert(parent.into())
        {
            self.bind(Origin::Inside(c_path(parent)), parent, WRITABLE);
        }
        if !matches!(self.root, Root::Image(..)) {
            let own = self.own(path, &node, None);
            return self.steps.extend([making(path, node)].into_iter().chain(own));
        }
        let place = self.place_in_image(path);
        self.make_in_own_layer(&place, node);
    }

    /// Where a node must lie in the overlay, in order to appear at `path`.
    fn place_in_image(&mut self, path: &Path) -> PathBuf {
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return path.into() };
        if let Root::Image(_, own) = &self.root
            && let Some(known) = own.places.get(parent)
        {
            return known.join(name);
        }
        let place = self.place_in_image(parent);
        let Root::Image(layers, own) = &mut self.root else { return path.into() };
        let real = layers.linked_directory(&place).unwrap_or(place.clone());
        own.places.insert(parent.into(), real.clone());
        if real != place {
            let origin = Origin::Inside(c_path(&real));
            own.aliases.push(Step::Bind { origin, target: c_path(parent), flags: MOUNT_ATTR_NODEV });
            for directory in Vec::from_iter(real.ancestors()).into_iter().rev().skip(1) {
                self.make_in_own_layer(directory, Node::Directory);
            }
        }
        real.join(name)
    }

    /// Mounts a volume that lies behind a link at the link's other end too, or what is written there would be lost.
    pub(super) fn mirror_volume(&mut self, path: &Path) {
        let Root::Image(_, own) = &self.root else { return };
        let place = path.parent().and_then(|it| own.places.get(it)).zip(path.file_name());
        let Some(place) = place.map(|(parent, name)| parent.join(name)) else { return };
        if self.mounted.iter().all(|(mount, _)| !place.starts_with(mount) && !mount.starts_with(&place)) {
            self.bind(Origin::Inside(c_path(path)), &place, WRITABLE);
        }
    }

    /// Where they are on the disk, the user has made them. Root's programs distrust a shared directory of another account's.
    pub(super) fn give_root_the_temporary_directories(&mut self, plan: &Plan) {
        if !(plan.allow_root && self.identity.has_range) {
            return;
        }
        for (_, path, _) in plan.own_directories().into_iter().filter(|it| it.0.ends_with("tmp")) {
            self.steps.push(Step::Own { path: c_path(path), owner: Ids::ROOT, mode: 0o1777 });
        }
    }

    fn make_in_own_layer(&mut self, place: &Path, node: Node) {
        let Root::Image(layers, _) = &self.root else { return };
        let is_merged = layers.writable.is_some() && node == Node::Directory;
        let like = is_merged.then(|| layers.find(place)).flatten().map(|it| it.1).filter(Metadata::is_dir);
        self.make_on_stage(&within(OWN_LAYER, place), node, like);
    }

    fn make_on_stage(&mut self, path: &Path, node: Node, like: Option<Metadata>) {
        let own = self.own(path, &node, like).filter(|_| self.identity.has_range || self.root.is_writable());
        if let Root::Image(_, own_layer) = &mut self.root {
            own_layer.steps.extend([making(path, node)].into_iter().chain(own));
        }
    }

    fn own(&self, path: &Path, node: &Node, like: Option<Metadata>) -> Option<Step> {
        let mode = match node {
            // A mount below it must be within reach.
            Node::Directory => like.as_ref().map_or(0o755, |it| it.mode() & 0o7777 | 0o111),
            Node::StickyDirectory => 0o1777,
            Node::File { mode, .. } => *mode,
            _ => return None,
        };
        let owner = like.and_then(|it| IdMap::get().in_image(Ids::of(&it)));
        Some(Step::Own { path: c_path(path), owner: owner.unwrap_or(self.identity.root()), mode })
    }

    /// Mounts a writable directory of the file system in memory.
    pub(super) fn keep_in_memory(&mut self, target: &Path) {
        let is_image = matches!(self.root, Root::Image(..));
        // The image's /run is left to root where there is one, and is otherwise the user's, as on the host's system.
        let is_shared = target.ends_with("tmp") || (is_image && target.ends_with("run"));
        let node = if is_shared { Node::StickyDirectory } else { Node::Directory };
        let origin = if is_image {
            let name = format!("memory{}", self.mounted.len());
            self.make(target, Node::MountDirectory);
            self.make_on_stage(&Path::new("/").join(&name), node, None);
            Origin::Host(c_path(&on_stage(&name)))
        } else {
            self.make(target, node);
            Origin::Inside(c_path(target))
        };
        self.bind(origin, target, WRITABLE);
        self.mounted.push((target.to_owned(), true));
    }

    /// An image's versions of the files in /etc that say who and where the sandbox is.
    pub(super) fn add_settings_to_image(&mut self, plan: &Plan, layers: &Layers) {
        let Ids { uid, gid } = self.identity.inside;
        let whole = account_files(uid, gid, &plan.home, &plan.login);
        let accounts = whole.into_iter().zip(account_entries(uid, gid, &plan.home, &plan.login));
        let accounts = accounts.filter(|_| !layers.is_for_build).map(|((path, whole), (_, entry))| {
            let own = layers.read(path.as_ref(), MAX_ACCOUNT_FILE);
            // Root may have changed the account before a snapshot.
            let extended = |own: Vec<u8>| with_entry(&String::from_utf8_lossy(&own), &entry, plan.allow_root);
            (path.into(), own.map_or(whole, extended))
        });
        let mut files: Vec<(PathBuf, String)> = accounts.collect();
        files.extend(system::network_files().map(|(path, text)| (path.into(), text)));
        let has_apt = || is_directory(layers, layers.real_place(APT_SETTINGS.as_ref())) == Some(true);
        if plan.allow_root && !self.identity.has_range && has_apt() {
            // apt would download as an account of its own.
            files.push((Path::new(APT_SETTINGS).join("00tideyard"), "APT::Sandbox::User \"root\";\n".into()));
        }
        for (path, text) in files {
            self.make(&layers.real_place(&path), Node::File { contents: text.into(), mode: 0o644 });
        }
    }

    /// Adds `sudo`, and the list of the directories in which root must leave nothing of its own.
    pub(super) fn add_root_account(&mut self, plan: &Plan) {
        let Ids { uid, gid } = self.identity.inside;
        let mut list = format!("{uid}\0{gid}\0").into_bytes();
        // The host reads a scratch workspace too, for its checkpoints.
        let scratch = Some(&plan.workdir).filter(|it| plan.project.is_none() && **it != plan.home);
        for path in plan.writable_grants().chain(scratch).filter(|_| !plan.is_for_build()) {
            list.extend([path.as_os_str().as_bytes(), b"\0"].concat());
        }
        self.make(Path::new(OWNED_LIST), Node::File { contents: list, mode: 0o444 });
        let (programs, sudo) = (Path::new(OWN_PROGRAMS), Path::new(OWN_PROGRAMS).join("sudo"));
        self.mount(c"tmpfs", &[(c"mode", c"0755")], programs, MOUNT_ATTR_NODEV);
        self.make(&sudo, Node::Program(EMBEDDED));
        // The image's other accounts are no sudoers.
        self.steps.push(Step::Own { path: c_path(&sudo), owner: Ids { uid: 0, gid }, mode: 0o4750 });
        self.sealed.push(c_path(programs));
        match &plan.layers {
            // A step finds it only by its path, so that the image can install its own.
            _ if plan.is_for_build() => {}
            Some(layers) => {
                let link = layers.real_place(&Path::new(SUDO_DIRECTORY).join("sudo"));
                self.make(&link, Node::Symlink(c_path(&sudo)));
            }
            None => self.make(Path::new("/root"), Node::Directory),
        }
    }

    /// An overlay fails at a directory that it cannot read, as another account's is while that has no id. So these
    /// steps make a layer of whiteouts for what a mount covers anyway, and for /root where that is closed.
    fn masks(&mut self, layers: &Layers) -> Vec<Step> {
        if self.identity.has_range || layers.lower.len() < 2 {
            return Vec::new();
        }
        let mut masked = BTreeSet::from_iter(self.mounted.iter().map(|(path, _)| path.clone()));
        let home = Path::new("/root");
        let is_closed =
            |(_, it): (File, Metadata)| it.uid() != self.identity.on_host.uid && it.mode() & 0o5 == 0;
        if layers.find(home).is_some_and(is_closed) {
            self.make(home, Node::Directory);
            masked.insert(home.into());
        }
        let places: BTreeSet<_> = outermost(&masked).into_iter().map(|it| self.place_in_image(it)).collect();
        let outermost = outermost(&places);
        let parents = BTreeSet::from_iter(outermost.iter().flat_map(|it| it.ancestors().skip(1)));
        let nodes = parents.into_iter().skip(1).map(|it| (it, Node::Directory));
        let nodes = nodes.chain(outermost.iter().map(|it| (it.as_path(), Node::Whiteout)));
        nodes.map(|(path, node)| making(&within(MASKS, path), node)).collect()
    }

    /// The steps up to an image's overlay, which is the root for all that follow.
    pub(super) fn mount_image(&mut self, plan: &Plan) -> Vec<Step> {
        let masks = plan.layers.as_ref().map(|layers| self.masks(layers)).unwrap_or_default();
        let Root::Image(layers, own_layer) = &mut self.root else { return Vec::new() };
        let mut steps = vec![Step::Stage(tmpfs_options(TmpfsSize::tmp(&plan.limits), c"0755"))];
        let own_by_root =
            |path: &Path| Step::Own { path: c_path(path), owner: self.identity.root(), mode: 0o755 };
        steps.extend([OWN_LAYER, MASKS, MERGED].map(|it| making(Path::new(it), Node::Directory)));
        steps.push(own_by_root(Path::new(OWN_LAYER)));
        steps.extend(own_layer.steps.drain(..).chain(masks));
        // Each gets a short name, since the options must fit one page.
        let names = Vec::from_iter((0..layers.lower.len()).rev().map(|number| number.to_string()));
        steps.extend(names.iter().map(|name| making(&Path::new("/").join(name), Node::Directory)));
        let bind = |path: &Path, name: &str, flags| Step::Bind {
            origin: on_host(path, Ownership::Unchanged, self.identity.leaves_root),
            target: c_path(&Path::new("/").join(name)),
            flags,
        };
        steps.extend(layers.lower.iter().rev().zip(&names).map(|(path, name)| bind(path, name, READ_ONLY)));
        // `xino` gives all files one device, by which the guest tells whose a file is.
        let mut options = format!("userxattr,xino=on,lowerdir=.{OWN_LAYER}:.{MASKS}");
        options.extend(names.iter().flat_map(|name| [":", name]));
        if let Some(store) = &layers.writable {
            steps.extend([making(Path::new(STORE), Node::Directory), bind(store, STORE, WRITABLE)]);
            steps.push(own_by_root(&Path::new(STORE).join("upper")));
            // Without `volatile`, the sandbox's end would sync the whole file system.
            options += &format!(",upperdir=.{STORE}/upper,workdir=.{STORE}/work,volatile");
        }
        let options = CString::new(options).unwrap_or_default();
        steps.push(Step::ImageRoot {
            options,
            target: c_path(Path::new(MERGED)),
            has_set_id: plan.allow_root,
        });
        steps.append(&mut own_layer.aliases);
        steps
    }
}

fn within(layer: &str, path: &Path) -> PathBuf {
    Path::new(layer).join(path.strip_prefix("/").unwrap_or(path))
}

fn outermost(paths: &BTreeSet<PathBuf>) -> Vec<&PathBuf> {
    paths.iter().filter(|it| !it.ancestors().skip(1).any(|it| paths.contains(it))).collect()
}

fn is_directory(layers: &Layers, path: impl AsRef<Path>) -> Option<bool> {
    layers.find(path.as_ref()).map(|it| it.1.is_dir())
}

/// Adds a line to /etc/passwd or /etc/group. It `keeps` one that has the same name and number instead.
fn with_entry(table: &str, entry: &str, keeps: bool) -> String {
    let field = |line: &'_ str, at| line.split(':').nth(at).map(String::from);
    let mut lines = Vec::from_iter(table.lines().map(|line| format!("{line}\n")));
    lines.retain(|line| field(line, 0) != field(entry, 0) || (keeps && field(line, 2) == field(entry, 2)));
    if lines.iter().all(|line| field(line, 0) != field(entry, 0)) {
        // After root's, and before any other of the same number, since the first one counts. With `x` for its
        // password, `su` would miss a line in /etc/shadow.
        lines.insert(lines.len().min(1), entry.replacen(":x:", ":*:", 1));
    }
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_account_is_listed_once() {
        let (entry, added) = ("user:x:1000:\n", "root:x:0:\nuser:*:1000:\nnode:x:1000:\n");
        assert_eq!(with_entry("root:x:0:\nnode:x:1000:\nuser:x:1001:", entry, true), added);
        assert_eq!(with_entry(added, entry, true), added);
        assert_eq!(with_entry(added, entry, false), added);
    }
}
