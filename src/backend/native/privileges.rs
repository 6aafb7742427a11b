//! What the processes of a sandbox may do beyond an ordinary user's rights, and what the guest proves of that.

use rustix::thread::CapabilitySet as Set;

use super::step::Step;
use super::steps::TRIPWIRE;
use crate::guest::wire::Claim;
use crate::plan::Plan;

/// What root gets, under `--allow-root`. Each holds only for the sandbox's own ids, and none touches a mount.
fn of_root(plan: &Plan) -> Set {
    let for_packages =
        Set::CHOWN | Set::DAC_OVERRIDE | Set::FOWNER | Set::FSETID | Set::KILL | Set::SETGID | Set::SETUID;
    // On the host's files, capabilities could outlast the sandbox, and the guest must see paths as a command does.
    if plan.writable_grants().next().is_some() {
        for_packages
    } else {
        for_packages | Set::SETFCAP | Set::SYS_CHROOT
    }
}

/// It reads the arguments of any account's calls, and loads one more filter.
fn of_guest(plan: &Plan) -> Set {
    of_root(plan) | Set::SYS_PTRACE | Set::SYS_ADMIN
}

/// Takes the place of [`Step::DropPrivileges`] where commands may become root.
pub(super) fn keep(plan: &Plan) -> Step {
    Step::KeepPrivileges { root: of_root(plan), guest: of_guest(plan) }
}

pub(super) fn claims(plan: &Plan, has_landlock: bool) -> Vec<Claim> {
    let mut claims = vec![Claim::OwnProcessNamespace, Claim::SyscallFilter, Claim::LoopbackOnly];
    claims.extend(match plan.allow_root {
        true => [
            Claim::Capabilities { at_most: of_guest(plan).bits() },
            Claim::BoundingSet { at_most: of_root(plan).bits() },
        ],
        false => [Claim::Capabilities { at_most: 0 }, Claim::NoNewPrivileges],
    });
    // A rule for the whole root file system covers the usual tripwire too.
    claims.extend(has_landlock.then(|| match plan.allow_root || plan.layers.is_some() {
        true => Claim::LandlockedDevices { tripwire: "/dev/shm/.tripwire".into() },
        false => Claim::Landlocked { tripwire: TRIPWIRE.into() },
    }));
    claims
}
