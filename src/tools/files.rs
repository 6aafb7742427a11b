//! The `files` tools.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::picture::{MAX_IMAGE_BYTES, picture_type};
use super::{Call, Image, Registry, Reply, SideEffect, append_line, shown};
use crate::audit::WarningKind;
use crate::error::{Error, ErrorCode, Result, printable};
use crate::policy::paths::normalize;
use crate::sandbox::files::{Entry, MAX_FILE_BYTES};
use crate::session::log::{REPLY_CHARACTERS, decode};

const MAX_ENTRIES: u32 = 1000;

pub(super) fn register(registry: &mut Registry) {
    let read = "Read a file in the sandbox, up to 60,000 characters at a time. A PNG, JPEG, GIF or WebP file comes \
                back as a picture.";
    registry.add("read_file", SideEffect::ReadOnly, read, read_file);
    let write =
        "Create or replace a file in one step. Makes missing directories, and keeps an existing file's mode.";
    registry.add("write_file", SideEffect::Destructive, write, write_file);
    let edit =
        "Replace exact text in a file. `old_text` must occur exactly once, unless `replace_all` is set.";
    registry.add("edit_file", SideEffect::Destructive, edit, edit_file);
    let list = "List a directory, up to 1000 entries. Links are shown and not followed.";
    registry.add("list_directory", SideEffect::ReadOnly, list, list_directory);
    registry.add("make_directory", SideEffect::Additive, "Make a directory.", make_directory);
    let remove = "Remove a file, a link or a directory. A link's target stays.";
    registry.add("remove_path", SideEffect::Destructive, remove, remove_path);
}

