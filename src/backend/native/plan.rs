//! Turns a spec into the steps that build the sandbox. Nothing here touches the machine.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};

use super::identity::Identity;
use super::landlock::Rights;
use super::step::{Node, Origin, Ownership, Step, Transport};
use super::system::{HOSTNAME, System};
use super::{netlink, redirect};
use crate::backend::{Access, Guard, Source, Spec};
use crate::policy::paths::Link;

pub(super) const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWNET;

/// World-readable, but named in no Landlock rule.
pub(super) const TRIPWIRE: &str = "/.tideyard/tripwire";
const UNREADABLE_FILE: &str = "/.tideyard/hidden";
const EMPTY_FILE: &str = "/.tideyard/empty";
const EMPTY_DIRECTORY: &str = "/.tideyard/nothing";

const WRITABLE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV;
const READ_ONLY: u64 = WRITABLE | MOUNT_ATTR_RDONLY;
/// Read-only stops `chmod` on a device, not writing to it.
const DEVICE: u64 = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC | MOUNT_ATTR_RDONLY;

const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

pub(super) struct Inputs<'a> {
    pub spec: &'a Spec,
    pub system: &'a System,
    pub identity: Identity,
    /// Absent where the operator turned Landlock off.
    pub landlock_abi: Option<u32>,
    pub cores: Option<rustix::thread::CpuSet>,
    pub filter: &'static [seccompiler::sock_filter],
    /// Whether a tracked file exists on the host.
    pub exists: &'a dyn Fn(&Path) -> bool,
}

