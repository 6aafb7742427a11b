//! Picks paths, programs and ports out of commands and error messages. Whatever is found is only a guess, for the
//! host to check.

use crate::error::is_unprintable;

/// Each guess costs a few system calls.
const MAX_WORDS: usize = 32;
const MAX_PORTS: usize = 4;

pub(super) fn has_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|it| text.contains(it))
}

/// Whatever could be a path. One with spaces in it can be told only by its quotes, or by the colons around it.
pub(super) fn paths(text: &str) -> impl Iterator<Item = &str> {
    let is_quote = |it: char| "'\"`\\‘’“”".contains(it) || is_unprintable(it);
    let words = text.split(move |it: char| is_quote(it) || it.is_whitespace() || "()[]<>,;=|&".contains(it));
    let words = words.map(|it| match it.trim_end_matches(':') {
        word if word.ends_with("..") => word,
        word => word.trim_end_matches('.'),
    });
    let spaced =
        text.split(is_quote).flat_map(|it| it.split(": ")).filter(|it| it.contains(' ') && it.contains('/'));
    let words = words.map(|it| it.strip_prefix("file://").unwrap_or(it)).filter(|it| !it.is_empty());
    spaced.chain(words).take(MAX_WORDS)
}

/// The program that a shell, `env`, `make`, Node, Go or Python has not found.
pub(super) fn missing_program(line: &str) -> Option<&str> {
    const AFTER: &[&str] = &[
        ": command not found",
        ": not found",
        ": executable file not found",
        " ENOENT",
        ": No such file or directory",
    ];
    const BEFORE: &[&str] = &["command not found: ", "No such file or directory: "];
    let is_about_file = line.ends_with("directory") && !has_any(line, &["env: ", "make: "]);
    let name = match BEFORE.iter().find_map(|it| line.split_once(it)) {
        Some((_, after)) => after.split_whitespace().next()?,
        None if is_about_file => return None,
        None => AFTER.iter().find_map(|it| line.split_once(it))?.0.rsplit(' ').next()?,
    };
    let name = name.trim_matches(['\'', '"', '‘', '’']);
    Some(name).filter(|it| !it.is_empty() && it.chars().all(|it| it.is_alphanumeric() || "-_.+".contains(it)))
}

/// The numbers that follow a name of the loopback, or a word for a port.
pub(super) fn local_ports(text: &str) -> Vec<u16> {
    const LOOPBACK: &[&str] = &["localhost", "127.0.0.1", "::1", "0.0.0.0"];
    const MARKS: &[&str] = &["port", "-p"];
    let lines = text.lines().filter(|it| has_any(it, LOOPBACK));
    let after =
        lines.flat_map(|line| LOOPBACK.iter().chain(MARKS).flat_map(move |mark| line.split(mark).skip(1)));
    let number = |rest: &str| {
        let rest = rest.trim_start_matches([':', ']', '\'', '"', ',', ' ', '=', '/']);
        rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    };
    after.filter_map(number).take(MAX_PORTS).collect()
}

fn simple_commands(command: &str) -> impl Iterator<Item = &str> {
    let script = command.split_once(" -c ").filter(|it| it.0.ends_with("sh")).map_or(command, |it| it.1);
    script.split([';', '&', '|', '\n', '('])
}

/// The first word of each simple command in a script.
pub(super) fn programs(command: &str) -> impl Iterator<Item = &str> {
    simple_commands(command).filter_map(|it| it.split_whitespace().find(|it| !it.contains('=')))
}

/// Whether a script redirects output to this path, makes it or copies to it, or opens it as Python does for writing.
pub(super) fn writes_to(command: &str, path: &str) -> bool {
    const QUOTES: [char; 3] = [' ', '\'', '"'];
    let has_writing_mode = |rest: &str| {
        let mode = rest.trim_start_matches(QUOTES).strip_prefix(',');
        mode.is_some_and(|it| it.trim_start_matches(QUOTES).starts_with(['w', 'a', 'x']))
    };
    let is_target = |simple: &str| {
        let mut words =
            simple.split_whitespace().take_while(|it| !it.contains('>')).map(|it| it.trim_matches(QUOTES));
        match words.next() {
            Some("cp" | "mv" | "ln" | "install" | "rsync") => words.last() == Some(path),
            Some("touch" | "mkdir" | "tee") => words.any(|it| it == path),
            _ => false,
        }
    };
    simple_commands(command).any(is_target)
        || command.split('>').skip(1).any(|it| it.trim_start_matches(QUOTES).starts_with(path))
        || command.split(path).skip(1).any(has_writing_mode)
}
