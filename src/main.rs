//! The `tideyard` command.

#![cfg_attr(target_env = "gnu", no_main)]

/// Rust's own entry point reads /proc/self/maps, only to be able to name a stack overflow, which takes
/// a fiftieth of a short run. Without it, an overflow still ends the process, by SIGSEGV.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "nothing else in the program has this name")]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    const PANICKED: i32 = 101;
    // Unlike a return, this flushes stdout.
    std::process::exit(std::panic::catch_unwind(tideyard::cli::main).map_or(PANICKED, i32::from))
}

/// Only glibc hands the standard library the arguments by itself.
#[cfg(not(target_env = "gnu"))]
fn main() -> std::process::ExitCode {
    tideyard::cli::main().into()
}
