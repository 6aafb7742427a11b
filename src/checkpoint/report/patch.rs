//! Writes changes in the form that `git apply` takes.
//!
//! A patch has no empty directories, so it does not apply where a file has replaced a directory that held an empty one.
//! Binary changes name their contents by SHA-1, which a SHA-256 repository refuses.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha1::{Digest, Sha1};
use similar::DiffTag;
use similar::algorithms::{Capture, Compact, Replace, myers};

use super::{listed, spell};
use crate::checkpoint::{Change, Diff, Node};
use crate::error::{Result, is_unprintable};

/// Both versions of a file are held in memory.
const MAX_FILE_BYTES: u64 = 128 << 20;
/// After so many files that a patch had no room for, no more are tried.
const MAX_MISFITS: usize = 20;
const CONTEXT_LINES: usize = 3;
/// After this long, a longer patch does.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const LINK: u32 = 0o120000;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// No style lets out a character that a terminal would act on, since a pipe may end at one too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// A change that has such characters, or is not UTF-8, is given as a binary one.
    Exact,
    /// For reading: they are spelled out, and a binary change is only named.
    Terminal { is_coloured: bool },
}

/// One version of a file, as git sees it.
struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

/// Git's mode for it, if git can hold it.
fn mode_of(node: Option<&Node>) -> Option<u32> {
    match node? {
        Node::File { mode, .. } => Some(if mode & 0o100 == 0 { 0o100644 } else { 0o100755 }),
        Node::Link { .. } => Some(LINK),
        _ => None,
    }
}

/// `git apply` refuses a whole patch that names `.git`, in any spelling that a file system could take for it.
fn is_refused(path: &Path, has_link: bool) -> bool {
    let text = path.to_string_lossy().to_ascii_lowercase();
    let mut names =
        text.split(['/', '\\']).map(|it| it.split(':').next().unwrap_or(it).trim_end_matches(['.', ' ']));
    names.any(|name| {
        matches!(name, ".git" | "git~1") || (has_link && matches!(name, ".gitmodules" | "gitmod~1"))
    })
}

impl Diff<'_> {
    /// Hands `emit` one file's patch at a time, as long as they fit in `limit` bytes. Returns warnings
    /// about what the patch lacks.
    pub fn patch(
        &self,
        style: Style,
        limit: usize,
        mut emit: impl FnMut(&str) -> Result<()>,
    ) -> Result<Vec<String>> {
        let [mut refused, mut large, mut unread, mut long, mut surplus] = <[Vec<&PathBuf>; 5]>::default();
        let mut room = limit;
        for change @ Change { path, then, now, .. } in &self.changes {
            let (then, now) = (then.as_ref(), now.as_ref());
            let modes = [mode_of(then), mode_of(now)];
            let has_same_bytes =
                then.and_then(Node::object).is_some_and(|it| Some(it) == now.and_then(Node::object));
            let sizes = [then, now].map(|it| if let Some(Node::File { size, .. }) = it { *size } else { 0 });
            if modes == [None; 2] || (has_same_bytes && modes[0] == modes[1]) {
                continue;
            }
            if is_refused(path, modes.contains(&Some(LINK))) {
                // The summary accounts for a repository's own files.
                refused.extend((!path.iter().any(|name| name == ".git")).then_some(path));
            } else if sizes.iter().any(|size| *size > MAX_FILE_BYTES) {
                large.push(path);
            } else if long.len() + surplus.len() >= MAX_MISFITS {
                surplus.push(path);
            } else if let Some(blobs) = self.blobs(change, modes)? {
                let text = render(path, blobs, style);
                match room.checked_sub(text.len()) {
                    Some(left) => room = emit(&text).map(|()| left)?,
                    None if text.len() > limit => long.push(path),
                    None => surplus.push(path),
                }
            } else {
                unread.push(path);
            }
        }
        let omissions = [
            (refused, "git takes no such names"),
            (large, "they are over 128 MiB"),
            (unread, "they could not be read"),
            (long, "each alone is too long for it (read the file, or have the user run `tideyard diff`)"),
            (surplus, "it is full (ask for them by `paths`)"),
        ];
        let warning = |(paths, why): (Vec<_>, _)| {
            Some(format!("not in the patch, since {why}: {}", listed(paths.iter())?))
        };
        Ok(omissions.into_iter().filter_map(warning).collect())
    }

    fn blobs(&self, change: &Change, [old, new]: [Option<u32>; 2]) -> Result<Option<[Option<Blob>; 2]>> {
        let target = |node: &Option<Node>| match node {
            Some(Node::Link { target }) => target.as_os_str().as_encoded_bytes().to_vec(),
            _ => Vec::new(),
        };
        let before = match &change.then {
            Some(Node::File { content, .. }) => self.objects.read(content)?,
            other => target(other),
        };
        let after = match &change.now {
            Some(Node::File { .. }) => self.workspace.read(&change.path, MAX_FILE_BYTES).ok(),
            other => Some(target(other)),
        };
        self.workspace.settle();
        let blob = |mode: Option<u32>, bytes| mode.map(|mode| Blob { mode, bytes });
        Ok(after.map(|after| [blob(old, before), blob(new, after)]))
    }
}

fn render(path: &Path, blobs: [Option<Blob>; 2], style: Style) -> String {
    let text = match blobs {
        [Some(old), Some(new)] if (old.mode == LINK) != (new.mode == LINK) => {
            file_patch(path, Some(&old), None, style) + &file_patch(path, None, Some(&new), style)
        }
        [old, new] => file_patch(path, old.as_ref(), new.as_ref(), style),
    };
    if style == (Style::Terminal { is_coloured: true }) { coloured(&text) } else { text }
}

