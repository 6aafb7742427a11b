//! Starts a command under a reaper of its own.
//!
//! The reaper is a subreaper, so everything that the command starts stays below it, whatever it does
//! with `setsid` or double forks. It lives until the last of those processes is gone.
//!
//! To kill a tree, the guest kills its reaper, and then every orphan that it inherits.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use super::accounts::Login;
use super::root::{self, Assumed};
use super::sys::{self, Execution};
use super::task::{Reporter, Task};
use super::wire::{Attach, GUEST_PATH, Outcome, Program, Spawn, Stage, Stream, ToHost};

/// What every command of the sandbox starts from.
pub struct Defaults {
    pub env: BTreeMap<OsString, OsString>,
    /// For the kernel, which counts our own processes too.
    pub process_limit: u64,
    pub descriptor_limit: u64,
    pub memory_is_limited: bool,
    /// Opening it for writing later would take a round trip through the thread that answers seccomp.
    pub null: File,
}

pub fn start(spawn: Spawn, defaults: &Defaults) -> io::Result<Task> {
    let mut task = Task::for_command();
    let terminal = spawn.terminal.map(sys::open_terminal).transpose()?;
    let mut standard = Vec::<OwnedFd>::new();
    for (number, attach) in (0..).zip([spawn.stdin, spawn.stdout, spawn.stderr]) {
        standard.push(match (attach, &terminal, standard.get(1)) {
            (Attach::Null, ..) if number == 0 => File::open("/dev/null")?.into(),
            (Attach::Null, ..) => sys::null()?.into(),
            (Attach::Channel, ..) if number == 0 => task.pipe_input()?,
            (Attach::Channel, ..) => {
                task.pipe_output(if number == 1 { Stream::Stdout } else { Stream::Stderr })?
            }
            (Attach::Terminal, Some((_, device)), _) => device.try_clone()?,
            (Attach::Stdout, _, Some(stdout)) => stdout.try_clone()?,
            (Attach::Lent, ..) => take_lent(number, &defaults.null)?,
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        });
    }
    match terminal {
        Some((master, _)) if spawn.stdout == Attach::Terminal => {
            task.attach_terminal(master, Stream::Stdout, spawn.stdin == Attach::Terminal)?;
        }
        Some((master, device)) => task.attach_side_terminal(master, device)?,
        None => {}
    }
    let keep = standard.iter().map(AsRawFd::as_raw_fd).collect();
    task.fork(keep, |reporter| reap(spawn, standard, defaults, reporter))?;
    Ok(task)
}

/// A lent descriptor serves one command; a copy left here would be open to every later one.
fn take_lent(number: i32, null: &File) -> io::Result<OwnedFd> {
    let lent = match number {
        0 => io::stdin().as_fd().try_clone_to_owned(),
        1 => io::stdout().as_fd().try_clone_to_owned(),
        _ => io::stderr().as_fd().try_clone_to_owned(),
    }?;
    sys::replace_standard(number, null)?;
    Ok(lent)
}

fn reap(spawn: Spawn, standard: Vec<OwnedFd>, defaults: &Defaults, reporter: Reporter) {
    sys::block_all_signals();
    let has_job_control = spawn.has_job_control;
    let started = take_account(&spawn, &standard)
        .map_err(|error| Outcome::failed(Stage::Account, &error))
        .and_then(|account| Ok((launch(spawn, standard, defaults, &account)?, account)));
    let ((leader, cwd), account) = match started {
        Ok(started) => started,
        Err(outcome) => return reporter.finish(outcome),
    };
    reporter.send(&ToHost::Started { pid: leader, cwd });
    while let Some((pid, status)) = if has_job_control { sys::next_child_change() } else { sys::reap(true) } {
        if pid as u32 == leader && status.stopped_signal().is_some() {
            // A program that has asked to be traced stops for us too.
            if has_job_control {
                reporter.send(&ToHost::Stopped { resumes: 0 });
            }
        } else if pid as u32 == leader {
            account.end();
            reporter.finish(Outcome::of(status));
            // The guest is often woken on this core, and should not have to wait for our exit.
            std::thread::yield_now();
        }
    }
}

/// Where set-uid programs do not work, [`launch`] leaves that to `sudo`.
fn take_account(spawn: &Spawn, standard: &[OwnedFd]) -> io::Result<Assumed> {
    let user = spawn.user.as_deref().filter(|_| root::is_set_uid());
    if let Some(login) = user.map(Login::find).transpose()? {
        // `> /dev/stderr` opens the pipe or the terminal anew, which only its owner may.
        for (fd, attach) in standard.iter().zip([spawn.stdin, spawn.stdout, spawn.stderr]) {
            if matches!(attach, Attach::Channel | Attach::Terminal) {
                fchown(fd, Some(login.uid), Some(login.gid))?;
            }
        }
    }
    root::assume(user)
}

