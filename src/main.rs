//! The `tideyard` command.

fn main() -> std::process::ExitCode {
    tideyard::cli::main()
}
