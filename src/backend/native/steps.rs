//! Turns a plan into the steps that build the sandbox. Nothing here touches the machine.
//!
//! The steps come in parts, and the child runs each while the host works out the next: the namespaces, what every
//! sandbox has, any overlays, and the plan's own mounts.

mod place;
mod renewal;
mod root;

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::thread::UnshareFlags;

use super::identity::Identity;
use super::landlock::Rights;
use super::limits::Cores;
use super::step::{Node, Options, Origin, Ownership, Step, Transport};
use super::system::{self, HOSTNAME, Quirks, System};
use super::{netlink, overlays, privileges, redirect, ssh};
use crate::backend::seccomp;
use crate::backend::tmpfs::TmpfsSize;
use crate::plan::{Overlay, Plan, SHARED};
use crate::policy::NetworkMode;
use crate::policy::paths::TEMPORARY_PATHS;
use place::Item;
pub(super) use renewal::{renewable, share};
use root::Root;

/// The namespaces that only a clone can give. The child makes the others, which take far longer, itself.
pub(super) const CLONED: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWPID;

/// World-readable, but named in no Landlock rule.
pub(super) const TRIPWIRE: &str = "/.tideyard/tripwire";
const UNREADABLE_FILE: &str = "/.tideyard/hidden";
const EMPTY_FILE: &str = "/.tideyard/empty";
const EMPTY_DIRECTORY: &str = "/.tideyard/nothing";

pub(super) const WRITABLE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
pub(super) const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;

const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const LINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Whether something is at a path of the host.
type Exists<'a> = &'a dyn Fn(&Path) -> bool;

pub(super) struct Builder {
    identity: Identity,
    root: Root,
    /// Whether the parent clones the host's trees.
    supplied: bool,
    steps: Vec<Step>,
    rules: Vec<(CString, Rights)>,
    sealed: Vec<CString>,
    /// The mounts so far, each with whether mount points may be made in it.
    mounted: Vec<(PathBuf, bool)>,
    made: HashSet<PathBuf>,
    /// The mounts in which an earlier run may have made the mount points.
    lasting: Vec<PathBuf>,
    /// Where each of the plan's overlays shows its lower directory.
    overlaid: Vec<(PathBuf, PathBuf)>,
}

pub(super) fn namespaces() -> Vec<Step> {
    let namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    vec![Step::Unshare(namespaces), Step::AwaitHost]
}

impl Builder {
    /// The network, and what every sandbox sees.
    pub fn begin(plan: &Plan, identity: Identity, system: &System) -> (Self, Vec<Step>) {
        let mut steps = Vec::new();
        steps.extend(identity.leaves_root.then_some(Step::BecomeUser(identity.inside)));
        steps.extend([
            Step::NewSession,
            Step::SetHostname(HOSTNAME),
            Step::ConfigureLoopback(netlink::loopback()),
            Step::Offer(Transport::Udp, redirect::QUERIES),
        ]);
        if plan.network.is_on() && plan.network_mode == Some(NetworkMode::Proxy) {
            let proxies = redirect::proxies(&plan.network).into_iter();
            steps.extend(proxies.map(|address| Step::Offer(Transport::Tcp, address)));
        } else if plan.network.is_on() {
            steps.push(Step::Redirect {
                rules: redirect::rules(&plan.network.loopback_ports()),
                route: netlink::default_route(),
                listener: redirect::CONNECTIONS,
                proxies: redirect::proxies(&plan.network),
                required: plan.network_mode.is_some(),
            });
        }
        let root = Root::of(plan);
        let (is_image, is_sealed) = (matches!(root, Root::Image(..)), matches!(root, Root::Sealed));
        steps.extend((!is_sealed).then_some(Step::OpenUmask));
        // An image is mounted only when all mount points are known, and the other steps wait for that.
        let network = if is_image { std::mem::take(&mut steps) } else { Vec::new() };
        steps
            .extend((!is_image).then(|| Step::NewRoot(tmpfs_options(TmpfsSize::tmp(&plan.limits), c"0755"))));
        let (rules, sealed, mounted, made, lasting, overlaid) = Default::default();
        let mut this =
            Self { identity, root, supplied: false, steps, rules, sealed, mounted, made, lasting, overlaid };
        if matches!(this.root, Root::Open(_)) {
            this.steps.push(Step::Own { path: c"/".into(), owner: identity.root(), mode: 0o755 });
        }
        for path in ["/.tideyard", "/dev"].map(Path::new).into_iter().filter(|_| !is_sealed) {
            this.keep_in_memory(path);
            this.sealed.push(c_path(path));
        }
        for (path, mode) in [(TRIPWIRE, 0o444), (EMPTY_FILE, 0o444), (UNREADABLE_FILE, 0)] {
            this.make(Path::new(path), Node::File { contents: Vec::new(), mode });
        }
        this.make(Path::new(EMPTY_DIRECTORY), Node::Directory);
        this.make(Path::new(SHARED), Node::Directory);
        this.allow(Path::new(SHARED), Rights::ReadTree);

        let built_in = [
            ("/proc", Item::Proc { allows_nested: plan.allow_nested }),
            ("/dev/pts", Item::Terminals),
            ("/dev/shm", Item::SharedMemory(TmpfsSize::shm(&plan.limits))),
        ];
        let in_run = [("/run/lock", Item::Directory), ("/var/run", Item::Link(Path::new("../run")))];
        let built_in = (built_in.into_iter())
            .chain(in_run.into_iter().filter(|_| temporary_paths(plan).contains(&"/run")))
            .chain(temporary_paths(plan).iter().map(|path| (*path, Item::Temporary)))
            .chain(DEVICES.iter().map(|path| (*path, Item::Device)))
            .chain(LINKS.iter().map(|(path, target)| (*path, Item::Link(Path::new(target)))));
        this.place_all(built_in, &system.mounts, &system.links, &|_| true);
        if plan.is_kept && !plan.allow_nested {
            this.renew_boot_id();
        }
        // It takes effect only when the guest is executed, and here the child has time to spare.
        let last = (!plan.allow_root).then_some(Step::DropPrivileges).into_iter().chain([Step::AwaitHost]);
        let steps = if is_image { network } else { std::mem::take(&mut this.steps) };
        (Self { supplied: identity.leaves_root, ..this }, steps.into_iter().chain(last).collect())
    }