fn launch(
    spawn: Spawn,
    standard: Vec<OwnedFd>,
    defaults: &Defaults,
    account: &Assumed,
) -> Result<(u32, PathBuf), Outcome> {
    let at = |stage| move |error| Outcome::failed(stage, &error);
    match sys::adopt_orphans() {
        // gVisor before 2023 lacks it. Orphans then go to the guest, which kills them all with the next tree.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
        other => other.map_err(at(Stage::Prepare))?,
    }
    sys::limit_processes(defaults.process_limit).map_err(at(Stage::Prepare))?;

    let cwd = env::set_current_dir(&spawn.cwd).and_then(|()| env::current_dir());
    let cwd = cwd.map_err(at(Stage::ChangeDirectory))?;
    // The workspace itself may be a link, as a volume at Modal is.
    let holds_cwd =
        |bound: &Path| cwd.starts_with(bound) || bound.canonicalize().is_ok_and(|it| cwd.starts_with(it));
    if spawn.cwd_within.is_some_and(|bound| !holds_cwd(&bound)) {
        return Err(Outcome::Failed { stage: Stage::DirectoryOutside, errno: sys::EACCES });
    }
    let mut env = BTreeMap::from_iter(defaults.env.iter().map(|(name, value)| (&**name, &**value)));
    env.insert("PWD".as_ref(), cwd.as_ref());
    env.extend(
        account
            .0
            .iter()
            .flat_map(Login::variables)
            .map(|(name, value)| (OsStr::new(name), OsStr::new(value))),
    );
    env.extend(spawn.env.iter().map(|(name, value)| (&**name, &**value)));

    let path = env.get(OsStr::new("PATH")).copied().unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
    let (mut program, mut argv) = locate(spawn.program, path).map_err(at(Stage::Execute))?;
    if let Some(user) = spawn.user.as_deref().filter(|_| !root::is_set_uid()) {
        argv = [&["sudo", "-EH", "-u", user, "--"].map(OsString::from)[..], &[program.into()], &argv[1..]]
            .concat();
        // Outside a container, the image has a real one.
        program = if Path::new(GUEST_PATH).exists() { GUEST_PATH } else { "/usr/bin/sudo" }.into();
    }
    let attached = [spawn.stdin, spawn.stdout, spawn.stderr];
    let terminal = attached.iter().position(|attach| *attach == Attach::Terminal).map(|fd| fd as i32);
    // The kernel discards Ctrl-Z for a group that has no parent in its session.
    let is_job = spawn.has_job_control;
    if let Some(fd) = terminal.filter(|_| is_job) {
        sys::control_terminal(standard[fd as usize].as_raw_fd()).map_err(at(Stage::Prepare))?;
    }
    let execute = |program: &Path, argv: &[OsString]| {
        let program = &sys::c_path(program)?;
        let argv = &c_strings(argv.iter().map(|word| word.as_bytes().into()))?;
        let env =
            &c_strings(env.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=')))?;
        Execution { program, argv, env, standard: &standard, terminal, is_job }.start()
    };
    sys::set_descriptor_limit(defaults.descriptor_limit);
    let started = match execute(&program, &argv) {
        // As `execvp` does, hand a script without a `#!` line to the shell.
        Err(error) if error.raw_os_error() == Some(sys::ENOEXEC) && is_text(&program) => {
            execute(Path::new("/bin/sh"), &[&["sh".into(), program.into()], &argv[1..]].concat())
        }
        other => other,
    };
    Ok((started.map_err(at(Stage::Execute))?, cwd))
}

fn c_strings(texts: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    texts.map(|text| Ok(CString::new(text)?)).collect()
}

/// As a shell decides it: a script may have an archive after its text.
fn is_text(path: &Path) -> bool {
    let mut start = [0; 128];
    let read = File::open(path).and_then(|mut file| io::Read::read(&mut file, &mut start));
    read.is_ok_and(|length| start[..length].iter().take_while(|byte| **byte != b'\n').all(|byte| *byte != 0))
}

/// The file to execute and its non-empty argument list.
fn locate(program: Program, path: &OsStr) -> io::Result<(PathBuf, Vec<OsString>)> {
    match program {
        Program::Argv { argv } => Ok((search(argv.first().ok_or(io::ErrorKind::InvalidInput)?, path)?, argv)),
        Program::Shell { mut args } => {
            // The system's shell comes first: a call that changes PATH still needs one.
            let shell = ["/bin/bash", "bash", "/bin/sh", "sh"]
                .iter()
                .find_map(|name| {
                    search(name.as_ref(), path).ok().filter(|shell| sys::may_execute(shell).is_ok())
                })
                .ok_or(io::Error::from_raw_os_error(sys::ENOENT))?;
            args.insert(0, shell.file_name().unwrap_or_default().to_owned());
            Ok((shell, args))
        }
    }
}

fn search(name: &OsStr, path: &OsStr) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let mut errno = sys::ENOENT;
    for candidate in env::split_paths(path).map(|directory| Path::new(".").join(directory).join(name)) {
        if candidate.is_file() {
            if sys::may_execute(&candidate).is_ok() {
                return Ok(candidate);
            }
            errno = sys::EACCES;
        }
    }
    Err(io::Error::from_raw_os_error(errno))
}
