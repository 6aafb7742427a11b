//! The program that runs inside every sandbox, and the wire format that it shares with the host.
//!
//! This file is the root of the guest's own crate (see `build.rs`) and also a module of the library,
//! which uses `wire` and lets clippy and the unit tests see the rest. Hence the `super::` paths,
//! and no dependencies.
//!
//! The guest is one thread around one `poll` loop. Whatever may block, a command or a file
//! operation, happens in a fork, so nothing that a sandbox does can stall the link. A second thread
//! does nothing but answer seccomp notifications.

#![cfg_attr(tideyard_guest, no_main)]
#![cfg_attr(not(tideyard_guest), allow(dead_code))]

mod accounts;
mod cgroup_limits;
mod command;
mod container_cleanup;
mod files;
mod limits;
mod notify;
mod oom;
mod panic;
mod proof;
mod reachability;
mod relay;
mod reserve;
mod root;
mod server;
mod side_terminal;
mod sockets;
mod sudo;
mod supervisor;
#[allow(unsafe_code)]
mod sys;
mod task;
mod tree;
pub(crate) mod trees;
pub(crate) mod wire;
mod workspace_copy;

use std::ffi::{CStr, OsString};
use std::io::{self, Write};

use supervisor::is_supervised;
use wire::supervisor::SUPERVISOR;
use wire::{AS_USER, ATTACH, CLEAN_UP, IN_USER_NAMESPACE, ON_STDIO, REACH, SERVE, TREES};

/// What `ps` shows, and the native back end's `argv[0]`.
const NAME: &CStr = c"tideyard-guest";

/// Does the job that the arguments name, and returns the exit code.
fn run(arguments: &[OsString]) -> i32 {
    let words: Vec<&str> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let outcome = match words[..] {
        [name, ..] if name.rsplit('/').next() == Some("sudo") => return sudo::main(&arguments[1..]),
        [name] if name.as_bytes() == NAME.to_bytes() => {
            sys::take_broker_socket().and_then(|broker| server::serve(sys::link()?, Some(broker)))
        }
        [_, ON_STDIO] => cgroup_limits::report().and_then(|()| server::serve(sys::standard_link()?, None)),
        [_, SUPERVISOR] => supervisor::run(),
        [_, SERVE, name] => relay::serve(name),
        [_, ATTACH, name] => relay::attach(name),
        [_, AS_USER, id, _, ..] => root::run_as(id, &arguments[3], &arguments[4..]),
        [_, REACH, ref addresses @ ..] => reachability::probe(addresses),
        [_, TREES] => trees::serve(false),
        [_, TREES, IN_USER_NAMESPACE] => trees::serve(true),
        [_, CLEAN_UP, engine, container] => container_cleanup::run(engine, container),
        _ => Err(io::Error::other("this program is for Tideyard to start")),
    };
    outcome.inspect_err(|error| _ = writeln!(io::stderr(), "tideyard-guest: {error}")).is_err().into()
}