    /// Programs tell by this id that the locks and process ids in their files are of an earlier start. Without
    /// random bytes, the host's own stays.
    fn renew_boot_id(&mut self) {
        if let Ok(hex) = crate::host::random_hex(16) {
            let id = format!("{}\n", crate::host::as_uuid(&hex));
            self.place(Path::new("/proc/sys/kernel/random/boot_id"), Item::File(&id), &|_| true);
        }
    }

    pub fn add_files(&mut self, files: crate::backend::Files) {
        files.into_iter().for_each(|(path, contents)| self.make(&path, Node::SharedFile(contents)));
    }

    /// A part of its own, for overlays that are known before the rest of the plan.
    pub fn overlays_ahead(&mut self, overlays: &[Overlay]) -> Vec<Step> {
        self.add_overlays(overlays);
        self.steps.drain(..).chain([Step::AwaitHost]).collect()
    }

    fn add_overlays(&mut self, overlays: &[Overlay]) {
        self.steps.extend(overlays::steps(overlays, self.supplied));
        self.overlaid = overlays::places(overlays);
    }

    /// What this sandbox sees of the user's, and the layers that close it in.
    pub fn finish(
        mut self,
        plan: &Plan,
        landlock_abi: Option<u32>,
        cores: Cores,
        quirks: &Quirks,
        exists: Exists<'_>,
    ) -> Vec<Step> {
        let files = system::settings_files(&self.identity, plan);
        let files = files
            .iter()
            .filter(|(path, _)| plan.layers.is_none() && exists(Path::new(path)))
            .map(|(path, text)| (*path, Item::File(text)))
            .chain(quirks.ssh.iter().map(|config| (config.path, Item::File(&config.text))));
        if let Some(config) = quirks.ssh.as_ref().filter(|it| !it.copies.is_empty()) {
            for (path, text) in &config.copies {
                self.make(path, Node::File { contents: text.clone().into(), mode: 0o444 });
            }
            self.allow(Path::new(ssh::COPIES), Rights::ReadTree);
        }
        plan.layers.iter().for_each(|layers| self.add_settings_to_image(plan, layers));
        if plan.allow_root {
            self.add_root_account(plan);
        }
        for path in temporary_paths(plan).iter().map(Path::new) {
            if plan.mounts.iter().all(|mount| !path.starts_with(&mount.target)) {
                self.allow(path, Rights::WriteTree);
            }
        }
        if self.overlaid.is_empty() {
            self.add_overlays(&plan.overlays);
        }
        // The host's links have no place among an image's files.
        self.place_all(files, &plan.mounts, plan.links.iter().filter(|_| plan.layers.is_none()), exists);
        plan.volumes.keys().for_each(|path| self.mirror_volume(path));
        self.give_root_the_temporary_directories(plan);
        let mut steps = self.mount_image(plan);
        let Self { steps: rest, mut rules, sealed, root, .. } = self;
        steps.extend(rest);
        steps.extend(sealed.into_iter().chain((!root.is_writable()).then(|| c"/".into())).map(Step::Seal));
        steps.push(Step::PivotRoot);
        // A build's files must not depend on the user's umask.
        steps.extend((!matches!(root, Root::Sealed) && !plan.is_for_build()).then_some(Step::RestoreUmask));
        steps.extend(plan.allow_root.then(|| privileges::keep(plan)));
        let on_root = match root {
            Root::Sealed => Rights::List,
            _ if root.is_writable() => Rights::WriteTree,
            _ => Rights::ReadTree,
        };
        rules.extend([(c"/".into(), on_root), (c"/dev".into(), Rights::WriteDevices)]);
        steps.extend(landlock_abi.map(|abi| Step::Landlock { abi, rules }));
        let filter = seccomp::compile(seccomp::Extras {
            no_set_id: !plan.allow_root,
            no_affinity: cores.is_limit,
            nesting: quirks.nesting,
        });
        steps.extend([Step::BindToCores(cores.set.into()), Step::Seccomp(filter), Step::Execute]);
        steps
    }
}

