//! What this host can enforce, for `tideyard doctor`.

use std::path::Path;

use super::identity::Identity;
use super::landlock::{ABI_WITH_RENAME, ABI_WITH_SOCKETS};
use super::limits::{self, DELEGATION_REMEDY};
use super::{landlock_only, sys};
use crate::backend::Finding;
use crate::policy::IsolationLevel;

pub(super) fn rename_gap(abi: u32) -> Option<String> {
    (abi < ABI_WITH_RENAME).then(|| {
        "this kernel's Landlock refuses to rename or link a file into another directory, which breaks some \
         build tools; use Linux 5.19 or later, or where there are user namespaces --isolation no-landlock"
            .into()
    })
}

pub(crate) fn host_findings(level: IsolationLevel) -> Vec<Finding> {
    let (identity, is_landlock_only) = (Identity::choose(None), level == IsolationLevel::Landlock);
    let mut findings = vec![
        Finding::ok("kernel", format!("Linux {}", rustix::system::uname().release().to_string_lossy())),
        Finding::ok(
            "user",
            match identity.leaves_root {
                true if is_landlock_only => "commands run as uid 0, without capabilities".into(),
                true => format!(
                    "started by root, so commands run as uid {} or as the workspace's owner",
                    identity.on_host.uid
                ),
                false => format!("commands run as uid {}, without capabilities", identity.on_host.uid),
            },
        ),
    ];
    let (enforcement, (memory, cpu)) = (
        if is_landlock_only { landlock_only::enforcement() } else { limits::enforcement() },
        limits::in_cgroup(),
    );
    let without_cgroup = |name, in_cgroup, how: &str, gap| match in_cgroup {
        true => Finding::ok(name, format!("enforced by {how}")),
        false => Finding::warn(
            name,
            format!("enforced by {how}: {gap}"),
            format!("for a cgroup, {DELEGATION_REMEDY}"),
        ),
    };
    findings.extend([
        without_cgroup("memory", memory, enforcement.memory, "a burst can overshoot --memory for a moment"),
        without_cgroup("cpus", cpu, enforcement.cpus, "--cpus takes no fraction"),
        Finding::ok("processes", format!("--max-processes is enforced by {}", enforcement.processes)),
    ]);
    // Its absence is reported by the launch that then fails.
    let Ok(abi @ 1..) = sys::landlock_abi() else { return findings };
    findings.push(match rename_gap(abi) {
        Some(gap) => Finding::warn("landlock", format!("ABI {abi}"), gap),
        None => Finding::ok("landlock", format!("ABI {abi}")),
    });
    if is_landlock_only {
        return findings.into_iter().chain(landlock_only::findings(abi)).collect();
    }
    findings.push(match abi {
        ABI_WITH_SOCKETS.. => {
            Finding::ok("unix sockets", "the host's are closed, even in a granted directory")
        }
        _ => Finding::warn(
            "unix sockets",
            "a host socket that lies in the workspace or in a granted directory can be connected to",
            format!(
                "grant no directory that holds one, or use a kernel with Landlock ABI {ABI_WITH_SOCKETS}"
            ),
        ),
    });
    findings
}

/// A profile that restricts nothing, and lets this one program make user namespaces.
pub(crate) fn apparmor_profile(program: &Path) -> String {
    let mut quoted = String::new();
    for character in program.to_string_lossy().chars() {
        quoted.extend("\"\\*?[]{}^".contains(character).then_some('\\').into_iter().chain([character]));
    }
    format!(
        "abi <abi/4.0>,\ninclude <tunables/global>\n\nprofile tideyard \"{quoted}\" flags=(unconfined) {{\n  \
         userns,\n\n  include if exists <local/tideyard>\n}}\n"
    )
}
