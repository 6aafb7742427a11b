//! The `sudo` of `--allow-root`, which is the guest's program under that name. [`root`] says where its rights come from.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::{env, io};

use super::accounts::Login;
use super::wire::Outcome;
use super::{root, sys};

const SYSTEM_PROGRAMS: &str = "/usr/local/sbin:/usr/sbin:/sbin";

/// Returns the exit code.
pub fn main(arguments: &[OsString]) -> i32 {
    let outcome = parse(arguments).and_then(|request| run(&request).map_err(|error| error.to_string()));
    root::restore_ownership();
    outcome.unwrap_or_else(|reason| {
        let _ = io::Write::write_all(&mut io::stderr(), format!("sudo: {reason}\n").as_bytes());
        1
    })
}

#[derive(Debug, Default, PartialEq)]
struct Request {
    user: String,
    /// `-E`: the caller's home stays too. Other variables always do.
    keeps_home: bool,
    variables: Vec<OsString>,
    argv: Vec<OsString>,
}

fn parse(mut words: &[OsString]) -> Result<Request, String> {
    let (mut request, mut shell) = (Request { user: "root".into(), ..Request::default() }, None);
    while let Some(flags) = words.first().and_then(|word| word.to_str()?.strip_prefix('-')) {
        words = &words[1..];
        let (flags, user) = match flags {
            "-" => break,
            "-preserve-env" => ("E", None),
            "-login" => ("i", None),
            "-non-interactive" => ("n", None),
            long if long.starts_with("-user") => ("", Some(long["-user".len()..].trim_start_matches('='))),
            long if long.starts_with('-') => return Err(format!("this sudo has no -{long}")),
            short => short.split_once('u').map_or((short, None), |(flags, user)| (flags, Some(user))),
        };
        for flag in flags.chars() {
            match flag {
                'E' | 'H' => request.keeps_home = flag == 'E',
                'i' => shell = Some("-lc"),
                's' => shell = Some("-c"),
                // These are about passwords.
                'n' | 'S' | 'k' | 'K' | 'v' | 'A' => {}
                _ => return Err(format!("this sudo has no -{flag}")),
            }
        }
        request.user = match user {
            Some("") => words.split_off_first().ok_or("-u needs a user's name")?.to_string_lossy().into(),
            Some(user) => user.into(),
            None => continue,
        };
    }
    let (variables, argv) = words.split_at(words.iter().take_while(|word| is_assignment(word)).count());
    let script =
        if argv.is_empty() { "[ -x /bin/bash ] && exec /bin/bash; exec /bin/sh" } else { "exec \"$@\"" };
    let script = if shell == Some("-lc") { format!("cd; {script}") } else { script.into() };
    request
        .argv
        .extend(shell.into_iter().flat_map(|flag| ["/bin/sh", flag, &script, "sh"]).map(OsString::from));
    request.argv.extend_from_slice(argv);
    Ok(Request { variables: variables.to_vec(), ..request })
}

fn is_assignment(word: &OsStr) -> bool {
    word.as_bytes().iter().find(|byte| !byte.is_ascii_alphanumeric() && **byte != b'_') == Some(&b'=')
}

fn run(request: &Request) -> io::Result<i32> {
    let Some((program, arguments)) = request.argv.split_first() else { return Ok(0) };
    let login = Login::find(request.user.trim_start_matches('#'));
    let login = login.map_err(|_| io::Error::other(format!("unknown user {}", request.user)))?;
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
            "cannot become {}, which has no id on the host; `tideyard doctor` says how to get subordinate ids",
            request.user
        )),
        Some(sys::ENOENT) => io::Error::other(format!("{}: command not found", program.display())),
        _ => io::Error::other(format!("{}: {}", program.display(), error.kind())),
    };
    let mut child = command.spawn().map_err(not_run)?;
    sys::block_all_signals();
    loop {
        match child.try_wait()?.map(Outcome::of) {
            Some(Outcome::Exited { code }) => return Ok(code.into()),
            Some(Outcome::Signaled { signal }) => return Ok(128 + i32::from(signal)),
            _ => sys::next_signal().into_iter().for_each(|signal| sys::kill(child.id() as i32, signal)),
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
        assert_eq!((request.user.as_str(), request.keeps_home), ("postgres", true));
        assert_eq!(request.variables, ["A=b"]);
        assert_eq!(request.argv, ["psql", "-u", "x=y"]);
    }

    #[test]
    fn an_unknown_flag_is_not_ignored() {
        assert_eq!(parsed("-b sleep 1").unwrap_err(), "this sudo has no -b");
    }
}
