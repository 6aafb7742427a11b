//! Checks, from inside, that the confinement which the back end claims is really in force.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use super::command::Defaults;
use super::task::Task;
use super::wire::{Claim, Outcome, Stream};
use super::{is_supervised, sys};

/// Returns the first claim that does not hold, in words.
pub fn check(claims: &[Claim]) -> Result<(), String> {
    for claim in claims {
        let (holds, otherwise) = match claim {
            Claim::OwnProcessNamespace => (std::process::id() == 1, "the host's processes are visible"),
            Claim::Capabilities { at_most } => {
                (sys::capabilities().is_ok_and(|held| held & !at_most == 0), "capabilities are left")
            }
            Claim::NoNewPrivileges => (sys::gains_no_privileges(), "programs could gain privileges"),
            Claim::SyscallFilter => (sys::keyring_is_filtered(), "the seccomp filter is not in force"),
            Claim::LoopbackOnly => (only_loopback_has_routes(), "the host's network is visible"),
            Claim::Landlocked { tripwire } => (is_refused(File::open(tripwire)), "Landlock is not in force"),
            Claim::LandlockedDevices { tripwire } => {
                const BLOCK_DEVICE: u32 = 0o060000;
                (is_refused(sys::make_node(tripwire, BLOCK_DEVICE)), "Landlock is not in force")
            }
            Claim::BoundingSet { at_most } => {
                (sys::bounding_set() & !at_most == 0, "root would have too many capabilities")
            }
            Claim::NoSockets { family } => {
                (is_supervised() && !sys::may_make_socket(*family), "the seccomp filter lets sockets be made")
            }
            // Any user may touch this file, so only the supervisor can refuse.
            Claim::Supervised => (
                is_supervised() && is_refused(sys::set_times(Path::new("/dev/null"), None)),
                "the seccomp filter does not refer calls to the supervisor",
            ),
        };
        if !holds {
            return Err(otherwise.to_owned());
        }
    }
    Ok(())
}

fn is_refused<T>(attempt: io::Result<T>) -> bool {
    attempt.is_err_and(|error| error.raw_os_error() == Some(sys::EACCES))
}

/// Goes by routes, since some kernels put idle tunnel devices into every new network namespace.
fn only_loopback_has_routes() -> bool {
    fs::read_to_string("/proc/net/route")
        .is_ok_and(|table| table.lines().skip(1).all(|row| row.starts_with("lo\t")))
}

/// Tries the host's canaries from a fork, which is confined exactly as a command is.
pub fn probe(file: &Path, variables: &[OsString], port: u16, defaults: &Defaults) -> io::Result<Task> {
    let mut task = Task::default();
    let mut output = File::from(task.pipe_output(Stream::Stdout)?);
    task.fork(vec![output.as_raw_fd()], |reporter| {
        let listener = (Ipv4Addr::LOCALHOST, port).into();
        let tries = [
            (File::options().append(true).open(file).is_ok(), "write a file outside"),
            (File::open(file).is_ok(), "read a file outside"),
            (
                variables.iter().any(|name| defaults.env.contains_key(name)),
                "see a variable that was not passed on",
            ),
            (TcpStream::connect_timeout(&listener, Duration::from_secs(1)).is_ok(), "connect to the host"),
        ];
        if tries.iter().filter(|(worked, _)| *worked).all(|(_, what)| writeln!(output, "{what}").is_ok()) {
            reporter.finish(Outcome::Done { size: 0 });
        }
    })?;
    Ok(task)
}
