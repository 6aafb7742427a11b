//! Compiles the guest into a small static program for the library to embed.
//!
//! This calls `rustc` directly: a nested Cargo project is left out of published packages and fails
//! in vendored builds. That is also why the guest uses the standard library alone.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-name=tideyard_guest",
    "--cfg=tideyard_guest",
    "--cap-lints=allow",
    "-Copt-level=s",
    "-Cpanic=abort",
    "-Cstrip=symbols",
    "-Ctarget-feature=+crt-static",
    // No relocations to apply, so idle guests share more of their pages.
    "-Crelocation-model=static",
];

/// They make the guest smaller and take longer, so an unoptimised build goes without.
const RELEASE_FLAGS: &[&str] = &["-Clto=fat", "-Ccodegen-units=1"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/guest");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("Tideyard runs on Linux only; on macOS or Windows, build it in a Linux VM or WSL2".into());
    }
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.arg("--target").arg(env::var("TARGET")?);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(FLAGS).args(if env::var("OPT_LEVEL")? == "0" { &[] } else { RELEASE_FLAGS });
    rustc.arg("src/guest/mod.rs").arg("-o").arg(PathBuf::from(env::var("OUT_DIR")?).join("guest"));
    if !rustc.status()?.success() {
        return Err("cannot build the guest; it links the C library statically, so where the linker \
                    misses libc.a, install it (glibc-static on Fedora and openSUSE)"
            .into());
    }
    Ok(())
}
