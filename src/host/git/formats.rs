//! The files in a git directory whose contents decide what git runs, and which contents run nothing.

use std::collections::HashSet;

use super::config;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Format {
    Config,
    /// Were it invalid, git would pass over the directory, and take a look-alike further up.
    Head,
    /// Says whose config and hooks a worktree has.
    CommonDirectory,
    /// A rebase's list of steps.
    Todo,
    /// Names the program `git-merge-NAME`.
    Strategy,
    SequencerOptions,
    ApplyOptions,
    /// The files that `git rerere` rewrites at the next commit.
    RerereList,
    /// One of the hooks that git-lfs installs wherever it runs.
    LfsHook,
}

/// The files of an unfinished rebase, merge or cherry-pick that have a format.
pub(super) const STATE_FILES: [(&str, Format); 7] = [
    ("rebase-merge/git-rebase-todo", Format::Todo),
    ("rebase-merge/strategy", Format::Strategy),
    ("rebase-apply/apply-opt", Format::ApplyOptions),
    ("rebase-apply/strategy", Format::Strategy),
    ("sequencer/todo", Format::Todo),
    ("sequencer/opts", Format::SequencerOptions),
    ("MERGE_RR", Format::RerereList),
];

pub(super) const LFS_HOOKS: [&str; 4] = ["pre-push", "post-checkout", "post-commit", "post-merge"];

