//! Why a native sandbox could not be made, and what to do about it on this host.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::step::Step;
use crate::error::{Error, ErrorCode, describe};

#[derive(Debug, thiserror::Error)]
pub(super) enum SetupError {
    #[error("this kernel has no Landlock ({})", describe(.0))]
    NoLandlock(#[source] io::Error),
    #[error("Landlock, on which this level rests, is not available ({})", describe(.0))]
    OnlyLandlock(#[source] io::Error),
    #[error("cannot start the sandbox's supervisor: {}", describe(.0))]
    Supervisor(#[source] io::Error),
    #[error("cannot hold the guest program in memory: {}", describe(.0))]
    GuestImage(#[source] io::Error),
    #[error("cannot make the sandbox's descriptors: {}", describe(.0))]
    Descriptors(#[source] io::Error),
    #[error("cannot create a user namespace: {}", describe(.0))]
    Namespaces(#[source] io::Error),
    #[error("cannot map the user namespace's ids: {}", describe(.0))]
    IdMaps(#[source] io::Error),
    #[error("cannot set up the sandbox's cgroup: {}", describe(.0))]
    Cgroup(#[source] io::Error),
    #[error("cannot give {} to the sandbox's user: {}", .0.display(), describe(.1))]
    Chown(PathBuf, #[source] io::Error),
    #[error("cannot prepare the mount of {}: {}", .0.display(), describe(.1))]
    Tree(PathBuf, #[source] io::Error),
    #[error("cannot make an ID-mapped mount of {}: {}", .0.display(), describe(.1))]
    MappedTree(PathBuf, #[source] io::Error),
    #[error("cannot {}: {}", .0, describe(.1))]
    Step(Box<Step>, #[source] io::Error),
}

const RUN_UNPRIVILEGED: &str = "run Tideyard as an ordinary user";
const IN_A_CONTAINER: &str = "in a container, start it with `--security-opt seccomp=unconfined --security-opt \
                              apparmor=unconfined --security-opt systempaths=unconfined` and a non-root user";

impl SetupError {
    fn errno(&self) -> Option<i32> {
        std::error::Error::source(self)?.downcast_ref::<io::Error>()?.raw_os_error()
    }

    fn diagnose(&self) -> (ErrorCode, String) {
        let isolation = |remedy: &str| (ErrorCode::IsolationUnavailable, remedy.to_owned());
        let or_weaker = |remedy: &str| {
            isolation(&format!(
                "{remedy}; or accept the weaker --isolation landlock, which all but `serve` take"
            ))
        };
        let step = if let Self::Step(step, _) = self { Some(&**step) } else { None };
        match (self, step, self.errno().unwrap_or_default()) {
            (_, _, libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM) => (
                ErrorCode::LimitReached,
                "end some sandboxes, or raise the limits that `ulimit -a` shows".into(),
            ),
            (Self::Cgroup(_), ..) => {
                (ErrorCode::Io, "check the delegation, or run outside the delegated cgroup".into())
            }
            (_, Some(Step::ImageRoot { .. }), _) => (
                ErrorCode::Unsupported,
                "the kernel needs the module overlay, and XDG_DATA_HOME and XDG_CACHE_HOME must be on a local file system \
                 that is no overlay itself, such as a container's volume; or use --backend docker"
                    .into(),
            ),
            (Self::IdMaps(_), _, 0) => isolation(crate::host::ids::UNMAPPED_REMEDY),
            (Self::OnlyLandlock(_), ..) => isolation(
                "add `landlock` to the kernel's `lsm=` boot option; in a container, the engine's seccomp profile must allow \
                 the landlock_* calls",
            ),
            (Self::NoLandlock(_), ..) | (_, Some(Step::Landlock { .. }), _) => isolation(
                "add `landlock` to the kernel's `lsm=` boot option, or accept one layer less with --isolation no-landlock",
            ),
            (_, Some(Step::Redirect { .. } | Step::AddRedirects(_)), _) => (
                ErrorCode::Unsupported,
                "load the kernel modules nf_tables, nft_chain_nat and nft_redir, or use --network-mode proxy"
                    .into(),
            ),
            (Self::GuestImage(_) | Self::Supervisor(_), ..) | (_, Some(Step::Execute), libc::EACCES)
                if setting("vm/memfd_noexec") == "2" =>
            {
                isolation("programs in memory are forbidden here; set the sysctl vm.memfd_noexec to 1")
            }
            (Self::Namespaces(_), _, libc::ENOSPC) | (_, Some(Step::Unshare(_)), libc::ENOSPC) => or_weaker(
                "the limit on namespaces is used up or is zero; raise the sysctl user.max_user_namespaces and its siblings",
            ),
            (_, Some(Step::Mount { kind, .. }), libc::EPERM) if *kind == c"proc" && is_proc_masked() => {
                or_weaker(
                    "parts of /proc are covered here, as in most containers, and the kernel then refuses the new one that would \
                 hide the host's processes; start the container with `--security-opt systempaths=unconfined`",
                )
            }
            (
                Self::Tree(..) | Self::Step(..),
                _,
                libc::ENOENT | libc::ELOOP | libc::ENOTDIR | libc::EINVAL,
            ) if !matches!(step, Some(Step::Unshare(_) | Step::PivotRoot | Step::Seccomp(_))) => {
                let remedy = "the path has changed, or an earlier run left something else there in the \
                              sandbox's home; try again, or use --fresh-home";
                (ErrorCode::Io, remedy.into())
            }
            (Self::MappedTree(..), _, libc::EINVAL) => or_weaker(&format!(
                "root needs that to keep its rights out of the sandbox, and this file system lacks it; \
                 {RUN_UNPRIVILEGED}, or give the directory to one with chown"
            )),
            (Self::Namespaces(_) | Self::IdMaps(_) | Self::Step(..), _, libc::EPERM | libc::EACCES) => {
                or_weaker(&forbidden_remedy())
            }
            (Self::Chown(..) | Self::Tree(..) | Self::MappedTree(..), ..) => {
                or_weaker(&format!("root lacks some of its usual privileges here; {RUN_UNPRIVILEGED}"))
            }
            _ => isolation("Tideyard needs Linux 5.15 or later; `tideyard doctor` shows what this host has"),
        }
    }
}

fn setting(name: &str) -> String {
    fs::read_to_string(Path::new("/proc/sys").join(name)).unwrap_or_default().trim().to_owned()
}

fn is_proc_masked() -> bool {
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    // The kernel does not count a mount on the empty directory that is there for one.
    let masks = |point: &str| point.starts_with("/proc/") && point != "/proc/sys/fs/binfmt_misc";
    mounts.lines().filter_map(|line| line.split(' ').nth(4)).any(masks)
}

fn forbidden_remedy() -> String {
    if setting("kernel/apparmor_restrict_unprivileged_userns") == "1" {
        "AppArmor restricts user namespaces here; allow them for this program with `tideyard doctor \
         --print-apparmor | sudo tee /etc/apparmor.d/tideyard && sudo apparmor_parser -r /etc/apparmor.d/tideyard`"
            .into()
    } else if setting("kernel/unprivileged_userns_clone") == "0" {
        "unprivileged user namespaces are turned off; set the sysctl kernel.unprivileged_userns_clone to 1"
            .into()
    } else {
        format!("a seccomp filter, a security module or a file's mode forbids it; {IN_A_CONTAINER}")
    }
}

impl From<SetupError> for Error {
    fn from(error: SetupError) -> Self {
        let (code, remedy) = error.diagnose();
        let failure = code.because(&error).advise(remedy);
        match error.errno() {
            Some(errno) => failure.caused_by(io::Error::from_raw_os_error(errno)),
            None => failure.caused_by(error),
        }
    }
}
