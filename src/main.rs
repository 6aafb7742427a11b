//! The `tideyard` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    tideyard::cli::main().into()
}