enum Item<'a> {
    Mount(&'a Source),
    Link(&'a Path),
    File(&'a str),
    Device,
    Proc,
    Terminals,
    /// With its size, if memory is limited.
    Temporary(Option<u64>),
}

#[derive(Default)]
struct Planner {
    steps: Vec<Step>,
    rules: Vec<(CString, Rights)>,
    sealed: Vec<CString>,
    /// The mounts so far, each with whether mount points may be made in it.
    mounted: Vec<(PathBuf, bool)>,
    made: BTreeSet<PathBuf>,
}

pub(super) fn plan(inputs: &Inputs<'_>) -> Vec<Step> {
    let mut planner = Planner::default();
    planner.steps.extend(inputs.identity.leaves_root.then_some(Step::BecomeUser(inputs.identity.inside)));
    planner.steps.extend([
        Step::NewSession,
        Step::SetHostname(HOSTNAME),
        Step::ConfigureLoopback(netlink::loopback(inputs.spec.redirect.is_some())),
        Step::Offer(Transport::Udp, redirect::QUERIES),
    ]);
    if let Some(wanted) = &inputs.spec.redirect {
        let rules = redirect::rules(&wanted.loopback_ports);
        planner.steps.extend([Step::Offer(Transport::Tcp, redirect::CONNECTIONS), Step::Redirect(rules)]);
    }
    planner.steps.extend(inputs.cores.map(|cores| Step::BindToCores(cores.into())));
    planner.steps.push(Step::NewRoot);
    for (path, mode) in [(TRIPWIRE, 0o444), (EMPTY_FILE, 0o444), (UNREADABLE_FILE, 0)] {
        planner.make(Path::new(path), Node::File { contents: Vec::new(), mode });
    }
    planner.make(Path::new(EMPTY_DIRECTORY), Node::Directory);
    for (target, item) in items(inputs) {
        planner.place(target, item, inputs);
    }
    let Planner { mut steps, mut rules, sealed, .. } = planner;
    steps.extend(sealed.into_iter().chain([c"/".into()]).map(Step::Seal));
    steps.extend([Step::PivotRoot, Step::DropPrivileges]);
    rules.push((c"/".into(), Rights::List));
    steps.extend(inputs.landlock_abi.map(|abi| Step::Landlock { abi, rules }));
    steps.extend([Step::Seccomp(inputs.filter), Step::Execute]);
    steps
}

/// Everything to put in place, each after whatever encloses it.
fn items<'a>(inputs: &Inputs<'a>) -> Vec<(&'a Path, Item<'a>)> {
    let (system, spec) = (inputs.system, inputs.spec);
    let built_in = [
        ("/proc", Item::Proc),
        ("/dev/pts", Item::Terminals),
        // Files in these count as memory, and no kill would free them, so they may not fill it.
        ("/dev/shm", Item::Temporary(spec.limits.memory.map(|bytes| bytes / 4))),
        ("/tmp", Item::Temporary(spec.limits.memory.map(|bytes| bytes / 2))),
    ];
    let built_in = (built_in.into_iter())
        .chain(DEVICES.iter().map(|path| (*path, Item::Device)))
        .chain(DEVICE_LINKS.iter().map(|(path, target)| (*path, Item::Link(Path::new(target)))));
    let links: BTreeSet<&Link> = system.links.iter().chain(&spec.links).collect();
    let mut items: Vec<_> = (built_in.map(|(path, item)| (Path::new(path), item)))
        .chain(system.files.iter().map(|(path, contents)| (path.as_path(), Item::File(contents))))
        .chain(
            system.mounts.iter().chain(&spec.mounts).map(|it| (it.target.as_path(), Item::Mount(&it.source))),
        )
        .chain(links.into_iter().map(|link| (link.path.as_path(), Item::Link(&link.target))))
        .collect();
    items.sort_by_key(|(target, _)| *target);
    items
}

impl Planner {
    fn place(&mut self, target: &Path, item: Item<'_>, inputs: &Inputs<'_>) {
        match item {
            Item::Mount(source) => self.place_mount(target, source, inputs),
            Item::Link(to) if !self.made.contains(target) => self.make(target, Node::Symlink(c_path(to))),
            Item::Link(_) => {}
            Item::File(contents) => {
                let staged = Path::new("/.tideyard").join(target.file_name().unwrap_or_default());
                self.make(&staged, Node::File { contents: contents.into(), mode: 0o444 });
                self.bind(Origin::Inside(c_path(&staged)), target, READ_ONLY);
            }
            Item::Device => {
                self.make(target, Node::MountPoint);
                self.bind(Origin::Host(c_path(target), Ownership::Unchanged), target, DEVICE);
                self.allow(target, Rights::WriteFile);
            }
            Item::Proc => {
                self.mount(c"proc", &[], target, WRITABLE | MOUNT_ATTR_NOEXEC);
                self.bind(Origin::Inside(c"/proc/sys".into()), Path::new("/proc/sys"), READ_ONLY);
            }
            Item::Terminals => {
                let options = &[(c"ptmxmode", c"0666"), (c"mode", c"0620"), (c"max", c"256")];
                self.mount(c"devpts", options, target, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NOEXEC);
            }
            Item::Temporary(size) => {
                // An inode takes about a kilobyte, which the size does not count.
                let limits =
                    size.map(|bytes| [(c"size", bytes), (c"nr_inodes", bytes / 4096)]).into_iter().flatten();
                let limits: Vec<_> = limits
                    .map(|(key, count)| (key, CString::new(count.to_string()).unwrap_or_default()))
                    .collect();
                let options: Vec<_> = limits
                    .iter()
                    .map(|(key, count)| (*key, count.as_c_str()))
                    .chain([(c"mode", c"1777")])
                    .collect();
                self.mount(c"tmpfs", &options, target, WRITABLE);
            }
        }
    }

    fn place_mount(&mut self, target: &Path, source: &Source, inputs: &Inputs<'_>) {
        match source {
            Source::Host { path, is_directory, access } => {
                let (ownership, flags, rights) = match (access, is_directory) {
                    (Access::Write, true) => (Ownership::Owner, WRITABLE, Rights::WriteTree),
                    (Access::Write, false) => (Ownership::Owner, WRITABLE, Rights::WriteFile),
                    (Access::ReadAsOwner, true) => (Ownership::Owner, READ_ONLY, Rights::ReadTree),
                    (Access::ReadAsOwner, false) => (Ownership::Owner, READ_ONLY, Rights::ReadFile),
                    (Access::Read, true) => (Ownership::OwnerIfPrivate, READ_ONLY, Rights::ReadTree),
                    (Access::Read, false) => (Ownership::OwnerIfPrivate, READ_ONLY, Rights::ReadFile),
                };
                self.make(target, if *is_directory { Node::Directory } else { Node::MountPoint });
                self.bind(Origin::Host(c_path(path), ownership), target, flags);
                self.mounted.push((target.to_owned(), false));
                self.allow(target, rights);
            }
            Source::Private { path } => {
                self.make(target, Node::Directory);
                self.bind(Origin::Host(c_path(path), Ownership::Unchanged), target, WRITABLE);
                self.mounted.push((target.to_owned(), true));
                self.allow(target, Rights::WriteTree);
            }
            Source::Empty { writable } => {
                self.mount(c"tmpfs", &[(c"mode", c"0755"), (c"size", c"16m")], target, WRITABLE);
                self.sealed.extend((!writable).then(|| c_path(target)));
            }
            Source::Tracked { .. } | Source::Guard { .. } => {
                self.make(target, Node::MountPoint);
                if let Some((origin, flags)) = renewable(target, source, inputs.exists) {
                    self.bind(origin, target, flags);
                }
            }
        }
    }

    /// Makes a node and its missing parents, unless a directory of the user's is mounted there.
    fn make(&mut self, path: &Path, node: Node) {
        let enclosing = self.mounted.iter().rev().find(|(mount, _)| path.starts_with(mount));
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return };
        if enclosing.is_some_and(|(mount, own)| !own || mount == path) || self.made.contains(path) {
            return;
        }
        self.make(parent, Node::Directory);
        self.made.insert(path.to_owned());
        self.steps.push(Step::Make { parent: c_path(parent), name: c_path(Path::new(name)), node });
    }

    fn bind(&mut self, origin: Origin, target: &Path, flags: u64) {
        self.steps.push(Step::Bind { origin, target: c_path(target), flags });
    }

    fn mount(&mut self, kind: &'static CStr, options: &[(&'static CStr, &CStr)], target: &Path, flags: u64) {
        self.make(target, Node::Directory);
        let options = options.iter().map(|(key, value)| (*key, CString::from(*value))).collect();
        self.steps.push(Step::Mount { kind, options, target: c_path(target), flags });
        self.mounted.push((target.to_owned(), kind == c"tmpfs"));
        self.allow(target, Rights::WriteTree);
    }

    fn allow(&mut self, target: &Path, rights: Rights) {
        self.rules.push((c_path(target), rights));
    }
}

