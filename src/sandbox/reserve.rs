//! The host's part in keeping its reserve: what the guest is to watch, the level of Tideyard's own cgroup,
//! which no guest can see, and the words for a shortage.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::Killed;
use crate::guest::wire::{Level, Pace, Resources, Shortage, ToGuest};
use crate::host::cgroup_memory::{Limited, limited_cgroups};
use crate::link::Sender;
use crate::plan::{Access, CACHE_WRITES, Plan, Rootfs, Source, Workspace};
use crate::policy::Policy;
use crate::policy::units::show_size;
use crate::sync::lock;

/// A command that is over sooner costs no look at the cgroups.
const FIRST_LOOK: Duration = Duration::from_millis(20);

pub(super) fn resources(plan: &Plan) -> Resources {
    let keeps_reserve = plan.workspace != Workspace::Copied;
    let mut resources = Resources { keeps_reserve, disk_limit: plan.limits.disk, ..Resources::default() };
    if !keeps_reserve {
        let own = [plan.workdir.clone(), plan.home.clone(), "/tmp".into(), "/var/tmp".into(), "/run".into()];
        resources.writable.extend(
            own.into_iter().chain(plan.volumes.keys().cloned()).filter(|_| plan.limits.disk.is_some()),
        );
        return resources;
    }
    for (path, source) in plan.view.sources() {
        match source {
            Source::Private { .. } | Source::Host { access: Access::Write, .. } => &mut resources.writable,
            Source::Host { .. } if path.starts_with(CACHE_WRITES) => &mut resources.writable,
            // What is written to a cache is counted where it lands.
            Source::Host { is_directory: true, .. } | Source::Overlaid { .. } => &mut resources.read_only,
            _ => continue,
        }
        .push(plan.inside(path));
    }
    // A shortage is named after the first path on its file system.
    resources.writable.sort_by_key(|path| *path != plan.workdir);
    let writes_image = plan.layers.as_ref().map_or(plan.allow_root, |it| it.writable.is_some());
    let writes_root = (plan.rootfs == Rootfs::Image && writes_image) || plan.kept_root.is_some();
    resources.writable.extend(writes_root.then(|| "/".into()));
    // Their sizes are then a part of `--memory`.
    resources.temporary_may_fill = plan.limits.memory.is_some();
    if plan.workspace == Workspace::Mounted {
        resources.temporary = ["/tmp", "/dev/shm"].map(PathBuf::from).into();
        resources.temporary.drain(..usize::from(plan.is_for_build()));
        resources.temporary.retain(|it| !resources.writable.contains(it));
        // On the host's own system, they are on the file system of /tmp. With root, they are the image's.
        let are_apart = match plan.rootfs {
            Rootfs::Host => plan.view.enclosing("/tmp".as_ref()).is_some(),
            Rootfs::Image => !plan.allow_root,
        };
        let others = ["/var/tmp", "/run"].map(PathBuf::from).into_iter();
        resources.temporary.extend(others.filter(|it| are_apart && plan.view.enclosing(it).is_none()));
    }
    resources
}

impl Shortage {
    pub(super) fn reason(&self) -> Killed {
        match self {
            Self::Memory | Self::Temporary { .. } => Killed::MemoryLimit,
            Self::Space { .. } | Self::Inodes { .. } | Self::DiskLimit => Killed::DiskLimit,
        }
    }

    /// What has run short, and the remedy.
    fn facts(&self, policy: &Policy) -> (String, &'static str) {
        const FREE: &str = "what was written is still there, so delete what is not needed";
        match self {
            Self::Memory => (
                "the host is nearly out of memory".into(),
                "use less at a time, or free some on the host; files in /tmp and /dev/shm are memory too",
            ),
            Self::Temporary { path } => (
                format!("{:.200}, which is in memory, is nearly full", path.to_string_lossy()),
                "delete what is not needed there, and keep large files in the workspace or the home",
            ),
            Self::Space { path } => {
                (format!("the disk that holds {:.200} is nearly full", path.to_string_lossy()), FREE)
            }
            Self::Inodes { path } => {
                (format!("the disk that holds {:.200} is nearly out of inodes", path.to_string_lossy()), FREE)
            }
            Self::DiskLimit => {
                let limit = policy.limits.disk.map(show_size).unwrap_or_default();
                (format!("the sandbox has added more than {limit} to the disk (--disk)"), FREE)
            }
        }
    }

    pub(super) fn kill_words(&self, policy: &Policy) -> String {
        let (fact, remedy) = self.facts(policy);
        format!("{fact}, so the command that kept growing was killed ({}); {remedy}", self.reason())
    }

    pub(super) fn warning_words(&self, policy: &Policy) -> String {
        let (fact, remedy) = self.facts(policy);
        format!("{fact}, and a command that keeps adding to it will be killed; {remedy}")
    }
}

/// While this lives, a command's guest hears how much memory Tideyard's cgroup has left.
pub(super) struct CgroupReports {
    _listener: Arc<Listener>,
    first_look: tokio::task::AbortHandle,
}

impl Drop for CgroupReports {
    fn drop(&mut self) {
        self.first_look.abort();
    }
}

struct Listener {
    sender: Sender,
    told: Mutex<Option<Level>>,
}

static LISTENERS: Mutex<Vec<Weak<Listener>>> = Mutex::new(Vec::new());

impl CgroupReports {
    pub fn start(sender: Sender) -> Self {
        /// One thread serves all sandboxes. There is none where no cgroup has a limit.
        static SAMPLER: OnceLock<Option<Thread>> = OnceLock::new();
        let listener = Arc::new(Listener { sender, told: Mutex::default() });
        let weak = Arc::downgrade(&listener);
        let first_look = tokio::spawn(async move {
            tokio::time::sleep(FIRST_LOOK).await;
            let spawn = || {
                let cgroups = Some(limited_cgroups()).filter(|all| !all.is_empty())?;
                let thread = std::thread::Builder::new().name("cgroup-memory".into());
                thread.spawn(move || sample(&cgroups)).ok().map(|it| it.thread().clone())
            };
            if weak.strong_count() > 0
                && let Some(sampler) = SAMPLER.get_or_init(spawn)
            {
                lock(&LISTENERS).push(weak);
                sampler.unpark();
            }
        });
        Self { _listener: listener, first_look: first_look.abort_handle() }
    }
}

fn sample(cgroups: &[Limited]) {
    let (mut pace, mut woken_at) = (Pace::default(), Instant::now());
    loop {
        let levels = cgroups.iter().filter_map(Limited::level);
        let level =
            levels.min_by_key(|it| it.left.saturating_mul(64) / it.reserve().max(1)).unwrap_or_default();
        let mut listeners = lock(&LISTENERS);
        listeners.retain(|listener| listener.strong_count() > 0);
        for listener in listeners.iter().filter_map(Weak::upgrade) {
            let mut told = lock(&listener.told);
            let is_news = |told: Level| {
                let step = if level.is_near_reserve() { level.step() } else { level.reserve() };
                told.left.abs_diff(level.left) >= step.max(1)
            };
            if told.is_none() {
                woken_at = Instant::now();
            }
            if told.is_none_or(is_news) {
                *told = Some(level);
                listener.sender.send(&ToGuest::CgroupMemory { level });
            }
        }
        let is_idle = listeners.is_empty();
        drop(listeners);
        if is_idle { std::thread::park() } else { std::thread::park_timeout(pace.pause(level, woken_at)) }
    }
}
