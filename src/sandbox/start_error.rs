//! Why a command did not start, and the remedy.

use std::io;

use super::{Sandbox, advice};
use crate::error::{Error, ErrorCode, describe};
use crate::guest::wire::Stage;
use crate::plan::Rootfs;
use crate::policy::paths::normalize;

/// What messages call the program of a command that a shell reads.
pub(super) const SHELL: &str = "the shell";

pub(crate) struct StartError {
    pub error: Error,
    /// The program is to blame: it is missing, or cannot be executed.
    pub program_failed: bool,
}

impl From<Error> for StartError {
    fn from(error: Error) -> Self {
        Self { error, program_failed: false }
    }
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        error.error
    }
}

impl Sandbox {
    pub(super) fn start_error(&self, stage: Stage, errno: i32, program: &str, cwd: &str) -> Error {
        let cause = describe(&io::Error::from_raw_os_error(errno));
        let workspace = self.workspace().display();
        // Of a path that the sandbox cannot see, "outside" is the more useful truth.
        let outside = !normalize(cwd.as_ref()).starts_with(self.workspace());
        match (stage, errno) {
            (Stage::DirectoryOutside | Stage::ChangeDirectory, _)
                if outside || stage == Stage::DirectoryOutside =>
            {
                ErrorCode::OutsideWorkspace
                    .because(format!("{cwd} is outside the workspace"))
                    .advise(format!("give a directory in {workspace}"))
            }
            (Stage::ChangeDirectory, _) => super::files::code_for(errno)
                .because(format!("cannot enter {cwd}: {cause}"))
                .advise(format!("give an existing directory in {workspace}")),
            (_, libc::EAGAIN | libc::EMFILE | libc::ENOSPC | libc::ENOMEM) => {
                ErrorCode::LimitReached.because(format!("cannot start {program}: {cause}")).advise(format!(
                    "stop some processes; --max-processes is {}",
                    self.policy().limits.processes
                ))
            }
            (_, libc::E2BIG) => ErrorCode::TooLarge
                .because("the command or one of its variables is longer than the kernel takes (128 KiB each, and usually 2 MiB in all)")
                .advise("write it to a file, and run that"),
            (Stage::Execute, libc::ENOENT) if program == SHELL => ErrorCode::NotFound
                .because("the sandbox has no shell")
                .advise("name a program to run, or choose an image that has sh with --image"),
            (Stage::Execute, libc::ENOENT) if program.contains([' ', '=']) => ErrorCode::NotFound
                .because(format!("{program}: command not found"))
                .advise("no shell reads it, so give each argument on its own, or use sh -c"),
            (Stage::Execute, libc::ENOENT) if self.plan().rootfs == Rootfs::Image => {
                let remedy = match program == "sudo" {
                    true => advice::remedies::no_root(self),
                    false => advice::remedies::closed_programs(self),
                };
                ErrorCode::NotFound
                    .because(format!("{program}: command not found in the image, or its interpreter is not"))
                    .advise(remedy.unwrap_or("choose an image that has it with --image".into()))
            }
            (Stage::Execute, libc::ENOENT) => ErrorCode::NotFound
                .because(format!("{program}: command not found in the sandbox, or its interpreter is not"))
                .advise(advice::remedies::missing_program(self, program).unwrap_or("check its name".into())),
            _ => super::files::code_for(errno).because(format!("cannot run {program}: {cause}")),
        }
    }
}
