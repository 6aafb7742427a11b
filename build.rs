//! Compiles the guest into a small static program for the library to embed.
//!
//! This calls `rustc` directly: a nested Cargo project is left out of published packages and fails
//! in vendored builds. That is also why the guest uses the standard library alone.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-name=tideyard_guest",
    "--cfg=tideyard_guest",
    "--cap-lints=allow",
    "-Copt-level=s",
    "-Cpanic=abort",
    "-Clto=fat",
    "-Ccodegen-units=1",
    "-Cstrip=symbols",
    "-Ctarget-feature=+crt-static",
    // No relocations to apply, so idle guests share more of their pages.
    "-Crelocation-model=static",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/guest");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("Tideyard runs on Linux only; on macOS or Windows, build it in a Linux VM or WSL2".into());
    }
    shorten_start_up()?;
    // Every native launch copies the guest, so that one leaves out what only the other back ends use.
    let builds = [start("lean", &["--cfg=tideyard_lean", "-Cforce-unwind-tables=no"])?, start("whole", &[])?];
    let statuses = builds.map(|mut rustc| rustc.wait());
    if !statuses.iter().all(|status| status.as_ref().is_ok_and(ExitStatus::success)) {
        return Err("cannot build the guest; it links the C library statically, so where the linker \
                    misses libc.a, install it (glibc-static on Fedora and openSUSE)"
            .into());
    }
    Ok(())
}

/// How the `tideyard` program is linked. Programs that use the library are not affected.
fn shorten_start_up() -> Result<(), Box<dyn Error>> {
    let is_static = env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|list| list.contains("crt-static"));
    if env::var("CARGO_CFG_TARGET_ENV")? == "gnu" && !is_static {
        // The unwinder is linked in, as it is in the guest, so one library fewer is loaded.
        println!("cargo::rustc-link-arg-bins=-Wl,--whole-archive,-lgcc_eh,--no-whole-archive");
    }
    Ok(())
}

/// The compiler, with the target and the linker of this build.
fn rustc() -> Result<Command, Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.arg("--target").arg(env::var("TARGET")?);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    Ok(rustc)
}

fn start(name: &str, flags: &[&str]) -> Result<Child, Box<dyn Error>> {
    // Two compilers in one directory would share their temporary files.
    let directory = PathBuf::from(env::var("OUT_DIR")?).join(name);
    std::fs::create_dir_all(&directory)?;
    let mut rustc = rustc()?;
    rustc.args(FLAGS).args(flags).arg("src/guest/mod.rs").arg("-o").arg(directory.join("program"));
    Ok(rustc.spawn()?)
}
