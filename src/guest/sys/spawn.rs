//! Executes a program in a new process.
//!
//! The standard library would ask for and reset each of 64 signals, or fork for a terminal. The guest has no
//! handlers to reset, and every command starts here.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr;

use super::{SIGCHLD, c, check, clear_signals, control_terminal, take_foreground};

const STACK_BYTES: usize = 32 << 10;

/// A program, and all that it starts with.
pub struct Execution<'a> {
    pub program: &'a CStr,
    pub argv: &'a [CString],
    pub env: &'a [CString],
    /// Its stdin, stdout and stderr, none of which has one of those numbers here.
    pub standard: &'a [OwnedFd],
    /// Which of them is a terminal.
    pub terminal: Option<RawFd>,
    /// It leads a process group in our session, which has that terminal. Otherwise it leads the terminal's session.
    pub is_job: bool,
}

struct Attempt<'a> {
    execution: &'a Execution<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<io::Error>,
}

impl Execution<'_> {
    /// Returns its pid, once it has been executed. Like [`super::fork`], it is for the guest and its helpers,
    /// which have, since [`super::child_events`], no signal handler.
    pub fn start(&self) -> io::Result<u32> {
        const CLONE_VM: c_int = 0x100;
        const CLONE_VFORK: c_int = 0x4000;

        extern "C" fn enter(attempt: *mut c_void) -> c_int {
            // SAFETY: this is the `Attempt` below, which nothing else uses while the child shares our memory.
            let attempt = unsafe { &mut *attempt.cast::<Attempt<'_>>() };
            attempt.failure = attempt.execute().err();
            127
        }

        let list = |words: &[CString]| words.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
        let mut attempt =
            Attempt { execution: self, argv: list(self.argv), env: list(self.env), failure: None };
        let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
        let (top, flags) = (stack.as_mut_ptr_range().end.cast(), CLONE_VM | CLONE_VFORK | SIGCHLD);
        // SAFETY: this thread stands still until the child has executed or ended. The child only makes
        // system calls, and there is no signal handler that could run in it.
        let pid = check(unsafe { c::clone(enter, top, flags, (&raw mut attempt).cast()) })?;
        let Some(failure) = attempt.failure else { return Ok(pid as u32) };
        // SAFETY: the status is not asked for.
        unsafe { c::waitpid(pid, ptr::null_mut(), 0) };
        Err(failure)
    }
}

impl Attempt<'_> {
    /// In the child, which must not allocate.
    fn execute(&self) -> io::Result<Infallible> {
        let Execution { program, standard, terminal, is_job, .. } = self.execution;
        for (number, fd) in (0..).zip(*standard) {
            // SAFETY: the child's table of descriptors is a copy.
            check(unsafe { c::dup2(fd.as_raw_fd(), number) })?;
        }
        match *terminal {
            Some(fd) if !is_job => check(c::setsid()).and_then(|_| control_terminal(fd))?,
            _ => check(c::setpgid(0, 0)).and_then(|_| terminal.map_or(Ok(()), take_foreground))?,
        }
        clear_signals();
        // SAFETY: both lists end with a null pointer, and the strings outlive the call.
        unsafe { c::execve(program.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
        Err(io::Error::last_os_error())
    }
}
