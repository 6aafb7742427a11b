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

mod away;
mod command;
mod files;
mod limits;
mod notify;
mod oom;
mod proof;
mod reserve;
mod server;
mod side_terminal;
mod sockets;
#[allow(unsafe_code)]
mod sys;
mod task;
mod tree;
pub(crate) mod wire;

#[cfg(tideyard_guest)]
#[unsafe(no_mangle)]
extern "C" fn main(count: i32, words: *const *const std::ffi::c_char) -> i32 {
    // SAFETY: the C library calls this with the program's arguments.
    run(&unsafe { sys::arguments(count, words) })
}

/// Whether this is the native back end's build, in which nothing of `away` is reachable.
const IS_LEAN: bool = cfg!(tideyard_lean);

/// Whether the guest has no namespaces, and a supervisor above it.
fn is_supervised() -> bool {
    !IS_LEAN && away::supervisor::is_above()
}

fn run(arguments: &[std::ffi::OsString]) -> i32 {
    if IS_LEAN { server::serve(sys::link()).is_err().into() } else { away::run(arguments) }
}