/// With root, an image's packages expect their own directories in the others. A build keeps even /tmp.
fn temporary_paths(plan: &Plan) -> &'static [&'static str] {
    match plan.layers {
        _ if plan.is_for_build() => &[],
        Some(_) if plan.allow_root => &["/tmp"],
        _ => &TEMPORARY_PATHS,
    }
}

pub(super) fn making(path: &Path, node: Node) -> Step {
    let name = c_path(Path::new(path.file_name().unwrap_or_default()));
    Step::Make { parent: c_path(path.parent().unwrap_or(path)), name, node }
}

fn tmpfs_options(size: TmpfsSize, mode: &CStr) -> Options {
    let number = |count: u64| CString::new(count.to_string()).unwrap_or_default();
    vec![(c"size", number(size.bytes)), (c"nr_inodes", number(size.inodes())), (c"mode", mode.into())]
}

pub(super) fn on_host(path: &Path, ownership: Ownership, supplied: bool) -> Origin {
    if supplied { Origin::Supplied(c_path(path), ownership) } else { Origin::Host(c_path(path)) }
}

/// Paths come from the file system, so none holds NUL. One that did would become empty, and fail.
pub(super) fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::identity::Ids;
    use super::*;
    use crate::plan::{Access, Guard, Mount, Rootfs, Source, Target, Workspace};
    use crate::policy::Config;

    fn described(mounts: Vec<(&str, Source)>) -> Vec<String> {
        let mounts =
            mounts.into_iter().map(|(target, source)| Mount { target: target.into(), source }).collect();
        let ids = Ids { uid: 1000, gid: 1000 };
        let identity = Identity { inside: ids, on_host: ids, leaves_root: false, has_range: false };
        let target = Target { rootfs: Rootfs::Host, workspace: Workspace::Mounted, has_broker: false };
        let mut plan = Plan::empty(&Config::builder().build().unwrap().policy, target, Path::new("/h"));
        plan.mounts = mounts;
        let (builder, mut steps) = Builder::begin(&plan, identity, &System::default());
        steps.extend(builder.finish(&plan, Some(4), Cores::default(), &Quirks::default(), &|_| false));
        steps.iter().map(Step::to_string).collect()
    }

    fn host(path: &str) -> Source {
        Source::Host { path: path.into(), is_directory: true, access: Access::Write }
    }

    #[test]
    fn mounts_go_from_the_outside_in_and_nothing_is_made_in_the_users_directories() {
        let mut steps = described(vec![
            ("/h/p/w/.git", Source::Guard { path: "/h/p/w/.git".into(), guard: Guard::Pin }),
            ("/h/p/w/deep/er", host("/h/p/w/deep/er")),
            ("/h/p/w", host("/h/p/w")),
            ("/h", Source::Private { path: "/store/h".into() }),
        ]);
        steps.retain(|step| step.contains(" /h"));
        let expected = [
            "make /h",
            "mount /store/h at /h",
            "make /h/p/w",
            "mount /h/p/w at /h/p/w",
            "protect /h/p/w/.git",
            "mount /h/p/w/deep/er at /h/p/w/deep/er",
        ];
        assert_eq!(steps, expected);
    }

    #[test]
    fn the_guest_starts_only_after_every_layer() {
        let expected = [
            "make / read-only",
            "switch to the new root (pivot_root)",
            "apply the Landlock rules",
            "set the CPU affinity",
            "load the seccomp filter",
            "start the guest",
        ];
        let steps = described(Vec::new());
        assert!(steps.ends_with(&expected.map(String::from)));
        assert!(steps.contains(&"drop the capabilities".into()));
    }
}
