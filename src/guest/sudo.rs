//! The `sudo` of `--allow-root`, which is the guest's program under that name. [`root`] says where its rights come from.
//!
//! It keeps all variables but the account's own. A group that the default account is added to counts only under
//! `sudo -u`.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::{env, io};

use super::accounts::Login;
use super::{root, sys};

const SYSTEM_PROGRAMS: &str = "/usr/local/sbin:/usr/sbin:/sbin";
const USAGE: &str =
    "usage: sudo [-bEHilnsV] [-D DIRECTORY] [-g GROUP] [-u USER] [NAME=VALUE]... COMMAND [ARGUMENT]...";
const WITH_VALUE: [char; 4] = ['D', 'g', 'p', 'u'];
const LONG_FLAGS: &[(&str, &str)] = &[
    ("askpass", "A"),
    ("background", "b"),
    ("chdir", "D"),
    ("group", "g"),
    ("help", "h"),
    ("list", "l"),
    ("login", "i"),
    ("non-interactive", "n"),
    ("preserve-env", "E"),
    ("prompt", "p"),
    ("remove-timestamp", "K"),
    ("reset-timestamp", "k"),
    ("set-home", "H"),
    ("shell", "s"),
    ("stdin", "S"),
    ("user", "u"),
    ("validate", "v"),
    ("version", "V"),
];

/// Returns the exit code.
pub fn main(arguments: &[OsString]) -> i32 {
    let outcome = parse(arguments).and_then(|request| run(&request).map_err(|error| error.to_string()));
    let status = match outcome {
        Ok(None) => return 0,
        Ok(Some(status)) => status,
        Err(reason) => {
            let _ = writeln!(io::stderr(), "sudo: {reason}");
            return 1;
        }
    };
    root::restore_ownership();
    // A shell leaves its script at Ctrl-C only if the command has died of it.
    if status.signal() == Some(sys::SIGINT) {
        sys::clear_signals();
        sys::kill(std::process::id() as i32, sys::SIGINT);
    }
    status.code().unwrap_or(128 + status.signal().unwrap_or_default())
}

#[derive(Debug, Default, PartialEq)]
struct Request {
    user: Option<String>,
    group: Option<String>,
    /// `-E`: the caller's home stays too. Other variables always do.
    keeps_home: bool,
    directory: Option<OsString>,
    is_in_background: bool,
    /// Is printed, and nothing is run.
    answer: Option<&'static str>,
    variables: Vec<OsString>,
    argv: Vec<OsString>,
}

fn parse(mut words: &[OsString]) -> Result<Request, String> {
    let (mut request, mut shell, mut needs_command) = (Request::default(), None, true);
    while let Some(word) = words.first().and_then(|word| word.to_str()?.strip_prefix('-')) {
        words = &words[1..];
        let (flags, attached) = match word.strip_prefix('-') {
            Some("") => break,
            Some(long) => {
                let (name, value) = long.split_once('=').unwrap_or((long, ""));
                let known = LONG_FLAGS.iter().find(|it| it.0 == name);
                (known.ok_or_else(|| format!("this sudo has no --{name}"))?.1, value)
            }
            None => word.split_at(word.find(WITH_VALUE).map_or(word.len(), |at| at + 1)),
        };
        for flag in flags.chars() {
            let value = match attached {
                "" if WITH_VALUE.contains(&flag) => {
                    words.split_off_first().ok_or_else(|| format!("-{flag} needs a value"))?.as_os_str()
                }
                given => OsStr::new(given),
            };
            let name = || Some(value.to_string_lossy().trim_start_matches('#').to_owned());
            match flag {
                'u' => request.user = name(),
                'g' => request.group = name(),
                'D' => request.directory = Some(value.into()),
                // The long form may list the variables.
                'E' if word.starts_with('-') && !attached.is_empty() => {
                    request.keeps_home |= attached.split(',').any(|it| it == "HOME");
                }
                'E' | 'H' => request.keeps_home = flag == 'E',
                'b' => request.is_in_background = true,
                'i' => shell = Some("-lc"),
                's' => shell = Some("-c"),
                'h' => request.answer = Some(USAGE),
                'l' => request.answer = Some("(ALL : ALL) NOPASSWD: ALL"),
                'V' => request.answer = Some("Sudo of Tideyard"),
                // These are about passwords.
                'k' | 'K' | 'v' => needs_command = false,
                'n' | 'p' | 'S' | 'A' => {}
                _ => return Err(format!("this sudo has no -{flag}")),
            }
        }
    }
    let (variables, argv) = words.split_at(words.iter().take_while(|word| is_assignment(word)).count());
    let script =
        if argv.is_empty() { "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh" } else { "exec \"$@\"" };
    let script = if shell == Some("-lc") { format!("cd; {script}") } else { script.into() };
    request
        .argv
        .extend(shell.into_iter().flat_map(|flag| ["/bin/sh", flag, &script, "sh"]).map(OsString::from));
    request.argv.extend_from_slice(argv);
    if request.argv.is_empty() && request.answer.is_none() && needs_command {
        return Err(USAGE.into());
    }
    Ok(Request { variables: variables.to_vec(), ..request })
}

