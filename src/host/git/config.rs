//! Reads and edits one of git's config files.
//!
//! The parser is our own and follows git's to the byte: were a library to read some spelling otherwise,
//! a sandbox could hide a setting in it. A test compares the two.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::host::read_bounded;
use crate::policy::paths;

pub(super) const MAX_BYTES: u64 = 4 << 20;
/// Of all keys together. Each repeats its section's name, so they can be far longer than their file.
const MAX_KEY_BYTES: usize = 16 << 20;

/// One setting. The section and the name in its key are in lower case.
#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub key: String,
    pub value: Vec<u8>,
    /// Where it stands in its file, from its name to the end of its line.
    pub span: Range<usize>,
}

impl Setting {
    pub fn section(&self) -> &str {
        self.key.split('.').next().unwrap_or_default()
    }

    pub fn subsection(&self) -> Option<&str> {
        Some(self.key.split_once('.')?.1.rsplit_once('.')?.0)
    }

    pub fn name(&self) -> &str {
        self.key.rsplit('.').next().unwrap_or_default()
    }

    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.value))
    }
}

impl PartialEq for Setting {
    fn eq(&self, other: &Self) -> bool {
        (&self.key, &self.value) == (&other.key, &other.value)
    }
}

/// The settings of one file, without those that it includes.
#[derive(Clone, Default)]
pub(super) struct File {
    pub settings: Vec<Setting>,
}

impl File {
    /// A file that is missing, or that git would refuse, has no settings.
    pub fn read(path: &Path) -> Self {
        read_bounded(path, MAX_BYTES).and_then(|text| Self::parse(&text)).unwrap_or_default()
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        // Git would end a key or a value there.
        if text.contains(&0) {
            return None;
        }
        let mut parser = Parser { text, at: if text.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 } };
        let (mut settings, mut prefix, mut key_bytes) = (Vec::new(), String::new(), 0);
        while parser.at < text.len() {
            let start = parser.at;
            match parser.next() {
                byte if is_space(byte) => {}
                b'#' | b';' => while parser.next() != b'\n' {},
                b'[' => prefix = parser.section()? + ".",
                first if first.is_ascii_alphabetic() => {
                    let (name, value) = parser.setting(first)?;
                    let key = format!("{prefix}{name}");
                    key_bytes += key.len();
                    (key_bytes <= MAX_KEY_BYTES).then_some(())?;
                    settings.push(Setting { key, value, span: start..parser.at });
                }
                _ => return None,
            }
        }
        Some(Self { settings })
    }

    pub fn values(&self, key: &str) -> impl Iterator<Item = &OsStr> {
        self.settings.iter().filter(move |it| it.key == key).map(|it| OsStr::from_bytes(&it.value))
    }

    /// Every file that it may include, whatever the condition.
    pub fn includes(&self) -> impl Iterator<Item = PathBuf> {
        let is_include =
            |it: &&Setting| matches!((it.section(), it.name()), ("include" | "includeif", "path"));
        self.settings.iter().filter(is_include).map(|it| paths::expand_home(it.path()))
    }
}

struct Parser<'a> {
    text: &'a [u8],
    at: usize,
}

fn is_space(byte: u8) -> bool {
    b" \t\r\n".contains(&byte)
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl Parser<'_> {
    /// Both CRLF and the end of the text count as a newline.
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text[self.at..] {
            [] => (b'\n', 0),
            [b'\r', b'\n', ..] => (b'\n', 2),
            [byte, ..] => (byte, 1),
        };
        self.at += length;
        byte
    }

    fn next_in_line(&mut self) -> Option<u8> {
        Some(self.next()).filter(|byte| *byte != b'\n')
    }

    fn section(&mut self) -> Option<String> {
        let mut name = Vec::new();
        loop {
            match self.next_in_line()? {
                b']' if !name.is_empty() => break,
                byte if is_space(byte) => break self.subsection(&mut name)?,
                byte if is_in_name(byte) || byte == b'.' => name.push(byte.to_ascii_lowercase()),
                _ => return None,
            }
        }
        Some(String::from_utf8_lossy(&name).into())
    }

    fn subsection(&mut self, name: &mut Vec<u8>) -> Option<()> {
        std::iter::from_fn(|| self.next_in_line()).find(|byte| !is_space(*byte)).filter(|it| *it == b'"')?;
        name.push(b'.');
        loop {
            match self.next_in_line()? {
                b'"' => return (self.next() == b']').then_some(()),
                b'\\' => name.push(self.next_in_line()?),
                byte => name.push(byte),
            }
        }
    }

    fn setting(&mut self, mut byte: u8) -> Option<(String, Vec<u8>)> {
        let mut name = String::new();
        while is_in_name(byte) {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.next();
        }
        while byte == b' ' || byte == b'\t' {
            byte = self.next();
        }
        match byte {
            b'\n' => Some((name, Vec::new())),
            b'=' => Some((name, self.value()?)),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut spaces, mut is_quoted) = (Vec::new(), Vec::new(), false);
        while let Some(byte) = self.next_in_line() {
            match byte {
                _ if is_space(byte) && !is_quoted => spaces.extend((!value.is_empty()).then_some(byte)),
                b'#' | b';' if !is_quoted => {
                    while self.next() != b'\n' {}
                    break;
                }
                _ => {
                    value.append(&mut spaces);
                    match (byte, (byte == b'\\').then(|| self.next())) {
                        (b'"', _) => is_quoted = !is_quoted,
                        (_, Some(b'\n')) => {}
                        (_, Some(b't')) => value.push(b'\t'),
                        (_, Some(b'b')) => value.push(8),
                        (_, Some(b'n')) => value.push(b'\n'),
                        (_, Some(byte @ (b'\\' | b'"'))) | (byte, None) => value.push(byte),
                        (_, Some(_)) => return None,
                    }
                }
            }
        }
        (!is_quoted).then_some(value)
    }
}