fn absolute(call: &Call, path: &str) -> String {
    shown(&normalize(&call.session.plan().resolve(Path::new(path))))
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
enum Encoding {
    #[serde(rename = "utf-8", alias = "utf8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

#[derive(Deserialize, JsonSchema)]
struct ReadFile {
    path: String,
    /// The first line to return, counted from 1.
    start_line: Option<u64>,
    line_count: Option<u64>,
    /// utf-8 by default.
    encoding: Option<Encoding>,
}

#[derive(Serialize, JsonSchema)]
struct Contents {
    content: String,
    /// Of the whole file, in bytes.
    size: u64,
    /// What was asked for did not fit in one reply.
    truncated: bool,
}

impl Contents {
    fn with_note(self, note: Option<String>) -> Reply<Self> {
        let text = note.iter().fold(self.content.clone(), |text, note| append_line(text, note));
        Reply::new(text, self)
    }
}

async fn read_file(call: Call, args: ReadFile) -> Result<Reply<Contents>> {
    let (path, first_line) = (Path::new(&args.path), args.start_line.unwrap_or(1));
    if first_line == 0 || args.line_count == Some(0) {
        return Err(Error::invalid("`start_line` and `line_count` must be 1 or more"));
    }
    let (bytes, size) =
        call.session.files().read_part(path, first_line - 1, 4 * REPLY_CHARACTERS as u64 + 4).await?;
    if let Some(media_type) =
        picture_type(&bytes).filter(|_| first_line == 1 && args.encoding != Some(Encoding::Base64))
    {
        let (bytes, size) = call.session.files().read_part(path, 0, MAX_IMAGE_BYTES).await?;
        if size > MAX_IMAGE_BYTES {
            return Err(ErrorCode::TooLarge
                .because(format!(
                    "{} is a picture of {size} bytes, and the limit is {MAX_IMAGE_BYTES}",
                    args.path
                ))
                .advise("scale it down with a command"));
        }
        let contents = Contents { content: String::new(), size, truncated: false };
        let image = Image { media_type: media_type.into(), bytes };
        return Ok(Reply::new(format!("[{media_type}, {size} bytes]"), contents).with_images(vec![image]));
    }
    let lines =
        bytes.split_inclusive(|byte| *byte == b'\n').take(args.line_count.unwrap_or(u64::MAX) as usize);
    let wanted = &bytes[..lines.map(<[u8]>::len).sum()];
    if args.encoding == Some(Encoding::Base64) {
        let used = wanted.len().min(REPLY_CHARACTERS / 4 * 3);
        let note = (used < wanted.len())
            .then(|| format!("[truncated: {used} of {size} bytes; read the rest with a command]"));
        let content = BASE64_STANDARD.encode(&wanted[..used]);
        return Ok(Contents { content, size, truncated: note.is_some() }.with_note(note));
    }
    let (mut content, used) = decode(wanted, REPLY_CHARACTERS, true);
    if content.as_bytes() != &wanted[..used] || content.contains('\0') {
        return Err(ErrorCode::NotText
            .because(format!("{} is not UTF-8 text", args.path))
            .advise("read it with encoding \"base64\", or convert it with a command such as iconv"));
    }
    let truncated = used < wanted.len();
    let note = match content.rfind('\n') {
        Some(end) if truncated => {
            content.truncate(end + 1);
            Some(format!(
                "[truncated; go on with start_line={}]",
                first_line + content.matches('\n').count() as u64
            ))
        }
        None if truncated => {
            Some(format!("[truncated within line {first_line}; read the rest with a command]"))
        }
        _ if content.is_empty() && first_line > 1 => {
            Some(format!("[the file has fewer than {first_line} lines]"))
        }
        _ => content.is_empty().then(|| "[the file is empty]".into()),
    };
    Ok(Contents { content, size, truncated }.with_note(note))
}

#[derive(Deserialize, JsonSchema)]
struct WriteFile {
    path: String,
    content: String,
    /// utf-8 by default.
    encoding: Option<Encoding>,
}

#[derive(Serialize, JsonSchema)]
struct Written {
    path: String,
    size: usize,
}

async fn write_file(call: Call, args: WriteFile) -> Result<Reply<Written>> {
    let mut bytes = args.content.into_bytes();
    if args.encoding == Some(Encoding::Base64) {
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        bytes = BASE64_STANDARD
            .decode(bytes)
            .map_err(|error| Error::invalid(format!("`content` is not base64: {error}")))?;
    }
    call.session.write_file(&args.path, &bytes).await?;
    let path = absolute(&call, &args.path);
    if call.session.plan().only_seems_users(path.as_ref()) {
        call.session.notices().add(WarningKind::Files, &format!(
            "{path} is in the sandbox's own home, so the user will not see it; --writable-root grants a directory of theirs"
        ));
    }
    Ok(Reply::new(format!("Wrote {} bytes to {path}.", bytes.len()), Written { path, size: bytes.len() }))
}

#[derive(Deserialize, JsonSchema)]
struct EditFile {
    path: String,
    old_text: String,
    new_text: String,
    replace_all: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Edited {
    path: String,
    replacements: usize,
}

async fn edit_file(call: Call, args: EditFile) -> Result<Reply<Edited>> {
    if args.old_text.is_empty() {
        return Err(Error::invalid("`old_text` is empty; write_file makes or replaces a whole file"));
    }
    let replacements =
        call.session.files().edit(Path::new(&args.path), |contents| replace(contents, &args)).await?;
    let path = absolute(&call, &args.path);
    Ok(Reply::new(format!("Made {replacements} replacement(s) in {path}."), Edited { path, replacements }))
}

/// Works on bytes, so that the rest of a file in another encoding stays as it is.
fn replace(contents: &[u8], args: &EditFile) -> Result<(Vec<u8>, usize)> {
    let count = |needle: &[u8]| memchr::memmem::find_iter(contents, needle).count();
    // Models write plain newlines, also for a file that has none.
    let is_crlf = count(b"\r\n") > 0 && count(b"\r\n") == count(b"\n") && !args.old_text.contains('\r');
    let adapt =
        |text: &str| if is_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text.to_owned() };
    let (old, new) = (adapt(&args.old_text), adapt(&args.new_text));

    let (path, matches) = (&args.path, count(old.as_bytes()));
    if matches == 0 {
        return Err(ErrorCode::NoMatch
            .because(format!("`old_text` is not in {path}"))
            .advise("read the file, and copy the text exactly, white space included"));
    }
    // The first and the last differ also where two matches overlap.
    let several =
        memchr::memmem::find(contents, old.as_bytes()) != memchr::memmem::rfind(contents, old.as_bytes());
    if several && args.replace_all != Some(true) {
        return Err(ErrorCode::AmbiguousMatch
            .because(format!("`old_text` is in {path} {} times", matches.max(2)))
            .advise("add surrounding lines to single one out, or set `replace_all`"));
    }
    if matches.saturating_mul(new.len()) as u64 > MAX_FILE_BYTES {
        return Err(ErrorCode::TooLarge
            .because("the result would be larger than 64 MiB")
            .advise("use a command"));
    }
    let (mut edited, mut copied) = (Vec::with_capacity(contents.len()), 0);
    for at in memchr::memmem::find_iter(contents, old.as_bytes()) {
        edited.extend([&contents[copied..at], new.as_bytes()].concat());
        copied = at + old.len();
    }
    edited.extend_from_slice(&contents[copied..]);
    Ok((edited, matches))
}

#[derive(Deserialize, JsonSchema)]
struct ListDirectory {
    /// The workspace by default.
    path: Option<String>,
    /// How many levels to show; 1 by default.
    depth: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
struct ListedEntry {
    /// Relative to the listed directory.
    name: String,
    /// file, directory, symlink or other.
    r#type: &'static str,
    size: u64,
}

#[derive(Serialize, JsonSchema)]
struct Listing {
    entries: Vec<ListedEntry>,
    truncated: bool,
}

async fn list_directory(call: Call, args: ListDirectory) -> Result<Reply<Listing>> {
    let (path, depth) =
        (args.path.filter(|path| !path.is_empty()).unwrap_or_else(|| ".".into()), args.depth.unwrap_or(1));
    if depth == 0 {
        return Err(Error::invalid("`depth` must be 1 or more"));
    }
    let mut entries = call.session.files().list(Path::new(&path), depth, MAX_ENTRIES + 1).await?;
    let (found, mut characters) = (entries.len(), 0);
    entries.truncate(MAX_ENTRIES as usize);
    entries.retain(|entry| {
        characters += entry.path.as_os_str().len() + 24;
        characters <= REPLY_CHARACTERS
    });
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    let listed = |it: &Entry| ListedEntry { name: shown(&it.path), r#type: it.kind, size: it.size };
    let (entries, truncated) = (Vec::from_iter(entries.iter().map(listed)), entries.len() < found);
    let line = |entry: &ListedEntry| match entry.r#type {
        "file" => format!("{} ({} bytes)", printable(&entry.name), entry.size),
        "directory" => format!("{}/", printable(&entry.name)),
        other => format!("{} ({other})", printable(&entry.name)),
    };
    let mut lines: Vec<String> = entries.iter().map(line).collect();
    lines.extend(truncated.then(|| "[truncated; list a subdirectory, or fewer levels]".into()));
    let text = if lines.is_empty() { "[the directory is empty]".into() } else { lines.join("\n") };
    Ok(Reply::new(text, Listing { entries, truncated }))
}

#[derive(Deserialize, JsonSchema)]
struct MakeDirectory {
    path: String,
    /// Make missing parents too, and accept an existing directory.
    parents: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct Changed {
    path: String,
}

async fn make_directory(call: Call, args: MakeDirectory) -> Result<Reply<Changed>> {
    call.session.files().make_directory(Path::new(&args.path), args.parents == Some(true)).await?;
    let path = absolute(&call, &args.path);
    Ok(Reply::new(format!("Made {path}."), Changed { path }))
}

#[derive(Deserialize, JsonSchema)]
struct RemovePath {
    path: String,
    /// Needed for a directory that is not empty.
    recursive: Option<bool>,
}

async fn remove_path(call: Call, args: RemovePath) -> Result<Reply<Changed>> {
    call.session.files().remove(Path::new(&args.path), args.recursive == Some(true)).await?;
    let path = absolute(&call, &args.path);
    Ok(Reply::new(format!("Removed {path}."), Changed { path }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(contents: &[u8], old: &str, new: &str) -> Result<Vec<u8>> {
        let args =
            EditFile { path: "f".into(), old_text: old.into(), new_text: new.into(), replace_all: None };
        replace(contents, &args).map(|(edited, _)| edited)
    }

    #[test]
    fn an_edit_keeps_the_files_line_endings_and_encoding() {
        assert_eq!(edit(b"\xe9\r\na\r\nb\r\n", "a\nb", "a\nx\nb").unwrap(), b"\xe9\r\na\r\nx\r\nb\r\n");
    }

    #[test]
    fn overlapping_matches_are_ambiguous() {
        assert_eq!(edit(b"aaa", "aa", "b").unwrap_err().code(), ErrorCode::AmbiguousMatch);
    }
}