/// How to bind a source that must be bound again when the host replaces its file.
pub(super) fn renewable(
    target: &Path,
    source: &Source,
    exists: &dyn Fn(&Path) -> bool,
) -> Option<(Origin, u64)> {
    let inside = |path: &Path| Origin::Inside(c_path(path));
    Some(match source {
        Source::Tracked { path } if exists(path) => (Origin::Host(c_path(path), Ownership::Owner), READ_ONLY),
        Source::Tracked { .. } => (inside(Path::new(EMPTY_FILE)), READ_ONLY),
        Source::Guard { guard: Guard::Pin, .. } => (inside(target), WRITABLE),
        Source::Guard { guard: Guard::ReadOnly, .. } => (inside(target), READ_ONLY),
        Source::Guard { guard: Guard::HideFile, .. } => (inside(Path::new(UNREADABLE_FILE)), READ_ONLY),
        Source::Guard { guard: Guard::HideDirectory, .. } => (inside(Path::new(EMPTY_DIRECTORY)), READ_ONLY),
        _ => return None,
    })
}

/// Paths come from the file system, so none holds NUL. One that did would become empty, and fail.
pub(super) fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::identity::Ids;
    use super::*;
    use crate::backend::Mount;

    fn described(mounts: Vec<(&str, Source)>) -> Vec<String> {
        let mounts =
            mounts.into_iter().map(|(target, source)| Mount { target: target.into(), source }).collect();
        let ids = Ids { uid: 1000, gid: 1000 };
        let steps = plan(&Inputs {
            spec: &Spec { mounts, ..Spec::default() },
            system: &System::default(),
            identity: Identity { inside: ids, on_host: ids, leaves_root: false },
            landlock_abi: Some(4),
            cores: None,
            filter: &[],
            exists: &|_| true,
        });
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
            "make /h/p",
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
            "drop the capabilities",
            "apply the Landlock rules",
            "load the seccomp filter",
            "start the guest",
        ];
        assert!(described(Vec::new()).ends_with(&expected.map(String::from)));
    }
}