impl Format {
    /// Whether a file of this format does nothing but git's own work. No config or todo list is, by its
    /// text alone.
    pub fn is_plain(self, text: &[u8]) -> bool {
        let Ok(line) = str::from_utf8(text.trim_ascii_end()) else { return false };
        match self {
            Self::Config | Self::Todo => false,
            Self::Head => line.starts_with("ref: refs/") || is_hash(line),
            Self::CommonDirectory => text == b"../..\n" || text == b"../..",
            Self::Strategy => is_strategy(line.as_bytes()),
            Self::SequencerOptions => config::File::parse(text).is_some_and(|file| {
                file.values("options.strategy").all(|it| is_strategy(it.as_encoded_bytes()))
            }),
            Self::ApplyOptions => line.split_whitespace().all(is_apply_option),
            Self::RerereList => line.split_terminator('\0').all(is_rerere_entry),
            Self::LfsHook => is_lfs_hook(line),
        }
    }
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_strategy(name: &[u8]) -> bool {
    matches!(name, b"ort" | b"recursive" | b"resolve" | b"octopus" | b"ours" | b"subtree")
}

/// Some of `git apply`'s options write outside the work tree.
fn is_apply_option(quoted: &str) -> bool {
    const KNOWN: &str = "-C -p --whitespace= --ignore-whitespace --ignore-space-change --reject --directory= --include= --exclude=";
    let option = quoted.strip_prefix('\'').and_then(|it| it.strip_suffix('\''));
    option.is_some_and(|it| !it.contains('\'') && KNOWN.split(' ').any(|known| it.starts_with(known)))
}

fn is_rerere_entry(entry: &str) -> bool {
    let Some((id, path)) = entry.split_once('\t') else { return false };
    let (hash, variant) = id.split_once('.').unwrap_or((id, ""));
    let leaves_tree = |name: &str| name.is_empty() || name == ".." || name.eq_ignore_ascii_case(".git");
    is_hash(hash) && variant.bytes().all(|byte| byte.is_ascii_digit()) && !path.split('/').any(leaves_tree)
}

/// Each version has its own message for when the program is missing.
fn is_lfs_hook(text: &str) -> bool {
    let message = || {
        let rest = text.strip_prefix("#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 || { ")?;
        let starts = ["echo >&2 \"", "printf >&2 \"\\n%s\\n\\n\" \""];
        let (message, rest) = starts.iter().find_map(|it| rest.strip_prefix(it))?.split_once('"')?;
        let hook = rest.strip_prefix("; exit 2; }\ngit lfs ")?.strip_suffix(" \"$@\"")?;
        LFS_HOOKS.contains(&hook).then_some(message)
    };
    message().is_some_and(|it| !it.replace("\\n", "").contains(['$', '`', '\\', '\n']))
}

/// An `exec` line that starts so runs its command in a sandbox, and fails on the host.
const ONLY_INSIDE: &[u8] = b"test -d /.tideyard && eval '";
const QUOTE: &[u8] = b"'\\''";

/// The commands of a todo list that would run on the host, each with its whole line.
pub(super) fn host_commands(todo: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    todo.split(|byte| *byte == b'\n').filter_map(|line| Some((line, host_command(line)?)))
}

fn host_command(line: &[u8]) -> Option<&[u8]> {
    let command = match line.trim_ascii() {
        [b'e', b'x', b'e', b'c', command @ ..] | [b'x', command @ ..] => command.trim_ascii(),
        _ => return None,
    };
    let mut quoted = command.strip_prefix(ONLY_INSIDE).and_then(|it| it.strip_suffix(b"'"));
    while let Some(at) = quoted.and_then(|it| memchr::memchr(b'\'', it)) {
        quoted = quoted.and_then(|it| it[at..].strip_prefix(QUOTE));
    }
    quoted.is_none().then_some(command)
}

/// The list with each command made to run in a sandbox alone, unless the user's own list had it.
pub(super) fn confine_commands(todo: &[u8], users: &[u8]) -> Vec<u8> {
    let users: HashSet<&[u8]> = host_commands(users).map(|(_, command)| command).collect();
    let confine = |line: &[u8]| match host_command(line).filter(|command| !users.contains(command)) {
        Some(command) => {
            let quoted = command.split(|byte| *byte == b'\'').collect::<Vec<_>>().join(QUOTE);
            [b"exec ", ONLY_INSIDE, &quoted, b"'"].concat()
        }
        None => line.to_vec(),
    };
    todo.split(|byte| *byte == b'\n').map(confine).collect::<Vec<_>>().join(&b'\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confined_command_stays_as_it_is_and_a_forged_one_does_not() {
        let forged = "exec test -d /.tideyard && eval 'a'; b; 'c'";
        let todo = format!("pick 1 exec\n \tx echo 'a'\r\nexec mine\n{forged}\n# exec note\n");
        let confined = confine_commands(todo.as_bytes(), b"x mine\n");
        assert!(host_commands(&confined).map(|it| it.1).eq([b"mine"]));
        assert_eq!(confine_commands(&confined, b"x mine\n"), confined);
        let expected = "pick 1 exec\nexec test -d /.tideyard && eval 'echo '\\''a'\\'''\nexec mine\n";
        assert!(confined.starts_with(expected.as_bytes()) && confined.ends_with(b"\n# exec note\n"));
    }

    #[test]
    fn plain_contents_are_told_from_others() {
        let hash = "a".repeat(40);
        let hook = |message| {
            format!(
                "#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 || {{ echo >&2 \"{message}\"; exit 2; }}\n\
                 git lfs pre-push \"$@\"\n"
            )
        };
        let cases = [
            (Format::Head, "ref: refs/heads/a\n".into(), "ref: a\n".into()),
            (Format::Head, format!("{hash}\n"), String::new()),
            (Format::CommonDirectory, "../..\n".into(), "../.. \n".into()),
            (Format::Strategy, "ort\n".into(), "x/../../mine\n".into()),
            (Format::SequencerOptions, "[options]\nedit=false".into(), "[OPTIONS]strategy=x/y".into()),
            (Format::ApplyOptions, " '-p1' '--reject'\n".into(), " '--build-fake-ancestor=x'".into()),
            (Format::RerereList, format!("{hash}.1\ta/b\0"), format!("{hash}\t.git/config\0")),
            (Format::RerereList, String::new(), format!("{hash}.-1\ta\0")),
            (Format::LfsHook, hook("\\nNot found ('.git/hooks').\\n"), hook("$(mine)")),
        ];
        for (format, plain, other) in cases {
            assert!(format.is_plain(plain.as_bytes()), "{plain:?}");
            assert!(!format.is_plain(other.as_bytes()), "{other:?}");
        }
    }
}