fn file_patch(path: &Path, old: Option<&Blob>, new: Option<&Blob>, style: Style) -> String {
    let [a, b] = ["a", "b"].map(|side| quoted(&Path::new(side).join(path)));
    let (modes, same_mode) = match (old.map(|it| it.mode), new.map(|it| it.mode)) {
        (Some(old), Some(new)) if old == new => (String::new(), format!(" {old:o}")),
        (Some(old), Some(new)) => (format!("old mode {old:o}\nnew mode {new:o}\n"), String::new()),
        (Some(old), None) => (format!("deleted file mode {old:o}\n"), String::new()),
        (None, new) => (format!("new file mode {:o}\n", new.unwrap_or_default()), String::new()),
    };
    let header = format!("diff --git {a} {b}\n{modes}");
    let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |it| &it.bytes));
    if old.is_some() && new.is_some() && before == after {
        // Without a change of mode, it has been changed back since the scan.
        return if modes.is_empty() { String::new() } else { header };
    }
    let index = |digits| format!("{header}index {:.digits$}..{:.digits$}{same_mode}\n", id(old), id(new));
    let [a, b] = [(old, a), (new, b)].map(|(blob, name)| blob.map_or("/dev/null".into(), |_| name));
    let is_text = !before.contains(&0) && !after.contains(&0);
    let text = is_text.then(|| hunks(before, after)).and_then(|hunks| match style {
        Style::Exact => String::from_utf8(hunks).ok().filter(|text| is_harmless(text)),
        Style::Terminal { .. } => Some(spell(&hunks, &['\n', '\t'])),
    });
    match (text, style) {
        (Some(text), _) if text.is_empty() => index(12),
        (Some(text), _) => format!("{}--- {a}\n+++ {b}\n{text}", index(12)),
        (None, Style::Exact) => {
            format!("{}GIT binary patch\n{}{}", index(40), literal(after), literal(before))
        }
        (None, _) => format!("{}Binary files {a} and {b} differ\n", index(12)),
    }
}

/// A carriage return hides nothing where its line ends anyway.
fn is_harmless(text: &str) -> bool {
    !text.lines().flat_map(str::chars).any(|it| is_unprintable(it) && !matches!(it, '\t' | '\x0c'))
}

/// Git's name for the contents, which it checks before it applies a binary patch.
fn id(blob: Option<&Blob>) -> String {
    let Some(Blob { bytes, .. }) = blob else { return "0".repeat(40) };
    let digest = Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize();
    crate::host::hex(&digest)
}

/// As C writes a string, where the name needs that.
fn quoted(path: &Path) -> String {
    let bytes = path.as_os_str().as_encoded_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escaped = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = bytes.iter().map(escaped).collect();
    if bytes.iter().all(is_plain) { text } else { format!("\"{text}\"") }
}

fn hunks(before: &[u8], after: &[u8]) -> Vec<u8> {
    let [old, new] = [before, after].map(|it| it.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    // The crate's shorter way would compile each of its algorithms.
    let mut steps = Compact::new(Replace::new(Capture::new()), &old[..], &new[..]);
    let Ok(()) = myers::diff_deadline(&mut steps, &old[..], 0..old.len(), &new[..], 0..new.len(), deadline);
    let steps = steps.into_inner().into_inner().into_ops();
    let mut out = Vec::new();
    for group in similar::group_diff_ops(steps, CONTEXT_LINES) {
        let span = |side: fn(&similar::DiffOp) -> std::ops::Range<usize>| {
            let count: usize = group.iter().map(|step| side(step).len()).sum();
            // A side that has no lines here is empty, or there would be context.
            let first = group.iter().map(side).find(|range| !range.is_empty());
            format!("{},{count}", first.map_or(0, |range| range.start + 1))
        };
        out.extend(format!("@@ -{} +{} @@\n", span(|it| it.old_range()), span(|it| it.new_range())).bytes());
        for (tag, removed, added) in group.iter().map(similar::DiffOp::as_tag_tuple) {
            let (sign, added) = if tag == DiffTag::Equal { (b' ', 0..0) } else { (b'-', added) };
            let removed = removed.map(|at| (sign, old[at]));
            for (sign, line) in removed.chain(added.map(|at| (b'+', new[at]))) {
                out.push(sign);
                out.extend_from_slice(line);
                if !line.ends_with(b"\n") {
                    out.extend_from_slice(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
    out
}

/// The whole contents: deflated, in base 85, on lines that start with a letter for their length.
fn literal(bytes: &[u8]) -> String {
    let mut text = format!("literal {}\n", bytes.len());
    for line in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 1).chunks(52) {
        let length = line.len() as u8;
        text.push(char::from(if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 }));
        for group in line.chunks(4) {
            let word = u32::from_be_bytes(std::array::from_fn(|at| group.get(at).copied().unwrap_or(0)));
            text.extend(
                (0..5).rev().map(|place| char::from(BASE_85[(word / 85u32.pow(place) % 85) as usize])),
            );
        }
        text.push('\n');
    }
    text + "\n"
}

fn coloured(patch: &str) -> String {
    let (mut text, mut is_header) = (String::new(), true);
    for line in patch.lines() {
        is_header = (is_header || line.starts_with("diff ")) && !line.starts_with("@@");
        let colour = match line.as_bytes().first() {
            _ if is_header => "1",
            Some(b'@') => "36",
            Some(b'+') => "32",
            Some(b'-') => "31",
            _ => "0",
        };
        let _ = writeln!(text, "\x1b[{colour}m{line}\x1b[m");
    }
    text
}