/// Appends a setting with a section header of its own.
pub(super) fn put_setting(key: &str, value: &[u8], text: &mut Vec<u8>) {
    let (path, name) = key.rsplit_once('.').unwrap_or(("", key));
    text.extend(text.last().filter(|last| **last != b'\n').map(|_| b'\n'));
    text.push(b'[');
    match path.split_once('.') {
        Some((section, subsection)) => {
            text.extend(section.bytes().chain(*b" "));
            put_quoted(subsection.as_bytes(), text);
        }
        None => text.extend(path.bytes()),
    }
    text.extend(b"]\n\t");
    put_line(name, value, text);
}

fn put_line(name: &str, value: &[u8], text: &mut Vec<u8>) {
    text.extend(name.bytes().chain(*b" = "));
    put_quoted(value, text);
    text.push(b'\n');
}

fn put_quoted(bytes: &[u8], text: &mut Vec<u8>) {
    text.push(b'"');
    for byte in bytes {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', *byte]),
            b'\n' => text.extend(b"\\n"),
            _ => text.push(*byte),
        }
    }
    text.push(b'"');
}

/// The text with some of its settings given another value, or with `None` left out. They come in its order.
pub(super) fn edit<'a>(
    text: &[u8],
    changes: impl IntoIterator<Item = (&'a Setting, Option<&'a [u8]>)>,
) -> Vec<u8> {
    let (mut edited, mut done) = (Vec::new(), 0);
    for (setting, value) in changes {
        edited.extend(&text[done..setting.span.start]);
        if let Some(value) = value {
            put_line(setting.name(), value, &mut edited);
        } else {
            while edited.pop_if(|byte| b" \t".contains(byte)).is_some() {}
            edited.extend(edited.last().filter(|last| **last != b'\n').map(|_| b'\n'));
        }
        done = setting.span.end;
    }
    [&edited, &text[done..]].concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn listed(text: &[u8]) -> Option<Vec<(String, Vec<u8>)>> {
        Some(File::parse(text)?.settings.into_iter().map(|it| (it.key, it.value)).collect())
    }

    fn listed_by_git(text: &[u8]) -> Option<Vec<(String, Vec<u8>)>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut git = std::process::Command::new("git");
        let output = git.args(["config", "--list", "-z", "--file"]).arg(file.path()).output().unwrap();
        let entries = String::from_utf8(output.stdout).unwrap();
        let entries = entries.split_terminator('\0').map(|it| it.split_once('\n').unwrap_or((it, "")));
        output.status.success().then(|| entries.map(|(key, value)| (key.into(), value.into())).collect())
    }

    /// Before 2.45, git made spaces of the tabs in a value.
    fn spaced(settings: Option<Vec<(String, Vec<u8>)>>) -> Option<Vec<(String, Vec<u8>)>> {
        let space = |value: Vec<u8>| value.iter().map(|it| if is_space(*it) { b' ' } else { *it }).collect();
        Some(settings?.into_iter().map(|(key, value)| (key, space(value))).collect())
    }

    proptest! {
        #[test]
        fn any_text_is_read_as_git_reads_it(
            pieces in prop::collection::vec(
                prop::sample::select(&[
                    "[A]", "[a.B]", "[a \"B\\\"\"]", "[a  \"\"]", "\nKey", "\nk-1 = ", "\nk=v", "\nk=v", "v", "\n",
                    "\r\n", "\r", " ", "\t", "\"", "\"#\"", "\\\n", "\\\r\n", "\\n", "\\", "#", ";", "[", "]", "é",
                ][..]),
                0..10,
            )
        ) {
            let text = format!("[s]\nk={}", pieces.concat());
            prop_assert_eq!(spaced(listed(text.as_bytes())), spaced(listed_by_git(text.as_bytes())));
        }
    }

    #[test]
    fn a_nul_cannot_hide_the_end_of_a_key() {
        assert!(File::parse(b"[core \"fsmonitor\0\"]\nname = x\n").is_none());
    }

    #[test]
    fn a_long_section_name_does_not_multiply_without_bound() {
        let text = format!("[a \"{}\"]\n{}", "x".repeat(1 << 16), "b = 1\n".repeat(1000));
        assert!(File::parse(text.as_bytes()).is_none());
    }

    #[test]
    fn a_setting_with_quotes_survives_being_written() {
        let (mut text, value) = (b"# no newline".to_vec(), "A \"B\" \\ ;#\né");
        put_setting("filter.a\".b.clean", value.as_bytes(), &mut text);
        assert_eq!(listed_by_git(&text), Some(vec![("filter.a\".b.clean".into(), value.into())]));
    }

    #[test]
    fn an_edit_leaves_the_rest_as_it_was() {
        let text = b"# mine\n[a] b = 1\n\tc = 2 \\\n3\n\td = 4\n\te = 5 ; kept\n";
        let settings = File::parse(text).unwrap().settings;
        let edited =
            edit(text, [(&settings[0], None), (&settings[1], None), (&settings[2], Some(&b"x"[..]))]);
        assert_eq!(edited, b"# mine\n[a]\n\td = \"x\"\n\te = 5 ; kept\n");
    }
}