fn is_assignment(word: &OsStr) -> bool {
    word.as_bytes().iter().find(|byte| !byte.is_ascii_alphanumeric() && **byte != b'_') == Some(&b'=')
}

/// Returns how the command has ended, if one was waited for.
fn run(request: &Request) -> io::Result<Option<ExitStatus>> {
    if let Some(answer) = request.answer {
        return writeln!(io::stdout(), "{answer}").map(|()| None);
    }
    let Some((program, arguments)) = request.argv.split_first() else { return Ok(None) };
    let account = match (&request.user, &request.group) {
        (Some(user), Some(group)) => format!("{user}:{group}"),
        (Some(user), None) => user.clone(),
        (None, Some(group)) => format!("{}:{group}", sys::own_ids().0),
        (None, None) => "root".into(),
    };
    let kind = if request.group.is_some() { "user or group" } else { "user" };
    let login = Login::find(&account).map_err(|_| io::Error::other(format!("unknown {kind} {account}")))?;
    if let Some(directory) = &request.directory {
        env::set_current_dir(directory)
            .map_err(|error| io::Error::other(format!("{}: {}", directory.display(), error.kind())))?;
    }
    // As the real one does. cron, ssh and others refuse files that a group can write.
    sys::add_to_umask(0o022);
    let mut command = Command::new(program);
    command
        .args(arguments)
        .envs(login.variables().into_iter().filter(|it| it.0 != "HOME" || !request.keeps_home));
    sys::run_with_ids(&mut command, login.uid, login.gid, login.groups);
    // Git trusts a repository that belongs to this uid.
    command.env("SUDO_UID", sys::own_ids().0.to_string()).env("SUDO_GID", sys::own_ids().1.to_string());
    command.env("SUDO_USER", env::var_os("USER").unwrap_or_default());
    command
        .env("PATH", [env::var_os("PATH").unwrap_or_default(), SYSTEM_PROGRAMS.into()].join(OsStr::new(":")));
    for assignment in &request.variables {
        let mut parts = assignment.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.envs(parts.next().zip(parts.next()));
    }
    let not_run = |error: io::Error| match error.raw_os_error() {
        Some(sys::EINVAL) => io::Error::other(format!(
            "cannot become {account}, which has no id on the host; `tideyard doctor` says how to get subordinate ids"
        )),
        Some(sys::ENOENT) => io::Error::other(format!("{}: command not found", program.display())),
        _ => io::Error::other(format!("{}: {}", program.display(), error.kind())),
    };
    sys::expect_children();
    let child = command.spawn().map_err(not_run)?.id() as i32;
    Ok((!request.is_in_background).then(|| attend(child)))
}

/// Passes signals on, and stops when the child does as a job, so that the shell gets its terminal back.
fn attend(child: i32) -> ExitStatus {
    sys::block_all_signals();
    loop {
        match sys::changed_child() {
            None => sys::next_signal().into_iter().for_each(|signal| sys::kill(child, signal)),
            // A shell that has executed us may have left others.
            Some((pid, _)) if pid != child => {}
            Some((_, status)) => match status.stopped_signal() {
                None => return status,
                // Whoever sends that one, as for a snapshot, continues the child without us.
                Some(sys::SIGSTOP) => {}
                Some(_) => sys::kill(std::process::id() as i32, sys::SIGSTOP),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Request, String> {
        parse(&line.split(' ').map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn flags_and_variables_end_at_the_program() {
        let request = parsed("-nEu postgres A=b psql -u x=y").unwrap();
        assert_eq!((request.user.as_deref(), request.keeps_home), (Some("postgres"), true));
        assert_eq!(request.variables, ["A=b"]);
        assert_eq!(request.argv, ["psql", "-u", "x=y"]);
    }

    #[test]
    fn an_unknown_flag_is_not_ignored() {
        assert_eq!(parsed("-e file").unwrap_err(), "this sudo has no -e");
    }
}
