//! Rewrites the user's and the system's `ssh_config` for a sandbox.
//!
//! What says where and as whom to connect is carried over. Whatever runs a program, forwards something or
//! sets a variable stays outside, since it may hold tokens, and would not work there.

use std::path::{Path, PathBuf};

use super::Seeds;
use crate::host::children;
use crate::policy::paths;

const CARRIED: &str = "addressfamily casignaturealgorithms ciphers compression connectionattempts connecttimeout \
    hostkeyalgorithms hostkeyalias hostname kexalgorithms loglevel macs port preferredauthentications proxyjump \
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes serveralivecountmax serveraliveinterval stricthostkeychecking \
    tcpkeepalive user";
/// Includes can multiply at each level.
const MAX_FILES: usize = 100;
const SYSTEM: &str = "/etc/ssh";

/// The sandbox's `~/.ssh/config`. Of two values for one setting, ssh takes the first.
pub(super) fn for_sandbox(seeds: &mut Seeds<'_>, directory: &Path) -> String {
    let mut rewriter = Rewriter { seeds, files: 0, lacks_identity: false };
    let includes = [directory.join("config"), Path::new(SYSTEM).join("ssh_config")]
        .map(|file| rewriter.include(&file, &file.with_file_name("")))
        .concat();
    // The key that it would leave ssh to use could not be named.
    let identities = if rewriter.lacks_identity { "IdentitiesOnly no\n" } else { "" };
    let users = rewriter.key_lists(["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]);
    let systems = rewriter.key_lists(["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]);
    let connect = seeds.add(include_str!("connect.sh"));
    format!(
        "# Written by Tideyard at each start. Put changes in ~/.ssh/config.local.\n\
         IgnoreUnknown *\n\
         Include config.local\n\
         {identities}{includes}\
         UserKnownHostsFile ~/.ssh/known_hosts {users}\n\
         GlobalKnownHostsFile {systems}\n\
         Match !host localhost,127.0.0.1,::1 exec \"printenv HTTPS_PROXY\"\n\
         ProxyCommand sh {connect} '%h' %p\n"
    )
}

struct Rewriter<'a, 'b> {
    seeds: &'a mut Seeds<'b>,
    files: usize,
    /// Some `IdentityFile` has no public half that we can find.
    lacks_identity: bool,
}

impl Rewriter<'_, '_> {
    /// The line that includes a rewritten copy of `file`, if that can be read. Each file stays one, since
    /// its end also ends its last block. Relative includes start at `base`.
    fn include(&mut self, file: &Path, base: &Path) -> String {
        self.files += 1;
        let Some(text) = (self.files <= MAX_FILES).then(|| self.seeds.read_text(file)).flatten() else {
            return String::new();
        };
        let (mut copy, mut is_skipping) = (String::new(), false);
        for line in text.lines().map(str::trim) {
            let (keyword, rest) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
            let (keyword, words) = (keyword.to_ascii_lowercase(), words(rest));
            if keyword == "host" || keyword == "match" {
                let runs_program = |word: &String| {
                    word.trim_start_matches('!')
                        .split('=')
                        .next()
                        .is_some_and(|it| it.eq_ignore_ascii_case("exec"))
                };
                is_skipping = keyword == "match" && words.iter().any(runs_program);
            }
            if !is_skipping {
                copy += &self.rewrite(&keyword, &words, base);
            }
        }
        format!("Include {}\n", self.seeds.add(copy))
    }

    fn rewrite(&mut self, keyword: &str, words: &[String], base: &Path) -> String {
        let value = match keyword {
            "include" => {
                let files = words.iter().flat_map(|word| expand_glob(&base.join(host_path(word))));
                return files.map(|file| self.include(&file, base)).collect();
            }
            "identityfile" | "certificatefile" => {
                let key = words.first().and_then(|word| self.seeds.public_key(&host_path(word)));
                self.lacks_identity |= key.is_none();
                key.map(|key| self.seeds.add(key))
            }
            // ssh adds new hosts to the first, which must not be a copy.
            "userknownhostsfile" => Some(format!("/dev/null {}", self.key_lists(words))),
            "globalknownhostsfile" => Some(self.key_lists(words)),
            "revokedhostkeys" => words.first().and_then(|word| self.seeds.add_key_list(&host_path(word))),
            "host" | "match" | "identitiesonly" => Some(quoted(words)),
            _ => CARRIED.split_whitespace().any(|it| it == keyword).then(|| quoted(words)),
        };
        value.map_or(String::new(), |value| format!("{keyword} {value}\n"))
    }

    fn key_lists(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let copies = names.into_iter().filter_map(|name| self.seeds.add_key_list(&host_path(name.as_ref())));
        Some(Vec::from_iter(copies).join(" ")).filter(|it| !it.is_empty()).unwrap_or("/dev/null".into())
    }
}

/// A setting's arguments, without their quotes and without a comment.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), String::new(), None);
    for character in text.trim_start_matches([' ', '\t', '=']).chars().chain([' ']) {
        match character {
            _ if quote == Some(character) => quote = None,
            _ if quote.is_some() => word.push(character),
            '"' | '\'' => quote = Some(character),
            '#' if word.is_empty() => break,
            ' ' | '\t' => words.extend(Some(std::mem::take(&mut word)).filter(|it| !it.is_empty())),
            _ => word.push(character),
        }
    }
    words
}

fn quoted(words: &[String]) -> String {
    let quote =
        |word: &String| if word.contains([' ', '\t', '\'']) { format!("\"{word}\"") } else { word.clone() };
    Vec::from_iter(words.iter().map(quote)).join(" ")
}

fn host_path(word: &str) -> PathBuf {
    match word.split_once('/') {
        Some(("%d" | "${HOME}", rest)) => paths::expand_home(&Path::new("~").join(rest)),
        _ => paths::expand_home(word.as_ref()),
    }
}

/// The paths that match, in order.
fn expand_glob(pattern: &Path) -> Vec<PathBuf> {
    pattern.iter().fold(vec![PathBuf::new()], |found, name| {
        let glob = name.to_str().filter(|it| it.contains(['*', '?', '['])).map(globset::Glob::new);
        let Some(Ok(glob)) = glob else { return found.iter().map(|path| path.join(name)).collect() };
        let matcher = glob.compile_matcher();
        let matches = |path: &PathBuf| {
            path.file_name()
                .is_some_and(|it| matcher.is_match(it) && !it.as_encoded_bytes().starts_with(b"."))
        };
        let mut found: Vec<_> = found.iter().flat_map(|path| children(path)).filter(matches).collect();
        found.sort();
        found
    })
}
