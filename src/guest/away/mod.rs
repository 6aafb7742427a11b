//! What the guest does only in a container, on another machine, or without namespaces.

mod cgroup;
mod container_cleanup;
pub mod mirror;
mod reach;
mod relay;
pub mod root;
pub mod supervisor;
#[allow(unsafe_code)]
mod sys;

use std::ffi::OsString;
use std::io::{self, Write};

use super::server;
use super::wire::supervisor::SUPERVISOR;
use super::wire::{AS_USER, ATTACH, CLEAN_UP, ON_STDIO, REACH, SERVE};

/// Returns the exit code.
pub fn run(arguments: &[OsString]) -> i32 {
    let words: Vec<&str> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let outcome = match words[..] {
        [name, ..] if name.rsplit('/').next() == Some("sudo") => return root::sudo(&arguments[1..]),
        [_, ON_STDIO] => cgroup::report().and_then(|()| server::serve(super::sys::standard_link())),
        [_, SUPERVISOR] => supervisor::run(),
        [_, SERVE, name] => relay::serve(name),
        [_, ATTACH, name] => relay::attach(name),
        [_, AS_USER, id, _, ..] => root::run_as(id, &arguments[3], &arguments[4..]),
        [_, REACH, ref addresses @ ..] => reach::run(addresses),
        [_, CLEAN_UP, engine, container] => container_cleanup::run(engine, container),
        _ => Err(io::Error::other("this program is for Tideyard to start")),
    };
    outcome.inspect_err(|error| _ = writeln!(io::stderr(), "tideyard-guest: {error}")).is_err().into()
}
